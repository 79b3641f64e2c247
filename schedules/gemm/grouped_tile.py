"""The register tiles for grouped weights: integer products, which are scaled into float totals."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tecore import ir
from tecore.formats.format import CHUNK
from tecore.intrinsics.portable import ROUNDER, cast, multiply_add, pieces
from tecore.ir import Expr, Pointer
from tecore.schedules.gemm.activations import Activations
from tecore.schedules.gemm.tile import Accumulators, Tile
from tecore.schedules.gemm.tile_shapes import TileShape
from tecore.schedules.gemm.unpacking import ChunkReader, step_order

Fetch = Callable[[], None]  # prefetches one line


class Operands(NamedTuple):
    """One chunk: of each block of rows, and of each panel."""

    rows: Sequence[Pointer]
    readers: Sequence[ChunkReader]


class GroupedTile(ABC):
    """Its totals and its partial sums stay in registers, unless it is given `memory` for both.

    A `crowded` tile has no registers to spare for what it could load again.
    """

    def __init__(
        self,
        activations: Activations,
        shape: TileShape,
        memory: Pointer | None,
        crowded: bool,
        reloads: bool,
    ) -> None:
        self._activations, self._shape, self._crowded = activations, shape, crowded
        self._reloads = reloads
        self._instruction = instruction = activations.instruction
        self._unit, self._format = activations.unit, activations.format
        self.totals = Accumulators(instruction, *shape, "float32", memory)
        later = None if memory is None else memory + 4 * shape.rows * shape.columns
        self._partial = Accumulators(instruction, *shape, "int32", later)
        self._rows = range(shape.rows // instruction.rows)
        self._columns = range(shape.columns // instruction.columns)

    def add_chunk(self, operands: Operands, fetches: Sequence[Fetch]) -> None:
        """The `fetches` are spread over the steps, since a burst of them would stall the
        arithmetic behind it."""
        steps = CHUNK // self._instruction.depth
        cuts = [-(-len(fetches) * step // steps) for step in range(steps + 1)]
        self._fetches = (fetches[first:stop] for first, stop in itertools.pairwise(cuts))
        for first in range(0, CHUNK, self._format.span):
            if first:
                self._free_registers()
            self._add_span(operands, first)

    def begin_block(self) -> None:  # noqa: B027
        """Before the chunks whose activations share a scale."""

    def end_block(self, chunk: Callable[[Expr], Operands]) -> None:  # noqa: B027
        """After them, given each by its place in the block."""

    @abstractmethod
    def _add_span(self, operands: Operands, first: int) -> None: ...

    def _products(self, operands: Operands, steps: Sequence[int], start: int | None) -> Tile:
        """Integer sums over those steps, from zero or from the rows' start for weight `start`."""
        activations, instruction = self._activations, self._instruction
        rows, readers = operands
        tile, size = Tile(instruction, *self._shape), instruction.columns * instruction.depth
        if start is None:
            tile.clear()
        for row in () if start is None else self._rows:
            value = activations.start(rows[row], start or 0)
            for column in self._columns:
                tile[row, column] = value
        for k in steps:
            if self._reloads:
                self._unit.forget_memory()
            for fetch in next(self._fetches):
                fetch()
            parts = (part for each in readers for part in pieces(each.operand(k), size))
            weights = [ir.bits(part, instruction.b_dtype) for part in parts]
            tile.step([activations.step(row, k) for row in rows], weights, self._unit.pin)
        return tile

    def _free_registers(self) -> None:
        if self._crowded:
            self._unit.forget_memory()


class FloatScaledTile(GroupedTile):
    """Each span's sums are scaled as floats.

    They start from the bits of 1.5 * 2^23, so they end as floats without a conversion, and one
    fused multiply-add both takes that number off and applies the weights' scale, exactly.
    """

    def _add_span(self, operands: Operands, first: int) -> None:
        steps = step_order(operands.readers[0].panels, first, first + self._format.span)
        if self._instruction.widen:
            self._scale(self._widened_products(operands, steps, first), operands, first)
        else:
            self._scale(self._products(operands, steps, first), operands, first)

    def _widened_products(self, operands: Operands, steps: Sequence[int], first: int) -> Tile:
        activations, instruction = self._activations, self._instruction
        assert instruction.widen
        count, ones = (
            activations.run // instruction.depth,
            ir.splat(1, 2 * instruction.columns, "int16"),
        )
        for done in range(0, len(steps), count):
            tile = self._products(operands, steps[done : done + count], None)
            kept = tile if done + count == len(steps) else self._partial
            for row, column in itertools.product(self._rows, self._columns):
                start = activations.start(operands.rows[row], first)
                before = self._partial[row, column] if done else start
                kept[row, column] = self._unit.pin(
                    instruction.widen(before, tile[row, column], ones)
                )
            if kept is not tile:
                self._free_registers()
        return tile

    def _scale(self, sums: Tile, operands: Operands, k: int) -> None:
        activations, form, columns = self._activations, self._format, iter(self._columns)
        m, n = self._instruction.rows, self._instruction.columns
        rounder = ir.splat(ROUNDER, m * n)
        # The product of a scale and the rounder is exact if the scale has 22 bits or fewer.
        is_exact = self._unit.fuses and all(field.dtype != "float32" for field in form.scale)
        for reader in operands.readers:
            scales = offsets = reader.scale(k)
            if form.has_offset:
                offsets = reader.offset(k, scales)
            for left in range(0, reader.width, n):
                self._free_registers()  # or each row's scale would hold a register
                column, lanes = next(columns), [left + lane % n for lane in range(m * n)]
                scale, offset = (ir.let(ir.pick(each, lanes)) for each in (scales, offsets))
                excess = ir.let(scale * ir.splat(-ROUNDER, m * n))
                for block, row in enumerate(operands.rows):
                    biased = ir.bits(sums[block, column], "float32")
                    scaled = multiply_add(biased, scale, excess)
                    terms = [
                        (scaled if is_exact else (biased - rounder) * scale, activations.scale(row))
                    ]
                    if form.has_offset:
                        terms.append((offset, activations.total(row, k)))
                    total = self.totals[block, column]
                    for term in terms:
                        total = multiply_add(*term, total)
                    self.totals[block, column] = self._unit.pin(total)


class IntegerScaledTile(GroupedTile):
    """The instruction that widens 16-bit sums also applies the weights' small integer scales. So a
    whole block stays in integers, and only `end_block` works in floats."""

    def begin_block(self) -> None:
        self._partial.clear()

    def _add_span(self, operands: Operands, first: int) -> None:
        activations, widen = self._activations, self._instruction.widen
        assert widen
        for k in range(first, first + self._format.span, activations.run):
            steps = step_order(operands.readers[0].panels, k, k + activations.run)
            tile = self._products(operands, steps, k if activations.has_starts else None)
            for column, reader in enumerate(operands.readers):
                multipliers = reader.multipliers(k)
                for row in self._rows:
                    total = widen(self._partial[row, column], tile[row, column], multipliers)
                    self._partial[row, column] = self._unit.pin(total)
            self._free_registers()

    def end_block(self, chunk: Callable[[Expr], Operands]) -> None:
        activations, form = self._activations, self._format
        totals = Accumulators(self._instruction, *self._shape, "float32")
        rows, readers = chunk(0)
        for column, reader in enumerate(readers):
            self._free_registers()
            scale = reader.outer_scale(0)
            for block, row in enumerate(rows):
                scaled = cast(self._partial[block, column], "float32") * scale
                total = multiply_add(scaled, activations.scale(row), self.totals[block, column])
                totals[block, column] = self._unit.pin(total)
        if form.has_offset:
            with ir.loop(ir.opaque(form.activation_span // CHUNK)) as nth:
                self._add_offsets(totals, chunk(nth))
        for block in itertools.product(self._rows, self._columns):
            self.totals[block] = totals[block]

    def _add_offsets(self, totals: Accumulators, operands: Operands) -> None:
        for k in range(0, CHUNK, self._format.span):
            offsets = [reader.offset(k, None) for reader in operands.readers]
            for block, row in enumerate(operands.rows):
                total = self._activations.total(row, k)
                for column, offset in enumerate(offsets):
                    added = multiply_add(offset, total, totals[block, column])
                    totals[block, column] = self._unit.pin(added)
