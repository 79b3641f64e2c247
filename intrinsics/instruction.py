"""Multiply-accumulate instructions as tensor intrinsics, and the micro-kernels made of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir, tirx

from tecore import ir
from tecore.catalog.matmul import multiply_operands
from tecore.ir import Expr


@dataclass(frozen=True)
class Instruction:
    """acc[i, j] += sum over k of a[i, k] * b[j, k], with both operands contiguous in memory."""

    name: str
    a_dtype: str
    b_dtype: str
    rows: int
    columns: int
    depth: int
    implement: Callable[[Expr, Expr, Expr], Expr]  # (acc, a, b) -> acc, as whole vectors
    # With 2, the accumulator holds a row's even columns and then its odd ones.
    ways: int = 1
    a_lanes: int = 1  # consecutive steps of A in a register, where the instruction can pick one
    # (total, acc, multipliers) -> total + acc * multipliers, in int32, where that is cheap.
    add_scaled: Callable[[Expr, Expr, Expr], Expr] | None = None
    scalable: int = 2**31 - 1  # the largest sum that it takes
    # Whether the accumulator holds each sum as two int16 halves. Each has a multiplier of its own,
    # and `add_scaled` widens them.
    in_halves: bool = False
    # Where it is really two, the second: (acc, products) -> acc. On zeros, it is just the first.
    add: Callable[[Expr, Expr], Expr] | None = None

    @property
    def acc_dtype(self) -> str:
        return "int32" if self.b_dtype in ("int8", "uint8") else "float32"

    @property
    def a_offset(self) -> int:
        """What int8 activations are shifted by, where the instruction takes them unsigned."""
        return 128 if self.a_dtype == "uint8" else 0

    def exact_depth(self, largest_b: int) -> int:
        """How many products with activations of -127 to 127 cannot overflow the accumulator."""
        if not self.in_halves:
            return (2**31 - 1) // (127 * largest_b)
        return (2**15 - 1) // (127 * largest_b) // 2 * self.depth

    def lane(self, row: int, column: int) -> int:
        """Where the accumulator keeps an element."""
        per_way = self.columns // self.ways
        return row * self.columns + column % self.ways * per_way + column // self.ways


@dataclass(frozen=True)
class MicroKernel:
    """An instruction with its default register tile: all that packing and schedules need."""

    instruction: Instruction
    rows: int
    columns: int
    register_columns: int  # accumulator elements in one register
    accumulators: int  # registers that the operands leave free
    key_panel: int = 16  # tokens that the K cache interleaves
    value_panel: int = 16  # dimensions that the V cache interleaves
    value_spans_block: bool = False  # a V panel runs through a whole block, not 16 tokens
    unpacking_tile: tuple[int, int] = (0, 0)  # leaves registers to unpack grouped weights in
    scaling_tile: tuple[int, int] | None = None  # for those that are unpacked, with their totals
    # For a single row, where `instruction` takes several. It reads the same operands.
    one_row: Instruction | None = None

    @property
    def name(self) -> str:
        return self.instruction.name

    def fits(self, rows: int, columns: int) -> bool:
        """Whether a tile is made of whole instructions, and its accumulators stay in registers."""
        whole = rows % self.instruction.rows == 0 and columns % self.instruction.columns == 0
        return whole and rows * columns <= self.accumulators * self.register_columns


@functools.cache
def tensor_intrinsic(instruction: Instruction) -> str:
    """Register the instruction's description and implementation, and return their name."""
    name = f"tecore.{instruction.name}.{instruction.b_dtype}"
    halves = (_on_operands(instruction, body) for body in (_description, _implementation))
    s_tir.TensorIntrin.register(name, *halves, override=True)
    return name


def _on_operands(instruction: Instruction, body: Callable[..., Any]) -> Any:
    m, k, ways = instruction.rows, instruction.depth, instruction.ways
    per_way = instruction.columns // ways
    operands = [
        tirx.decl_buffer(shape, ir.storage_dtype(dtype), name, offset_factor=1, layout=None)
        for name, shape, dtype in (
            ("A", (m, k), instruction.a_dtype),
            ("B", (per_way, ways, k), instruction.b_dtype),
            ("C", (m, ways, per_way), instruction.acc_dtype),
        )
    ]
    a, b, c = (tirx.BufferRegion(each, [tvm.ir.Range(n) for n in each.shape]) for each in operands)
    root = s_tir.SBlock([], [c, a, b], [c], "root", body(instruction, *operands))
    return tirx.PrimFunc(operands, s_tir.SBlockRealize([], True, root))


def _description(instruction: Instruction, a: Expr, b: Expr, c: Expr) -> Any:
    """for i, w, j, k: C[i, w, j] += A[i, k] * B[j, w, k]"""
    extents = [*map(int, c.shape), instruction.depth]
    loops = [tirx.Var(name, "int32") for name in "iwjk"]
    # Tensorize drops block axes of length one before it compares, so TVMScript cannot write this.
    axes = {
        n: tirx.IterVar((0, extent), f"v{n}", tirx.IterVar.CommReduce if n == 3 else 0)
        for n, extent in enumerate(extents)
        if extent > 1
    }
    i, w, j, k = (axes[n].var if n in axes else tirx.const(0) for n in range(4))
    accesses = (c, [i, w, j]), (a, [i, k]), (b, [j, w, k])
    acc, x, y = (tirx.BufferLoad(*access) for access in accesses)
    product = multiply_operands(x, instruction.a_dtype, y, instruction.b_dtype)
    regions = [
        tirx.BufferRegion(buffer, [tvm.ir.Range.from_min_extent(at, 1) for at in indices])
        for buffer, indices in accesses
    ]
    update = tirx.BufferStore(c, acc + product, [i, w, j])
    block = s_tir.SBlock(list(axes.values()), regions, regions[:1], "update", update)
    nest = s_tir.SBlockRealize([loops[n] for n in axes], True, block)
    for loop, extent in reversed(list(zip(loops, extents, strict=True))):
        nest = tirx.For(loop, 0, extent, tirx.ForKind.SERIAL, nest)
    return nest


def _implementation(instruction: Instruction, a: Expr, b: Expr, c: Expr) -> Any:
    def whole(buffer: Expr) -> list[Expr]:
        lanes = math.prod(map(int, buffer.shape))
        return [0] * (len(buffer.shape) - 1) + [tirx.Ramp(0, 1, lanes) if lanes > 1 else 0]

    operands = (tirx.BufferLoad(each, whole(each)) for each in (c, a, b))
    return tirx.BufferStore(c, instruction.implement(*operands), whole(c))
