"""One tile of a request's keys and values: where its groups lie, and what must be made ready.

Elements that the instruction cannot take as they are stored are converted in registers for a few
rows. For more, the tile is `staged`: converted once, into scratch memory.
"""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

from tvm import tirx

from tecore import ir
from tecore.formats.kv import GROUP
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Arguments
from tecore.ir.memory import CACHE_LINE
from tecore.schedules.attention.paging import Pages

_OPENING_LINES = 4


class Groups(NamedTuple):
    """Consecutive groups of one KV head of a request."""

    head: Expr
    first: Expr
    count: Expr


class KeyTile:
    """Its groups are numbered from 0. Products may run `slack` keys past the last.

    With a `step` above 1, a staged panel of V runs through that many groups.
    """

    def __init__(
        self, call: Arguments, pages: Pages, most_keys: int, slack: int, step: int
    ) -> None:
        self.call, self.pages, self._most_keys, self._slack = call, pages, most_keys, slack
        self.step = step
        self.operand_dtype = pages.value_kernel.instruction.b_dtype
        self.converts_values = self.operand_dtype != pages.dtype
        self.converts_keys = self.converts_values and not pages.format.own_scales
        self.stages_values = self.converts_values or step > 1
        self._group_size = GROUP * pages.head_dim

    def wanted(self) -> dict[str, tuple[str, Expr]]:
        pages, keys = self.pages, self._most_keys
        table = "int64", (2 * keys + self._slack) // GROUP
        scales = "float32", (keys + self._slack) * pages.format.own_scales
        return {
            **dict.fromkeys(("key_table", "value_table", "value_fetch_table"), table),
            **dict.fromkeys(("key_scales", "value_scales"), scales),
            "copies": (pages.dtype, (self.step + 1) * pages.value_span * pages.head_dim),
            "staged_keys": (self.operand_dtype, keys * pages.head_dim * self.converts_keys),
            "staged_values": (self.operand_dtype, keys * pages.head_dim * self.stages_values),
        }

    def start(self, memory: dict[str, Pointer]) -> None:
        self._memory = memory
        self.key_table, self.value_table = memory["key_table"], memory["value_table"]
        self.value_fetch_table = memory["value_fetch_table"]
        self.key_scales, self.value_scales = memory["key_scales"], memory["value_scales"]
        if self.pages.format.own_scales:  # what lay there may be denormal, which is slow
            self.key_scales.clear(self._most_keys + self._slack)
            self.value_scales.clear(self._most_keys + self._slack)

    def keys(self, group: Expr, staged: bool) -> Pointer:
        if staged:
            return self._memory["staged_keys"] + tirx.min(group, self.count - 1) * self._group_size
        return Pointer(self.key_table[group], self.pages.dtype)

    def values(self, group: Expr, staged: bool) -> Pointer:
        if staged:
            return self._memory["staged_values"] + group * self._group_size
        return Pointer(self.value_table[group], self.pages.dtype)

    def locate(self, blocks: Pointer, low: Expr, own: Groups, upcoming: Groups) -> None:
        """List the tile's groups, and after them those that are to be fetched meanwhile.

        A whole step may start before the key `low`, in a block that the request no longer has.
        """
        pages, call, count = self.pages, self.call, own.count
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
            keys, values = (pages.slab(c, block, head) for c in (call.key_cache, call.value_cache))
            self.key_table[group] = (keys + pages.key_group(at)).address
            self.value_table[group] = (values + pages.value_group(at)).address
            self.value_fetch_table[group] = (values + at * pages.head_dim).address
            with ir.when(at == 0):  # starts the page walk, and the hardware's own prefetcher
                for slab, line in product((keys, values), range(_OPENING_LINES)):
                    slab.prefetch(line * CACHE_LINE // pages.item_bytes, locality=2)
            if pages.format.own_scales:
                for slab, scales in (keys, self.key_scales), (values, self.value_scales):
                    with ir.when(group < count):
                        scales.store(group * GROUP, pages.scales(slab).load(at, GROUP))
                    with ir.otherwise():
                        pages.scales(slab).prefetch(at, locality=2)
            wraps = at + GROUP == pages.block_size
            token.set(ir.select(wraps, 0, at + GROUP))
            entry.add(ir.index(wraps))
        reach = ir.select(listed > count, tirx.max(listed, 2 * count), count) + self._slack // GROUP
        for table in self.key_table, self.value_fetch_table:
            last = table[listed - 1]
            with ir.loop(listed, reach) as group:
                table[group] = last

    def hide_unused(self, low: Expr, high: Expr) -> None:
        """Make the values outside the tile's keys [low, high) zero, since 0 times NaN is NaN."""
        pages = self.pages
        with ir.loop(self.step + 1) as side:
            last = self.count - 1
            group = ir.let(ir.select(side < self.step, tirx.min(side, last), last))
            bounds = [ir.let(ir.clamp(each - group * GROUP, 0, GROUP)) for each in (low, high)]
            with ir.when(ir.select(side < self.step, bounds[0] > 0, bounds[1] < GROUP)):
                if pages.format.own_scales:  # levels are always finite
                    token, scales = tirx.Ramp(0, 1, GROUP), self.value_scales + group * GROUP
                    first, last = (ir.splat(each.astype("int32"), GROUP) for each in bounds)
                    used = tirx.And(token >= first, token < last)
                    scales.store(0, ir.select(used, scales.load(0, GROUP), ir.splat(0.0, GROUP)))
                else:
                    size = pages.value_span * pages.head_dim
                    copy = (self._memory["copies"] + side * size).fixed()
                    pages.copy_values(self.values(group, False), copy, *bounds)
                    self.value_table[group] = copy.address

    def stage(self, width: int, fetches: Expr) -> None:
        """With few rows this is much of the work, so it `fetches` the groups to come as well."""
        pages, step = self.pages, self.step
        whole = step == 1 and not pages.value_kernel.value_spans_block
        dims = pages.head_dim if whole else pages.value_panel
        lead = ir.let(ir.select(fetches, self.count, 0))

        def convert(source: Pointer, result: Pointer, size: int, ahead: Pointer) -> None:
            with ir.loop(0, size, width) as at:
                ahead.prefetch(at, locality=2)
                stored = source.load(at, width)
                result.store(at, pages.operand(stored) if self.converts_values else stored)

        def panels_of(group: Expr) -> Pointer:
            return (self.values(group // step * step, True) + group % step * GROUP * dims).fixed()

        with ir.loop(self.count) as group:
            if self.converts_keys:
                source, result = self.keys(group, False), self.keys(group, True).fixed()
                convert(source, result, self._group_size, self.keys(group + lead, False))
            source, result = self.values(group, False), panels_of(group)
            ahead = Pointer(self.value_fetch_table[group + lead], pages.dtype)
            with ir.loop(0, pages.head_dim, dims) as dim:
                places = source + dim * pages.value_span, result + dim * GROUP * step
                convert(*places, dims * GROUP, ahead + dim * GROUP)
        if step == 1:
            return
        with ir.loop(self.count, ir.round_up(self.count, step)) as group:
            if pages.format.own_scales:
                self.value_scales.store(group * GROUP, ir.splat(0.0, GROUP))
            with ir.loop(0, pages.head_dim, dims) as dim:
                (panels_of(group) + dim * GROUP * step).clear(dims * GROUP)
