"""Norms, quantisation and the small ops: rows are shared among threads, and each is swept."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import te, tirx

from tecore import ir
from tecore.compute import norms, quant, small_ops
from tecore.intrinsics import Rounding, VectorUnit
from tecore.ir import Expr, Pointer
from tecore.ir.entry import ANY_SHAPE, ROWS, Arguments, Array, Scalar
from tecore.ir.views import View
from tecore.schedules.context import Context, Knob, Space
from tecore.schedules.rows import Row, RowSchedule
from tecore.spec import Spec
from tecore.target import Target

_ROW = (ROWS, "hidden")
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


class _Rows:
    """The loop over rows that all these ops share."""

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
        rows = _Rows(context, call, call["rows"], call["hidden"])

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
        rows = _Rows(context, call, call["rows"], call["hidden"])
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
        rows = _Rows(context, call, call["rows"], call["hidden"])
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
        rows = _Rows(context, call, call["rows"], half)
        with rows.each() as row:
            for out in rows.outputs(call.out, call.input):
                schedule, source = rows.schedule(), call.input.row(row)
                gate, up = schedule.input(source, "gate"), schedule.input(source + half, "up")
                schedule.output(small_ops.silu_and_mul(gate, up), out, Rounding.ANY_TIE)
                schedule.run()


@dataclass(eq=False)
class _Alternate:
    """Every other element of a row. The even ones are held back until the odd ones are stored."""

    row: Pointer
    even: _Alternate | None = None
    held: Expr = None

    @property
    def dtype(self) -> str:
        return self.row.dtype

    def load(self, start: Expr, lanes: int) -> Expr:
        first = int(self.even is not None)
        return ir.pick(self.row.load(2 * start, 2 * lanes), range(first, 2 * lanes, 2))

    def store(self, start: Expr, value: Expr) -> None:
        if self.even is None:
            self.held = value
        else:
            self.row.store(2 * start, ir.interleave(self.even.held, value))


def _rotate_head(context: Context, head: Pointer, angles: Pointer, pairs: Expr, neox: bool) -> None:
    schedule = RowSchedule(context.unit, pairs)
    even = _Alternate(head)
    sides: list[Row] = [head, head + pairs] if neox else [even, _Alternate(head, even)]
    tensors: list[te.Tensor] = [schedule.input(each) for each in (*sides, angles, angles + pairs)]
    for turned, side in zip(small_ops.rotate(*tensors), sides, strict=True):
        schedule.output(norms.converted(turned, context.dtype), side, Rounding.FROM_BF16)
    schedule.run()


def _heads_per_token(call: Arguments, view: View, tokens: Expr) -> tuple[Expr, Expr]:
    """Rows for each token and heads in each row, for [tokens, heads, size] or [tokens, width]."""
    rows, heads = ir.Cell(0), ir.Cell(0)
    with ir.when(view.present):
        name, token_axes, positions = view.name, call.positions.ndim, call.positions
        extra = ir.let(view.ndim - token_axes)
        message = f"{name} has {{}} dimensions; wanted 1 or 2 more than the {{}} of positions"
        call.require(tirx.any(extra == 1, extra == 2), message, view.ndim, token_axes)
        with ir.loop(token_axes) as axis:
            found, wanted = view.length(axis), positions.length(axis)
            message = f"{name} has length {{}} in dimension {{}}; wanted {{}}, as positions has"
            call.require(found == wanted, message, found, axis, wanted)
        width = view.length(view.ndim - 1)
        fits = ir.select(extra == 1, width % call.head_size == 0, width == call.head_size)
        message = f"{name} has length {{}} in its last dimension, which does not fit head_size {{}}"
        call.require(fits, message, width, call.head_size)
        rows.set(view.rows // tirx.max(tokens, 1))
        heads.set(width // call.head_size)
    return rows.get(), heads.get()


def rotary_embedding(context: Context) -> None:
    dtype = context.dtype
    with context.entry(
        Array("positions", "int64", (ANY_SHAPE, "tokens")),
        Array("query", dtype, (), written=True),
        Array("key", dtype, (), written=True, optional=True),
        Scalar("head_size", "int64"),
        Array("cos_sin_cache", dtype, ("max_position", "rot_dim")),
        Scalar("is_neox", "int64"),
    ) as call:
        tokens, rot_dim, limit = call["tokens"], call["rot_dim"], call["max_position"]
        call.require(call.head_size > 0, "head_size is {}; wanted 1 or more", call.head_size)
        message = "cos_sin_cache has rot_dim {}; wanted an even number up to head_size, {}"
        usable = tirx.all(rot_dim % 2 == 0, rot_dim <= call.head_size)
        call.require(usable, message, rot_dim, call.head_size)
        shapes = [(view, *_heads_per_token(call, view, tokens)) for view in (call.query, call.key)]
        with ir.loop(tokens) as token:
            position = call.positions.data[token]
            message = "positions[{}] is {}; cos_sin_cache holds positions 0 to {}"
            call.require(
                tirx.all(position >= 0, position < limit), message, token, position, limit - 1
            )

        def rotate_row(
            row: Expr, heads: Expr, size: Expr, angles: Expr, pairs: Expr, neox: Expr
        ) -> None:
            for is_neox in ir.switch(neox != 0):
                with ir.loop(heads) as head:
                    start = (Pointer(row, dtype) + head * size).fixed()
                    _rotate_head(context, start, Pointer(angles, dtype), pairs, is_neox)

        work = ir.let((call.query.count + call.key.count) // tirx.max(tokens, 1))
        with _Rows(context, call, tokens, work).each() as token:
            angles = call.cos_sin_cache.row(call.positions.data[token]).address
            for view, rows, heads in shapes:
                with ir.loop(token * rows, (token + 1) * rows) as row:
                    start, size = view.row(row).address, call.head_size
                    ir.subroutine(
                        rotate_row, start, heads, size, angles, rot_dim // 2, call.is_neox
                    )
