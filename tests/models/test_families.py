"""The newer families against transformers, from safetensors and from GGUF."""

import json
import shutil

import numpy as np
import pytest
from family_models import (
    CONVERTIBLE,
    DATA,
    FULL,
    MODELS,
    edit_tensors,
    edited_gguf,
    logits_of,
    saved,
    transpose_experts,
)
from tiny_models import TOKENS, all_logits, error_of, open_exact

from tecore.api import dispatch
from tecore.models import step
from tecore.models.decoder import decoder_specs, network_of
from tecore.models.nodes.attention import Attention, Rotation
from tecore.models.nodes.rows import Copy, Rowwise

EXACT = 1e-4  # float32 throughout


def assert_opens_as(name, source):
    assert error_of(all_logits(open_exact(source)), logits_of(saved(name)[0], TOKENS)) < EXACT


@pytest.mark.parametrize("name", MODELS)
def test_forks_cuts_and_mixed_batches_give_the_logits_of_transformers(name):
    model, folder = saved(name)
    decoder, other = open_exact(folder), TOKENS[:35] + TOKENS[::-1]
    expected, branch = logits_of(model, TOKENS), logits_of(model, other)
    first, second = decoder.sequence(), decoder.sequence()
    found = decoder.extend([first, second], [TOKENS[:35], TOKENS[:1]], all_logits=True)
    assert error_of(found, expected[[*range(35), 0]]) < EXACT

    fork = first.fork()
    found = decoder.extend([first, fork, second], [TOKENS[35:36], other[35:100], TOKENS[1:]])
    assert error_of(found, np.array([expected[35], branch[99], expected[-1]])) < EXACT

    second.truncate(20)
    found = decoder.extend([fork, second], [other[100:101], other[20:50]], all_logits=True)
    assert error_of(found, branch[[100, *range(20, 50)]]) < EXACT


@pytest.mark.parametrize("name", CONVERTIBLE)
def test_gguf_from_the_converter_of_llama_cpp(name, tmp_path):
    assert_opens_as(name, edited_gguf(DATA / f"{name}.gguf", tmp_path / "wide.gguf"))


def _flat_qwen(config):
    text = config.pop("text_config")
    del text["model_type"], text["layer_types"]
    rope = text.pop("rope_parameters")
    config.update(text, rope_theta=rope["rope_theta"], sliding_window=32768)
    config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}


def _global_fields(config):
    del config["per_layer_config"]
    config.update(global_head_dim=32, num_global_key_value_heads=1)
    config["use_bidirectional_attention"] = "vision"


def _older_rope(config):
    rope = config.pop("rope_parameters")
    rope["type"] = rope.pop("rope_type")
    config.update(rope_theta=rope.pop("rope_theta"), rope_scaling=rope)


def _older_olmo(config):
    rope = config["rope_parameters"].pop(FULL)
    config.update(rope_theta=rope.pop("rope_theta"), rope_scaling=rope)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen2-vl", _flat_qwen),
        ("qwen2.5-vl", _flat_qwen),
        ("gemma4-experts", _global_fields),
        ("gemma4-shared", _global_fields),  # where V is not K, the heads stay as they are
        ("deepseek-v3", _older_rope),
        ("ministral3", _older_rope),
        ("olmo3", _older_olmo),
    ],
)
def test_configs_as_they_are_published(name, change, tmp_path):
    file = shutil.copytree(saved(name)[1], tmp_path / "model") / "config.json"
    change(config := json.loads(file.read_text()))
    file.write_text(json.dumps(config))
    assert_opens_as(name, file.parent)


def _as_in_memory(tensors):
    """transformers saves older names, unless `save_original_format` is off."""
    tensors.clear()
    tensors.update({k: v.numpy() for k, v in saved("llava-next")[0].state_dict().items()})


def _mlx_deepseek(tensors):
    for name in [x for x in tensors if ".experts.0." in x]:
        each = [tensors.pop(name.replace(".experts.0.", f".experts.{nth}.")) for nth in range(6)]
        tensors[name.replace(".experts.0.", ".switch_mlp.")] = np.stack(each)
    for name in [x for x in tensors if "kv_b_proj" in x]:
        keys, values = np.split(tensors.pop(name).reshape(4, 32, 32), [12], axis=1)
        tensors[name.replace("kv_b_proj", "embed_q")] = keys.swapaxes(1, 2).copy()
        tensors[name.replace("kv_b_proj", "unembed_out")] = values.copy()


def _mlx_gemma(tensors):
    for name in [x for x in tensors if x.endswith(".experts.down_proj")]:
        experts = name.removesuffix(".down_proj")
        parts = *np.split(tensors.pop(f"{experts}.gate_up_proj"), 2, axis=1), tensors.pop(name)
        for role, part in zip(("gate", "up", "down"), parts, strict=True):
            tensors[f"{experts}.switch_glu.{role}_proj.weight"] = part.copy()


def _with_unread(*names):
    return lambda tensors: tensors.update(dict.fromkeys(names, np.ones(3, np.float32)))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3-vl-moe", transpose_experts),
        ("llava-next", _as_in_memory),
        ("deepseek-v3", _mlx_deepseek),
        ("gemma4-experts", _mlx_gemma),
        ("glm4-moe", _with_unread("model.layers.2.eh_proj.weight")),  # a draft head
        (
            "gemma4-shared",
            _with_unread(*(f"model.layers.4.self_attn.{x}_proj.weight" for x in "kv")),
        ),
    ],
)
def test_tensors_as_they_are_published(name, change, tmp_path):
    edit_tensors(folder := shutil.copytree(saved(name)[1], tmp_path / "model"), change)
    assert_opens_as(name, folder)


@pytest.mark.parametrize(
    "name", ["smollm3", "ministral3", "glm4-moe", "gemma4-shared", "gemma4-experts", "deepseek-v3"]
)
def test_the_caches_write_turns_and_normalises_each_head(name):
    for node in network_of(saved(name)[1]).nodes:
        assert not isinstance(node, Rotation | Copy)
        # Gemma 4 normalises its layers' inputs once, with a row for each of the five.
        assert not isinstance(node, Rowwise) or node.heads in (1, 5)


def test_layers_that_share_a_cache_see_only_the_wanted_rows():
    model, folder = saved("gemma4-shared")
    nodes, wanted = step.for_wanted_rows(network_of(folder).nodes)
    attentions = [each for each in nodes if isinstance(each, Attention)]
    assert [each.outputs[0] in wanted for each in attentions] == [False] * 3 + [True] * 2

    # In the first step no row is wanted, and in the second none of the last request's.
    tokens, decoder = TOKENS * 9, open_exact(folder)
    lengths = np.array([step.MAX_TOKENS + 9, 1, len(tokens)])
    found = decoder.extend([decoder.sequence() for _ in lengths], [tokens[:n] for n in lengths])
    assert error_of(found, logits_of(model, tokens)[lengths - 1]) < EXACT


@pytest.mark.parametrize("name", CONVERTIBLE)
def test_a_config_alone_lists_every_kernel(name, monkeypatch, tmp_path):
    folder, used, kernel = saved(name)[1], set(), dispatch.kernel
    monkeypatch.setattr(dispatch, "kernel", lambda *given: used.add(given[0]) or kernel(*given))
    decoder = open_exact(folder)
    decoder.extend([sequence := decoder.sequence()], [TOKENS])
    decoder.extend([sequence.fork()], [[1]])
    used.update(decoder._steps[False].program.specs)
    shutil.copy(folder / "config.json", tmp_path)
    listed = {spec.compiled for spec in decoder_specs(tmp_path, kv_dtype="float32")}
    assert {spec.compiled for spec in used} - listed == set()
