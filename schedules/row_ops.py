"""The kernels of the norms, quantisation and the gated activation."""

from __future__ import annotations

from tvm import te, tirx

from tecore import ir
from tecore.compute import norms, quant, small_ops
from tecore.intrinsics import Rounding
from tecore.ir import Expr
from tecore.ir.entry import ANY_SHAPE, ROWS, Arguments, Array, Scalar
from tecore.ir.views import View
from tecore.schedules.context import Context
from tecore.schedules.row_loop import RowLoop
from tecore.schedules.rows import RowSchedule

_ROW = (ROWS, "hidden")


def _quantised_outputs() -> list[Array]:
    return [
        Array("out", "int8", _ROW, written=True),
        Array("scale", "float32", (ANY_SHAPE, "rows"), written=True),
        Array("azp", "int32", (ANY_SHAPE, "rows"), written=True, optional=True),
    ]


def _store_quantised(
    schedule: RowSchedule, call: Arguments, row: Expr, result: quant.QuantisedRow
) -> None:
    schedule.output(result.values, call.out.row(row))
    if result.azp is None:
        (call.scale.data[row],) = schedule.run(result.scale)
    else:
        call.scale.data[row], call.azp.data[row] = schedule.run(result.scale, result.azp)


def norm(context: Context) -> None:
    """All four norms: with or without the residual, and with float or int8 output."""
    dtype, op = context.dtype, context.spec.op
    fused, quantised = op.startswith("fused"), op.endswith("quant")
    floats = [Array("out", dtype, _ROW, written=True, may_be="input")]
    new_residual = Array("new_residual", dtype, _ROW, written=True, may_be="residual")
    with context.entry(
        *(_quantised_outputs() if quantised else floats),
        Array("input", dtype, _ROW),
        *([new_residual, Array("residual", dtype, _ROW)] if fused else []),
        Array("weight", dtype, ("hidden",), optional=True),
        Scalar("epsilon", "float32"),
    ) as call:
        call.require(call.epsilon >= 0.0, "epsilon is negative or NaN; wanted 0 or more")
        rows = RowLoop(context, call, call["rows"], call["hidden"])

        def begin(
            row: Expr, has_weight: bool
        ) -> tuple[RowSchedule, te.Tensor, te.Tensor, te.Tensor | None]:
            """A schedule, and in it the row to scale, its inverse RMS and the weight."""
            schedule = rows.schedule(call.input, *([call.residual] if fused else []))
            x = exact = schedule.input(call.input.row(row))
            weight = schedule.input(call.weight.data, "weight") if has_weight else None
            if fused:
                exact = norms.add_residual(x, schedule.input(call.residual.row(row), "residual"))
                x = norms.converted(exact, dtype)
                schedule.output(x, call.new_residual.row(row), Rounding.FROM_BF16)
            return schedule, x, norms.inverse_rms(exact, call.epsilon), weight

        with rows.each() as row:
            for has_weight in ir.switch(call.weight.present):
                if quantised:
                    for symmetric in ir.switch(tirx.Not(call.azp.present)):
                        schedule, x, factor, weight = begin(row, has_weight)
                        result = quant.dynamic(norms.weighted(x, weight), symmetric, factor)
                        _store_quantised(schedule, call, row, result)
                else:
                    for out in rows.outputs(call.out, call.input):
                        schedule, x, factor, weight = begin(row, has_weight)
                        y = norms.converted(norms.normalised(x, factor, weight), dtype)
                        schedule.output(y, out, Rounding.ANY_TIE)
                        schedule.run()


def dynamic_quant(context: Context) -> None:
    with context.entry(*_quantised_outputs(), Array("input", context.dtype, _ROW)) as call:
        rows = RowLoop(context, call, call["rows"], call["hidden"])
        with rows.each() as row:
            for symmetric in ir.switch(tirx.Not(call.azp.present)):
                schedule = rows.schedule(call.input)
                result = quant.dynamic(schedule.input(call.input.row(row)), symmetric)
                _store_quantised(schedule, call, row, result)


def static_parameters(call: Arguments, scale: View, azp: View) -> tuple[Expr, Expr]:
    """The one scale and zero point of static quantisation, checked."""
    value, zero_point = scale.data[0], ir.Cell(tirx.const(0, "int32"))
    usable = tirx.all(tirx.abs(value) > 0.0, tirx.abs(value) < float("inf"))
    call.require(usable, f"{scale.name} is zero, infinite or NaN; wanted a finite, non-zero number")
    with ir.when(azp.present):
        zero_point.set(azp.data[0])
    return value, zero_point.get()


def static_quant(context: Context) -> None:
    with context.entry(
        Array("out", "int8", _ROW, written=True),
        Array("input", context.dtype, _ROW),
        Array("scale", "float32", (ANY_SHAPE, 1)),
        Array("azp", "int32", (ANY_SHAPE, 1), optional=True),
    ) as call:
        scale, azp = static_parameters(call, call.scale, call.azp)
        rows = RowLoop(context, call, call["rows"], call["hidden"])
        with rows.each() as row:
            schedule = rows.schedule(call.input)
            values = quant.static(schedule.input(call.input.row(row)), scale, azp)
            schedule.output(values, call.out.row(row))
            schedule.run()


def silu_and_mul(context: Context) -> None:
    with context.entry(
        Array("out", context.dtype, (ROWS, "half"), written=True),
        Array("input", context.dtype, (ROWS, "whole")),
    ) as call:
        half, whole = call["half"], call["whole"]
        message = "input has length {} in its last dimension; wanted twice the {} of out"
        call.require(whole == 2 * half, message, whole, half)
        rows = RowLoop(context, call, call["rows"], half)
        with rows.each() as row:
            for out in rows.outputs(call.out, call.input):
                schedule, source = rows.schedule(), call.input.row(row)
                gate, up = schedule.input(source, "gate"), schedule.input(source + half, "up")
                schedule.output(small_ops.silu_and_mul(gate, up), out, Rounding.ANY_TIE)
                schedule.run()
