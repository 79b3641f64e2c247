"""Mixtures of experts under `accelerate`: each gate, biases, and quantised ones."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import assert_alike, batch, pair, tiny
from transformers import AutoModelForCausalLM, Mxfp4Config

from tecore.integrations.hf import experts, rows
from tecore.models.decoder import Decoder
from tecore.torch import accelerate, restore

pytestmark = pytest.mark.usefixtures("no_grad")
EXPERTS = "model.layers.1.mlp.experts"


def distance(model, other, **options):
    found, wanted = (each(**batch(30), **options).logits for each in (model, other))
    return ((found - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize(
    ("family", "settings", "kind"),
    [
        ("mixtral", {}, "silu"),
        ("mixtral", {"hidden_act": "gelu"}, "gelu"),
        ("qwen3_moe", {"hidden_act": "gelu_pytorch_tanh"}, "gelu_tanh"),
        ("gpt_oss", {}, "swigluoai"),
        ("mixtral", {"hidden_act": "gelu_10"}, None),
        ("gpt_oss", {"swiglu_limit": 9.0}, None),
    ],
)
def test_experts_are_judged_by_their_maths(family, settings, kind):
    assert experts.gate_kind(tiny(family, **settings).get_submodule(EXPERTS)) == kind


@pytest.mark.parametrize(
    ("family", "settings"),
    [("mixtral", {"hidden_act": "gelu"}), ("qwen3_moe", {}), ("gpt_oss", {})],
)
def test_every_matrix_is_packed_and_comes_back(family, settings):
    original, fast, report = pair(family, **settings)
    assert report.share == 1
    for _ in range(2):
        assert_alike(original, fast)
        assert_alike(original, fast, **batch(9), output_hidden_states=True)
        for model in original, fast:
            for parameter in model.get_submodule(EXPERTS).parameters():
                if parameter.ndim == (2 if family == "gpt_oss" else 3):
                    parameter.data[1] += 0.5
    assert set(report.fallbacks) <= {"forward"}
    restore(fast)
    torch.testing.assert_close(fast.state_dict(), original.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "quantize", "form", "error"),
    [
        ("mixtral", "int4", "int4g32", 0.4),
        ("qwen3_moe", "int8", "int8", 0.1),
        ("gpt_oss", "int8-grouped", "int8g32", 0.05),
    ],
)
def test_quantised_experts_save_for_everyone(family, quantize, form, error, tmp_path):
    original, fast, report = pair(family, quantize)
    assert form in report.swapped[EXPERTS]
    assert 1e-4 < distance(fast, original) < error
    assert 1e-4 < distance(fast, original, output_hidden_states=True) < error
    other = pair(family, quantize)[1]
    other.load_state_dict(fast.state_dict())  # which must not quantise them again
    assert len({each.get_submodule(EXPERTS).down_proj._store.layer for each in (fast, other)}) == 1
    fast.save_pretrained(tmp_path)
    has_codes = family != "gpt_oss"  # the format has no form for its stacks
    assert (
        any(".experts.1." in name for name in load_file(tmp_path / "model.safetensors"))
        == has_codes
    )

    is_same = has_codes and quantize != "int8"  # W8A8 experts are saved as W8A16
    wanted, decoder = fast(**batch(30)).logits[0], Decoder(tmp_path, kv_dtype="float32")
    found = decoder.extend([decoder.sequence()], batch(30)["input_ids"], all_logits=True)
    assert (torch.from_numpy(found) - wanted).norm() < (1e-4 if is_same else 0.1) * wanted.norm()

    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    stacks = (model.get_submodule(EXPERTS).gate_up_proj + 0 for model in (loaded, fast))
    torch.testing.assert_close(*stacks, rtol=0, atol=0)
    assert distance(loaded, fast) < 0.1
    assert (form in accelerate(loaded).swapped[EXPERTS]) == has_codes
    loaded.save_pretrained(tmp_path / "again")
    saved = (load_file(tmp_path / at / "model.safetensors") for at in ("", "again"))
    torch.testing.assert_close(*saved, rtol=0, atol=0)


def test_float_experts_beside_quantised_layers_open_again(tmp_path):
    _, fast, _ = pair("mixtral", "int8-grouped", skip="layers.0.mlp.experts")
    fast.save_pretrained(tmp_path)
    assert distance(AutoModelForCausalLM.from_pretrained(tmp_path), fast) < 0.05


def test_an_interrupt_gives_float_experts_back(monkeypatch):
    original = tiny("mixtral")
    monkeypatch.setattr(rows, "norm_kind", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        accelerate(model := copy.deepcopy(original), "int8-grouped")
    assert distance(model, original) == 0


def test_mxfp4_experts_run_as_they_were_stored_unless_they_have_changed(tmp_path):
    tiny("gpt_oss").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [each for each in tensors if each.endswith(experts.STACKS)]:
        count, k, n = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (count, n, k // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 123, (count, n, k // 32), dtype=torch.uint8)
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    original = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=Mxfp4Config(dequantize=True)
    )
    original.model.layers[0].mlp.experts.down_proj[1, 2, 3] += 1
    report = accelerate(fast := copy.deepcopy(original))
    assert "MXFP4" in report.swapped[EXPERTS]
    assert "float32" in report.swapped["model.layers.0.mlp.experts"]
    assert distance(fast, original) < 0.02
    torch.testing.assert_close(fast.state_dict(), original.state_dict(), rtol=0, atol=0)
