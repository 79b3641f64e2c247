"""The product with grouped weights, told their Format.

A few rows unpack the weights in registers, as they stream from memory. Many rows unpack each block
once, into a buffer that the same tile reads as a Format of bytes and floats. Both do the same
arithmetic in the same order, so a row's result does not depend on the rows beside it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from tvm import tirx

from tecore import intrinsics, ir
from tecore.catalog.grouped import grouped_product
from tecore.catalog.spec import Config, Spec
from tecore.formats.format import CHUNK, Field, Format
from tecore.formats.panels import Panels
from tecore.formats.weights import weight_format
from tecore.intrinsics import MicroKernel
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Arguments, Parameter
from tecore.ir.memory import CACHE_LINE
from tecore.schedules.context import Context, Knob, Space, register_conflict
from tecore.schedules.gemm import packing
from tecore.schedules.gemm.activations import SLICE, Activations
from tecore.schedules.gemm.grouped_tile import TOTALS_BYTES, Fetch, GroupedTile, operand
from tecore.schedules.gemm.knobs import common_knobs
from tecore.schedules.gemm.product import Product
from tecore.schedules.gemm.tile import rows_of
from tecore.schedules.gemm.tile_shapes import TileRows, TileShape
from tecore.schedules.gemm.unpacking import ChunkReader
from tecore.schedules.rowwise.sweeps import Sink
from tecore.targets import Target

_NARROWEST_PANEL = 8
_NEVER = 1 << 20
_DIRECT_CHUNKS = 128  # a block along K that stays in L2 while a few tiles pass over it

# Each panel's reader; the streams to fetch meanwhile from memory; and those to bring into L1.
_Chunk = tuple[list[ChunkReader], list[Pointer], list[Pointer]]


def _kernels(spec: Spec, target: Target) -> dict[str, MicroKernel]:
    largest = weight_format(spec.choice("weights")).largest_level
    return {each.name: each for each in intrinsics.grouped_kernels(target, largest)}


def _panel_columns(kernel: MicroKernel) -> int:
    return max(kernel.instruction.columns, _NARROWEST_PANEL)


def _knobs(spec: Spec, target: Target) -> list[Knob]:
    kernels = _kernels(spec, target)
    best = next(iter(kernels.values()))
    heights, widths = (2, 3, 4, 5, 6, 8, 12), (8, 16, 32, 64)
    rows, columns = best.scaling_tile or (best.rows, best.columns)
    chunks = 32 * best.columns // columns  # a narrower tile takes a deeper block
    return [
        Knob("micro_kernel", tuple(kernels), best.name),
        Knob("tile_rows", heights, rows, "prefill"),
        Knob("tile_columns", widths, columns, "prefill"),
        Knob("decode_rows", heights, best.unpacking_tile[0], "decode"),
        Knob("decode_columns", widths, best.unpacking_tile[1], "decode"),
        # From this many tiles of rows, each block of weights is unpacked once for all of them.
        Knob("unpack_tiles", (2, 3, 4, 5, 6, 8, 12, _NEVER), 5),
        Knob("streams", (1, 2, 4, 8), 4, "decode"),  # panels that a single row reads at once
        Knob("block_chunks", (8, 16, 32, 48, 64, 128), chunks, "prefill", live=True),
        Knob(
            "prefetch_bytes",
            (256, 512, 1024, 2048, 4096),
            128 * _panel_columns(best),
            "decode",
            live=True,
        ),
        # A second prefetch, into L1. Beside AVX-512's few instructions, a load from L2 is a stall.
        Knob("near_chunks", (0, 1, 2, 4), int("avx512" in target.features), "decode"),
        *common_knobs(pack_cost=128),  # a row is quantised, not copied
    ]


def _conflict(spec: Spec, target: Target, config: Config) -> str:
    kernel = _kernels(spec, target)[str(config["micro_kernel"])]
    for tile in "tile", "decode":
        rows, columns = int(config[f"{tile}_rows"]), int(config[f"{tile}_columns"])
        if columns % _panel_columns(kernel):
            return f"{columns} columns are not whole panels of {kernel.name}"
        if reason := register_conflict(kernel, rows, columns):
            return reason
    return ""


SPACE = Space(_knobs, _conflict)


def grouped_panels(context: Context) -> tuple[MicroKernel, Panels]:
    kernel = _kernels(context.spec, context.target)[str(context.config["micro_kernel"])]
    form = weight_format(context.spec.choice("weights"))
    panels = Panels(form, _panel_columns(kernel), kernel.instruction.depth)
    context.micro_kernel, context.layout = kernel.name, panels.layout
    return kernel, panels


def _unpacked(form: Format) -> Format:
    scale, offset = (Field(name, "float32", form.span) for name in ("scale", "offset"))
    return Format("unpacked", 8, (scale,), 0, (offset,) if form.has_offset else ())


class GroupedProduct(Product):
    section_step = SLICE * CHUNK

    def __init__(self, context: Context) -> None:
        self.context, (self.kernel, self.panels) = context, grouped_panels(context)
        knob, form, kernel = context.knob, self.panels.format, self.kernel
        self.instruction, self.result_dtype = kernel.instruction, "float32"
        self.activations = Activations(context.unit, kernel.instruction, form)
        self.tile_rows, self.width = knob("tile_rows"), knob("tile_columns")
        self.many = TileRows(kernel, self.tile_rows, self.width, knob("unpack_tiles"))
        most = knob("streams") * self.panels.columns
        self.few = TileRows(kernel, knob("decode_rows"), knob("decode_columns"), most_columns=most)
        self.strip_columns = max(self.width, self.few.widest)
        self.unpacked = Panels(_unpacked(form), self.width, self.panels.depth)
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
        return self.row_bytes(k) * self.room.height

    def buffers(self, k: Expr) -> list[tuple[str, Expr]]:
        block = self.unpacked.panel_bytes(self.context.knob("block_chunks") * CHUNK)
        row = ("float32", ir.round_up(k, SLICE * CHUNK))
        return [("uint8", TOTALS_BYTES), ("uint8", block), row, row]

    @property
    def slice_stride(self) -> Expr:
        return self.room.height * self.activations.slice_bytes

    @contextmanager
    def packed_row(self, row: Expr) -> Iterator[Sink]:
        *_, values, ordered = self.room.own
        yield values
        source = ir.Cell(values.address)
        if self.order is not None:
            with ir.when(self.order.base != 0, rare=True):
                with ir.loop(self.k) as at:
                    ordered[at] = values[ir.index(self.order[at])]
                source.set(ordered.address)
        values, m = Pointer(source.get(), "float32"), self.instruction.rows
        (values + self.k).clear(ir.round_up(self.k, SLICE * CHUNK) - self.k)
        block = (self.room.rows + row // m * m * self.activations.slice_bytes).fixed()
        with ir.outlined("quantise"):
            ir.align_frame()
            self.activations.quantise(
                values, self._chunks(self.k), block, self.slice_stride, ir.let(row % m)
            )

    def multiply(self, rows: Expr, weights: Pointer, panels: Expr) -> None:
        ir.note_definition([grouped_product(self.panels.format.span)[1]])
        self.weights, self.count = weights, panels
        self.panel_bytes = self.room.panel_bytes
        with ir.when(self.many.count(rows) < self.context.knob("unpack_tiles")):
            self._few_rows(rows)
        with ir.otherwise():
            self._many_rows(rows)

    def _strip(self, first: Expr, count: int) -> list[Pointer]:
        """Adjacent panels. Past the last one, it is repeated, and the results go unused."""
        chosen = (tirx.min(first + each, self.count - 1) for each in range(count))
        return [(self.weights + each * self.panel_bytes).fixed() for each in chosen]

    def _readers(self, strip: Sequence[Pointer], chunk: Expr) -> list[ChunkReader]:
        unit, panels = self.context.unit, self.panels
        return [ChunkReader(unit, panels, panel, chunk, panels.columns) for panel in strip]

    def _block_length(self, most: Expr) -> tuple[Expr, Expr]:
        """The count of chunks, at least one since K = 0 has to write zeros, and an even cut."""
        chunks = ir.let(tirx.max(self._chunks(self.k), 1))
        return chunks, ir.let(ir.ceil_div(chunks, ir.ceil_div(chunks, most)))

    def _few_rows(self, rows: Expr) -> None:
        knob, columns, step = self.context.knob, self.panels.columns, self.panels.chunk_bytes
        tiles = self.few.count(rows)
        alone = ir.let(tiles == 1)
        streams = ir.let(self.few.spread_for(rows) * (knob("decode_columns") // columns))
        chunks, block = self._block_length(ir.select(alone, 1 << 30, _DIRECT_CHUNKS))
        # The knob is for one row. Fewer streams each look further ahead.
        distance = knob("prefetch_bytes") * (self.few.widest // columns) // streams
        ahead = ir.let(tirx.min(ir.select(alone, distance, block * step), self.panel_bytes))
        # The tiles share the fetching. At the end of its panel, a stream moves to the next strip.
        wrap = ir.let((streams - 1) * self.panel_bytes)
        with ir.loop(0, self.count, streams) as first, ir.loop(0, chunks, block) as start:
            with self.few.each(rows, tiles) as (turn, top, height):
                opening = ir.let(start * step + ahead + turn * block * step // tiles)
                advance = ir.let(ir.ceil_div(step, tiles))
                for shape in self.few.dispatch(height, "stream"):
                    strip = self._strip(first, shape.columns // columns)

                    def readers(nth: Expr, strip: list[Pointer] = strip) -> _Chunk:
                        at = ir.let(opening + nth * advance)
                        at = ir.opaque(at + ir.select(at < self.panel_bytes, 0, wrap))
                        chunk, near = ir.let(start + nth), knob("near_chunks")
                        soon = [each + (chunk + near) * step for each in strip if near]
                        return self._readers(strip, chunk), [each + at for each in strip], soon

                    self._run_tile(shape, top, first, start, block, readers, unpacked=False)

    def _many_rows(self, rows: Expr) -> None:
        step, streams = self.panels.chunk_bytes, self.width // self.panels.columns
        tiles, buffer = self.many.count(rows), self.room.own[1]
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

                def readers(nth: Expr) -> _Chunk:
                    return self._buffer_readers(buffer, nth), [fetched + nth * advance], []

                for shape in self.many.dispatch(height, "gemm"):
                    self._run_tile(shape, top, first, start, block, readers, unpacked=True)

    def _buffer_readers(self, buffer: Pointer, nth: Expr) -> list[ChunkReader]:
        unit, columns = self.context.unit, self.panels.columns
        lefts = range(0, self.width, columns)
        return [ChunkReader(unit, self.unpacked, buffer, nth, columns, left) for left in lefts]

    def _fetches(self, far: Sequence[Pointer], near: Sequence[Pointer]) -> list[Fetch]:
        locality = 4 - self.context.knob("prefetch_level")
        streams = [*((each, locality) for each in far), *((each, 3) for each in near)]
        lines = range(0, self.panels.chunk_bytes, CACHE_LINE)
        return [partial(each.prefetch, line, level) for line in lines for each, level in streams]

    def _unpack(self, strip: list[Pointer], start: Expr, block: Expr, buffer: Pointer) -> None:
        activations, form, (plane,) = self.activations, self.unpacked.format, self.unpacked.planes
        with ir.loop(tirx.min(block, self._chunks(self.k) - start)) as nth:
            sources = self._readers(strip, ir.let(start + nth))
            for source, room in zip(sources, self._buffer_readers(buffer, nth), strict=True):
                for k in range(0, CHUNK, self.panels.depth):
                    room.bytes_of(plane, k).store(0, operand(activations, source, k))
                for k in range(0, CHUNK, form.span):
                    room.field(form.scale[0], k).store(0, scale := source.scale(k))
                    for field in form.offset:
                        room.field(field, k).store(0, source.offset(k, scale, activations.shift))

    def _run_tile(
        self,
        shape: TileShape,
        top: Expr,
        first_panel: Expr,
        start: Expr,
        block: Expr,
        readers: Callable[[Expr], _Chunk],
        unpacked: bool,
    ) -> None:
        m, slice_bytes = self.instruction.rows, self.activations.slice_bytes
        # A widened tile runs as several of the usual width, which keeps fewer bytes in registers.
        width = shape.columns if unpacked else self.context.knob("decode_columns")
        lefts, columns = range(0, shape.columns, width), self.panels.columns
        # Totals stay in registers where they leave enough for the operands.
        copies = 2 if unpacked and self.kernel.scaling_tile else 4
        spacious = self.kernel.fits(copies * shape.rows, shape.columns)
        memory = [None if spacious else self.room.own[0] + 4 * shape.rows * left for left in lefts]
        part = TileShape(shape.rows, width)
        tiles = [GroupedTile(self.activations, part, each, unpacked) for each in memory]
        stride = self.room.results_stride
        corner = self.room.results + (top * stride + first_panel * columns)
        for left, tile in zip(lefts, tiles, strict=True):
            with ir.when(start == 0):
                tile.totals.clear()
            with ir.otherwise():
                tile.totals.load(rows_of(corner + left, stride))
        origin, slices = (self.room.rows + top * slice_bytes).fixed(), ir.let(self.slice_stride)
        with ir.loop(tirx.min(block, self._chunks(self.k) - start)) as nth:
            # Hidden from LLVM, which would keep a pointer for each row.
            chunk = origin + self.activations.chunk_at(start + nth, slices)
            first = Pointer(ir.opaque(chunk.address), "uint8")
            rows = [first + row * slice_bytes for row in range(0, shape.rows, m)]
            panels, far, near = readers(nth)
            for left, tile in zip(lefts, tiles, strict=True):
                self.context.unit.forget_memory()
                own = slice(left // columns, (left + width) // columns)
                tile.add_chunk(rows, panels[own], self._fetches(far[own], near[own]))
        for left, tile in zip(lefts, tiles, strict=True):
            tile.totals.store(rows_of(corner + left, stride))
