"""The schedule of row-wise TE definitions: fused, vectorised sweeps over a row of any length.

`s_tir.Schedule` cannot vectorise a loop whose length is known only at run time without scalarising
it behind a predicate. So this walks the TE graph itself. Elementwise stages are inlined, and all
reductions and outputs that wait for the same earlier reductions share one sweep.

A stage reads other rows only at its own index, and a reduction covers the whole row. `stages.py`
brings users' definitions into that form.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tvm import te, tirx

from tecore import ir
from tecore.intrinsics import Rounding, VectorUnit
from tecore.intrinsics.portable import halves, reinterleave
from tecore.ir import Expr, Pointer
from tecore.ir.memory import CACHE_LINE
from tecore.schedules.rowwise.lanes import Lanes, identity

_SUM_BLOCK = 2048  # sums restart after this many elements, which bounds their rounding error


class Sink(Protocol):
    """Where a row goes that no later sweep reads."""

    @property
    def dtype(self) -> str: ...
    def store(self, start: Expr, value: Expr) -> None: ...


class Source(Protocol):
    """Where a row comes from."""

    @property
    def dtype(self) -> str: ...
    def load(self, start: Expr, lanes: int) -> Expr: ...


class Row(Sink, Source, Protocol):
    """Where a row lives. A `Pointer` is one."""


@dataclass(frozen=True, eq=False)
class DeinterleavedRow:
    """A float32 row that only sweeps use, so its chunks may stay `deinterleaved`."""

    memory: Pointer
    deinterleaved: bool
    dtype: str = "float32"

    def load(self, start: Expr, lanes: int) -> Expr:
        return self.memory.load(start, lanes)

    def store(self, start: Expr, value: Expr) -> None:
        self.memory.store(start, value)


@dataclass(frozen=True)
class _Reduction:
    tensor: te.Tensor
    combine: Callable[[Expr, Expr], Expr]  # (new, so far); a NaN is left out of max and min
    identity: float

    @classmethod
    def of(cls, tensor: te.Tensor, length: Expr) -> _Reduction:
        reduction = tensor.op.body[0]
        (axis,) = reduction.axis
        found = axis.dom.min, axis.dom.extent, reduction.condition
        if list(map(_key, found)) != [0, _key(length), 1]:
            raise ValueError(f"{tensor.name} does not reduce the whole of its schedule's row")
        kind = type(reduction.combiner.result[0])
        return cls(tensor, kind, {tirx.Add: 0.0, tirx.Max: -math.inf, tirx.Min: math.inf}[kind])


def _key(value: Expr) -> int:
    return int(value.value) if isinstance(value, tirx.IntImm) else identity(value)


def _is_reduction(tensor: te.Tensor) -> bool:
    return isinstance(tensor.op, te.ComputeOp) and isinstance(tensor.op.body[0], tirx.Reduce)


def _is_swept(tensor: te.Tensor) -> bool:
    return bool(tensor.ndim) or _is_reduction(tensor)


def _last_swept(sweeps: Sequence[Sequence[te.Tensor]]) -> int:
    return max((n for n, due in enumerate(sweeps) if any(map(_is_swept, due))), default=0)


class RowSchedule:
    """Bind a definition's inputs and outputs to memory, then `run` it.

    `multiple` divides the length, which spares the code for shorter tails. `compact` spares code
    too, by taking the whole tail one element at a time.
    """

    def __init__(
        self,
        unit: VectorUnit,
        length: Expr,
        *,
        multiple: int = 1,
        unroll: int = 1,
        compact: bool = False,
    ) -> None:
        self.unit, self.length = unit, ir.let(ir.index(length))
        self._roundings: dict[int, Rounding] = {}  # by the cast that a stage ends in
        self._multiple, self._unroll, self._compact = multiple, unroll, compact
        self._inputs: dict[Any, Any] = {}
        self._outputs: list[tuple[te.Tensor, Sink]] = []
        self._scalars: dict[Any, Expr] = {}
        self._upcoming: list[Pointer] = []

    def beside(self, length: Expr) -> RowSchedule:
        """Another schedule, for a row of another length."""
        return RowSchedule(self.unit, length, unroll=self._unroll, compact=self._compact)

    def input(self, row: Source, name: str = "x") -> te.Tensor:
        tensor = te.placeholder((self.length,), row.dtype, name)
        self._inputs[tensor.op] = row
        return tensor

    def output(self, tensor: te.Tensor, row: Sink, rounding: Rounding = Rounding.ANY_INPUT) -> None:
        """Store a row or a scalar. Later sweeps read it back, so it may overwrite an input."""
        self._outputs.append((tensor, row))
        if isinstance(tensor.op, te.ComputeOp):
            self._roundings[identity(tensor.op.body[0])] = rounding

    def prefetch(self, row: Pointer) -> None:
        """Fetch memory that is needed next, in step with the last sweep that is emitted. It goes
        to L2, which can await more lines at once than L1."""
        self._upcoming.append(row)

    def run(self, *results: te.Tensor) -> list[Expr]:
        """Emit the sweeps, and return the values of the scalar stages `results`."""
        sweeps = self._plan(results)
        last = _last_swept(sweeps)
        for number, due in enumerate(sweeps):
            self._emit(due, self._upcoming if number == last else [])
        return [self._scalars[tensor.op] for tensor in results]

    def begin(self) -> list[Expr]:
        """Emit the first sweep alone, and return the totals of its reductions."""
        due = self._plan(())[0]
        self._emit(due, self._upcoming)
        return [self._scalars[stage.op] for stage in due if _is_reduction(stage)]

    def resume(self, totals: Sequence[Expr], upcoming: Sequence[Pointer] = ()) -> None:
        """Take up what is bound so far where `begin` left it in another schedule, and emit all
        its further sweeps but the last. Those find their rows cached, so they fetch `upcoming`."""
        due = self._plan(())[0]
        self._scalars.update(zip((t.op for t in due if _is_reduction(t)), totals, strict=True))
        self._inputs.update((tensor.op, row) for tensor, row in self._take_outputs(due))
        sweeps = self._plan(())
        for due in sweeps[: _last_swept(sweeps)]:
            self._emit(due, upcoming)

    def _plan(self, results: Sequence[te.Tensor]) -> list[list[te.Tensor]]:
        """The stages that are still to do, grouped by how many sweeps each waits for."""
        roots = [*(tensor for tensor, _ in self._outputs), *results]
        ir.note_definition(roots)
        waits: dict[Any, int] = {}
        sweeps: list[list[te.Tensor]] = [[]]

        def visit(stage: te.Tensor) -> int:
            if stage.op in self._inputs or stage.op in self._scalars:
                return 0
            if stage.op not in waits:
                waits[stage.op] = max(map(visit, stage.op.input_tensors), default=0)
                if waits[stage.op] == len(sweeps):
                    sweeps.append([])
                sweeps[waits[stage.op]].append(stage)
            return waits[stage.op] + _is_reduction(stage)

        for root in roots:
            visit(root)
        return sweeps

    def _take_outputs(self, due: Sequence[te.Tensor]) -> list[tuple[te.Tensor, Sink]]:
        ops = {stage.op for stage in due}
        taken = [pair for pair in self._outputs if pair[0].op in ops]
        self._outputs = [pair for pair in self._outputs if pair[0].op not in ops]
        return taken

    def _emit(self, due: Sequence[te.Tensor], upcoming: Sequence[Pointer]) -> None:
        scalars = [stage for stage in due if not _is_swept(stage)]
        for stage in scalars:
            self._scalars[stage.op] = self._lanes(0, 1, False).scalar(stage)
        for tensor, row in self._take_outputs(scalars):
            row.store(0, self._scalars[tensor.op])
        reductions = [_Reduction.of(stage, self.length) for stage in due if _is_reduction(stage)]
        outputs = self._take_outputs(due)
        if reductions or outputs:
            self._sweep(reductions, outputs, upcoming)
            self._inputs.update((tensor.op, row) for tensor, row in outputs)

    def _deinterleaves(self, outputs: Sequence[Sink]) -> bool:
        def suits(row: Sink, dtypes: Sequence[str]) -> bool:
            return row.deinterleaved if isinstance(row, DeinterleavedRow) else row.dtype in dtypes

        return (
            self.unit.deinterleaves
            and all(suits(row, ["bfloat16"]) for row in self._inputs.values())
            and all(suits(row, ["bfloat16", "int8", "uint8", "int16"]) for row in outputs)
        )

    def _lanes(self, start: Expr, width: int, deinterleaved: bool) -> Lanes:
        return Lanes(
            self.unit, self._inputs, self._scalars, self._roundings, start, width, deinterleaved
        )

    def _sweep(
        self,
        reductions: Sequence[_Reduction],
        outputs: Sequence[tuple[te.Tensor, Sink]],
        upcoming: Sequence[Pointer],
    ) -> None:
        chunk = self.unit.chunk
        deinterleaved = self._deinterleaves([row for _, row in outputs])
        # A sum must take its terms in one order whatever shares its sweep, or a row's bits would
        # depend on its batch. Extremes alone are bound by latency, and get more accumulators.
        sums = [each.combine is tirx.Add for each in reductions]
        unroll = self._unroll if outputs or any(sums) else max(1, 2 * self._unroll // len(sums))

        def step(start: Expr, width: int, cells: list[ir.Cell]) -> None:
            lanes = self._lanes(start, width, deinterleaved and width == chunk)
            for each, cell in zip(reductions, cells, strict=True):
                if each.combine is tirx.Add:
                    cell.set(lanes.add_once(each.tensor, cell.get()))
                else:
                    cell.set(each.combine(lanes.reduced(each.tensor), cell.get()))
            values = [lanes.stored(tensor) for tensor, _ in outputs]
            for value, (_, row) in zip(values, outputs, strict=True):
                row.store(start, value)

        totals = [ir.Cell(ir.splat(each.identity, chunk)) for each in reductions]
        stride = chunk * unroll
        done = ir.let(self.length // stride * stride)

        def main_loop(first: Expr, last: Expr) -> None:
            partial = [
                [
                    ir.Cell(ir.splat(each.identity, chunk))
                    for _ in range(1 if outputs and not is_sum else unroll)
                ]
                for each, is_sum in zip(reductions, sums, strict=True)
            ]
            with ir.loop(first, last, stride) as start:
                for row in upcoming:
                    for line in range(0, stride, CACHE_LINE // ir.ITEM_BYTES[row.dtype]):
                        row.prefetch(start + line, locality=2)
                for copy in range(unroll):
                    step(
                        start + copy * chunk, chunk, [cells[copy % len(cells)] for cells in partial]
                    )
            for each, total, cells in zip(reductions, totals, partial, strict=True):
                total.set(_tree(each, [total.get(), *(cell.get() for cell in cells)]))

        def reinterleave_sums() -> None:
            for total in itertools.compress(totals, sums) if deinterleaved else ():
                total.set(reinterleave(total.get()))

        if self._multiple == 1 and any(sums):
            block = ir.round_up(_SUM_BLOCK, stride)
            with ir.loop(0, done, block) as first:
                main_loop(first, tirx.min(first + block, done))
        else:
            main_loop(0, done)
        for width in sorted({chunk, 1 if self._compact else 8, 1}, reverse=True):
            if width < stride and self._multiple % stride:
                stop, stride = ir.let(self.length // width * width), width
                with ir.loop(done, stop, width) as start:
                    step(start, width, totals)
                done = stop
            if width == chunk:
                reinterleave_sums()
        for each, total in zip(reductions, totals, strict=True):
            value = total.get()
            while ir.lanes_of(value) > 1:
                value = ir.let(each.combine(*halves(value)))
            self._scalars[each.tensor.op] = value


def _tree(reduction: _Reduction, values: list[Expr]) -> Expr:
    while len(values) > 1:
        values = [*values[2:], ir.let(reduction.combine(values[0], values[1]))]
    return values[0]
