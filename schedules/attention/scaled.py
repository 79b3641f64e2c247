"""Writing and reading the rows of "scaled16", which `formats.kv` describes."""

from __future__ import annotations

from tvm import tirx

from tecore import ir
from tecore.formats.kv import HALF_BIAS, NAN_WORD, WIDENING_MASK, exponent_span
from tecore.intrinsics import VectorUnit
from tecore.intrinsics.portable import cast, uint32
from tecore.ir import Expr, Pointer
from tecore.schedules.attention import levels

_MANTISSA = 23  # bits of a float32
_DROPPED = 13  # of those, by a row that is not widened
_BIAS = 127  # of its exponent


def encode(unit: VectorUnit, row: Pointer, dim: int, codes: Pointer) -> Expr:
    """Store a row's codes, and return its scale."""
    width, scale = levels.width_for(unit, dim), ir.Cell(0.0)
    one = ir.splat(1, width, "uint32")
    largest, least = (ir.Cell(ir.splat(each, width, "uint32")) for each in (0, 0xFFFFFFFF))
    with ir.loop(0, dim, width) as at:
        word = ir.bits(levels.load_floats(unit, row, at, width), "uint32")
        magnitude = ir.let(word & uint32(0x7FFFFFFF, word))
        largest.set(tirx.max(largest.live, magnitude))
        least.set(tirx.min(least.live, magnitude - one))  # which leaves 0 out
    top = ir.let(ir.index(levels.reduced(tirx.max, [largest.get()])) >> _MANTISSA)
    bottom = ir.let(ir.index(levels.reduced(tirx.min, [least.get()])) + 1 >> _MANTISSA)
    base = ir.let(tirx.max(top - exponent_span(0), 0))
    # Nearly every row is normal in float16 once it is scaled, so the usual conversion rounds it.
    with ir.when(tirx.all(top < 255, bottom > base)):
        factor = ir.let(ir.splat(_power_of_two(_BIAS - HALF_BIAS - base), width))
        with ir.loop(0, dim, width) as at:
            scaled = ir.let(levels.load_floats(unit, row, at, width) * factor)
            codes.store(at, unit.to_float16(scaled))
        scale.set(_power_of_two(base + HALF_BIAS - _BIAS))
    with ir.otherwise():
        scale.set(_encode_any(unit, row, dim, codes, top))
    return scale.get()


def _power_of_two(exponent: Expr) -> Expr:
    return ir.bits((exponent + _BIAS << _MANTISSA).astype("uint32"), "float32")


def _encode_any(unit: VectorUnit, row: Pointer, dim: int, codes: Pointer, top: Expr) -> Expr:
    """The same in integers, for a row whose largest exponent field is `top`."""
    width = levels.width_for(unit, dim)

    def words(at: Expr) -> Expr:
        return ir.let(ir.bits(levels.load_floats(unit, row, at, width), "int32"))

    def splat(value: Expr) -> Expr:
        return ir.let(ir.splat(ir.as_expr(value).astype("int32"), width))

    bottoms = ir.Cell(splat(255))
    with ir.loop(0, dim, width) as at:
        exponents = ir.let(words(at) >> splat(_MANTISSA) & splat(255))
        bottoms.set(tirx.min(bottoms.live, exponents - splat(1) & splat(255)))  # 0 is left out
    spread = ir.let(top - 1 - ir.index(levels.reduced(tirx.min, [bottoms.get()])))
    widening = ir.let(sum(ir.index(spread >= exponent_span(n)) for n in range(WIDENING_MASK)))
    base = ir.let(tirx.max(top - ((ir.index(32) << widening) + (exponent_span(0) - 32)), 0))
    finite, dropped = ir.let(top < 255), ir.let(_DROPPED + widening)

    shift, offset = splat(dropped), splat((ir.index(1) << dropped - 1) - 1 - (base << _MANTISSA))
    largest_zero = splat(ir.select(finite, (1 << _MANTISSA) - 1, 0x7FFFFFFF))
    with ir.loop(0, dim, width) as at:
        word = words(at)
        magnitude = ir.let(word & splat(0x7FFFFFFF))
        kept = ir.let(ir.select(magnitude > largest_zero, magnitude + offset, splat(0)))
        rounded = kept + (magnitude >> shift & splat(1)) >> shift
        codes.store(at, cast(rounded | word >> splat(16) & splat(0x8000), "uint16"))
    word = ir.select(finite, base + HALF_BIAS << _MANTISSA | widening, NAN_WORD)
    return ir.let(ir.bits(word.astype("uint32"), "float32"))


def widening(scales: Expr) -> Expr:
    return ir.bits(scales, "uint32") & uint32(WIDENING_MASK, scales)


def decoded(codes: Expr, scales: Expr) -> Expr:
    """The values of codes, given each one's scale. Those of a row that is not finite are zero."""
    word, scales = ir.let(cast(codes, "uint32")), ir.let(ir.splat(scales, ir.lanes_of(codes)))
    magnitude, zero = ir.let(word & uint32(0x7FFF, word)), uint32(0, word)
    exponent = ir.bits(scales, "uint32") & uint32(0x7F800000, word)
    shifted = magnitude << uint32(_DROPPED, word) + widening(scales)
    bits = shifted + (exponent - uint32(HALF_BIAS << _MANTISSA, word))
    sign = (word & uint32(0x8000, word)) << uint32(16, word)
    return ir.bits(ir.select(magnitude == zero, zero, bits) | sign, "float32")


def remainder(scales: Expr) -> Expr:
    """What is left of scales after `decoded`: NaN, or one."""
    is_nan = ir.bits(scales, "uint32") == uint32(NAN_WORD, scales)
    return ir.select(is_nan, scales, ir.splat(1.0, ir.lanes_of(scales)))
