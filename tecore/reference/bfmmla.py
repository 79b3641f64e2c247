"""The layouts of the BFMMLA micro-kernel, written out as offsets, and its product."""

from __future__ import annotations

import numpy as np

from tecore.reference.bounds import Array, Expected, rounded_once, wide
from tecore.reference.matmul import summation_error


def reshape_q_2xk(r0: Array, r1: Array | None) -> Array:
    """Two rows interleaved in fours. A missing row and the tail of K are zero."""
    k = np.arange(len(r0))
    packed = np.zeros(-(-len(k) // 4) * 8, r0.dtype)
    for r, row in enumerate((r0, r1)):
        if row is not None:
            packed[8 * (k // 4) + 4 * r + k % 4] = row
    return packed


def b_offsets(k: int, b_stride: int, phase: str) -> Array:
    """Where a block holds each element of its 8 columns of length `k`, as [8,k]."""
    column, index = np.ogrid[:8, :k]
    step_stride, pair_stride = {"qk": (b_stride, 8), "pv": (8, b_stride)}[phase]
    tile = index // 4 * step_stride + column // 2 * pair_stride
    return np.asarray(tile + 4 * (column % 2) + index % 4)


def gemm_rowpairs_x8(
    a_packed: Array, b_block: Array, start: Array | None, b_stride: int, phase: str, k: int
) -> Expected:
    """Both rows of each pair in `a_packed` [pairs, ceil(k/4)·8], added to `start` if given."""
    pairs = len(a_packed)
    a = wide(a_packed).reshape(pairs, -1, 2, 4).swapaxes(1, 2).reshape(2 * pairs, -1)[:, :k]
    b = wide(b_block[b_offsets(k, b_stride, phase)]).T
    c = wide(0 if start is None else start)
    error = summation_error(k) * (np.abs(a) @ np.abs(b) + np.abs(c))
    return rounded_once(a @ b + c, error, np.dtype(np.float32))
