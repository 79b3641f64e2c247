"""The product with plain weights, float or int8: blocks along K, prefetching, register tiles."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tvm import tirx

from tecore import intrinsics, ir
from tecore.catalog.spec import Config, Spec
from tecore.intrinsics import amx
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Arguments
from tecore.schedules.context import Context, Knob, Space, micro_kernel_of, register_conflict
from tecore.schedules.gemm.knobs import common_knobs
from tecore.schedules.gemm.matrix_tiles import MatrixTiles
from tecore.schedules.gemm.packing import PackedRow, plain_panels
from tecore.schedules.gemm.product import DECODE_ROWS, Product, Scratch
from tecore.schedules.gemm.tile import Columns, Prefetch, Tile
from tecore.schedules.gemm.tile_shapes import TileRows
from tecore.schedules.rowwise.sweeps import Sink
from tecore.targets import Target
from tecore.targets.amx import AMX_FORMS

_MOST_BARE_ROWS = 8  # each takes a general register
_AMX_DEFAULTS = {"block_steps": 256, "prefetch_bytes": 1024}


def _knobs(spec: Spec, target: Target) -> list[Knob]:
    kernels = intrinsics.micro_kernels(target, spec.dtype)
    best = kernels[0]
    # A panel that is 64 columns wide outgrows L1 at any useful depth, so it is blocked for L2.
    wide = best.columns >= 64
    steps, distances = (64, 128, 256, 512, 1024, 2048), (0, 256, 512, 1024, 2048, 4096, 8192)
    knobs = [
        Knob("backend", ("auto", "te", "onednn"), "auto"),
        Knob("micro_kernel", tuple(kernel.name for kernel in kernels), best.name),
        Knob("tile_rows", (2, 3, 4, 5, 6, 8, 10, 12, 14), best.rows),
        Knob("tile_columns", (8, 12, 16, 24, 32, 48, 64, 80), best.columns),
        Knob("unroll", (1, 2, 4, 8), 2 if wide else 4),
        Knob("block_steps", steps, 512 if wide else 1024, "prefill", live=True),
        Knob("decode_steps", steps, 256 if wide else 1024, "decode", live=True),
        Knob("prefetch_bytes", distances, 2048 if wide else 512, "decode", live=True),
        *common_knobs(pack_cost=32),
    ]
    has_amx = "avx512bf16" in target.features and best.name in AMX_FORMS
    return knobs + _amx_knobs(knobs, spec.dtype) if has_amx else knobs


def _amx_knobs(knobs: list[Knob], dtype: str) -> list[Knob]:
    """AMX has a twin of each live knob, so one config suits CPUs with it and without."""
    twins = [
        replace(knob, name=f"amx_{knob.name}", default=_AMX_DEFAULTS.get(knob.name, knob.default))
        for knob in knobs
        if knob.live and knob.name != "decode_steps"
    ]
    # Integer sums are the same either way, and a few rows stream better through registers.
    least_rows = Knob("amx_least_rows", (1, 2, 3, 5, 7, 13), 3, "decode", live=True)
    return [Knob("amx", (0, 1), 1), *twins, *[least_rows] * (dtype == "int8")]


def _conflict(spec: Spec, target: Target, config: Config) -> str:
    kernel = micro_kernel_of(spec, target, config)
    return register_conflict(kernel, int(config["tile_rows"]), int(config["tile_columns"]))


SPACE = Space(_knobs, _conflict)


class DenseRows(Product):
    """A product whose rows are packed as plain numbers of the instruction's type."""

    padding: int  # rows are padded with zeros to a multiple of this

    def row_bytes(self, k: Expr) -> Expr:
        return ir.round_up(k, self.padding) * ir.ITEM_BYTES[self.instruction.a_dtype]

    def begin(self, k: Expr, scratch: Scratch) -> None:
        super().begin(k, scratch)
        self.a = scratch.rows.view(self.instruction.a_dtype).fixed()
        self.a_stride = ir.let(scratch.row_bytes // ir.ITEM_BYTES[self.a.dtype])

    @contextmanager
    def packed_row(self, row: Expr) -> Iterator[Sink]:
        packed = PackedRow.at(self.a, self.instruction, self.a_stride, row)
        depth, padding = ir.let(ir.round_up(self.k, self.padding)), self.padding
        with ir.when(depth > self.k):
            packed.store(depth - padding, ir.splat(0, padding, ir.storage_dtype(packed.dtype)))
        yield packed


class PlainProduct(DenseRows):
    def __init__(self, context: Context) -> None:
        self.context, (kernel, self.panels) = context, plain_panels(context)
        self.instruction, self.result_dtype = kernel.instruction, kernel.instruction.acc_dtype
        self.tile_rows, self.strip_columns = context.knob("tile_rows"), self.panels.columns
        if self.panels.columns < context.knob("tile_columns"):  # bare panels leave room for rows
            self.tile_rows = max(self.tile_rows, min(2 * self.tile_rows, _MOST_BARE_ROWS))
        self.tile = TileRows(kernel, self.tile_rows, self.panels.columns)
        self._amx = AMX_FORMS.get(kernel.name) if context.config.get("amx") else None
        # Whole steps of either kind of tile.
        self.padding = amx.SIDE * self.panels.depth if self._amx else self.panels.block

    def check(self, call: Arguments, k: Expr) -> None:
        if self._amx:
            self._on_amx = amx.usable()
            self.tile_rows = ir.let(ir.select(self._on_amx, amx.SIDE, self.tile_rows))
            self.context.prefer("amx_", where=self._on_amx)

    def buffers(self, k: Expr) -> list[tuple[str, Expr]]:
        return [("uint8", MatrixTiles.tail_bytes(self.panels.columns))] if self._amx else []

    def multiply(self, rows: Expr, weights: Pointer, panels: Expr) -> None:
        if self._amx is None:
            self._in_registers(rows, weights, panels)
            return
        knob = self.context.knob
        least_rows = knob("amx_least_rows") if self.result_dtype == "int32" else 1
        with ir.when(tirx.all(self._on_amx, rows >= least_rows)), ir.outlined("amx"):
            steps = ir.let(self.panels.padded(self.k) // self.panels.depth)
            blocking = ir.let(knob("block_steps") // amx.SIDE), ir.let(16 * knob("prefetch_bytes"))
            tiles = MatrixTiles(self._amx, self.panels.columns, self.scratch, steps, *blocking)
            tiles.multiply(rows, weights, panels)
        with ir.otherwise():
            self._in_registers(rows, weights, panels)

    def _in_registers(self, rows: Expr, weights: Pointer, panels: Expr) -> None:
        b = weights.view(self.instruction.b_dtype)
        knob, columns, depth = self.context.knob, self.panels.columns, self.instruction.depth
        steps, tiles = ir.let(self.panels.padded(self.k) // depth), self.tile.count(rows)
        alone = ir.let(tiles == 1)
        block = ir.select(rows <= DECODE_ROWS, knob("decode_steps"), knob("block_steps"))
        steps_or_one = tirx.max(steps, 1)  # K = 0 still has to write zeros
        even = ir.round_up(
            ir.ceil_div(steps_or_one, ir.ceil_div(steps_or_one, block)), knob("unroll")
        )
        block = ir.let(ir.select(alone, steps_or_one, even))
        # A short tile takes several panels at once, each from a long run of its own.
        streams = ir.let(self.tile.spread_for(rows))
        run = ir.let(ir.ceil_div(panels, streams))
        # The knob is for one row. Fewer streams each look further ahead.
        distance = ir.let(knob("prefetch_bytes") * (self.tile.widest // columns) // streams)
        step_bytes = columns * depth * ir.ITEM_BYTES[b.dtype]
        stored = ir.let(self.scratch.panel_bytes // step_bytes)  # steps in a whole panel
        with ir.loop(0, steps_or_one, block) as start, ir.loop(run) as panel:
            count = ir.let(tirx.min(block, steps - start))
            here = ir.let(panel * stored + start)
            next_row = ir.select(start + block < steps, start + block, panels * stored)
            following = ir.select(panel + 1 < run, here + stored, next_row)
            ahead = ir.let(ir.select(alone, distance, (following - here) * step_bytes))
            with self.tile.each(rows, tiles) as (turn, top, height):
                stride, offset = Prefetch.share(turn, tiles, count * step_bytes)
                stride = ir.let(ir.select(ahead == 0, 0, stride))
                for shape in self.tile.dispatch(height, "gemm"):
                    spread = shape.columns // columns
                    used = [tirx.min(panel + each * run, panels - 1) for each in range(spread)]
                    sources = [
                        (b + (each * stored + start) * (columns * depth)).fixed() for each in used
                    ]
                    fetched = [ir.let(source.address + ahead + offset) for source in sources]
                    prefetch = Prefetch(fetched, step_bytes, stride, 4 - knob("prefetch_level"))
                    self._run_tile(
                        Tile(self.instruction, *shape), top, start, count, used, sources, prefetch
                    )

    def _run_tile(
        self,
        tile: Tile,
        top: Expr,
        start: Expr,
        steps: Expr,
        panels: list[Expr],
        sources: list[Pointer],
        prefetch: Prefetch,
    ) -> None:
        instruction, columns = self.instruction, self.panels.columns
        m, n, k = instruction.rows, instruction.columns, instruction.depth
        results = [
            (self.scratch.results + top * self.scratch.results_stride + panel * columns).fixed()
            for panel in panels
        ]

        def result(row: int, column: int) -> Pointer:
            return results[column // columns] + (
                row * self.scratch.results_stride + column % columns
            )

        with ir.when(start == 0):
            tile.clear()
        with ir.otherwise():
            tile.load(result)
        a = (self.a + top * self.a_stride + start * (m * k)).fixed()
        tile.accumulate(
            [a + row * self.a_stride for row in range(0, tile.rows, m)],
            [
                Columns(source + j * k, columns * k)
                for source in sources
                for j in range(0, columns, n)
            ],
            steps,
            self.context.knob("unroll"),
            prefetch,
        )
        tile.store(result)
