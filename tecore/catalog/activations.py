"""Activations, plain and gated."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tecore import reference
from tecore.catalog.defined_ops import op_of
from tecore.catalog.definition import built_in
from tecore.catalog.evaluation import erfc, sigmoid
from tecore.catalog.lazy import Expr, te
from tecore.catalog.op import Use
from tecore.reference.bounds import F32_EPS, F32_TINY, Array, Expected, rounded_once, wide
from tecore.reference.rowwise import F32_RELATIVE


def _gelu(x: Expr) -> Expr:
    return 0.5 * x * (1.0 + te.erf(x * math.sqrt(0.5)))


def _gelu_tanh(x: Expr) -> Expr:
    slope = math.sqrt(2 / math.pi)
    return 0.5 * x * (1.0 + te.tanh(x * (slope * 0.044715 * (x * x) + slope)))


def _gelu_quick(x: Expr) -> Expr:
    return x * te.sigmoid(1.702 * x)


def _gated(x: te.Tensor, activation: Callable[[Expr], Expr]) -> te.Tensor:
    half = x.shape[0] // 2
    return te.compute((half,), lambda j: activation(x[j]) * x[half + j], "gated")


@built_in(elementwise=True)
def gelu(x: te.Tensor) -> te.Tensor:
    """x times the normal distribution's integral up to x."""
    return te.compute(x.shape, lambda j: _gelu(x[j]), "gelu")


@built_in(elementwise=True)
def gelu_tanh(x: te.Tensor) -> te.Tensor:
    """GELU, approximated by tanh."""
    return te.compute(x.shape, lambda j: _gelu_tanh(x[j]), "gelu")


@built_in(elementwise=True)
def gelu_quick(x: te.Tensor) -> te.Tensor:
    """x * sigmoid(1.702 x)."""
    return te.compute(x.shape, lambda j: _gelu_quick(x[j]), "gelu")


@built_in(ratio=2)
def silu_and_mul(x: te.Tensor) -> te.Tensor:
    """silu(first half of each row) * second half."""
    return _gated(x, lambda gate: gate * te.sigmoid(gate))


@built_in(ratio=2)
def gelu_and_mul(x: te.Tensor) -> te.Tensor:
    """gelu(first half of each row) * second half."""
    return _gated(x, _gelu)


@built_in(ratio=2)
def gelu_tanh_and_mul(x: te.Tensor) -> te.Tensor:
    """gelu_tanh(first half of each row) * second half."""
    return _gated(x, _gelu_tanh)


def _clamped_swiglu(gate: Expr, up: Expr) -> Expr:
    return (te.max(te.min(up, 7.0), -7.0) + 1.0) * _gelu_quick(te.min(gate, 7.0))


@built_in(ratio=2)
def swigluoai(x: te.Tensor) -> te.Tensor:
    """gpt-oss's clamped activation, whose gates and values alternate."""
    half = x.shape[0] // 2
    return te.compute((half,), lambda j: _clamped_swiglu(x[2 * j], x[2 * j + 1]), "gated")


@built_in(ratio=2)
def swigluoai_halves(x: te.Tensor) -> te.Tensor:
    """gpt-oss's clamped activation, with the gates in the first half of each row."""
    half = x.shape[0] // 2
    return te.compute((half,), lambda j: _clamped_swiglu(x[j], x[half + j]), "gated")


@built_in(elementwise=True)
def squared_relu(x: te.Tensor) -> te.Tensor:
    """max(x, 0) squared."""
    return te.compute(x.shape, lambda j: te.max(x[j], 0.0) * te.max(x[j], 0.0), "squared")


@built_in(elementwise=True)
def soft_cap(x: te.Tensor, cap: float) -> te.Tensor:
    """cap * tanh(x / cap)."""
    return te.compute(x.shape, lambda j: cap * te.tanh(x[j] / cap), "capped")


def _times_share(x: Array, share: Array, exponent: Array, up: Any, dtype: Any) -> Expected:
    """x * share * up, where a small `share` is about exp(-exponent)."""
    value = x * share * up
    # Rounding the exponent costs in proportion to it.
    error = np.abs(value) * (F32_RELATIVE + 4 * F32_EPS * np.where(x < 0, exponent, 0))
    # Near the end of float32's range the share may be flushed.
    return rounded_once(value, error + np.abs(x * up) * F32_TINY, dtype)


def _expected_gelu(x: Array, up: Any = 1.0) -> Expected:
    gate = wide(x)
    return _times_share(gate, erfc(-gate / math.sqrt(2)) / 2, gate**2 / 2, wide(up), x.dtype)


def _expected_gelu_tanh(x: Array, up: Any = 1.0) -> Expected:
    gate = wide(x)
    twice = math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)
    return _times_share(gate, sigmoid(twice), -twice, wide(up), x.dtype)


def _expected_gelu_quick(x: Array, up: Any = 1.0, cap: float = math.inf) -> Expected:
    gate = np.minimum(wide(x), cap)
    return _times_share(gate, sigmoid(1.702 * gate), -1.702 * gate, up, x.dtype)


def _expected_clamped_swiglu(gate: Array, up: Array) -> Expected:
    return _expected_gelu_quick(gate, np.clip(wide(up), -7, 7) + 1, 7)


def _expected_swigluoai(x: Array) -> Expected:
    return _expected_clamped_swiglu(x[..., ::2], x[..., 1::2])


def _expected_squared_relu(x: Array) -> Expected:
    value = np.maximum(wide(x), 0) ** 2
    return rounded_once(value, F32_EPS * value + F32_TINY, x.dtype)


def _expected_soft_cap(x: Array, cap: float) -> Expected:
    value = cap * np.tanh(wide(x) / cap)
    return rounded_once(value, F32_RELATIVE * np.abs(value) + abs(cap) * F32_TINY, x.dtype)


def _halves(expected: Callable[[Array, Array], Expected]) -> Callable[[Array], Expected]:
    return lambda x: expected(*np.split(x, 2, -1))


def _always(model: Any) -> list[Use]:
    return [Use({"hidden": model.intermediate_size})]


def _in_mlp(activation: str, gated: bool) -> Callable[[Any], list[Use]]:
    return lambda model: (
        _always(model) * ((model.activation, model.gated_mlp) == (activation, gated))
    )


OPS = [
    op_of(silu_and_mul, reference.silu_and_mul, group="small", in_model=_always),
    op_of(gelu_and_mul, _halves(_expected_gelu), group="small", in_model=_in_mlp("gelu", True)),
    op_of(
        gelu_tanh_and_mul,
        _halves(_expected_gelu_tanh),
        group="small",
        in_model=_in_mlp("gelu_tanh", True),
    ),
    op_of(gelu, _expected_gelu, group="small", in_model=_in_mlp("gelu", False)),
    op_of(
        gelu_tanh,
        _expected_gelu_tanh,
        group="small",
        in_model=_in_mlp("gelu_tanh", False),
        aliases=("gelu_new", "gelu_fast"),
    ),
    op_of(gelu_quick, _expected_gelu_quick, group="small"),
    op_of(swigluoai, _expected_swigluoai),
    op_of(swigluoai_halves, _halves(_expected_clamped_swiglu)),
    op_of(squared_relu, _expected_squared_relu),
    op_of(soft_cap, _expected_soft_cap),
]
