"""Keys and values, in blocks of tokens that sequences share until they write."""

from __future__ import annotations

from array import array
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from tecore.api.kv_cache import AttentionPlan, KVCache
from tecore.models.states.protocol import Feed, Lease, Pool, Slots, State

if TYPE_CHECKING:
    from tecore.models.step import Step

BLOCK = 32
FIRST_BLOCKS = 64


class PagedPool(Pool, Slots):
    """The caches of all layers with one window. A slot is a block."""

    def __init__(self, limit: int | None, window: int | None) -> None:
        super().__init__(limit)
        self.window, self.caches = window, list[KVCache]()
        self._slot_bytes = 0

    def add(self, cache: KVCache) -> int:
        """Returns its index in `caches`."""
        self.caches.append(cache)
        self._slot_bytes += (cache.key_cache.nbytes + cache.value_cache.nbytes) // cache.num_blocks
        return len(self.caches) - 1

    @property
    def slots(self) -> list[Slots]:
        return [self]

    @property
    def capacity(self) -> int:
        return self.caches[0].num_blocks

    @property
    def slot_bytes(self) -> int:
        return self._slot_bytes

    def grow(self, capacity: int) -> None:
        self.caches = [cache.grown(capacity) for cache in self.caches]

    def empty(self) -> Pages:
        return Pages(self, (), array("i"), 0)

    def restored(self, saved: Mapping[str, np.ndarray], length: int) -> Pages:
        start = int(saved["start"].item())
        if start % BLOCK or not 0 <= start <= length:
            raise ValueError(f"its keys start at {start}")
        pages = Pages(self, (), array("i", [0] * (start // BLOCK)), 0).reserved(start, length)
        slots = np.array(pages.slots(start, length), np.int64)
        for index, cache in enumerate(self.caches):
            own = (name for name in saved if name.startswith(f"{index}."))
            cache._store_rows(slots, {name.partition(".")[2]: saved[name] for name in own})
        return pages

    def feed(self, step: Step) -> PageFeed:
        return PageFeed(step, self.window)

    def copy_of(self, block: Lease) -> Lease:
        copy = self.take()
        pair = np.array([[block.number, copy.number]], np.int32)
        for cache in self.caches:
            cache.copy_blocks(pair)
        return copy


class Pages(State):
    """A sequence's blocks. `table` numbers them all; `held` has those not behind the window.

    Another sequence may hold the first `common` blocks of the table too.
    """

    __slots__ = "common", "held", "pool", "table"

    def __init__(
        self, pool: PagedPool, held: tuple[Lease, ...], table: array[int], common: int
    ) -> None:
        self.pool, self.held, self.table, self.common = pool, held, table, common

    @property
    def first(self) -> int:
        return len(self.table) - len(self.held)

    def slots(self, start: int, stop: int) -> list[int]:
        table = self.table
        return [table[at // BLOCK] * BLOCK + at % BLOCK for at in range(start, stop)]

    def reserved(self, start: int, stop: int) -> Pages:
        held, table, index = self.held, self.table, start // BLOCK
        new = []
        if index < self.common:
            new.append(self.pool.copy_of(held[-1]))
            held, table = held[:-1], table[:-1]
        new += [self.pool.take() for _ in range(len(table) + len(new), -(-stop // BLOCK))]
        if not new:
            return self
        numbers = array("i", [each.number for each in new])
        return Pages(self.pool, (*held, *new), table + numbers, min(self.common, index))

    def advanced(self, stop: int, history: int) -> Pages:
        if (behind := self._first_needed(stop - history) - self.first) <= 0:
            return self
        return Pages(self.pool, self.held[behind:], self.table, self.common)

    def resumes_at(self, length: int) -> int:
        return length if self.first <= self._first_needed(length) else 0

    def cut(self, length: int) -> Pages:
        count = -(-length // BLOCK)
        held = self.held[: max(count - self.first, 0)]
        return Pages(self.pool, held, self.table[:count], min(self.common, count))

    def shared(self) -> Pages:
        return Pages(self.pool, self.held, self.table, len(self.table))

    def saved(self, length: int) -> dict[str, np.ndarray]:
        start = self.first * BLOCK
        slots = np.array(self.slots(start, length), np.int64)
        return {"start": np.array([start])} | {
            f"{index}.{name}": rows
            for index, cache in enumerate(self.pool.caches)
            for name, rows in cache._stored_rows(slots).items()
        }

    def _first_needed(self, length: int) -> int:
        """The first block that the token after `length` others attends to."""
        window = self.pool.window
        return 0 if window is None else max(0, length - window + 1) // BLOCK


class PageFeed(Feed):
    def __init__(self, step: Step, window: int | None) -> None:
        self.slots = step.indices("tokens", "int64")
        self.table = step.indices("requests", "int32", -(-step.length // BLOCK))
        self._window, self._plans = window, dict[tuple[int, ...], AttentionPlan]()

    def plan(self, step: Step, cache: KVCache, heads: int) -> AttentionPlan:
        """Recorded once for all layers of one shape that have the same rows."""
        _, starts = step.places()
        shape = heads, cache.num_kv_heads, cache.head_dim, cache.value_dim, cache.latent, id(starts)
        if shape not in self._plans:
            batch = starts, step.lengths, self.table
            self._plans[shape] = step.program.add(
                cache.plan, heads, *batch, window=self._window, copy=False
            )
        return self._plans[shape]

    def fill(self, request: int, rows: slice, state: Pages, start: int, stop: int) -> None:
        self.slots[rows] = state.slots(start, stop)
        self.table[request, : len(state.table)] = state.table
