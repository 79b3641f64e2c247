"""The protocol for what layers keep: a pool for all sequences, and a state for each.

A state never changes. A call works on new ones, and hands them to its sequences when it has
succeeded, so a failed call needs no undoing. For that, a step may write only to memory that the
states before it do not read. A slot is free again when the last state that holds it is dropped.
"""

from __future__ import annotations

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from tecore.models.step import Step


class CacheFullError(MemoryError):
    def __init__(self, limit: int) -> None:
        super().__init__(
            f"the sequences would hold more than max_cache_bytes, {limit:,}; drop or truncate some"
        )


class Lease:
    """The right to one slot of a pool, for as long as this object lives."""

    __slots__ = "__weakref__", "number"

    def __init__(self, number: int) -> None:
        self.number = number


class State(ABC):
    """What one pool's layers keep for one sequence."""

    __slots__ = ()

    @abstractmethod
    def reserved(self, start: int, stop: int) -> State:
        """With room for the tokens at those positions, which follow all that it holds."""

    @abstractmethod
    def advanced(self, stop: int, history: int) -> State:
        """After a step has reached `stop`. Going back `history` tokens should stay cheap."""

    @abstractmethod
    def resumes_at(self, length: int) -> int:
        """The most tokens, up to `length`, that it can be cut back to."""

    @abstractmethod
    def cut(self, length: int) -> State:
        """For a length that `resumes_at` gave."""

    @abstractmethod
    def shared(self) -> State:
        """For both sides of a fork. From now on it copies a slot before writing to it."""

    @abstractmethod
    def saved(self, length: int) -> dict[str, np.ndarray]:
        """Its `length` tokens, in a form that is the same for every target."""


class Feed(ABC):
    """The index arrays through which one step's kernels find a pool's slots."""

    @abstractmethod
    def fill(self, request: int, rows: slice, state: Any, start: int, stop: int) -> None:
        """Before a run: `state` has room for the positions from `start` to `stop`."""


class Pool(ABC):
    """What some layers keep for all sequences. It is made with the limit on their bytes."""

    history = 0  # how many tokens other pools should keep behind them for this one's sake

    @property
    @abstractmethod
    def slots(self) -> Sequence[Slots]: ...

    @abstractmethod
    def empty(self) -> State: ...

    @abstractmethod
    def restored(self, saved: Mapping[str, np.ndarray], length: int) -> State:
        """The inverse of `State.saved`. Raises ValueError or KeyError for other arrays."""

    @abstractmethod
    def feed(self, step: Step) -> Feed: ...


class Slots(ABC):
    """Numbered pieces of memory. A slot's number means the same in each of a pool's layers."""

    def __init__(self, limit: int | None) -> None:
        """`limit` is in bytes."""
        self._limit = limit
        self._leases: dict[int, weakref.ref[Lease]] = {}
        self._free: dict[int, object] = {}

    @property
    @abstractmethod
    def capacity(self) -> int:
        """How many slots its arrays have. A step is recorded again when this changes."""

    @property
    @abstractmethod
    def slot_bytes(self) -> int: ...

    @abstractmethod
    def grow(self, capacity: int) -> None:
        """Replace its arrays, all at once, by copies with that many slots."""

    @property
    def in_use(self) -> int:
        return len(self._leases) - len(self._free)

    def take(self) -> Lease:
        """A free slot, with whatever it held last."""
        number = min(self._free, default=len(self._leases))
        if number >= self.capacity:
            most = 2 * number if self._limit is None else self._limit // self.slot_bytes
            if self._limit is not None and most <= number:
                raise CacheFullError(self._limit)
            self.grow(max(min(2 * number, most), 1))
        lease = Lease(number)
        # The callback is native code, so no interrupt can fall between dropping and freeing.
        give_back = functools.partial(self._free.__setitem__, number)
        self._leases[number] = weakref.ref(lease, give_back)
        self._free.pop(number, None)
        return lease
