"""Qwen2 with experts, and a shared one behind a sigmoid gate."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tecore.models.families import qwen2, qwen3_moe
from tecore.models.families.llama import sizes
from tecore.models.family import Gguf, family
from tecore.models.fields import MAX_COUNT, MAX_WIDTH

if TYPE_CHECKING:
    from tecore.models.checkpoints.gguf_config import GgufSettings
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol


def _from_gguf(config: dict[str, Any], file: GgufSettings) -> None:
    qwen3_moe.expert_width_from_gguf(config, file)
    shared = file.get("expert_shared_feed_forward_length") or file.get("feed_forward_length")
    config["shared_expert_intermediate_size"] = shared
    config["qkv_bias"] = "blk.0.attn_q.bias" in file.shapes


def shared_expert(mlp: Scope, x: Symbol) -> Symbol:
    width = mlp.config.size("shared_expert_intermediate_size", MAX_WIDTH)
    gate = mlp.activation(mlp.router("shared_expert_gate", x, 1), "sigmoid")
    return mlp.gated_mlp("shared_expert", x, width) * gate


@family(
    "qwen2_moe",
    defaults=qwen2.DEFAULTS
    | sizes(2048, 5632, 24, 16, 151936)
    | qwen3_moe.EXPERT_DEFAULTS
    | {"num_key_value_heads": 16, "qkv_bias": True, "num_experts": 60, "num_experts_per_tok": 4}
    | {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632},
    gguf=Gguf("qwen2moe", finish=_from_gguf),
)
def qwen2_moe(model: Scope) -> Symbol:
    config, layers = model.config, model.layers("model.layers")
    last = config.count("max_window_layers", MAX_COUNT)
    early = (index % 2 == 0 and index < last for index in range(len(layers)))
    x = model.embed("model.embed_tokens")
    for layer, window in zip(layers, config.windows(early, qwen2.window_size(config)), strict=True):
        h = layer.rms_norm("input_layernorm", x)
        x = x + qwen2.self_attention(layer, h, window, config.qkv_bias)
        mlp, h = layer.module("mlp"), layer.rms_norm("post_attention_layernorm", x)
        if qwen3_moe.has_experts(layer):
            x = x + shared_expert(mlp, h) + qwen3_moe.routed_experts(mlp, h)
        else:
            x = x + layer.gated_mlp("mlp", h)
    return model.head("lm_head", model.rms_norm("model.norm", x))
