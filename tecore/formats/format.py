"""The Format record: what the bits of a weight matrix mean."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

CHUNK = 32  # weights whose codes are stored together; activations are quantised in such groups too
WHOLE_ROW = 0

# e8m0 is 2^(byte - 128). e7m5 is an unsigned float in the top 12 bits, over a 4-bit zero point.
_FIELD_BYTES = {
    "uint8": 1,
    "int8": 1,
    "e8m0": 1,
    "float16": 2,
    "bfloat16": 2,
    "e7m5": 2,
    "float32": 4,
}

Number = Any  # a Python integer, or an int64 expression inside a kernel


class Block(Protocol):
    """The bytes of one block in a file."""

    def __call__(self, at: int, size: int = 1) -> Number:
        """The little-endian unsigned integer of `size` bytes."""


# Each field's bits by name, and a function from k to the codes k to k + 3, one in each byte.
Unpacked = tuple[Mapping[str, Sequence[Number]], Callable[[int], Number]]


@dataclass(frozen=True)
class Field:
    """A number that `span` consecutive weights of a row share."""

    name: str
    dtype: str
    span: int

    @property
    def nbytes(self) -> int:
        return _FIELD_BYTES[self.dtype]


@dataclass(frozen=True)
class Format:
    """weight = product(scale) * (level - zero) + product(offset).

    A level is an unsigned code, or the entry of `levels` that the code picks. A format without a
    scale holds plain numbers of the dtype that it is named after.
    """

    name: str
    bits: int
    scale: tuple[Field, ...] = ()
    zero: int | Field = 0
    offset: tuple[Field, ...] = ()
    levels: tuple[int, ...] = ()
    # For a GGUF type: the bytes of a block in the file, and how to read them.
    file_bytes: int = 0
    unpack: Callable[[Block], Unpacked] | None = None

    @property
    def grouped(self) -> bool:
        return bool(self.scale)

    @property
    def fields(self) -> tuple[Field, ...]:
        zero = (self.zero,) if isinstance(self.zero, Field) else ()
        return tuple(dict.fromkeys((*self.scale, *zero, *self.offset)))

    @property
    def block(self) -> int:
        """The weights after which the layout repeats."""
        return max(CHUNK, *(field.span for field in self.fields))

    @property
    def span(self) -> int:
        """The weights of a chunk that share all their fields."""
        return min(CHUNK, *(field.span or CHUNK for field in self.fields))

    @property
    def has_offset(self) -> bool:
        """Whether levels are shifted by more than a constant."""
        return bool(self.offset) or isinstance(self.zero, Field)

    @property
    def largest_level(self) -> int:
        return max(self.levels, default=(1 << self.bits) - 1)

    def stored_widths(self, k: int) -> list[int]:
        """The bytes of a row of `k` weights, in each array that the format's packer takes."""
        if self.unpack:
            return [k // self.block * self.file_bytes]
        return [k, *((k // each.span if each.span else 1) * each.nbytes for each in self.fields)]

    def check_depth(self, k: int) -> None:
        multiple = max(field.span for field in self.fields)
        if multiple != WHOLE_ROW and k % multiple:
            raise ValueError(f"K is {k}; wanted a multiple of the group size, {multiple}")
