"""gpt-oss: experts with biases, attention sinks, and a window in every other layer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tecore.models.families.llama import project_qkv
from tecore.models.families.mixtral import expert_count
from tecore.models.family import Gguf, family

if TYPE_CHECKING:
    from tecore.models.checkpoints.gguf_config import GgufSettings
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol


_CLAMPED_SWIGLU = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}


def _from_gguf(config: dict[str, Any], file: GgufSettings) -> None:
    if config["rope_scaling"]["rope_type"] == "yarn":
        config["rope_scaling"].setdefault("truncate", False)


@family(
    "gpt_oss",
    defaults=_CLAMPED_SWIGLU
    | {"head_dim": 64, "num_key_value_heads": 8, "attention_bias": True, "rms_norm_eps": 1e-5}
    | {"sliding_window": 128, "use_sliding_window": True, "max_position_embeddings": 131072}
    | {"rope_theta": 1.5e5, "num_experts": 128, "num_experts_per_tok": 4},
    gguf=Gguf(
        "gpt-oss",
        names={"post_attention_layernorm": "post_attention_norm", "mlp.router": "ffn_gate_inp"},
        finish=_from_gguf,
    ),
)
def gpt_oss(model: Scope) -> Symbol:
    config, layers = model.config, model.layers("model.layers")
    for key, value in _CLAMPED_SWIGLU.items():
        if config.number(key, value) != value:
            raise config.unsupported(key, str(value))
    rope, bias = config.rope(), config.attention_bias
    if "rope_parameters" not in config and "rope_scaling" not in config:
        rope = rope.over(_YARN | {"truncate": False})
    windows = config.windows(index % 2 == 0 for index in range(len(layers)))
    x = model.embed("model.embed_tokens")
    for layer, window in zip(layers, windows, strict=True):
        attention = layer.module("self_attn")
        q, k, v = project_qkv(attention, layer.rms_norm("input_layernorm", x), bias)
        q, k = attention.rotary(q, k, rope=rope)
        sinks = attention.weight("sinks", config.num_attention_heads)
        h = attention.attention(q, k, v, window=window, sinks=sinks)
        x = x + attention.linear("o_proj", h, x.shape, bias=bias)

        h = layer.rms_norm("post_attention_layernorm", x)
        logits = layer.router("mlp.router", h, expert_count(config), bias=True)
        choice = layer.route(logits, config.num_experts_per_tok)
        form: dict[str, Any] = {"activation": "swigluoai", "bias": True, "transposed": True}
        x = x + layer.experts("mlp.experts", h, choice, config.intermediate_size, **form)
    return model.head("lm_head", model.rms_norm("model.norm", x))
