"""A recurrence's three products, on the linear layers' register tile, and that tile's knobs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tecore import intrinsics, ir
from tecore.catalog.recurrent_ops import PANEL
from tecore.catalog.slots import JOURNAL_TOKENS
from tecore.catalog.spec import Config, Spec
from tecore.intrinsics import MicroKernel
from tecore.ir import Expr, Pointer
from tecore.ir.memory import CACHE_LINE
from tecore.schedules.context import Context, Knob, Space, register_conflict
from tecore.schedules.gemm.tile import Columns, Prefetch, Tile, rows_of
from tecore.schedules.gemm.tile_shapes import TileRows
from tecore.targets import Target

_ROW_ACCUMULATORS = 8  # two pipes with a latency of four
_TRANSPOSED_TOKENS = 8


def _micro_kernel(target: Target) -> MicroKernel:
    return intrinsics.micro_kernels(target, "float32")[0]


def _knobs(spec: Spec, target: Target) -> list[Knob]:
    kernel = _micro_kernel(target)
    return [
        Knob("tile_rows", (2, 3, 4, 5, 6, 8, 12), kernel.rows),
        Knob("tile_columns", (8, 16, 32, 64), kernel.columns),
        Knob("unroll", (1, 2, 4, 8), 4),
        Knob("prefetch_level", (0, 1, 2), 2, "decode"),
    ]


def _conflict(spec: Spec, target: Target, config: Config) -> str:
    shape = int(config["tile_rows"]), int(config["tile_columns"])
    return register_conflict(_micro_kernel(target), *shape)


SPACE = Space(_knobs, _conflict)


def _pieces(length: int, size: int) -> Iterator[tuple[Expr, int]]:
    """Generate a body for the whole pieces of a length, and one for the rest: start and size."""
    whole = length // size * size
    if whole:
        with ir.loop(0, whole, size) as start:
            yield start, size
    if whole < length:
        yield whole, length - whole


class Products:
    """Of one head. `columns` is the value dimension, padded to whole panels.

    Keys are transposed, as [key_dim, JOURNAL_TOKENS], and updates are [tokens, columns].
    `upcoming` is the next state's address, or 0: `read` fetches half of it and `fold` the rest.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._kernel = context, _micro_kernel(context.target)
        self._instruction = self._kernel.instruction
        self._key_dim = context.spec["key_dim"]
        self.columns = ir.round_up(context.spec["value_dim"], PANEL)
        self.result_stride = self.columns + JOURNAL_TOKENS
        context.micro_kernel = self._kernel.name

    def _in_state(self, state: Pointer, top: Expr, left: Expr) -> Callable[[int, int], Pointer]:
        """Addresses a tile of S, for `Tile.load` and `Tile.store`."""
        panel = self._key_dim * PANEL
        corner = (state + (left // PANEL * panel + top * PANEL + left % PANEL)).fixed()
        return lambda row, column: corner + (column // PANEL * panel + row * PANEL + column % PANEL)

    def _operand(self, at: Callable[[int, int], Pointer], width: int, stride: int) -> list[Columns]:
        return [Columns(at(0, each), stride) for each in range(0, width, self._instruction.columns)]

    def transpose(self, rows: Pointer, start: Expr, stop: Expr, keys: Pointer) -> None:
        """Rows from `start` to `stop`, and their neighbours up to a multiple of 8."""
        size, key_dim = _TRANSPOSED_TOKENS, self._key_dim
        # Each shuffle stays within 128 bits, where every vector unit has it as one instruction.
        low = [0, 8, 1, 9, 4, 12, 5, 13]
        low_pairs = [0, 1, 8, 9, 4, 5, 12, 13]
        with ir.loop(start // size * size, stop, size) as token, ir.loop(0, key_dim, 4) as dim:
            source = (rows + (token * key_dim + dim)).fixed()
            target = (keys + (dim * JOURNAL_TOKENS + token)).fixed()
            quarters = [source.load(each * key_dim, 4) for each in range(size)]
            a, b, c, d = (ir.concat(quarters[each::4]) for each in range(4))
            for half in range(2):
                order = [lane + 2 * half for lane in low]
                mixed = [ir.let(ir.pick(pair, order)) for pair in ([a, b], [c, d])]
                for nth in range(2):
                    row = ir.pick(mixed, (lane + 2 * nth for lane in low_pairs))
                    target.store((2 * half + nth) * JOURNAL_TOKENS, row)

    def read(
        self,
        rows: Pointer,
        count: Expr,
        state: Pointer,
        keys: Pointer,
        tokens: Expr,
        results: Pointer,
        upcoming: Expr,
    ) -> None:
        """Each of `count` rows times S, and then times the keys of `tokens` tokens."""
        context, key_dim = self._context, self._key_dim
        tile_shape = context.knob("tile_rows"), context.knob("tile_columns")
        shapes, unroll = TileRows(self._kernel, *tile_shape), context.knob("unroll")
        level = context.knob("prefetch_level")
        with shapes.each(count, shapes.count(count)) as (turn, top, height):
            stride = ir.let(ir.select((turn == 0) & (upcoming != 0), CACHE_LINE // 2, 0))
            for shape in shapes.dispatch(height, "read"):
                first = (rows + top * key_dim).fixed()
                a = [first + row * key_dim for row in range(shape.rows)]
                place = (results + top * self.result_stride).fixed()

                def multiply(
                    b: Sequence[Columns],
                    left: Expr,
                    prefetch: Prefetch | None = None,
                    a: Sequence[Pointer] = a,
                    place: Pointer = place,
                ) -> None:
                    tile = Tile(self._instruction, len(a), len(b) * self._instruction.columns)
                    tile.clear()
                    tile.accumulate(a, b, key_dim, unroll, prefetch)
                    tile.store(rows_of(place + left, self.result_stride))

                for left, width in _pieces(self.columns, shape.columns):
                    ahead = [ir.let(upcoming + 2 * key_dim * left)]
                    prefetch = Prefetch(ahead, 4 * width, stride, 4 - level) if level else None
                    b = self._operand(self._in_state(state, 0, left), width, PANEL)
                    multiply(b, left, prefetch)
                width = min(shape.columns, PANEL if shape.rows > 2 else JOURNAL_TOKENS)
                with ir.loop(0, tokens, width) as left:
                    b = self._operand(rows_of(keys + left, 0), width, JOURNAL_TOKENS)
                    multiply(b, self.columns + left)

    def add(self, row: Pointer, coefficients: Pointer, updates: Pointer, tokens: Expr) -> None:
        """Add the first `tokens` updates to a row, each times its coefficient."""
        for left, width in _pieces(self.columns, _ROW_ACCUMULATORS * self._instruction.columns):
            tile, at = Tile(self._instruction, 1, width), rows_of(row + left, 0)
            tile.load(at)
            b = self._operand(rows_of(updates + left, 0), width, self.columns)
            tile.accumulate([coefficients], b, tokens, 1)
            tile.store(at)

    def _fetch_second_half(self, upcoming: Expr, start: Expr, count: int) -> None:
        """Two bytes of it for each of `count` elements of S from `start`."""
        if level := self._context.knob("prefetch_level"):
            with ir.when(upcoming != 0):
                half = Pointer(upcoming, "int16") + self.columns * self._key_dim
                for line in range(0, count, CACHE_LINE // 2):
                    half.prefetch(start + line, 4 - level)

    def fold(
        self,
        source: Pointer,
        shrink: Expr,
        keys: Pointer,
        updates: Pointer,
        tokens: Expr,
        target: Pointer,
        upcoming: Expr,
    ) -> None:
        """target = shrink source + keys updates."""
        context, lanes = self._context, self._instruction.columns
        unroll = context.knob("unroll")
        unrolled = ir.let(tokens // unroll * unroll)
        with ir.outlined("fold"):
            for left, width in _pieces(self.columns, context.knob("tile_columns")):
                for top, height in _pieces(self._key_dim, context.knob("tile_rows")):
                    done = left * self._key_dim + top * width
                    self._fetch_second_half(upcoming, done, height * width)
                    tile = Tile(self._instruction, height, width)
                    tile.load(self._in_state(source, top, left))
                    for row in range(height):
                        for block in range(width // lanes):
                            tile[row, block] = tile[row, block] * ir.splat(shrink, lanes)
                    for first, steps, each in (
                        (0, unrolled, unroll),
                        (unrolled, tokens - unrolled, 1),
                    ):
                        corner = (keys + (top * JOURNAL_TOKENS + first)).fixed()
                        a = [corner + row * JOURNAL_TOKENS for row in range(height)]
                        start = updates + (first * self.columns + left)
                        b = self._operand(rows_of(start, 0), width, self.columns)
                        tile.accumulate(a, b, steps, each)
                    tile.store(self._in_state(target, top, left))
