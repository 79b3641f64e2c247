"""How threads share a decoder: a sequence is in one call at a time, and steps take turns.

Locks are only ever held by `with`, so an interrupt cannot leave one locked.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

Returned = TypeVar("Returned")


class Turns:
    def __init__(self) -> None:
        self._reset()
        _ALL.add(self)

    def _reset(self) -> None:
        self._running, self._claiming = threading.RLock(), threading.Lock()
        self._last_in_line = threading.Lock()
        self._claims: dict[Any, set[int]] = {}  # by a lock that the claimant holds

    def take(self, work: Callable[..., Returned], *arguments: Any) -> Returned:
        """Run `work` alone, after those who asked before. A plain lock would favour its holder."""
        with (ticket := threading.Lock()):
            ahead, self._last_in_line = self._last_in_line, ticket
            with ahead, self._running:
                return work(*arguments)

    def claim(
        self, things: Iterable[Any], work: Callable[..., Returned], *arguments: Any
    ) -> Returned:
        """Run `work` once no other claim has any of `things`."""
        wanted = set(map(id, things))
        with (ticket := threading.Lock()):
            while rival := self._rival(ticket, wanted):
                with rival:
                    pass
            return work(*arguments)

    def _rival(self, ticket: Any, wanted: set[int]) -> Any:
        with self._claiming:
            claims = {lock: held for lock, held in self._claims.items() if lock.locked()}
            rival = next((lock for lock, held in claims.items() if held & wanted), None)
            self._claims = claims if rival else claims | {ticket: wanted}
            return rival


_ALL: weakref.WeakSet[Turns] = weakref.WeakSet()
_forking = threading.local()


def _wait_for_steps() -> None:
    """A child must not inherit half a step. Calls that are under way do not exist in it."""
    _forking.held = []
    for turns in sorted(_ALL, key=id):
        turns._running.acquire()
        _forking.held.append(turns)


def _resume() -> None:
    while _forking.held:
        _forking.held.pop()._running.release()


def _start_afresh() -> None:
    _forking.held = []
    for turns in _ALL:
        turns._reset()


os.register_at_fork(before=_wait_for_steps, after_in_parent=_resume, after_in_child=_start_afresh)
