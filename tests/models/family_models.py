"""Tiny random models of the newer families that keep keys and values, or a latent row.

    python tests/models/family_models.py LLAMA_CPP

writes their GGUF files with the converter in that folder of sources, which the tests do not need.
The present files come from the llama.cpp in llama-cpp-python 0.3.38.
"""

import copy
import functools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from tiny_models import SIZES, torch, transformers

gguf = pytest.importorskip("gguf")
safetensors = pytest.importorskip("safetensors.numpy")

DATA = Path(__file__).parent / "family_data"
WINDOWED, FULL = "sliding_attention", "full_attention"

_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0}
_YARN |= {"original_max_position_embeddings": 16}
_NO_HEAD_DIM = {"hidden_size": 64, "intermediate_size": 16}  # where it is the width over the heads
_GRANITE = _NO_HEAD_DIM | {"embedding_multiplier": 3.0, "residual_multiplier": 0.4}
_GRANITE |= {"attention_multiplier": 0.7, "logits_scaling": 2.0}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 16}
_GROUPS = _EXPERTS | {"n_routed_experts": 6, "n_group": 3, "topk_group": 2}
_GROUPS |= {"routed_scaling_factor": 1.5, "first_k_dense_replace": 1}
_LATENT = _GROUPS | {"num_key_value_heads": 4, "head_dim": 8, "q_lora_rank": 24}
_LATENT |= {"kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 20}
_MROPE = {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [4, 2, 2]}
_GEMMA_4 = {"sliding_window": 9, "global_head_dim": 32, "final_logit_softcapping": 3.0}
_GEMMA_4 |= {"intermediate_size": 32, "layer_types": [WINDOWED, FULL]}
_PER_LAYER = {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 8}
_K_AS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_MINISTRAL = {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.5}

#: name -> (model_type, fields). GGUF can say all that these do.
CONVERTIBLE = {
    "granite": ("granite", _GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granitemoe": ("granitemoe", _GRANITE | {"num_local_experts": 3}),
    "smollm3": ("smollm3", {"no_rope_layers": [0, 1]}),
    "olmo2": ("olmo2", {}),
    "olmo3": (
        "olmo3",
        {"sliding_window": 9, "layer_types": [WINDOWED, FULL]}
        | {
            "rope_parameters": {
                FULL: _YARN,
                WINDOWED: {"rope_type": "default", "rope_theta": 500.0},
            }
        },
    ),
    "ministral3": ("ministral3", {"rope_parameters": _YARN | _MINISTRAL}),
    "qwen2-moe": (
        "qwen2_moe",
        _EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 24},
    ),
    "glm4-moe": ("glm4_moe", _GROUPS | {"use_qk_norm": True, "attention_bias": True}),
    "qwen2.5-vl": ("qwen2_5_vl_text", _NO_HEAD_DIM | {"rope_parameters": _MROPE}),
    "qwen3-vl": ("qwen3_vl_text", {"rope_parameters": _MROPE | {"mrope_interleaved": True}}),
    "qwen3-vl-moe": (
        "qwen3_vl_moe_text",
        _EXPERTS | {"num_experts": 5, "moe_intermediate_size": 24, "rope_parameters": _MROPE},
    ),
    "gemma4-shared": (
        "gemma4_text",
        _GEMMA_4
        | _PER_LAYER
        | {"num_hidden_layers": 5, "layer_types": [WINDOWED, FULL, WINDOWED, WINDOWED, FULL]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4-experts": (
        "gemma4_text",
        _GEMMA_4
        | _K_AS_V
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 16},
    ),
    "deepseek-v2": (
        "deepseek_v2",
        _LATENT
        | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}
        | {"rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        _LATENT | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "glm4-moe-lite": ("glm4_moe_lite", _LATENT | {"rms_norm_eps": 1e-2, "norm_topk_prob": False}),
}
_WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
MODELS = CONVERTIBLE | {
    "smollm3-window": ("smollm3", _WINDOW | {"no_rope_layer_interval": 2}),
    "qwen2-moe-window": (
        "qwen2_moe",
        CONVERTIBLE["qwen2-moe"][1]
        | _WINDOW
        | {"mlp_only_layers": [1], "norm_topk_prob": True, "qkv_bias": False},
    ),
    "glm4-moe-plain": (
        "glm4_moe",
        _GROUPS | {"n_shared_experts": 0, "n_group": 1, "topk_group": 1},
    ),
    "gemma4-unified": (
        "gemma4_unified_text",
        _GEMMA_4 | _K_AS_V | {"attention_bias": True, "pad_token_id": 0},
    ),
    "deepseek-v2-greedy": ("deepseek_v2", _LATENT | {"attention_bias": True, "mlp_bias": True}),
    "deepseek-v3-halves": (
        "deepseek_v3",
        _LATENT | {"rope_interleave": False, "rope_parameters": _YARN, "n_shared_experts": 2},
    ),
    # Every product's rows are whole groups, so that all can be quantised.
    "deepseek-v3-wide": (
        "deepseek_v3",
        _LATENT
        | {"q_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 16, "first_k_dense_replace": 2},
    ),
    "mistral3": CONVERTIBLE["ministral3"],
    "gemma4": ("gemma4_text", CONVERTIBLE["gemma4-shared"][1] | {"pad_token_id": 0}),
    "llava": ("llama", {}),
    "llava-next": ("mistral", {"sliding_window": 9}),
    "llava-onevision": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2-vl": ("qwen2_vl_text", CONVERTIBLE["qwen2.5-vl"][1]),
}

_TOWER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
_QWEN_TOWER = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1}
_QWEN_TOWER |= {"out_hidden_size": 32, "deepstack_visual_indexes": [0]}
#: Those that lie inside a multimodal model: its type, and its vision tower's fields.
OUTER = {
    "qwen2.5-vl": ("qwen2_5_vl", _QWEN_TOWER),
    "qwen3-vl": ("qwen3_vl", _QWEN_TOWER),
    "qwen3-vl-moe": ("qwen3_vl_moe", _QWEN_TOWER),
    "mistral3": ("mistral3", _TOWER | {"model_type": "pixtral"}),
    "gemma4": ("gemma4", _TOWER | {"num_key_value_heads": 1, "position_embedding_size": 4}),
    "gemma4-unified": ("gemma4_unified", {"mm_embed_dim": 8, "patch_size": 2, "mm_posemb_size": 4}),
    "llava": ("llava", _TOWER | {"model_type": "clip_vision_model"}),
    "llava-next": ("llava_next", _TOWER | {"model_type": "clip_vision_model"}),
    "llava-onevision": ("llava_onevision", _TOWER | {"model_type": "siglip_vision_model"}),
    "qwen2-vl": ("qwen2_vl", _QWEN_TOWER | {"embed_dim": 8}),
}


def config_of(name):
    model_type, fields = MODELS[name]
    text = {"model_type": model_type} | SIZES | fields
    if name not in OUTER:
        return text
    outer, tower = OUTER[name]
    return {"model_type": outer, "text_config": text, "vision_config": tower}


def build(written):
    """Its weights are the same everywhere, and exact in every float type."""
    maker = transformers.AutoModelForCausalLM
    if "vision_config" in written:
        maker = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(**copy.deepcopy(written))
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = maker.from_config(config, **options).eval()
    random = np.random.RandomState(0)  # whose stream NumPy never changes
    for key, tensor in sorted(model.state_dict().items()):
        is_factor = tensor.ndim == 1 and ("norm" in key or "scal" in key)
        tensor.copy_(
            torch.from_numpy(np.array(random.randint(-7, 8, tensor.shape) / 32 + is_factor))
        )
    return model


_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def saved(name):
    """The model, and a folder that holds it in float32. Change neither."""
    model, folder = build(config_of(name)), Path(_FOLDER.name, name)
    model.save_pretrained(folder)
    return model, folder


def logits_of(model, tokens):
    with torch.inference_mode():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def edited_gguf(source, path, fields=(), change=lambda tensors: None):
    """A copy in float32, for which no kernel is new.

    `fields` are set, or if None dropped; "*" stands for the architecture. `change` edits a dict of
    the tensors, and may give one as its data and its type.
    """
    reader = gguf.GGUFReader(source)
    architecture = reader.fields["general.architecture"].contents()
    values = {k: v.contents() for k, v in reader.fields.items() if k.startswith(architecture)}
    values |= {key.replace("*", architecture): each for key, each in dict(fields).items()}
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    tensors = {each.name: each.data.astype(np.float32) for each in reader.tensors}
    change(tensors)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def edit_tensors(folder, change):
    tensors = safetensors.load_file(folder / "model.safetensors")
    change(tensors)
    safetensors.save_file(tensors, folder / "model.safetensors")


def transpose_experts(tensors):
    """As the published checkpoints of Qwen3-VL hold them."""
    for name in (each for each in tensors if ".experts." in each):
        tensors[name] = tensors[name].swapaxes(1, 2).copy()


def write_gguf():
    import conversion

    DATA.mkdir(exist_ok=True)
    for name in CONVERTIBLE:
        model, folder = saved(name)
        if name == "qwen3-vl-moe":
            edit_tensors(folder, transpose_experts)
        tokenizer = {"model": {"vocab": dict.fromkeys(map(str, range(96)), 0)}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        converter = conversion.get_model_class(type(model).__name__)
        for each in (
            converter,
            conversion.get_model_class("LlamaForCausalLM"),
        ):  # Mistral 3 holds one
            each.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("none")
        converter.no_mtp = converter.supports_mtp_export
        kind = conversion.base.gguf.LlamaFileType.MOSTLY_F16
        converter(folder, kind, DATA / f"{name}.gguf", model_name=name).write()


if __name__ == "__main__":
    # The converter needs its own version of the package gguf.
    sys.path[:0] = sys.argv[1], f"{sys.argv[1]}/gguf-py"
    for module in [each for each in sys.modules if each.partition(".")[0] == "gguf"]:
        del sys.modules[module]
    write_gguf()
