"""Rows of a packed matrix, read back as floats: an embedding table's lookup."""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from tecore import ir
from tecore.catalog import attention, norms
from tecore.formats.format import CHUNK
from tecore.formats.panels import HEADER_BYTES, Column, Panels
from tecore.intrinsics.portable import cast, multiply_add
from tecore.ir import Expr, Pointer
from tecore.ir.entry import ANY_SHAPE, ROWS, Operand
from tecore.schedules.context import Context
from tecore.schedules.gemm import packing
from tecore.schedules.gemm.grouped_knobs import grouped_panels
from tecore.schedules.gemm.unpacking import ChunkReader, embed_grid
from tecore.schedules.rowwise.sweeps import RowSchedule

_GRAIN = 1 << 14  # weights worth a thread

ReadRow = Callable[[Pointer, Expr, Expr, Pointer], None]  # (panel, column, K, float32 row)


def _grouped_row(
    context: Context, panels: Panels, panel: Pointer, column: Expr, k: Expr, row: Pointer
) -> None:
    form, span = panels.format, panels.format.span
    embed_grid(context, form)
    with ir.loop(ir.ceil_div(k, CHUNK)) as chunk:
        reader = ChunkReader(context.unit, panels, panel, chunk, 1, column)
        for first in range(0, CHUNK, span):
            codes = ir.concat([reader.codes(at) for at in range(first, first + span, panels.depth)])
            levels, scale = cast(reader.levels(ir.let(codes)), "float32"), reader.scale(first)
            if form.offset:
                offset = ir.splat(reader.offset(first, scale), span)
                values = multiply_add(levels, ir.splat(scale, span), offset)
            else:
                values = (levels - ir.splat(reader.zero(first), span)) * ir.splat(scale, span)
            if form.row_scale:
                values *= ir.splat(reader.row_scale(), span)
            row.store(chunk * CHUNK + first, values)


def _plain_row(panels: Panels, panel: Pointer, column: Expr, k: Expr, row: Pointer) -> None:
    source = panel.view(row.dtype) + column * panels.depth
    with ir.loop(0, k, panels.depth) as at:
        row.store(at, source.load(at * panels.columns, panels.depth))


def plain_rows(context: Context) -> None:
    rows(context, packing.plain_panels(context)[1])


def grouped_rows(context: Context) -> None:
    rows(context, grouped_panels(context)[1])


def rows(context: Context, panels: Panels, read_row: ReadRow | None = None) -> None:
    """`read_row` is for weights that are neither plain nor integer codes."""
    dtype, scaled = context.dtype, panels.format.name == "int8"
    grouped = panels.format.grouped and read_row is None
    with context.entry(
        Operand("out", dtype, (ROWS, "k"), written=True),
        Operand("indices", "int64", (ANY_SHAPE, "rows")),
        Operand("panels", "uint8", ("bytes",)),
        *([Operand("columns", "float32", (4, "n"))] if scaled else []),
        *([packing.ORDER] if grouped else []),
    ) as call:
        n, k = packing.read_header(panels, call)
        message = "out has length {} in its last dimension; wanted the weights' K, {}"
        call.require(call["k"] == k, message, call["k"], k)
        if scaled:
            call.require(call["n"] == n, "columns has length {}; wanted N, {}", call["n"], n)
        if grouped:
            packing.check_order(call, k)
        count, indices = call["rows"], call.indices.data
        with ir.loop(count) as nth:
            inside = tirx.all(indices[nth] >= 0, indices[nth] < n)
            call.require(inside, "indices[{}] is {}; wanted 0 to {}", nth, indices[nth], n - 1)
        tasks = ir.let(ir.clamp(count * k // _GRAIN, 1, call.threads))
        held = "float32" if panels.format.grouped else panels.format.name
        with (
            ir.parallel(tasks) as task,
            ir.scratch(*[(held, panels.padded(k))] * 2) as (row, spare),
        ):
            with ir.loop(*ir.part(count, tasks, task)) as nth:
                index = indices[nth]
                start = HEADER_BYTES + index // panels.columns * panels.panel_bytes(k)
                place = (call.panels.data + start).fixed(), ir.let(index % panels.columns), k
                if grouped:
                    ordered = ir.let(ir.select(call.order.present, spare.address, row.address))
                    _grouped_row(context, panels, *place, Pointer(ordered, held))
                    with ir.when(call.order.present), ir.loop(k) as at:
                        row[ir.index(call.order.data[at])] = spare[at]
                elif read_row:
                    read_row(*place, row)
                else:
                    _plain_row(panels, *place, row)
                schedule = RowSchedule(context.unit, k)
                values = norms.converted(schedule.input(row), "float32")
                if scaled:
                    values = attention.scaled(values, call.columns.row(int(Column.SCALE))[index])
                schedule.output(norms.converted(values, dtype), call.out.row(nth))
                schedule.run()
