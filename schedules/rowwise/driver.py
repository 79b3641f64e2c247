"""The loop over rows that the row-wise ops share: threads, prefetching and streaming stores."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from tecore import ir
from tecore.catalog.spec import Spec
from tecore.intrinsics import StreamingUnit
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Arguments, Operand
from tecore.ir.views import RAGGED, View
from tecore.schedules.context import Context, Knob, Space
from tecore.schedules.rowwise.sweeps import DeinterleavedRow, RowSchedule, Sink
from tecore.targets import Target

AHEAD_BYTES = 4096  # how far prefetches within a row look: about the latency of memory

Rows = Callable[[Expr], Sink]  # from a row's index
Define = Callable[[RowSchedule, Expr], None]  # binds the definition of the row with this index


def _knobs(spec: Spec, target: Target) -> list[Knob]:
    is_avx2 = "avx2" in target.features and "avx512" not in target.features
    return [
        Knob("unroll", (1, 2, 4), 2),
        # Waking the pool takes about as long as sweeping this many elements.
        Knob("grain", (4096, 8192, 16384, 32768, 65536), 16384, "decode", live=True),
        Knob("prefetch", (0, 1), 1, "prefill"),
        # On Zen 3, lines that are fetched further ahead crowd the rows in hand out of L1.
        Knob("ahead_bytes", (1024, 2048, 4096), AHEAD_BYTES // (1 + is_avx2), "prefill"),
        # An output of this many MiB would not stay in cache, so it is written past it.
        Knob("stream_mib", (4, 8, 16, 32, 64, 1 << 20), 16, "prefill"),
    ]


SPACE = Space(_knobs)


@dataclass(frozen=True, eq=False)
class _Streamed:
    """An output row that bypasses the caches."""

    unit: StreamingUnit
    row: Pointer

    @property
    def dtype(self) -> str:
        return self.row.dtype

    def store(self, start: Expr, value: Expr) -> None:
        if ir.lanes_of(value) < self.unit.chunk:
            self.row.store(start, value)
        else:
            self.unit.stream((self.row + start).address, value)


class RowLoop:
    def __init__(
        self, context: Context, call: Arguments, rows: Expr, length: Expr, compact: bool = False
    ) -> None:
        self._compact, self._streams = compact, False
        self._context, self._threads, self._rows, self._length = context, call.threads, rows, length
        context.micro_kernel = f"{context.target.name}-vector"
        # Rows of no length take no memory, so there may be any number of them.
        written = [
            each for each in context.parameters if isinstance(each, Operand) and each.written
        ]
        with ir.when(sum(getattr(call, each.name).count for each in written) == 0):
            ir.finish()

    def tasks(self, effort: int = 0) -> Expr:
        """`effort` is an element's work against a plain norm's, if the op does not state it."""
        effort = effort or self._context.options.get("effort", 1)
        wanted = self._rows * self._length * effort // self._context.knob("grain")
        return ir.let(ir.clamp(wanted, 1, tirx.min(self._threads, self._rows)))

    @contextmanager
    def share(self, effort: int = 0) -> Iterator[tuple[Expr, Expr]]:
        """The first row of each task, and where it stops."""
        context, tasks = self._context, self.tasks(effort)
        with ir.parallel(tasks) as self.task:
            self._first, self._stop = ir.part(self._rows, tasks, self.task)
            yield self._first, self._stop
            if isinstance(unit := context.unit, StreamingUnit):
                with ir.when(self._is_large()):
                    unit.finish_streaming()

    def staged(self, memory: Pointer) -> DeinterleavedRow:
        return DeinterleavedRow(
            memory, self._context.unit.deinterleaves and self._context.dtype == "bfloat16"
        )

    def schedule(self) -> RowSchedule:
        unroll = 1 if self._compact else self._context.knob("unroll")
        return RowSchedule(self._context.unit, self._length, unroll=unroll, compact=self._compact)

    def one_by_one(self, define: Define, *inputs: View) -> None:
        """Finish each of the task's rows before the next, whose `inputs` are prefetched."""
        with ir.loop(self._first, self._stop) as row:
            schedule = self.schedule()
            for view in inputs if self._context.knob("prefetch") else ():
                schedule.prefetch(view.row(tirx.min(row + 1, self._stop - 1)))
            define(schedule, row)
            schedule.run()

    def overlapped(self, define: Define, *inputs: View) -> None:
        """For a definition of several sweeps: the last of each row shares a loop with the first of
        the next. Loads and stores then flow evenly, and no row waits for its reductions."""
        schedule = self.schedule()
        define(schedule, self._first)
        totals = [ir.Cell(total) for total in schedule.begin()]

        def resumed(row: Expr, *upcoming: Pointer) -> RowSchedule:
            schedule = self.schedule()
            define(schedule, row)
            schedule.resume([total.get() for total in totals], upcoming)
            return schedule

        with ir.loop(self._first + 1, self._stop) as row:
            upcoming = [view.row(row) for view in inputs if self._context.knob("prefetch")]
            schedule = resumed(row - 1, *upcoming)
            define(schedule, row)
            # Beyond the task's own rows lie lines that another core may be writing.
            own = ir.let((self._stop - 1 - row) * self._length)
            # Streamed rows leave room in L1, and their inputs come from further away.
            ahead_bytes = AHEAD_BYTES if self._streams else self._context.knob("ahead_bytes")
            for start in upcoming:
                ahead = tirx.min(own, ahead_bytes // ir.ITEM_BYTES[start.dtype])
                schedule.prefetch((start + ahead).fixed())
            for total, value in zip(totals, schedule.begin(), strict=True):
                total.set(value)
        resumed(self._stop - 1).run()

    def outputs(self, view: View, source: View) -> Iterator[Rows]:
        """The rows of a result that is not read again, in each way that it may be written."""
        unit = self._context.unit
        if not isinstance(unit, StreamingUnit):
            yield view.row
            return
        step = view.row_stride * ir.ITEM_BYTES[view.dtype]
        aligned = (view.data.base | step) % (4 * unit.lanes) == 0
        # In place, its lines are cached anyway.
        apart = view.data.base != source.data.base
        wanted = tirx.all(self._is_large(), view.row_stride != RAGGED, aligned, apart)
        for streamed in ir.switch(wanted):
            self._streams = streamed
            yield (lambda row: _Streamed(unit, view.row(row))) if streamed else view.row

    def _is_large(self) -> Expr:
        size = self._rows * self._length * ir.ITEM_BYTES[self._context.dtype]
        return size >= self._context.knob("stream_mib") << 20
