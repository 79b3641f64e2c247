"""x86-64, from SSE2 to AVX-512 with VNNI and BF16."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from tecore import ir
from tecore.intrinsics.fp8 import Fp8
from tecore.intrinsics.instruction import Instruction, MicroKernel
from tecore.intrinsics.portable import (
    ROUNDER,
    Rounding,
    StreamingUnit,
    cast,
    constant_bytes,
    fma,
    halves,
    low_halves,
    multiply_add,
    pieces,
    reinterleave,
    saturate,
    uint32,
)
from tecore.ir import Expr
from tecore.targets import Target


@dataclass(frozen=True)
class X86Unit(StreamingUnit):
    has_f16c: bool = True
    has_bf16: bool = False

    def widen(self, raw: Expr, dtype: str, deinterleaved: bool = False) -> Expr:
        if dtype != "float16" or self.has_f16c:
            return super().widen(raw, dtype, deinterleaved)
        # LLVM would call a helper function for each lane.
        word = cast(raw, "uint32")
        magnitude = (word & uint32(0x7FFF, word)) << uint32(13, word)
        rebiased = ir.bits(ir.bits(magnitude, "float32") * 2.0**112, "uint32")
        special = magnitude | uint32(0x7F800000, word)
        unsigned = ir.select(magnitude >= uint32(0x7C00 << 13, word), special, rebiased)
        return ir.bits(unsigned | (word & uint32(0x8000, word)) << uint32(16, word), "float32")

    def to_float16(self, value: Expr) -> Expr:
        if self.has_f16c:
            return super().to_float16(value)
        word = ir.bits(value, "uint32")
        magnitude = ir.let(word & uint32(0x7FFFFFFF, word))
        odd = magnitude >> uint32(13, word) & uint32(1, word)
        normal = (magnitude - uint32((112 << 23) - 0xFFF, word) + odd) >> uint32(13, word)
        # Adding 0.5 leaves a float16 denormal, rounded, in the low bits.
        denormal = ir.bits(ir.bits(magnitude, "float32") + 0.5, "uint32") - uint32(126 << 23, word)
        finite = ir.select(magnitude < uint32(113 << 23, word), denormal, normal)
        special = ir.select(value == value, uint32(0x7C00, word), uint32(0x7E00, word))
        unsigned = ir.select(magnitude < uint32(143 << 23, word), finite, special)
        return cast(unsigned | word >> uint32(16, word) & uint32(0x8000, word), "uint16")

    def to_bfloat16(self, value: Expr, rounding: Rounding, deinterleaved: bool) -> Expr:
        # Deinterleaved, a few integer instructions beat the conversion, its shuffle and its branch.
        if not self.has_bf16 or (
            deinterleaved and rounding in (Rounding.ANY_TIE, Rounding.FROM_BF16)
        ):
            return super().to_bfloat16(value, rounding, deinterleaved)
        narrowed = ir.Cell(ir.wrapper("tecore_cvtne2ps2bf16", "uint16x32", value))
        if deinterleaved:
            narrowed.set(reinterleave(narrowed.get()))
        if rounding is not Rounding.MAY_FLUSH:
            with ir.when(ir.wrapper("tecore_zero_lanes", "uint32", narrowed.get()) != 0, rare=True):
                narrowed.set(super().to_bfloat16(value, rounding, deinterleaved))
        return narrowed.get()

    def fp8_to_bfloat16(self, codes: Expr, fp8: Fp8) -> Expr:
        if self.lanes != 16 or ir.lanes_of(codes) != 32:
            return super().fp8_to_bfloat16(codes, fp8)

        def look_up(table: Sequence[int], entries: Expr) -> Expr:
            words = ir.concat([tirx.const(each, "uint16") for each in table])
            return tirx.call_pure_extern("uint16x32", "tecore_permw", words, entries)

        return fp8.as_bfloat16(codes, look_up)

    def to_int8(self, value: Expr, deinterleaved: bool) -> Expr:
        # NaN converts to 0x80000000, so keeping the low 16 bits turns it into 0 for free.
        first, second = (self._to_int32(half) for half in halves(value))
        if deinterleaved:
            return saturate(ir.bits(low_halves(first, second), "int16"), "int8")
        return saturate(cast(ir.concat([first, second]), "int16"), "int8")

    def product_to_int8(self, a: Expr, b: Expr, deinterleaved: bool) -> Expr:
        if not deinterleaved:  # only a NaN that came from bfloat16 has zeros in its low 16 bits
            return super().product_to_int8(a, b, deinterleaved)
        words = ir.let(ir.bits(multiply_add(a, b, ir.splat(ROUNDER, self.chunk)), "uint32"))
        return saturate(ir.bits(low_halves(*halves(words)), "int16"), "int8")

    def look_up(self, table: Sequence[int], codes: Expr) -> Expr:
        if self.lanes == 4:  # pshufb came after SSE2
            return super().look_up(table, codes)
        size = min(ir.lanes_of(codes), 4 * self.lanes)
        entries = constant_bytes([*table] * (size // 16))
        name, dtype = f"tecore_pshufb{size}", f"uint8x{size}"
        return ir.concat([ir.wrapper(name, dtype, entries, each) for each in pieces(codes, size)])

    def bit_field(self, word: Expr, first: int, count: int) -> Expr:
        if self.lanes == 4 or first == 0:  # bextr came with AVX2
            return super().bit_field(word, first, count)
        # Given the constant, LLVM would use three instructions.
        return ir.llvm("x86.bmi.bextr.64", "int64", word, ir.opaque(first | count << 8))

    def _to_int32(self, register: Expr) -> Expr:
        dtype = f"uint32x{self.lanes}"
        if self.lanes == 16:
            return ir.wrapper("tecore_cvtps2dq", dtype, register)
        name = "x86.avx.cvt.ps2dq.256" if self.lanes == 8 else "x86.sse2.cvtps2dq"
        return ir.let(ir.llvm(name, dtype, register))

    def stream(self, address: Expr, value: Expr) -> None:
        words = ir.let(ir.bits(value, "uint32"))
        for first in range(0, ir.lanes_of(words), self.lanes):
            register = ir.pick(words, range(first, first + self.lanes))
            ir.wrapper(f"tecore_stream{self.lanes}", "int32", address + 4 * first, register)

    def finish_streaming(self) -> None:
        ir.emit(tirx.call_llvm_intrin("void", "llvm.x86.sse.sfence"))


def vector_unit(target: Target) -> X86Unit:
    features = target.features
    return X86Unit(
        lanes=16 if "avx512" in features else 8 if "avx2" in features else 4,
        deinterleaves=True,
        fuses="avx2" in features,
        wrapper_files=("x86.ll", *["amx.ll"] * ("avx512bf16" in features)),
        has_f16c="avx2" in features,
        has_bf16="avx512bf16" in features,
    )


def _broadcast_word(a: Expr, lanes: int) -> Expr:
    return ir.splat(ir.bits(a, "int32"), lanes)


def _dpbf16ps(acc: Expr, a: Expr, b: Expr) -> Expr:
    return tirx.call_pure_extern("float32x16", "tecore_dpbf16ps", acc, _broadcast_word(a, 16), b)


def _add_scaled_halves(total: Expr, acc: Expr, multipliers: Expr) -> Expr:
    """Adds both int16 halves of each word of `acc`, each times its own half of the multiplier."""
    lanes, factors = ir.lanes_of(total), ir.bits(multipliers, "int16")
    return tirx.call_pure_extern(f"int32x{lanes}", f"tecore_pmaddwd{lanes}", total, acc, factors)


def _dpbusd(lanes: int, a_dtype: str, b_dtype: str) -> Instruction:
    """One operand is uint8 and the other int8."""

    def implement(acc: Expr, a: Expr, b: Expr) -> Expr:
        unsigned, signed = [_broadcast_word(a, lanes), b][:: 1 if a_dtype == "uint8" else -1]
        operands = acc, ir.bits(unsigned, "int32"), ir.bits(signed, "int8")
        return tirx.call_pure_extern(f"int32x{lanes}", f"tecore_dpbusd{lanes}", *operands)

    def add_scaled(total: Expr, acc: Expr, multipliers: Expr) -> Expr:
        """One vpdpwssd, which reads only the low half of each sum."""
        return _add_scaled_halves(total, acc, multipliers & ir.splat(0xFFFF, lanes, "int32"))

    name = "avx512-vpdpbusd" if lanes == 16 else "avx-vpdpbusd"
    plain = Instruction(name, a_dtype, b_dtype, 1, lanes, 4, implement)
    return replace(plain, add_scaled=add_scaled, scalable=2**15 - 1)


def _paddw(acc: Expr, products: Expr) -> Expr:
    return tirx.call_pure_extern("int32x8", "tecore_paddw8", acc, products)


def _paddd(acc: Expr, products: Expr) -> Expr:
    return tirx.call_pure_extern("int32x8", "tecore_paddd8", acc, products)


def _pmaddubsw(isa: str, lanes: int) -> Instruction:
    """For small levels, whose products can be summed in 16 bits for several steps."""
    dtype = f"int32x{lanes}"

    def implement(acc: Expr, a: Expr, b: Expr) -> Expr:
        signed = ir.bits(_broadcast_word(a, lanes), "int8")
        return tirx.call_pure_extern(dtype, f"tecore_pmaddubsw{lanes}", acc, b, signed)

    plain = Instruction(f"{isa}-pmaddubsw", "int8", "uint8", 1, lanes, 4, implement)
    return replace(
        plain, add_scaled=_add_scaled_halves, in_halves=True, add=_paddw if lanes == 8 else None
    )


def _pmaddwd(isa: str, lanes: int, b_dtype: str = "int8") -> Instruction:
    """Exact int8 without VNNI: both sides are 16 bits wide, where pmaddubsw would saturate."""
    in_place = lanes == 8 and b_dtype == "uint8"  # for grouped weights' tile

    def implement(acc: Expr, a: Expr, b: Expr) -> Expr:
        name, dtype = f"tecore_pmaddwd{'_in_place' * in_place}{lanes}", f"int32x{lanes}"
        return tirx.call_pure_extern(dtype, name, acc, _broadcast_word(a, lanes), cast(b, "int16"))

    add = _paddd if in_place else None
    return Instruction(f"{isa}-pmaddwd", "int16", b_dtype, 1, lanes, 2, implement, add=add)


_VNNI = {"avx512vnni", "avxvnni"}


def micro_kernels(target: Target, dtype: str) -> list[MicroKernel]:
    unit = vector_unit(target)
    lanes = unit.lanes
    # AVX-512 has 32 registers: 6 x 4 accumulators, 4 of weights, 1 broadcast.
    # AVX2 has 16: 6 x 2, 2 and 1. SSE2 has 16 but destroys its operands: 4 x 2, 2 and 3.
    isa, rows, columns, accumulators = {
        16: ("avx512", 6, 64, 28),
        8: ("avx2", 6, 16, 12),
        4: ("sse2", 4, 8, 10),
    }[lanes]
    panel = min(16, columns)

    def kernel(instruction: Instruction, rows: int = rows) -> MicroKernel:
        return MicroKernel(instruction, rows, columns, lanes, accumulators, panel, panel)

    if dtype == "int8":
        vnni = [kernel(_dpbusd(lanes, "uint8", "int8"))] if target.features & _VNNI else []
        # Its product takes one more register, and with AVX2's last one in use LLVM spills.
        return [*vnni, kernel(_pmaddwd(isa, lanes), rows - (isa == "avx2"))]
    instructions = []
    if dtype == "bfloat16" and unit.has_bf16:
        instructions.append(Instruction("avx512-vdpbf16ps", dtype, dtype, 1, 16, 2, _dpbf16ps))
    if dtype == "bfloat16":
        instructions.append(fma(f"{isa}-fma-woven", unit, dtype, 2 * lanes, deinterleaved=True))
    instructions.append(fma(f"{isa}-fma", unit, dtype, lanes))
    return [kernel(each) for each in instructions]


def grouped_kernels(target: Target) -> list[MicroKernel]:
    lanes = vector_unit(target).lanes
    # AVX-512: 6 x 4 accumulators as above, or 8 x 2 beside the packed bytes and their masks.
    # AVX2: 6 x 2 only just fit, in the order that the grouped tile keeps to. SSE2: 4 x 2, or 2 x 2.
    isa, rows, columns, accumulators, unpacking, scaling = {
        16: ("avx512", 6, 64, 28, (8, 32), None),
        8: ("avx2", 5, 16, 12, (6, 16), (6, 16)),
        4: ("sse2", 4, 8, 10, (2, 8), None),
    }[lanes]

    def kernel(instruction: Instruction) -> MicroKernel:
        plain = MicroKernel(instruction, rows, columns, lanes, accumulators)
        return replace(plain, unpacking_tile=unpacking, scaling_tile=scaling)

    vnni = kernel(_dpbusd(lanes, "int8", "uint8"))
    if lanes == 16:  # beside so few instructions, storing the totals would cost a sixth more
        vnni = replace(vnni, scaling_tile=(6, 32))
    return [
        *([vnni] if target.features & _VNNI else []),
        *([kernel(_pmaddubsw(isa, lanes))] if lanes > 4 else []),
        kernel(_pmaddwd(isa, lanes, "uint8")),
    ]
