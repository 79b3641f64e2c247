"""Units of error, and the comparison of a result with its reference."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Array = NDArray[Any]

FLOAT_DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
}

# One float32 operation errs by at most this, relatively, even if it rounds to odd as BFMMLA does.
F32_EPS = 2.0**-23
# The bf16 instructions of x86 and Arm flush anything smaller to zero.
F32_TINY = 2.0**-126


class MismatchError(AssertionError):
    """A result is further from its reference than the op's bound allows."""


def wide(values: ArrayLike) -> Array:
    """`values` in float64, which holds every supported dtype exactly."""
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return np.asarray(values).astype(np.float64)


def ulp(values: Array, dtype: DTypeLike) -> Array:
    """The gap between neighbouring numbers of `dtype` at each of `values`."""
    info = ml_dtypes.finfo(dtype)
    _, exponent = np.frexp(np.maximum(np.abs(values), float(info.smallest_normal)))
    return np.asarray(np.maximum(np.ldexp(1.0, exponent - 1 - info.nmant), F32_TINY))


def rounded_once(value: Array, error: Array, dtype: np.dtype[Any]) -> Expected:
    """The bound for a float32 result that is within `error` of `value`, then rounded to `dtype`."""
    return Expected(value, error + ulp(np.abs(value) + error, dtype) / 2 + F32_TINY, dtype)


def require(good: Array, what: str, **shown: Array) -> None:
    """Raise unless all of `good` holds, showing the named arrays at the first place it does not."""
    if np.all(good):
        return
    bad = np.argwhere(~np.asarray(good))
    first = tuple(int(i) for i in bad[0])
    details = ", ".join(
        f"{name} {np.broadcast_to(array, good.shape)[first]:.9g}" for name, array in shown.items()
    )
    raise MismatchError(f"{what}: {len(bad)} of {good.size} wrong; at {list(first)}: {details}")


def require_form(actual: Array, shape: tuple[int, ...], dtype: DTypeLike, what: str) -> None:
    if actual.shape != shape or actual.dtype != dtype:
        raise MismatchError(
            f"{what}: got {actual.dtype}{list(actual.shape)}, "
            f"expected {np.dtype(dtype)}{list(shape)}"
        )


def check_equal(actual: Array, expected: Array, what: str = "result") -> None:
    """Require the same dtype, shape and values. Any NaN stands for any other."""
    require_form(actual, expected.shape, expected.dtype, what)
    got, want = wide(actual), wide(expected)
    require((got == want) | (np.isnan(got) & np.isnan(want)), what, got=got, expected=want)


@dataclass(frozen=True)
class Expected:
    """A float64 result, and how far from it a kernel's result of `dtype` may lie."""

    value: Array
    bound: Array
    dtype: np.dtype[Any]
    by_row: bool = False  # whether `bound` limits the norm of each row's error, not each element

    def check(self, actual: Array, what: str = "result") -> None:
        require_form(actual, self.value.shape, self.dtype, what)
        got = wide(actual)
        with np.errstate(all="ignore"):
            overflowed = np.isinf(got) & (got == wide(self.value.astype(self.dtype)))
            settled = overflowed | (np.isnan(got) & np.isnan(self.value))
            error = np.where(settled, 0.0, np.abs(got - self.value))
            shown = {"got": got, "expected": self.value}
            if self.by_row:
                error = np.linalg.norm(error, axis=-1)
                shown = {"row norm": np.linalg.norm(self.value, axis=-1)}
            good = (error == 0) | (np.isfinite(error) & (error <= self.bound))
        require(good, what, **shown, error=error, allowed=self.bound)
