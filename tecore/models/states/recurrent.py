"""What convolutions and recurrences keep: a state that lags behind, and a journal of the rest.

A state is written once, when tokens are folded into it, and its forerunner may stay as a
checkpoint. A journal grows in place. So going back within it only shortens it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tecore.catalog.slots import JOURNAL_TOKENS, Column
from tecore.models.states.protocol import Feed, Lease, Pool, Slots, State
from tecore.runtime import arrays

if TYPE_CHECKING:
    from tecore.models.step import Step

LAG = JOURNAL_TOKENS // 2  # tokens are folded this many at a time, and as many stay in the journal
GAP = 512  # the most tokens between checkpoints. No step is longer
REACH = 4096  # how far back there are checkpoints
# Of three checkpoints in a row, the outer two are more than GAP apart.
MAX_CHECKPOINTS = 2 * REACH // GAP + 1

Shape = tuple[int, ...]


class Rows(Slots):
    """An array for each layer, with a row for each slot. Before those is a row that stays zero."""

    def __init__(self, limit: int | None, capacity: int) -> None:
        super().__init__(limit)
        self.layers: list[np.ndarray] = []
        self._capacity, self._slot_bytes = capacity, 0

    def add(self, shape: Shape) -> None:
        self.layers.append(arrays.aligned_zeros((1 + self._capacity, *shape), "float32"))
        self._slot_bytes += self.layers[-1][0].nbytes

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def slot_bytes(self) -> int:
        return self._slot_bytes

    def grow(self, capacity: int) -> None:
        grown = [arrays.aligned_zeros((1 + capacity, *x.shape[1:]), "float32") for x in self.layers]
        for new, old in zip(grown, self.layers, strict=True):
            new[1 : len(old)] = old[1:]
        self.layers, self._capacity = grown, capacity


def _row(lease: Lease | None) -> int:
    return 0 if lease is None else 1 + lease.number


class Checkpoint(NamedTuple):
    length: int  # the tokens that are folded into it
    state: Lease | None  # None for the zeros before the first token


_START = Checkpoint(0, None)


class RecurrentPool(Pool):
    """The states and journals of all such layers of a model."""

    history = REACH + GAP

    def __init__(self, limit: int | None) -> None:
        # Large arrays take no memory until they are written, and growing records the step again.
        self.states, self.journals = Rows(limit, MAX_CHECKPOINTS + 1), Rows(limit, 4)
        self._parts: list[Sequence[Shape]] = []

    def add(self, state: Shape, journal: Sequence[Shape]) -> int:
        """A journal has parts of [any, JOURNAL_TOKENS, any]. Returns the layer's index."""
        self.states.add(state)
        self.journals.add((sum(map(math.prod, journal)),))
        self._parts.append(journal)
        return len(self._parts) - 1

    @property
    def slots(self) -> Sequence[Slots]:
        return self.states, self.journals

    def empty(self) -> Past:
        return Past(self, (_START,))

    def feed(self, step: Step) -> SlotFeed:
        return SlotFeed(step)

    def restored(self, saved: Mapping[str, np.ndarray], length: int) -> Past:
        pending = int(saved["pending"].item())
        if not 0 <= pending <= min(length, JOURNAL_TOKENS - 1) or (length - pending) % LAG:
            raise ValueError(f"its journal has {pending} of its {length} tokens")
        folded = [Checkpoint(length - pending, self.states.take())] if pending < length else []
        past = Past(self, (_START, *folded), self.journals.take() if pending else None, pending)
        for name, place in self.contents(past):
            if saved[name].shape != place.shape:
                raise ValueError(f"its array {name} has shape {saved[name].shape}")
            place[...] = saved[name]
        return past

    def contents(self, past: Past) -> Iterator[tuple[str, np.ndarray]]:
        """Views of its present state and of its journal's tokens. The rest may be another's."""
        for index, parts in enumerate(self._parts):
            if state := past.checkpoints[-1].state:
                yield f"{index}.state", self.states.layers[index][_row(state)]
            journal = self.journals.layers[index][_row(past.journal)]
            for nth, shape in enumerate(parts if past.pending else ()):
                part, journal = np.split(journal, [math.prod(shape)])
                yield f"{index}.journal.{nth}", part.reshape(shape)[:, : past.pending]


@dataclass(frozen=True, eq=False)
class Past(State):
    """A sequence's checkpoints, of which the last is its present state, and its journal."""

    pool: RecurrentPool
    checkpoints: tuple[Checkpoint, ...]
    journal: Lease | None = None
    pending: int = 0  # the journal's tokens
    is_shared: bool = False  # whether another sequence may hold the journal
    before: Past | None = None  # while a step makes this one: the past that it reads

    def reserved(self, start: int, stop: int) -> Past:
        checkpoints, journal = self.checkpoints, self.journal
        total = self.pending + stop - start
        if folded := max(total // LAG - 1, 0) * LAG:
            newest = Checkpoint(checkpoints[-1].length + folded, self.pool.states.take())
            checkpoints = _thinned((*checkpoints, newest), stop)
        if folded or self.is_shared or journal is None:
            journal = self.pool.journals.take()
        return Past(self.pool, checkpoints, journal, total - folded, before=self)

    def advanced(self, stop: int, history: int) -> Past:
        return replace(self, before=None)

    def resumes_at(self, length: int) -> int:
        if length >= self.checkpoints[-1].length:
            return length
        return max((x.length for x in self.checkpoints if x.length <= length), default=0)

    def cut(self, length: int) -> Past:
        kept = tuple(each for each in self.checkpoints if each.length <= length) or (_START,)
        pending = length - kept[-1].length
        return replace(
            self, checkpoints=kept, journal=self.journal if pending else None, pending=pending
        )

    def shared(self) -> Past:
        return replace(self, is_shared=True)

    def saved(self, length: int) -> dict[str, np.ndarray]:
        contents = {name: each.copy() for name, each in self.pool.contents(self)}
        return {"pending": np.array([self.pending]), **contents}


def _thinned(checkpoints: tuple[Checkpoint, ...], length: int) -> tuple[Checkpoint, ...]:
    """After one has been added: without those that are too close to others, or too old."""
    if len(checkpoints) > 2 and checkpoints[-1].length - checkpoints[-3].length <= GAP:
        checkpoints = (*checkpoints[:-2], checkpoints[-1])
    while checkpoints[1].length <= length - REACH:
        checkpoints = checkpoints[1:]
    return checkpoints


class SlotFeed(Feed):
    def __init__(self, step: Step) -> None:
        self.slots = step.indices("requests", "int32", len(Column))

    def fill(self, request: int, rows: slice, state: Past, start: int, stop: int) -> None:
        assert state.before is not None
        read, written = state.before.checkpoints[-1], state.checkpoints[-1]
        self.slots[request] = (
            _row(read.state),
            _row(written.state),
            _row(state.before.journal),
            _row(state.journal),
            state.before.pending,
            written.length - read.length,
        )
