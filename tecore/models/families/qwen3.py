"""Qwen3: a norm on each head of Q and K."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tecore.models.families import qwen2
from tecore.models.families.llama import project_qkv
from tecore.models.family import Gguf, family

if TYPE_CHECKING:
    from tecore.models.fields import Fields
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol


# Qwen3-Coder's use_qk_norm only restates the family.
DEFAULTS = qwen2.DEFAULTS | {"attention_bias": False, "use_qk_norm": True}


def self_attention(
    layer: Scope, x: Symbol, window: int | None, rope: Fields | None = None
) -> Symbol:
    attention, bias = layer.module("self_attn"), layer.config.attention_bias
    q, k, v = project_qkv(attention, x, bias)
    q, k = attention.rms_norm("q_norm", q), attention.rms_norm("k_norm", k)
    q, k = attention.rotary(q, k, rope=rope)
    attended = attention.attention(q, k, v, window=window)
    return attention.linear("o_proj", attended, x.shape, bias=bias)


@family("qwen3", defaults=DEFAULTS | {"head_dim": 128}, gguf=Gguf("qwen3"))
def qwen3(model: Scope) -> Symbol:
    windows = qwen2.windows(model.config)
    x = model.embed("model.embed_tokens")
    for layer, window in zip(model.layers("model.layers"), windows, strict=True):
        x = x + self_attention(layer, layer.rms_norm("input_layernorm", x), window)
        x = x + layer.gated_mlp("mlp", layer.rms_norm("post_attention_layernorm", x))
    return model.head("lm_head", model.rms_norm("model.norm", x))
