"""The rows of a transformers cache, as states of the kind that `Decoder`'s sequences have."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from tecore.api.kv_cache import KVCache
from tecore.models.states.pages import PagedPool, Pages
from tecore.models.states.store import Store
from tecore.runtime.arrays import same_kind


class Row(NamedTuple):
    length: int  # its tokens, without the padding
    states: tuple[Any, ...]  # one for each of the store's pools
    padding: Pages | None = None  # the keys that a mask hid, unless they read back as zeros


class Place(NamedTuple):
    """Where one layer's keys and values lie in a store."""

    pool: PagedPool
    state: int  # of a row's states
    layer: int  # of the pool's caches
    dtype: torch.dtype  # the model's

    @property
    def cache(self) -> KVCache:
        return self.pool.caches[self.layer]


@dataclass(frozen=True, eq=False)
class Batch:
    """It never changes, so the layers of a cache, and its copies, may share one.

    `kept` tells tokens from padding in the first columns from `origin`. Later ones are all tokens.
    """

    store: Store
    rows: list[Row]
    columns: int
    kept: np.ndarray
    origin: int = 0  # the first column that it ever held
    start: int = 0  # the first that a layer with a window still holds
    _derived: dict[Any, Batch] = field(default_factory=dict, init=False)

    @classmethod
    def reserved(cls, store: Store, kept: np.ndarray, origin: int = 0) -> Batch:
        """With room for the tokens in those columns."""
        lengths, empty = kept.sum(1).tolist(), store.empty().states
        rows = [Row(length, store.reserved(empty, 0, length)) for length in lengths]
        return cls(store, rows, origin + kept.shape[1], kept, origin, origin)

    def with_padding(self, pool: PagedPool) -> Batch:
        """With room for the padding too."""
        rows = [
            row._replace(padding=pool.empty().reserved(0, self.kept.shape[1] - row.length))
            for row in self.rows
        ]
        return replace(self, rows=rows)

    def extended(self, rows: list[Row], count: int) -> Batch:
        return Batch(self.store, rows, self.columns + count, self.kept, self.origin, self.start)

    def slid(self, window: int) -> Batch:
        """Without what the next token's window hides."""
        rows = [
            Row(length, tuple(each.advanced(length, 0) for each in states), padding)
            for length, states, padding in self.rows
        ]
        return replace(self, rows=rows, start=max(self.start, self.columns - window + 1))

    @functools.cached_property
    def shared(self) -> Batch:
        """The same, but what goes on from it copies a block before writing to it."""
        rows = [row._replace(states=tuple(x.shared() for x in row.states)) for row in self.rows]
        return replace(self, rows=rows)

    # transformers asks each layer in turn to do these, and all must end with one batch.

    def selected(self, numbers: list[int]) -> Batch:
        if (key := tuple(numbers)) not in self._derived:
            rows = [self.shared.rows[number] for number in numbers]
            self._derived[key] = replace(self, rows=rows, kept=self.kept[numbers])
        return self._derived[key]

    def cropped(self, columns: int) -> Batch:
        if columns not in self._derived:
            rows = []
            for row, removed in zip(self.shared.rows, self.kept_from(columns), strict=True):
                length = row.length - int(removed.sum())
                rows.append(Row(length, tuple(x.cut(length) for x in row.states), row.padding))
            kept = self.kept[:, : columns - self.origin]
            self._derived[columns] = replace(self, rows=rows, columns=columns, kept=kept)
        return self._derived[columns]

    def kept_from(self, first: int) -> np.ndarray:
        """[rows, the columns from `first` on]: whether each is a token."""
        kept = np.ones((len(self.rows), self.columns - first), bool)
        known = self.kept[:, first - self.origin :]
        kept[:, : known.shape[1]] = known
        return kept

    def _slots(self, place: Place, first: int) -> np.ndarray:
        """Of the columns from `first` on. Padding that is not stored has -1."""
        kept = self.kept_from(first)
        slots, all_padding = np.full(kept.shape, -1), (~self.kept).sum(1)
        for row, own, is_token, padding in zip(self.rows, slots, kept, all_padding, strict=True):
            own[is_token] = row.states[place.state].slots(row.length - is_token.sum(), row.length)
            if row.padding:
                own[~is_token] = row.padding.slots(padding - (~is_token).sum(), padding)
        return slots

    def write(self, place: Place, key: torch.Tensor, value: torch.Tensor) -> None:
        """Its last columns, from [rows, heads, columns, channels]."""
        write(place.cache, key, value, self._slots(place, self.columns - key.shape[2]))

    def read(self, place: Place, first: int) -> list[torch.Tensor]:
        """The keys and the values from the column `first` on, as transformers holds them."""
        slots, both = self._slots(place, first), []
        with torch.inference_mode(False):
            for stored in place.cache._read(slots.clip(0).ravel()):
                stored[slots.ravel() < 0] = 0
                rows = same_kind(torch.empty(0), stored).to(place.dtype)
                both.append(rows.unflatten(0, slots.shape).transpose(1, 2).contiguous())
        return both


def write(cache: KVCache, key: torch.Tensor, value: torch.Tensor, slots: Any) -> None:
    """`key` and `value` are [rows, heads, tokens, channels], and `slots` is [rows, tokens]."""
    key, value = (each.transpose(1, 2).flatten(0, 1) for each in (key, value))
    cache.write(key, value, np.ravel(slots))
