"""From the mask that torch's attention would get to requests for the paged kernels."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

BLOCK = 32
Located = tuple[np.ndarray, np.ndarray, int | None]  # lengths, the table of blocks, and a window


@dataclass(frozen=True)
class Requests:
    """All queries of a batch, in order. A row's requests share the blocks of the keys it sees."""

    kept: np.ndarray  # [rows, keys]: whether any query sees the key
    rows: np.ndarray  # of each request
    starts: np.ndarray
    lengths: np.ndarray
    causal: np.ndarray
    window: int  # or -1
    blind: np.ndarray  # the queries that see no key, whose results mean nothing

    @functools.cached_property
    def slots(self) -> np.ndarray:
        """A place for every key. A row has blocks for those it sees, and then for the others."""
        kept = self.kept
        blocks = -(-np.stack([kept.sum(1), (~kept).sum(1)], 1) // BLOCK)
        seen, hidden = ((blocks.cumsum().reshape(-1, 2) - blocks) * BLOCK - 1).T[..., None]
        return np.where(kept, seen + kept.cumsum(1), hidden + (~kept).cumsum(1))

    def located(self, slots: np.ndarray) -> Located | None:
        """For keys at those slots. None unless each row's lie in order in whole blocks, after
        none but keys that the window hides."""
        memo = vars(self).get("_last")  # a pass's layers have the same slots
        if memo is None or not np.array_equal(memo[0], slots):
            memo = vars(self)["_last"] = slots.copy(), self._located(slots)
        return memo[1]

    def _located(self, slots: np.ndarray) -> Located | None:
        table = np.zeros((len(slots), slots.shape[1] // BLOCK + 2), np.int32)
        behind = np.zeros(len(slots), np.int32)
        for row, (own, kept) in enumerate(zip(slots, self.kept, strict=True)):
            seen = own[kept]
            behind[row] = first = seen[0] % BLOCK
            blocks = np.append(seen[0], seen[BLOCK - first :: BLOCK]) // BLOCK
            in_order = (blocks[:, None] * BLOCK + np.arange(BLOCK)).ravel()
            if not np.array_equal(in_order[first : first + len(seen)], seen):
                return None
            table[row, : len(blocks)] = blocks
        window, behind = self.window if self.window > 0 else None, behind[self.rows]
        if behind.any():
            window, queries = window or int(self.lengths.max()), np.diff(self.starts)
            reach_back = (behind > 0) & (self.lengths - queries + 1 < window)
            if reach_back.any() or ((queries > 1) & (self.causal == 0)).any():
                return None
        return self.lengths + behind, table[self.rows], window


# A row's first `blind` queries see no key. The next `rising` see one more each, up to `seen`,
# and the others see `seen` too.
Row = tuple[int, int, int]


@functools.lru_cache(maxsize=4)
def unmasked(rows: int, queries: int, keys: int, causal: bool) -> Requests | None:
    """Without a mask, torch aligns causal queries with the first keys."""
    if causal and queries > keys:
        return None
    row = (0, queries, queries) if causal else (0, 0, keys)
    return _requests(np.ones((rows, keys), bool), [row] * rows, queries, -1)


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
        return _requests(kept, rows, queries, -1)
    window = int(counts.max())
    all_causal = all(blind + max(rising, 1) == queries for blind, rising, _ in rows)
    if not all_causal or not np.array_equal(counts, np.minimum(ends, window)):
        return None
    return _requests(kept, rows, queries, window)


def _requests(kept: np.ndarray, rows: list[Row], queries: int, window: int) -> Requests:
    parts, blind_queries = [], list[int]()
    for row, (blind, rising, seen) in enumerate(rows):
        # Under a window, a request cannot have more queries than keys.
        parts += [(row, 1, 1, 0)] * blind if window > 0 else [(row, blind, 1, 0)]
        parts += [(row, rising, seen, 1), (row, queries - blind - rising, seen, 0)]
        blind_queries += range(row * queries, row * queries + blind)
    owners, counts, lengths, causal = np.array([p for p in parts if p[1]], np.int32).T.copy()
    starts = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
    blind_ones = np.array(blind_queries, np.int64)
    return Requests(kept, owners, starts, lengths, causal, window, blind_ones)
