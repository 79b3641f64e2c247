"""A user's family whose attention has a score function, and values unlike its keys."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from tiny_models import TOKENS, all_logits, error_of, open_exact

import tecore
from tecore.models.decoder import decoder_specs
from tecore.models.family import REGISTERED

CONFIG = {"model_type": "biased", "hidden_size": 32, "num_hidden_layers": 1, "vocab_size": 96}
SHAPES = {"embed": (96, 32), "q": (64, 32), "k": (32, 32), "v": (16, 32), "head": (96, 32)}


@tecore.score
def relative(z, head, query, key, table, gain: float):
    return z * gain + table[head, query - key]


@pytest.fixture
def weights(tmp_path, rng):
    tensors = {f"{name}.weight": rng.normal(0, 0.4, shape) for name, shape in SHAPES.items()}
    tensors = {
        k: v.astype(np.float32) for k, v in (tensors | {"table": rng.normal(size=(4, 80))}).items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"dtype": "float32"}))
    yield {name.removesuffix(".weight"): each.astype(float) for name, each in tensors.items()}
    del REGISTERED["biased"]


def register(**changes):
    @tecore.family("biased")
    def biased(model):
        x = model.embed("embed")
        q, k, v = (
            model.linear(*each) for each in [("q", x, (4, 16)), ("k", x, (2, 16)), ("v", x, (2, 8))]
        )
        options = {"score": relative, "table": model.weight("table", 4, 80), "gain": 0.5} | changes
        return model.head("head", model.attention(q, k, v, **options))


def reference(weights):
    x, at = weights["embed"][TOKENS], np.arange(len(TOKENS))
    q, k, v = (
        (x @ weights[name].T).reshape(len(x), heads, -1)
        for name, heads in zip("qkv", (4, 2, 2), strict=True)
    )
    scores = np.einsum("qhd,khd->hqk", q, k.repeat(2, 1)) / 4 * 0.5
    shares = np.exp(scores + weights["table"][:, at[:, None] - at]) * (at[:, None] >= at)
    attended = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v.repeat(2, 1))
    return attended.reshape(len(x), -1) @ weights["head"].T


def test_it_runs_and_its_kernels_are_listed(weights, tmp_path):
    register()
    decoder = open_exact(tmp_path)
    assert error_of(all_logits(decoder), reference(weights)) < 1e-4
    listed = {spec.compiled for spec in decoder_specs(tmp_path, kv_dtype="float32")}
    assert {spec.compiled for spec in decoder._steps[False].program.specs} <= listed

    sequence = decoder.sequence()
    with pytest.raises(ValueError, match="table"):
        decoder.extend([sequence], [TOKENS * 2])
    assert len(sequence) == 0


@pytest.mark.parametrize(
    ("changes", "named"),
    [({"table": None}, "table"), ({"windw": 3}, "windw"), ({"score": len}, "score")],
)
def test_a_mistake_is_an_error_at_the_users_line(changes, named, weights, tmp_path):
    register(**changes)
    with pytest.raises(TypeError, match=rf"test_own_attention\.py, line \d+: .*{named}"):
        open_exact(tmp_path)
