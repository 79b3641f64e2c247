"""The 8-bit floats e4m3 and e5m2, from integer arithmetic and the float16 conversion."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from tvm import tirx

from tecore import ir
from tecore.intrinsics.instruction import Instruction
from tecore.intrinsics.portable import cast, constant_bytes, multiply_add, uint32
from tecore.ir import Expr

_NAN = 0x7F  # in both
_BIAS = 127 - 15 << 7  # added to float16's exponent field in its place, it gives bfloat16's


@dataclass(frozen=True)
class Fp8:
    mantissa: int
    bias: int
    largest: float
    dtype: Any
    finite: bool = False  # whether no code is NaN, which spares two instructions

    @classmethod
    def of(cls, dtype: Any) -> Fp8:
        facts = ml_dtypes.finfo(dtype)
        return cls(facts.nmant, 1 - facts.minexp, float(facts.max), dtype)

    @property
    def shortfall(self) -> float:
        """What the results of `as_float16` must be multiplied by."""
        return 2.0 ** (15 - self.bias)

    def as_float16(self, codes: Expr) -> Expr:
        """The bits of a float16 with the same mantissa and exponent field, so denormals hold."""

        def int16(value: int) -> Expr:
            return ir.splat(value, ir.lanes_of(codes), "int16")

        word = cast(ir.bits(codes, "int8"), "int16") << int16(10 - self.mantissa)
        if self.mantissa == 3 and self.finite:
            word = word & int16(~0x4000)
        elif self.mantissa == 3:
            # The sign lies in the exponent's top bit too. Only NaN's all-ones field carries into
            # that bit, so this clears it for numbers and sets it for NaN.
            word = word ^ (word + int16(0x80)) & int16(0x4000)
        return ir.bits(word, "uint16")

    def as_bfloat16(self, codes: Expr, look_up: Callable[[Sequence[int], Expr], Expr]) -> Expr:
        """The same values as bfloat16. A normal number needs only a new bias. The others lie among
        the last few codes and the first, so a table of 32 has what those need instead."""
        lanes, shift = ir.lanes_of(codes), 7 - self.mantissa
        values = np.arange(128, dtype=np.uint8).view(self.dtype).astype(np.float32)
        wanted = (values / np.float32(self.shortfall)).view(np.uint32) >> 16
        unbounded, kept = int(np.sum(~np.isfinite(values))), 0x8000 | 0x7F << shift
        # Where the bias shares no bit with the code, one ternary instruction masks and joins them.
        join, part = (operator.add, operator.sub) if kept & _BIAS else (operator.xor, operator.xor)
        table = [
            part(int(wanted[code]), code % 128 << shift) % (1 << 16)
            for code in range(-unbounded, 32 - unbounded)
        ]

        def uint16(value: int) -> Expr:
            return ir.splat(value, lanes, "uint16")

        word = ir.bits(cast(ir.bits(codes, "int8"), "int16"), "uint16")
        entry = word + uint16(unbounded)
        listed = entry & uint16(0x60) == uint16(0)
        bias = ir.select(listed, look_up(table, entry), uint16(_BIAS))
        return join(word << uint16(shift) & uint16(kept), bias)

    def narrow(self, value: Expr) -> Expr:
        """Round float32 to nearest even, and saturate. NaN stays NaN."""
        word, dropped = ir.let(ir.bits(value, "uint32")), 23 - self.mantissa
        given = ir.let(word & uint32(0x7FFFFFFF, word))
        largest = ir.bits(ir.splat(self.largest, ir.lanes_of(word)), "uint32")
        magnitude = ir.let(ir.select(given < largest, given, largest))
        odd = magnitude >> uint32(dropped, word) & uint32(1, word)
        rebias = (127 - self.bias << 23) - (1 << dropped - 1) + 1
        normal = (magnitude - uint32(rebias, word) + odd) >> uint32(dropped, word)
        # Adding a number whose last place is the smallest denormal leaves a denormal, rounded.
        exponent = dropped + 1 - self.bias
        shifted = ir.bits(ir.bits(magnitude, "float32") + math.ldexp(1, exponent), "uint32")
        denormal = shifted - uint32(127 + exponent << 23, word)
        finite = ir.select(magnitude < uint32(128 - self.bias << 23, word), denormal, normal)
        unsigned = ir.select(given > uint32(0x7F800000, word), uint32(_NAN, word), finite)
        return cast(unsigned | word >> uint32(24, word) & uint32(0x80, word), "uint8")


# AVX2 converts float16 at half the rate at which memory delivers bytes. Without crossing lanes, it
# can instead make "short floats": a float32's top 12 bits, in the low bits of a uint16.
SHORT_FLOAT_EXCESS = 2.0**11  # what they are too large by
# AVX2 interleaves within each half of a register. Codes are packed so as to make up for that.
SWAPPED = (*range(8), *range(16, 24), *range(8, 16), *range(24, 32))
# For each denormal code and then the rest: what to add, to get a normal exponent and mantissa.
_NORMALISING = (0, 7, 14, 17, 20, 21, 22, 23, 24, *[0] * 7)


def for_short_floats(codes: Expr) -> Expr:
    """32 e4m3 codes as `as_short_floats` takes them: reordered, and with no negative zero."""
    negative_zero, zero = (ir.splat(value, 32, "uint8") for value in (0x80, 0))
    return ir.pick(ir.select(codes == negative_zero, zero, codes), SWAPPED)


def as_short_floats(codes: Expr) -> Expr:
    """Of 32 codes from `for_short_floats`, none of which is NaN. They come in their first order."""

    def byte(value: int) -> Expr:
        return ir.splat(value, 32, "uint8")

    magnitude, table = codes & byte(0x7F), constant_bytes(_NORMALISING * 2)
    entry = tirx.min(magnitude, byte(8))
    low = magnitude + ir.llvm("x86.avx2.pshuf.b", "uint8x32", table, entry)
    # In four bits, 4 and -4 are the same top of an exponent, under each sign. Zero gives 0.
    high = ir.llvm("x86.avx2.psign.b", "uint8x32", byte(4), codes)
    return ir.bits(
        ir.pick([low, high], (at + half for at in SWAPPED for half in (0, 32))), "uint16"
    )


def _short_float_fma(acc: Expr, a: Expr, b: Expr) -> Expr:
    even = ir.bits(b, "uint32") << ir.splat(20, 8, "uint32")
    # One product clears the low half of each word, and shifts the high half.
    odd = b * ir.bits(ir.splat(16 << 16, 8, "uint32"), "uint16")
    weights = ir.concat([ir.bits(each, "float32") for each in (even, odd)])
    return multiply_add(ir.splat(a, 16), weights, acc)


SHORT_FLOAT_FMA = Instruction(
    "avx2-fma-short", "float32", "uint16", 1, 16, 1, _short_float_fma, ways=2
)
