"""Zeroed memory straight from the system, on huge pages where they help.

malloc would reuse blocks of up to 32 MiB, and clear them on this thread's NUMA node.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import threading
import weakref
from pathlib import Path

import numpy as np

_HUGE_BYTES = 4 << 20
_SLAB_BYTES = 64 << 20
_LARGEST_SHARED = _SLAB_BYTES // 4


def fresh(size: int) -> np.ndarray:
    """Bytes that no thread has touched."""
    return np.frombuffer(_mapped(size), np.uint8)


def for_weights(size: int) -> np.ndarray:
    """The same, but small matrices share huge pages, which makes a decode about 5% faster.

    With several NUMA nodes they do not, since a page lies on only one.
    """
    if size > _LARGEST_SHARED or _node_count() > 1:
        return fresh(size)
    return _slab.take(size)


def _mapped(size: int) -> mmap.mmap:
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"could not get {size:,} bytes of memory") from None
    if size >= _HUGE_BYTES:
        with contextlib.suppress(OSError):  # the kernel may have no huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


@functools.cache
def _node_count() -> int:
    return len(list(Path("/sys/devices/system/node").glob("node[0-9]*")))


class _Slab(threading.local):
    """Hands out a mapping's pages in order. Each array gives its own back when it is dropped."""

    def __init__(self) -> None:
        self._used = _SLAB_BYTES

    def take(self, size: int) -> np.ndarray:
        length = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        if self._used + length > _SLAB_BYTES:
            self._pages, self._used = _mapped(_SLAB_BYTES), 0
        start, self._used = self._used, self._used + length
        array = np.frombuffer(self._pages, np.uint8, size, start)
        release = weakref.finalize(array, self._pages.madvise, mmap.MADV_DONTNEED, start, length)
        release.atexit = False
        return array


_slab = _Slab()
