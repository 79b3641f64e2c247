"""Products with grouped weights, each given as two float64 terms: scale * level, and the rest."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from tecore.reference.bounds import F32_EPS, Array, Expected, require, rounded_once, wide
from tecore.reference.matmul import summation_error

_CHUNK = 32


def quantised_activations(
    x: Array, span: int, bound: int, precision: DTypeLike = np.float64
) -> Array:
    """What the kernel multiplies: `x` rounded to 127 steps of each span's largest magnitude.

    A span takes `bound` // 8 steps instead, if in any 16 of its codes the magnitudes of the even
    pairs, or of the odd ones, add up to more than a `bound` that is not 0. Without a fused
    multiply-add, the steps are counted in float32 `precision`.
    """
    k = x.shape[-1]
    padded = np.zeros((*x.shape[:-1], -(-k // span), span), np.float32)
    padded.reshape(*x.shape[:-1], padded.shape[-2] * span)[..., :k] = x

    def rounded(steps: int) -> tuple[Array, Array]:
        peak = np.abs(padded).max(axis=-1, keepdims=True)
        scale = np.maximum(peak * np.float32(1 / steps), np.finfo(np.float32).tiny)
        codes = np.rint(padded.astype(precision) * (np.float32(1) / scale))
        return codes, codes * wide(scale)

    with np.errstate(all="ignore"):
        codes, values = rounded(127)
        if bound:
            sums = np.abs(codes).reshape(*codes.shape[:-1], span // 16, 4, 2, 2).sum(axis=(-3, -1))
            exceeds = (sums > bound).any(axis=(-2, -1))
            values = np.where(exceeds[..., None], rounded(bound // 8)[1], values)
    return np.asarray(values.reshape(*x.shape[:-1], padded.shape[-2] * span)[..., :k])


def terms_of(weight: Array) -> tuple[Array, Array]:
    """For weights whose own terms are unknown: two that are as large as their chunk's peak."""
    padded = np.pad(np.abs(weight), [(0, 0), (0, -weight.shape[1] % _CHUNK)])
    peaks = padded.reshape(len(weight), padded.shape[1] // _CHUNK, _CHUNK).max(-1).repeat(_CHUNK, 1)
    size = peaks[:, : weight.shape[1]] + 2.0**-60  # a group of zeros may have the smallest scale
    return weight + size, -size


def grouped_linear(
    x: Array,
    scaled: Array,
    rest: Array,
    bias: Array | None = None,
    span: int = _CHUNK,
    bound: int = 0,
) -> Expected:
    """`span` and `bound` say how the activations are quantised."""
    a, offset = quantised_activations(x, span, bound), wide(0 if bias is None else bias)
    with np.errstate(all="ignore"):
        # A byte may be shifted by 128 on its way, which at most triples the terms.
        size = np.abs(a) @ (np.abs(scaled) + np.abs(rest)).T + np.abs(offset)
        error = 3 * summation_error(a.shape[-1] // 16) * size
        if (doubt := np.abs(a - quantised_activations(x, span, bound, np.float32))).any():
            error = error + doubt @ np.abs(scaled + rest).T
        return rounded_once(a @ (scaled + rest).T + offset, error, x.dtype)


def rows(scaled: Array, rest: Array, dtype: DTypeLike) -> Expected:
    """A GGUF type's reference values have been rounded to float32, as the kernel's are."""
    return rounded_once(scaled + rest, 2 * F32_EPS * np.abs(scaled + rest), np.dtype(dtype))


def check_quantised(weight: Array, restored: Array, bits: int, group: int) -> None:
    """A searched grid must beat, on the whole, the plain one that spans each group's range."""
    groups = wide(weight).reshape(-1, group)
    step = 2 * np.abs(groups).max(axis=1, keepdims=True) / (2**bits - 2)
    plain = np.rint(groups / np.where(step > 0, step, 1)) * step
    error, allowed = np.linalg.norm(restored - wide(weight)), np.linalg.norm(plain - groups)
    shown = {"error": np.asarray(error), "allowed": np.asarray(allowed)}
    require(np.asarray(error <= allowed), "quantised weights", **shown)
