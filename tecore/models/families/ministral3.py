"""Ministral 3: Mistral whose queries grow with their position."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tecore.models.config import MAX_LENGTH
from tecore.models.families.llama import project_qkv, sizes
from tecore.models.family import Gguf, family
from tecore.models.fields import Fields
from tecore.models.rotary import yarn_gain

if TYPE_CHECKING:
    from tecore.models.checkpoints.gguf_config import GgufSettings
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol

_BETA, _TRAINED = "llama_4_scaling_beta", "original_max_position_embeddings"
_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, _TRAINED: 16384}
_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, _BETA: 0.1}


def _from_gguf(config: dict[str, Any], file: GgufSettings) -> None:
    rope, key = config["rope_scaling"], "rope.scaling.yarn_log_multiplier"
    if file.get(key) and rope["rope_type"] == "yarn":
        rope["attention_factor"] /= yarn_gain(rope["factor"], file.number(key))
    rope[_BETA] = file.get("attention.temperature_scale")
    rope[_TRAINED] = file.get("rope.scaling.original_context_length")


@family(
    "ministral3",
    defaults=sizes(4096, 14336, 34, 32, 131072)
    | {"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
    | {"max_position_embeddings": 262144, "use_sliding_window": True},
    gguf=Gguf("mistral3", permuted=True, finish=_from_gguf),
    inside=["mistral3"],
)
def ministral3(model: Scope) -> Symbol:
    config = model.config
    is_given = "rope_parameters" in config or config.section("rope_scaling").values
    rope = config.rope() if is_given else Fields(_ROPE)
    beta = rope.real(_BETA) if _BETA in rope else 0
    trained = rope.number(_TRAINED, config.number("max_position_embeddings"))
    rope = Fields(rope.values | {_BETA: None, "max_position_embeddings": None}, rope.path)
    growth = model.positions(lambda at: 1 + beta * np.log1p(at // trained)) if beta else 1
    window = config.count("sliding_window", MAX_LENGTH) or None
    x = model.embed("model.embed_tokens")
    for layer in model.layers("model.layers"):
        attention = layer.module("self_attn")
        q, k, v = project_qkv(attention, layer.rms_norm("input_layernorm", x))
        q, k = attention.rotary(q, k, rope=rope)
        h = attention.attention(q * growth, k, v, window=window)
        x = x + attention.linear("o_proj", h, x.shape)
        x = x + layer.gated_mlp("mlp", layer.rms_norm("post_attention_layernorm", x))
    return model.head("lm_head", model.rms_norm("model.norm", x))
