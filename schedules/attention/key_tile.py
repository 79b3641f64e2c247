"""One tile of a request's keys and values: where its groups lie, and what must be made ready.

Elements that the instruction cannot take as they are stored are converted in registers for a few
rows. For more, the tile is `staged`: converted once, into scratch memory. So is a tile with a
widened row of "scaled16", whatever the rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from tvm import tirx

from tecore import ir
from tecore.formats.kv import GROUP
from tecore.intrinsics import VectorUnit
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Arguments
from tecore.ir.memory import CACHE_LINE
from tecore.schedules.attention import layout, levels, scaled
from tecore.schedules.attention.encoding import Codec
from tecore.schedules.attention.paging import Pages

_OPENING_LINES = 4
_ALL_KEPT = (1 << GROUP) - 1


class Groups(NamedTuple):
    """Consecutive groups of one KV head of a request."""

    head: Expr
    first: Expr
    count: Expr


class Upcoming(NamedTuple):
    """Where the groups lie that a product fetches, and how much there is to fetch of each."""

    table: Pointer
    group_bytes: int


class KeyTile:
    """Its groups are numbered from 0. Products may run `slack` keys past the last.

    Strips start on a multiple of `step` groups. A staged panel of V runs through the whole tile, so
    that PV reads it as one stream.
    """

    def __init__(
        self, unit: VectorUnit, call: Arguments, pages: Pages, most_keys: int, slack: int, step: int
    ) -> None:
        self.call, self.pages, self._most_keys, self._slack = call, pages, most_keys, slack
        self._unit, self.step = unit, step
        self.operand_dtype = pages.value_kernel.instruction.b_dtype
        self.converts_values = self.operand_dtype != pages.dtype
        self.converts_keys = self.converts_values and not pages.format.integer
        self.stages_values = self.converts_values or step > 1
        self._key_size = GROUP * pages.key_dim
        self._staged_span = most_keys + GROUP  # the extra group keeps panels apart in L1

    def wanted(self) -> dict[str, tuple[str, Expr]]:
        pages, keys, latent = self.pages, self._most_keys, self.pages.rows.latent
        table = "int64", (2 * keys + self._slack) // GROUP
        scales = "float32", (keys + self._slack) * pages.format.own_scales
        staged_values = self._staged_span * pages.value_dim
        return {
            **dict.fromkeys(("key_table", "value_table", "value_fetch_table"), table),
            **dict.fromkeys(("key_scales", "value_scales"), scales),
            "copies": (pages.dtype, ir.round_up(keys, pages.value_span) * pages.value_dim),
            "latent_keys": (pages.dtype, keys * pages.key_dim * latent),
            "latent_rows": (pages.dtype, self._key_size * latent),
            "staged_keys": (self.operand_dtype, keys * pages.key_dim * self.converts_keys),
            "staged_values": (self.operand_dtype, staged_values * self.stages_values),
        }

    def start(self, memory: dict[str, Pointer]) -> None:
        self._memory = memory
        self.key_table, self.value_table = memory["key_table"], memory["value_table"]
        self.value_fetch_table = memory["value_fetch_table"]
        # A latent cache's rows are all listed as values.
        rows, item_bytes = self.pages.rows, ir.ITEM_BYTES[self.pages.rows.format.storage]
        lengths = (0, rows.lengths[0]) if rows.latent else (rows.key_dim, rows.value_dim)
        self.upcoming_keys = Upcoming(self.key_table, GROUP * lengths[0] * item_bytes)
        self.upcoming_values = Upcoming(self.value_fetch_table, GROUP * lengths[1] * item_bytes)
        self.key_scales, self.value_scales = memory["key_scales"], memory["value_scales"]
        if self.pages.format.own_scales:  # what lay there may be denormal, which is slow
            self.key_scales.clear(self._most_keys + self._slack)
            self.value_scales.clear(self._most_keys + self._slack)

    def keys(self, group: Expr, staged: bool) -> Pointer:
        if staged or self.pages.rows.latent:
            start = self._memory["staged_keys" if staged else "latent_keys"]
            return start + tirx.min(group, self.count - 1) * self._key_size
        return Pointer(self.key_table[group], self.pages.dtype)

    def values(self, group: Expr, dim: Expr, width: int, staged: bool) -> Pointer:
        """A group's part of the panel of V that has `width` dimensions from `dim`."""
        if staged:
            return self._memory["staged_values"] + (dim * self._staged_span + group * GROUP * width)
        return self._stored_values(group) + dim * self.pages.value_span

    def _stored_values(self, group: Expr) -> Pointer:
        return Pointer(self.value_table[group], self.pages.dtype)

    def _panels(self, group: Expr) -> Iterator[tuple[Expr, int, Pointer, Pointer]]:
        """Loop over a group of V: each panel's first dimension and width, where it lies, and where
        it is staged."""
        for first, last, width in self.pages.value_panels():
            with ir.loop(first, last, width) as dim:
                stored, staged = (self.values(group, dim, width, each) for each in (False, True))
                yield dim, width, stored.fixed(), staged.fixed()

    def _copy_of(self, group: Expr) -> Pointer:
        """Room for a group of V, laid out as the cache is."""
        pages, token = self.pages, ir.let(group * GROUP % self.pages.value_span)
        start = (group * GROUP - token) * pages.value_dim + pages.value_group(token)
        return (self._memory["copies"] + start).fixed()

    def locate(self, blocks: Pointer, low: Expr, own: Groups, upcoming: Groups) -> None:
        """List the tile's groups, and after them those that are to be fetched meanwhile.

        A whole step may start before the key `low`, in a block that the request no longer has.
        """
        pages, count = self.pages, own.count
        self.count, listed = count, ir.let(count + upcoming.count)
        entry, token = ir.Cell(0), ir.Cell(0)
        first_entry = ir.let(low // pages.block_size if self.step > 1 else 0)
        with ir.loop(listed) as group:
            head = ir.let(ir.select(group < count, own.head, upcoming.head))
            with ir.when(tirx.any(group == 0, group == count), rare=True):
                key = ir.let(ir.select(group == 0, own.first, upcoming.first) * GROUP)
                entry.set(key // pages.block_size)
                token.set(key - entry.live * pages.block_size)
            block, at = ir.index(blocks[tirx.max(entry.get(), first_entry)]), token.get()
            self._list(group, block, head, at)
            wraps = at + GROUP == pages.block_size
            token.set(ir.select(wraps, 0, at + GROUP))
            entry.add(ir.index(wraps))
        reach = ir.select(listed > count, tirx.max(listed, 2 * count), count) + self._slack // GROUP
        for table in self.key_table, self.value_fetch_table:
            last = table[listed - 1]
            with ir.loop(listed, reach) as group:
                table[group] = last
        if pages.rows.latent:
            with ir.outlined("lay_out"):
                ir.align_frame()
                self._lay_out()

    def _list(self, group: Expr, block: Expr, head: Expr, at: Expr) -> None:
        """A group that starts at the token `at` of its block."""
        pages = self.pages
        keys = pages.slab(self.call.key_cache, block, head)
        if pages.rows.latent:
            rows = (keys + at * pages.rows.lengths[0]).address
            self.key_table[group] = self.value_fetch_table[group] = rows
            return
        values = pages.slab(self.call.value_cache, block, head)
        self.key_table[group] = (keys + pages.key_group(at)).address
        self.value_table[group] = (values + pages.value_group(at)).address
        self.value_fetch_table[group] = (values + at * pages.value_dim).address
        before = self.key_table[tirx.max(group - 1, 0)]
        is_adjacent = tirx.all(before < keys.base, keys.base - before <= pages.slab_bytes)
        # This starts the page walk and the hardware's prefetcher, but would upset a running stream.
        with ir.when(tirx.all(at == 0, tirx.Not(is_adjacent))):
            for slab, line in product((keys, values), range(_OPENING_LINES)):
                slab.prefetch(line * CACHE_LINE // pages.item_bytes, locality=2)
        if pages.format.own_scales:
            for stored, scales in (
                (pages.scales(keys, pages.key_dim), self.key_scales),
                (pages.scales(values, pages.value_dim), self.value_scales),
            ):
                with ir.when(group < self.count):
                    scales.store(group * GROUP, stored.load(at, GROUP))
                with ir.otherwise():
                    stored.prefetch(at, locality=2)

    def _lay_out(self) -> None:
        """Make groups of K and of V from a latent cache's rows."""
        pages, codec = self.pages, Codec(self._unit, self.pages, self.call)
        with ir.loop(self.count) as group:
            rows = stored = Pointer(self.key_table[group], pages.rows.format.storage)
            if pages.rows.format != pages.format:
                rows = self._memory["latent_rows"]
                with ir.loop(GROUP) as token:
                    row = stored + token * pages.rows.lengths[0]
                    codec.decode_latent(row, (rows + token * pages.key_dim).fixed())
            values = self._copy_of(group)
            layout.place_keys(pages, rows, pages.key_dim, self.keys(group, False).fixed())
            layout.place_values(pages, rows, pages.key_dim, values)
            self.value_table[group] = values.address

    def _hide(self, group: Expr, kept: Expr) -> None:
        """Make zero the values of the tokens whose bit of `kept` is clear: 0 times NaN is NaN."""
        with ir.when(kept != _ALL_KEPT):
            if self.pages.format.own_scales:
                scales, used = self.value_scales + group * GROUP, layout.is_kept(kept, range(GROUP))
                scales.store(0, ir.select(used, scales.load(0, GROUP), ir.splat(0.0, GROUP)))
            if not self.pages.format.integer:  # levels are always finite
                copy = self._copy_of(group)
                layout.copy_values(self.pages, self._stored_values(group), copy, kept)
                self.value_table[group] = copy.address

    def hide_unused(self, low: Expr, high: Expr) -> None:
        """Hide the values outside the tile's keys [low, high)."""
        last = ir.let(self.count - 1)
        with ir.loop(self.step + 1) as side:
            group = ir.let(ir.select(side < self.step, tirx.min(side, last), last))
            start, stop = (
                ir.index(1) << ir.clamp(n - group * GROUP, 0, GROUP) for n in (low, high)
            )
            kept = ir.select(side < self.step, _ALL_KEPT + 1 - start, stop - 1)
            self._hide(group, ir.let(kept))

    def hide_masked(self, scores: Pointer, first: Expr, length: Expr) -> None:
        """Hide the values whose score is -inf, given one row's scores from the group `first`."""
        with ir.loop(first, tirx.min(first + length // GROUP, self.count)) as group:
            kept, hidden = ir.Cell(0), ir.bits(ir.as_expr(float("-inf")), "int32")
            with ir.loop(GROUP) as token:
                score = scores.view("int32")[(group - first) * GROUP + token]
                kept.add(ir.index(score != hidden) << token)
            self._hide(group, kept.get())
        if self.step > 1:
            self.stage(ir.as_expr(False))

    def has_widened_rows(self) -> Expr:
        found = ir.Cell(ir.splat(0, GROUP, "uint32"))
        with ir.loop(0, self.count * GROUP, GROUP) as at:
            for scales in self.key_scales, self.value_scales:
                found.set(found.live | scaled.widening(scales.load(at, GROUP)))
        return ir.let(levels.reduced(lambda a, b: a | b, [found.get()]) != 0)

    def stage_widened(self) -> None:
        """Stage each element's whole value, so that its scale has nothing more to say."""
        pages, panel = self.pages, self.pages.key_panel
        with ir.loop(self.count) as group:
            key_scales = (self.key_scales + group * GROUP).fixed()
            source, result = self.keys(group, False), self.keys(group, True).fixed()
            with ir.loop(0, GROUP, panel) as token, ir.loop(pages.key_dim) as dim:
                at = ir.let(pages.key_group(token) + dim * panel)
                values = scaled.decoded(source.load(at, panel), key_scales.load(token, panel))
                result.store(at, values)
            value_scales = (self.value_scales + group * GROUP).fixed()
            for _, width, source, result in self._panels(group):
                with ir.loop(GROUP) as token:
                    codes = source.load(token * width, width)
                    result.store(token * width, scaled.decoded(codes, value_scales[token]))
            for scales in key_scales, value_scales:
                scales.store(0, scaled.remainder(scales.load(0, GROUP)))

    def stage(self, fetches: Expr) -> None:
        """With few rows this is much of the work, so it `fetches` the groups to come as well."""
        pages, step, chunk = self.pages, self.step, self._unit.chunk
        lead = ir.let(ir.select(fetches, self.count, 0))

        def convert(source: Pointer, result: Pointer, size: int, ahead: Pointer) -> None:
            with ir.loop(0, size, chunk) as at:
                ahead.prefetch(at, locality=2)
                stored = source.load(at, chunk)
                result.store(at, pages.operand(stored) if self.converts_values else stored)

        with ir.loop(self.count) as group:
            if self.converts_keys:
                source, result = self.keys(group, False), self.keys(group, True).fixed()
                convert(source, result, self._key_size, self.keys(group + lead, False))
            ahead = Pointer(self.value_fetch_table[group + lead], pages.dtype)
            for dim, width, source, result in self._panels(group):
                convert(source, result, width * GROUP, ahead + dim * GROUP)
        if step == 1:
            return
        with ir.loop(self.count, ir.round_up(self.count, step)) as group:
            if pages.format.own_scales:
                self.value_scales.store(group * GROUP, ir.splat(0.0, GROUP))
            with ir.loop(0, pages.value_dim, pages.value_panel) as dim:
                self.values(group, dim, pages.value_panel, True).clear(pages.value_panel * GROUP)
