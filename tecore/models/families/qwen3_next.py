"""Qwen3-Next: Qwen3.5 with experts, whose delta rule's inputs are stored key head by key head."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from tecore.models.families import qwen3_5, qwen3_5_moe, qwen3_moe
from tecore.models.families.llama import sizes
from tecore.models.family import family

if TYPE_CHECKING:
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol


def _project(mixer: Scope, x: Symbol) -> list[Symbol]:
    config = mixer.config
    groups = config.size("linear_num_key_heads", config.linear_num_value_heads)

    def parts(name: str, *widths: int) -> list[Symbol]:
        shares = [width // groups for width in widths]
        grouped = mixer.linear(name, x, (groups, sum(shares)))
        return [each.reshape(-1) for each in grouped.split(*shares)]

    if mixer.has("in_proj_qkv"):  # all but the first GGUF files
        qkv, z = qwen3_5.project_qkv_z(mixer, x)
    else:
        keys, values = qwen3_5.delta_widths(config)
        q, k, v, z = parts("in_proj_qkvz", keys, keys, values, values)
        qkv = mixer.concat(q, k, v)
    return [qkv, z, *parts("in_proj_ba", *[config.linear_num_value_heads] * 2)]


def _mlp(layer: Scope, x: Symbol) -> Symbol:
    return (
        qwen3_5_moe.experts(layer, x) if qwen3_moe.has_experts(layer) else layer.gated_mlp("mlp", x)
    )


@family(
    "qwen3_next",
    defaults=qwen3_5_moe.DEFAULTS
    | sizes(2048, 5632, 48, 16, 151936)
    | {"num_experts": 512, "num_experts_per_tok": 10},
    gguf=replace(qwen3_5.GGUF, architecture="qwen3next"),
)
def qwen3_next(model: Scope) -> Symbol:
    return qwen3_5.logits(model, _mlp, _project)
