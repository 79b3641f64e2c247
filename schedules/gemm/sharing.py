"""Cutting a product among threads: a grid of cells over its rows, its columns and perhaps K.

With many threads, a few rows by a narrow matrix have too few panels to go round. Where the weights'
header allows it, K is then cut into sections too. That changes the order of the sums.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx

from tecore import ir
from tecore.ir import Expr, Pointer
from tecore.ir.memory import CACHE_LINE
from tecore.schedules.context import Context
from tecore.schedules.gemm.product import DECODE_ROWS, Product

# What a task pays beyond its tiles: packing a row, counted in columns, and fetching a column of
# weights, counted in rows.
PACK_COST, FETCH_COST = 32, 12
# What a section pays: starting a panel's stream, counted in inputs, and adding up one result that
# another core wrote, counted in multiply-adds.
_START_COST, MERGE_COST = 32, 24
_MANY_THREADS, _MOST_SECTIONS = 8, 16
_FINER = 8  # K is cut only in a decoder's step, whose threads stand by and need no waking
LINE_WORDS = CACHE_LINE // 8

Span = tuple[Expr, Expr]  # a start and a stop


class Place(NamedTuple):
    """Which part of the rows, of the columns and of K."""

    row: Expr
    column: Expr
    section: Expr


class Grid:
    """The grid whose largest cell costs least."""

    def __init__(
        self,
        context: Context,
        product: Product,
        threads: Expr,
        shape: tuple[Expr, Expr, Expr],
        may_cut_k: Expr,
    ) -> None:
        self._context, self._product, (self._m, n, self._k) = context, product, shape
        self._tiles = ir.let(ir.ceil_div(self._m, product.tile_rows))
        self.panel_count = ir.let(ir.ceil_div(n, product.panels.columns))
        self._steps = ir.let(ir.ceil_div(self._k, product.section_step))
        work = (tirx.min(self._m, 1 << 16) + FETCH_COST) * n * self._k
        cuttable = ir.let(tirx.all(may_cut_k, self._m <= DECODE_ROWS, threads >= _MANY_THREADS))
        grain = ir.let(context.knob("grain") // ir.select(cuttable, _FINER, 1))
        tasks = ir.let(ir.clamp(work // grain, 1, threads))
        most = tirx.min(tirx.min(self._steps, tasks), _MOST_SECTIONS) if product.has_sections else 1
        self.sections = _cheapest(
            ir.select(cuttable, most, 1), lambda count: self._cost_of_sections(tasks, count)
        )
        self.row_parts = _cheapest(
            ir.select(self.sections > 1, 1, tirx.min(tasks, self._tiles)),
            lambda count: self._cost_of_row_parts(tasks, count),
        )
        others = ir.let(self.row_parts * self.sections)
        self.column_parts = ir.let(tirx.min(tasks // others, self.panel_count))
        self.cells = ir.let(self.column_parts * others)
        tallest = ir.ceil_div(self._tiles, self.row_parts) * product.tile_rows
        self.most_rows = ir.let(tirx.min(tallest, self._m))

    def _width(self, column_parts: Expr) -> Expr:
        panels = ir.ceil_div(self.panel_count, ir.let(column_parts))
        return ir.let(panels * self._product.panels.columns)

    def _cost_of_row_parts(self, tasks: Expr, count: Expr) -> Expr:
        knob, width = self._context.knob, self._width(tasks // count)
        rows = ir.let(ir.ceil_div(self._tiles, count) * self._product.tile_rows)
        passes = ir.let(ir.ceil_div(rows, knob("block_rows")))
        return rows * (width + knob("pack_cost")) + passes * width * FETCH_COST

    def _cost_of_sections(self, tasks: Expr, count: Expr) -> Expr:
        depth = ir.let(ir.ceil_div(self._steps, count) * self._product.section_step)
        merging = ir.select(count > 1, count * self._m * MERGE_COST, 0)
        column = (self._m + FETCH_COST) * (depth + _START_COST) + merging
        return self._width(tasks // count) * column

    def place(self, cell: Expr) -> Place:
        """Cells that read the same panels are neighbours, and so share a NUMA node."""
        column = ir.let(cell // ir.let(self.row_parts * self.sections))
        return Place(ir.let(cell % self.row_parts), column, ir.let(cell % self.sections))

    def neighbour(self, place: Place, nth: Expr) -> Place:
        """Those with the same rows come first, since their rows need no packing."""
        passed = ir.let((place.column + nth) // self.column_parts)
        column = ir.let(place.column + nth - passed * self.column_parts)
        return Place(ir.let((place.row + passed) % self.row_parts), column, place.section)

    def rows(self, place: Place) -> Span:
        first, last = ir.part(self._tiles, self.row_parts, place.row)
        size = self._product.tile_rows
        return ir.let(first * size), ir.let(tirx.min(last * size, self._m))

    def panels(self, place: Place) -> Span:
        return ir.part(self.panel_count, self.column_parts, place.column)

    def inputs(self, place: Place) -> Span:
        first, last = ir.part(self._steps, self.sections, place.section)
        size = self._product.section_step
        return ir.let(first * size), ir.let(tirx.min(last * size, self._k))


def _cheapest(most: Expr, cost_of: Callable[[Expr], Expr]) -> Expr:
    best, least, most = ir.Cell(1), ir.Cell(1 << 62), ir.let(most)
    with ir.when(most > 1), ir.loop(1, most + 1) as count:
        cost = ir.let(cost_of(count))
        with ir.when(cost < least.get()):
            least.set(cost)
            best.set(count)
    return best.get()


@dataclass(frozen=True, eq=False)
class Section:
    """One of `count` cells that multiply the same rows and panels, each over some of K."""

    index: Expr
    count: Expr
    inputs: Span
    sums: Pointer  # [row][section][column], for all cells
    columns: Expr
    arrivals: Pointer  # a cache line for each panel

    def merge(
        self, results: Pointer, stride: Expr, rows: Expr, panel: Expr, columns: Span, lanes: int
    ) -> Expr:
        """Whether `results` now holds the whole product. The last cell to arrive adds them up."""
        whole, width = ir.Cell(True), ir.let(columns[1] - columns[0])

        def sums(row: Expr, section: Expr) -> Pointer:
            return self.sums + ((row * self.count + section) * self.columns + columns[0])

        with ir.when(self.count > 1, rare=True):
            with ir.loop(rows) as row, ir.loop(0, width, lanes) as at:
                sums(row, self.index).store(at, results.load(row * stride + at, lanes))
            counter = (self.arrivals + panel * LINE_WORDS).address
            whole.set(ir.wrapper("tecore_take_next", "int64", counter) == self.count - 1)
            with ir.when(whole.get()), ir.loop(rows) as row, ir.loop(0, width, lanes) as at:
                total = ir.Cell(sums(row, 0).load(at, lanes))
                with ir.loop(1, self.count) as section:
                    total.add(sums(row, section).load(at, lanes))
                results.store(row * stride + at, total.get())
        return whole.get()
