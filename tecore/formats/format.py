"""The Format record: what the bits of a weight matrix mean."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

CHUNK = 32  # weights whose codes are stored together
WHOLE_ROW = 0

_FIELD_BITS = {
    **{f"uint{bits}": bits for bits in (4, 8, 9, 10, 12, 13)},
    "int8": 8,
    "odd4": 4,  # 2 * bits + 1
    "e8m0": 8,  # 2^(byte - 128)
    "e4m3": 8,  # half of that float8, and never negative
    "e7m5": 16,  # an unsigned float in the top 12 bits, over a 4-bit zero point
    "float16": 16,
    "bfloat16": 16,
    "float32": 32,
}

Number = Any  # a Python integer, an array of them, or an int64 expression inside a kernel


class Block(Protocol):
    """The bytes of one block in a file."""

    def __call__(self, at: int, size: int = 1) -> Number:
        """The little-endian unsigned integer of `size` bytes."""


# For each field's name, a function from n to the bits of its nth value. For "codes", a function
# from k to the codes k to k + 3, one in each byte.
Unpacked = Mapping[str, Callable[[int], Number]]


@dataclass(frozen=True)
class Field:
    """A number that `span` consecutive weights of a row share."""

    name: str
    dtype: str
    span: int

    @property
    def bits(self) -> int:
        return _FIELD_BITS[self.dtype]

    @property
    def nbytes(self) -> int:
        """The whole bytes that hold one value."""
        return -(-self.bits // 8)

    @property
    def is_float(self) -> bool:
        return "int" not in self.dtype and self.dtype != "odd4"


@dataclass(frozen=True)
class Grid:
    """A table whose entries each hold a 4-bit code for several consecutive weights."""

    index: Field  # picks the entry for its span
    entries: Callable[[], np.ndarray]  # uint8 [entry, weight]


@dataclass(frozen=True)
class Format:
    """weight = (factor * product(scale) * (level - zero) + product(offset)) * row_scale.

    A weight's code is its `bits` stored bits, joined to those that the `grid` gives it. Its level
    is that code, or the entry of `levels` that the code picks. A format without a scale holds plain
    numbers of the dtype that it is named after.
    """

    name: str
    bits: int
    scale: tuple[Field, ...] = ()
    zero: int | Field = 0
    offset: tuple[Field, ...] = ()
    levels: tuple[int, ...] = ()
    grid: Grid | None = None
    factor: float = 1.0  # a power of two
    row_scale: Field | None = None
    # The activations are int8, and this many share a scale. Where that is more than a chunk, the
    # first field of `scale` spans as many, and any second one is a small integer.
    activation_span: int = CHUNK
    # If not 0, the most that eight magnitudes may add up to: in each 16 activations, the first two
    # of every four, and the last two. Where they would not, fewer than 127 steps are used, which
    # real activations almost never need. Sums of 16 bits can then hold twice as many products.
    activation_bound: int = 0
    # For a GGUF type: the bytes of a block in the file, and how to read them.
    file_bytes: int = 0
    unpack: Callable[[Block], Unpacked] | None = None
    least_block: int = CHUNK  # for a file whose blocks are longer than any field's span

    @property
    def grouped(self) -> bool:
        return bool(self.scale)

    @property
    def fields(self) -> tuple[Field, ...]:
        """In the order in which they are stored."""
        index = self.grid.index if self.grid else None
        parts = index, *self.scale, self.zero, *self.offset, self.row_scale
        return tuple(dict.fromkeys(each for each in parts if isinstance(each, Field)))

    @property
    def block(self) -> int:
        """The weights after which the layout repeats."""
        return max(self.least_block, *(field.span for field in self.fields))

    @property
    def span(self) -> int:
        """The weights of a chunk that share a scale and an offset."""
        return min(CHUNK, *(field.span or CHUNK for field in self.scale))

    @property
    def has_offset(self) -> bool:
        """Whether levels are shifted by more than a constant."""
        return bool(self.offset) or isinstance(self.zero, Field)

    @property
    def largest_level(self) -> int:
        if self.levels:
            return max(self.levels)
        return int(self.grid.entries().max()) if self.grid else (1 << self.bits) - 1

    @property
    def stored_fields(self) -> tuple[Field, ...]:
        """Those that the packer takes as arrays of their own, after the codes or a file's data."""
        if self.unpack:
            return (self.row_scale,) if self.row_scale else ()
        return self.fields

    def stored_widths(self, k: int) -> list[int]:
        """The bytes of a row of `k` weights, in each array that the format's packer takes."""
        first = k // self.block * self.file_bytes if self.unpack else k
        rest = ((k // each.span if each.span else 1) * each.nbytes for each in self.stored_fields)
        return [first, *rest]

    def check_depth(self, k: int) -> None:
        multiple = max(field.span for field in self.fields)
        if multiple != WHOLE_ROW and k % multiple:
            raise ValueError(f"K is {k}; wanted a multiple of the group size, {multiple}")
