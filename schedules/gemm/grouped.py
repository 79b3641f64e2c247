"""The product with grouped weights, told their Format.

A few rows unpack the weights in registers, as they stream from memory. Many rows unpack each block
once, into a buffer that the same tile reads as a Format of bytes and floats. Both do the same
arithmetic in the same order, so a row's result does not depend on the rows beside it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from tvm import tirx

from tecore import ir
from tecore.formats.format import CHUNK
from tecore.formats.panels import Panels
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Arguments, Parameter
from tecore.ir.memory import CACHE_LINE
from tecore.schedules.context import Context
from tecore.schedules.gemm import packing
from tecore.schedules.gemm.activations import SLICE, Activations
from tecore.schedules.gemm.grouped_knobs import grouped_panels
from tecore.schedules.gemm.grouped_tile import (
    Fetch,
    FloatScaledTile,
    GroupedTile,
    IntegerScaledTile,
    Operands,
    Pressure,
)
from tecore.schedules.gemm.product import Product
from tecore.schedules.gemm.tile_shapes import TileRows, TileShape
from tecore.schedules.gemm.unpacking import ChunkReader, UnpackedReader, embed_grid
from tecore.schedules.rowwise.sweeps import Sink

_STRETCH = 8  # chunks: the longest that activations share a scale for
_DIRECT_CHUNKS = 128  # a block along K that stays in L2 while a few tiles pass over it


class _Source(NamedTuple):
    """Where a tile finds its weights, and what it fetches meanwhile."""

    readers: Callable[[Expr], Sequence[ChunkReader]]  # of a chunk, for each panel
    first: Expr  # the chunk at which those begin the tile's block
    # By the chunk of the block: the streams to fetch from memory, and those to bring into L1.
    streams: Callable[[Expr], tuple[Sequence[Pointer], Sequence[Pointer]]]
    unpacked: bool


class _Fetch(NamedTuple):
    """What a tile prefetches of each stream, in bytes from the start of its present panel."""

    opening: Expr
    advance: Expr  # for each chunk
    end: Expr  # of the stream
    skip: Expr  # from there to its place in the next group of panels


class _Corner(NamedTuple):
    """A tile's first row and first panel, and the distance between its panels."""

    row: Expr
    panel: Expr
    spacing: Expr = 1


class GroupedProduct(Product):
    section_step = SLICE * CHUNK
    streamed_rows = 2

    def __init__(self, context: Context) -> None:
        self.context, (self.kernel, self.panels) = context, grouped_panels(context)
        knob, form, kernel = context.knob, self.panels.format, self.kernel
        self.instruction, self.result_dtype = kernel.instruction, "float32"
        self.activations = Activations(context.unit, kernel.instruction, form)
        self.tile_rows, self.width = knob("tile_rows"), knob("tile_columns")
        self.many = TileRows(kernel, self.tile_rows, self.width, knob("unpack_tiles"))
        most = knob("streams") * self.panels.columns
        few = knob("decode_rows"), knob("decode_columns")
        self.few = TileRows(kernel, *few, most_columns=most, one_row=kernel.one_row is not None)
        self.strip_columns = max(self.width, self.few.widest)
        unpacked = UnpackedReader.format_for(self.activations)
        self.unpacked = Panels(unpacked, self.width, self.instruction.depth)
        embed_grid(context, form)
        self.order: Pointer | None = None

    def parameters(self) -> list[Parameter]:
        return [packing.ORDER]

    def check(self, call: Arguments, k: Expr) -> None:
        packing.check_order(call, k)
        self.order = call.order.data

    def _chunks(self, k: Expr) -> Expr:
        return ir.let(ir.ceil_div(k, CHUNK))

    def row_bytes(self, k: Expr) -> Expr:
        return ir.ceil_div(k, SLICE * CHUNK) * self.activations.slice_bytes

    def bytes_before(self, k: Expr) -> Expr:
        return self.row_bytes(k) * self.scratch.height

    def buffers(self, k: Expr) -> list[tuple[str, Expr]]:
        block = self.unpacked.panel_bytes(self.context.knob("block_chunks") * CHUNK)
        row = ("float32", ir.round_up(k, SLICE * CHUNK))
        sums = 2 * 4 * max(self.many.rows, self.few.rows) * self.strip_columns
        return [("uint8", sums), ("uint8", block), row, row]

    @property
    def slice_stride(self) -> Expr:
        return self.scratch.height * self.activations.slice_bytes

    @contextmanager
    def packed_row(self, row: Expr) -> Iterator[Sink]:
        *_, values, ordered = self.scratch.own
        yield values
        source = ir.Cell(values.address)
        if self.order is not None:
            with ir.when(self.order.base != 0, rare=True):
                with ir.loop(self.k) as at:
                    ordered[at] = values[ir.index(self.order[at])]
                source.set(ordered.address)
        values, m = Pointer(source.get(), "float32"), self.instruction.rows
        (values + self.k).clear(ir.round_up(self.k, SLICE * CHUNK) - self.k)
        block = (self.scratch.rows + row // m * m * self.activations.slice_bytes).fixed()
        with ir.outlined("quantise"):
            ir.align_frame()
            self.activations.quantise(
                values, self._chunks(self.k), block, self.slice_stride, ir.let(row % m)
            )

    def multiply(self, rows: Expr, weights: Pointer, panels: Expr) -> None:
        self.weights, self.count = weights, panels
        self.panel_bytes = self.scratch.panel_bytes
        too_few = self.many.count(rows) < self.context.knob("unpack_tiles")
        with ir.when(tirx.any(rows <= self.few.rows, too_few)):
            self._few_rows(rows)
        with ir.otherwise():
            self._many_rows(rows)
        if self.panels.format.row_scale:
            self._apply_row_scales(rows)

    def _apply_row_scales(self, rows: Expr) -> None:
        columns, stride = self.panels.columns, self.scratch.results_stride
        with ir.loop(self.count) as panel:
            (reader,) = self._readers(self._strip(panel, 1), 0)
            scales = reader.row_scale()
            with ir.loop(rows) as row:
                results = self.scratch.results + (row * stride + panel * columns)
                results.store(0, results.load(0, columns) * scales)

    def _strip(self, first: Expr, count: int, spacing: Expr = 1) -> list[Pointer]:
        """Panels `spacing` apart. Past the last one, it is repeated, and the results go unused."""
        chosen = (tirx.min(first + each * spacing, self.count - 1) for each in range(count))
        return [(self.weights + each * self.panel_bytes).fixed() for each in chosen]

    def _readers(self, strip: Sequence[Pointer], chunk: Expr) -> list[ChunkReader]:
        unit, panels, shift = self.context.unit, self.panels, self.activations.shift
        return [ChunkReader(unit, panels, each, chunk, panels.columns, 0, shift) for each in strip]

    def _block_length(self, most: Expr) -> tuple[Expr, Expr]:
        """The count of chunks, at least one since K = 0 has to write zeros, and an even cut."""
        chunks = ir.let(tirx.max(self._chunks(self.k), 1))
        even = ir.let(ir.ceil_div(chunks, ir.ceil_div(chunks, most)))
        return chunks, ir.let(ir.round_up(even, _STRETCH))

    def _few_rows(self, rows: Expr) -> None:
        knob, columns, step = self.context.knob, self.panels.columns, self.panels.chunk_bytes
        tiles = self.few.count(rows)
        alone = ir.let(tiles == 1)
        streams = ir.let(self.few.spread_for(rows) * (knob("decode_columns") // columns))
        chunks, block = self._block_length(ir.select(alone, 1 << 30, _DIRECT_CHUNKS))
        # The knob is for one row. Fewer streams each look further ahead.
        distance = knob("prefetch_bytes") * (self.few.widest // columns) // streams
        ahead = ir.let(ir.select(alone, distance, block * step))
        # Each stream walks adjacent panels: one long run of memory, however short K is.
        spacing = ir.let(ir.ceil_div(self.count, streams))
        skip = ir.let((self.count - spacing) * self.panel_bytes)
        with ir.loop(spacing) as first, ir.loop(0, chunks, block) as start:
            with self.few.each(rows, tiles) as (turn, top, height):
                # The tiles share the fetching.
                opening = ir.let(start * step + ahead + turn * block * step // tiles)
                advance = ir.let(ir.ceil_div(step, tiles))
                fetch = _Fetch(opening, advance, ir.let((spacing - first) * self.panel_bytes), skip)
                for shape in self.few.dispatch(height, "stream"):
                    strip = self._strip(first, shape.columns // columns, spacing)
                    source = self._streamed(strip, start, fetch)
                    self._run_tile(shape, _Corner(top, first, spacing), start, block, source)

    def _streamed(self, strip: list[Pointer], start: Expr, fetch: _Fetch) -> _Source:
        """The panels themselves."""
        near = self.context.knob("near_chunks")

        def streams(nth: Expr) -> tuple[list[Pointer], list[Pointer]]:
            at = ir.let(fetch.opening + nth * fetch.advance)
            at = ir.opaque(at + ir.select(at < fetch.end, 0, fetch.skip))
            soon = (start + nth + near) * self.panels.chunk_bytes
            return [each + at for each in strip], [each + soon for each in strip if near]

        return _Source(partial(self._readers, strip), start, streams, False)

    def _many_rows(self, rows: Expr) -> None:
        step, streams = self.panels.chunk_bytes, self.width // self.panels.columns
        tiles, buffer = self.many.count(rows), self.scratch.own[1]
        chunks, block = self._block_length(self.context.knob("block_chunks"))
        parts = ir.let(tirx.max(tiles // streams, 1))
        with ir.loop(0, chunks, block) as start, ir.loop(0, self.count, streams) as first:
            with ir.outlined("unpack"):
                self._unpack(self._strip(first, streams), start, block, buffer)
            # The next strip; after the last, the first strip's next block, or the next group's.
            later = ir.select(
                start + block < chunks, (start + block) * step, self.count * self.panel_bytes
            )
            within = (first + streams) * self.panel_bytes + start * step
            following = ir.let(ir.select(first + streams < self.count, within, later))
            with self.many.each(rows, tiles) as (turn, top, height):
                # Each tile fetches a part of one of its panels.
                part, advance = ir.let(turn // streams), ir.let(ir.ceil_div(step, parts))
                own = turn % streams * self.panel_bytes + part * block * advance
                fetched = (self.weights + following + own).fixed()
                advance = ir.let(ir.select(part < parts, advance, 0))
                readers = partial(self._buffer_readers, buffer)
                source = _Source(readers, 0, lambda nth: ([fetched + nth * advance], []), True)
                for shape in self.many.dispatch(height, "gemm"):
                    self._run_tile(shape, _Corner(top, first), start, block, source)

    def _buffer_readers(self, buffer: Pointer, nth: Expr) -> list[UnpackedReader]:
        unit, columns = self.context.unit, self.panels.columns
        lefts = range(0, self.width, columns)
        return [UnpackedReader(unit, self.unpacked, buffer, nth, columns, left) for left in lefts]

    def _fetches(self, far: Sequence[Pointer], near: Sequence[Pointer]) -> list[Fetch]:
        locality = 4 - self.context.knob("prefetch_level")
        streams = [*((each, locality) for each in far), *((each, 3) for each in near)]
        lines = range(0, self.panels.chunk_bytes, CACHE_LINE)
        return [partial(each.prefetch, line, level) for line in lines for each, level in streams]

    def _unpack(self, strip: list[Pointer], start: Expr, block: Expr, buffer: Pointer) -> None:
        with ir.loop(tirx.min(block, self._chunks(self.k) - start)) as nth:
            sources = self._readers(strip, ir.let(start + nth))
            for source, target in zip(sources, self._buffer_readers(buffer, nth), strict=True):
                target.copy(source, self.activations)

    def _tiles(self, shape: TileShape, unpacked: bool) -> list[GroupedTile]:
        """A widened tile runs as several usual ones, which keeps fewer bytes in registers."""
        instruction, usual = self.instruction, self.context.knob("decode_columns")
        if shape.rows == 1 and self.kernel.one_row:  # with as many accumulators as a block of rows
            instruction, usual = self.kernel.one_row, usual * instruction.rows
        part = TileShape(shape.rows, shape.columns if unpacked else min(usual, shape.columns))
        # Totals stay in registers where they leave enough for the operands.
        copies = (2 if unpacked else 3) if self.kernel.scaling_tile else 4
        spacious = self._has_room(shape, (copies - 1) * shape.rows)
        kind = IntegerScaledTile if self.activations.scales_integers else FloatScaledTile
        starts = range(0, 8 * shape.rows * shape.columns, 8 * part.rows * part.columns)
        memory = [None if spacious else self.scratch.own[0] + at for at in starts]
        panels = self.unpacked if unpacked else self.panels
        pressure = Pressure(
            scales=unpacked or not spacious,
            packed_bytes=len(panels.planes) > 1 or not self._has_room(part, 3),
            activations=not self._has_room(part, 1),
        )
        return [
            kind(self.activations, instruction, panels, part, each, pressure) for each in memory
        ]

    def _has_room(self, shape: TileShape, rows: int) -> bool:
        """Whether the accumulators of that many more rows would fit."""
        most = self.kernel.accumulators * self.kernel.register_columns
        return (shape.rows + rows) * shape.columns <= most

    def _run_tile(
        self, shape: TileShape, corner: _Corner, start: Expr, block: Expr, source: _Source
    ) -> None:
        """Add `block` chunks from chunk `start` to a tile of the results."""
        m, slice_bytes = self.instruction.rows, self.activations.slice_bytes
        tiles, stride = self._tiles(shape, source.unpacked), self.scratch.results_stride
        width = shape.columns // len(tiles)
        panels = width // self.panels.columns
        top, columns = corner.row, self.panels.columns
        first_result = (self.scratch.results + (top * stride + corner.panel * columns)).fixed()

        def result(part: int, row: int, column: int) -> Pointer:
            panel, within = divmod(part * width + column, columns)
            return first_result + (row * stride + panel * columns * corner.spacing + within)

        for part, tile in enumerate(tiles):
            with ir.when(start == 0):
                tile.totals.clear()
            with ir.otherwise():
                tile.totals.load(partial(result, part))
        origin, slices = (self.scratch.rows + top * slice_bytes).fixed(), ir.let(self.slice_stride)

        def operands(part: int, stretch: Expr, base: Pointer, nth: Expr) -> Operands:
            # Hidden from LLVM, which would keep a pointer for each row.
            hidden = ir.opaque((base + nth * (m * self.activations.chunk_bytes)).address)
            rows = [Pointer(hidden, "uint8") + row * slice_bytes for row in range(0, shape.rows, m)]
            readers = source.readers(ir.let(stretch * _STRETCH + (nth & _STRETCH - 1)))
            return Operands(rows, readers[part * panels :][:panels])

        count = ir.let(tirx.min(block, self._chunks(self.k) - start))
        with ir.loop(0, count, _STRETCH) as first:
            # Whatever follows from the stretch alone is worked out once for its chunks.
            base = (origin + self.activations.chunk_at(start + first, slices)).fixed()
            stretch = ir.opaque((source.first + first) // _STRETCH)
            for tile in tiles:
                tile.begin_block()
            with ir.loop(ir.opaque(tirx.min(count - first, _STRETCH))) as nth:
                far, near = source.streams(first + nth)
                for part, tile in enumerate(tiles):
                    self.context.unit.forget_memory()
                    own = slice(part * panels, (part + 1) * panels)
                    fetches = self._fetches(far[own], near[own])
                    tile.add_chunk(operands(part, stretch, base, nth), fetches)
            for part, tile in enumerate(tiles):
                tile.end_block(operands(part, stretch, base, ir.index(0)))
        for part, tile in enumerate(tiles):
            tile.totals.store(partial(result, part))
