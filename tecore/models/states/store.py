"""All of a decoder's pools, and what a sequence holds in them."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from tecore.models.states.protocol import CacheFullError, Pool, State
from tecore.models.states.turns import Turns

HISTORY = 256  # tokens kept behind a window, so that `truncate` can take back that many at no cost


class Snapshot(NamedTuple):
    """A sequence at one moment. Its states hold its first `cached` tokens; the next call computes
    the rest."""

    tokens: array[int]
    cached: int
    states: tuple[State, ...]
    is_long: bool = False  # whether its keys were turned by LongRoPE's second set of angles
    ahead: int = 0  # how many of the last tokens are computed, but not yet a part of the sequence

    @property
    def length(self) -> int:
        return len(self.tokens) - self.ahead

    def truncated(self, length: int) -> Snapshot:
        if length == len(self.tokens):
            return self
        return self.cut(length)._replace(tokens=self.tokens[:length], ahead=0)

    def settled(self) -> Snapshot:
        """Without the tokens that are ahead."""
        return self.truncated(self.length)

    def cut(self, length: int) -> Snapshot:
        """With states for at most `length` tokens."""
        if length >= self.cached:
            return self
        while length > (most := min([length, *(x.resumes_at(length) for x in self.states)])):
            length = most
        return self._replace(cached=length, states=tuple(x.cut(length) for x in self.states))


class Store:
    """Pools change only within `turns.take`."""

    def __init__(self, limit: int | None = None, history: int = HISTORY) -> None:
        """`limit` is in bytes."""
        self.limit, self.history, self.turns = limit, history, Turns()
        self.identity: dict[str, str] = {}  # what tells its model from others, for saved sequences
        self._pools: dict[Hashable, Pool] = {}

    @property
    def pools(self) -> list[Pool]:
        return list(self._pools.values())

    @property
    def nbytes(self) -> int:
        return sum(each.in_use * each.slot_bytes for pool in self.pools for each in pool.slots)

    def pool(self, kind: Any, *arguments: Hashable) -> Any:
        """The one pool that is `kind(limit, *arguments)`."""
        if (key := (kind, *arguments)) not in self._pools:
            self._pools[key] = kind(self.limit, *arguments)
            self.history = max(self.history, kind.history)
        return self._pools[key]

    def empty(self) -> Snapshot:
        return Snapshot(array("i"), 0, tuple(pool.empty() for pool in self._pools.values()))

    def reserved(self, states: Iterable[State], start: int, stop: int) -> tuple[State, ...]:
        result = tuple(state.reserved(start, stop) for state in states)
        self.check_limit()
        return result

    def check_limit(self) -> None:
        if self.limit is not None and self.nbytes > self.limit:
            raise CacheFullError(self.limit)
