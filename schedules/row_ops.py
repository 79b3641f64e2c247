"""The kernels of the norms, quantisation and the gated activation."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from tvm import te, tirx

from tecore import ir
from tecore.compute import norms, quant, small_ops
from tecore.intrinsics import Rounding
from tecore.ir import Expr
from tecore.ir.entry import ANY_SHAPE, ROWS, Arguments, Array, Scalar
from tecore.ir.views import View
from tecore.schedules.context import Context
from tecore.schedules.row_loop import Define, RowLoop, Rows
from tecore.schedules.rows import Row, RowSchedule

_ROW = (ROWS, "hidden")
# A task keeps the weights as float32 if it has this many rows to repay that, up to this length.
_STAGING_ROWS, _STAGING_LENGTH = 3, 1 << 16


def _quantised_outputs() -> list[Array]:
    return [
        Array("out", "int8", _ROW, written=True),
        Array("scale", "float32", (ANY_SHAPE, "rows"), written=True),
        Array("azp", "int32", (ANY_SHAPE, "rows"), written=True, optional=True),
    ]


def _store_quantised(
    schedule: RowSchedule,
    call: Arguments,
    row: Expr,
    result: quant.QuantisedRow,
    rounding: Rounding,
) -> None:
    schedule.output(result.values, call.out.row(row), rounding)
    schedule.output(result.scale, call.scale.data + row)
    if result.azp is not None:
        schedule.output(result.azp, call.azp.data + row)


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
        hidden = call["hidden"]
        rows = RowLoop(context, call, call["rows"], hidden)
        inputs = [call.input, *([call.residual] if fused else [])]

        def begin(
            weights: Row | None, schedule: RowSchedule, row: Expr
        ) -> tuple[te.Tensor, te.Tensor, te.Tensor | None]:
            """The row to scale, its inverse RMS and the weight."""
            x = exact = schedule.input(call.input.row(row))
            weight = schedule.input(weights, "weight") if weights else None
            if fused:
                exact = norms.add_residual(x, schedule.input(call.residual.row(row), "residual"))
                x = norms.converted(exact, dtype)
                schedule.output(x, call.new_residual.row(row), Rounding.FROM_BF16)
            return x, norms.inverse_rms(exact, call.epsilon), weight

        def to_float(weights: Row | None, out: Rows, schedule: RowSchedule, row: Expr) -> None:
            y = norms.normalised(*begin(weights, schedule, row))
            schedule.output(norms.converted(y, dtype), out(row), Rounding.ANY_TIE)

        def to_int8(
            weights: Row | None, kept: Row | None, symmetric: bool, schedule: RowSchedule, row: Expr
        ) -> None:
            x, factor, weight = begin(weights, schedule, row)
            y = norms.weighted(x, weight)
            if kept:
                schedule.output(y, kept)
            result = quant.dynamic(y, symmetric, factor)
            _store_quantised(schedule, call, row, result, Rounding.ANY_TIE)

        def forms(weights: Row | None, kept: Row | None = None) -> Iterator[Define]:
            if quantised:
                for symmetric in ir.switch(tirx.Not(call.azp.present)):
                    yield partial(to_int8, weights, kept, symmetric)
            else:
                for out in rows.outputs(call.out, call.input) if kept else [call.out.row]:
                    yield partial(to_float, weights, out)

        with rows.share() as (first, stop):
            with ir.when(tirx.any(stop - first < _STAGING_ROWS, hidden > _STAGING_LENGTH)):
                for has_weight in ir.switch(call.weight.present):
                    for define in forms(call.weight.data if has_weight else None):
                        rows.one_by_one(define, *inputs)
            with ir.otherwise(), ir.scratch(*[("float32", hidden)] * 2) as spare:
                weights, kept = map(rows.staged, spare)
                _widen_weights(rows, call.weight, weights)
                for define in forms(weights, kept):
                    rows.overlapped(define, *inputs)


def _widen_weights(rows: RowLoop, weight: View, widened: Row) -> None:
    for present in ir.switch(weight.present):
        schedule = rows.schedule()
        if present:
            schedule.output(norms.converted(schedule.input(weight.data), "float32"), widened)
        else:
            schedule.output(te.compute((schedule.length,), lambda _: 1.0, "ones"), widened)
        schedule.run()


def dynamic_quant(context: Context) -> None:
    with context.entry(*_quantised_outputs(), Array("input", context.dtype, _ROW)) as call:

        def define(symmetric: bool, schedule: RowSchedule, row: Expr) -> None:
            result = quant.dynamic(schedule.input(call.input.row(row)), symmetric)
            _store_quantised(schedule, call, row, result, Rounding.ANY_INPUT)

        rows = RowLoop(context, call, call["rows"], call["hidden"])
        with rows.share():
            for symmetric in ir.switch(tirx.Not(call.azp.present)):
                rows.overlapped(partial(define, symmetric), call.input)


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

        def define(schedule: RowSchedule, row: Expr) -> None:
            values = quant.static(schedule.input(call.input.row(row)), scale, azp)
            schedule.output(values, call.out.row(row))

        with rows.share():
            rows.one_by_one(define, call.input)


def silu_and_mul(context: Context) -> None:
    with context.entry(
        Array("out", context.dtype, (ROWS, "half"), written=True),
        Array("input", context.dtype, (ROWS, "whole")),
    ) as call:
        half, whole = call["half"], call["whole"]
        message = "input has length {} in its last dimension; wanted twice the {} of out"
        call.require(whole == 2 * half, message, whole, half)
        rows = RowLoop(context, call, call["rows"], half)

        def define(out: Rows, schedule: RowSchedule, row: Expr) -> None:
            source = call.input.row(row)
            gate, up = schedule.input(source, "gate"), schedule.input(source + half, "up")
            schedule.output(small_ops.silu_and_mul(gate, up), out(row), Rounding.ANY_TIE)

        with rows.share():
            for out in rows.outputs(call.out, call.input):
                rows.one_by_one(partial(define, out))
