"""AArch64: NEON, with BFMMLA, SMMLA and SDOT where they exist."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from tecore import ir
from tecore.intrinsics.instruction import Instruction, MicroKernel
from tecore.intrinsics.portable import (
    Rounding,
    VectorUnit,
    cast,
    constant_bytes,
    fma,
    halves,
    pieces,
)
from tecore.ir import Expr
from tecore.targets import Target


@dataclass(frozen=True)
class NeonUnit(VectorUnit):
    has_bf16: bool = False

    def to_bfloat16(self, value: Expr, rounding: Rounding, deinterleaved: bool) -> Expr:
        if self.has_bf16:
            return ir.wrapper("tecore_bfcvtn", "uint16x8", value)
        return super().to_bfloat16(value, rounding, deinterleaved)

    def look_up(self, table: Sequence[int], codes: Expr) -> Expr:
        size, entries = min(ir.lanes_of(codes), 16), constant_bytes(table)
        parts = pieces(codes, size)
        return ir.concat([ir.llvm("aarch64.neon.tbl1", f"uint8x{size}", entries, p) for p in parts])

    def to_int8(self, value: Expr, deinterleaved: bool) -> Expr:
        rounded = [ir.llvm("aarch64.neon.fcvtns", "int32x4", half) for half in halves(value)]
        narrowed = [ir.llvm("aarch64.neon.sqxtn", "int16x4", half) for half in rounded]
        return ir.llvm("aarch64.neon.sqxtn", "int8x8", ir.concat(narrowed))


def vector_unit(target: Target) -> NeonUnit:
    has_bf16 = "bf16" in target.features
    return NeonUnit(lanes=4, copies_freely=False, wrapper_files=("arm.ll",), has_bf16=has_bf16)


def _bfmmla(acc: Expr, a: Expr, b: Expr) -> Expr:
    return tirx.call_pure_extern("float32x4", "tecore_bfmmla", acc, a, b)


def _smmla(acc: Expr, a: Expr, b: Expr) -> Expr:
    return ir.llvm("aarch64.neon.smmla", "int32x4", acc, a, b)


def _smmla_one_row(acc: Expr, a: Expr, b: Expr) -> Expr:
    """Beside a row of zeros, first below it and then above, a row fills all four lanes."""
    zeros, (left, right) = ir.splat(0, 8, "int8"), halves(b)
    return _smmla(_smmla(acc, ir.concat([a, zeros]), left), ir.concat([zeros, a]), right)


def _mla(total: Expr, acc: Expr, multipliers: Expr) -> Expr:
    return total + acc * multipliers


def _sdot(acc: Expr, a: Expr, b: Expr) -> Expr:
    broadcast = ir.bits(ir.splat(ir.bits(a, "int32"), 4), "int8")
    return ir.llvm("aarch64.neon.sdot", "int32x4", acc, b, broadcast)


def _smlal(acc: Expr, a: Expr, b: Expr) -> Expr:
    parts = zip(halves(acc), halves(cast(b, "int16")), strict=True)
    return ir.concat(
        [tirx.call_pure_extern("int32x4", "tecore_smlal", c, ir.splat(a, 4), w) for c, w in parts]
    )


BFMMLA = Instruction("neon-bfmmla", "bfloat16", "bfloat16", 2, 2, 4, _bfmmla)
SMMLA = Instruction("neon-smmla", "int8", "int8", 2, 2, 8, _smmla, add_scaled=_mla)
SMMLA_ONE_ROW = replace(
    SMMLA, name="neon-smmla-one-row", rows=1, columns=4, implement=_smmla_one_row
)
SDOT = Instruction("neon-sdot", "int8", "int8", 1, 4, 4, _sdot, a_lanes=4, add_scaled=_mla)
SMLAL = Instruction("neon-smlal", "int16", "int8", 1, 8, 1, _smlal)


def _matrix_kernel(instruction: Instruction) -> MicroKernel:
    # Of 32 registers: 4 row pairs x 4 column pairs of accumulators, and 4 of each operand.
    return MicroKernel(instruction, 8, 8, 4, 24, key_panel=8, value_panel=2, value_spans_block=True)


def _vector_kernel(instruction: Instruction) -> MicroKernel:
    # Of 32 registers: 5 x 4 accumulators, 4 of weights and 5 of activations.
    return MicroKernel(instruction, 5, 16, 4, 24)


def micro_kernels(target: Target, dtype: str) -> list[MicroKernel]:
    features, kernels = target.features, []
    if dtype == "int8":
        if "i8mm" in features:
            kernels.append(_matrix_kernel(SMMLA))
        if "dotprod" in features:
            kernels.append(_vector_kernel(SDOT))
        return [*kernels, _vector_kernel(SMLAL)]
    if dtype == "bfloat16" and "bf16" in features:
        kernels.append(_matrix_kernel(BFMMLA))
    columns = 4 if dtype == "float32" else 8
    fmla = replace(fma("neon-fma", vector_unit(target), dtype, columns), a_lanes=4)
    return [*kernels, _vector_kernel(fmla)]


def grouped_kernels(target: Target) -> list[MicroKernel]:
    # Of 32 registers, unpacking takes 16 accumulators, 4 or 2 of weights, as many of packed bytes,
    # and 4 or 8 of activations. Afterwards, 12 accumulators leave room for their float32 totals.
    matrix = MicroKernel(SMMLA, 8, 8, 4, 24, unpacking_tile=(8, 8), scaling_tile=(6, 8))
    kernels = {
        "i8mm": replace(matrix, one_row=SMMLA_ONE_ROW),
        "dotprod": MicroKernel(SDOT, 4, 16, 4, 24, unpacking_tile=(8, 8), scaling_tile=(3, 16)),
    }
    plain = MicroKernel(replace(SMLAL, b_dtype="uint8"), 4, 16, 4, 24, unpacking_tile=(4, 8))
    return [*(kernel for feature, kernel in kernels.items() if feature in target.features), plain]
