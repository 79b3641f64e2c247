"""The build cache: one folder a target, of files that end in their own checksum.

It is disposable, and has a size past which the least recently used entries go. An entry appears
whole or not at all, one process builds it while others wait, and a damaged one counts as missing.
Where nothing can be stored, kernels are built each time.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import re
import stat
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from tecore.runtime.outputs import write_atomically
from tecore.targets import ALL_TARGETS, Target

_CHECKSUM_BYTES = 32
_DEFAULT_MEGABYTES = 500
_OWN_FILE = re.compile(r"\w+-[0-9a-f]{24}\.(so|obj|json)(\.lock|\.\w+\.part)?")
_problems: dict[str, object] = {}
_held_locks: set[int] = set()


def root() -> Path:
    if chosen := os.environ.get("TECORE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    # A user without a home, as containers have, must not get a folder called "~".
    bases = os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache"), "/.cache"
    return Path(next(filter(os.path.isabs, bases))) / "tecore"


def capacity() -> int:
    """The most bytes that the cache keeps, over all targets."""
    text = os.environ.get("TECORE_CACHE_MB", "").strip() or str(_DEFAULT_MEGABYTES)
    if not re.fullmatch("[0-9]{1,12}", text) or not int(text):
        raise ValueError(f"TECORE_CACHE_MB is {text!r:.40}; wanted a positive whole number")
    return int(text) * 10**6


def path_of(target: Target, name: str) -> Path:
    return root() / target.name / name


def warn_once(problem: str) -> None:
    mine = object()
    if _problems.setdefault("first", mine) is mine:  # one step, so two threads cannot both win
        message = f"tecore: {problem}. Kernels still run, but every process compiles them again."
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _is_private(folder: Path) -> bool:
    """Whoever can write here can run code in this process."""
    status = folder.stat()
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def read(target: Target, name: str) -> bytes | None:
    path = path_of(target, name)
    try:
        stored = path.read_bytes() if _is_private(path.parent) else b""
    except OSError:
        return None
    content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
    if _checksum(name, content) != checksum:
        return None
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(path)  # the time of its last use, which access times do not reliably give
    return content


def fetch(target: Target, name: str, make: Callable[[], bytes]) -> bytes:
    """An entry's content, made and stored if it is missing."""
    if (content := read(target, name)) is not None:
        return content
    path, most_bytes = path_of(target, name), capacity()
    with _lock(path) as usable:
        if (content := read(target, name)) is None:
            content = make()
            if usable:
                _store(path, content)
                _evict(most_bytes, keep=path)
    return content


def _store(path: Path, content: bytes) -> None:
    try:
        for stale in path.parent.glob(f"{path.name}.*.part"):  # from a writer that was killed
            stale.unlink(missing_ok=True)
        write_atomically(path, content + _checksum(path.name, content), 0o600)
    except FileNotFoundError:
        pass  # the cache was cleared meanwhile
    except OSError as error:
        warn_once(f"the cache in {root()} cannot be written ({error.strerror})")


def _evict(most_bytes: int, keep: Path) -> None:
    """Remove the least recently used. A process that has loaded one keeps its code."""
    files = _own_files()
    excess = sum(status.st_size for status in files.values()) - most_bytes
    for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
        if excess <= 0:
            break
        if path != str(keep) and not path.endswith(".lock"):
            with contextlib.suppress(OSError):
                os.unlink(path)
            excess -= files[path].st_size


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[bool]:
    """Keeps out other processes and other threads. Yields whether the entry can be stored."""
    lock = path.with_name(f"{path.name}.lock")
    try:
        root().mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(0o700, exist_ok=True)
        if not _is_private(path.parent):
            raise PermissionError(0, f"other users can write to {path.parent}")
        descriptor = os.open(lock, os.O_CREAT | os.O_RDWR, 0o600)
    except OSError as error:
        warn_once(f"the cache in {root()} cannot be used ({error.strerror})")
        descriptor = None
    if descriptor is None:
        yield False
        return
    _held_locks.add(descriptor)
    try:
        # The lock only saves work, so a file system without locks is no obstacle.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield True
        with contextlib.suppress(OSError):
            lock.unlink()  # whoever waits on it will find the entry
    finally:
        _held_locks.discard(descriptor)
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _drop_inherited_locks() -> None:
    """A lock must die with its process, and a forked child would keep it alive."""
    while _held_locks:
        os.close(_held_locks.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)


def _own_files() -> dict[str, os.stat_result]:
    """By path. Anything else in the cache's folder is left alone."""
    files = {}
    for target in ALL_TARGETS:
        with contextlib.suppress(OSError), os.scandir(root() / target.name) as folder:
            for entry in folder:
                with contextlib.suppress(FileNotFoundError):  # another process removed it
                    if _OWN_FILE.fullmatch(entry.name) and entry.is_file():
                        files[entry.path] = entry.stat()
    return files


def entries() -> dict[Path, int]:
    """Each finished entry, and its size in bytes."""
    files = _own_files()
    finished = (path for path in sorted(files) if not path.endswith((".lock", ".part")))
    return {Path(path): files[path].st_size for path in finished}


def clear() -> None:
    """Remove the cache's own files, and the folders that this empties."""
    for path in map(Path, _own_files()):
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            path.parent.rmdir()
