"""Mixtral: Mistral with experts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tecore.models.config import MAX_LENGTH, Config
from tecore.models.families import mistral
from tecore.models.families.llama import self_attention
from tecore.models.family import Gguf, family
from tecore.models.fields import MAX_COUNT

if TYPE_CHECKING:
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol


def expert_count(config: Config) -> int:
    """transformers takes either spelling. A family's default is under the second."""
    return config.size(config.first("num_local_experts", "num_experts"), MAX_COUNT)


@family(
    "mixtral",
    defaults=mistral.DEFAULTS
    | {"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
    | {"num_experts": 8, "num_experts_per_tok": 2},
    gguf=Gguf("llama", permuted=True, when=lambda file: file.get("expert_count")),
    older_names={".mlp.": ".block_sparse_moe."},
)
def mixtral(model: Scope) -> Symbol:
    config = model.config
    window = config.count("sliding_window", MAX_LENGTH) or None
    x = model.embed("model.embed_tokens")
    for layer in model.layers("model.layers"):
        x = x + self_attention(layer, layer.rms_norm("input_layernorm", x), window=window)
        h = layer.rms_norm("post_attention_layernorm", x)
        logits = layer.router("mlp.gate", h, expert_count(config))
        choice = layer.route(logits, config.num_experts_per_tok)
        parts = "w1", "w3", "w2"
        x = x + layer.experts("mlp.experts", h, choice, config.intermediate_size, parts=parts)
    return model.head("lm_head", model.rms_norm("model.norm", x))
