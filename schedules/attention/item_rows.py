"""The rows of one work item: whose they are, what they see, and the state of each one's softmax."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx

from tecore import ir
from tecore.catalog.attention import NO_PEAK
from tecore.formats.kv import GROUP
from tecore.ir import Expr, Pointer
from tecore.ir.memory import CACHE_LINE
from tecore.ir.views import View
from tecore.schedules.attention import levels
from tecore.schedules.attention.plan import BatchEntry


@dataclass(frozen=True, eq=False)
class Item:
    request: BatchEntry
    blocks: Pointer  # the request's row of the block table
    kv_head: Expr
    top: Expr  # row r is query r // group, and head r % group of this KV head's
    rows: Expr
    isolated: Expr  # it is one row, and the values that it masks are hidden from the product


class State(NamedTuple):
    """Of one row's softmax."""

    values: Pointer
    peak: Expr
    total: Expr


class ItemRows:
    """A vector of `peaks` may run `overhang` rows past the last."""

    def __init__(self, most: Expr, overhang: int, value_dim: int, group: Expr) -> None:
        self._most, self._peak_count = most, most + overhang
        self._value_dim, self._group = value_dim, group
        self.stride = ir.round_up(value_dim, GROUP)  # of `sums`

    def wanted(self) -> dict[str, tuple[str, Expr]]:
        return {
            "sums": ("float32", self._most * self.stride),
            "peaks": ("float32", self._peak_count),
            "totals": ("float32", self._most),
            **dict.fromkeys(("tokens", "heads"), ("int64", self._most)),
        }

    def start(self, memory: dict[str, Pointer]) -> None:
        self.sums, self.peaks, self.totals = memory["sums"], memory["peaks"], memory["totals"]
        self.tokens, self.heads = memory["tokens"], memory["heads"]
        self.peaks.clear(self._peak_count)  # what lay there may be denormal, which is slow

    def open(self, item: Item) -> None:
        self.item, group = item, self._group
        token, first_head = ir.Cell(item.top // group), ir.let(item.kv_head * group)
        head = ir.Cell(first_head + item.top - token.get() * group)
        with ir.loop(item.rows) as row:
            self.tokens[row], self.heads[row] = token.get(), head.get()
            wraps = ir.let(head.get() + 1 == first_head + group)
            head.set(ir.select(wraps, first_head, head.get() + 1))
            token.add(ir.index(wraps))

    def reset(self, top: Expr, count: Expr, unit: int) -> None:
        """The product works on whole `unit`s of rows."""
        with ir.loop(top, top + count) as row:
            self.peaks[row], self.totals[row] = NO_PEAK, 0.0
        (self.sums + top * self.stride).clear(ir.round_up(count, unit) * self.stride)

    def state(self, row: Expr) -> State:
        return State((self.sums + row * self.stride).fixed(), self.peaks[row], self.totals[row])

    def is_finite(self, row: Expr) -> Expr:
        """Whether all of a row's sums are."""
        sums, exponent = (self.sums + row * self.stride).view("int32"), 0x7F800000
        largest = ir.Cell(ir.splat(0, 8, "int32"))
        with ir.loop(0, self._value_dim, 8) as at:
            largest.set(tirx.max(largest.live, sums.load(at, 8) & ir.splat(exponent, 8, "int32")))
        return ir.let(levels.reduced(tirx.max, [largest.get()]) < exponent)

    def place(self, row: Expr) -> tuple[Expr, Expr]:
        """A row's token in the batch, and its query head."""
        return self.item.request.first_query + self.tokens[row], self.heads[row]

    def position(self, row: Expr) -> Expr:
        return self.item.request.position(self.tokens[row])

    def within(self, view: View, row: Expr) -> Pointer:
        token, head = self.place(row)
        return (view.data + (token * view.stride(0) + head * view.stride(1))).fixed()

    def fetch(self, view: View, row: Expr, dim: int) -> None:
        start = self.within(view, row)
        for at in range(0, dim, CACHE_LINE // ir.ITEM_BYTES[start.dtype]):
            start.prefetch(at)

    def seen_by_any(self, top: Expr, count: Expr) -> tuple[Expr, Expr]:
        """The keys [low, high)."""
        return self.item.request.visible(self.tokens[top], self.tokens[top + count - 1])

    def seen_by_all(self, top: Expr, count: Expr) -> tuple[Expr, Expr]:
        return self.item.request.visible(self.tokens[top + count - 1], self.tokens[top])
