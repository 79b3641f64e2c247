"""Llama, and the attention that most later families took from it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tecore.models.family import Gguf, family

if TYPE_CHECKING:
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol

LLAVA = "llava", "llava_next", "llava_onevision"


def sizes(hidden: int, inner: int, layers: int, heads: int, vocabulary: int) -> dict[str, int]:
    """transformers' default sizes, which a nested config may leave out."""
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "vocab_size": vocabulary,
    }


def project_qkv(attention: Scope, x: Symbol, bias: bool = False) -> list[Symbol]:
    config = attention.config
    heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
    return [
        attention.linear(f"{name}_proj", x, (count, config.head_dim), bias=bias)
        for name, count in zip("qkv", heads, strict=True)
    ]


def self_attention(
    layer: Scope, x: Symbol, bias: bool = False, rotary: bool = True, **options: Any
) -> Symbol:
    """`options` are those of `Scope.attention`."""
    attention = layer.module("self_attn")
    q, k, v = project_qkv(attention, x, bias)
    if rotary:
        q, k = attention.rotary(q, k)
    return attention.linear("o_proj", attention.attention(q, k, v, **options), x.shape, bias=bias)


@family(
    "llama",
    defaults={"attention_bias": False, "mlp_bias": False, **sizes(4096, 11008, 32, 32, 32000)},
    gguf=Gguf("llama", permuted=True),
    inside=LLAVA,
)
def llama(model: Scope) -> Symbol:
    config = model.config
    x = model.embed("model.embed_tokens")
    for layer in model.layers("model.layers"):
        h = layer.rms_norm("input_layernorm", x)
        x = x + self_attention(layer, h, config.attention_bias)
        h = layer.rms_norm("post_attention_layernorm", x)
        x = x + layer.gated_mlp("mlp", h, bias=config.mlp_bias)
    return model.head("lm_head", model.rms_norm("model.norm", x))
