"""The maths of a model that `Decoder` runs, read from its config. Anything else is refused."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tecore.catalog.spec import check_head_dim
from tecore.models.config import (
    MAX_COUNT,
    MAX_WIDTH,
    activation_field,
    language_model,
    shape_from_config,
)
from tecore.models.families import FAMILIES, OPTIONS, Family
from tecore.models.fields import Fields
from tecore.models.rotary import Rotary, read_rotary
from tecore.models.shape import ModelShape

MAX_LENGTH = (1 << 30) - 1

_WINDOWED, _FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True)
class Routing:
    experts: int
    chosen: int
    renormalise: bool  # whether the chosen experts' weights add up to 1


@dataclass(frozen=True)
class LayerKind:
    """What differs from layer to layer."""

    window: int | None
    rotary: Rotary
    mlp_size: int
    routing: Routing | None


@dataclass(frozen=True)
class Architecture:
    family: Family
    shape: ModelShape
    layers: tuple[LayerKind, ...]
    eps: float
    biases: frozenset[str]  # of the projections "q", "k", "v", "o", "gate", "up", "down" and so on
    attention_scale: float
    attention_cap: float  # 0 for none
    logit_cap: float
    tied: bool

    @property
    def long_after(self) -> int:
        """The length past which LongRoPE changes every angle, or 0."""
        return max(layer.rotary.long_after for layer in self.layers)


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    """Raises ValueError, naming the family or the field, unless `Decoder` can run it rightly."""
    whole, text, model_type = language_model(config)
    family = FAMILIES.get(model_type, Family())
    if not family.runs:
        known = ", ".join(name for name, each in FAMILIES.items() if each.runs)
        raise ValueError(f"Decoder does not run the model type {model_type!r}; it runs {known}")
    _refuse_other_maths(whole, text, family)
    shape = shape_from_config("", config)
    check_head_dim(shape.head_dim)
    if shape.activation not in ("silu", "gelu", "gelu_tanh", family.activation):
        raise text.unsupported(activation_field(family), "SiLU and GELU")
    text = text.over(family.defaults)

    def option(key: str, default: float) -> float:
        return text.number(key) if text.literal(key) else default

    biases = set(family.biases)
    if "attention_bias" in family.options and text.flag("attention_bias"):
        biases |= {"q", "k", "v", "o"}
    if text.flag("mlp_bias"):
        biases |= {"gate", "up", "down"}
    windows = _windows(text, family, shape.num_layers)
    rotaries = {
        windowed: _rotary(text, family, shape.head_dim, windowed)
        for windowed in {window is not None for window in windows}
    }
    return Architecture(
        family=family,
        shape=shape,
        layers=tuple(
            LayerKind(window, rotaries[window is not None], *mlp)
            for window, mlp in zip(windows, _mlps(text, family, shape), strict=True)
        ),
        eps=text.number("rms_norm_eps", 1e-6),
        biases=frozenset(biases),
        attention_scale=option("query_pre_attn_scalar", shape.head_dim) ** -0.5,
        attention_cap=option("attn_logit_softcapping", 0.0),
        logit_cap=option("final_logit_softcapping", 0.0),
        tied=whole.flag("tie_word_embeddings", text.flag("tie_word_embeddings")),
    )


def _refuse_other_maths(whole: Fields, text: Fields, family: Family) -> None:
    outer = whole.text("model_type")
    if text is not whole and outer and not FAMILIES.get(outer, Family()).runs:
        raise whole.unsupported("model_type")
    heads = whole.items("architectures", str)
    if heads and not any(each.endswith(("CausalLM", "ConditionalGeneration")) for each in heads):
        raise whole.unsupported("architectures", "causal language models")
    # Qwen's configs carry a window that is switched off, and so do Llamas made from them.
    switched_off = ("sliding_window",) * (text.literal("use_sliding_window") is False)
    for key, harmless in OPTIONS.items():
        obeyed = key in family.options + switched_off
        if key in text and not obeyed and text.literal(key) not in harmless:
            raise text.unsupported(key)
    experts = text.first("num_local_experts", "num_experts", "n_routed_experts")
    if not family.experts and text.literal(experts, 0) not in (0, 1):
        raise text.unsupported(experts)


def _windows(text: Fields, family: Family, layers: int) -> list[int | None]:
    switched = "use_sliding_window" in family.options
    used = "sliding_window" in family.options and text.flag("use_sliding_window", not switched)
    window = (text.count("sliding_window", MAX_LENGTH) if used else 0) or None
    kinds = text.items("layer_types", str, layers)
    if set(kinds) - {_WINDOWED, _FULL} or (_WINDOWED in kinds and window is None):
        raise text.unsupported("layer_types", f"{_FULL}, and {_WINDOWED} with a sliding_window")
    if kinds and "layer_types" in family.options:
        return [window if kind == _WINDOWED else None for kind in kinds]
    if window and _FULL in kinds:
        raise text.unsupported("layer_types")
    if family.window_period:
        period = text.size("sliding_window_pattern", MAX_COUNT, family.window_period)
        return [window if (index + 1) % period else None for index in range(layers)]
    by_depth = switched and "layer_types" in family.options
    first = text.count("max_window_layers", MAX_COUNT) if by_depth else 0
    return [window if index >= first else None for index in range(layers)]


def _rotary(text: Fields, family: Family, head_dim: int, windowed: bool) -> Rotary:
    """transformers 4 wrote rope_theta and rope_scaling; 5 writes rope_parameters."""
    own, scaling = text.section("rope_parameters"), text.section("rope_scaling")
    theta = text.number("rope_theta", 1e4)
    if _FULL in own or _WINDOWED in own:
        own = own.section(_WINDOWED if windowed else _FULL)
    elif family.local_theta and own.values:
        raise text.unsupported("rope_parameters", f"those given for {_FULL} and {_WINDOWED}")
    if family.local_theta and windowed:
        rope, theta = own, text.number("rope_local_base_freq", family.local_theta)
    elif family.local_theta:
        rope = scaling.over(own.values) if scaling.values else own
    else:
        rope = scaling if scaling.values else own

    values = {
        "rope_theta": theta,
        "partial_rotary_factor": text.values.get("partial_rotary_factor"),
    }
    values |= rope.values
    if trained := text.values.get("original_max_position_embeddings"):
        values["original_max_position_embeddings"] = trained
    if "partial_rotary_factor" in family.options:
        if rope.text(rope.first("rope_type", "type")) in ("su", "yarn"):  # Phi-3's old names
            values["rope_type"] = "longrope"
    elif rope.literal("partial_rotary_factor", 1) != 1:
        raise rope.unsupported("partial_rotary_factor")
    context = text.number("max_position_embeddings", 2048)
    return read_rotary(Fields(values, rope.path), head_dim, context)


def _mlps(text: Fields, family: Family, shape: ModelShape) -> list[tuple[int, Routing | None]]:
    if not family.experts:
        return [(text.size("intermediate_size", MAX_WIDTH), None)] * shape.num_layers
    experts = text.size(text.first("num_local_experts", "num_experts"), MAX_COUNT)
    renormalise = text.flag("norm_topk_prob", "norm_topk_prob" not in family.options)
    routing = Routing(experts, text.size("num_experts_per_tok", experts), renormalise)
    dense, step = text.items("mlp_only_layers", int), text.size("decoder_sparse_step", MAX_COUNT, 1)
    return [
        (text.size("intermediate_size", MAX_WIDTH), None)
        if index in dense or (index + 1) % step
        else (shape.intermediate_size, routing)
        for index in range(shape.num_layers)
    ]
