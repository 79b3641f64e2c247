"""The loop over rows that the row-wise ops share: threads, prefetching and streaming stores."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from tecore import ir
from tecore.intrinsics import VectorUnit
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Arguments, Array
from tecore.ir.views import View
from tecore.schedules.context import Context, Knob, Space
from tecore.schedules.rows import Row, RowSchedule
from tecore.spec import Spec
from tecore.target import Target

# Work for each element, against a plain norm's.
_EFFORT = {"silu_and_mul": 4, "fused_add_rms_norm": 2, "fused_add_rms_norm_quant": 2}


def _knobs(spec: Spec, target: Target) -> list[Knob]:
    return [
        Knob("unroll", (1, 2, 4), 2),
        # Waking the pool takes about as long as sweeping this many elements.
        Knob("grain", (4096, 8192, 16384, 32768, 65536), 16384, "decode"),
        Knob("prefetch", (0, 1), 1, "prefill"),
        # An output of this many MiB would not stay in cache, so it is written past it.
        Knob("stream_mib", (4, 8, 16, 32, 64, 1 << 20), 16, "prefill"),
    ]


SPACE = Space(_knobs)


@dataclass(frozen=True, eq=False)
class _Streamed:
    """An output row that bypasses the caches."""

    unit: VectorUnit
    row: Pointer

    @property
    def dtype(self) -> str:
        return self.row.dtype

    def load(self, start: Expr, lanes: int) -> Expr:
        return self.row.load(start, lanes)

    def store(self, start: Expr, value: Expr) -> None:
        if ir.lanes_of(value) < self.unit.chunk:
            self.row.store(start, value)
        else:
            self.unit.stream((self.row + start).address, value)


class RowLoop:
    def __init__(self, context: Context, call: Arguments, rows: Expr, length: Expr) -> None:
        self._context, self._threads, self._rows, self._length = context, call.threads, rows, length
        context.micro_kernel = f"{context.target.name}-vector"
        # Rows of no length take no memory, so there may be any number of them.
        written = [each for each in context.parameters if isinstance(each, Array) and each.written]
        with ir.when(sum(getattr(call, each.name).count for each in written) == 0):
            ir.finish()

    @contextmanager
    def each(self) -> Iterator[Expr]:
        rows, context = self._rows, self._context
        effort = _EFFORT.get(context.spec.op, 1)
        wanted = rows * self._length * effort // context.knob("grain")
        tasks = ir.let(ir.clamp(wanted, 1, tirx.min(self._threads, rows)))
        with ir.parallel(tasks) as task:
            start, self._stop = ir.part(rows, tasks, task)
            with ir.loop(start, self._stop) as self._row:
                yield self._row
            if context.unit.streams:
                with ir.when(self._is_large()):
                    context.unit.finish_streaming()

    def schedule(self, *inputs: View) -> RowSchedule:
        context = self._context
        unroll = context.knob("unroll")
        schedule = RowSchedule(context.unit, self._length, unroll=unroll)
        for view in inputs if context.knob("prefetch") else ():
            schedule.prefetch(view.row(tirx.min(self._row + 1, self._stop - 1)))
        return schedule

    def outputs(self, view: View, source: View) -> Iterator[Row]:
        """The row of a result that is not read again, in each way that it may be written."""
        unit, row = self._context.unit, view.row(self._row)
        aligned = row.address % (4 * unit.lanes) == 0
        # In place, its lines are cached anyway.
        wanted = tirx.all(self._is_large(), aligned, view.data.base != source.data.base)
        for streamed in ir.switch(wanted) if unit.streams else [False]:
            yield _Streamed(unit, row) if streamed else row

    def _is_large(self) -> Expr:
        size = self._rows * self._length * ir.ITEM_BYTES[self._context.dtype]
        return size >= self._context.knob("stream_mib") << 20
