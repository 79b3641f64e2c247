"""What comes before and after the product in each kind of linear layer, on either backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from tvm import te, tirx

from tecore import ir
from tecore.catalog import matmul, norms, quant
from tecore.formats.panels import Column
from tecore.ir import Expr, Pointer
from tecore.ir.entry import ANY_SHAPE, ROWS, Arguments, Operand, Parameter, Scalar
from tecore.schedules.context import Context
from tecore.schedules.rowwise.fused import Fused
from tecore.schedules.rowwise.quant import static_parameters
from tecore.schedules.rowwise.sweeps import RowSchedule, Sink

ROW_STATE = 2  # float32 words that a prologue may leave for its row's epilogue
_ROWS_AHEAD = 4


class Form(ABC):
    """`a_offset` is what the product's instruction adds to int8 activations.

    The spec may name row-wise definitions: a prologue, through which each row of the input goes
    first, and an element-wise epilogue, which is applied to the float32 results.
    """

    def __init__(self, context: Context, a_offset: int = 0) -> None:
        self.context, self.a_offset = context, a_offset
        self._before, self._after = (Fused.of(context, role) for role in ("prologue", "epilogue"))
        self.ratio = self._before.ratio if self._before else 1  # of the input's length to K
        self.out_dtype = context.dtype
        self.spare: Pointer  # `spare_floats` of the task's own memory

    def parameters(self, weights: Parameter, *more: Parameter) -> list[Parameter]:
        return [
            Operand("out", self.context.dtype, (ROWS, "n"), written=True),
            Operand("input", self.input_dtype, (ROWS, "k")),
            weights,
            Operand("bias", self.bias_dtype, ("n",), optional=True),
            *self._own_parameters(),
            *more,
            *(self._before.parameters() if self._before else ()),
            *(self._after.parameters(may_be="out") if self._after else ()),
        ]

    def _own_parameters(self) -> list[Parameter]:
        return []

    @property
    def input_dtype(self) -> str:
        return self.context.dtype

    @property
    def bias_dtype(self) -> str:
        """Bare weights come with a bias of their own dtype."""
        spec = self.context.spec
        if spec.choice("bare"):
            return spec.choice("weights") or spec.dtype
        return self.context.options.get("bias", spec.dtype)

    @property
    def spare_floats(self) -> Expr:
        return 0

    def check(self, call: Arguments) -> None:
        self.call, self.k = call, ir.let(call["k"] // self.ratio)
        self.source: Callable[[Expr], Pointer] = call.input.row
        self.target: Callable[[Expr], Pointer] = call.out.row
        for fused, length in (self._before, "k"), (self._after, "n"):
            if fused:
                fused.check(call, call[length])

    def check_columns(self, call: Arguments, n: Expr) -> None:
        """For a kernel whose `out` does not have the weights' N columns."""
        message = "bias has {} elements; wanted {}"
        call.require(
            tirx.any(tirx.Not(call.bias.present), call.bias.count == n), message, call.bias.count, n
        )

    @abstractmethod
    def prologue(self, row: Expr, packed: Sink, state: Pointer) -> None:
        """Write one row of the input as the product takes it."""

    @abstractmethod
    def epilogue(self, row: Expr, acc: Pointer, first: Expr, width: Expr, state: Pointer) -> None:
        """Write `width` results of one row, from column `first`."""

    def _schedule(self, length: Expr, unroll: int = 1) -> RowSchedule:
        return RowSchedule(self.context.unit, length, unroll=unroll)

    def _read(self, row: Expr, packed: Sink) -> None:
        schedule, source = self._schedule(self.k, unroll=2), self.source(row)
        x = self._before.bind(schedule, source, row) if self._before else schedule.input(source)
        schedule.output(norms.converted(x, packed.dtype), packed)
        schedule.run()

    def _write(
        self, schedule: RowSchedule, y: te.Tensor, row: Expr, first: Expr, out: Pointer
    ) -> None:
        if self._after:
            y = self._after.bind(schedule, y, row, first)
        # A short piece of each row defeats the hardware's prefetcher.
        later = ir.let(tirx.min(row + _ROWS_AHEAD, self.call.out.rows - 1))
        schedule.prefetch(self.target(later) + first)
        for view in self._after.arrays if self._after else ():
            schedule.prefetch(view.data + (later * view.row_stride + first))
        schedule.output(norms.converted(y, self.out_dtype), out)
        schedule.run()


class FloatForm(Form):
    def prologue(self, row: Expr, packed: Sink, state: Pointer) -> None:
        self._read(row, packed)

    def epilogue(self, row: Expr, acc: Pointer, first: Expr, width: Expr, state: Pointer) -> None:
        call = self.call
        out = self.target(row) + first
        for has_bias in ir.switch(call.bias.present):
            schedule = self._schedule(width)
            y = schedule.input(acc, "product")
            if has_bias:
                y = matmul.add_bias(y, schedule.input(call.bias.data + first, "bias"))
            self._write(schedule, y, row, first, out)


class _Int8Form(Form):
    def _own_parameters(self) -> list[Parameter]:
        return [Operand("columns", "float32", (4, "n"))]

    def check_columns(self, call: Arguments, n: Expr) -> None:
        super().check_columns(call, n)
        call.require(call["n"] == n, "columns has length {}; wanted N, {}", call["n"], n)

    def check(self, call: Arguments) -> None:
        super().check(call)
        self._azp_adj = call.columns.row(int(Column.AZP_ADJ))
        # Up to this depth, sums of (a - azp) * b fit int32 for any azp that fits int8.
        self._exact = self.k <= 1 << 16

    def _pack(self, schedule: RowSchedule, values: te.Tensor, packed: Sink) -> None:
        shifted = matmul.unsigned(values) if self.a_offset else values
        schedule.output(norms.converted(shifted, packed.dtype), packed)

    def epilogue(self, row: Expr, acc: Pointer, first: Expr, width: Expr, state: Pointer) -> None:
        call = self.call
        scale, azp = state[0], state.view("int32")[1]
        small = ir.clamp(ir.index(azp), -128, 127).astype("int32")
        exact = ir.let(ir.select(self._exact, small, tirx.const(0, "int32")))
        zero_point = ir.let(exact + self.a_offset), ir.let((azp - exact).astype("float32"))
        out, columns = self.target(row) + first, call.columns.data + first
        stride = call.columns.row_stride
        sums = (columns + int(Column.SUM) * stride).view("int32")
        for given in ir.switch(call.bias.present):
            schedule = self._schedule(width)
            rows = acc, columns + int(Column.SCALE) * stride, sums, self._azp_adj + first
            product, weight_scale, column_sum, azp_adj = map(schedule.input, rows)
            y = matmul.dequantise(product, weight_scale, column_sum, azp_adj, scale, *zero_point)
            bias = call.bias.data + first if given else columns + int(Column.BIAS) * stride
            y = matmul.add_bias(y, schedule.input(bias, "bias"))
            self._write(schedule, y, row, first, out)


class QuantisingForm(_Int8Form):
    """Float input, quantised on the way in: for each token, or with a static scale."""

    def _own_parameters(self) -> list[Parameter]:
        return [
            *super()._own_parameters(),
            Operand("input_scale", "float32", (ANY_SHAPE, 1), optional=True),
            Operand("input_azp", "int32", (ANY_SHAPE, 1), optional=True),
            Scalar("symmetric", "int64"),
        ]

    @property
    def spare_floats(self) -> Expr:
        return self.k if self._before else 0

    def check(self, call: Arguments) -> None:
        super().check(call)
        scale, azp = ir.Cell(1.0), ir.Cell(tirx.const(0, "int32"))
        with ir.when(call.input_scale.present):
            given = static_parameters(call, call.input_scale, call.input_azp)
            scale.set(given[0])
            azp.set(given[1])
        self._static = scale.get(), azp.get()

    def prologue(self, row: Expr, packed: Sink, state: Pointer) -> None:
        call, azp = self.call, state.view("int32") + 1
        if self._before:
            self._read(row, source := self.spare)
        else:
            source = self.source(row)
        with ir.when(call.input_scale.present):
            schedule = self._schedule(self.k)
            self._pack(schedule, quant.static(schedule.input(source), *self._static), packed)
            schedule.run()
            state[0], azp[0] = self._static
        with ir.otherwise():
            for symmetric in ir.switch(call.symmetric != 0):
                schedule = self._schedule(self.k, unroll=2)
                result = quant.dynamic(schedule.input(source), symmetric)
                self._pack(schedule, result.values, packed)
                if result.azp is None:
                    (state[0],), azp[0] = schedule.run(result.scale), 0
                else:
                    state[0], azp[0] = schedule.run(result.scale, result.azp)


class ScaledForm(_Int8Form):
    """Input that is int8 already, with one scale and zero point or one for each token."""

    def _own_parameters(self) -> list[Parameter]:
        return [
            *super()._own_parameters(),
            Operand("a_scales", "float32", (ANY_SHAPE, "scales")),
            Operand("azp", "int32", (ANY_SHAPE, "scales"), optional=True),
            Operand("azp_adj", "float32", (ANY_SHAPE, "n"), optional=True),
            Scalar("per_token", "int64"),
        ]

    @property
    def input_dtype(self) -> str:
        return "int8"

    def check(self, call: Arguments) -> None:
        super().check(call)
        # A negative `per_token` leaves it to the count of scales.
        found = call["scales"]
        self._per_token = ir.let(ir.select(call.per_token < 0, found != 1, call.per_token > 0))
        wanted = ir.select(self._per_token, call["rows"], 1)
        call.require(found == wanted, "a_scales has {} elements; wanted {}", found, wanted)
        given = call.azp_adj.present
        address = ir.select(given, call.azp_adj.data.address, self._azp_adj.address)
        self._azp_adj = Pointer(ir.let(address), "float32")
        self._exact = tirx.all(self._exact, tirx.Not(given))

    def prologue(self, row: Expr, packed: Sink, state: Pointer) -> None:
        call, azp = self.call, state.view("int32") + 1
        schedule = self._schedule(self.k, unroll=4)
        self._pack(schedule, schedule.input(self.source(row)), packed)
        schedule.run()
        which = ir.select(self._per_token, row, 0)
        state[0], azp[0] = call.a_scales.data[which], 0
        with ir.when(call.azp.present):
            azp[0] = call.azp.data[which]


def form_of(context: Context, a_offset: int = 0) -> Form:
    forms = {"linear": FloatForm, "quant_linear": QuantisingForm, "scaled_mm": ScaledForm}
    return forms[context.options["form"]](context, a_offset)  # type: ignore[abstract]
