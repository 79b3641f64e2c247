"""GLM-4.5: partial rotary, optional norms on Q and K, and DeepSeek V3's experts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tecore.models.families import deepseek
from tecore.models.families.llama import project_qkv
from tecore.models.family import Gguf, family

if TYPE_CHECKING:
    from tecore.models.checkpoints.gguf_config import GgufSettings
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol


def _from_gguf(config: dict[str, Any], file: GgufSettings) -> None:
    deepseek.experts_from_gguf(config, file)
    config["use_qk_norm"] = "blk.0.attn_q_norm.weight" in file.shapes


def _attention(attention: Scope, x: Symbol) -> Symbol:
    q, k, v = project_qkv(attention, x, attention.config.attention_bias)
    if attention.config.use_qk_norm:
        q, k = attention.rms_norm("q_norm", q), attention.rms_norm("k_norm", k)
    q, k = attention.rotary(q, k, partial=True)
    return attention.linear("o_proj", attention.attention(q, k, v), x.shape)


@family(
    "glm4_moe",
    defaults=deepseek.EXPERT_DEFAULTS
    | {"num_key_value_heads": 8, "attention_bias": False, "use_qk_norm": False}
    | {"partial_rotary_factor": 0.5, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
    | {"n_routed_experts": 128, "first_k_dense_replace": 1}
    | {"moe_intermediate_size": 1408, "routed_scaling_factor": 1.0},
    gguf=Gguf(
        "glm4moe", names={"post_attention_layernorm": "post_attention_norm"}, finish=_from_gguf
    ),
)
def glm4_moe(model: Scope) -> Symbol:
    routers = deepseek.routers(model.config, deepseek.sigmoid_choice)
    x = model.embed("model.embed_tokens")
    for layer, router in zip(model.layers("model.layers"), routers, strict=True):
        x = x + _attention(layer.module("self_attn"), layer.rms_norm("input_layernorm", x))
        x = deepseek.add_mlp(layer, x, router)
    return model.head("lm_head", model.rms_norm("model.norm", x))
