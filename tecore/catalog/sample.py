"""One call of a kernel, with a way to judge its results. `check`, `bench` and `tune` run these."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tecore.catalog.spec import Spec
from tecore.reference.bounds import Array

MAX_DECODE_TOKENS = 32  # a step of up to this many tokens is taken for a batch of decodes
_CACHE_LINE = 64
# Larger arrays repeat this many values. It is prime, so no two rows come out alike.
_FRESH_VALUES = 1_000_003


@dataclass(frozen=True)
class Preparation:
    """A helper kernel that runs once beforehand: it packs weights, say, or makes a plan."""

    spec: Spec
    fills: Callable[[Mapping[str, Any]], dict[str, Array]]  # new arguments, given its layout
    given: Mapping[str, Any] = field(default_factory=dict)  # ahead of the sample's; what it packs
    streamed: bool = False  # whether a model reads what it fills from memory, not from a cache


@dataclass(frozen=True)
class Sample:
    """Each kernel takes the `arguments` that it has parameters for, and None for the others."""

    title: str  # its sizes, as "16x4096"
    arguments: Mapping[str, Any]
    outputs: Sequence[str]  # the arguments that are written
    verify: Callable[..., None]  # given those, raises MismatchError unless they meet the bound
    # Given the `tecore` package and a backend, the same call as a user makes it.
    public: Callable[[Any, str], Callable[[], Any]] | None = None
    steps: Sequence[Preparation] = ()
    flops: int = 0  # for the ops that arithmetic can limit; a multiply-add counts two
    traffic: int = 0  # the least bytes that a call moves, if not those of all its arguments
    weight_bytes: int = 0
    # A linear layer's weights in float64, [N, K]. With them, its fused forms can be checked too.
    matrix: Callable[[], Array] | None = None

    @property
    def nbytes(self) -> int:
        return self.traffic or sum(getattr(each, "nbytes", 0) for each in self.arguments.values())


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Aligned to a cache line, as torch's tensors are, so that luck does not move a timing."""
    dtype = np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    if size > (limit := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4):
        raise ValueError(
            f"an array of {' x '.join(map(str, shape))} takes {size / 1e9:.1f} GB; "
            f"the limit is a quarter of this machine's memory, {limit / 1e9:.1f} GB"
        )
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def blank(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Room for results. It holds NaN in every float type, so one that is not written is wrong."""
    result = zeros(shape, dtype)
    result.view(np.uint8)[...] = 0xFF
    return result


def copy(array: Array) -> Array:
    result = zeros(array.shape, array.dtype)
    result[...] = array
    return result


def normal(seed: int, shape: tuple[int, ...], dtype: DTypeLike, spread: float = 1.0) -> Array:
    """Normal values; for int8 they are rounded and clipped."""
    result = zeros(shape, dtype)
    flat = result.reshape(-1)
    fresh = np.random.default_rng(seed).standard_normal(min(flat.size, _FRESH_VALUES), np.float32)
    fresh *= spread
    if result.dtype == np.int8:
        fresh = np.clip(np.rint(fresh), -127, 127)
    values = fresh.astype(result.dtype)
    for start in range(0, flat.size, _FRESH_VALUES):
        flat[start : start + _FRESH_VALUES] = values[: flat.size - start]
    return result


def some(count: int, limit: int = 32) -> Array:
    """Up to `limit` indices below `count`, with the first and the last, where tiles are partial."""
    if count <= limit:
        return np.arange(count)
    inner = np.random.default_rng(0).choice(count - 2, limit - 2, replace=False) + 1
    return np.concatenate([[0], np.sort(inner), [count - 1]])
