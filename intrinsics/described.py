"""Element-wise tensor intrinsics, whose bodies are too long to be one expression.

Each is registered with its description, and with a call in place of its body. Whoever lowers the
schedule writes the body where it finds that call.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx

from tecore.ir import Expr

Access = tuple[str, str]  # a buffer's dtype, and the letter of each of its axes

_serial = itertools.count()


def described(
    name: str,
    extents: Mapping[str, int],
    written: Access,
    read: Sequence[Access],
    value: Callable[..., Expr],
    accumulates: bool = False,
) -> str:
    """Register `written = value(*read)`, or `+=`, over `extents`. Returns the name to tensorize by.

    The call is to `name`, with the offset of the first element of each buffer, the written first.
    """
    accesses = [written, *read]

    def function(body: Callable[[list[Expr]], Any]) -> Any:
        buffers = [
            tirx.decl_buffer([extents[axis] for axis in axes], dtype, offset_factor=1, layout=None)
            for dtype, axes in accesses
        ]
        whole = [tirx.BufferRegion(b, [tvm.ir.Range(n) for n in b.shape]) for b in buffers]
        root = s_tir.SBlock([], whole[not accumulates :], whole[:1], "root", body(buffers))
        return tirx.PrimFunc(buffers, s_tir.SBlockRealize([], True, root))

    def description(buffers: list[Expr]) -> Any:
        # Tensorize drops block axes of length one before it compares.
        axes = {a: tirx.IterVar((0, n), f"v{a}", 0) for a, n in extents.items() if n > 1}
        indices = [
            [axes[a].var if a in axes else tirx.const(0) for a in each] for _, each in accesses
        ]
        before, *operands = itertools.starmap(tirx.BufferLoad, zip(buffers, indices, strict=True))
        result = before + value(*operands) if accumulates else value(*operands)
        regions = [
            tirx.BufferRegion(buffer, [tvm.ir.Range.from_min_extent(at, 1) for at in each])
            for buffer, each in zip(buffers, indices, strict=True)
        ]
        store = tirx.BufferStore(buffers[0], result, indices[0])
        reads = regions[not accumulates :]
        block = s_tir.SBlock(list(axes.values()), reads, regions[:1], name, store)
        loops = {axis: tirx.Var(axis, "int32") for axis in extents}
        nest = s_tir.SBlockRealize([loops[axis] for axis in axes], True, block)
        for axis, loop in reversed(loops.items()):
            nest = tirx.For(loop, 0, extents[axis], tirx.ForKind.SERIAL, nest)
        return nest

    def call(buffers: list[Expr]) -> Any:
        return tirx.Evaluate(tirx.call_extern("int32", name, *(b.elem_offset for b in buffers)))

    unique = f"tecore.{name}.{next(_serial)}"
    s_tir.TensorIntrin.register(unique, function(description), function(call))
    return unique
