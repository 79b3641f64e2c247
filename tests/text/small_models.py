"""Random Llamas whose next token depends mostly on the last, so that their texts repeat."""

import json

import numpy as np
import pytest
from small_vocabularies import ID, write_folder

import tecore

safetensors = pytest.importorskip("safetensors.numpy")

SIZES = {
    "model_type": "llama",
    "dtype": "float32",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "tie_word_embeddings": False,
}
_MATRICES = {
    "self_attn.q_proj": (64, 32),
    "self_attn.k_proj": (32, 32),
    "self_attn.v_proj": (32, 32),
    "self_attn.o_proj": (32, 64),
    "mlp.gate_proj": (64, 32),
    "mlp.up_proj": (64, 32),
    "mlp.down_proj": (32, 64),
}


def write_model(folder, mixing=0.15, vocabulary=len(ID), says=(), **config):  # noqa: B008
    """`mixing` scales its layer. Given `says`, each of those tokens is followed by the next."""
    rng = np.random.default_rng(0)
    weights = {
        f"model.layers.0.{name}.weight": rng.standard_normal(shape) * mixing
        for name, shape in _MATRICES.items()
    }
    for norm in "layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm":
        weights[f"model.{norm}.weight"] = np.ones(32)
    embedding, head = (rng.standard_normal((300, 32))[:vocabulary] for _ in range(2))
    head[list(says[1:])] = embedding[list(says[:-1])] * 8
    weights |= {"model.embed_tokens.weight": embedding, "lm_head.weight": head / 2}
    write_folder(folder)
    stored = {name: each.astype(np.float32) for name, each in weights.items()}
    safetensors.save_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(SIZES | {"vocab_size": vocabulary} | config))
    return folder


def open_model(folder, **options):
    return tecore.Decoder(folder, kv_dtype="float32", progress=False, **options)
