"""One call of a mixture of experts: its checks, its scratch memory and its three stages.

A decode's call is short, so the caller's arrays go to the kernels as they are. A NumPy view of one
torch tensor costs more than all three calls.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

import numpy as np

from tecore.api import dispatch
from tecore.runtime import arrays
from tecore.runtime.arrays import Array
from tecore.runtime.torch_tensors import is_torch

SCRATCH_BYTES = 64 << 20  # for the results between the stages; more tokens go in parts
NAMES = {"input": "x", "ids": "topk_ids", "weights": "topk_weights"}

_COMBINE = dispatch.ByDtype("combine_experts", 0, "out", **NAMES)
_scratch = threading.local()

Product = Callable[[Array, Array, Array], None]  # out, input, ids


def mix(
    out: Array,
    x: Array,
    weights: Array | None,
    ids: Array,
    products: tuple[Product, Product],
    sizes: tuple[int, int, int],
) -> None:
    """Run the experts on as many tokens at a time as the scratch holds.

    `sizes` is E, H, and the count of each expert's results in the first product.
    """
    count, hidden, width = sizes
    out, x = arrays.sliceable(out, "out", written=True), arrays.sliceable(x, "x")
    ids = arrays.sliceable(ids, "topk_ids")
    weights = None if weights is None else arrays.sliceable(weights, "topk_weights")
    _check_shapes(out, x, weights, ids, hidden)
    tokens, k = ids.shape
    parts = -(-tokens // max(1, SCRATCH_BYTES // max(4 * k * (width + hidden), 1)))

    def run(out: Array, x: Array, weights: Array | None, ids: Array) -> None:
        pairs = ids.shape[0] * k
        room = _room(pairs * (width + hidden))
        inner = room[: pairs * width].reshape(pairs, width)
        stages(out, x, weights, ids, products, inner, room[inner.size :].reshape(pairs, hidden))

    if parts > 1 or any(_may_overlap(out, each) for each in (x, ids)):
        _check_contents(out, x, weights, ids, count)
    if parts == 1:
        try:
            run(out, x, weights, ids)
        except ValueError:  # a kernel refused it, and this may say more
            _check_contents(out, x, weights, ids, count)
            raise
        return
    for part in (slice(tokens * n // parts, tokens * (n + 1) // parts) for n in range(parts)):
        run(out[part], x[part], None if weights is None else weights[part], ids[part])


def stages(
    out: Array,
    x: Array,
    weights: Array | None,
    ids: Array,
    products: tuple[Product, Product],
    inner: Array,
    outer: Array,
    residual: Array | None = None,
) -> None:
    products[0](inner, x, ids)
    products[1](outer, inner, ids)
    _COMBINE[out.dtype](out, outer, weights, residual)


def _check_shapes(out: Array, x: Array, weights: Array | None, ids: Array, hidden: int) -> None:
    rows, pairs = tuple(x.shape), tuple(ids.shape)
    if len(rows) != 2 or rows[1] != hidden:
        raise ValueError(f"x has shape {rows}; wanted [tokens, {hidden}]")
    if len(pairs) != 2 or pairs[0] != rows[0]:
        raise ValueError(f"topk_ids has shape {pairs}; wanted [{rows[0]}, k]")
    for name, array, shape, dtype in [
        ("out", out, rows, arrays.dtype_name(x.dtype)),
        ("topk_ids", ids, pairs, "int32"),
        ("topk_weights", weights, pairs, "float32"),
    ]:
        if array is not None and (found := arrays.dtype_name(array.dtype)) != dtype:
            raise TypeError(f"{name} has dtype {found}; wanted {dtype}")
        if array is not None and array.shape != shape:
            raise ValueError(f"{name} has shape {tuple(array.shape)}; wanted {shape}")


def _may_overlap(a: Array, b: Array) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.may_share_memory(a, b)
    # One part reads all its input before it writes, so an overlap that this misses is harmless.
    return is_torch(a) and is_torch(b) and a is not b and _whole(a) is _whole(b)


def _whole(tensor: Array) -> Array:
    return tensor if tensor._base is None else tensor._base


def _check_contents(out: Array, x: Array, weights: Array | None, ids: Array, count: int) -> None:
    """The kernels check each part, but only once the parts before it have been written."""
    result, rows = arrays.as_numpy(out, "out", written=True), arrays.as_numpy(x, "x")
    chosen = arrays.as_numpy(ids, "topk_ids")
    shares = None if weights is None else arrays.as_numpy(weights, "topk_weights")
    if chosen.view(np.uint32).max(initial=0) >= count:
        token, nth = np.argwhere(chosen.view(np.uint32) >= count)[0]
        found = f"topk_ids[{token}, {nth}] is {chosen[token, nth]}"
        raise ValueError(f"{found}; wanted 0 to {count - 1}") from None
    in_place = (result.ctypes.data, result.strides) == (rows.ctypes.data, rows.strides)
    inputs = {"x": None if in_place else rows, "topk_ids": chosen, "topk_weights": shares}
    for name, array in inputs.items():
        if array is not None and _may_overlap(result, array) and np.shares_memory(result, array):
            raise ValueError(f"out overlaps {name} in memory; wanted separate arrays") from None


def _room(floats: int) -> np.ndarray:
    """This thread's scratch memory. Fresh pages for each call would cost more than the sum does."""
    if len(getattr(_scratch, "floats", ())) < max(floats, 1):
        _scratch.floats = arrays.aligned_zeros((max(floats, 1),), "float32")
    return _scratch.floats[:floats]
