"""Kernels that measure the machine: its peak arithmetic, and its bandwidth from memory."""

from __future__ import annotations

import functools
import operator

from tecore import intrinsics, ir
from tecore.intrinsics import amx
from tecore.ir.entry import Arguments, Operand, Scalar
from tecore.ir.memory import CACHE_LINE
from tecore.schedules.context import Context
from tecore.schedules.gemm.tile import Columns, Tile, rows_of
from tecore.targets.amx import AMX_FORMS

_STEPS = 128
_LARGEST_OF_4_BITS = 15
_STREAMS = 4  # one core keeps more loads in flight on several streams than on one
_AHEAD = 1024


def peak(context: Context) -> None:
    """Each thread repeats the best register tile, its weights in registers, and counts its work."""
    if is_grouped := bool(
        context.spec.choice("unit")
    ):  # small levels may have a faster instruction
        kernel = intrinsics.grouped_kernels(context.target, _LARGEST_OF_4_BITS)[0]
    else:
        kernel = intrinsics.micro_kernels(context.target, context.dtype)[0]
    instruction, rows, columns = kernel.instruction, kernel.rows, kernel.columns
    context.micro_kernel = kernel.name
    operations = Operand("operations", "int64", (1,), written=True)
    with context.entry(operations, Scalar("repeats", "int64")) as call:
        has_amx = "avx512bf16" in context.target.features and kernel.name in AMX_FORMS
        if has_amx and not is_grouped:
            with ir.when(amx.usable()):
                _matrix_peak(call, AMX_FORMS[kernel.name], instruction.depth)
                ir.finish()
        depth = _STEPS * instruction.depth
        call.operations.data[0] = call.threads * call.repeats * (2 * rows * columns * depth)
        operands = [
            (instruction.a_dtype, rows * depth),
            (instruction.b_dtype, columns * instruction.depth),
            (instruction.acc_dtype, rows * columns),
        ]
        with ir.parallel(call.threads), ir.scratch(*operands) as (a, b, c):
            for pointer, (_, count) in zip((a, b, c), operands, strict=True):
                pointer.clear(count)
            with ir.outlined("peak"):
                tile = Tile(instruction, rows, columns)
                tile.load(rows_of(c, columns))
                blocks = [a + row * depth for row in range(0, rows, instruction.rows)]
                starts = range(0, columns, instruction.columns)
                weights = [Columns(b + column * instruction.depth, 0) for column in starts]
                with ir.loop(call.repeats):
                    tile.accumulate(blocks, weights, _STEPS, 4)
                tile.store(rows_of(c, columns))


def _matrix_peak(call: Arguments, name: str, depth: int) -> None:
    """About as long a repeat as the register tile's."""
    each = 2 * amx.SIDE**3 * depth
    call.operations.data[0] = call.threads * call.repeats * (_STEPS * each)
    with ir.parallel(call.threads), amx.configured(), ir.loop(call.repeats * (_STEPS // 4)):
        for tile in range(4):
            amx.multiply(name, tile, 4 + tile // 2, 6 + tile % 2)


def bandwidth(context: Context) -> None:
    """Read `data` once, on all threads."""
    context.micro_kernel = f"{context.target.name}-vector"
    words = CACHE_LINE // 4
    with context.entry(Operand("data", "int32", ("words",))) as call:
        run = ir.let(call["words"] // (call.threads * _STREAMS * words) * words)
        with ir.parallel(call.threads) as task, ir.scratch(("int32", words)) as (sink,):
            streams = [call.data.data + (task * _STREAMS + each) * run for each in range(_STREAMS)]
            seen = ir.Cell(ir.splat(0, words, "int32"))
            with ir.loop(0, run, words) as at:
                for stream in streams:
                    stream.prefetch(at + _AHEAD // 4)
                lines = (stream.load(at, words) for stream in streams)
                seen.set(functools.reduce(operator.or_, lines, seen.get()))
            sink.store(0, seen.get())
