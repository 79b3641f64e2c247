"""Int8 quantisation. It is defined in float32, so these references are too, and are exact."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tecore.reference.bounds import F32_EPS, Array, MismatchError, require, require_form, wide
from tecore.reference.rowwise import F32_RELATIVE

# Beyond this many steps from zero, float32 has too few bits left to place a value on its step.
MAX_OFFSET_STEPS = 2.0**21
# Below this a scale or its inverse nears the end of float32's range, and any scale will do.
MIN_SCALE = 2.0**-100


@dataclass(frozen=True)
class Levels:
    """The int8 values for a given scale and zero point."""

    values: Array
    fused: Array  # with the multiply-add rounded once, which moves rare near-ties

    def check(self, actual: Array, rows: Array | bool = True) -> None:
        require_form(actual, self.values.shape, np.int8, "values")
        good = (actual == self.values) | (actual == self.fused) | np.logical_not(rows)
        require(good, "values", got=actual, expected=self.values)


def static_quant(x: Array, scale: ArrayLike, azp: ArrayLike | None = None) -> Levels:
    with np.errstate(all="ignore"):
        inverse = np.float32(1) / np.asarray(scale, np.float32)
        offset = np.asarray(0 if azp is None else azp).astype(np.float32)
        twice = x.astype(np.float32) * inverse + offset
        once = (wide(x) * wide(inverse) + wide(offset)).astype(np.float32)
        return Levels(_to_int8(twice), _to_int8(once))


def _to_int8(values: Array) -> Array:
    return np.where(np.isnan(values), 0, np.rint(np.clip(values, -128, 127))).astype(np.int8)


@dataclass(frozen=True)
class DynamicQuant:
    """Each row's scale and zero point by the formula, and the rows for which the formula holds.

    The other rows (constant, empty, denormal, or far from zero for their range) need only come
    back within a step, and that step is no coarser than a range widened to zero gives.
    """

    x: Array
    scale: Array
    azp: Array | None
    plain: Array
    widened_scale: Array

    @property
    def levels(self) -> Levels:
        return static_quant(self.x, self.scale, self.azp)

    def check(self, values: Array, scale: Array, azp: Array | None = None) -> None:
        _check_round_trip(self, values, scale, azp, 1.0, 0.0)
        require((scale == self.scale) | ~self.plain, "scale", got=scale, expected=self.scale)
        if azp is not None and self.azp is not None:
            require((azp == self.azp) | ~self.plain, "azp", got=azp, expected=self.azp)
        self.levels.check(values, self.plain)


def dynamic_quant(x: Array, symmetric: bool = True) -> DynamicQuant:
    with np.errstate(all="ignore"):
        single = x.astype(np.float32)
        known = ~np.isnan(single)
        low = np.min(single, axis=-1, keepdims=True, where=known, initial=np.inf)
        high = np.max(single, axis=-1, keepdims=True, where=known, initial=-np.inf)
        if symmetric:
            scale = np.maximum(np.maximum(high, -low), np.float32(0)) / np.float32(127)
            return DynamicQuant(x, scale, None, np.isfinite(scale) & (scale >= MIN_SCALE), scale)
        scale = (high - low) / np.float32(255)
        # Strictly inside the limit, as a kernel may round either way on it.
        near_zero = np.abs(low / scale) < MAX_OFFSET_STEPS * (1 - 4 * F32_EPS)
        plain = np.isfinite(scale) & (scale >= MIN_SCALE) & near_zero
        azp = np.where(plain, np.rint(np.float32(-128) - low / scale), 0).astype(np.int32)
        widened = (np.maximum(wide(high), 0) - np.minimum(wide(low), 0)) / 255
        return DynamicQuant(x, scale, azp, plain, widened)


def check_norm_quant(
    normed: Array, values: Array, scale: Array, azp: Array | None, symmetric: bool = True
) -> None:
    """Check the quantisation of a float32 norm that was never stored, given that norm in float64.

    The norm's own error rules out equality, so the values must lie within half a step of it.
    """
    formula = dynamic_quant(normed, symmetric)
    peak = np.max(np.abs(np.nan_to_num(normed)), axis=-1, keepdims=True)
    slack = 2 * F32_RELATIVE * peak
    # That error may also carry a row across the limit at which its range is widened.
    plain = formula.plain & (peak < wide(formula.scale) * MAX_OFFSET_STEPS / 2)
    _check_round_trip(formula, values, scale, azp, np.where(plain, 0.5, 1.0), slack)
    close = np.abs(wide(scale) - formula.scale) <= slack / 127
    require(close | ~plain, "scale", got=scale, expected=formula.scale)


def _check_round_trip(
    formula: DynamicQuant,
    values: Array,
    scale: Array,
    azp: Array | None,
    steps: Array | float,
    slack: Array | float,
) -> None:
    x = wide(formula.x)
    require_form(values, x.shape, np.int8, "values")
    require_form(scale, formula.scale.shape, np.float32, "scale")
    if (azp is None) != (formula.azp is None):
        raise MismatchError("azp: the asymmetric form has one, and the symmetric form has none")
    if azp is not None:
        require_form(azp, scale.shape, np.int32, "azp")
    unbounded = np.isinf(x).any(axis=-1, keepdims=True)  # nothing is promised for these rows
    widest = formula.widened_scale
    fine = (scale <= wide(widest) * 1.001) | (widest < MIN_SCALE)
    usable = np.isfinite(scale) & ((scale > 0) | (scale == widest)) & fine
    require(usable | unbounded, "scale", got=scale, widest=widest)
    with np.errstate(all="ignore"):
        back = (wide(values) - (0 if azp is None else azp)) * wide(scale)
        good = np.where(np.isnan(x), values == 0, np.abs(back - x) <= steps * wide(scale) + slack)
    require(good | unbounded, "dequantised values", got=back, expected=x, step=scale)
