"""QK and PV for one strip of rows and one tile of keys, on the linear layers' register tile."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

from tecore import ir
from tecore.formats.kv import GROUP
from tecore.intrinsics import Instruction, MicroKernel
from tecore.intrinsics.portable import cast, multiply_add
from tecore.ir import Expr, Pointer
from tecore.schedules.attention import levels
from tecore.schedules.attention.encoding import Through, convert_row
from tecore.schedules.attention.item_rows import ItemRows
from tecore.schedules.attention.key_tile import KeyTile, Upcoming
from tecore.schedules.attention.paging import Pages
from tecore.schedules.context import Context
from tecore.schedules.gemm.packing import PackedRow
from tecore.schedules.gemm.tile import Columns, Prefetch, Tile, rows_of
from tecore.schedules.gemm.tile_shapes import TileRows, TileShape

STAGED_TILES = 3  # with this many strips, converting the keys once costs less than in each
_DIGIT_BITS = 7
_STREAMS = 2  # at least; the hardware's own prefetcher gets less from memory with one


@dataclass(frozen=True, eq=False)
class Strip:
    """One register tile of an item's rows, over the groups [first, last) of the tile of keys."""

    top: Expr
    rows: Expr
    first: Expr
    last: Expr
    turn: Expr
    staged: Expr
    opening: Expr  # it is the first tile of keys
    closing: Expr  # or the last


class StripMemory:
    """For each row of a strip: its scores, its weights, and what its earlier sums shrink by."""

    def __init__(self, pv: Instruction, rows: int, keys: int, chunk: int) -> None:
        self._rows, self._chunk, self._dtype = rows, chunk, pv.a_dtype
        self.lanes = ir.round_up(rows, chunk)  # of `corrections`
        self.score_stride = keys + GROUP  # an odd number of cache lines
        # Weights take the place of their scores, unless the instruction interleaves rows.
        self._in_place = pv.rows == 1
        narrowing = 4 // ir.ITEM_BYTES[pv.a_dtype] if self._in_place else 1
        self.weight_stride = self.score_stride * narrowing

    def wanted(self) -> dict[str, tuple[str, Expr]]:
        size = self._rows * self.score_stride
        return {
            "corrections": ("float32", self.lanes),
            "scores": ("float32", self._chunk + size),  # a mask may write before the first
            "weights": (self._dtype, size * (not self._in_place)),
        }

    def start(self, memory: dict[str, Pointer]) -> None:
        self.corrections, self.scores = memory["corrections"], memory["scores"] + self._chunk
        self.weights = self.scores.view(self._dtype) if self._in_place else memory["weights"]


@dataclass(frozen=True, eq=False)
class Fetching:
    """What the first `sharers` strips fetch meanwhile: the groups `lead` beyond their own."""

    lead: Expr
    sharers: Expr
    active: Expr


class _Work(NamedTuple):
    """What a strip's product has done, and what its next tile does, in channels of a group."""

    done: Expr
    size: int


class _Product:
    head_dim: int

    def __init__(self, context: Context, pages: Pages, kernel: MicroKernel, columns: int) -> None:
        self.context, self.pages, self.instruction = context, pages, kernel.instruction
        self._tile_rows = functools.partial(TileRows, kernel, context.knob("tile_rows"), columns)
        self.shapes = self._tile_rows()

    def _each_shape(
        self, strip: Strip, name: str, stages: bool
    ) -> Iterator[tuple[TileShape, bool]]:
        kernels = self.pages.key_kernel, self.pages.value_kernel
        # Strips are cut for the taller instruction, which can leave the other any count of rows.
        cut_evenly = all(each.instruction.rows <= self.instruction.rows for each in kernels)
        only_tall = cut_evenly and not self.pages.format.widens
        for staged in ir.switch(strip.staged) if stages else [False]:
            shapes = self._tile_rows(STAGED_TILES) if staged and only_tall else self.shapes
            for shape in shapes.dispatch(strip.rows, "staged_" * staged + name):
                yield shape, staged

    def _unroll(self, steps: int, converts: bool) -> int:
        if converts and self.instruction.b_dtype == "bfloat16":
            return 1  # LLVM would overlap several steps' long conversions, and spill
        return gcd(steps, self.context.knob("unroll"))

    def _prefetch(
        self, strip: Strip, fetching: Fetching, upcoming: Upcoming, work: _Work, steps: int
    ) -> Prefetch | None:
        """As large a part of the strip's upcoming groups as `work` is of its product. They are cut
        into a few streams, and each is fetched in the order of memory."""
        if not (level := self.context.knob("prefetch_level")) or not upcoming.group_bytes:
            return None
        dim, streams = self.head_dim, max(_STREAMS, work.size // self.head_dim)
        step_bytes = ir.ceil_div(work.size * upcoming.group_bytes, dim * streams * steps)
        stride, offset = Prefetch.share(strip.turn, fetching.sharers, steps * step_bytes)
        addresses = []
        for stream in range(streams):
            at = ir.let((stream * (strip.last - strip.first) * dim + work.done) // streams)
            group = upcoming.table[strip.first + fetching.lead + at // dim]
            addresses.append(ir.let(group + at % dim * upcoming.group_bytes // dim + offset))
        stride = ir.let(ir.select(fetching.active, stride, 0))
        return Prefetch(addresses, step_bytes, stride, 4 - level)


class Scores(_Product):
    """An item's queries, and their products with keys.

    Integer keys take integer queries. The rounding of those costs about as much accuracy as that
    of the keys, so float32 queries get two digits, and an instruction on int16 takes both at once.
    """

    def __init__(self, context: Context, pages: Pages) -> None:
        kernel, self._integer = pages.key_kernel, pages.format.integer
        self.head_dim = pages.key_dim
        columns = kernel.columns if self._integer else context.knob("tile_columns")
        super().__init__(context, pages, kernel, columns)
        narrow = self.instruction.a_dtype == "int8"
        self._digits = 2 if narrow and context.dtype == "float32" else 1
        self._largest = 127 if narrow and self._digits == 1 else 127 << _DIGIT_BITS
        self._digit_stride = context.knob("item_rows") * self.head_dim

    def wanted(self) -> dict[str, tuple[str, Expr]]:
        per_row = "float32", self.context.knob("item_rows") if self._integer else 0
        queries = self.instruction.a_dtype, self._digits * self._digit_stride
        return {"queries": queries, "query_scales": per_row, "query_biases": per_row}

    def start(self, memory: dict[str, Pointer]) -> None:
        self._queries = memory["queries"]
        self._scales, self._biases = memory["query_scales"], memory["query_biases"]

    def load_query(self, row: Expr, source: Pointer) -> None:
        unit, head_dim = self.context.unit, self.head_dim
        packed = PackedRow.at(self._queries, self.instruction, head_dim, row)
        if not self._integer:
            if self.pages.rows.format.integer:  # a latent cache's levels are read as floats
                given, source = source, ir.stack("float32", head_dim)
                for part in self.pages.rows.key_parts:
                    vectors = levels.rotated(unit, given + part.start, len(part))
                    levels.store(source + part.start, vectors)
            convert_row(unit, source, packed, head_dim)
            return
        vectors, scale = levels.quantised(unit, source, head_dim, self._largest)
        self._scales[row], width = scale, ir.lanes_of(vectors[0])
        if offset := self.pages.key_offset:
            total = levels.reduced(lambda a, b: a + b, vectors)
            self._biases[row] = total.astype("float32") * scale * -float(offset)
        digits = [vectors]
        if self._digits == 2:
            shift, mask = (ir.splat(n, width, "int32") for n in (_DIGIT_BITS, 2**_DIGIT_BITS - 1))
            digits = [[v >> shift for v in vectors], [v & mask for v in vectors]]
        for place, digit in enumerate(digits):
            queries = self._queries + place * self._digit_stride
            packed = PackedRow.at(queries, self.instruction, head_dim, row)
            for n, vector in enumerate(digit):
                packed.store(n * width, cast(vector, packed.dtype))

    def compute(self, strip: Strip, keys: KeyTile, fetching: Fetching, memory: StripMemory) -> None:
        for shape, staged in self._each_shape(strip, "qk", keys.converts_keys):
            tile = functools.partial(self._tile, strip, keys, fetching, memory, staged)
            count = ir.let((strip.last - strip.first) * GROUP)
            # A causal strip ends within a tile, and in a short prompt that is most of its work.
            has_tail = shape.columns >= 4 * GROUP and shape.rows + 1 >= self.shapes.rows
            tail = shape.columns // (2 * GROUP) * GROUP * has_tail
            with ir.loop(0, count - tail, shape.columns) as left:
                tile(shape, left)
            if tail:
                done = ir.let(ir.round_up(count - tail, shape.columns))
                with ir.when(done < count):
                    tile(TileShape(shape.rows, tail), done)

    def _tile(
        self,
        strip: Strip,
        keys: KeyTile,
        fetching: Fetching,
        memory: StripMemory,
        staged: bool,
        shape: TileShape,
        left: Expr,
    ) -> None:
        pages, instruction = self.pages, self.instruction
        m, n, k, panel = instruction.rows, instruction.columns, instruction.depth, pages.key_panel
        steps, first_key = self.head_dim // k, ir.let(strip.first * GROUP + left)
        convert = pages.operand if keys.converts_keys and not staged else None
        columns = []
        for column in range(0, shape.columns, panel):
            group = ir.let((first_key + column) // GROUP)
            within = pages.key_group((first_key + column) % GROUP * (panel < GROUP))
            start = (keys.keys(group, staged) + within).fixed()
            start = start.view(instruction.b_dtype) if self._integer else start
            columns += [
                Columns(start + j * k, panel * k, None, convert) for j in range(0, panel, n)
            ]
        work = _Work(left * self.head_dim // GROUP, shape.columns * self.head_dim // GROUP)
        tile = Tile(instruction, *shape)
        tile.clear()
        with ir.loop(ir.opaque(self._digits) if self._digits > 1 else 1) as digit:
            if self._digits > 1:
                for block in (
                    (i, j) for i in range(shape.rows // m) for j in range(shape.columns // n)
                ):
                    tile[block] = tile[block] << ir.splat(_DIGIT_BITS, m * n, "int32")
            queries = self._queries + (digit * self._digit_stride + strip.top * self.head_dim)
            queries = queries.fixed()
            tile.accumulate(
                [queries + row * self.head_dim for row in range(0, shape.rows, m)],
                columns,
                steps,
                self._unroll(steps, convert is not None),
                self._prefetch(strip, fetching, keys.upcoming_values, work, steps),
            )
        at = rows_of(memory.scores + left, memory.score_stride)
        if pages.format.own_scales:
            tile.store(self._dequantising(at, strip.top, (keys.key_scales + first_key).fixed()))
        else:
            tile.store(at)

    def _dequantising(
        self, at: Callable[[int, int], Pointer], top: Expr, key_scales: Pointer
    ) -> Callable[[int, int], Through]:
        scales, biases = ((each + top).fixed() for each in (self._scales, self._biases))
        # Each is loaded once: LLVM cannot tell that the stores of scores leave them alone.
        of_row = functools.cache(lambda source, row, lanes: ir.splat(source[row], lanes))
        of_keys = functools.cache(key_scales.load)

        def score(row: int, column: int, sums: Expr) -> Expr:
            lanes, value = ir.lanes_of(sums), cast(sums, "float32")
            if self.pages.key_offset:
                value = multiply_add(value, of_row(scales, row, lanes), of_row(biases, row, lanes))
            elif self._integer:
                value = value * of_row(scales, row, lanes)
            return value * of_keys(column, lanes)

        return lambda row, column: Through(at(row, column), functools.partial(score, row, column))


class Values(_Product):
    """Each row's sum of values under its weights."""

    def __init__(self, context: Context, pages: Pages) -> None:
        super().__init__(context, pages, pages.value_kernel, context.knob("tile_columns"))
        self.head_dim = pages.value_dim

    def add(
        self, strip: Strip, keys: KeyTile, fetching: Fetching, memory: StripMemory, item: ItemRows
    ) -> None:
        """Scale each row's sums by its correction, and add this tile's values."""
        pages, instruction = self.pages, self.instruction
        m, n, k, panel = instruction.rows, instruction.columns, instruction.depth, pages.value_panel
        steps, corrections, stride = GROUP // k, memory.corrections, memory.weight_stride

        def add_dims(rows: int, dims: int, left: Expr, staged: bool) -> None:
            convert = pages.operand if keys.converts_values and not staged else None
            at = rows_of(item.sums + (strip.top * item.stride + left), item.stride)
            tile = Tile(instruction, rows, ir.round_up(dims, n))
            tile.load(lambda row, column: Through(at(row, column), lambda v: v * corrections[row]))
            with ir.loop(strip.first, strip.last) as group:
                columns = []
                for dim in range(0, dims, n):
                    first = dim // panel * panel
                    width = min(panel, dims - first)
                    start = keys.values(group, left + first, width, staged) + (dim - first) * k
                    columns.append(Columns(start, width * k, width if width < n else None, convert))
                of_group = memory.weights + (group - strip.first) * (GROUP * m)
                done = left * (strip.last - strip.first) + (group - strip.first) * dims
                tile.accumulate(
                    [of_group + row * stride for row in range(0, rows, m)],
                    columns,
                    steps,
                    self._unroll(steps, convert is not None),
                    self._prefetch(strip, fetching, keys.upcoming_keys, _Work(done, dims), steps),
                )
            tile.store(at)

        for shape, staged in self._each_shape(strip, "pv", keys.converts_values):
            whole = self.head_dim // shape.columns * shape.columns
            if whole:
                with ir.loop(0, whole, shape.columns) as left:
                    add_dims(shape.rows, shape.columns, left, staged)
            if whole < self.head_dim:
                add_dims(shape.rows, self.head_dim - whole, whole, staged)
