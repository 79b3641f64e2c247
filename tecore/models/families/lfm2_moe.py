"""LFM2 with experts in all but its first layers."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tecore.models.families import lfm2
from tecore.models.families.llama import sizes
from tecore.models.families.mixtral import expert_count
from tecore.models.family import family

if TYPE_CHECKING:
    from tecore.models.checkpoints.gguf_config import GgufSettings
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol

_SIGMOID = 2  # among GGUF's gating functions


def _from_gguf(config: dict[str, Any], file: GgufSettings) -> None:
    lfm2.from_gguf(config, file)
    if file.literal("expert_gating_func", _SIGMOID) != _SIGMOID:
        raise file.unsupported("expert_gating_func", f"{_SIGMOID}, the sigmoid")
    config["num_dense_layers"] = file.get("leading_dense_block_count", 0)
    config["use_expert_bias"] = any(name.endswith("exp_probs_b.bias") for name in file.shapes)


def _mlp(layer: Scope, x: Symbol) -> Symbol:
    config, mlp = layer.config, layer.module("feed_forward")
    if (layer.index or 0) < config.num_dense_layers:
        return layer.gated_mlp("feed_forward", x, parts=lfm2.MLP_PARTS)
    count = expert_count(config)
    choice = mlp.route(
        mlp.router("gate", x, count),
        config.num_experts_per_tok,
        scoring="sigmoid",
        renormalize=config.norm_topk_prob,
        bias=mlp.weight("expert_bias", count) if config.use_expert_bias else None,
        scale=config.routed_scaling_factor,
        eps=1e-6,
    )
    return mlp.experts("experts", x, choice, config.moe_intermediate_size, parts=lfm2.MLP_PARTS)


@family(
    "lfm2_moe",
    defaults={
        **lfm2.DEFAULTS,
        **sizes(2048, 7168, 32, 32, 65536),
        "moe_intermediate_size": 1792,
        "num_dense_layers": 2,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "use_expert_bias": True,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    },
    gguf=replace(
        lfm2.GGUF,
        architecture="lfm2moe",
        fields={**lfm2.GGUF.fields, "expert_weights_scale": "routed_scaling_factor"},
        names={
            **lfm2.GGUF.names,
            "feed_forward.gate": "ffn_gate_inp",
            "feed_forward.expert_bias": "exp_probs_b.bias",
        },
        finish=_from_gguf,
    ),
    older_names={".w1": ".gate_proj", ".w3": ".up_proj", ".w2": ".down_proj"},  # MLX's
    inside=["lfm2_vl"],
)
def lfm2_moe(model: Scope) -> Symbol:
    return lfm2.logits(model, _mlp)
