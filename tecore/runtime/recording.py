"""Noting the kernel calls that a function makes, instead of running them.

A kernel's builtin hands any call with the wrong count of arguments to Python. So while a thread
records, every builtin is told a count that no call has. At other times this costs nothing.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from tecore.runtime.abi import Binding

Function = Callable[..., Any]


class RecordedCall(NamedTuple):
    kernel: Any  # a Kernel, whose module imports this one
    function: Function  # runs it in the ordinary way
    values: tuple[Any, ...]


_lock = threading.RLock()
_counts: list[tuple[Any, int]] = []  # each builtin's binding, and its true count
_recordings: dict[int, list[RecordedCall]] = {}  # by thread


def _forget_other_threads() -> None:
    """A forked child's new threads may get their identities."""
    global _lock  # noqa: PLW0603
    _lock = threading.RLock()
    if others := set(_recordings) - {threading.get_ident()}:
        for thread in others:
            del _recordings[thread]
        _set_counts()


os.register_at_fork(after_in_child=_forget_other_threads)


def noted(kernel: Any, function: Function, values: tuple[Any, ...]) -> bool:
    """Note the call if this thread is recording. If not, the caller must run it."""
    if (calls := _recordings.get(threading.get_ident())) is not None:
        calls.append(RecordedCall(kernel, function, values))
    return calls is not None


def recordable(kernel: Any, make: Callable[[Function], Any], recover: Function) -> Function:
    """The builtin `make(recover)`, whose calls `record` can see."""

    def divert(*values: Any) -> Any:
        return None if noted(kernel, builtin, values) else recover(*values)

    builtin = refused_while_recording(make(divert))
    return builtin


def refused_while_recording(builtin: Any) -> Function:
    binding = builtin.__self__
    with _lock:
        _counts.append((binding, int(binding[Binding.COUNT])))
        if _recordings:
            binding[Binding.COUNT] = -1
    return builtin


def record(function: Callable[[], Any]) -> tuple[Any, list[RecordedCall]]:
    """Its result, and its kernel calls, which do not run. Other threads' calls still do.

    This is no context manager, because Ctrl-C can come before `__exit__` has done anything, and
    the thread's later calls would then be lost.
    """
    thread, calls = threading.get_ident(), list[RecordedCall]()
    try:
        _recordings[thread] = calls
        _set_counts()
        return function(), calls
    finally:
        _recordings.pop(thread, None)
        _set_counts()


def _set_counts() -> None:
    with _lock:
        for binding, count in _counts:
            binding[Binding.COUNT] = -1 if _recordings else count
