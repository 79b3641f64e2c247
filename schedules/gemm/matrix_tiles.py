"""The product with plain weights on AMX, from the same packed rows and panels.

A block of 32 rows stays in L1 while a block of weights passes by from L2, two tiles by two.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

from tvm import tirx

from tecore import ir
from tecore.intrinsics import amx
from tecore.intrinsics.amx import ROW_BYTES, SIDE
from tecore.ir import Expr, Pointer
from tecore.ir.memory import CACHE_LINE
from tecore.schedules.gemm.product import Scratch

STEP_BYTES = 4  # of one row or column
_FETCHING_PAIRS = 4
_STREAMS, _PAGE = 4, 4096
_A, _B = 4, 6  # the first of two tiles for each operand; the four before them hold results


@dataclass(frozen=True)
class MatrixTile:
    """`height` by `width` tiles of results, at most four. Strides of pointers count elements."""

    name: str
    height: int
    width: int

    def clear(self) -> None:
        for tile in range(self.height * self.width):
            amx.zero(tile)

    def load(self, corner: Pointer, stride: Expr) -> None:
        for tile, place in self._places(corner, stride):
            amx.load(tile, place, 4 * stride)

    def store(self, corner: Pointer, stride: Expr) -> None:
        for tile, place in self._places(corner, stride):
            amx.store(tile, place, 4 * stride)

    def step(
        self,
        rows: Callable[[int], Pointer],
        a_stride_bytes: Expr,
        columns: Callable[[int], Pointer],
        b_stride_bytes: Expr,
    ) -> None:
        """Add one tile's depth. `rows` and `columns` give each tile just before it is loaded."""
        for j, i in product(range(self.width), range(self.height)):
            if j == 0:
                amx.load(_A + i, rows(i), a_stride_bytes)
            if i == 0:
                amx.load(_B + j % 2, columns(j), b_stride_bytes, once=b_stride_bytes == ROW_BYTES)
            amx.multiply(self.name, i * self.width + j, _A + i, _B + j % 2)

    def _places(self, corner: Pointer, stride: Expr) -> Iterator[tuple[int, Pointer]]:
        for i, j in product(range(self.height), range(self.width)):
            yield i * self.width + j, corner + (i * stride + j) * SIDE


@dataclass(frozen=True, eq=False)
class MatrixTiles:
    name: str
    columns: int  # of a panel
    scratch: Scratch  # its own buffer has `tail_bytes`
    steps: Expr  # of a panel: a multiple of half a tile
    block_trips: Expr
    ahead_bytes: Expr

    @staticmethod
    def tail_bytes(columns: int) -> int:
        return SIDE * STEP_BYTES * columns

    def multiply(self, rows: Expr, weights: Pointer, panels: Expr) -> None:
        """A trip is one tile's worth of steps, and a pair is two tiles' worth of rows."""
        trip_bytes = self.tail_bytes(self.columns)
        panel_bytes = self.scratch.panel_bytes
        trips, pairs = ir.let(self.steps // SIDE), ir.let(ir.ceil_div(rows, 2 * SIDE))
        alone, some = ir.let(pairs == 1), tirx.max(trips, 1)  # K = 0 still has to write zeros
        # Another block stores and loads every result, so one may run over by up to a quarter.
        blocks = tirx.max((some + self.block_trips * 3 // 4) // self.block_trips, 1)
        even = ir.ceil_div(some, ir.let(blocks))
        block = ir.let(ir.select(alone, some, even))
        near = ir.let(ir.select(rows > SIDE, panel_bytes, self.ahead_bytes))
        share = ir.let(ir.ceil_div(trip_bytes // CACHE_LINE, tirx.min(pairs, _FETCHING_PAIRS)))
        with amx.configured(tirx.min(rows, SIDE)), ir.loop(0, some, block) as start:
            count, last = ir.let(tirx.min(block, trips - start)), ir.let(start + block >= trips)
            has_tail = ir.let(tirx.all(last, self.steps % SIDE != 0))
            # The first pairs share the fetching of each panel's next block, or the next group's.
            next_group = panels * panel_bytes - start * trip_bytes
            following = ir.let(ir.select(last, next_group, block * trip_bytes))
            with ir.loop(pairs) as pair, ir.loop(panels) as panel:
                b = (weights + (panel * panel_bytes + start * trip_bytes)).fixed()
                lines = ir.let(ir.select(pair < _FETCHING_PAIRS, share, 0))
                ahead = b + ir.select(alone, near, following + pair * count * lines * CACHE_LINE)
                with ir.when(has_tail, rare=True):
                    self._copy_tail(b + count * trip_bytes)
                top = ir.let(pair * (2 * SIDE))
                work = _Work(top, panel, start, count, has_tail, b, ahead.fixed(), lines)
                for paired in ir.switch(rows - top > SIDE):
                    height = 1 + paired
                    for left in range(0, self.columns // SIDE, 4 // height):
                        self._run(work, height, left, min(4 // height, self.columns // SIDE - left))

    def _copy_tail(self, source: Pointer) -> None:
        """Half a tile of steps, and zeros in place of whatever follows the panel."""
        half, tail = self.tail_bytes(self.columns) // 2, self.scratch.own[0]
        with ir.loop(0, half, CACHE_LINE) as at:
            tail.store(at, source.load(at, CACHE_LINE))
        (tail + half).clear(half)

    def _run(self, work: _Work, height: int, left: int, width: int) -> None:
        """`height` by `width` tiles of results, from the panel's tile `left` on."""
        scratch, b_stride = self.scratch, STEP_BYTES * self.columns
        a = (scratch.rows + (work.top * scratch.row_bytes + work.start * ROW_BYTES)).fixed()
        corner = scratch.results + (work.top * scratch.results_stride + work.panel * self.columns)
        results = corner + left * SIDE, scratch.results_stride
        tile = MatrixTile(self.name, height, width)
        # Each tile of weights that is loaded fetches its share of those to come.
        lines = ir.let(ir.ceil_div(work.lines * SIDE, self.columns))

        def trip(t: Expr, b: Pointer) -> None:
            # From L2, a load with a stride is slow. So the next trip is brought into L1, in order.
            soon = [
                (SIDE + step) * b_stride + (left + j) * ROW_BYTES
                for step, j in product(range(SIDE), range(width))
            ]

            def rows(i: int) -> Pointer:
                first = a + (t * ROW_BYTES + i * SIDE * scratch.row_bytes)
                for row in range(SIDE * (height > 1)):
                    first.prefetch(row * scratch.row_bytes + ROW_BYTES)
                return first

            def columns(j: int) -> Pointer:
                fetched = left * work.count + t * width + j
                _fetch(work.ahead + fetched * lines * CACHE_LINE, lines)
                for at in soon[j * SIDE : (j + 1) * SIDE]:
                    b.prefetch(at)
                return b + (left + j) * ROW_BYTES

            tile.step(rows, scratch.row_bytes, columns, b_stride)

        with ir.when(work.start == 0):
            tile.clear()
        with ir.otherwise():
            tile.load(*results)
        with ir.loop(work.count) as t:
            trip(t, work.b + t * (SIDE * b_stride))
        with ir.when(work.has_tail, rare=True):
            trip(work.count, scratch.own[0])
        tile.store(*results)


@dataclass(frozen=True, eq=False)
class _Work:
    """Some rows by one panel, over `count` trips from `start`."""

    top: Expr
    panel: Expr
    start: Expr
    count: Expr
    has_tail: Expr
    b: Pointer
    ahead: Pointer
    lines: Expr  # to fetch for each trip


def _fetch(start: Pointer, lines: Expr) -> None:
    """A sweep of these calls covers each 16 KiB as four pages side by side: a core keeps more
    loads in flight on several streams than on one."""
    first = ir.let(start.address)
    with ir.loop(0, lines * CACHE_LINE, _STREAMS * CACHE_LINE) as at:
        address, window = ir.let(first + at), _STREAMS * _PAGE
        within = (address & window - 1) // (_STREAMS * CACHE_LINE) * CACHE_LINE
        line = Pointer(ir.let((address & -window) + within), "uint8")
        for stream in range(_STREAMS):
            line.prefetch(stream * _PAGE, locality=2)
