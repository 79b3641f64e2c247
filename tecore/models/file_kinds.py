"""Knows a file by its first bytes, and maps one into memory."""

from __future__ import annotations

import errno
import mmap
import os
import re
from pathlib import Path

GGUF, SAFETENSORS = "a GGUF file", "a safetensors file"
LFS_POINTER = "a Git LFS pointer, not the file itself (run `git lfs pull`)"
_LOOKED_AT = 64
_KINDS = {
    rb"GGUF": GGUF,
    rb".{4}\0{4}\{": SAFETENSORS,  # the length of a JSON header, and its start
    rb"\Z": "empty",
    rb"version https://git-lfs": LFS_POINTER,
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)": "a web page, as a failed download leaves",
    rb"lmgg|fmgg|tjgg|algg": "a GGML file, the format before GGUF",
    rb"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint",
    rb"\x80[\x02-\x05]": "a pickle, such as an old PyTorch checkpoint",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x7fELF": "a program or a library",
    rb"\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd|BZh": "a compressed archive",
}


class DamagedError(ValueError):
    """Weights that are cut off, or that are not those of their config."""


def kind_of(path: str | os.PathLike[str]) -> str:
    """What completes "the file is ...", or "" if that is not known. A pipe is left unread."""
    if not os.path.isfile(path):
        return ""
    try:
        with open(path, "rb") as file:
            start = file.read(_LOOKED_AT)
    except OSError:  # whoever reads the file says why
        return ""
    return next((kind for magic, kind in _KINDS.items() if re.match(magic, start, re.DOTALL)), "")


def mapped(path: str | os.PathLike[str], wanted: str) -> mmap.mmap:
    """The bytes of a file, read-only. Raises ValueError unless it is of the kind `wanted`."""
    name = Path(path).name
    try:
        if not Path(path).is_file():
            raise ValueError(f"{name} is not a regular file")
        with open(path, "rb") as file:
            if (kind := kind_of(path)) == wanted:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError(f"there is no room in memory to map {name}") from None
        raise ValueError(f"{name} cannot be read ({error.strerror})") from None
    if kind in ("", "empty"):
        raise DamagedError(f"{name} is cut off, damaged or not {wanted}")
    raise DamagedError(f"{name} is not {wanted}: it is {kind}")
