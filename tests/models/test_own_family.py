"""Families that users write: what they may say, what is fused, and how mistakes are reported."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from processes import REPOSITORY
from safetensors.numpy import save_file
from tvm import te

import tecore
from tecore.models import read_model
from tecore.models.checkpoints.declared import DeclaredCheckpoint
from tecore.models.decoder import decoder_specs, network_of
from tecore.models.family import REGISTERED
from tecore.models.network import Network
from tecore.models.presets import PRESET_CONFIGS
from tecore.models.tracer import trace_model

CONFIG = {"model_type": "mine", "hidden_size": 40, "num_hidden_layers": 2, "vocab_size": 50}
CONFIG |= {"num_attention_heads": 4, "head_dim": 16, "intermediate_size": 24, "dtype": "float32"}
TOKENS = np.random.default_rng(0).integers(0, 50, 45).tolist()


@pytest.fixture(autouse=True)
def _forget_families():
    yield
    for name in [name for name, each in REGISTERED.items() if not each.is_built_in]:
        del REGISTERED[name]


@tecore.rowwise
def centred(x):
    k = te.reduce_axis((0, x.shape[0]))
    mean = te.compute((), lambda: te.sum(x[k], axis=k))() / x.shape[0]
    return te.compute(x.shape, lambda j: x[j] - mean), mean


def odd_family(model):
    """Every way in which a value can miss the fused kernels."""
    x = model.embed("embed")
    for layer in model.layers("layers"):
        h = layer.rms_norm("norm", x)
        q, gate = layer.linear("q", h, (4, 32)).split(16, 16)
        if not layer.index:
            raw = layer.linear("kv", h, (2, 16))
            k, v = layer.rotary(raw, interleaved=True), raw * 2 - 1
        q = layer.rms_norm(layer.weight("gains", 4, 16), layer.rotary(q, interleaved=True))
        q = q * (model.positions() / 64 + 1)
        attended = layer.attention(q, k, v, window=20) * layer.activation(gate, "sigmoid")
        low, high = attended.split(4, 12)
        swapped, mean = centred(layer.concat(high, low))
        x = x + layer.linear("o", swapped * mean, 40) * 0.5 + layer.gated_mlp("mlp", h)
    return model.head("head", x) / 3


def odd_reference(weights, tokens):
    def norm(x, gain):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain

    def turned(x):
        angles = at[:, None, None] * 1e4 ** -(np.arange(8) / 8)
        pairs = (x[..., ::2] + 1j * x[..., 1::2]) * np.exp(1j * angles)
        return np.stack([pairs.real, pairs.imag], -1).reshape(x.shape)

    at, count = np.arange(len(tokens)), len(tokens)
    x = weights["embed.weight"][tokens].astype(np.float64)
    for index in range(2):
        w = {k.split(".", 2)[2]: v for k, v in weights.items() if k.startswith(f"layers.{index}")}
        h = norm(x, w["norm.weight"])
        q, gate = np.split((h @ w["q.weight"].T).reshape(count, 4, 32), 2, -1)
        if not index:
            raw = (h @ w["kv.weight"].T).reshape(count, 2, 16).repeat(2, 1)
        q = norm(turned(q), w["gains"]) * (at / 64 + 1)[:, None, None]
        seen = (at <= at[:, None]) & (at > at[:, None] - 20)
        shares = np.exp(np.einsum("qhd,khd->hqk", q, turned(raw)) / 4) * seen
        attended = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), raw * 2 - 1)
        swapped = np.roll(attended / (1 + np.exp(-gate)), -4, -1)
        mean = swapped.mean(-1, keepdims=True)
        gates, ups = h @ w["mlp.gate_proj.weight"].T, h @ w["mlp.up_proj.weight"].T
        x = x + ((swapped - mean) * mean).reshape(count, -1) @ w["o.weight"].T / 2
        x = x + (gates / (1 + np.exp(-gates)) * ups) @ w["mlp.down_proj.weight"].T
    return x @ weights["head.weight"].T / 3


@pytest.fixture
def odd_model(tmp_path, rng):
    in_layer = {"norm.weight": [40], "q.weight": [128, 40], "gains": [4, 16], "o.weight": [40, 64]}
    in_layer |= {f"mlp.{name}_proj.weight": [24, 40] for name in ("gate", "up")}
    in_layer |= {"mlp.down_proj.weight": [40, 24]}
    shapes = {f"layers.{i}.{name}": shape for i in range(2) for name, shape in in_layer.items()}
    shapes |= {"embed.weight": [50, 40], "head.weight": [50, 40], "layers.0.kv.weight": [32, 40]}
    weights = {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path, weights


def test_whatever_is_not_fused_is_still_right(odd_model):
    folder, weights = odd_model
    tecore.family("mine")(odd_family)
    decoder = tecore.Decoder(folder, kv_dtype="float32", progress=False)
    expected, pair = odd_reference(weights, TOKENS), [decoder.sequence(), decoder.sequence()]
    close = {"rtol": 0, "atol": 2e-4 * np.abs(expected).max()}
    found = decoder.extend(pair, [TOKENS[:30], TOKENS[:7]], last=2)
    np.testing.assert_allclose(found, expected[[28, 29, 5, 6]], **close)
    found = decoder.extend(pair, [TOKENS[30:31], TOKENS[7:]], all_logits=True)
    np.testing.assert_allclose(found, expected[[30, *range(7, 45)]], **close)
    listed = {spec.compiled for spec in decoder_specs(folder, kv_dtype="float32")}
    assert {spec.compiled for spec in decoder._steps[False].program.specs} <= listed


def test_the_example_is_gpt_2_and_its_op_is_fused(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"n_embd": 32, "n_head": 2, "n_layer": 2, "vocab_size": 50, "n_positions": 46}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    model.save_pretrained(tmp_path)
    runpy.run_path(str(REPOSITORY / "examples" / "own_family.py"))
    decoder = tecore.Decoder(tmp_path, kv_dtype="float32", progress=False)
    sequence = decoder.sequence()
    found = decoder.extend([sequence], [TOKENS], all_logits=True)
    expected = model.double()(torch.tensor([TOKENS])).logits[0].detach()
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert len(network_of(tmp_path).nodes) == 3 + 2 * 5 + 1
    with pytest.raises(ValueError, match="wanted 0 to 45"):
        decoder.extend([sequence], [[1, 2]])


def test_a_llama_layer_is_six_kernels():
    def kernels(layers):
        config = PRESET_CONFIGS["llama-3-8b"] | {"num_hidden_layers": layers}
        nodes = Network(trace_model(DeclaredCheckpoint(config))).nodes
        return len(nodes) + layers  # attention's node writes the cache first

    assert kernels(3) - kernels(2) == 6


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda m, x: x + m.linear("layers.0.kv", x, 32), ValueError, r"\(40,\) and \(32,\)"),
        (lambda m, x: m.linear("layers.0.kv", x, 16), ValueError, r"has shape \[32, 40\]"),
        (lambda m, x: m.linear("layers.0.vk", x, 32), ValueError, "layers.0.vk.weight is missing"),
        (lambda m, x: x if x else -x, TypeError, "cannot branch"),
        (lambda m, x: max(x, 0), TypeError, "cannot branch"),
        (lambda m, x: x.split(8, 8), ValueError, "cannot split"),
        (lambda m, x: m.attention(x, x, x), ValueError, r"wanted \(heads, size\)"),
        (lambda m, x: tecore.layer_norm(x, np.ones(3)), ValueError, r"weight has shape \(3,\)"),
        (lambda m, x: m.config.hiden_size, ValueError, "'hidden_size' a misspelling"),
    ],
)
def test_a_mistake_is_an_error_at_its_line(odd_model, mistake, error, message):
    tecore.family("mine")(lambda model: mistake(model, model.embed("embed")))
    place = f"{Path(__file__).name}, line {mistake.__code__.co_firstlineno}: "
    with pytest.raises(error, match=f"{place}.*{message}"):
        tecore.Decoder(odd_model[0])


def test_what_a_family_leaves_out_is_refused(odd_model):
    folder = odd_model[0]
    tecore.family("mine")(lambda model: model.head("head", model.embed("embed")))
    with pytest.raises(ValueError, match=r"no use for the tensor layers\.0"):
        tecore.Decoder(folder)
    tecore.family("mine")(odd_family)
    (folder / "config.json").write_text(json.dumps(CONFIG | {"logit_scale": 0.5}))
    with pytest.raises(ValueError, match=r"logit_scale = 0\.5"):
        read_model(folder)


def _late_positions(model, x):
    for scale in 1, 2:
        x = x * model.positions(lambda at: at * scale)  # noqa: B023 - which is the mistake
    return x


def _longrope(model, x, after=8):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": after}
    rope |= {"short_factor": [1] * 4, "long_factor": [2] * 4}
    return model.rotary(x.reshape(5, 8), rope=rope)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (_late_positions, "`positions` reads has changed"),
        (lambda m, x: x * m.positions(np.sum), "a number for each position"),
        (lambda m, x: _longrope(m, _longrope(m, x), 16), r"longrope after each of \[8, 16\]"),
        (lambda m, x: _longrope(m, x + m.embed_positions("embed", 50)), "embed_positions"),
    ],
)
def test_positions_that_a_step_would_get_wrong_are_refused(odd_model, body, message):
    @tecore.family("mine")
    def mine(model):
        model.ignore("layers")
        return model.head("head", body(model, model.embed("embed")))

    with pytest.raises(ValueError, match=message):
        tecore.Decoder(odd_model[0], progress=False)
