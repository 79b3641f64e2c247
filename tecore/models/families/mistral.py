"""Mistral: Llama with a sliding window."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tecore.models.families.llama import LLAVA, self_attention, sizes
from tecore.models.family import Gguf, family

if TYPE_CHECKING:
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol

DEFAULTS = {
    **sizes(4096, 14336, 32, 32, 32000),
    "num_key_value_heads": 8,
    "sliding_window": 4096,
    "use_sliding_window": True,  # transformers keeps the window whatever this says
    "max_position_embeddings": 131072,
}


@family("ministral", defaults=DEFAULTS)
@family(
    "mistral",
    defaults=DEFAULTS,
    gguf=Gguf("llama", permuted=True, when=lambda file: file.get("attention.sliding_window")),
    inside=["mistral3", *LLAVA],
)
def mistral(model: Scope) -> Symbol:
    layers = model.layers("model.layers")
    x = model.embed("model.embed_tokens")
    for layer, window in zip(layers, model.config.windows([True] * len(layers)), strict=True):
        x = x + self_attention(layer, layer.rms_norm("input_layernorm", x), window=window)
        x = x + layer.gated_mlp("mlp", layer.rms_norm("post_attention_layernorm", x))
    return model.head("lm_head", model.rms_norm("model.norm", x))
