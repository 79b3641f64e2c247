"""A stand-in for a model that `Decoder` does not run: a plain transformer of the same sizes.

`build`, `tune` and `bench` trace it to find the single ops that another engine would call.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from tecore.catalog.spec import MAX_HEAD_DIM
from tecore.models.config import Config, language_model
from tecore.models.families import all_families
from tecore.models.families.llama import project_qkv
from tecore.models.family import Family
from tecore.models.fields import MAX_WIDTH
from tecore.models.scope import Scope
from tecore.models.scope.base import ACTIVATIONS
from tecore.models.symbols import Symbol

_KV = "num_key_value_heads"
_UNGATED = {"layer_norm": True, "gated": False}
_CLASSIC = _UNGATED | {"hidden_act": "gelu"}
_FOURFOLD = _CLASSIC | {"expansion_ratio": 4}
#: What a model type says that its config does not.
_DEFAULTS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["phi", "gpt_neox"], _CLASSIC),
    **dict.fromkeys(["bloom", "mpt"], _FOURFOLD),
    **dict.fromkeys(["gpt2", "gptj"], _UNGATED | {"activation_function": "gelu_new"}),
    "opt": _UNGATED | {"activation_function": "relu"},
    "falcon": _FOURFOLD | {"multi_query": True},
    "starcoder2": _CLASSIC | {_KV: 2},
    "phimoe": {"layer_norm": True, _KV: 8},
    "exaone4": {_KV: 32},
    "chatglm": {"layer_norm": False},
}
_RECURRENT_FIELDS = "linear_key_head_dim", "mamba_d_state", "ssm_state_size", "conv_L_cache"


def outline_family(config: Mapping[str, Any]) -> Family:
    model_type = language_model(config)[2]
    known = all_families().get(model_type)
    defaults = {"layer_norm": False, **known.defaults} if known else _DEFAULTS.get(model_type, {})
    return Family(model_type, _outline, {"gated": True, **defaults})


def _has_attention(config: Config) -> bool:
    fits = config.head_dim % 8 == 0 and config.head_dim <= MAX_HEAD_DIM
    return fits and "kv_lora_rank" not in config


def _outline(model: Scope) -> Symbol:
    config = model.config
    # Some RMSNorm models reuse the field's name, so it decides only for unknown types.
    has_its_eps = config.first("layer_norm_eps", "layer_norm_epsilon") in config
    is_layer_norm = config.flag("layer_norm", has_its_eps and "rms_norm_eps" not in config)
    activation = config.hidden_act if config.hidden_act in ACTIVATIONS else "silu"
    width = config.count("moe_intermediate_size", MAX_WIDTH) or config.intermediate_size

    def norm(x: Symbol) -> Symbol:
        return model.layer_norm("norm", x, 1) if is_layer_norm else model.rms_norm("norm", x, eps=1)

    x = model.embed("model.embed_tokens")
    for layer in model.layers("model.layers"):
        q, k, v = project_qkv(layer, norm(x))
        x = x + layer.linear(
            "o", layer.attention(q, k, v) if _has_attention(config) else q, x.shape
        )
        if config.gated:
            x = x + layer.gated_mlp("", norm(x), width, activation=activation)
        else:
            h = layer.activation(layer.linear("gate_up", norm(x), width), activation)
            x = x + layer.linear("down", h, x.shape)
    return model.head("lm_head", norm(x))


def left_out(config: Config, model_type: str) -> Iterator[str]:
    """A sentence for each part of the model that its outline lacks."""
    if model_type not in _DEFAULTS and model_type not in all_families():
        subject = f"The model type {model_type!r} is unknown" if model_type else "No model_type"
        yield f"{subject}: its layers are taken to be like Llama's."
    if config.hidden_act not in ACTIVATIONS:
        yield f"The MLP's {config.hidden_act!r} activation has no kernel."
    if "kv_lora_rank" in config:
        yield "Its multi-head latent attention (MLA) is not covered."
    elif not _has_attention(config):
        sizes = f"only multiples of 8 up to {MAX_HEAD_DIM}"
        yield f"Attention has no kernel for head size {config.head_dim}, {sizes}."
    if config.first(*_RECURRENT_FIELDS) in config:
        yield "Its linear-attention, convolution or state-space layers are not covered."
