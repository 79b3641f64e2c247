"""The register tile: the one tensorized GEMM that linear layers and attention share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, te, tirx

from tecore import ir
from tecore.catalog.matmul import blocked_product
from tecore.intrinsics import Instruction
from tecore.intrinsics.instruction import tensor_intrinsic
from tecore.ir import Expr, Pointer
from tecore.ir.memory import CACHE_LINE

_FETCHING_TILES = 8


@dataclass(frozen=True)
class Columns:
    """Where one instruction's block of B is, step after step."""

    start: Pointer
    stride: Expr  # elements from one step to the next
    present: int | None = None  # columns that exist, if fewer than the instruction takes
    # From the stored elements to the instruction's, as one expression that emits nothing.
    convert: Callable[[Expr], Expr] | None = None


@dataclass(frozen=True)
class Prefetch:
    """Streams to fetch while the tile computes, each standing for `step_bytes` a step.

    Tiles that share the fetching each advance by a fraction of a line, `stride` bytes. With a
    stride of 0 nothing is fetched.
    """

    addresses: Sequence[Expr]
    step_bytes: int
    stride: Expr
    locality: int = 2

    @staticmethod
    def share(turn: Expr, tiles: Expr, size: Expr) -> tuple[Expr, Expr]:
        """The stride and first byte of tile `turn`; the first few tiles share `size` bytes."""
        sharers = tirx.min(tiles, _FETCHING_TILES)
        stride = ir.let(ir.select(turn < sharers, ir.ceil_div(CACHE_LINE, sharers), 0))
        return stride, ir.let(turn * (size * stride // CACHE_LINE))


def rows_of(start: Pointer, stride: Expr) -> Callable[[int, int], Pointer]:
    """Addresses a row-major matrix, for `Tile.load` and `Tile.store`."""
    fixed = start.fixed()
    return lambda row, column: fixed + (row * stride + column)


def define_tile(
    instruction: Instruction, row_blocks: int, column_blocks: int, unroll: int
) -> te.Tensor:
    m, n, k, ways = instruction.rows, instruction.columns, instruction.depth, instruction.ways
    steps = tirx.Var("trips", "int32") * unroll
    a = te.placeholder((row_blocks, steps, m, k), ir.storage_dtype(instruction.a_dtype), "A")
    b_shape = (column_blocks, steps, n // ways, ways, k)
    b = te.placeholder(b_shape, ir.storage_dtype(instruction.b_dtype), "B")
    return blocked_product(a, instruction.a_dtype, b, instruction.b_dtype)


def schedule_tile(
    instruction: Instruction, row_blocks: int, column_blocks: int, unroll: int, tensorize: bool
) -> s_tir.Schedule:
    """Steps outermost, so that all accumulators are live at once, then one instruction a block."""
    product = define_tile(instruction, row_blocks, column_blocks, unroll)
    schedule = s_tir.Schedule(te.create_prim_func([*product.op.input_tensors, product]))
    block = schedule.get_sblock("product")
    row_block, column_block, i, w, j, step, p = schedule.get_loops(block)
    trip, step = schedule.split(step, [None, unroll], disable_predication=True)
    # The operand with fewer registers is innermost, since all of it stays live.
    blocks = [row_block, column_block][:: 1 if column_blocks <= max(row_blocks, 4) else -1]
    schedule.reorder(trip, step, *blocks, i, w, j, p)
    schedule.decompose_reduction(block, trip)
    for each in (step, *blocks, *(() if tensorize else (i, w, j, p))):
        schedule.unroll(each)
    if tensorize:
        schedule.tensorize(i, tensor_intrinsic(instruction))
    return schedule


def unrolled(module: Any) -> Any:
    """A scheduled module's function, without its blocks or the loops that were to be unrolled."""
    for lower in (
        s_tir.transform.ConvertBlocksToOpaque,
        s_tir.transform.LowerMatchBuffer,
        s_tir.transform.LowerOpaqueBlock,
        tirx.transform.UnrollLoop,
    ):
        module = lower()(module)
    return module["main"]


@functools.cache
def _lowered(*shape: Any) -> tuple[Any, Any, Any, Any]:
    """The tile defined, scheduled and lowered, and its loop over trips as straight-line code."""
    scheduled = schedule_tile(*shape).mod
    function = unrolled(scheduled)
    loops: list[Any] = []
    tvm_ffi.structural_walk(function.body, (tirx.For, loops.append))
    return (
        define_tile(*shape[:-1]),
        scheduled,
        function,
        next(loop for loop in loops if not isinstance(loop.extent, tirx.IntImm)),
    )


class Accumulators:
    """`rows` by `columns` sums, as a vector for each instruction. They live in registers, unless
    they are given `memory`."""

    def __init__(
        self,
        instruction: Instruction,
        rows: int,
        columns: int,
        dtype: str,
        memory: Pointer | None = None,
    ) -> None:
        self.rows, self._instruction, self._dtype = rows, instruction, dtype
        self._row_blocks = rows // instruction.rows
        self._column_blocks = columns // instruction.columns
        self._block = instruction.rows * instruction.columns
        if memory is None:
            self._acc = tirx.decl_buffer((rows * columns,), dtype, "acc", layout=None)
            ir.emit(tirx.AllocBuffer(self._acc))
        else:
            self._acc = memory.view(dtype).fixed().declare()

    def __getitem__(self, block: tuple[int, int]) -> Expr:
        """By the block of rows, and the block of columns."""
        at = self._lanes(block[0] * self._column_blocks + block[1])
        return ir.let(tirx.BufferLoad(self._acc, at))

    def __setitem__(self, block: tuple[int, int], value: Expr) -> None:
        self._set(block[0] * self._column_blocks + block[1], value)

    def clear(self) -> None:
        for block in range(self._row_blocks * self._column_blocks):
            self._set(block, ir.splat(0, self._block, self._dtype))

    def load(self, at: Callable[[int, int], Any]) -> None:
        """Start from memory; `at(row, column)` points at that element."""
        m, n, lane = self._instruction.rows, self._instruction.columns, self._instruction.lane
        for row, column, blocks in self._squares():
            width = n * len(blocks)
            rows = [at(row + i, column).load(0, width) for i in range(m)]
            for nth, block in enumerate(blocks):
                source = {lane(i, j): i * width + nth * n + j for i in range(m) for j in range(n)}
                self._set(block, ir.pick(rows, (source[each] for each in range(self._block))))

    def store(self, at: Callable[[int, int], Any]) -> None:
        m, n, lane = self._instruction.rows, self._instruction.columns, self._instruction.lane
        for row, column, blocks in self._squares():
            values = [ir.let(tirx.BufferLoad(self._acc, self._lanes(block))) for block in blocks]
            for i in range(m):
                order = (j // n * self._block + lane(i, j % n) for j in range(n * len(blocks)))
                at(row + i, column).store(0, ir.pick(values, order))

    def _squares(self) -> Iterator[tuple[int, int, range]]:
        """Groups of accumulators whose rows fill whole registers once they are transposed."""
        m, n = self._instruction.rows, self._instruction.columns
        for row_block in range(self._row_blocks):
            for first in range(0, self._column_blocks, m):
                block = row_block * self._column_blocks + first
                yield row_block * m, first * n, range(block, block + m)

    def _lanes(self, block: int) -> list[Expr]:
        return [tirx.Ramp(block * self._block, 1, self._block)]

    def _set(self, block: int, value: Expr) -> None:
        ir.emit(tirx.BufferStore(self._acc, value, self._lanes(block)))


class Tile(Accumulators):
    """Accumulators that stay in registers, and the product that is added to them.

    Without `tensorize`, the instruction's description runs instead of the instruction.
    """

    def __init__(
        self, instruction: Instruction, rows: int, columns: int, tensorize: bool = True
    ) -> None:
        super().__init__(instruction, rows, columns, instruction.acc_dtype)
        self._tensorize = tensorize

    def accumulate(
        self,
        a: Sequence[Pointer],
        b: Sequence[Columns],
        steps: Expr,
        unroll: int,
        prefetch: Prefetch | None = None,
    ) -> None:
        """Add `steps` (a multiple of `unroll`) steps, given each block of rows and of columns."""
        instruction = self._instruction
        a_stride = instruction.rows * instruction.depth
        operands = [Columns(row, a_stride) for row in a], b
        buffers = [[each.start.declare() for each in operand] for operand in operands]

        # An instruction that can pick a lane of A shares one load among several steps.
        shared = math.gcd(unroll, instruction.a_lanes) if self._tensorize else 1

        def load(trip: Expr, side: int, block: int, step: int, within: int, lanes: int) -> Expr:
            where, steps_loaded = operands[side][block], 1 if side else shared
            step, nth = divmod(step, steps_loaded)
            first = (trip * unroll + step * steps_loaded) * where.stride + within
            count = lanes if where.present is None else where.present * instruction.depth
            at = where.start.lanes(first, count * steps_loaded)
            loaded = tirx.BufferLoad(buffers[side][block], at)
            vector = ir.pick(loaded, (nth * count + lane % count for lane in range(lanes)))
            return where.convert(vector) if where.convert else vector

        count = steps // unroll
        if isinstance(count, int) and count > 1:
            count = ir.opaque(count)  # LLVM would unroll it, gather the loads and spill them
        # Two loops: around a branch inside one, LLVM hoists the loads and spills them.
        for fetches in ir.switch(prefetch.stride != 0) if prefetch else [False]:
            with ir.loop(count) as trip:
                if prefetch and fetches:
                    _fetch(prefetch, trip, unroll)
                self._emit(unroll, functools.partial(load, trip))

    def _emit(self, unroll: int, operand: Callable[[int, int, int, int, int], Expr]) -> None:
        """One trip of the scheduled tile. `operand` takes the side (A is 0), the block, the step,
        the first element within the step and the count of elements."""
        shape = self._instruction, self._row_blocks, self._column_blocks, unroll, self._tensorize
        definition, scheduled, function, trips = _lowered(*shape)
        ir.note_definition([definition], scheduled)
        a_buffer, b_buffer, _ = function.params

        def load(node: Expr) -> Expr:
            if not any(node.source.same_as(each) for each in (a_buffer, b_buffer)):
                return tirx.BufferLoad(self._acc, self._acc_index(node.source, node.indices))
            block, step, *rest = node.indices
            within = _flat(rest, list(node.source.shape)[2:])
            side, step = int(node.source.same_as(b_buffer)), constant_index(step, trips.loop_var)
            return operand(side, constant_index(block), step, within, ir.lanes_of(node))

        def store(node: Any) -> Any:
            at = self._acc_index(node.buffer, node.indices)
            return tirx.BufferStore(self._acc, node.value, at)

        rules = [(tvm.ir.TensorLoad, load), (tirx.BufferStore, store)]
        ir.emit(tvm_ffi.structural_map(trips.body, rules))

    def _acc_index(self, buffer: Expr, indices: Sequence[Expr]) -> list[Expr]:
        first, lanes = _flat(indices, buffer.shape), ir.lanes_of(indices[-1])
        return [tirx.Ramp(first, 1, lanes) if lanes > 1 else first]


def _fetch(prefetch: Prefetch, trip: Expr, unroll: int) -> None:
    lines = ir.ceil_div(prefetch.step_bytes * unroll, CACHE_LINE)
    advance = prefetch.stride * (prefetch.step_bytes * unroll) // CACHE_LINE
    for address in prefetch.addresses:
        for line in range(lines):
            at = trip * advance + line * prefetch.stride
            Pointer(address, "uint8").prefetch(at, prefetch.locality)


def constant_index(index: Expr, zeroed: Expr = None) -> int:
    """The value of an index after unrolling, with the variable `zeroed` taken as 0."""
    if isinstance(index, tirx.IntImm):
        return index.value
    if isinstance(index, tirx.Ramp):
        return constant_index(index.base)
    if isinstance(index, tirx.Cast | tirx.Broadcast):
        return constant_index(index.value, zeroed)
    if zeroed is not None and index.same_as(zeroed):
        return 0
    a, b = constant_index(index.a, zeroed), constant_index(index.b, zeroed)
    return {tirx.Add: a + b, tirx.Mul: a * b}[type(index)]


def _flat(indices: Sequence[Expr], shape: Sequence[Expr]) -> int:
    position = 0
    for index, extent in zip(indices, shape, strict=True):
        position = position * int(extent) + constant_index(index)
    return position
