"""The build cache: one folder a target, of files that end in their own checksum.

It is disposable. An entry appears whole or not at all, one process builds it while others wait,
and a damaged one counts as missing. Where nothing can be stored, kernels are built each time.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import re
import stat
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from tecore.target import ALL_TARGETS, Target

_CHECKSUM_BYTES = 32
_OWN_FILE = re.compile(r"\w+-[0-9a-f]{24}\.(so|obj|json)(\.lock|\.\w+\.part)?")
_warned: list[str] = []


def root() -> Path:
    if chosen := os.environ.get("TECORE_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    base = os.environ.get("XDG_CACHE_HOME", "")
    return (
        Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache")).absolute() / "tecore"
    )


def path_of(target: Target, name: str) -> Path:
    return root() / target.name / name


def warn_once(problem: str) -> None:
    if not _warned:
        _warned.append(problem)
        message = f"tecore: {problem}. Kernels still run, but every process compiles them again."
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _is_private(folder: Path) -> bool:
    """Whoever can write here can run code in this process."""
    status = folder.stat()
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def read(target: Target, name: str) -> bytes | None:
    path = path_of(target, name)
    try:
        stored = path.read_bytes() if _is_private(path.parent) else b""
    except OSError:
        return None
    content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
    return content if hashlib.sha256(content).digest() == checksum else None


def fetch(target: Target, name: str, make: Callable[[], bytes]) -> bytes:
    """An entry's content, made and stored if it is missing."""
    if (content := read(target, name)) is not None:
        return content
    path = path_of(target, name)
    with _lock(path) as usable:
        if (content := read(target, name)) is None:
            content = make()
            try:
                if usable:
                    for stale in path.parent.glob(
                        f"{name}.*.part"
                    ):  # from a writer that was killed
                        stale.unlink()
                    write_atomically(path, content + hashlib.sha256(content).digest(), 0o600)
            except OSError as error:
                warn_once(f"the cache in {root()} cannot be written ({error.strerror})")
    return content


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[bool]:
    try:
        root().mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(0o700, exist_ok=True)
        if not _is_private(path.parent):
            raise PermissionError(0, "other users can write to it")
        descriptor = os.open(f"{path}.lock", os.O_CREAT | os.O_RDWR, 0o600)
    except OSError as error:
        warn_once(f"the cache in {root()} cannot be used ({error.strerror})")
        descriptor = None
    if descriptor is None:
        yield False
        return
    try:
        # A POSIX lock dies with its process and is not inherited by a fork. It only saves work,
        # so a file system without locks is no obstacle.
        with contextlib.suppress(OSError):
            fcntl.lockf(descriptor, fcntl.LOCK_EX)
        yield True
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes, mode: int) -> None:
    descriptor, partial = tempfile.mkstemp(".part", f"{path.name}.", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.chmod(partial, mode)
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise


def _own_files() -> list[Path]:
    """Anything else in the cache's folder is left alone."""
    found = (path for target in ALL_TARGETS for path in (root() / target.name).glob("*"))
    return sorted(path for path in found if _OWN_FILE.fullmatch(path.name) and path.is_file())


def entries() -> dict[Path, int]:
    """Each finished entry, and its size in bytes."""
    sizes = {}
    for path in _own_files():
        if path.suffix not in (".lock", ".part"):
            with contextlib.suppress(FileNotFoundError):  # another process is clearing
                sizes[path] = path.stat().st_size
    return sizes


def clear() -> None:
    """Remove the cache's own files, and the folders that this empties."""
    for path in _own_files():
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            path.parent.rmdir()
