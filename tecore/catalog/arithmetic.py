"""The arithmetic between a model's layers: products of rows, and simple activations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tecore.catalog import evaluation
from tecore.catalog.defined_ops import op_of
from tecore.catalog.definition import built_in
from tecore.catalog.lazy import te
from tecore.reference.bounds import F32_EPS, F32_TINY, Array, Expected, rounded_once, wide
from tecore.reference.rowwise import F32_RELATIVE


@built_in(elementwise=True)
def multiply(x: te.Tensor, factor: te.Tensor) -> te.Tensor:
    """x * factor."""
    return te.compute(x.shape, lambda j: x[j] * factor[j], "product")


@built_in(elementwise=True)
def scale_row(x: te.Tensor, factor: te.Tensor) -> te.Tensor:
    """x * factor[0]."""
    return te.compute(x.shape, lambda j: x[j] * factor[0], "scaled")


@built_in(elementwise=True)
def add_scaled(x: te.Tensor, residual: te.Tensor, factor: float) -> te.Tensor:
    """residual + x * factor."""
    return te.compute(x.shape, lambda j: residual[j] + x[j] * factor, "sum")


@built_in(elementwise=True)
def relu(x: te.Tensor) -> te.Tensor:
    """max(x, 0)."""
    return te.compute(x.shape, lambda j: te.max(x[j], 0.0), "relu")


@built_in(elementwise=True)
def sigmoid(x: te.Tensor) -> te.Tensor:
    """1 / (1 + exp(-x))."""
    return te.compute(x.shape, lambda j: te.sigmoid(x[j]), "sigmoid")


@built_in(elementwise=True)
def silu(x: te.Tensor) -> te.Tensor:
    """x * sigmoid(x)."""
    return te.compute(x.shape, lambda j: x[j] * te.sigmoid(x[j]), "silu")


@built_in(elementwise=True)
def sigmoid_gate(x: te.Tensor, gate: te.Tensor) -> te.Tensor:
    """x * sigmoid(gate)."""
    return te.compute(x.shape, lambda j: x[j] * te.sigmoid(gate[j]), "gated")


def _exact(formula: Callable[[Array, Array], Array]) -> Callable[..., Expected]:
    """For one float32 operation."""

    def expected(x: Array, factor: Any = 1) -> Expected:
        value = formula(wide(x), wide(factor))
        return rounded_once(value, F32_EPS * np.abs(value) + F32_TINY, x.dtype)

    return expected


def _expected_sum(x: Array, residual: Array, factor: float) -> Expected:
    term = wide(x) * factor
    error = 2 * F32_EPS * (np.abs(term) + np.abs(wide(residual)))
    return rounded_once(term + wide(residual), error, x.dtype)


def _expected_gate(x: Any, gate: Array) -> Expected:
    value = wide(x) * evaluation.sigmoid(wide(gate))
    # Rounding the exponent costs in proportion to it.
    error = np.abs(value) * (F32_RELATIVE + 4 * F32_EPS * np.maximum(-wide(gate), 0))
    return rounded_once(value, error + np.abs(wide(x)) * F32_TINY, gate.dtype)


OPS = [
    op_of(multiply, _exact(lambda x, factor: x * factor)),
    op_of(scale_row, _exact(lambda x, factor: x * factor[..., :1])),
    op_of(add_scaled, _expected_sum),
    op_of(relu, _exact(lambda x, _: np.maximum(x, 0))),
    op_of(sigmoid, lambda x: _expected_gate(1.0, x)),
    op_of(silu, lambda x: _expected_gate(x, x)),
    op_of(sigmoid_gate, _expected_gate),
]
