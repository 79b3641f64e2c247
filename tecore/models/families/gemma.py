"""Gemma: GELU, norms that scale by 1 + weight, and scaled embeddings."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tecore.models.families.llama import self_attention, sizes
from tecore.models.family import Gguf, family

if TYPE_CHECKING:
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol

DEFAULTS = {
    "head_dim": 256,
    "attention_bias": False,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}


def norm(scope: Scope, name: str, x: Symbol) -> Symbol:
    return scope.rms_norm(name, x, plus_one=True)


@family(
    "gemma",
    defaults=DEFAULTS
    | sizes(3072, 24576, 28, 16, 256000)
    | {"num_key_value_heads": 16, "hidden_act": "gelu_pytorch_tanh"},
    gguf=Gguf("gemma"),
)
def gemma(model: Scope) -> Symbol:
    config = model.config
    # The first configs' "gelu" meant the form with tanh.
    activation = "gelu_tanh" if config.hidden_act == "gelu" else None
    x = model.embed("model.embed_tokens") * config.hidden_size**0.5
    for layer in model.layers("model.layers"):
        x = x + self_attention(layer, norm(layer, "input_layernorm", x), config.attention_bias)
        h = norm(layer, "post_attention_layernorm", x)
        x = x + layer.gated_mlp("mlp", h, activation=activation)
    return model.head("lm_head", norm(model, "model.norm", x))
