"""LFM3: LFM2 with windows, a gate on each head of attention, and a norm after each branch too."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tecore.models.config import FULL, MAX_LENGTH, WINDOWED
from tecore.models.families import hybrid, lfm2
from tecore.models.families.lfm2 import CONV, norm
from tecore.models.families.llama import project_qkv, sizes
from tecore.models.family import family

if TYPE_CHECKING:
    from tecore.models.checkpoints.gguf_config import GgufSettings
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol

_AT_REST = 1e29  # GGUF slows the pairs that do not turn by 1e30, which LongRoPE would refuse


def _from_gguf(config: dict[str, Any], file: GgufSettings) -> None:
    attending = hybrid.attending_layers(config, file)
    kinds = zip(attending, config.get("layer_types", [FULL] * len(attending)), strict=False)
    config["layer_types"] = [kind if attends else CONV for attends, kind in kinds]
    full = config.pop("rope_scaling") | {"rope_theta": config["rope_theta"]}
    for key in full.keys() & {"short_factor", "long_factor"}:
        full[key] = [min(each, _AT_REST) for each in full[key]]
    windowed = {"rope_theta": file.number("rope.freq_base_swa", 1e4)}
    config["rope_parameters"] = {FULL: full, WINDOWED: windowed}
    config["use_sandwich_norm"] = "blk.0.post_ffw_norm.weight" in file.shapes
    config["use_attention_gate"] = any(name.endswith("attn_gate.weight") for name in file.shapes)


def _attention(layer: Scope, x: Symbol, kind: str) -> Symbol:
    attention, config = layer.module("self_attn"), layer.config
    q, k, v = project_qkv(attention, x, config.attention_bias)
    q, k = norm(attention, "q_norm", q), norm(attention, "k_norm", k)
    q, k = attention.rotary(q, k, rope=config.rope(kind), partial=True)
    window = config.size("sliding_window", MAX_LENGTH) if kind == WINDOWED else None
    h = attention.attention(q, k, v, window=window)
    if config.use_attention_gate:
        h = h * attention.activation(attention.linear("gate_proj", x, (q.heads, 1)), "sigmoid")
    return attention.linear("o_proj", h, x.shape, bias=config.attention_bias)


def _usual_kind(index: int) -> str:
    return FULL if index % 4 == 2 else WINDOWED if index and not index % 4 else CONV


@family(
    "lfm3",
    defaults={
        **lfm2.DEFAULTS,
        **sizes(2048, 7680, 24, 16, 128000),
        "num_key_value_heads": 4,
        "head_dim": 128,
        "conv_L_cache": 7,
        "sliding_window": 256,
        "use_sandwich_norm": True,
        "use_attention_gate": True,
        "attention_bias": False,
        "rope_parameters": {
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5},
            WINDOWED: {"rope_theta": 1e4},
        },
    },
    gguf=replace(
        lfm2.GGUF,
        architecture="lfm3",
        names={
            **lfm2.GGUF.names,
            "model.embedding_norm": "output_norm",
            "post_operator_norm": "post_attention_norm",
            "post_ffn_norm": "post_ffw_norm",
            "self_attn.gate_proj": "attn_gate",
        },
        finish=_from_gguf,
    ),
    older_names={"self_attn.gate_proj": "self_attn.g_proj"},
    inside=["lfm3_vl"],
)
def lfm3(model: Scope) -> Symbol:
    config, layers = model.config, model.layers("model.layers")
    kinds = hybrid.layer_kinds(config, (CONV, FULL, WINDOWED), len(layers))
    x = model.embed("model.embed_tokens")
    for layer, kind in zip(layers, kinds or map(_usual_kind, range(len(layers))), strict=True):
        h = norm(layer, "operator_norm", x)
        h = lfm2.short_conv(layer, h) if kind == CONV else _attention(layer, h, kind)
        x = x + (norm(layer, "post_operator_norm", h) if config.use_sandwich_norm else h)
        h = layer.gated_mlp("feed_forward", norm(layer, "ffn_norm", x), parts=lfm2.MLP_PARTS)
        x = x + (norm(layer, "post_ffn_norm", h) if config.use_sandwich_norm else h)
    return model.head("lm_head", norm(model, "model.embedding_norm", x))
