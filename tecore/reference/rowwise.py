"""The norms, the gated activation and the rotary embedding."""

from __future__ import annotations

import numpy as np

from tecore.reference.bounds import F32_EPS, F32_TINY, Array, Expected, rounded_once, ulp, wide

F32_RELATIVE = 2e-6


def rms_norm(x: Array, weight: Array | None = None, eps: float = 1e-6) -> Expected:
    return _normalise(x, wide(x), weight, eps)


def fused_add_rms_norm(
    x: Array, residual: Array, weight: Array | None = None, eps: float = 1e-6
) -> tuple[Expected, Array]:
    """The output, and the new residual, which a kernel must match exactly."""
    with np.errstate(all="ignore"):
        total = x.astype(np.float32) + residual.astype(np.float32)
        stored = total.astype(x.dtype)
    return _normalise(stored, wide(total), weight, eps), stored


def _normalise(x: Array, measured: Array, weight: Array | None, eps: float) -> Expected:
    """`x` over the root mean square of `measured`."""
    with np.errstate(all="ignore"):
        value = wide(x) / np.sqrt(np.mean(measured**2, axis=-1, keepdims=True) + eps)
        if weight is not None:
            value = value * wide(weight)
        if x.dtype == np.float32:
            return Expected(value, F32_RELATIVE * np.abs(value) + F32_TINY, x.dtype)
        return Expected(value, ulp(value, x.dtype), x.dtype)


def silu_and_mul(x: Array) -> Expected:
    gate, up = np.split(wide(x), 2, axis=-1)
    with np.errstate(all="ignore"):
        value = gate / (1 + np.exp(-gate)) * up
        # Rounding the argument of exp costs in proportion to it, where exp(-gate) matters.
        error = np.abs(value) * (F32_RELATIVE + F32_EPS * np.maximum(-gate, 0))
        # Near the end of float32's range the sigmoid may be flushed or held.
        error += np.abs(gate * up) * 16 * F32_TINY
        return rounded_once(value, error, x.dtype)


def rotary_embedding(
    positions: Array, x: Array, head_size: int, cos_sin_cache: Array, is_neox: bool = True
) -> Expected:
    """Rotate a query or a key, given as [tokens, heads·head_size] or [tokens, heads, head_size]."""
    half = cos_sin_cache.shape[1] // 2
    heads = wide(x).reshape(len(x), int(np.prod(x.shape[1:])) // head_size, head_size)
    cos, sin = np.split(wide(cos_sin_cache[positions])[:, None, :], 2, axis=-1)
    pair = np.arange(half)
    first, second = (pair, pair + half) if is_neox else (2 * pair, 2 * pair + 1)
    a, b = heads[..., first], heads[..., second]
    value, size = heads.copy(), np.zeros_like(heads)
    value[..., first], size[..., first] = a * cos - b * sin, np.abs(a * cos) + np.abs(b * sin)
    value[..., second], size[..., second] = b * cos + a * sin, np.abs(b * cos) + np.abs(a * sin)
    return rounded_once(value.reshape(x.shape), 2 * F32_EPS * size.reshape(x.shape), x.dtype)
