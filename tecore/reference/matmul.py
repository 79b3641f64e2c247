"""Float and int8 matrix products. Weights are [N,K], as in a linear layer."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tecore.reference.bounds import F32_EPS, Array, Expected, rounded_once, wide
from tecore.reference.quant import dynamic_quant, static_quant

# An epilogue rounds the accumulator, two products, the zero point's term and two sums.
EPILOGUE_ERROR = 4 * F32_EPS


def summation_error(k: int) -> float:
    """The error of a float32 sum of `k` products in any order, as a share of their magnitudes.

    The worst case grows with k, and would hide a lost term in a long sum. Roundings that are
    independent grow with its root.
    """
    return float(2 * (np.sqrt(k) + 1) * F32_EPS)


def linear(
    x: Array, weight: Array, bias: Array | None = None, dtype: DTypeLike | None = None
) -> Expected:
    a, b = wide(x), wide(weight).T
    offset = wide(0 if bias is None else bias)
    with np.errstate(all="ignore"):
        error = summation_error(len(b)) * (np.abs(a) @ np.abs(b) + np.abs(offset))
        return rounded_once(a @ b + offset, error, x.dtype if dtype is None else np.dtype(dtype))


def scaled_mm(
    values: Array,
    scale: ArrayLike,
    azp: ArrayLike | None,
    weight: Array,
    weight_scale: ArrayLike,
    bias: Array | None,
    dtype: DTypeLike,
) -> Expected:
    """`scale` and `azp` hold one entry, or one a row as [...,1]."""
    return rounded_once(*_scaled(values, scale, azp, weight, weight_scale, bias), np.dtype(dtype))


def quant_linear(
    x: Array,
    weight: Array,
    weight_scale: ArrayLike,
    bias: Array | None = None,
    *,
    symmetric: bool = True,
    input_scale: ArrayLike | None = None,
    input_azp: ArrayLike | None = None,
) -> Expected:
    """Quantise `x` for each token, or with `input_scale`, and multiply it by int8 weights."""
    if input_scale is not None:
        levels = static_quant(x, input_scale, input_azp)
        values, azp = wide(levels.values), input_azp
        scale = wide(np.asarray(input_scale, np.float32))
        doubt = np.abs(values - levels.fused)
    else:
        formula = dynamic_quant(x, symmetric)
        levels, plain, azp = formula.levels, formula.plain, formula.azp
        # Where the formula does not fix the levels, they lie within a step of x itself.
        scale = np.where(plain, formula.scale, wide(formula.widened_scale))
        exact = np.nan_to_num(wide(x)) / np.where(scale > 0, scale, 1)
        values = np.where(plain, levels.values, exact)
        doubt = np.where(plain, np.abs(values - levels.fused), 1.0)
    value, error = _scaled(values, scale, azp, weight, weight_scale, bias)
    if doubt.any():
        error = error + doubt @ np.abs(wide(weight)).T * scale * np.abs(wide(weight_scale)).ravel()
    return rounded_once(value, error, x.dtype)


def _scaled(
    values: Array,
    scale: ArrayLike,
    azp: ArrayLike | None,
    weight: Array,
    weight_scale: ArrayLike,
    bias: Array | None,
) -> tuple[Array, Array]:
    """The scaled product, and the error that a float32 epilogue may add to it."""
    b = wide(weight).T
    step = wide(scale) * wide(weight_scale).ravel()
    product = wide(values) @ b * step  # float64 sums these integers exactly
    correction = wide(0 if azp is None else azp) * b.sum(axis=0) * step
    offset = wide(0 if bias is None else bias)
    size = np.abs(product) + np.abs(correction) + np.abs(offset)
    return product - correction + offset, EPILOGUE_ERROR * size
