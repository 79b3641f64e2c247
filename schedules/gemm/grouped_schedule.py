"""The schedule of the grouped tile: its TE product, reordered, unrolled and tensorized."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, te, tirx

from tecore.catalog import grouped_product as definition
from tecore.catalog.grouped_product import Blocking
from tecore.formats.format import Format
from tecore.intrinsics import Instruction
from tecore.intrinsics.described import described
from tecore.intrinsics.instruction import tensor_intrinsic
from tecore.ir import Expr
from tecore.schedules.gemm.tile import constant_index, unrolled


class Place(NamedTuple):
    """One use of an intrinsic in the unrolled tile, and the blocks that it works on."""

    intrinsic: str
    run: int
    step: int = 0
    row: int = 0
    column: int = 0
    instruction: Expr = None  # the lowered expression, for the one that multiplies

    def value(self, sums: Expr, a: Expr, levels: Expr) -> Expr:
        """The instruction's result, with these vectors in place of its loads."""
        vectors = {"sums": sums, "a": a, "levels": levels}
        loads = tvm.ir.TensorLoad, lambda load: vectors[load.source.name]
        return tvm_ffi.structural_map(self.instruction, [loads])


class LoweredTile(NamedTuple):
    definition: te.Tensor
    scheduled: Any
    places: list[Place]  # in program order


@functools.cache
def _intrinsics(
    form: Format, shift: int, instruction: Instruction, in_integers: bool
) -> dict[str, str]:
    """By the block that each replaces."""
    planes = definition.planes_of(form)
    operand = {"j": instruction.columns, "w": 1, "k": instruction.depth}
    result = {"i": instruction.rows, "w": 1, "j": instruction.columns}
    codes, sums, a_sum = ("uint8", "jwk"), ("int32", "iwj"), ("int32", "i")

    def code(*held: Any) -> Any:
        return definition.code_of(planes, held[::2], held[1::2])

    level = functools.partial(definition.level_of, form, shift, instruction.b_dtype)
    if in_integers:
        zero = definition.integer_zero(form, shift)
        term = functools.partial(definition.integer_term, zero)
        read = [sums, *[a_sum] * bool(zero), ("int32", "j")]
        scale = described("scale", result, sums, read, term, True)
    else:
        read = [sums, ("float32", "j"), a_sum, ("float32", "j"), ("float32", "i")]
        scale = described("scale", result, ("float32", "iwj"), read, definition.float_term, True)
    return {
        "codes": described("unpack", operand, codes, [codes, ("uint8", "k")] * len(planes), code),
        "levels": described("look_up", operand, (instruction.b_dtype, "jwk"), [codes], level),
        "sums_init": described("start", result, sums, [], lambda: tirx.const(0, "int32")),
        "sums_update": tensor_intrinsic(instruction),
        "totals_update": scale,
    }


def schedule_tile(
    form: Format, shift: int, instruction: Instruction, size: Blocking, in_integers: bool
) -> tuple[te.Tensor, s_tir.Schedule]:
    """For each run: start its sums; for each step, unpack and multiply; and then scale them."""
    tensors = definition.grouped_product(form, shift, size, in_integers)
    schedule = s_tir.Schedule(te.create_prim_func(tensors))
    codes, levels, sums, totals = map(schedule.get_sblock, ("codes", "levels", "sums", "totals"))
    row, column, *within, run = schedule.get_loops(totals)
    schedule.reorder(run, column, row, *within)  # a column's scales are worked out once
    schedule.compute_at(sums, run, preserve_unit_loops=True)
    _, _, row, column, *within, step, k = schedule.get_loops(sums)
    # The operand with fewer registers is innermost, since all of it stays live.
    blocks = [row, column][:: 1 if size.column_blocks <= max(size.row_blocks, 4) else -1]
    schedule.reorder(step, *blocks, *within, k)
    for block in levels, codes:
        schedule.compute_at(block, step, preserve_unit_loops=True)
    schedule.decompose_reduction(sums, step)
    schedule.decompose_reduction(totals, run)
    for name, intrinsic in _intrinsics(form, shift, instruction, in_integers).items():
        loops = schedule.get_loops(schedule.get_sblock(name))
        inner = 4 if name == "sums_update" else 3
        for loop in loops[:-inner]:
            schedule.unroll(loop)
        schedule.tensorize(loops[-inner], intrinsic)
    return tensors[-1], schedule


@functools.cache
def lowered_tile(
    form: Format, shift: int, instruction: Instruction, size: Blocking, in_integers: bool
) -> LoweredTile:
    """For one chunk. Totals go on from chunk to chunk, so their initial zeros are left out."""
    totals, schedule = schedule_tile(form, shift, instruction, size, in_integers)
    places: list[Place] = []

    def visit(statement: Any) -> None:
        if isinstance(statement, tirx.Evaluate):
            places.append(_called(statement.value.args, size))
        elif statement.buffer.name == "sums":
            places.append(_multiplied(statement))

    body = unrolled(schedule.mod).body
    tvm_ffi.structural_walk(body, [(tirx.Evaluate, visit), (tirx.BufferStore, visit)])
    return LoweredTile(totals, schedule.mod, places)


def _called(arguments: Any, size: Blocking) -> Place:
    """From a described intrinsic's name, and the offsets of its operands."""
    name, written, *read = arguments
    if name.value in ("unpack", "look_up"):
        shape = size.runs, size.steps, size.column_blocks, size.columns * size.depth
        run, step, column, _ = map(int, np.unravel_index(constant_index(written), shape))
        return Place(name.value, run, step, column=column)
    shape = size.runs, size.row_blocks, size.column_blocks, size.rows * size.columns
    sums = written if name.value == "start" else read[0]
    run, row, column, _ = map(int, np.unravel_index(constant_index(sums), shape))
    return Place(name.value, run, row=row, column=column)


def _multiplied(store: Any) -> Place:
    loads: list[Any] = []
    tvm_ffi.structural_walk(store.value, (tvm.ir.TensorLoad, loads.append))
    step = next(constant_index(load.indices[1]) for load in loads if load.source.name == "a")
    run, row, column = map(constant_index, list(store.indices)[:3])
    return Place("multiply", run, step, row, column, store.value)
