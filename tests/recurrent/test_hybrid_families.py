"""Each hybrid family against transformers, from each form of checkpoint."""

import copy
import json
import os
import re
import shutil

import gguf
import numpy as np
import pytest
from hybrid_models import (
    CONVERTIBLE,
    DATA,
    MODELS,
    TOKENS,
    config_of,
    disturb,
    error_of,
    logits_of,
    open_exact,
    saved,
    transformers,
)
from safetensors.numpy import load_file, save_file

PROMPT = TOKENS[:75]
EXACT = 1e-4


def check(source, model):
    """A prompt and decodes, in a batch with another that runs ahead."""
    decoder, expected = open_exact(source), logits_of(model, PROMPT)
    first, second = decoder.sequence(), decoder.sequence()
    found = decoder.extend([first, second], [PROMPT[:29], PROMPT[:70]], all_logits=True)
    assert error_of(found, np.vstack([expected[:29], expected[:70]])) < EXACT
    for step in range(5):
        found = decoder.extend([second, first], [[PROMPT[70 + step]], [PROMPT[29 + step]]])
        assert error_of(found, expected[[70 + step, 29 + step]]) < EXACT


@pytest.mark.parametrize("name", MODELS)
def test_from_safetensors(name):
    model, folder = saved(name)
    check(folder, model)


@pytest.mark.parametrize("name", CONVERTIBLE)
def test_from_gguf(name):
    check(DATA / f"{name}.gguf", saved(name)[0])


def rewritten(name, path, change):
    """A GGUF file whose tensors have been through `change`."""
    reader = gguf.GGUFReader(DATA / f"{name}.gguf")
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, field.contents(), *field.types)
    tensors = {each.name: np.array(each.data) for each in reader.tensors}
    change(tensors)
    for key, tensor in tensors.items():
        writer.add_tensor(key, tensor)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return path


def test_qwen3_5_with_its_tensors_apart(tmp_path):
    def split(tensors):
        for block in "blk.0", "blk.2":
            for whole, parts, at in [
                ("attn_qkv_gate", ("attn_qkv", "attn_gate"), 256),
                ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), 4),
            ]:
                halves = np.split(tensors.pop(f"{block}.{whole}.weight"), [at])
                tensors.update(zip((f"{block}.{x}.weight" for x in parts), halves, strict=True))

    check(rewritten("qwen3_5", tmp_path / "apart.gguf", split), saved("qwen3_5")[0])


def test_the_first_gguf_files_of_qwen3_next(tmp_path):
    model = saved("qwen3_next")[0]

    def merge(tensors):
        for index in 0, 2:
            del tensors[f"blk.{index}.attn_qkv.weight"], tensors[f"blk.{index}.attn_gate.weight"]
            weight = model.model.layers[index].linear_attn.in_proj_qkvz.weight
            tensors[f"blk.{index}.ssm_in.weight"] = weight.detach().half().numpy()

    check(rewritten("qwen3_next", tmp_path / "first.gguf", merge), model)


_VISION = {"hidden_size": 16, "intermediate_size": 16}
_SIGLIP = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 1}


@pytest.mark.parametrize(
    ("name", "outer", "vision"),
    [
        ("qwen3_5", "qwen3_5", _VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 32}),
        (
            "qwen3_5_moe",
            "qwen3_5_moe",
            _VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 32},
        ),
        ("lfm2", "lfm2_vl", _SIGLIP | {"model_type": "siglip2_vision_model"}),
        ("lfm3", "lfm3_vl", _SIGLIP),
    ][: None if os.environ.get("TECORE_TEST_ALL") else 1],
)
def test_inside_a_multimodal_checkpoint(name, outer, vision, tmp_path):
    parts = {"text_config": config_of(name).to_dict(), "vision_config": vision}
    config = transformers.AutoConfig.for_model(outer, **parts)
    model = disturb(transformers.AutoModelForImageTextToText.from_config(config))
    copy.deepcopy(model).half().save_pretrained(tmp_path)
    check(tmp_path, model)


def test_inside_nemotron_omni(tmp_path):
    """The text model under that class's prefix, beside a tensor of its projector."""
    model, folder = saved("nemotron_h")
    tensors = {f"language_model.{k}": v for k, v in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"mlp1.0.weight": np.ones(8, np.float16)}, tmp_path / "model.safetensors")
    config = {"model_type": "nemotron_h_omni", "architectures": ["NemotronH_Omni_Reasoning_V3"]}
    config["llm_config"] = json.loads((folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    check(tmp_path, model)


def respelt(name, folder, changes, without=()):
    shutil.copytree(saved(name)[1], folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


@pytest.mark.parametrize(
    ("name", "changes", "without"),
    [
        ("qwen3_5", {"full_attention_interval": 2, "attn_output_gate": True}, ["layer_types"]),
        ("lfm2", {"full_attn_idxs": [1], "block_ff_dim": 64}, ["layer_types", "intermediate_size"]),
        ("granite", {"layer_types": ["mamba", "attention", "mamba"], "mamba_d_head": "auto"}, []),
        (
            "nemotron_h",
            {"hybrid_override_pattern": "ME*-", "time_step_limit": [0.0, float("inf")]},
            ["layers_block_type"],
        ),
    ],
)
def test_configs_as_published_models_spell_them(name, changes, without, tmp_path):
    check(respelt(name, tmp_path, changes, without), saved(name)[0])


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3_5", {"layer_types": ["linear_attention", "conv", "conv"]}, "layer_types"),
        ("qwen3_5", {"linear_num_key_heads": 0}, "wanted a whole number|has shape"),
        ("qwen3_next", {"linear_num_key_heads": 3}, "has shape"),
        ("lfm2", {"conv_L_cache": 1}, "width is 1"),
        ("granite", {"time_step_limit": [1, 0]}, "time_step_limit must be a lower and an upper"),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "MX"}, "letters"),
    ],
)
def test_a_bad_config_is_refused(name, changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        open_exact(respelt(name, tmp_path, changes))


@pytest.mark.parametrize(
    ("name", "renamed"),
    [
        ("lfm2_moe", {".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj."}),
        ("nemotron_h", {"switch_mlp.up_proj": "switch_mlp.fc1", "_mlp.down_proj": "_mlp.fc2"}),
    ],
)
def test_experts_as_mlx_stacks_and_names_them(name, renamed, tmp_path):
    model, folder = saved(name)
    file = shutil.copytree(folder, tmp_path / "model") / "model.safetensors"
    tensors, stacked = load_file(file), {}
    for key in sorted(tensors):
        new = re.sub(r"\.experts\.\d+\.", ".switch_mlp.", key)
        for pair in renamed.items():
            new = new.replace(*pair)
        stacked.setdefault(new, []).append(tensors[key])
    save_file({k: np.stack(v) if "switch_mlp" in k else v[0] for k, v in stacked.items()}, file)
    assert any("switch_mlp" in key for key in stacked)
    check(file.parent, model)
