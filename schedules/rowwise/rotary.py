"""The rotary embedding: each head of each token is one short row."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import te, tirx

from tecore import ir
from tecore.catalog import norms, small_ops
from tecore.intrinsics import Rounding, VectorUnit
from tecore.ir import Expr, Pointer
from tecore.ir.entry import ANY_SHAPE, Arguments, Operand, Scalar
from tecore.ir.memory import CACHE_LINE
from tecore.ir.views import View
from tecore.schedules.context import Context
from tecore.schedules.rowwise.driver import AHEAD_BYTES, RowLoop
from tecore.schedules.rowwise.sweeps import Row, RowSchedule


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


def _prefetch_beyond(head: Pointer, pairs: Expr) -> None:
    """The two halves of a head defeat the hardware's prefetcher."""
    ahead = head + AHEAD_BYTES // ir.ITEM_BYTES[head.dtype]
    with ir.loop(0, 2 * pairs, CACHE_LINE // ir.ITEM_BYTES[head.dtype]) as line:
        ahead.prefetch(line, locality=2)


def rotate_head(unit: VectorUnit, head: Pointer, angles: Pointer, pairs: Expr, neox: bool) -> None:
    schedule = RowSchedule(unit, pairs)
    even = _Alternate(head)
    sides: list[Row] = [head, head + pairs] if neox else [even, _Alternate(head, even)]
    tensors: list[te.Tensor] = [schedule.input(each) for each in (*sides, angles, angles + pairs)]
    for turned, side in zip(small_ops.rotate(*tensors), sides, strict=True):
        schedule.output(norms.converted(turned, head.dtype), side, Rounding.FROM_BF16)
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
        Operand("positions", "int64", (ANY_SHAPE, "tokens")),
        Operand("query", dtype, (), written=True),
        Operand("key", dtype, (), written=True, optional=True),
        Scalar("head_size", "int64"),
        Operand("cos_sin_cache", dtype, ("max_position", "rot_dim")),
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
                    if context.knob("prefetch"):
                        _prefetch_beyond(start, pairs)
                    rotate_head(context.unit, start, Pointer(angles, dtype), pairs, is_neox)

        work = ir.let((call.query.count + call.key.count) // tirx.max(tokens, 1))
        with RowLoop(context, call, tokens, work).share() as share, ir.loop(*share) as token:
            angles = call.cos_sin_cache.row(call.positions.data[token]).address
            for view, rows, heads in shapes:
                with ir.loop(token * rows, (token + 1) * rows) as row:
                    start, size = view.row(row).address, call.head_size
                    ir.subroutine(
                        rotate_row, start, heads, size, angles, rot_dim // 2, call.is_neox
                    )
