"""One work item of attention: QK, online softmax and PV, a tile of keys at a time.

A tile of K and V stays in L2 while each register tile of rows passes over it. Those few rows'
scores and weights stay in L1, and they stop at their own last visible key.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx

from tecore import ir
from tecore.catalog import attention as softmax
from tecore.catalog import norms
from tecore.formats.kv import GROUP
from tecore.intrinsics import Rounding, amx
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Arguments
from tecore.ir.memory import CACHE_LINE
from tecore.ir.views import View
from tecore.schedules.attention.key_tile import Groups, KeyTile
from tecore.schedules.attention.matrix_products import MatrixScores, MatrixValues
from tecore.schedules.attention.paging import Pages
from tecore.schedules.attention.plan import BatchEntry
from tecore.schedules.attention.products import STAGED_TILES, Fetching, Scores, Strip, Values
from tecore.schedules.attention.space import TILE_KEYS
from tecore.schedules.context import Context
from tecore.schedules.gemm.packing import PackedRow
from tecore.schedules.rowwise.sweeps import RowSchedule

_DECODE_TILES = 4  # with this few register tiles, an item waits for memory more than arithmetic


@dataclass(frozen=True, eq=False)
class Item:
    request: BatchEntry
    blocks: Pointer  # the request's row of the block table
    kv_head: Expr
    top: Expr  # row r is query r // group, and head r % group of this KV head's
    rows: Expr


class Range(NamedTuple):
    """The groups [start, stop) of an item whose own end at `reach`. There may be none."""

    start: Expr
    stop: Expr
    reach: Expr


class Logits(NamedTuple):
    """How scores become logits. Softmax applies a plain positive scale for free, as part of its
    `factor`. Anything else is `adjusted` in a pass of its own."""

    scale: Expr
    adjusted: Expr
    factor: Expr


class State(NamedTuple):
    """Of one row's softmax."""

    values: Pointer
    peak: Expr
    total: Expr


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
        self.context, self.call, self.pages, self.unit = context, call, pages, context.unit
        self.group, self.logits, self.fixed_keys = group, logits, fixed_keys
        self.on_amx = on_amx
        self.qk = (MatrixScores if on_amx else Scores)(context, pages)
        self.pv = (MatrixValues if on_amx else Values)(context, pages)
        taller = max(self.qk, self.pv, key=lambda product: product.instruction.rows)
        self.strips, self.row_unit = taller.shapes, amx.SIDE if on_amx else taller.instruction.rows
        # Over a narrow cache, the polynomial for float16 is still far below the cache's rounding.
        is_narrowed = context.dtype == "float32" != pages.dtype
        self.accuracy = "float16" if is_narrowed else context.dtype
        most_keys = fixed_keys or max(
            TILE_KEYS[-1] if name in context.live else context.knob(name)
            for name in ("prefill_keys", "decode_keys")
        )
        # Tiles and masks write past the last key, and masks before the first.
        slack = ir.round_up(self.qk.shapes.widest + 2 * self.unit.chunk, 2 * GROUP)
        self.score_stride = most_keys + slack + GROUP  # an odd number of cache lines
        # Weights take the place of their scores, unless the instruction interleaves rows.
        self._in_place = self.pv.instruction.rows == 1
        narrowing = 4 // ir.ITEM_BYTES[self.pv.instruction.a_dtype]
        self.weight_stride = self.score_stride * (narrowing if self._in_place else 1)
        self._strip_lanes = ir.round_up(self.strips.rows, self.unit.chunk)
        self.keys = KeyTile(call, pages, most_keys, slack, 1 + on_amx)

    @contextmanager
    def workspace(self, spare_floats: Expr) -> Iterator[Pointer]:
        """One thread's buffers, and some floats for the caller."""
        rows, a_dtype = self.context.knob("item_rows"), self.pv.instruction.a_dtype
        scores = self.strips.rows * self.score_stride
        wanted = {
            **self.qk.wanted(),
            "outputs": ("float32", rows * self.pv.out_stride),
            **dict.fromkeys(("peaks", "totals"), ("float32", rows + self._strip_lanes)),
            **dict.fromkeys(("tokens", "heads"), ("int64", rows)),
            "fades": ("float32", self._strip_lanes),
            "scores": ("float32", self.unit.chunk + scores),
            "weights": (a_dtype, scores * (not self._in_place)),
            **self.keys.wanted(),
            "spare": ("float32", spare_floats),
        }
        with ir.scratch(*wanted.values()) as pointers:
            memory = dict(zip(wanted, pointers, strict=True))
            self.outputs, self.fades = memory["outputs"], memory["fades"]
            self.peaks, self.totals = memory["peaks"], memory["totals"]
            self.tokens, self.heads = memory["tokens"], memory["heads"]
            self.scores = memory["scores"] + self.unit.chunk
            self.weights = self.scores.view(a_dtype) if self._in_place else memory["weights"]
            self.peaks.clear(rows + self._strip_lanes)  # what lay there may be denormal, and slow
            self.qk.start(memory)
            self.keys.start(memory)
            yield memory["spare"]

    def state(self, row: Expr) -> State:
        values = (self.outputs + row * self.pv.out_stride).fixed()
        return State(values, self.peaks[row], self.totals[row])

    def place(self, row: Expr) -> tuple[Expr, Expr]:
        """A row's token in the batch, and its query head."""
        return self.item.request.first_query + self.tokens[row], self.heads[row]

    def open(self, item: Item) -> tuple[Expr, Expr]:
        """Returns the range of groups of keys that the item's rows see."""
        self.item, self._unloaded = item, ir.Cell(True)
        token = ir.Cell(item.top // self.group)
        first_head = ir.let(item.kv_head * self.group)
        head = ir.Cell(first_head + item.top - token.get() * self.group)
        with ir.loop(item.rows) as row:
            self.tokens[row], self.heads[row] = token.get(), head.get()
            wraps = ir.let(head.get() + 1 == first_head + self.group)
            head.set(ir.select(wraps, first_head, head.get() + 1))
            token.add(ir.index(wraps))
        self.low, high = self._visible(0, item.rows)
        step = self.keys.step
        return ir.let(self.low // (GROUP * step) * step), ir.let(ir.ceil_div(high, GROUP))

    def run(
        self, groups: Range, next_item: Callable[[], Groups], done: Callable[[Expr], None]
    ) -> None:
        """Call `done` on each row, once it has the state of its softmax over `groups` alone.

        Where the item's groups end, a decode asks for the next item's, to fetch them.
        """
        item, keys, knob = self.item, self.keys, self.context.knob
        tiles = self.strips.count(item.rows)
        is_decode = ir.let(tiles <= (1 if self.on_amx else _DECODE_TILES))
        staged = ir.let(self.on_amx or (keys.converts_values and tiles >= STAGED_TILES))
        tuned_keys = ir.select(is_decode, knob("decode_keys"), knob("prefill_keys"))
        span = ir.let((self.fixed_keys or tuned_keys) // GROUP)
        cursor, ended = ir.Cell(groups.start), ir.Cell(False)
        tiles_ready = (
            amx.configured(tirx.min(item.rows, amx.SIDE)) if self.on_amx else nullcontext()
        )
        with tiles_ready, ir.repeat_while(tirx.Not(ended.live)):
            base = cursor.get()
            aligned = base // span * span if self.fixed_keys else base
            end = ir.let(tirx.min(aligned + span, groups.stop))
            count, opening = ir.let(end - base), ir.let(base == groups.start)
            closing = ir.let(end == groups.stop)
            upcoming = [ir.Cell(each) for each in Groups(item.kv_head, end, groups.reach - end)]
            with ir.when(tirx.all(end == groups.reach, is_decode, count > 0)):
                for cell, value in zip(upcoming, next_item(), strict=True):
                    cell.set(value)
            head, first, left = (cell.get() for cell in upcoming)
            ahead, more = Groups(head, first, ir.clamp(left, 0, span)), ir.let(left > 0)
            with ir.when(count > 0):
                keys.locate(item.blocks, self.low, Groups(item.kv_head, base, count), ahead)
                keys.hide_unused(self.low - base * GROUP, item.request.keys - base * GROUP)
                if keys.converts_values or self.on_amx:
                    with ir.when(staged):
                        keys.stage(self.unit.chunk, ir.let(tirx.all(is_decode, more)))
            # QK fetches V, and PV the next K. With many rows, V too is fetched a tile earlier.
            own_values = ir.let(tirx.all(is_decode, tirx.Not(staged)))
            lead = ir.let(ir.select(own_values, 0, count))
            fetching = Fetching(lead, tiles, ir.let(tirx.any(own_values, more)))
            with self.strips.each(item.rows, tiles) as (turn, top, height):
                with ir.when(opening):
                    self._begin(top, height)
                seen_from, seen_to = self._visible(top, height)
                first = ir.let(tirx.max(seen_from // GROUP - base, 0) // keys.step * keys.step)
                last = ir.let(tirx.min(ir.ceil_div(seen_to, GROUP), end) - base)
                strip = Strip(top, height, first, last, turn, staged, opening)
                with ir.when(first < last):
                    self.qk.compute(strip, keys, fetching, self.scores, self.score_stride)
                    with ir.outlined("softmax"):
                        ir.align_frame()
                        self._softmax(strip, ir.let((base + first) * GROUP), closing)
                    weights = self.weights, self.weight_stride
                    next_keys = Fetching(count, tiles, more)
                    self.pv.add(strip, keys, next_keys, *weights, self.outputs, self.fades)
                with ir.when(closing), ir.loop(top, top + height) as row:
                    done(row)
            self._unloaded.set(False)
            cursor.set(end)
            ended.set(closing)

    def _begin(self, top: Expr, rows: Expr) -> None:
        """A strip's rows are set up at its first tile, so that they are in L1 for that."""
        with ir.loop(top, top + rows) as row:
            self.peaks[row], self.totals[row] = softmax.NO_PEAK, 0.0
            with ir.when(self._unloaded.get()):
                self.qk.load_query(row, self._row_of(self.call.query, row))
        stride = self.pv.out_stride
        (self.outputs + top * stride).clear(ir.round_up(rows, self.row_unit) * stride)

    def _row_of(self, view: View, row: Expr) -> Pointer:
        token, head = self.place(row)
        return (view.data + (token * view.stride(0) + head * view.stride(1))).fixed()

    def _fetch_row(self, view: View, row: Expr) -> None:
        start = self._row_of(view, row)
        for at in range(0, self.pages.head_dim, CACHE_LINE // ir.ITEM_BYTES[start.dtype]):
            start.prefetch(at)

    def _visible(self, top: Expr, rows: Expr) -> tuple[Expr, Expr]:
        return self.item.request.visible(self.tokens[top], self.tokens[top + rows - 1])

    def _softmax(self, strip: Strip, first_key: Expr, closing: Expr) -> None:
        """Each pass takes all the rows, so that their chains of latencies overlap."""
        request, chunk, factor = self.item.request, self.unit.chunk, self.logits.factor
        computed = ir.let((strip.last - strip.first) * GROUP)
        length = ir.let(ir.round_up(computed, chunk))

        @contextmanager
        def each_row() -> Iterator[tuple[Expr, Expr, Pointer]]:
            with ir.loop(strip.rows) as nth:
                yield nth, ir.let(strip.top + nth), (self.scores + nth * self.score_stride).fixed()

        with ir.when(self.logits.adjusted, rare=True), each_row() as (_, row, scores):
            distance = first_key - request.position(self.tokens[row])
            self._adjust(scores, length, self.heads[row], distance)
        # Given the last row first, this is what all the rows see.
        low, high = request.visible(self.tokens[strip.top + strip.rows - 1], self.tokens[strip.top])
        hidden = ir.splat(float("-inf"), chunk)
        with ir.when(tirx.min(high - first_key, computed) < length), each_row() as (_, row, scores):
            _, high = request.visible(self.tokens[row], self.tokens[row])
            with ir.loop(ir.clamp(high - first_key, 0, computed), length, chunk) as at:
                scores.store(at, hidden)
        with ir.when(low > first_key), each_row() as (_, row, scores):
            low, _ = request.visible(self.tokens[row], self.tokens[row])
            before = ir.let(ir.clamp(low - first_key, 0, length))
            with ir.loop(0, before, chunk) as back:
                scores.store(before - back - chunk, hidden)

        self.fades.store(0, ir.splat(softmax.NO_PEAK, self._strip_lanes))
        with each_row() as (nth, _, scores):
            schedule = RowSchedule(self.unit, length, multiple=chunk)
            (self.fades[nth],) = schedule.run(softmax.tile_peak(schedule.input(scores, "scores")))
        schedule = RowSchedule(self.unit, self._strip_lanes, multiple=self._strip_lanes)
        places = (self.peaks + strip.top).fixed(), self.fades
        raised = softmax.raised(*map(schedule.input, places), factor)
        for result, place in zip(raised, places, strict=True):
            schedule.output(result, place)
        schedule.run()

        with each_row() as (nth, row, scores):
            with ir.when(strip.opening, rare=True):
                self._fetch_row(self.call.query, tirx.min(row + strip.rows, self.item.rows - 1))
            with ir.when(closing, rare=True):
                self._fetch_row(self.call.output, row)
            schedule = RowSchedule(self.unit, length, multiple=chunk)
            given = schedule.input(scores, "scores")
            weights, total = softmax.weights(given, self.peaks[row], factor, self.accuracy)
            if self.pages.format.own_scales:
                scales = (self.keys.value_scales + strip.first * GROUP).fixed()
                weights = norms.weighted(weights, schedule.input(scales, "value_scales"))
            packed = PackedRow.at(self.weights, self.pv.instruction, self.weight_stride, nth)
            schedule.output(norms.converted(weights, packed.dtype), packed, Rounding.MAY_FLUSH)
            (added,) = schedule.run(total)
            self.totals[row] = self.totals[row] * self.fades[nth] + added

    def _adjust(self, scores: Pointer, length: Expr, head: Expr, distance: Expr) -> None:
        call, slope, scale = self.call, ir.Cell(0.0), self.logits.scale
        with ir.when(call.alibi_slopes.present):
            slope.set(call.alibi_slopes.data[head])
        for capped in ir.switch(call.softcap != 0.0):
            schedule = RowSchedule(self.unit, length, multiple=self.unit.chunk)
            cap, start = call.softcap if capped else None, ir.let(distance)
            logits = softmax.logits(schedule.input(scores), scale, cap, slope.get(), start)
            schedule.output(logits, scores)
            schedule.run()
