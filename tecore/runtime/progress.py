"""Progress of long work, on standard error."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
import threading
import weakref
from typing import Any

_FORMAT = "{desc}: {percentage:3.0f}%|{bar:24}| {n}/{total} {elapsed}{postfix}"
_LOG_INTERVAL = 5.0  # seconds between updates when nothing can be redrawn


def say(line: str) -> None:
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):  # its reader may have gone
            print(line, file=sys.stderr, flush=True)


class _NoLock(contextlib.nullcontext[None]):
    def acquire(self, *_: object) -> bool:
        return True

    def release(self) -> None:
        pass


@functools.cache
def _bar_class() -> Any:
    """tqdm's, without its lock, which stays held after a failed write, an interrupt or a fork."""
    from tqdm import tqdm

    bar: Any = type("Bar", (tqdm,), {"monitor_interval": 0, "_instances": weakref.WeakSet()})
    bar.set_lock(_NoLock())
    return bar


class Progress:
    """A context manager for a bar. An install with --no-deps has no tqdm, and shows none."""

    def __init__(self, label: str, total: int, *, enabled: bool = True) -> None:
        self.label, self.total, self.done = label, total, 0
        self._enabled = enabled and total > 0 and sys.stderr and importlib.util.find_spec("tqdm")
        self._bar: Any = None
        self._drawing = threading.Lock()

    def __enter__(self) -> Progress:
        if self._enabled:
            shown: dict[str, Any] = {"mininterval": 0.1, "miniters": 0, "bar_format": _FORMAT}
            if not sys.stderr.isatty():  # where a second bar must not move the cursor
                shown |= {"mininterval": _LOG_INTERVAL, "position": 0}
            with contextlib.suppress(OSError):  # a reader that has gone is no reason to stop
                self._bar = _bar_class()(
                    desc=self.label, total=self.total, dynamic_ncols=True, **shown
                )
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.advance("stopped" if error_type else "", 0)
        if self._bar is not None:
            with self._drawing, contextlib.suppress(OSError):
                self._bar.close()

    def advance(self, note: str = "", steps: int = 1) -> None:
        """Count finished steps, from any thread. With `steps=0` only the note changes."""
        self.done += steps
        if self._bar is not None:
            with self._drawing, contextlib.suppress(OSError):
                self._bar.set_postfix_str(" ".join(note.split()), refresh=False)
                self._bar.update(steps)
