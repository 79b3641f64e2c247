"""What sets the gated delta rule and Mamba-2's scan apart."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import te

from tecore import ir
from tecore.catalog import norms
from tecore.catalog import recurrence as maths
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Operand, Parameter, Scalar
from tecore.schedules.context import Context
from tecore.schedules.recurrent.scan import Scan, Token
from tecore.schedules.rowwise.sweeps import RowSchedule


class _DeltaRule(Scan):
    reads_by_keys = True

    def parameters(self) -> list[Parameter]:
        return [
            Operand("b", self.context.dtype, ("tokens", "heads")),
            Operand("norm", "float32", (self.value_dim,), optional=True),
            Scalar("epsilon", "float32"),
            Scalar("tiled", "int64"),
        ]

    def key_head_of(self, head: Expr) -> tuple[Expr, Expr]:
        key_heads, tiled = self.call["key_heads"], self.call.tiled != 0
        grouped, is_first = super().key_head_of(head)
        return ir.select(tiled, head % key_heads, grouped), ir.select(
            tiled, head < key_heads, is_first
        )

    def gates(
        self, schedule: RowSchedule, steps: te.Tensor, rows: Expr, count: Expr
    ) -> Sequence[te.Tensor]:
        b = self.gathered(self.call.b, rows, count, self.memory["coefficients"])
        return steps, maths.strengths(schedule.input(b, "b"))

    def prepared(self, row: te.Tensor, is_query: bool) -> te.Tensor:
        return maths.unit_length(row, self.key_dim**-0.5 if is_query else 1.0)

    def update(self, token: Token, target: Pointer) -> None:
        strength, against = token.factor, ir.let(token.factor * -1.0)
        against_state = ir.let(against * self.shrink.get())
        self.compute(
            self.value_dim,
            target,
            lambda value, recalled: maths.combined(value, strength, recalled, against_state),
            token.value,
            token.key_products,
        )
        self.add_window(target, token.key_products, against, token.place)

    def finish(self, token: Token, read: Pointer) -> None:
        call = self.call
        with ir.when(call.norm.present):
            schedule = self.schedule(self.value_dim)
            x, weight = schedule.input(read), schedule.input(call.norm.data, "norm")
            schedule.output(norms.normalised(x, norms.inverse_rms(x, call.epsilon), weight), read)
            schedule.run()
        self.write(token, lambda schedule: schedule.input(read))


class _Mamba2(Scan):
    def parameters(self) -> list[Parameter]:
        limits = (Scalar(name, "float32") for name in ("min_step", "max_step"))
        return [Operand("skip", "float32", ("heads",)), *limits]

    def gates(
        self, schedule: RowSchedule, steps: te.Tensor, rows: Expr, count: Expr
    ) -> Sequence[te.Tensor]:
        limited = maths.limited(steps, self.call.min_step, self.call.max_step)
        return limited, limited

    def prepared(self, row: te.Tensor, is_query: bool) -> te.Tensor:
        return norms.converted(row, "float32")

    def update(self, token: Token, target: Pointer) -> None:
        self.compute(self.value_dim, target, lambda x: maths.scaled(x, token.factor), token.value)

    def finish(self, token: Token, read: Pointer) -> None:
        skip = self.call.skip.data[self.item.head]

        def result(schedule: RowSchedule) -> te.Tensor:
            return maths.combined(schedule.input(token.value), skip, schedule.input(read), 1.0)

        self.write(token, result)


def gated_delta_rule(context: Context) -> None:
    _DeltaRule(context).build()


def mamba2_scan(context: Context) -> None:
    _Mamba2(context).build()
