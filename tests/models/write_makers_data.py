"""Writes the MLX, ModelOpt and LoRA folders of tests/models/data, with each maker's own code.

    python tests/models/write_makers_data.py LLAMA_CPP

The present files come from mlx-lm 0.32.2, nvidia-modelopt 0.49.0, peft 0.22.0, and the llama.cpp in
llama-cpp-python 0.3.38. The tests need none of those. Beside quantised weights, products.json has
each matrix, as its maker decodes it, times `probe`.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tiny_models
from safetensors.torch import save_file
from tiny_models import DATA, torch


def probe(k):
    return np.cos(np.arange(k))


def new_folder(name):
    shutil.rmtree(DATA / name, ignore_errors=True)
    (DATA / name).mkdir()
    return DATA / name


def write_products(folder, matrices):
    products = {name: np.asarray(w, float) @ probe(w.shape[-1]) for name, w in matrices.items()}
    text = json.dumps({name: each.ravel().round(7).tolist() for name, each in products.items()})
    (folder / "products.json").write_text(text + "\n")


def write_mlx(name, model_name, settings_of):
    import mlx.core as mx
    from mlx_lm import utils

    folder = new_folder(name)
    with tempfile.TemporaryDirectory() as floats:
        tiny_models.build(model_name).half().save_pretrained(floats)
        config = json.loads(Path(floats, "config.json").read_text())
        config["rope_theta"] = config["rope_parameters"]["rope_theta"]  # its older spellings
        if "num_local_experts" in config:
            config["num_experts"] = config.pop("num_local_experts")
        Path(floats, "config.json").write_text(json.dumps(config))
        model, config = utils.load_model(Path(floats))
    model, config = utils.quantize_model(model, config, 32, 4, quant_predicate=settings_of)
    matrices = {}
    for key, module in model.named_modules():
        if "scales" in module:
            scales, biases = module["scales"], module.get("biases")
            if module.mode == "affine":
                scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
            settings = module.group_size, module.bits, module.mode
            values = mx.dequantize(module["weight"], scales, biases, *settings)
            matrices[key] = np.array(values.astype(mx.float32))
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")
    (folder / "model.safetensors.index.json").unlink()
    write_products(folder, matrices)


def mixed_mlx(path, module):
    return {
        "q_proj": {"group_size": 64, "bits": 8},
        "k_proj": {"group_size": 32, "bits": 3},
        "v_proj": {"group_size": 32, "bits": 6},
        "o_proj": {"group_size": 32, "bits": 4, "mode": "mxfp4"},
        "gate_proj": {"group_size": 16, "bits": 4, "mode": "nvfp4"},
        "up_proj": {"group_size": 32, "bits": 8, "mode": "mxfp8"},
        "lm_head": False,
    }.get(path.rpartition(".")[2], True)


def write_modelopt():
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    folder, model, matrices = new_folder("modelopt-nvfp4"), tiny_models.build("wide").half(), {}
    tensors = dict(model.state_dict())
    for name in [key.removesuffix(".weight") for key in tensors if "_proj" in key]:
        weight = tensors[f"{name}.weight"].float() * torch.linspace(0.1, 1, 64)
        packed, scale, whole = NVFP4QTensor.quantize(weight, 16)
        options = {"scale": scale, "double_scale": whole, "block_sizes": {-1: 16}}
        matrices[name] = packed.dequantize(torch.float32, **options).numpy()
        stored = packed._quantized_data, scale, whole, torch.tensor(1.0)
        kinds = "weight", "weight_scale", "weight_scale_2", "input_scale"
        tensors |= {f"{name}.{kind}": each for kind, each in zip(kinds, stored, strict=True)}
    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
    older = {"producer": {"name": "modelopt"}, "quantization": settings}
    config = {"quantization_config": convert_hf_quant_config_format(older)}
    (folder / "config.json").write_text(json.dumps(model.config.to_diff_dict() | config) + "\n")
    save_file(tensors, folder / "model.safetensors")
    write_products(folder, matrices)


def write_lora(llama_cpp):
    import peft

    model, base = tiny_models.build("llama"), tiny_models.saved("llama")[1]
    targets = ["embed_tokens", "q_proj", "k_proj", "o_proj", "gate_proj", "down_proj", "lm_head"]
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=2, target_modules=targets, init_lora_weights=False)
    model, folder = peft.get_peft_model(model, config), new_folder("lora")
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    np.save(folder / "last_logits.npy", tiny_models.logits_of(model)[-4:].astype(np.float32))
    script, output = f"{llama_cpp}/convert_lora_to_gguf.py", DATA / "lora.gguf"
    options = "--base", base, "--outfile", output, "--outtype", "f32"
    subprocess.run([sys.executable, script, *options, folder], check=True)


if __name__ == "__main__":
    write_mlx("mlx-mixed", "wide", mixed_mlx)
    write_mlx("mlx-experts", "qwen3-moe", lambda path, module: True)
    write_modelopt()
    write_lora(sys.argv[1])
