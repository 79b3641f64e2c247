"""Vector operations that LLVM can lower anywhere. Each ISA overrides what it does better."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

from tvm import tirx

from tecore import ir
from tecore.intrinsics.instruction import Instruction
from tecore.ir import Expr

if TYPE_CHECKING:
    from tecore.intrinsics.fp8 import Fp8

ROUNDER = 1.5 * 2.0**23  # adding it rounds to an integer, and leaves that in the low bits


class Rounding(Enum):
    """What a narrowing conversion may assume. Each allows what those before it do."""

    ANY_INPUT = auto()
    FROM_BF16 = auto()  # a NaN came from bfloat16 data, so rounding cannot carry out of its payload
    # The value carries float32 rounding errors already, so what looks like a tie may go either
    # way. To bfloat16, that takes one instruction in place of four.
    ANY_TIE = auto()
    MAY_FLUSH = auto()  # denormals may become zero


def widen(raw: Expr, dtype: str) -> Expr:
    """The float32 value of stored bits."""
    lanes = ir.lanes_of(raw)
    if dtype == "bfloat16":
        word = ir.as_expr(raw).astype(ir.vector_of("uint32", lanes))
        return ir.bits(word << ir.splat(16, lanes, "uint32"), "float32")
    return ir.bits(ir.as_expr(raw), dtype).astype(ir.vector_of("float32", lanes))


def uint32(value: int, like: Expr) -> Expr:
    return ir.splat(value, ir.lanes_of(like), "uint32")


def halves(vector: Expr) -> tuple[Expr, Expr]:
    half = ir.lanes_of(vector) // 2
    return ir.pick(vector, range(half)), ir.pick(vector, range(half, 2 * half))


def pieces(vector: Expr, lanes: int) -> list[Expr]:
    return [ir.pick(vector, range(at, at + lanes)) for at in range(0, ir.lanes_of(vector), lanes)]


def constant_bytes(values: Sequence[int]) -> Expr:
    return ir.concat([tirx.const(value, "uint8") for value in values])


def reinterleave(vector: Expr) -> Expr:
    """From even lanes followed by odd lanes, back to their own order."""
    return ir.interleave(*halves(vector))


def high_halves(even: Expr, odd: Expr) -> Expr:
    """The top 16 bits of two registers' words, interleaved."""
    return ir.bits(even >> uint32(16, even) | odd & uint32(0xFFFF0000, odd), "uint16")


def top_halves(value: Expr) -> Expr:
    """float32 values that are exact in bfloat16, as that."""
    return ir.pick(ir.bits(value, "uint16"), range(1, 2 * ir.lanes_of(value), 2))


def low_halves(even: Expr, odd: Expr) -> Expr:
    return ir.bits(even & uint32(0xFFFF, even) | odd << uint32(16, odd), "uint16")


def cast(value: Expr, element: str) -> Expr:
    return value.astype(ir.vector_of(element, ir.lanes_of(value)))


def saturate(value: Expr, element: str) -> Expr:
    """Narrow signed integers. LLVM knows this pattern as one instruction."""
    limit, lanes, source = (
        1 << 8 * ir.ITEM_BYTES[element] - 1,
        ir.lanes_of(value),
        ir.element_of(value),
    )
    low, high = (ir.splat(bound, lanes, source) for bound in (-limit, limit - 1))
    return cast(ir.clamp(value, low, high), element)


def multiply_add(a: Expr, b: Expr, c: Expr) -> Expr:
    return ir.llvm("fmuladd", ir.dtype_of(c), a, b, c)


@dataclass(frozen=True)
class VectorUnit(ABC):
    """Conversions on a chunk: two registers of float32, which is one of a 16-bit type.

    A deinterleaved chunk holds its even elements in the first register and its odd ones in the
    second. That order takes no shuffle to reach from bfloat16, and elementwise work does not mind.
    """

    lanes: int  # of float32 in a register
    deinterleaves: bool = False
    fuses: bool = True  # whether `multiply_add` rounds only once
    copies_freely: bool = True  # whether a load's broadcast, or a register's copy, takes no pipe
    wrapper_files: tuple[str, ...] = ()

    @property
    def chunk(self) -> int:
        return 2 * self.lanes

    def widen(self, raw: Expr, dtype: str, deinterleaved: bool = False) -> Expr:
        if not deinterleaved:
            return widen(raw, dtype)
        pairs = ir.bits(raw, "uint32")
        even, odd = pairs << uint32(16, pairs), pairs & uint32(0xFFFF0000, pairs)
        return ir.bits(ir.concat([even, odd]), "float32")

    def to_float16(self, value: Expr) -> Expr:
        return ir.bits(cast(value, "float16"), "uint16")

    def to_bfloat16(self, value: Expr, rounding: Rounding, deinterleaved: bool) -> Expr:
        word = ir.bits(value, "uint32")
        if deinterleaved and rounding is Rounding.FROM_BF16:
            # On 16-bit lanes, one register does the rounding of two.
            even, odd = halves(word)
            high, low = high_halves(even, odd), low_halves(even, odd)
            one = ir.splat(1, self.chunk, "uint16")
            beyond_half = ir.llvm("usub.sat", ir.dtype_of(low), low, ~high & one)
            return high + (beyond_half >> ir.splat(15, self.chunk, "uint16"))
        rounded = word + uint32(0x7FFF, word) + (word >> uint32(16, word) & uint32(1, word))
        if rounding in (Rounding.ANY_TIE, Rounding.MAY_FLUSH):
            rounded = word + uint32(0x8000, word)
        if rounding is Rounding.ANY_INPUT:
            rounded = ir.select(value == value, rounded, word | uint32(0x400000, word))
        if not deinterleaved:
            return cast(rounded >> uint32(16, word), "uint16")
        return high_halves(*halves(ir.let(rounded)))

    def fp8_to_bfloat16(self, codes: Expr, fp8: Fp8) -> Expr:
        """Exact but for the type's `shortfall`, as one expression that emits nothing."""
        return top_halves(self.widen(fp8.as_float16(codes), "float16"))

    def move_bits(self, raw: Expr, source: int, count: int, target: int) -> Expr:
        """Of each byte, `count` bits from bit `source`, moved to bit `target`, among zeros."""
        lanes = ir.lanes_of(raw)
        by, mask = (
            ir.splat(n, lanes, "uint8") for n in (abs(source - target), (1 << count) - 1 << target)
        )
        return (raw >> by if source > target else raw << by) & mask

    def bit_field(self, word: Expr, first: int, count: int) -> Expr:
        """`count` bits of an int64, from bit `first`."""
        return word >> first & (1 << count) - 1

    def pin(self, value: Expr) -> Expr:
        """The same 32-bit lanes, computed before any later load. LLVM would otherwise reorder a
        long tile until it spills. The result is an expression that must be evaluated in place."""
        lanes = ir.lanes_of(value)
        pinned = tirx.call_extern(f"int32x{lanes}", f"tecore_pin{lanes}", ir.bits(value, "int32"))
        return ir.bits(pinned, ir.element_of(value))

    def forget_memory(self) -> None:
        """Keep LLVM from holding in registers what was loaded or stored before."""
        ir.wrapper("tecore_forget_memory", "int32")

    def look_up(self, table: Sequence[int], codes: Expr) -> Expr:
        """The bytes that 4-bit codes pick from a table of 16."""
        lanes = ir.lanes_of(codes)
        entries, room = ir.stack("uint8", len(table)), ir.stack("uint8", lanes)
        entries.store(0, constant_bytes(table))
        room.store(0, codes)
        with ir.loop(ir.opaque(lanes)) as lane:  # unrolled, it would take long to compile
            room[lane] = entries[ir.index(room[lane])]
        return room.load(0, lanes)

    @abstractmethod
    def to_int8(self, value: Expr, deinterleaved: bool) -> Expr:
        """Round half to even and saturate, for magnitudes below 2^15. NaN gives 0."""

    def product_to_int8(self, a: Expr, b: Expr, deinterleaved: bool) -> Expr:
        """The same for a product, which need not be rounded to float32 first."""
        return self.to_int8(a * b, deinterleaved)


class StreamingUnit(VectorUnit):
    """A unit whose stores can bypass the caches, and gain by it."""

    @abstractmethod
    def stream(self, address: Expr, value: Expr) -> None:
        """Store whole registers, at an address aligned to a register."""

    @abstractmethod
    def finish_streaming(self) -> None:
        """Make this thread's streamed stores visible to the others."""


def fma(
    name: str, unit: VectorUnit, dtype: str, columns: int, deinterleaved: bool = False
) -> Instruction:
    """One float32 times a row of weights of any float type, widened as they are loaded."""

    def implement(acc: Expr, a: Expr, b: Expr) -> Expr:
        return multiply_add(ir.splat(a, columns), unit.widen(b, dtype, deinterleaved), acc)

    return Instruction(name, "float32", dtype, 1, columns, 1, implement, ways=1 + deinterleaved)
