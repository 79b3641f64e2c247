"""Tiny random hybrid models, built by transformers. They share their sizes, and so their kernels.

`python tests/recurrent/hybrid_models.py LLAMA_CPP` writes data/*.gguf with the converter in that
folder of sources. The present files come from the llama.cpp in llama-cpp-python 0.3.38.
"""

import copy
import functools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tecore

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

DATA = Path(__file__).parent / "data"
FULL, WINDOWED, LINEAR, CONV = "full_attention", "sliding_attention", "linear_attention", "conv"
TOKENS = np.random.RandomState(0).randint(0, 96, 6000).tolist()

_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "vocab_size": 96}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_SIZES |= {"max_position_embeddings": 8192, "pad_token_id": None, "bos_token_id": 1}
_SIZES |= {"eos_token_id": 2}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA = {"layer_types": [LINEAR, FULL, LINEAR], "linear_key_head_dim": 24}
_DELTA |= {"linear_value_head_dim": 40, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_ROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
_MROPE = {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}
_SHARED = _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64}
_CONV = {"layer_types": [CONV, FULL, CONV]}
_GRANITE = {"layer_types": [LINEAR, FULL, LINEAR], "shared_intermediate_size": 64}
_GRANITE |= {"mamba_n_heads": 4, "mamba_d_head": 40, "mamba_expand": 5, "mamba_d_state": 24}
_GRANITE |= {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
_GRANITE |= {"attention_multiplier": 0.125, "mamba_chunk_size": 16}
_NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 40, "ssm_state_size": 24, "n_groups": 2}
_NEMOTRON |= {"chunk_size": 16, "moe_shared_expert_intermediate_size": 64, **_EXPERTS}

#: name -> (model_type, fields). GGUF can say all that these do.
CONVERTIBLE = {
    "qwen3_5": ("qwen3_5_text", _DELTA | _MROPE | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA | _MROPE | _SHARED),
    "qwen3_next": ("qwen3_next", _DELTA | _SHARED | {"rope_parameters": _ROPE}),
    "lfm2": ("lfm2", _CONV | {"intermediate_size": 64, "block_multiple_of": 32}),
    "lfm2_moe": ("lfm2_moe", _CONV | _EXPERTS | {"num_dense_layers": 1, "num_experts": 4}),
    "lfm3": ("lfm3", {"layer_types": [FULL, CONV, WINDOWED], "sliding_window": 9}),
    "granite": ("granitemoehybrid", _GRANITE | {"num_local_experts": 4}),
    "granite-dense": ("granitemoehybrid", _GRANITE | {"num_local_experts": 0, "mamba_n_groups": 2}),
    "nemotron_h": (
        "nemotron_h",
        _NEMOTRON
        | {"layers_block_type": [LINEAR, "moe", FULL, "mlp"], "num_hidden_layers": 4}
        | {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 1.5},
    ),
}
MODELS = CONVERTIBLE | {
    "qwen3_next-mixed": (
        "qwen3_next",
        CONVERTIBLE["qwen3_next"][1] | {"norm_topk_prob": False, "mlp_only_layers": [1]},
    ),
    "lfm2-biased": ("lfm2", CONVERTIBLE["lfm2"][1] | {"conv_bias": True}),
    "granite-rotary": (
        "granitemoehybrid",
        CONVERTIBLE["granite-dense"][1]
        | {"position_embedding_type": "rope", "time_step_limit": (0.5, 1.0)},
    ),
    "nemotron_h-latent": (
        "nemotron_h",
        _NEMOTRON | {"layers_block_type": [LINEAR, "moe", LINEAR], "moe_latent_size": 64},
    ),
}


def disturb(model):
    """Weights that are the same everywhere, and exact in every float type."""
    random = np.random.RandomState(0)  # whose stream NumPy never changes
    for key, tensor in sorted(model.state_dict().items()):
        values = random.randint(-7, 8, tensor.shape) / 32
        is_plain = "qwen" not in model.config.model_type or "linear_attn" in key
        if key.endswith(("norm.weight", "norm_f.weight")) and is_plain:
            values += 1
        if "conv" in key and tensor.ndim == 3:
            values *= 4
        if key.endswith("A_log"):  # decays from about 0.9999 to e^-50
            values = np.resize([-9, -4, -1, 4.25], tensor.shape)
        tensor.copy_(torch.from_numpy(values))
    return model.eval()


def config_of(name):
    model_type, fields = MODELS[name]
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(_SIZES | fields))


def build(name):
    options = {"attn_implementation": "sdpa", "experts_implementation": "eager"}
    return disturb(transformers.AutoModelForCausalLM.from_config(config_of(name), **options))


_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def saved(name):
    """The model, and a folder that holds it in float16, as the GGUF files do. Change neither."""
    model, folder = build(name), Path(_FOLDER.name, name)
    copy.deepcopy(model).half().save_pretrained(folder)
    return model, folder


def logits_of(model, tokens):
    with torch.inference_mode():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def open_exact(source, **options):
    return tecore.Decoder(source, kv_dtype="float32", progress=False, **options)


def error_of(found, expected):
    """The worst row's, relative to its norm."""
    assert found.shape == expected.shape
    return (np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def write_gguf(llama_cpp):
    sys.path[:0] = llama_cpp, f"{llama_cpp}/gguf-py"
    import conversion
    import gguf

    DATA.mkdir(exist_ok=True)
    for name in CONVERTIBLE:
        model, folder = build(name), Path(_FOLDER.name, "float32", name)
        model.save_pretrained(folder)  # from float16, the converter would round -exp(A_log)
        config = folder / "config.json"
        if name.startswith(("granite", "nemotron")):  # as their real files spell them
            config.write_text(
                config.read_text().replace(LINEAR, "mamba").replace(FULL, "attention")
            )
        tokenizer = {"model": {"vocab": dict.fromkeys(map(str, range(96)), 0)}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        converter = conversion.get_model_class(type(model).__name__)
        converter.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("none")
        converter.no_mtp = converter.supports_mtp_export
        converter(
            folder, gguf.LlamaFileType.MOSTLY_F16, DATA / f"{name}.gguf", model_name=name
        ).write()


if __name__ == "__main__":
    write_gguf(sys.argv[1])
