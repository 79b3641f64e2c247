"""A sequence of tokens, with what a decoder's layers keep for it."""

from __future__ import annotations

import os
from array import array
from typing import Any

from tecore.api.paged import integer
from tecore.models.states import files
from tecore.models.states.store import Snapshot, Store


class Sequence:
    """Tokens that a `Decoder` has read. Make one with `sequence()`."""

    def __init__(self, store: Store, snapshot: Snapshot) -> None:
        self._store, self._snapshot = store, snapshot

    def __len__(self) -> int:
        return self._snapshot.length

    def __repr__(self) -> str:
        return f"<tecore sequence of {len(self)} tokens>"

    @property
    def tokens(self) -> list[int]:
        snapshot = self._snapshot
        return snapshot.tokens[: snapshot.length].tolist()

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens.

        After going back a long way, the next `extend` may compute some of them again.
        """
        self._store.turns.claim([self], self._truncate, integer(length, "length"))

    def _truncate(self, length: int) -> None:
        if not 0 <= length <= len(self):
            raise ValueError(f"length is {length}; wanted 0 to the sequence's {len(self)}")
        self._snapshot = self._snapshot.truncated(length)

    def fork(self) -> Sequence:
        """An independent copy. The two share memory for the tokens that they have in common."""
        return self._store.turns.claim([self], self._fork)

    def _fork(self) -> Sequence:
        states = tuple(state.shared() for state in self._snapshot.states)
        self._snapshot = self._snapshot._replace(states=states)
        return Sequence(self._store, self._snapshot.settled())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file from which `Decoder.restore` makes this sequence again, with no prefill."""
        self._store.turns.claim([self], self._save, path)

    def _save(self, path: str | os.PathLike[str]) -> None:
        files.write(path, self._store, self._snapshot.settled())

    __copy__ = fork

    def __deepcopy__(self, memo: Any) -> Sequence:
        return self.fork()

    def __reduce__(self) -> Any:
        raise TypeError("a sequence lives in its decoder's cache; use its `save`, or its `tokens`")

    def _rewind(self, length: int) -> None:
        """As `truncate`, but the rest stay computed, for `_append` to take back."""
        self._snapshot = self._snapshot._replace(ahead=len(self._snapshot.tokens) - length)

    def _append(self, token: int) -> None:
        """Add a token without computing it."""
        snapshot = self._snapshot
        if snapshot.ahead and snapshot.tokens[snapshot.length] == token:
            self._snapshot = snapshot._replace(ahead=snapshot.ahead - 1)
        else:
            snapshot = snapshot.settled()
            self._snapshot = snapshot._replace(tokens=snapshot.tokens + array("i", [token]))
