"""Which cache blocks hold each row of a batch. Padding is never stored."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

import numpy as np

BLOCK_SIZE = 64


@dataclass(eq=False)
class Pages:
    """A value that all layers of a cache share, so each change is worked out once for them all."""

    kept: np.ndarray  # bool [rows, columns]: the positions of the batch that are not padding
    table: np.ndarray  # int32 [rows, blocks], -1 where unused. Rows may share blocks.
    _derived: dict[object, Pages] = field(default_factory=dict)

    @classmethod
    def empty(cls, rows: int) -> Pages:
        return cls(np.zeros((rows, 0), bool), np.zeros((rows, 0), np.int32))

    @property
    def columns(self) -> int:
        return self.kept.shape[1]

    @property
    def lengths(self) -> np.ndarray:
        return self.kept.sum(1, dtype=np.int32)

    def select(self, rows: tuple[int, ...]) -> Pages:
        """Reorder, repeat or drop rows. No keys or values move."""
        if rows not in self._derived:
            self._derived[rows] = Pages(self.kept[list(rows)], self.table[list(rows)])
        return self._derived[rows]

    def crop(self, columns: int) -> Pages:
        if columns not in self._derived:
            kept = self.kept[:, :columns]
            used = np.arange(self.table.shape[1]) * BLOCK_SIZE < kept.sum(1)[:, None]
            self._derived[columns] = Pages(kept, np.where(used, self.table, np.int32(-1)))
        return self._derived[columns]

    def extend(self, new: np.ndarray) -> Extension:
        """Find room for the tokens marked in `new`, bool [rows, new columns]."""
        before, added = self.lengths, new.sum(1)
        blocks = -(-(before + added) // BLOCK_SIZE)
        table = np.full((len(new), max(blocks.max(), self.table.shape[1], 1)), -1, np.int32)
        table[:, : self.table.shape[1]] = self.table
        users = np.bincount(table[table >= 0])
        free = itertools.chain(np.flatnonzero(users == 0).tolist(), itertools.count(len(users)))
        sources, copies = [], []
        for row in np.flatnonzero(added):
            first = before[row] // BLOCK_SIZE
            if before[row] % BLOCK_SIZE:
                if users[last := table[row, first]] > 1:  # beams that part ways in this block
                    users[last] -= 1
                    table[row, first] = copy = next(free)
                    sources.append(int(last))
                    copies.append(copy)
                first += 1
            table[row, first : blocks[row]] = list(itertools.islice(free, blocks[row] - first))
        rows = np.nonzero(new)[0]
        positions = (before[:, None] + new.cumsum(1) - 1)[new]
        slots = table[rows, positions // BLOCK_SIZE].astype(np.int64) * BLOCK_SIZE
        pages = Pages(np.concatenate([self.kept, new], 1), table)
        return Extension(
            pages, slots + positions % BLOCK_SIZE, int(table.max()) + 1, sources, copies
        )


@dataclass(frozen=True, eq=False)
class Extension:
    """What each layer does: have `blocks` blocks, copy `sources` to `copies`, and write `slots`."""

    pages: Pages
    slots: np.ndarray
    blocks: int
    sources: list[int]
    copies: list[int]
