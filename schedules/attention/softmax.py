"""From one strip's scores to its weights. Each pass takes all of the strip's rows, so that their
chains of latencies overlap."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx

from tecore import ir
from tecore.catalog import attention as maths
from tecore.catalog import norms
from tecore.formats.kv import GROUP
from tecore.intrinsics import Rounding
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Arguments
from tecore.schedules.attention.item_rows import ItemRows
from tecore.schedules.attention.key_tile import KeyTile
from tecore.schedules.attention.products import Strip, StripMemory
from tecore.schedules.attention.scoring import Keys, ScoreFunction
from tecore.schedules.context import Context
from tecore.schedules.gemm.packing import PackedRow
from tecore.schedules.rowwise.sweeps import RowSchedule


class Logits(NamedTuple):
    """How scores become logits. Softmax applies a plain positive scale for free, as part of its
    `factor`. Otherwise the scores are `adjusted`: each of `functions` sweeps them in turn, if its
    condition holds, and the first to do so scales them."""

    scale: Expr
    functions: Sequence[tuple[Expr, ScoreFunction]]
    adjusted: Expr
    factor: Expr


@dataclass(frozen=True, eq=False)
class Softmax:
    context: Context
    call: Arguments
    logits: Logits
    rows: ItemRows
    keys: KeyTile
    memory: StripMemory
    strip: Strip

    def run(self, first_key: Expr) -> None:
        computed = ir.let((self.strip.last - self.strip.first) * GROUP)
        length = ir.let(ir.round_up(computed, self.context.unit.chunk))
        with ir.when(self.logits.adjusted, rare=True):
            self._adjust(first_key, length)
        self._mask(first_key, computed, length)
        with ir.when(self.rows.item.isolated, rare=True):
            self.keys.hide_masked(self.memory.scores, self.strip.first, length)
        self._raise_peaks(length)
        self._weigh(length)

    @contextmanager
    def _each_row(self) -> Iterator[tuple[Expr, Expr, Pointer]]:
        """Its place in the strip and in the item, and its scores."""
        with ir.loop(self.strip.rows) as nth:
            scores = self.memory.scores + nth * self.memory.score_stride
            yield nth, ir.let(self.strip.top + nth), scores.fixed()

    def _schedule(self, length: Expr) -> RowSchedule:
        return RowSchedule(self.context.unit, length, multiple=self.context.unit.chunk)

    def _adjust(self, first_key: Expr, length: Expr) -> None:
        rows, scale = self.rows, ir.Cell(self.logits.scale)
        for applies, function in self.logits.functions:
            with ir.when(applies):
                with self._each_row() as (_, row, scores):
                    keys = Keys(rows.heads[row], rows.position(row), first_key, length)
                    function.apply(keys, scores, scale.get())
                scale.set(1.0)

    def _mask(self, first_key: Expr, computed: Expr, length: Expr) -> None:
        chunk = self.context.unit.chunk
        hidden = ir.splat(float("-inf"), chunk)
        low, high = self.rows.seen_by_all(self.strip.top, self.strip.rows)
        ends_early = tirx.min(high - first_key, computed) < length
        with ir.when(ends_early), self._each_row() as (_, row, scores):
            _, high = self.rows.seen_by_all(row, 1)
            with ir.loop(ir.clamp(high - first_key, 0, computed), length, chunk) as at:
                scores.store(at, hidden)
        with ir.when(low > first_key), self._each_row() as (_, row, scores):
            low, _ = self.rows.seen_by_all(row, 1)
            before = ir.let(ir.clamp(low - first_key, 0, length))
            with ir.loop(0, before, chunk) as back:
                scores.store(before - back - chunk, hidden)

    def _raise_peaks(self, length: Expr) -> None:
        """`corrections` first holds the tile's peaks. Its spare lanes change no later row."""
        corrections, lanes = self.memory.corrections, self.memory.lanes
        corrections.store(0, ir.splat(maths.NO_PEAK, lanes))
        with self._each_row() as (nth, _, scores):
            schedule = self._schedule(length)
            (corrections[nth],) = schedule.run(maths.tile_peak(schedule.input(scores, "scores")))
        schedule, places = (
            self._schedule(lanes),
            ((self.rows.peaks + self.strip.top).fixed(), corrections),
        )
        peaks, tile_peaks = map(schedule.input, places)
        results = maths.raised(peaks, tile_peaks, self.logits.factor)
        for result, place in zip(results, places, strict=True):
            schedule.output(result, place)
        schedule.run()

    def _weigh(self, length: Expr) -> None:
        strip, rows, memory, pages = self.strip, self.rows, self.memory, self.keys.pages
        # Over a narrow cache, the polynomial for float16 is still far below the cache's rounding.
        is_narrowed = self.context.dtype == "float32" != pages.rows.format.storage
        accuracy = "float16" if is_narrowed else self.context.dtype
        with self._each_row() as (nth, row, scores):
            with ir.when(strip.opening, rare=True):
                following = tirx.min(row + strip.rows, rows.item.rows - 1)
                rows.fetch(self.call.query, following, pages.key_dim)
            with ir.when(strip.closing, rare=True):
                rows.fetch(self.call.output, row, pages.value_dim)
            schedule = self._schedule(length)
            given = schedule.input(scores, "scores")
            weights, total = maths.weights(given, rows.peaks[row], self.logits.factor, accuracy)
            if pages.format.own_scales:
                scales = (self.keys.value_scales + strip.first * GROUP).fixed()
                weights = norms.weighted(weights, schedule.input(scales, "value_scales"))
            instruction = pages.value_kernel.instruction
            packed = PackedRow.at(memory.weights, instruction, memory.weight_stride, nth)
            schedule.output(norms.converted(weights, packed.dtype), packed, Rounding.MAY_FLUSH)
            (added,) = schedule.run(total)
            rows.totals[row] = rows.totals[row] * memory.corrections[nth] + added
