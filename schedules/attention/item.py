"""One work item of attention: QK, online softmax and PV, a tile of keys at a time.

A tile of K and V stays in L2 while each strip of rows passes over it. A strip's scores and weights
stay in L1, and stop at its own last visible key. Its queries are loaded at its first tile and its
results stored at its last, while they too are in L1.

A masked value has a weight of zero, which does not stop NaN or infinity. Those reach every row of
their strip, so its first row shows them, and the item is then `tainted`: its rows must run again,
each isolated.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from tvm import tirx

from tecore import ir
from tecore.formats.kv import GROUP
from tecore.intrinsics import amx
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Arguments
from tecore.schedules.attention.item_rows import Item, ItemRows
from tecore.schedules.attention.key_tile import Groups, KeyTile
from tecore.schedules.attention.matrix_products import MatrixScores, MatrixValues
from tecore.schedules.attention.paging import Pages
from tecore.schedules.attention.products import (
    STAGED_TILES,
    Fetching,
    Scores,
    Strip,
    StripMemory,
    Values,
)
from tecore.schedules.attention.scoring import Keys
from tecore.schedules.attention.softmax import Logits, Softmax
from tecore.schedules.attention.space import TILE_KEYS
from tecore.schedules.context import Context

_DECODE_TILES = 4  # with this few register tiles, an item waits for memory more than arithmetic


class Range(NamedTuple):
    """The groups [start, stop) of an item whose own end at `reach`. There may be none."""

    start: Expr
    stop: Expr
    reach: Expr


class ItemSchedule:
    """With `fixed_keys`, every tile of keys starts on a multiple of that."""

    def __init__(
        self,
        context: Context,
        call: Arguments,
        pages: Pages,
        group: Expr,
        logits: Logits,
        fixed_keys: int,
        on_amx: bool,
    ) -> None:
        self.context, self.call, self.logits = context, call, logits
        self._masking = next((f for _, f in logits.functions if f.traced.mask is not None), None)
        self.fixed_keys, self.on_amx, chunk = fixed_keys, on_amx, context.unit.chunk
        self.qk = (MatrixScores if on_amx else Scores)(context, pages)
        self.pv = (MatrixValues if on_amx else Values)(context, pages)
        self.strips = max(self.qk.shapes, self.pv.shapes, key=lambda shapes: shapes.unit)
        most_keys = fixed_keys or max(
            TILE_KEYS[-1] if name in context.live else context.knob(name)
            for name in ("prefill_keys", "decode_keys")
        )
        # Tiles and masks write past the last key.
        slack = ir.round_up(self.qk.shapes.widest + 2 * chunk, 2 * GROUP)
        self.keys = KeyTile(context.unit, call, pages, most_keys, slack, 1 + on_amx)
        self.memory = StripMemory(self.pv.instruction, self.strips.rows, most_keys + slack, chunk)
        self.rows = ItemRows(context.knob("item_rows"), self.memory.lanes, pages.value_dim, group)

    @contextmanager
    def workspace(self, spare_floats: Expr) -> Iterator[Pointer]:
        """One thread's buffers, and some floats for the caller."""
        parts = self.qk, self.rows, self.memory, self.keys
        wanted = {name: array for part in parts for name, array in part.wanted().items()}
        with ir.scratch(*wanted.values(), ("float32", spare_floats)) as (*pointers, spare):
            for part in parts:
                part.start(dict(zip(wanted, pointers, strict=True)))
            yield spare

    def groups_seen(self, low: Expr, high: Expr) -> tuple[Expr, Expr]:
        """The range of groups to run, for the keys [low, high)."""
        step = self.keys.step
        return ir.let(low // (GROUP * step) * step), ir.let(ir.ceil_div(high, GROUP))

    def open(self, item: Item) -> None:
        self.rows.open(item)
        self._unloaded, self.tainted = ir.Cell(True), ir.Cell(False)
        self._low, _ = self.rows.seen_by_any(0, item.rows)

    def run(
        self, groups: Range, next_item: Callable[[], Groups], done: Callable[[Expr], None]
    ) -> None:
        """Call `done` on each row, once it has the state of its softmax over `groups` alone.

        Where the item's groups end, a decode asks for the next item's, to fetch them.
        """
        item, keys, knob = self.rows.item, self.keys, self.context.knob
        tiles = self.strips.count(item.rows)
        is_decode = ir.let(tiles <= (1 if self.on_amx else _DECODE_TILES))
        worth_staging = ir.let(self.on_amx or (keys.stages_values and tiles >= STAGED_TILES))
        tuned_keys = ir.select(is_decode, knob("decode_keys"), knob("prefill_keys"))
        span = ir.let((self.fixed_keys or tuned_keys) // GROUP)
        cursor, ended = ir.Cell(groups.start), ir.Cell(False)
        unit = amx.configured(tirx.min(item.rows, amx.SIDE)) if self.on_amx else nullcontext()
        with unit, ir.repeat_while(tirx.Not(ended.live)):
            base = cursor.get()
            aligned = base // span * span if self.fixed_keys else base
            end = ir.let(tirx.min(aligned + span, groups.stop))
            count = ir.let(end - base)
            opening, closing = ir.let(base == groups.start), ir.let(end == groups.stop)
            upcoming = [ir.Cell(each) for each in Groups(item.kv_head, end, groups.reach - end)]
            looks_ahead = tirx.all(is_decode, count > 0, tirx.Not(item.isolated))
            with ir.when(tirx.all(end == groups.reach, looks_ahead)):
                for cell, value in zip(upcoming, next_item(), strict=True):
                    cell.set(value)
            head, first, left = (cell.get() for cell in upcoming)
            ahead, more = Groups(head, first, ir.clamp(left, 0, span)), ir.let(left > 0)
            stages = ir.Cell(worth_staging)
            shown_from, shown_to = self._unmasked(0, item.rows, base, 0, count, any_will_do=True)
            shown = ir.let(shown_from < shown_to)
            with ir.when(shown):
                keys.locate(item.blocks, self._low, Groups(item.kv_head, base, count), ahead)
                keys.hide_unused(self._low - base * GROUP, item.request.keys - base * GROUP)
                self._stage(stages, ir.let(tirx.all(is_decode, more)))
            staged = stages.get()
            # In registers, QK fetches V and PV the next K. With many rows, on AMX, or where the
            # tile has been laid out already, only the next tile is fetched.
            in_place = not keys.pages.rows.latent
            own_values = ir.let(tirx.all(is_decode, tirx.Not(staged), in_place))
            lead = ir.let(ir.select(own_values, 0, count))
            for_qk = Fetching(lead, tiles, ir.let(tirx.any(own_values, more)))
            with self.strips.each(item.rows, tiles) as (turn, top, height):
                with ir.when(opening):
                    self._begin(top, height)
                seen_from, seen_to = self.rows.seen_by_any(top, height)
                first = ir.let(tirx.max(seen_from // GROUP - base, 0) // keys.step * keys.step)
                last = ir.select(shown, tirx.min(ir.ceil_div(seen_to, GROUP), end) - base, 0)
                first, last = self._unmasked(top, height, base, first, ir.let(last))
                strip = Strip(top, height, first, last, turn, staged, opening, closing)
                with ir.when(first < last):
                    self._add(strip, base, for_qk, Fetching(count, tiles, more))
                with ir.when(closing):
                    with ir.when(tirx.Not(self.rows.is_finite(top)), rare=True):
                        self.tainted.set(True)
                    with ir.loop(top, top + height) as row:
                        done(row)
            self._unloaded.set(False)
            cursor.set(end)
            ended.set(closing)

    def _unmasked(
        self, top: Expr, count: Expr, base: Expr, first: Expr, last: Expr, any_will_do: bool = False
    ) -> tuple[Expr, Expr]:
        """The tile's groups [first, last), without those at either end that a score function masks
        for all of some rows. With `any_will_do`, it tells only whether some are left."""
        if (function := self._masking) is None:
            return first, last
        rows, step, last = self.rows, self.keys.step, ir.let(tirx.max(last, first))
        low, high = ir.Cell(last), ir.Cell(first)
        with ir.when(first < last), ir.outlined("unmasked"):
            ir.align_frame()
            length = ir.let(ir.round_up((last - first) * GROUP, self.context.unit.chunk))
            cursor = ir.Cell(top)
            whole = tirx.all(low.live == first, high.live == last)
            settled = low.live < high.live if any_will_do else whole
            with ir.repeat_while(tirx.all(cursor.live < top + count, tirx.Not(settled))):
                row = cursor.get()
                is_new = tirx.any(row == top, rows.tokens[row] != rows.tokens[tirx.max(row - 1, 0)])
                with ir.when(function.masks_by_head or is_new):
                    keys = Keys(rows.heads[row], rows.position(row), (base + first) * GROUP, length)
                    start, stop = function.unmasked(keys)
                    low.set(tirx.min(low.live, first + start // (GROUP * step) * step))
                    high.set(ir.clamp(first + ir.ceil_div(stop, GROUP), high.live, last))
                cursor.add(1)
        return low.get(), high.get()

    def _stage(self, stages: ir.Cell, fetches: Expr) -> None:
        """Stage the tile if `stages` says so, or if it must be, and then say so there."""
        keys, ordinary = self.keys, stages.get()
        if keys.pages.format.widens:
            widened = keys.has_widened_rows()
            ordinary = tirx.all(ordinary, tirx.Not(widened))
            with ir.when(widened, rare=True):
                keys.stage_widened()
                stages.set(True)
        if keys.stages_values:
            with ir.when(ordinary):
                keys.stage(fetches)

    def _begin(self, top: Expr, count: Expr) -> None:
        with ir.when(self._unloaded.get()), ir.loop(top, top + count) as row:
            self.qk.load_query(row, self.rows.within(self.call.query, row))
        self.rows.reset(top, count, self.strips.unit)

    def _add(self, strip: Strip, base: Expr, for_qk: Fetching, for_pv: Fetching) -> None:
        rows, keys, memory = self.rows, self.keys, self.memory
        self.qk.compute(strip, keys, for_qk, memory)
        with ir.outlined("softmax"):
            ir.align_frame()
            softmax = Softmax(self.context, self.call, self.logits, rows, keys, memory, strip)
            softmax.run(ir.let((base + strip.first) * GROUP))
        self.pv.add(strip, keys, for_pv, memory, rows)
