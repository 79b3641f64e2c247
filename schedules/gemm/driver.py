"""The GEMM schedule: threads and cache blocks around a product, whatever the weights' Format.

Each thread packs its own block of rows, so there is no barrier. It then walks its panels of
weights in groups; a group's results stay in a small buffer until the epilogue converts them.
Where arithmetic sets the time, a thread that has finished takes groups from its neighbours: cores
that are shared with other tenants, or are of two kinds, do not keep one pace.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import tirx

from tecore import ir
from tecore.formats.weights import weight_format
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Operand
from tecore.ir.memory import CACHE_LINE
from tecore.schedules.context import Context
from tecore.schedules.gemm import packing
from tecore.schedules.gemm.forms import ROW_STATE, form_of
from tecore.schedules.gemm.grouped import GroupedProduct
from tecore.schedules.gemm.plain import PlainProduct
from tecore.schedules.gemm.product import DECODE_ROWS, Product, Scratch
from tecore.schedules.gemm.sharing import LINE_WORDS, Grid, Section, Span
from tecore.schedules.rowwise.sweeps import Sink

_MAX_BLOCK_BYTES = 8 << 20  # of packed rows
_NEIGHBOURS = 3  # that a task helps

WriteRow = Callable[[Expr, Pointer, Expr, Expr, Pointer], None]  # as `Form.epilogue`


def product_of(context: Context) -> Product:
    grouped = weight_format(context.spec.choice("weights") or context.dtype).grouped
    return GroupedProduct(context) if grouped else PlainProduct(context)


def _block_of_rows(context: Context, product: Product, k: Expr) -> tuple[Expr, Expr]:
    """The bytes from one packed row to the next, and the most tiles of rows in a block."""
    # An odd count of cache lines keeps the rows of a tile out of each other's cache sets.
    stride = ir.let((ir.ceil_div(product.row_bytes(k), CACHE_LINE) | 1) * CACHE_LINE)
    # Each quotient is bound: TVM takes exponential time over divisions within divisions.
    fitting = ir.let(tirx.min(_MAX_BLOCK_BYTES // stride, context.knob("block_rows")))
    return stride, ir.let(tirx.max(fitting // product.tile_rows, 1))


class Blocks:
    """One thread's buffers, and its loops over blocks of rows and groups of panels."""

    def __init__(
        self, context: Context, product: Product, k: Expr, most_rows: Expr, helped: Expr = 0
    ) -> None:
        self._product, self._k, tile_rows = product, k, product.tile_rows
        self._a_bytes, most_tiles = _block_of_rows(context, product, k)
        tiles = ir.let(ir.ceil_div(most_rows, tile_rows))
        blocks = ir.let(ir.ceil_div(tiles, most_tiles))
        self._height = ir.let(ir.ceil_div(tiles, blocks) * tile_rows)
        streamed = tirx.all(tiles == 1, ir.index(helped) == 0)
        width = ir.select(streamed, context.knob("stream_columns"), context.knob("block_columns"))
        self._width = ir.let(ir.round_up(width, product.strip_columns))
        self._c_stride = ir.let(self._width + CACHE_LINE // 4)

    @contextmanager
    def workspace(self, spare_floats: Expr = 0) -> Iterator[Pointer]:
        """Takes all of the task's memory at once, and yields `spare_floats` of it."""
        product, height = self._product, ir.let(ir.round_up(self._height, 2))
        with ir.scratch(
            ("uint8", height * self._a_bytes),
            (product.result_dtype, height * self._c_stride),
            ("float32", height * ROW_STATE),
            ("float32", spare_floats),
            *product.buffers(self._k),
        ) as (a, self._c, self._state, spare, *own):
            buffers = a, height, self._a_bytes, self._c, self._c_stride, own
            product.begin(self._k, Scratch(*buffers, ir.let(product.panels.panel_bytes(self._k))))
            self._packed = ir.Cell(-1)  # the first of the rows that are packed
            yield spare

    def run(
        self,
        weights: Pointer,
        n: Expr,
        rows: Span,
        panels: Span,
        read_row: Callable[[Expr, Sink, Pointer], None],
        write_row: WriteRow,
        counter: Pointer,
        section: Section | None = None,
    ) -> None:
        """Multiply by each group of panels that this thread is the first to take from `counter`."""
        product, columns = self._product, self._product.panels.columns
        group, multiplier = ir.let(self._width // columns), product
        if section and product.has_sections:
            multiplier = product.section(*section.inputs)
            weights += product.panels.panel_bytes(section.inputs[0])
        groups = ir.let(ir.ceil_div(panels[1] - panels[0], group))
        items = ir.let(ir.ceil_div(rows[1] - rows[0], self._height) * groups)

        def take() -> Expr:
            return ir.wrapper("tecore_take_next", "int64", counter.address)

        item = ir.Cell(take())
        with ir.repeat_while(item.live < items):
            block = ir.let(item.get() // groups)
            top = ir.let(rows[0] + block * self._height)
            count = ir.let(tirx.min(self._height, rows[1] - top))
            with ir.when(self._packed.get() != top):
                self._packed.set(top)
                with ir.loop(count) as row, product.packed_row(row) as packed:
                    read_row(top + row, packed, self._state + row * ROW_STATE)
            panel = ir.let(panels[0] + (item.get() - block * groups) * group)
            taken, left = ir.let(tirx.min(group, panels[1] - panel)), ir.let(panel * columns)
            multiplier.multiply(
                count, (weights + panel * product.scratch.panel_bytes).fixed(), taken
            )
            whole: Expr = True
            if section:
                span, lanes = (left, left + taken * columns), math.gcd(columns, 16)
                whole = section.merge(self._c, self._c_stride, count, panel, span, lanes)
            results = ir.let(tirx.min(taken * columns, n - left))
            with ir.loop(ir.select(whole, count, 0)) as row:
                acc, state = self._c + row * self._c_stride, self._state + row * ROW_STATE
                write_row(top + row, acc, left, results, state)
            item.set(take())


def linear(context: Context, product: Product | None = None) -> None:
    product = product or product_of(context)
    form = form_of(context, product.instruction.a_offset)
    packed = Operand("panels", "uint8", ("bytes",))
    with context.entry(*form.parameters(packed, *product.parameters())) as call:
        m, n = call["rows"], call["n"]
        held, k, weights = packing.open_panels(product.panels, call)
        packing.check_features(call, ("input", "out"), (call["k"], n), (form.ratio * k, held))
        form.check(call)
        product.check(call, k)
        with ir.when(tirx.any(m == 0, n == 0)):
            ir.finish()
        # Sections meet once for each group of panels, so their rows must be one block.
        one_block = m <= _block_of_rows(context, product, k)[1] * product.tile_rows
        may_cut_k = tirx.all(packing.may_cut_k(call), one_block)
        grid = Grid(context, product, call.threads, (m, n, k), may_cut_k)
        has_groups = n >= 2 * grid.cells * context.knob("block_columns")
        is_busy = tirx.all(m > product.streamed_rows, has_groups, grid.sections == 1)
        helps = tirx.any(m > DECODE_ROWS, is_busy)
        helped = ir.let(ir.select(helps, tirx.min(grid.cells - 1, _NEIGHBOURS), 0))
        # A counter for each cell, whose groups others take, or for each panel, whose sections meet.
        cut, columns = grid.sections > 1, ir.let(grid.panel_count * product.panels.columns)
        lines = ir.let(ir.select(cut, grid.panel_count, ir.select(helped > 0, grid.cells, 0)))
        partial = product.result_dtype, ir.select(cut, m * grid.sections * columns, 0)
        with ir.scratch(("int64", lines * LINE_WORDS), partial) as (counters, sums):
            with ir.loop(lines) as line:
                counters[line * LINE_WORDS] = 0
            with packing.spread(grid.cells, call.threads) as (cell, stop), ir.when(cell < stop):
                own, private = grid.place(cell), ir.stack("int64", 1)
                section = Section(
                    own.section, grid.sections, grid.inputs(own), sums, columns, counters
                )
                blocks, private[0] = Blocks(context, product, k, grid.most_rows, helped), 0
                with blocks.workspace(form.spare_floats) as form.spare, ir.loop(1 + helped) as nth:
                    owner = grid.neighbour(own, nth)
                    shared = counters + (owner.row * grid.column_parts + owner.column) * LINE_WORDS
                    counter = ir.let(ir.select(helped > 0, shared.address, private.address))
                    work = weights, n, grid.rows(owner), grid.panels(owner)
                    steps = form.prologue, form.epilogue, Pointer(counter, "int64")
                    blocks.run(*work, *steps, section)
