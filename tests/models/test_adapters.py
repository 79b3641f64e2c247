"""LoRA adapters that PEFT and llama.cpp wrote (see write_makers_data.py), and variants of them."""

import json
import shutil

import numpy as np
import pytest
import tiny_models
from test_checkpoints import as_float32, rewrite_gguf
from tiny_models import DATA, all_logits, error_of, logits_of, open_exact, saved, torch

from tecore.models.checkpoints import open_checkpoint
from tecore.models.sources import locate
from tecore.models.tracer import trace_model

safetensors = pytest.importorskip("safetensors.numpy")

PEFT_LOGITS = np.load(DATA / "lora" / "last_logits.npy")
PREFIX = "base_model.model."


def adapter_in(folder, tensors=None, more=(), **settings):
    folder.mkdir(exist_ok=True)
    config = json.loads((DATA / "lora" / "adapter_config.json").read_text()) | settings
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = tensors or safetensors.load_file(DATA / "lora" / "adapter_model.safetensors")
    tensors |= {PREFIX + name: each for name, each in dict(more).items()}
    safetensors.save_file(tensors, folder / "adapter_model.safetensors")
    return folder


@pytest.mark.parametrize("adapter", ["lora", "lora.gguf"])
@pytest.mark.parametrize("is_gguf", [False, True])
def test_either_kind_over_either_kind(adapter, is_gguf, tmp_path):
    wide = rewrite_gguf("llama", tmp_path / "wide.gguf", as_float32)  # so that no kernel is new
    decoder = open_exact(wide if is_gguf else saved("llama")[1], adapter=DATA / adapter)
    assert error_of(all_logits(decoder)[-4:], PEFT_LOGITS) < 1e-4
    assert error_of(logits_of(saved("llama")[0])[-4:], PEFT_LOGITS) > 0.1


def test_an_adapter_in_the_models_folder_is_applied_once(tmp_path):
    folder = adapter_in(shutil.copytree(saved("llama")[1], tmp_path / "model"))
    for decoder in open_exact(folder), open_exact(folder, adapter=folder):
        assert error_of(all_logits(decoder)[-4:], PEFT_LOGITS) < 1e-4


def test_a_saved_sequence_is_tied_to_its_adapter(tmp_path):
    plain, adapted = (open_exact(saved("llama")[1], adapter=x) for x in (None, DATA / "lora"))
    sequence = adapted.sequence()
    adapted.extend([sequence], [[1, 2]])
    sequence.save(tmp_path / "saved")
    assert len(adapted.restore(tmp_path / "saved")) == 2
    with pytest.raises(ValueError, match="weights"):
        plain.restore(tmp_path / "saved")


def test_over_quantised_weights_with_patterns_and_whole_tensors(tmp_path, rng):
    model, tensors = tiny_models.build("wide"), {}
    list(tiny_models.on_a_grid(model, *tiny_models.PACKED["gptq-4"][1:]))
    for name, rank, alpha in ("self_attn.v_proj", 4, 2), ("mlp.up_proj", 9, 5):
        weight = model.get_parameter(f"model.layers.0.{name}.weight").data
        a, b = (rng.normal(0, 0.1, x).astype("f4") for x in ((rank, 64), (len(weight), rank)))
        weight += torch.from_numpy(b @ a * alpha / rank**0.5)
        tensors |= {
            f"{PREFIX}model.layers.0.{name}.lora_{x}.weight": y
            for x, y in zip("AB", (a, b), strict=True)
        }
    whole = {
        name: model.get_parameter(name).data.mul_(-1.5).numpy()
        for name in ("lm_head.weight", "model.norm.weight")
    }
    patterns = {"rank_pattern": {"up_proj": 9}, "alpha_pattern": {"0.mlp.up_proj": 5}}
    adapter = adapter_in(tmp_path, tensors, whole, r=4, use_rslora=True, **patterns)
    found = all_logits(open_exact(DATA / "gptq-4", adapter=adapter))
    assert error_of(found, logits_of(model)) < 0.05
    assert error_of(found, all_logits(open_exact(DATA / "gptq-4"))) > 0.5


Q = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"alora_invocation_tokens": [3]}, "alora"),
        ({"r": 4}, r"lora_embedding_A has shape \[3, 96\]"),
        ({"more": {f"{Q}.lora_B.weight": np.full((64, 3), np.nan, "f4")}}, "lora_B.* finite"),
        ({"more": {f"{Q}.base_layer.bias": np.ones(64, "f4")}}, "no use .*bias of the adapter"),
        ({"more": {"model.layers.0.mlp.up_proj.lora_A.weight": np.ones((3, 32), "f4")}}, "missing"),
        ({"more": {"model.layers.7.mlp.up_proj.lora_A.weight": np.ones((3, 32), "f4")}}, "no use"),
    ],
)
def test_what_would_compute_something_else_is_refused(settings, message, tmp_path):
    adapter = adapter_in(tmp_path, **settings)
    with pytest.raises(ValueError, match=message):
        trace_model(open_checkpoint(locate(DATA / "llama.gguf"), adapter))


def test_mixing_up_models_and_adapters():
    with pytest.raises(FileNotFoundError, match="holds an adapter"):
        open_exact(DATA / "lora")
    with pytest.raises(ValueError, match="is not a LoRA adapter"):
        open_exact(DATA / "llama.gguf", adapter=DATA / "llama.gguf")
    with pytest.raises(ValueError, match="adapts 'llama', not a qwen2 model"):
        open_exact(DATA / "qwen2.gguf", adapter=DATA / "lora.gguf")
