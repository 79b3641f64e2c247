"""Cutting a run-time number of rows into register tiles."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tvm import tirx

from tecore import ir
from tecore.intrinsics import MicroKernel
from tecore.ir import Expr

_BUSY_ACCUMULATORS = 8  # two pipes with a latency of four


class TileShape(NamedTuple):
    rows: int
    columns: int


class TileRows:
    """The shapes of tile that `kernel` needs for any count of rows, and the choice among them.

    The rows fill at least `fewest_tiles`, which spares the shorter shapes. With `one_row`, a single
    row has a shape of its own, though the instruction takes several.
    """

    def __init__(
        self,
        kernel: MicroKernel,
        rows: int,
        columns: int,
        fewest_tiles: int = 1,
        most_columns: int = 1 << 30,
        one_row: bool = False,
    ) -> None:
        self.rows, self.unit = rows, kernel.instruction.rows
        self._columns, self._shapes = columns, []
        shortest = ((fewest_tiles - 1) * rows // self.unit + 1) // fewest_tiles * self.unit
        for height in *[1] * one_row, *range(shortest, rows + 1, self.unit):
            # Even cuts are never under half a tile, so a shorter one is alone. It is widened
            # until it has enough accumulators to hide the instruction's latency.
            spread = 1
            while (
                2 * height < rows + 1 - self.unit
                and height * columns * spread < _BUSY_ACCUMULATORS * kernel.register_columns
                and 2 * spread * columns <= most_columns
                and kernel.fits(max(height, self.unit), 2 * spread * columns)
            ):
                spread *= 2
            self._shapes.append(TileShape(height, columns * spread))
        self.widest = self._shapes[0].columns

    def count(self, rows: Expr) -> Expr:
        return ir.let(ir.ceil_div(rows, self.rows))

    def spread_for(self, rows: Expr) -> Expr:
        """How many times wider than usual the tile for this many rows is."""
        spread: Expr = 1
        for shape in reversed(self._shapes):
            spread = ir.select(rows <= shape.rows, shape.columns // self._columns, spread)
        return spread

    @contextmanager
    def each(self, rows: Expr, tiles: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Loop over tiles of nearly equal height: their turn, first row and count of rows."""
        blocks = ir.let(ir.ceil_div(rows, self.unit))
        short = ir.let(blocks // tiles)
        taller = ir.let(blocks - short * tiles)
        with ir.loop(tiles) as turn:
            top = ir.let((turn * short + tirx.min(turn, taller)) * self.unit)
            height = (short + ir.index(turn < taller)) * self.unit
            yield turn, top, ir.let(tirx.min(height, rows - top))

    def dispatch(self, height: Expr, name: str) -> Iterator[TileShape]:
        """Generate the body of a Python `for` once for each shape, as a function of its own."""
        rounded = ir.round_up(height, self.unit)
        if self._shapes[0].rows < self.unit:
            rounded = ir.select(height == 1, 1, rounded)
        rounded = ir.let(rounded)
        for shape in self._shapes:
            with ir.when(rounded == shape.rows):
                with ir.outlined(f"{name}_{shape.rows}x{shape.columns}"):
                    yield shape
