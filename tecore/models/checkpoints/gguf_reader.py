"""Reads a GGUF file's metadata and maps its tensors.

The gguf package makes several arrays for each token of a vocabulary, which takes seconds, and
believes every count. This reader steps over arrays, and decodes one when it is asked for.
"""

from __future__ import annotations

import math
import mmap
import os
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tecore.models.file_kinds import GGUF, mapped

MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 20
MAX_ITEMS = 1 << 24  # in one array; the largest vocabularies have half a million merges
MAX_NAME_BYTES = 1 << 16
MAX_STRING_BYTES = 1 << 28

# ggml's number for a type: its name, and the weights and the bytes of one block.
TENSOR_TYPES = {
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    9: ("Q8_1", 32, 36),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    24: ("I8", 1, 1),
    25: ("I16", 1, 2),
    26: ("I32", 1, 4),
    27: ("I64", 1, 8),
    28: ("F64", 1, 8),
    29: ("IQ1_M", 256, 56),
    30: ("BF16", 1, 2),
    34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
    40: ("NVFP4", 64, 36),
    41: ("Q1_0", 128, 18),
    42: ("Q2_0", 64, 18),
    43: ("F8_E4M3", 1, 1),
}

# The types of metadata, with struct's letter for each that is a number.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9


@dataclass(frozen=True)
class GgufTensor:
    kind: str  # the type's name, such as "Q4_K"
    shape: tuple[int, ...]  # in NumPy's order: the last is the length of a row
    data: np.ndarray  # uint8 [..., bytes of a row], mapped read-only from the file


@dataclass(frozen=True)
class GgufFile:
    metadata: Metadata
    tensors: dict[str, GgufTensor]


@dataclass(frozen=True)
class _Array:
    """An array of metadata, still in the file."""

    file: mmap.mmap
    kind: int
    count: int
    start: int
    stop: int

    def decode(self) -> list[Any]:
        data = self.file[self.start : self.stop]
        if self.kind != _STRING:
            return list(struct.unpack(f"<{self.count}{_NUMBERS[self.kind]}", data))
        length_at = struct.Struct("<Q").unpack_from
        strings = []
        stop = 0
        for _ in range(self.count):
            start = stop + 8
            stop = start + length_at(data, stop)[0]
            strings.append(data[start:stop].decode("utf-8", "replace"))
        return strings


class Metadata(Mapping[str, Any]):
    """A file's keys, as Python numbers, strings and lists. A list is decoded at each look-up."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        return value.decode() if isinstance(value, _Array) else value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def length(self, key: str) -> int | None:
        """An array's length, without decoding it. None if the key is absent or is no array."""
        value = self._values.get(key)
        return value.count if isinstance(value, _Array) else None


class _Damaged(ValueError):
    """What is wrong with a file, without its name."""


class _Cursor:
    """A position in a file. Every read is checked against the file's end."""

    def __init__(self, file: mmap.mmap) -> None:
        self.file = file
        self.position = 0
        self.subject = "the header"  # what is being read, for errors

    def skip(self, size: int) -> int:
        """Step over `size` bytes, and return where they start."""
        start = self.position
        if size > len(self.file) - start:
            raise _Damaged(f"{self.subject} runs past the end of the file")
        self.position += size
        return start

    def number(self, letter: str) -> Any:
        start = self.skip(struct.calcsize(f"<{letter}"))
        return struct.unpack_from(f"<{letter}", self.file, start)[0]

    def count(self, things: str, limit: int, letter: str = "Q") -> int:
        count = self.number(letter)
        if count > limit:
            raise _Damaged(f"{self.subject} claims {count:,} {things}, over the limit of {limit:,}")
        return count

    def string(self, limit: int) -> str:
        start = self.skip(self.count("bytes of text", limit))
        return self.file[start : self.position].decode("utf-8", "replace")

    def value(self) -> Any:
        kind = self.number("I")
        if kind == _ARRAY:
            return self._array()
        if kind == _STRING:
            return self.string(MAX_STRING_BYTES)
        return self.number(self._letter(kind))

    def _letter(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise _Damaged(f"{self.subject} has the unknown type {kind}")
        return _NUMBERS[kind]

    def _array(self) -> _Array:
        kind = self.number("I")
        count = self.count("items", MAX_ITEMS)
        if kind == _STRING:
            start = self.skip(self._size_of_strings(count))
        else:
            start = self.skip(count * struct.calcsize(f"<{self._letter(kind)}"))
        return _Array(self.file, kind, count, start, self.position)

    def _size_of_strings(self, count: int) -> int:
        # This loop is nearly all of the time that opening takes.
        length_at = struct.Struct("<Q").unpack_from
        file, position = self.file, self.position
        try:
            for _ in range(count):
                position += 8 + length_at(file, position)[0]
        except (struct.error, OverflowError):
            raise _Damaged(f"{self.subject} runs past the end of the file") from None
        return position - self.position


def read_gguf(path: str | os.PathLike[str]) -> GgufFile:
    """Raises ValueError, with the file's name, for anything but a whole GGUF file."""
    name = Path(path).name
    cursor = _Cursor(mapped(path, GGUF))
    try:
        cursor.skip(len(b"GGUF"))
        _check_version(name, cursor.number("I"))
        tensor_count = cursor.count("tensors", MAX_TENSORS)
        metadata = _read_metadata(cursor, cursor.count("keys", MAX_KEYS))
        return GgufFile(metadata, _read_tensors(name, cursor, tensor_count, _alignment(metadata)))
    except _Damaged as error:
        raise ValueError(f"{name} is cut off or damaged: {error}") from None


def _check_version(name: str, version: int) -> None:
    if version and version & 0xFFFF == 0:
        raise ValueError(f"{name} is big-endian; tecore reads little-endian GGUF files")
    if version not in (2, 3):
        raise ValueError(f"{name} is GGUF version {version}; tecore reads versions 2 and 3")


def _read_metadata(cursor: _Cursor, count: int) -> Metadata:
    values: dict[str, Any] = {}
    for index in range(count):
        cursor.subject = f"the name of key {index}"
        key = cursor.string(MAX_NAME_BYTES)
        cursor.subject = f"the key {key[:100]!r}"
        if key in values:
            raise _Damaged(f"{cursor.subject} is stored twice")
        values[key] = cursor.value()
    return Metadata(values)


def _alignment(metadata: Metadata) -> int:
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise _Damaged("general.alignment is not a power of two")
    return alignment


def _read_tensors(
    file_name: str, cursor: _Cursor, count: int, alignment: int
) -> dict[str, GgufTensor]:
    entries: dict[str, tuple[int, tuple[int, ...], int]] = {}
    for index in range(count):
        cursor.subject = f"the name of tensor {index}"
        name = cursor.string(MAX_NAME_BYTES)
        cursor.subject = f"the tensor {name[:100]!r}"
        if name in entries:
            raise _Damaged(f"{cursor.subject} is stored twice")
        rank = cursor.count("dimensions", 4, "I")
        sizes = [cursor.count("rows or columns", 1 << 40) for _ in range(rank)]
        if (number := cursor.number("I")) not in TENSOR_TYPES:
            raise ValueError(f"{file_name}: {cursor.subject} has the unknown type {number}")
        entries[name] = number, tuple(reversed(sizes)), cursor.number("Q")

    tensors = {}
    first = cursor.position + -cursor.position % alignment
    for name, (number, shape, offset) in entries.items():
        cursor.subject = f"the tensor {name[:100]!r}"
        kind, block_weights, block_bytes = TENSOR_TYPES[number]
        *rows, columns = shape or (1,)
        if columns % block_weights:
            raise _Damaged(
                f"{cursor.subject} has rows of {columns}, but {kind}'s blocks hold {block_weights}"
            )
        # As llama.cpp does, require each to follow the last: that catches a wrong size or type.
        cursor.skip(-cursor.position % alignment)
        if first + offset != cursor.position:
            raise _Damaged(f"{cursor.subject} does not start where the one before it ends")
        stored = (*rows, columns // block_weights * block_bytes)
        if math.prod(filter(None, stored)) > len(cursor.file):
            raise _Damaged(f"{cursor.subject} is larger than the file")
        start = cursor.skip(math.prod(stored))
        data = np.frombuffer(cursor.file, np.uint8, cursor.position - start, start)
        tensors[name] = GgufTensor(kind, shape, data.reshape(stored))
    return tensors
