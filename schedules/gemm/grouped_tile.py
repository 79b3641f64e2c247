"""The register tile for grouped weights: an integer tile for each span, scaled into float totals.

The integer sums start from the bits of 1.5 * 2^23, so they end as floats without a conversion, and
one fused multiply-add both takes that number off and applies the weights' scale, exactly.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from tecore import ir
from tecore.formats.format import CHUNK
from tecore.intrinsics.portable import ROUNDER, multiply_add, pieces
from tecore.ir import Expr, Pointer
from tecore.schedules.gemm.activations import Activations
from tecore.schedules.gemm.tile import Accumulators, Tile
from tecore.schedules.gemm.tile_shapes import TileShape
from tecore.schedules.gemm.unpacking import ChunkReader, step_order

TOTALS_BYTES = 4096  # of the memory that a tile may keep sums in

Fetch = Callable[[], None]  # prefetches one line


def operand(activations: Activations, reader: ChunkReader, k: int) -> Expr:
    """One step of stored weights, as the instruction takes it."""
    levels = reader.levels(reader.codes(k))
    if activations.shift:
        levels = levels ^ ir.splat(activations.shift, ir.lanes_of(levels), "uint8")
    return ir.let(levels)


class GroupedTile:
    """With `unpacked`, readers give the instruction's operands and float32 fields as they are."""

    def __init__(
        self, activations: Activations, shape: TileShape, memory: Pointer | None, unpacked: bool
    ) -> None:
        self._activations, self._shape, self._unpacked = activations, shape, unpacked
        self._instruction = instruction = activations.instruction
        self.totals = Accumulators(instruction, *shape, "float32", memory)
        self._crowded = unpacked or memory is not None
        later = None if memory is None else memory + TOTALS_BYTES // 2
        self._earlier = Accumulators(instruction, *shape, "int32", later)
        self._columns = range(shape.columns // instruction.columns)

    def add_chunk(
        self, rows: Sequence[Pointer], readers: Sequence[ChunkReader], fetches: Sequence[Fetch]
    ) -> None:
        """Given the chunk of each block of rows, and of each panel. The `fetches` are spread over
        the steps, since a burst of them would stall the arithmetic behind it."""
        steps = CHUNK // self._instruction.depth
        cuts = [-(-len(fetches) * step // steps) for step in range(steps + 1)]
        self._fetches = (fetches[first:stop] for first, stop in itertools.pairwise(cuts))
        span = self._activations.format.span
        for first in range(0, CHUNK, span):
            if first and self._crowded:
                self._activations.unit.forget_memory()
            self._scale(self._sums(rows, readers, first), rows, readers, first)

    def _sums(self, rows: Sequence[Pointer], readers: Sequence[ChunkReader], first: int) -> Tile:
        activations, instruction = self._activations, self._instruction
        form, settle, unit = activations.format, instruction.settle, activations.unit
        steps = step_order(readers[0].panels, first, first + form.span)
        safe = instruction.exact_depth(form.largest_level) // instruction.depth
        safe = min(1 << safe.bit_length() - 1, len(steps))
        tile, blocks = Tile(instruction, *self._shape), range(len(rows))
        for done in range(0, len(steps), safe):
            if settle:
                tile.clear()
            for row in () if settle else blocks:
                start = activations.start(rows[row], first)
                for column in self._columns:
                    tile[row, column] = start
            for k in steps[done : done + safe]:
                if len(readers[0].panels.planes) > 1:  # no registers are left to keep both
                    unit.forget_memory()
                for fetch in next(self._fetches):
                    fetch()
                weights = self._weights(readers, k)
                tile.step([activations.step(row, k) for row in rows], weights, unit.pin)
            if settle is None:
                continue
            kept = tile if done + safe == len(steps) else self._earlier
            for block in itertools.product(blocks, self._columns):
                before = self._earlier[block] if done else activations.start(rows[block[0]], first)
                kept[block] = unit.pin(settle(tile[block]) + before)
            if kept is not tile and self._crowded:
                unit.forget_memory()
        return tile

    def _weights(self, readers: Sequence[ChunkReader], k: int) -> list[Expr]:
        instruction = self._instruction
        vectors = (
            each.codes(k) if self._unpacked else operand(self._activations, each, k)
            for each in readers
        )
        size = instruction.columns * instruction.depth
        return [ir.bits(part, instruction.b_dtype) for v in vectors for part in pieces(v, size)]

    def _scale(
        self, sums: Tile, rows: Sequence[Pointer], readers: Sequence[ChunkReader], k: int
    ) -> None:
        activations, instruction = self._activations, self._instruction
        form, columns = activations.format, iter(self._columns)
        m, n = instruction.rows, instruction.columns
        rounder = ir.splat(ROUNDER, m * n)
        # The product of a scale and the rounder is exact if the scale has 22 bits or fewer.
        is_exact = activations.unit.fuses and all(field.dtype != "float32" for field in form.scale)
        for reader in readers:
            scales = offsets = reader.scale(k)
            if form.has_offset:
                offsets = reader.offset(k, scales, 0 if self._unpacked else activations.shift)
            for left in range(0, reader.width, n):
                if self._crowded:  # or each row's scale would hold a register
                    activations.unit.forget_memory()
                column, lanes = next(columns), [left + lane % n for lane in range(m * n)]
                scale, offset = (ir.let(ir.pick(each, lanes)) for each in (scales, offsets))
                excess = ir.let(scale * ir.splat(-ROUNDER, m * n))
                for block, row in enumerate(rows):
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
                    self.totals[block, column] = activations.unit.pin(total)
