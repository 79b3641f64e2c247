"""One head's row as integer levels and a scale, after the rotation of `formats.kv`.

The rotation mixes lanes, which a row-wise definition cannot, so the row is a list of vectors here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import tirx

from tecore import ir
from tecore.formats.kv import rotation_signs
from tecore.intrinsics import VectorUnit
from tecore.intrinsics.portable import ROUNDER, halves, multiply_add
from tecore.ir import Expr, Pointer

_LEAST_PEAK = 1e-30  # its inverse stays finite


class Levels(NamedTuple):
    vectors: list[Expr]  # int32
    scale: Expr


def width_for(unit: VectorUnit, head_dim: int) -> int:
    return max(8, min(unit.lanes, head_dim & -head_dim))


def load_floats(unit: VectorUnit, row: Pointer, start: Expr, width: int) -> Expr:
    raw = row.load(start, width)
    return raw if row.dtype == "float32" else ir.let(unit.widen(raw, row.dtype))


def _constant(values: Sequence[float]) -> Expr:
    return ir.concat([tirx.const(value, "float32") for value in values])


def _signed(vectors: list[Expr], head_dim: int) -> list[Expr]:
    signs, width = rotation_signs(head_dim), ir.lanes_of(vectors[0])
    starts = (at % len(signs) for at in range(0, head_dim, width))
    pairs = zip(vectors, starts, strict=True)
    return [ir.let(vector * _constant(signs[at : at + width])) for vector, at in pairs]


def _hadamard(vectors: list[Expr], head_dim: int) -> list[Expr]:
    width = ir.lanes_of(vectors[0])
    for gap in (1 << n for n in range((head_dim & -head_dim).bit_length() - 1)):
        if gap < width:
            signs = ir.let(_constant([-1.0 if lane & gap else 1.0 for lane in range(width)]))
            partners = [lane ^ gap for lane in range(width)]
            vectors = [ir.let(multiply_add(v, signs, ir.pick(v, partners))) for v in vectors]
        else:
            bit = gap // width
            vectors = [
                ir.let(vectors[n ^ bit] - v if n & bit else vectors[n ^ bit] + v)
                for n, v in enumerate(vectors)
            ]
    return vectors


def _load(unit: VectorUnit, row: Pointer, head_dim: int) -> list[Expr]:
    width = width_for(unit, head_dim)
    return [load_floats(unit, row, at, width) for at in range(0, head_dim, width)]


def reduced(combine: Callable[[Expr, Expr], Expr], vectors: Sequence[Expr]) -> Expr:
    value = functools.reduce(lambda a, b: ir.let(combine(a, b)), vectors)
    while ir.lanes_of(value) > 1:
        value = ir.let(combine(*halves(value)))
    return value


def rotated(unit: VectorUnit, row: Pointer, head_dim: int) -> list[Expr]:
    return _hadamard(_signed(_load(unit, row, head_dim), head_dim), head_dim)


def store(row: Pointer, vectors: Sequence[Expr]) -> None:
    for n, vector in enumerate(vectors):
        row.store(n * ir.lanes_of(vector), vector)


def quantised(unit: VectorUnit, row: Pointer, head_dim: int, largest: int) -> Levels:
    """The rotated row, with its largest magnitude at level `largest`."""
    vectors = rotated(unit, row, head_dim)
    width = ir.lanes_of(vectors[0])
    # Compared as integers, NaN is the largest of all, so the scale keeps it.
    magnitudes = [ir.bits(v, "int32") & ir.splat(0x7FFFFFFF, width, "int32") for v in vectors]
    peak = ir.let(ir.bits(reduced(tirx.max, magnitudes), "float32"))
    inverse = ir.let(ir.splat(float(largest) / tirx.max(peak, _LEAST_PEAK), width))
    rounder = ir.splat(ROUNDER, width)
    levels = [
        ir.let(ir.bits(multiply_add(v, inverse, rounder), "int32") - ir.bits(rounder, "int32"))
        for v in vectors
    ]
    return Levels(levels, ir.let(peak / float(largest)))


def rotate_back(unit: VectorUnit, row: Pointer, head_dim: int) -> None:
    store(row, _signed(_hadamard(_load(unit, row, head_dim), head_dim), head_dim))
