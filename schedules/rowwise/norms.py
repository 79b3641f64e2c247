"""The kernel of all four norms: with or without the residual, and with float or int8 output."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial

from tvm import te, tirx

from tecore import ir
from tecore.catalog import norms, quant
from tecore.intrinsics import Rounding
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Arguments, Operand, Scalar
from tecore.schedules.context import Context
from tecore.schedules.rowwise.driver import Define, RowLoop, Rows
from tecore.schedules.rowwise.quant import ROW, quantised_outputs, store_quantised
from tecore.schedules.rowwise.sweeps import Row, RowSchedule

# A task keeps the weights as float32 if it has this many rows to repay that, up to this length.
_STAGING_ROWS, _STAGING_LENGTH = 3, 1 << 16
_PAGE_FLOATS = 1024  # hardware prefetchers run to the end of a page, so no two tasks share one


class _Norm:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.fused, self.quantised = context.options["fused"], context.options["quantised"]

    def build(self) -> None:
        dtype = self.context.dtype
        floats = [Operand("out", dtype, ROW, written=True, may_be="input")]
        new_residual = Operand("new_residual", dtype, ROW, written=True, may_be="residual")
        with self.context.entry(
            *(quantised_outputs() if self.quantised else floats),
            Operand("input", dtype, ROW),
            *([new_residual, Operand("residual", dtype, ROW)] if self.fused else []),
            Operand("weight", dtype, ("hidden",), optional=True),
            Scalar("epsilon", "float32"),
        ) as call:
            self.call: Arguments = call
            call.require(call.epsilon >= 0.0, "epsilon is negative or NaN; wanted 0 or more")
            self.inputs = [call.input, *([call.residual] if self.fused else [])]
            self.rows = RowLoop(self.context, call, call["rows"], call["hidden"])
            hidden, tasks = call["hidden"], self.rows.tasks()
            stages = ir.let(
                tirx.all(call["rows"] >= _STAGING_ROWS * tasks, hidden <= _STAGING_LENGTH)
            )
            # Tasks that took their own scratch would wait for each other before they began.
            padded = ir.let(ir.select(stages, ir.round_up(hidden, _PAGE_FLOATS), 0))
            with ir.scratch(*[("float32", tasks * padded)] * 2) as spare, self.rows.share():
                with ir.when(stages):
                    self._run_staged(*((each + self.rows.task * padded).fixed() for each in spare))
                with ir.otherwise():
                    self._run_directly()

    def _run_directly(self) -> None:
        call = self.call
        for has_weight in ir.switch(call.weight.present):
            for define in self._forms(call.weight.data if has_weight else None, [call.out.row]):
                self.rows.one_by_one(define, *self.inputs)

    def _run_staged(self, *spare: Pointer) -> None:
        call = self.call
        weights, kept = map(self.rows.staged, spare)
        for has_weight in ir.switch(call.weight.present):
            schedule = self.rows.schedule()
            if has_weight:
                wide = norms.converted(schedule.input(call.weight.data), "float32")
            else:
                wide = te.compute((schedule.length,), lambda _: 1.0, "ones")
            schedule.output(wide, weights)
            schedule.run()
        for define in self._forms(weights, self.rows.outputs(call.out, call.input), kept):
            self.rows.overlapped(define, *self.inputs)

    def _forms(
        self, weights: Row | None, float_outputs: Iterable[Rows], kept: Row | None = None
    ) -> Iterator[Define]:
        """Each definition that a call may need, in a branch of its own."""
        if self.quantised:
            for symmetric in ir.switch(tirx.Not(self.call.azp.present)):
                yield partial(self._to_int8, weights, kept, symmetric)
        else:
            for out in float_outputs:
                yield partial(self._to_float, weights, out)

    def _to_float(self, weights: Row | None, out: Rows, schedule: RowSchedule, row: Expr) -> None:
        y = norms.normalised(*self._operands(weights, schedule, row))
        schedule.output(norms.converted(y, self.context.dtype), out(row), Rounding.ANY_TIE)

    def _to_int8(
        self,
        weights: Row | None,
        kept: Row | None,
        symmetric: bool,
        schedule: RowSchedule,
        row: Expr,
    ) -> None:
        """`kept` holds the weighted row between the sweeps, which spares computing it twice."""
        x, factor, weight = self._operands(weights, schedule, row)
        y = norms.weighted(x, weight)
        if kept:
            schedule.output(y, kept)
        result = quant.dynamic(y, symmetric, factor)
        store_quantised(schedule, self.call, row, result, Rounding.ANY_TIE)

    def _operands(
        self, weights: Row | None, schedule: RowSchedule, row: Expr
    ) -> tuple[te.Tensor, te.Tensor, te.Tensor | None]:
        """The row to scale, its inverse RMS and the weight."""
        call = self.call
        x = exact = schedule.input(call.input.row(row))
        weight = schedule.input(weights, "weight") if weights else None
        if self.fused:
            exact = norms.add_residual(x, schedule.input(call.residual.row(row), "residual"))
            x = norms.converted(exact, self.context.dtype)
            schedule.output(x, call.new_residual.row(row), Rounding.FROM_BF16)
        return x, norms.inverse_rms(exact, call.epsilon), weight


def norm(context: Context) -> None:
    _Norm(context).build()
