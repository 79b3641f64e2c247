"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V, and an optional window."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tecore.models.config import MAX_LENGTH, Config
from tecore.models.families.llama import LLAVA, project_qkv, sizes
from tecore.models.family import Gguf, family
from tecore.models.fields import MAX_COUNT, Fields

if TYPE_CHECKING:
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol

DEFAULTS = {
    **sizes(4096, 22016, 32, 32, 151936),
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "max_position_embeddings": 32768,
}


def window_size(config: Config) -> int:
    return config.count("sliding_window", MAX_LENGTH) if config.use_sliding_window else 0


def windows(config: Config) -> list[int | None]:
    first = config.count("max_window_layers", MAX_COUNT)
    late = (index >= first for index in range(config.num_hidden_layers))
    return config.windows(late, window_size(config))


def self_attention(
    layer: Scope, x: Symbol, window: int | None, bias: bool = True, rope: Fields | None = None
) -> Symbol:
    attention = layer.module("self_attn")
    q, k, v = project_qkv(attention, x, bias)
    q, k = attention.rotary(q, k, rope=rope)
    return attention.linear("o_proj", attention.attention(q, k, v, window=window), x.shape)


@family("qwen2", defaults=DEFAULTS, gguf=Gguf("qwen2"), inside=LLAVA)
def qwen2(model: Scope, rope: Fields | None = None) -> Symbol:
    x = model.embed("model.embed_tokens")
    for layer, window in zip(model.layers("model.layers"), windows(model.config), strict=True):
        x = x + self_attention(layer, layer.rms_norm("input_layernorm", x), window, rope=rope)
        x = x + layer.gated_mlp("mlp", layer.rms_norm("post_attention_layernorm", x))
    return model.head("lm_head", model.rms_norm("model.norm", x))
