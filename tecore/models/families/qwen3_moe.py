"""Qwen3 with experts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tecore.models.families import qwen2, qwen3
from tecore.models.families.llama import sizes
from tecore.models.families.mixtral import expert_count
from tecore.models.family import Gguf, family
from tecore.models.fields import MAX_COUNT, MAX_WIDTH

if TYPE_CHECKING:
    from tecore.models.checkpoints.gguf_config import GgufSettings
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol


EXPERT_DEFAULTS = {"decoder_sparse_step": 1, "norm_topk_prob": False}


def expert_width_from_gguf(config: dict[str, Any], file: GgufSettings) -> None:
    """The first files leave it out."""
    if "moe_intermediate_size" not in config:
        chosen = file.size("expert_used_count", MAX_COUNT)
        config["moe_intermediate_size"] = file.size("feed_forward_length", MAX_WIDTH) // chosen


def _from_gguf(config: dict[str, Any], file: GgufSettings) -> None:
    expert_width_from_gguf(config, file)
    config["norm_topk_prob"] = True


def has_experts(layer: Scope) -> bool:
    config, index = layer.config, layer.index or 0
    step = config.size("decoder_sparse_step", MAX_COUNT, 1)
    return index not in config.items("mlp_only_layers", int) and not (index + 1) % step


def routed_experts(mlp: Scope, x: Symbol) -> Symbol:
    config = mlp.config
    logits = mlp.router("gate", x, expert_count(config))
    choice = mlp.route(logits, config.num_experts_per_tok, renormalize=config.norm_topk_prob)
    return mlp.experts("experts", x, choice, config.size("moe_intermediate_size", MAX_WIDTH))


@family(
    "qwen3_moe",
    defaults=qwen3.DEFAULTS
    | sizes(2048, 6144, 24, 32, 151936)
    | EXPERT_DEFAULTS
    | {"num_key_value_heads": 4, "moe_intermediate_size": 768}
    | {"num_experts": 128, "num_experts_per_tok": 8},
    gguf=Gguf("qwen3moe", finish=_from_gguf),
)
def qwen3_moe(model: Scope) -> Symbol:
    window = qwen2.window_size(model.config) or None
    x = model.embed("model.embed_tokens")
    for layer in model.layers("model.layers"):
        x = x + qwen3.self_attention(layer, layer.rms_norm("input_layernorm", x), window)
        h = layer.rms_norm("post_attention_layernorm", x)
        if has_experts(layer):
            x = x + routed_experts(layer.module("mlp"), h)
        else:
            x = x + layer.gated_mlp("mlp", h)
    return model.head("lm_head", model.rms_norm("model.norm", x))
