"""The one rule for every file that tecore writes at a user's request.

It replaces only a regular file that the same command could have written. A link is followed, and
stays a link. Afterwards the file is whole, or as it was.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

Content = bytes | Iterable[Any]  # whole, or as buffers
_Recogniser = Callable[[BinaryIO], bool]


class Kind(NamedTuple):
    """What one command writes."""

    description: str  # ends the sentence "it exists and is not ..."
    recognises: _Recogniser
    mode: int = 0o666


def starting_with(*starts: bytes) -> _Recogniser:
    return lambda file: file.read(max(map(len, starts))).startswith(starts)


def check(path: str | os.PathLike[str], kind: Kind) -> Path:
    """Raise unless a file of this kind may be written there. Returns the file behind any links."""
    path = Path(os.path.expanduser(path))
    file = Path(os.path.realpath(path))
    try:
        status = path.stat()
    except FileNotFoundError:
        pass
    else:
        _check_existing(path, status, kind)
    folder = next(each for each in file.parents if each.exists())
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError(f"{path} cannot be written in {folder}")
    return file


def _check_existing(path: Path, status: os.stat_result, kind: Kind) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(f"{path} is a folder, not a regular file; wanted a file's name")
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path} is not a regular file; name another")
    if not os.access(path, os.W_OK):
        raise PermissionError(f"{path} is read-only, so it cannot be written")
    with open(path, "rb") as existing:
        if existing.peek(1) and not kind.recognises(existing):  # an empty file holds nothing
            raise ValueError(
                f"{path} exists and is not {kind.description}; remove it, or name another"
            )


def write(path: str | os.PathLike[str], kind: Kind, content: Content) -> None:
    """Write the file, and any missing folders, if `check` allows it."""
    file = check(path, kind)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, content, kind.mode)


def write_atomically(path: Path, content: Content, mode: int) -> None:
    """Afterwards `path` holds all of `content`, or what it held before.

    A file that is replaced keeps its permissions. A new one gets `mode`, less the umask.
    """
    buffers: Iterable[Any] = [content] if isinstance(content, bytes) else content
    partial = path.with_name(f"{path.name}.{os.urandom(6).hex()}.part")
    try:
        with open(os.open(partial, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode), "wb") as file:
            with contextlib.suppress(OSError):
                os.fchmod(file.fileno(), path.stat().st_mode & 0o777)
            file.writelines(buffers)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
