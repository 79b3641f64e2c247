"""Arrays for workloads, and samples of their rows."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import DTypeLike

from tecore.reference.bounds import FLOAT_DTYPES, Array

CACHE_LINE = 64
# Larger arrays repeat this many values. It is prime, so no two rows come out alike.
FRESH_VALUES = 1_000_003


def itemsize(dtype: str) -> int:
    return FLOAT_DTYPES[dtype].itemsize


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Aligned to a cache line, as torch's tensors are, so that luck does not move a timing."""
    dtype = np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def copy(array: Array) -> Array:
    result = zeros(array.shape, array.dtype)
    result[...] = array
    return result


def normal(seed: int, shape: tuple[int, ...], dtype: DTypeLike, spread: float = 1.0) -> Array:
    """Normal values; for int8 they are rounded and clipped."""
    result = zeros(shape, dtype)
    flat = result.reshape(-1)
    fresh = np.random.default_rng(seed).standard_normal(min(flat.size, FRESH_VALUES), np.float32)
    fresh *= spread
    if result.dtype == np.int8:
        fresh = np.clip(np.rint(fresh), -127, 127)
    values = fresh.astype(result.dtype)
    for start in range(0, flat.size, FRESH_VALUES):
        flat[start : start + FRESH_VALUES] = values[: flat.size - start]
    return result


def sample(count: int, limit: int = 32) -> Array:
    """Up to `limit` indices below `count`, with the first and the last, where tiles are partial."""
    if count <= limit:
        return np.arange(count)
    inner = np.random.default_rng(0).choice(count - 2, limit - 2, replace=False) + 1
    return np.concatenate([[0], np.sort(inner), [count - 1]])
