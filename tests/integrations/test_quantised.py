"""Quantised models: made here, saved as compressed-tensors, and loaded by transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import batch, pair, tiny
from transformers import AutoModelForCausalLM

from tecore.integrations.hf import rows
from tecore.models.decoder import Decoder
from tecore.torch import accelerate, restore

pytestmark = pytest.mark.usefixtures("no_grad")
UP = "model.layers.0.mlp.up_proj"


def distance(model, other):
    found, wanted = (each(**batch(30)).logits for each in (model, other))
    return ((found - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize(
    ("quantize", "form", "error"),
    [("int8", "int8 ", 0.1), ("int8-grouped", "int8g32", 0.05), ("int4", "int4g32", 0.4)],
)
def test_a_quantised_model_saves_for_everyone(quantize, form, error, tmp_path):
    original, fast, report = pair("qwen3", quantize)
    assert form in report.swapped[UP]
    assert "float32" in report.swapped["lm_head"]
    assert 1e-4 < distance(fast, original) < error
    fast.save_pretrained(tmp_path)
    assert not hasattr(fast.config, "quantization_config")
    wanted, ids = fast(**batch(30)).logits[0], batch(30)["input_ids"]

    decoder = Decoder(tmp_path, kv_dtype="float32")
    found = decoder.extend([decoder.sequence()], ids, all_logits=True)
    torch.testing.assert_close(torch.from_numpy(found), wanted, rtol=1e-4, atol=1e-4)

    for has_run in False, True:  # its first pass decompresses it
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
        if has_run:
            assert distance(loaded, fast) < 0.1  # each rounds activations in its own way
            weights = (model.get_submodule(UP).weight + 0 for model in (loaded, fast))
            torch.testing.assert_close(*weights, rtol=1e-6, atol=0)
        report = accelerate(loaded)
        assert (report.share, report.left) == (1, {})
        assert torch.equal(loaded(**batch(30)).logits[0], wanted)
        loaded.save_pretrained(tmp_path / "again")
        configs = (json.loads((tmp_path / at / "config.json").read_text()) for at in ("", "again"))
        assert next(configs)["quantization_config"] == next(configs)["quantization_config"]
    restore(loaded)
    assert distance(loaded, fast) < 0.1


def test_a_loaded_model_survives_a_skip_and_an_interrupt(tmp_path, monkeypatch):
    pair("qwen3", "int4")[1].save_pretrained(tmp_path)
    plain, skipped, interrupted = (AutoModelForCausalLM.from_pretrained(tmp_path) for _ in range(3))
    assert "is skipped" in accelerate(skipped, skip="o_proj").left[UP]
    assert distance(skipped, plain) < 1e-4
    monkeypatch.setattr(rows, "norm_kind", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        accelerate(interrupted)
    assert distance(interrupted, plain) == 0


def assert_runs_packed(folder, form, has_run=False):
    """Against the floats that transformers makes of it, whose activations nothing rounds."""
    dtype = "bfloat16" if form == "NVFP4" else "float32"  # which is all that it decompresses to
    floats, loaded = (AutoModelForCausalLM.from_pretrained(folder, dtype=dtype) for _ in range(2))
    if has_run:
        loaded(**batch(3))
    report = accelerate(loaded)
    assert form in report.swapped[UP]
    assert "forward" in report.swapped
    assert distance(loaded, floats) < (0.05 if form == "NVFP4" else 1e-4)
    assert report.fallbacks == {}
    loaded.save_pretrained(folder / "again")
    assert distance(AutoModelForCausalLM.from_pretrained(folder / "again"), floats) < 0.05


def test_fp8_in_blocks_runs_as_it_was_stored(tmp_path):
    pytest.importorskip("accelerate")  # without which transformers refuses it
    tiny(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [each for each in tensors if each.endswith("_proj.weight")]:
        n, k = tensors[name].shape
        tensors[name] = (tensors[name] * 500).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = (1 + torch.rand(n // 32, k // 32)) / 700
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_runs_packed(tmp_path, "fp8")


@pytest.mark.parametrize(("preset", "form"), [("FP8_DYNAMIC", "fp8"), ("NVFP4A16", "NVFP4")])
def test_compressed_small_floats_run_packed(preset, form, tmp_path):
    from compressed_tensors import ModelCompressor, quantization

    model, scheme = (
        tiny(intermediate_size=128),
        quantization.preset_name_to_scheme(preset, ["Linear"]),
    )
    scheme.input_activations = None
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, scale in model.named_parameters():
        if name.endswith("weight_scale"):
            scale.copy_(torch.randint(8, 16, scale.shape) / (8 if form == "NVFP4" else 4096))
        elif name.endswith("global_scale"):
            scale.fill_(32)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    for has_run in False, True:
        assert_runs_packed(tmp_path, form, has_run)
