"""Granite: Llama with multipliers on the embedding, the branches, the scores and the logits."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tecore.models.families.llama import self_attention, sizes
from tecore.models.family import Gguf, family

if TYPE_CHECKING:
    from tecore.models.checkpoints.gguf_config import GgufSettings
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol

_MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "attention.scale": "attention_multiplier",
    "logit_scale": "logits_scaling",
}
_DEFAULTS = {
    **sizes(4096, 11008, 32, 32, 32000),
    **dict.fromkeys(_MULTIPLIERS.values(), 1.0),
    "attention_bias": False,
}


def _from_gguf(config: dict[str, Any], file: GgufSettings) -> None:
    for field in _MULTIPLIERS.values():  # 0 means that there is none
        usual = config["head_dim"] ** -0.5 if field == "attention_multiplier" else 1.0
        config[field] = config.get(field) or usual
    file.require("rope.scaling.finetuned", True)  # Granite's switch for rotary
    # A Granite 4 with no Mamba layer is stored as this architecture, but keeps its own keys.
    file.read |= {key for key in file.values if key.startswith("ssm.")}
    file.read.add("expert_shared_feed_forward_length")


def _gguf(architecture: str) -> Gguf:
    names = {"block_sparse_moe.router": "ffn_gate_inp"}
    return Gguf(architecture, _MULTIPLIERS, names, permuted=True, finish=_from_gguf)


def _logits(model: Scope, mlp: Callable[[Scope, Symbol], Symbol]) -> Symbol:
    config = model.config
    branch, scale = config.number("residual_multiplier"), config.attention_multiplier
    x = model.embed("model.embed_tokens") * config.number("embedding_multiplier")
    for layer in model.layers("model.layers"):
        h = layer.rms_norm("input_layernorm", x)
        x = x + self_attention(layer, h, config.attention_bias, scale=scale) * branch
        x = x + mlp(layer, layer.rms_norm("post_attention_layernorm", x)) * branch
    return model.head("lm_head", model.rms_norm("model.norm", x)) / config.number("logits_scaling")


@family("granite", defaults=_DEFAULTS | {"mlp_bias": False}, gguf=_gguf("granite"))
def granite(model: Scope) -> Symbol:
    return _logits(model, lambda layer, x: layer.gated_mlp("mlp", x, bias=model.config.mlp_bias))


def _experts(layer: Scope, x: Symbol) -> Symbol:
    config, moe = layer.config, layer.module("block_sparse_moe")
    router = "router.layer" if moe.has("router.layer") else "router"  # in files, and in memory
    choice = moe.route(moe.router(router, x, config.num_local_experts), config.num_experts_per_tok)
    return moe.experts("experts", x, choice, config.intermediate_size)


@family(
    "granitemoe",
    defaults=_DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2},
    gguf=_gguf("granitemoe"),
    older_names={
        "experts.gate_up_proj": "input_linear.weight",
        "experts.down_proj": "output_linear.weight",
    },
)
def granitemoe(model: Scope) -> Symbol:
    return _logits(model, _experts)
