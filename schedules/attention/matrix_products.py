"""QK and PV on AMX, for strips of up to 32 rows.

A group of K is whole tiles as it lies. A tile of V is 32 keys deep, so V is staged, and strips
start on a pair of groups.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tvm import tirx

from tecore import ir
from tecore.catalog import attention as softmax
from tecore.formats.kv import GROUP
from tecore.intrinsics import MicroKernel
from tecore.intrinsics.amx import ROW_BYTES, SIDE
from tecore.ir import Expr, Pointer
from tecore.ir.memory import CACHE_LINE
from tecore.schedules.attention.item_rows import ItemRows
from tecore.schedules.attention.key_tile import KeyTile
from tecore.schedules.attention.paging import Pages
from tecore.schedules.attention.products import Fetching, Scores, Strip, StripMemory, Values
from tecore.schedules.context import Context
from tecore.schedules.gemm.matrix_tiles import MatrixTile
from tecore.schedules.gemm.tile_shapes import TileRows
from tecore.schedules.rowwise.sweeps import RowSchedule

PAIR = 2 * GROUP
_TILE_BYTES = SIDE * ROW_BYTES
_FETCHED_LINES = 4  # in one go


def _strips(kernel: MicroKernel) -> TileRows:
    instruction = replace(kernel.instruction, rows=SIDE)
    return TileRows(replace(kernel, instruction=instruction), 2 * SIDE, 4 * SIDE)


def _each_height(strip: Strip, name: str) -> Iterator[tuple[int, int]]:
    """The tiles of results: how many down, and how many across."""
    for paired in ir.switch(strip.rows > SIDE):
        with ir.outlined(f"amx_{name}_{(1 + paired) * SIDE}"):
            yield (2, 2) if paired else (1, 4)


class _Share:
    """What one strip fetches of each `size` bytes that are to come."""

    def __init__(self, strip: Strip, fetching: Fetching, size: int) -> None:
        most = size // (_FETCHED_LINES * CACHE_LINE)
        sharers = ir.select(fetching.sharers >= most, most, tirx.min(fetching.sharers, 2))
        has_turn = tirx.all(fetching.active, strip.turn < sharers)
        self._size = ir.let(ir.select(has_turn, size // sharers, 0))
        self._first = ir.let(strip.turn * self._size)

    def fetch(self, address: Expr) -> None:
        start = Pointer(ir.let(address + self._first), "uint8")
        with ir.loop(0, self._size, _FETCHED_LINES * CACHE_LINE) as at:
            for line in range(_FETCHED_LINES):
                start.prefetch(at + line * CACHE_LINE, locality=2)


class MatrixScores(Scores):
    def __init__(self, context: Context, pages: Pages) -> None:
        super().__init__(context, pages)
        self.shapes = _strips(pages.key_kernel)

    def compute(self, strip: Strip, keys: KeyTile, fetching: Fetching, memory: StripMemory) -> None:
        depth = ROW_BYTES // ir.ITEM_BYTES[self.instruction.a_dtype]
        stored_bytes = GROUP * depth * self.pages.item_bytes
        row_bytes = self.head_dim // depth * ROW_BYTES

        def multiply(tile: MatrixTile, group: Expr, share: _Share) -> None:
            queries = (self._queries + strip.top * self.head_dim).fixed().view("uint8")
            own = [keys.keys(group + j, keys.converts_keys).fixed() for j in range(tile.width)]
            ahead = [keys.key_table[group + j + fetching.lead] for j in range(tile.width)]
            tile.clear()
            with ir.loop(self.head_dim // depth) as step:

                def rows(i: int) -> Pointer:
                    return queries + (step * ROW_BYTES + i * SIDE * row_bytes)

                def columns(j: int) -> Pointer:
                    share.fetch(ahead[j] + step * stored_bytes)
                    return own[j].view("uint8") + step * _TILE_BYTES

                tile.step(rows, row_bytes, columns, ROW_BYTES)
            tile.store(memory.scores + (group - strip.first) * GROUP, memory.score_stride)

        name = "amx-tdpbsud" if self._integer else "amx-tdpbf16ps"
        for height, width in _each_height(strip, "qk"):
            share = _Share(strip, fetching, stored_bytes)
            with ir.loop(strip.first, strip.last, width) as group:
                multiply(MatrixTile(name, height, width), group, share)
        if self._integer:
            with ir.outlined("dequantise"):
                self._dequantise(strip, keys, memory)

    def _dequantise(self, strip: Strip, keys: KeyTile, memory: StripMemory) -> None:
        length = ir.let(ir.round_up((strip.last - strip.first) * GROUP, PAIR))
        key_scales = (keys.key_scales + strip.first * GROUP).fixed()
        with ir.loop(strip.rows) as nth:
            row, place = (
                ir.let(strip.top + nth),
                (memory.scores + nth * memory.score_stride).fixed(),
            )
            schedule = RowSchedule(self.context.unit, length, multiple=PAIR)
            sums, of_keys = schedule.input(place.view("int32")), schedule.input(key_scales)
            of_row = self._scales[row], self._biases[row]
            schedule.output(softmax.dequantised(sums, *of_row, of_keys), place)
            schedule.run()


class MatrixValues(Values):
    def __init__(self, context: Context, pages: Pages) -> None:
        super().__init__(context, pages)
        self.shapes = _strips(pages.value_kernel)

    def add(
        self, strip: Strip, keys: KeyTile, fetching: Fetching, memory: StripMemory, item: ItemRows
    ) -> None:
        head_dim, stored_bytes = self.head_dim, PAIR * SIDE * self.pages.item_bytes
        corrections, stride = memory.corrections, memory.weight_stride
        rows = (item.sums + strip.top * item.stride).fixed()
        with (
            ir.loop(ir.select(strip.opening, 0, strip.rows)) as nth,
            ir.when(corrections[nth] != 1.0),
        ):
            row = (rows + nth * item.stride).fixed()
            schedule = RowSchedule(self.context.unit, head_dim, multiple=head_dim)
            schedule.output(softmax.scaled(schedule.input(row), corrections[nth]), row)
            schedule.run()

        def add_dims(tile: MatrixTile, left: Expr, share: _Share) -> None:
            tile.load(rows + left, item.stride)
            with ir.loop(strip.first, strip.last, 2) as group:

                def columns(j: int) -> Pointer:
                    ahead = keys.value_fetch_table[group + j % 2 + fetching.lead]
                    share.fetch(ahead + (left // PAIR + j // 2) * stored_bytes)
                    return keys.values(group, left + j * SIDE, SIDE, staged=True)

                of_pair = memory.weights + (group - strip.first) * GROUP
                tile.step(lambda i: of_pair + i * SIDE * stride, 2 * stride, columns, ROW_BYTES)
            tile.store(rows + left, item.stride)

        for height, width in _each_height(strip, "pv"):
            share, whole = _Share(strip, fetching, stored_bytes), head_dim // (width * SIDE)
            with ir.loop(whole) as block:
                add_dims(MatrixTile("amx-tdpbf16ps", height, width), block * width * SIDE, share)
            if rest := head_dim // SIDE % width:
                add_dims(MatrixTile("amx-tdpbf16ps", height, rest), whole * width * SIDE, share)
