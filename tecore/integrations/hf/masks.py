"""From the mask that torch's attention would get to requests for the paged kernels."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from tecore.models.states.pages import BLOCK


@dataclass(frozen=True)
class Requests:
    """All queries of a batch, in order. A row's requests share the blocks of the keys it sees."""

    kept: np.ndarray  # [rows, keys]: whether any query sees the key
    rows: np.ndarray  # of each request
    starts: np.ndarray
    lengths: np.ndarray
    causal: np.ndarray
    window: int | None
    blind: np.ndarray  # the queries that see no key, whose results mean nothing

    @functools.cached_property
    def seen(self) -> list[int]:
        """How many keys each row sees."""
        return self.kept.sum(1).tolist()

    @functools.cached_property
    def from_first_seen(self) -> np.ndarray:
        """[rows, keys]: whether any query sees the key, or an earlier one."""
        return np.logical_or.accumulate(self.kept, 1)

    @functools.cached_property
    def own_blocks(self) -> tuple[np.ndarray, np.ndarray]:
        """Slots for the keys that are seen, or else -1, and each row's blocks."""
        rows, blocks = len(self.kept), -(-max(self.seen) // BLOCK)
        table = np.arange(rows * blocks, dtype=np.int32).reshape(rows, blocks)
        return np.where(self.kept, table[:, :1] * BLOCK + self.kept.cumsum(1) - 1, -1), table

    def after(self, behind: list[int]) -> tuple[np.ndarray, int | None] | None:
        """The lengths and the window, if each row's keys follow that many which it must not see.
        None unless a window can hide those."""
        if not any(behind):
            return self.lengths, self.window
        hidden, queries = np.array(behind, np.int32)[self.rows], np.diff(self.starts)
        window = self.window or int(self.lengths.max())
        reach_back = (hidden > 0) & (self.lengths - queries + 1 < window)
        if reach_back.any() or ((queries > 1) & (self.causal == 0)).any():
            return None
        return self.lengths + hidden, window


# A row's first `blind` queries see no key. The next `rising` see one more each, up to `seen`,
# and the others see `seen` too.
_Counts = tuple[int, int, int]


@functools.lru_cache(maxsize=4)
def unmasked(rows: int, queries: int, keys: int, causal: bool) -> Requests | None:
    """Without a mask, torch aligns causal queries with the first keys."""
    if causal and queries > keys:
        return None
    row = (0, queries, queries) if causal else (0, 0, keys)
    return _requests(np.ones((rows, keys), bool), [row] * rows, queries, None)


def masked(allowed: np.ndarray) -> Requests | None:
    """`allowed` is bool [rows, queries, keys]. None unless it is padding, with or without a causal
    mask and a window."""
    kept, queries = np.asarray(allowed.any(1)), allowed.shape[1]
    rows, spans = [], []
    for mask, columns in zip(allowed, kept, strict=True):
        if not (seen := int(columns.sum())):
            return None
        if (mask == columns).all():
            rows.append((0, 0, seen))
            spans.append((np.array([seen]),) * 2)
            continue
        mask = mask if columns.all() else mask[:, columns]  # noqa: PLW2901
        counts = mask.sum(1)
        blind = int(np.argmax(counts > 0))
        counts, ends = counts[blind:], seen - mask[blind:, ::-1].argmax(1)
        rising = seen - int(ends[0]) + 1
        in_step = np.array_equal(ends, np.minimum(ends[0] + np.arange(len(ends)), seen))
        if not in_step or not np.array_equal(ends - mask[blind:].argmax(1), counts):
            return None
        rows.append((blind, rising, seen))
        spans.append((counts, ends))
    counts, ends = (np.concatenate(each) for each in zip(*spans, strict=True))
    if np.array_equal(counts, ends):
        return _requests(kept, rows, queries, None)
    window = int(counts.max())
    all_causal = all(blind + max(rising, 1) == queries for blind, rising, _ in rows)
    if not all_causal or not np.array_equal(counts, np.minimum(ends, window)):
        return None
    return _requests(kept, rows, queries, window)


def _requests(kept: np.ndarray, rows: list[_Counts], queries: int, window: int | None) -> Requests:
    parts, blind_queries = [], list[int]()
    for row, (blind, rising, seen) in enumerate(rows):
        # Under a window, a request cannot have more queries than keys.
        parts += [(row, 1, 1, 0)] * blind if window else [(row, blind, 1, 0)]
        parts += [(row, rising, seen, 1), (row, queries - blind - rising, seen, 0)]
        blind_queries += range(row * queries, row * queries + blind)
    owners, counts, lengths, causal = np.array([p for p in parts if p[1]], np.int32).T.copy()
    starts = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
    blind_ones = np.array(blind_queries, np.int64)
    return Requests(kept, owners, starts, lengths, causal, window, blind_ones)
