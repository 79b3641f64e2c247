"""From the states of a row's softmax, each over some of its keys, to its output."""

from __future__ import annotations

from tvm import tirx

from tecore import ir
from tecore.catalog import attention as softmax
from tecore.catalog import norms
from tecore.formats.kv import GROUP
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Arguments
from tecore.schedules.attention import levels
from tecore.schedules.attention.item_rows import State
from tecore.schedules.attention.paging import Pages
from tecore.schedules.context import Context
from tecore.schedules.rowwise.sweeps import RowSchedule

_PEAK, _TOTAL, _VALUES = 0, 1, 16  # where a record keeps each part of a state


def record_floats(head_dim: int) -> int:
    return _VALUES + ir.round_up(head_dim, GROUP)


class Results:
    def __init__(self, context: Context, call: Arguments, pages: Pages, factor: Expr) -> None:
        self._context, self._call, self._pages, self._factor = context, call, pages, factor
        self._head_dim = pages.value_dim

    def _schedule(self) -> RowSchedule:
        return RowSchedule(self._context.unit, self._head_dim, multiple=self._head_dim)

    @staticmethod
    def read(record: Pointer) -> State:
        return State((record + _VALUES).fixed(), record[_PEAK], record[_TOTAL])

    def write(self, record: Pointer, state: State) -> None:
        record[_PEAK], record[_TOTAL] = state.peak, state.total
        width = levels.width_for(self._context.unit, self._head_dim)
        with ir.loop(0, self._head_dim, width) as dim:
            record.store(_VALUES + dim, state.values.load(dim, width))

    def fold(self, record: Pointer, later: State) -> None:
        """Add the keys of `later`. A state that saw none, on either side, changes no bit."""
        earlier = self.read(record)
        record[_PEAK] = peak = ir.let(tirx.max(later.peak, earlier.peak))
        shares = (softmax.share(each.peak, peak, self._factor) for each in (earlier, later))
        share, later_share = self._schedule().run(*shares)
        record[_TOTAL] = earlier.total * share + later.total * later_share
        schedule = self._schedule()
        values, later_values = (schedule.input(each.values) for each in (earlier, later))
        schedule.output(softmax.merged(values, share, later_values, later_share), earlier.values)
        schedule.run()

    def finish(self, token: Expr, head: Expr, state: State) -> None:
        call, pages, denominator = self._call, self._pages, ir.Cell(state.total)
        for sinks in call.s_aux, call.s_aux_bfloat16:
            with ir.when(sinks.present, rare=True):
                schedule = self._schedule()
                sink = schedule.input(sinks.data + head)
                denominator.add(*schedule.run(softmax.sink_weight(sink, state.peak, self._factor)))
        if pages.rows.format.integer:
            levels.rotate_back(self._context.unit, state.values, self._head_dim)
        scale = pages.cache_scale(call, of_keys=False) * pages.fp8.shortfall if pages.fp8 else 1.0
        out = call.output.data + (token * call.output.stride(0) + head * call.output.stride(1))
        schedule = self._schedule()
        total = denominator.get()  # zero if every key is masked
        inverse = ir.let(ir.select(total <= 0.0, 0.0, scale / total))
        result = softmax.scaled(schedule.input(state.values), inverse)
        schedule.output(norms.converted(result, self._context.dtype), out.fixed())
        schedule.run()
