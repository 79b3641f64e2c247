"""The product with 8-bit float weights, their packer, and reading their rows back.

Every e4m3 value is exact in 16 bits, so the micro-kernels for such weights multiply them.
A few rows widen the weights in registers, as they stream from memory. More rows widen each block
once, into a buffer. Both do the same arithmetic: a group of weights is summed from zero, and that
sum times the group's scale is added to the total.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tvm import tirx

from tecore import intrinsics, ir
from tecore.catalog.fp8 import E4M3, SwappedPanels
from tecore.catalog.spec import Config, Spec
from tecore.formats.panels import Panels
from tecore.formats.weights import weight_format
from tecore.intrinsics import MicroKernel, fp8
from tecore.intrinsics.portable import fma, multiply_add, pieces
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Operand
from tecore.ir.memory import CACHE_LINE
from tecore.schedules.context import Context, Knob, Space, register_conflict
from tecore.schedules.gemm import driver, lookup, packing
from tecore.schedules.gemm.knobs import common_knobs
from tecore.schedules.gemm.plain import DenseRows
from tecore.schedules.gemm.tile import Accumulators, Columns, Prefetch, Tile, rows_of
from tecore.schedules.gemm.tile_shapes import TileRows
from tecore.targets import Target

_E4M3 = replace(fp8.Fp8.of(E4M3), finite=True)  # the layer refuses NaN
_SCALE_BYTES = 4
_STREAMS = 2  # the most panels that a short tile takes at once; four read memory more slowly
_BLOCK_DEPTHS = (128, 256, 512, 1024, 2048)


@dataclass(frozen=True)
class _Widening:
    """A micro-kernel for 16-bit weights, and the way from codes to those."""

    kernel: MicroKernel
    convert: Callable[[Expr], Expr]
    factor: float  # what the converted weights must be multiplied by
    swapped: bool = False  # whether it takes `SwappedPanels`

    @property
    def steps(self) -> int:
        """How many steps' codes it converts at once."""
        return 2 if self.swapped else 1


def _widenings(target: Target) -> list[_Widening]:
    """Best first: an instruction for bfloat16 itself, AVX2's own way, and that through float16."""
    (plain,), unit = intrinsics.micro_kernels(target, "float16"), intrinsics.vector_unit(target)
    as_bfloat16 = partial(unit.fp8_to_bfloat16, fp8=_E4M3)
    found = [
        _Widening(each, as_bfloat16, _E4M3.shortfall)
        for each in intrinsics.micro_kernels(target, "bfloat16")
        if each.instruction.a_dtype == "bfloat16"
    ]
    if plain.name == "avx2-fma":
        kernel, factor = replace(plain, instruction=fp8.SHORT_FLOAT_FMA), 1 / fp8.SHORT_FLOAT_EXCESS
        found.append(_Widening(kernel, fp8.as_short_floats, factor, swapped=True))
    # Two registers of columns at a time, so that the 16-bit steps of widening fill a register.
    paired = fma(f"{plain.name}-paired", unit, "float16", unit.chunk)
    kernel = replace(plain, instruction=replace(paired, a_lanes=plain.instruction.a_lanes))
    return [*found, _Widening(kernel, _E4M3.as_float16, _E4M3.shortfall)]


def _widening_of(target: Target, config: Config) -> _Widening:
    return next(each for each in _widenings(target) if each.kernel.name == config["micro_kernel"])


def _knobs(spec: Spec, target: Target) -> list[Knob]:
    kernels = [each.kernel for each in _widenings(target)]
    best = kernels[0]
    wide = best.columns >= 64
    distances = (0, 256, 512, 1024, 2048, 4096, 8192)
    return [
        Knob("micro_kernel", tuple(kernel.name for kernel in kernels), best.name),
        Knob("tile_rows", (2, 3, 4, 5, 6, 8, 10, 12, 14), best.rows),
        Knob("tile_columns", (8, 16, 32, 64), best.columns),
        # The most rows that widen in registers, which takes some of those.
        Knob("stream_rows", (1, 2, 3, 4, 5, 6, 8), 4),
        Knob("unroll", (2, 4, 8), 2 if wide else 4),
        Knob("block_depth", _BLOCK_DEPTHS, 256 if wide else 512, "prefill", live=True),
        Knob("prefetch_bytes", distances, 2048, "decode", live=True),
        # Streams that lie near each other read memory faster.
        *(
            replace(knob, default=256) if knob.name == "stream_columns" else knob
            for knob in common_knobs(pack_cost=32)
        ),
    ]


def _conflict(spec: Spec, target: Target, config: Config) -> str:
    widening = _widening_of(target, config)
    rows, columns, few = (int(config[key]) for key in ("tile_rows", "tile_columns", "stream_rows"))
    kernel = widening.kernel
    if widening.swapped and columns != kernel.instruction.columns:
        return f"{kernel.name} takes tiles of {kernel.instruction.columns} columns"
    if few % kernel.instruction.rows or not rows // 2 <= few <= rows:
        return f"stream_rows is {few}; wanted whole instructions, and half to all of tile_rows"
    return register_conflict(kernel, rows, columns)


SPACE = Space(_knobs, _conflict)


def _panels(context: Context) -> tuple[_Widening, Panels]:
    """A panel is a run of blocks. A block is its columns' scales, then [step][column][depth]."""
    widening = _widening_of(context.target, context.config)
    form = weight_format(context.spec.choice("weights"))
    layout = SwappedPanels if widening.swapped else Panels
    panels = layout(form, context.knob("tile_columns"), widening.kernel.instruction.depth)
    context.micro_kernel, context.layout = widening.kernel.name, panels.layout
    return widening, panels


def _codes_of(panels: Panels, block: Pointer) -> Pointer:
    return block + panels.columns * _SCALE_BYTES


class _Tile(Tile):
    def step(self, a: Sequence[Expr], b: Sequence[Expr]) -> None:
        """Add one step, given the vector of each block of rows and of columns."""
        self._emit(1, lambda side, block, *_: (a, b)[side][block])


class Fp8Product(DenseRows):
    def __init__(self, context: Context) -> None:
        self.context, (self._widening, self.panels) = context, _panels(context)
        kernel = self._widening.kernel
        self.instruction, self.result_dtype = kernel.instruction, "float32"
        self.tile_rows, self.strip_columns = context.knob("tile_rows"), self.panels.columns
        self.padding = self.panels.block
        self._steps = self.panels.block // self.panels.depth  # in a group
        self._few = TileRows(
            kernel,
            context.knob("stream_rows"),
            self.panels.columns,
            most_columns=self.panels.columns * _STREAMS,
        )
        self._many = TileRows(kernel, self.tile_rows, self.panels.columns, fewest_tiles=2)

    def buffers(self, k: Expr) -> list[tuple[str, Expr]]:
        return [("uint16", self.context.knob("block_depth") * self.panels.columns)]

    def multiply(self, rows: Expr, weights: Pointer, panels: Expr) -> None:
        groups = ir.let(self.panels.padded(self.k) // self.panels.block)
        with ir.when(rows <= self._few.rows):
            self._stream(rows, weights, panels, groups)
        with ir.otherwise():
            self._by_blocks(rows, weights, panels, groups)

    def _stream(self, rows: Expr, weights: Pointer, panels: Expr, groups: Expr) -> None:
        """One tile of rows. A short tile takes several panels at once, each from its own run."""
        columns, knob = self.panels.columns, self.context.knob
        streams = ir.let(self._few.spread_for(rows))
        run = ir.let(ir.ceil_div(panels, streams))
        distance = ir.let(knob("prefetch_bytes") * (self._few.widest // columns) // streams)
        add_group = partial(self._widen_and_accumulate, distance=distance)
        with ir.loop(run) as panel:
            for shape in self._few.dispatch(rows, "stream"):
                spread = range(shape.columns // columns)
                used = [ir.let(tirx.min(panel + each * run, panels - 1)) for each in spread]
                self._run_tiles(shape.rows, 0, weights, used, (0, groups), add_group)

    def _by_blocks(self, rows: Expr, weights: Pointer, panels: Expr, groups: Expr) -> None:
        """Several tiles of rows. They share the prefetching of the block that is widened next."""
        (buffer,), count = self.scratch.own, self._many.count(rows)
        panel_bytes, group_bytes = self.scratch.panel_bytes, self.panels.block_bytes
        group_weights = self.panels.block * self.panels.columns
        step_bytes, knob = self.panels.columns * self.panels.depth, self.context.knob
        per_instruction = self.instruction.columns * self.panels.depth
        most = ir.let(ir.index(knob("block_depth")) // self.panels.block)
        # K = 0 still has to write zeros.
        with ir.loop(0, tirx.max(groups, 1), most) as first, ir.loop(panels) as panel:
            last = ir.let(tirx.min(first + most, groups))
            here = ir.let(panel * panel_bytes + first * group_bytes)
            self._widen_block((weights + here).fixed(), ir.let(last - first), buffer)
            next_row = ir.select(last < groups, last * group_bytes, panels * panel_bytes)
            following = ir.let(ir.select(panel + 1 < panels, here + panel_bytes, next_row))
            with self._many.each(rows, count) as (turn, top, height):
                stride, offset = Prefetch.share(turn, count, (last - first) * group_bytes)

                def add_group(tiles: Sequence[_Tile], group: Expr, _: Sequence[Pointer]) -> None:
                    (tile,) = tiles
                    passed = (group - first) * group_bytes * stride // CACHE_LINE
                    ahead = ir.let((weights + (following + offset + passed)).address)
                    source = (buffer + (group - first) * group_weights).fixed()
                    prefetch = Prefetch([ahead], step_bytes, stride, 4 - knob("prefetch_level"))
                    b = [
                        Columns(source + j, step_bytes)
                        for j in range(0, step_bytes, per_instruction)
                    ]
                    a = self._rows_of(tile, top, group)
                    tile.accumulate(a, b, self._steps, knob("unroll"), prefetch)

                for shape in self._many.dispatch(height, "gemm"):
                    self._run_tiles(shape.rows, top, weights, [panel], (first, last), add_group)

    def _widen_block(self, blocks: Pointer, groups: Expr, buffer: Pointer) -> None:
        lanes = self.context.unit.chunk * self._widening.steps
        count = self.panels.block * self.panels.columns
        with ir.outlined("widen"), ir.loop(groups) as group:
            source = _codes_of(self.panels, blocks + group * self.panels.block_bytes).fixed()
            target = (buffer + group * count).fixed()
            with ir.loop(0, ir.opaque(count), 4 * lanes) as start:
                for at in range(0, 4 * lanes, lanes):
                    target.store(start + at, self._widening.convert(source.load(start + at, lanes)))

    def _rows_of(self, tile: _Tile, top: Expr, group: Expr) -> list[Pointer]:
        """Where a group starts, in each of the tile's blocks of rows."""
        m = self.instruction.rows
        first = (self.a + top * self.a_stride + group * (self.panels.block * m)).fixed()
        return [first + row * self.a_stride for row in range(0, tile.rows, m)]

    def _widen_and_accumulate(
        self, tiles: Sequence[_Tile], group: Expr, blocks: Sequence[Pointer], distance: Expr
    ) -> None:
        instruction, widening = self.instruction, self._widening
        a_lanes, b_lanes = (n * instruction.depth for n in (instruction.rows, instruction.columns))
        step_bytes = self.panels.columns * instruction.depth
        unroll = max(widening.steps, CACHE_LINE // step_bytes)
        rows = self._rows_of(tiles[0], 0, group)

        def prefetch(start: Pointer, size: int) -> None:
            for line in range(0, size, CACHE_LINE):
                start.prefetch(distance + line, 4 - self.context.knob("prefetch_level"))

        def add_steps(tile: _Tile, codes: Pointer, first: Expr) -> None:
            """Those whose codes are converted together."""
            starts = range(0, step_bytes, b_lanes)
            loaded = (
                codes.load(first * step_bytes + at, widening.steps * b_lanes) for at in starts
            )
            weights = [pieces(ir.let(widening.convert(each)), b_lanes) for each in loaded]
            for nth, b in enumerate(zip(*weights, strict=True)):
                tile.step([row.load((first + nth) * a_lanes, a_lanes) for row in rows], b)

        for block in blocks:
            prefetch(block, self.panels.columns * _SCALE_BYTES)
        sources = [_codes_of(self.panels, block) for block in blocks]
        with ir.loop(0, ir.opaque(self._steps), unroll) as trip:
            for source in sources:
                prefetch(source + trip * step_bytes, unroll * step_bytes)
            for step in range(0, unroll, widening.steps):
                for tile, source in zip(tiles, sources, strict=True):
                    add_steps(tile, source, trip + step)
                self.context.unit.forget_memory()

    def _run_tiles(
        self,
        rows: int,
        top: Expr,
        weights: Pointer,
        panels: Sequence[Expr],
        groups: tuple[Expr, Expr],
        add_group: Callable[[Sequence[_Tile], Expr, Sequence[Pointer]], None],
    ) -> None:
        """Add a range of groups to the results of some panels, with a tile for each."""
        columns, stride = self.panels.columns, self.scratch.results_stride
        first = self.scratch.results + top * stride
        results = [rows_of(first + each * columns, stride) for each in panels]
        totals = [self._totals(rows, result, groups[0]) for result in results]
        with ir.loop(*groups) as group:
            at = group * self.panels.block_bytes
            blocks = [(weights + (each * self.scratch.panel_bytes + at)).fixed() for each in panels]
            tiles = [_Tile(self.instruction, rows, columns) for _ in panels]
            for tile in tiles:
                tile.clear()
            add_group(tiles, group, blocks)
            self.context.unit.forget_memory()
            for total, tile, block in zip(totals, tiles, blocks, strict=True):
                self._add_scaled(total, tile, block.view("float32"))
        for total, result in zip(totals, results, strict=True):
            total.store(result)

    def _totals(
        self, rows: int, result: Callable[[int, int], Pointer], group: Expr
    ) -> Accumulators:
        """The results before `group`. They wait in L1, to leave the registers to the tile."""
        columns = self.panels.columns
        memory = Pointer(ir.opaque(ir.stack("float32", rows * columns).address), "float32")
        totals = Accumulators(self.instruction, rows, columns, "float32", memory)
        with ir.when(ir.index(group) == 0):
            totals.clear()
        with ir.otherwise():
            totals.load(result)
        return totals

    def _add_scaled(self, totals: Accumulators, tile: _Tile, scales: Pointer) -> None:
        m, n, lane = self.instruction.rows, self.instruction.columns, self.instruction.lane
        places = sorted(itertools.product(range(m), range(n)), key=lambda place: lane(*place))
        for column in range(self.panels.columns // n):
            own = ir.let(scales.load(column * n, n) * ir.splat(self._widening.factor, n))
            factors = ir.let(ir.pick(own, (j for _, j in places)))
            for row in range(tile.rows // m):
                totals[row, column] = multiply_add(tile[row, column], factors, totals[row, column])


def linear(context: Context) -> None:
    driver.linear(context, Fp8Product(context))


def pack(context: Context) -> None:
    widening, panels = _panels(context)
    size, columns, depth = panels.block, panels.columns, panels.depth
    with context.entry(
        Operand("panels", "uint8", ("bytes",), written=True),
        Operand("codes", "uint8", ("n", "k")),
        Operand("scales", "float32", ("n", "groups")),
    ) as call:
        n, k, groups = call["n"], call["k"], call["groups"]
        packing.check_limits(call, n, k)
        wanted = ir.ceil_div(k, size)
        call.require(groups == wanted, "scales has {} for each row; wanted {}", groups, wanted)
        packing.write_header(panels, call, n, k)
        with packing.each_panel(call, panels, n, k) as (panel, first, width):
            with ir.loop(groups) as group:
                block = (panel + group * panels.block_bytes).fixed()
                count = ir.let(tirx.min(size, k - group * size))
                with ir.when(tirx.any(width < columns, count < size)):
                    block.clear(panels.block_bytes)
                with ir.loop(width) as column:
                    block.view("float32")[column] = call.scales.row(first + column)[group]
                    source = call.codes.row(first + column) + group * size
                    target = _codes_of(panels, block) + column * depth
                    packing.interleave(source, count, target, panels)
                if widening.swapped:
                    codes = _codes_of(panels, block)
                    with ir.loop(0, size * columns, 32) as at:
                        codes.store(at, fp8.for_short_floats(codes.load(at, 32)))


def rows(context: Context) -> None:
    widening, panels = _panels(context)
    size, columns, depth, unit = panels.block, panels.columns, panels.depth, context.unit

    def place(k: int, column: Expr) -> Expr:
        """Of a column's weight `k` among a block's codes."""
        if widening.swapped:
            return k // 2 * 32 + column // 8 * 16 + k % 2 * 8 + column % 8
        return k * columns + column * depth

    def read_row(panel: Pointer, column: Expr, k: Expr, row: Pointer) -> None:
        with ir.loop(ir.ceil_div(k, size)) as group:
            block = (panel + group * panels.block_bytes).fixed()
            scale = ir.splat(block.view("float32")[column], 8)
            with ir.loop(0, size, 8) as at:
                source = _codes_of(panels, block) + at * columns
                codes = [source.load(place(j, column), depth) for j in range(0, 8, depth)]
                halves = _E4M3.as_float16(ir.let(ir.concat(codes)))
                values = unit.widen(halves, "float16") * ir.splat(_E4M3.shortfall, 8)
                row.store(group * size + at, values * scale)

    lookup.rows(context, panels, read_row)
