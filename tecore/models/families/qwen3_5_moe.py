"""Qwen3.5 with experts, and a shared one behind a gate."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from tecore.models.families import qwen2_moe, qwen3_5, qwen3_moe
from tecore.models.families.llama import sizes
from tecore.models.family import family

if TYPE_CHECKING:
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol

DEFAULTS = {
    **qwen3_5.DEFAULTS,
    **sizes(2048, 5632, 40, 16, 248320),
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}


def experts(layer: Scope, x: Symbol) -> Symbol:
    mlp = layer.module("mlp")
    return qwen2_moe.shared_expert(mlp, x) + qwen3_moe.routed_experts(mlp, x)


@family(
    "qwen3_5_moe_text",
    defaults=DEFAULTS,
    gguf=replace(qwen3_5.GGUF, architecture="qwen35moe"),
    inside=["qwen3_5_moe"],
)
def qwen3_5_moe(model: Scope) -> Symbol:
    return qwen3_5.logits(model, experts)
