"""The product of int8 activations and one chunk of grouped weights, in TE.

Every axis is cut into blocks of one instruction's size, as in `matmul.blocked_product`. A chunk is
some runs, each of which one integer accumulator sums, and a run is some steps of the instruction.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from tecore.catalog.elementary import f32
from tecore.catalog.lazy import Expr, te, tirx
from tecore.formats.format import Format
from tecore.formats.panels import Panels, Plane

# What `tecore show` says of the rest of the kernel.
_AROUND = (
    "the intrinsics' bodies; quantising the activations; fetching a grid's entries; reading the "
    "scales; for integer totals, the float scales and offsets of a block; and the loops around this"
)


class Blocking(NamedTuple):
    runs: int
    steps: int
    row_blocks: int
    column_blocks: int
    # Of the instruction.
    rows: int
    columns: int
    depth: int
    a_dtype: str
    b_dtype: str


def planes_of(form: Format) -> tuple[Plane, ...]:
    """An entry that was fetched from a grid is one more plane, of four bits."""
    return Panels(form, 1, 1).planes + (Plane(0, 4),) * bool(form.grid)


def code_of(planes: Sequence[Plane], stored: Sequence[Expr], shifts: Sequence[Expr]) -> Expr:
    """From the byte of each plane that holds some of the code, and where in that byte."""
    parts = (
        (byte >> shift & _byte((1 << plane.bits) - 1)) << _byte(plane.low)
        for plane, byte, shift in zip(planes, stored, shifts, strict=True)
    )
    return functools.reduce(operator.or_, parts)


def level_of(form: Format, shift: int, dtype: str, code: Expr) -> Expr:
    """Less `shift`, for a `dtype` that could not hold it otherwise."""
    level = code
    for each, entry in enumerate(form.levels):
        level = tirx.Select(code == _byte(each), _byte(entry), level)
    return (level - _byte(shift)).astype(dtype)


def float_term(sums: Expr, scale: Expr, a_sum: Expr, offset: Expr, a_scale: Expr) -> Expr:
    """A run's share of a result. The offset includes the zero point's share."""
    return (f32(sums) * scale + f32(a_sum) * offset) * a_scale


def integer_zero(form: Format, shift: int) -> int:
    """The zero point of the shifted levels. Where scales are integers, it is a constant."""
    assert isinstance(form.zero, int)
    return form.zero - shift


def integer_term(zero: int, sums: Expr, *rest: Expr) -> Expr:
    """The same, before the float scales and offsets that a whole block shares.

    The rest are the sum of the activations, unless `zero` is 0, and the weights' multiplier.
    """
    return (sums - rest[0] * tirx.const(zero, "int32") if zero else sums) * rest[-1]


def grouped_product(form: Format, shift: int, size: Blocking, in_integers: bool) -> list[te.Tensor]:
    """The inputs, and last the totals: [row block, column block, row, 1, column]."""
    runs, steps, row_blocks, column_blocks, m, n, depth = size[:7]
    planes, operand = planes_of(form), (runs, steps, column_blocks, n, 1, depth)
    a = te.placeholder((runs, steps, row_blocks, m, depth), size.a_dtype, "a")
    stored = [te.placeholder(operand, "uint8", f"plane{p}") for p in range(len(planes))]
    shifts = [
        te.placeholder((runs, steps, depth), "uint8", f"shift{p}") for p in range(len(planes))
    ]

    def code(run: Expr, step: Expr, block: Expr, j: Expr, w: Expr, k: Expr) -> Expr:
        held = [each[run, step, block, j, w, k].asobject() for each in stored]
        return code_of(planes, held, [each[run, step, k].asobject() for each in shifts])

    codes = te.compute(operand, code, "codes", attrs={"written_as_tir": _AROUND})
    levels = te.compute(
        operand, lambda *at: level_of(form, shift, size.b_dtype, codes[at].asobject()), "levels"
    )
    step, k = te.reduce_axis((0, steps), "step"), te.reduce_axis((0, depth), "k")

    def product(run: Expr, row: Expr, column: Expr, i: Expr, w: Expr, j: Expr) -> Expr:
        x, y = a[run, step, row, i, k], levels[run, step, column, j, w, k]
        return te.sum(x.astype("int32") * y.astype("int32"), [step, k])

    sums = te.compute((runs, row_blocks, column_blocks, m, 1, n), product, "sums")
    a_sum = te.placeholder((runs, row_blocks, m), "int32", "a_sum")
    a_scale = te.placeholder((row_blocks, m), "float32", "a_scale")
    multiplier = te.placeholder((runs, column_blocks, n), "int32", "multiplier")
    scale, offset = (te.placeholder(multiplier.shape, "float32", s) for s in ("scale", "offset"))
    run = te.reduce_axis((0, runs), "run")
    zero = integer_zero(form, shift) if in_integers else 0

    def total(row: Expr, column: Expr, i: Expr, w: Expr, j: Expr) -> Expr:
        own, of_row, at = sums[run, row, column, i, w, j], a_sum[run, row, i], (run, column, j)
        if in_integers:
            return te.sum(integer_term(zero, own, of_row, multiplier[at]), run)
        return te.sum(float_term(own, scale[at], of_row, offset[at], a_scale[row, i]), run)

    scales = [multiplier, *[a_sum] * bool(zero)] if in_integers else [scale, offset, a_sum, a_scale]
    return [a, *stored, *shifts, *scales, te.compute(sums.shape[1:], total, "totals")]


def _byte(value: int) -> Expr:
    return tirx.const(value, "uint8")
