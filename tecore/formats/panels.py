"""Where each byte of a packed weight matrix lies. Nothing else knows packed sizes.

After a header, rows of the matrix are packed `columns` at a time into panels. A panel holds the
fields that span a whole row, then blocks along K: a block's fields, then its codes, chunk by chunk
and plane by plane. Each of those is cut into pieces, and the columns' pieces are interleaved, so
that one load gives an instruction its operand. The columns' values of a field lie bit against bit.

Sizes and positions may be Python integers or a kernel's expressions.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np

from tecore.formats.format import CHUNK, WHOLE_ROW, Field, Format, Number
from tecore.formats.weights import FORMATS

HEADER_BYTES = 64  # int64 layout id, N and K
BARE_MULTIPLE = 32  # a matrix whose sides are multiples of this can be packed in its own bytes
STEP_MULTIPLE = 8  # a plain K is padded to this many steps, so that any unrolling divides it


class Column(IntEnum):
    """The rows of the float32 [4, N] array that goes with plain int8 weights."""

    SCALE = 0
    SUM = 1  # as int32
    AZP_ADJ = 2
    BIAS = 3


@dataclass(frozen=True)
class Plane:
    """Bits `low` to `low + bits` of a chunk's codes, which take 4 * `bits` bytes a column."""

    low: int
    bits: int
    # Whether codes k and k + 4 of each eight lie at the same place in the two nibbles of a byte.
    paired: bool = False

    @property
    def run(self) -> int:
        """How many consecutive codes lie in consecutive bytes, at one shift."""
        return 4 if self.paired else min(8, 4 * self.bits)

    def place(self, k: int) -> tuple[int, int]:
        """The byte that holds code `k`, and its shift."""
        if self.paired:
            word, slot = divmod(k // 8, 4 // self.bits)
            return 4 * word + k % 4, slot * self.bits + (k & 4)
        turn, per_byte = k // self.run, 8 // self.bits
        return turn // per_byte * self.run + k % self.run, turn % per_byte * self.bits


@dataclass(frozen=True)
class Panels:
    format: Format
    columns: int
    depth: int  # consecutive weights of one column that an instruction takes

    @classmethod
    def of(cls, layout: Mapping[str, Any]) -> Panels:
        """From the `layout` of a kernel's record."""
        return cls(FORMATS[layout["dtype"]], layout["panel_columns"], layout["depth"])

    @property
    def layout(self) -> dict[str, int | str]:
        return {
            "format": "panels",
            "dtype": self.format.name,
            "panel_columns": self.columns,
            "depth": self.depth,
            "depth_multiple": self.block,
            "header_bytes": HEADER_BYTES,
        }

    @property
    def identity(self) -> int:
        """The header's first word, by which a kernel knows that it can read the panels."""
        return zlib.crc32(repr(sorted(self.layout.items())).encode()) >> 1

    @property
    def block(self) -> int:
        """What K is padded to a multiple of."""
        return self.format.block if self.format.grouped else self.depth * STEP_MULTIPLE

    @property
    def planes(self) -> tuple[Plane, ...]:
        """One for each power of two in the count of bits, widest first."""
        bits = self.format.bits
        widths = (width for width in (8, 4, 2, 1) if bits & width)
        return tuple(Plane(bits & -2 * width, width, self.paired) for width in widths)

    @property
    def paired(self) -> bool:
        """Whether the parts of a code are joined for two weights at once, in a byte's nibbles."""
        grid = self.format.grid
        return grid.index.span == 8 if grid else self.format.bits == 3

    @property
    def block_bytes(self) -> int:
        return self._fields_bytes() + self.columns * self.block * self.format.bits // 8

    @property
    def chunk_bytes(self) -> int:
        """On average, since a block's fields come first."""
        return self.block_bytes * CHUNK // self.block

    def padded(self, k: Number) -> Number:
        return (k + (self.block - 1)) // self.block * self.block

    def panel_bytes(self, k: Number) -> Number:
        return self._head_bytes() + self.padded(k) // self.block * self.block_bytes

    def nbytes(self, n: Number, k: Number) -> Number:
        return HEADER_BYTES + (n + (self.columns - 1)) // self.columns * self.panel_bytes(k)

    def field_at(self, field: Field, chunk: Number, k: int = 0) -> Number:
        """Where in a panel the columns' values of `field` are, for weight `k` of a chunk."""
        if field.span == WHOLE_ROW:
            return self._head_bytes(field)
        start, within = self._block_of(chunk)
        nth = (within * CHUNK + k) // field.span
        return start + self._fields_bytes(field) + nth * (self.columns * field.bits // 8)

    def piece(self, plane: Plane) -> int:
        """The bytes of one column that lie together."""
        return min(self.depth, plane.run)

    def codes_at(self, plane: Plane, chunk: Number, byte: int, column: Number = 0) -> Number:
        """Where in a panel one byte of a chunk's plane is."""
        (start, within), piece = self._block_of(chunk), self.piece(plane)
        inside = (4 * plane.low + byte // piece * piece) * self.columns + byte % piece
        whole_chunks = within * (4 * self.format.bits * self.columns)
        return start + whole_chunks + column * piece + (self._fields_bytes() + inside)

    def to_rows(self, packed: np.ndarray, n: int, k: int) -> np.ndarray:
        """The same weights in an order that no target shapes: uint8 [N, a row's bytes]."""
        rows = self._room_for_rows(n, k)
        for ours, theirs, pieces, bits in self._pairs(packed, rows, k):
            _transpose(ours, theirs, (pieces, self.columns), bits)
        return rows[:n, : self._row_bytes(k)]

    def from_rows(self, rows: np.ndarray, packed: np.ndarray, k: int) -> None:
        """The reverse of `to_rows`."""
        if rows.dtype != np.uint8 or rows.shape[1:] != (self._row_bytes(k),):
            raise ValueError(f"the stored weights are not rows of {k} in {self.format.name}")
        packed[:HEADER_BYTES].view(np.int64)[:3] = self.identity, len(rows), k
        padded = self._room_for_rows(len(rows), k)
        padded[: len(rows), : self._row_bytes(k)] = rows
        for ours, theirs, pieces, bits in self._pairs(packed, padded, k):
            _transpose(theirs, ours, (self.columns, pieces), bits)

    def _row_bytes(self, k: int) -> int:
        if self.format.grouped:
            return replace(self, columns=1).panel_bytes(k)
        return k * self.format.bits // 8

    def _room_for_rows(self, n: int, k: int) -> np.ndarray:
        shape = -(-n // self.columns) * self.columns, self.panel_bytes(k) // self.columns
        return np.zeros(shape, np.uint8)

    def _pairs(
        self, packed: np.ndarray, rows: np.ndarray, k: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray, int, int]]:
        """Each section's bytes in both orders, as [panel, block, a part for each column, byte],
        with the count and the bits of a column's pieces."""
        columns, count = self.columns, len(rows) // self.columns
        ours = packed[HEADER_BYTES:].reshape(count, self.panel_bytes(k))
        theirs, head = rows.reshape(count, columns, rows.shape[1]), self._head_bytes() // columns
        for whole_row in True, False:
            blocks = 1 if whole_row else self.padded(k) // self.block
            size = head if whole_row else self.block_bytes // columns
            first, at = 0 if whole_row else head, 0
            a = ours[:, first * columns :][:, : blocks * size * columns]
            a = a.reshape(count, blocks, size * columns)
            b = theirs[..., first:][..., : blocks * size].reshape(count, columns, blocks, size)
            for pieces, bits in self._sections(whole_row):
                stop = at + pieces * bits // 8
                here = a[..., at * columns : stop * columns]
                there = b[..., at:stop].swapaxes(1, 2)
                yield here.reshape(there.shape), there, pieces, bits
                at = stop

    def _sections(self, whole_row: bool) -> Iterator[tuple[int, int]]:
        """The count and the bits of the pieces in each part of a panel's head, or of a block."""
        for field in self.format.fields:
            if (field.span == WHOLE_ROW) == whole_row:
                yield 1 if whole_row else self.block // field.span, field.bits
        if whole_row:
            return
        if not self.format.grouped:
            yield STEP_MULTIPLE, self.depth * self.format.bits
            return
        for plane in self.planes * (self.block // CHUNK):
            yield 4 * plane.bits // self.piece(plane), 8 * self.piece(plane)

    def _block_of(self, chunk: Number) -> tuple[Number, Number]:
        """Where a chunk's block starts, and how many chunks come before it there."""
        per_block = self.block // CHUNK
        block, within = chunk >> per_block.bit_length() - 1, chunk & per_block - 1
        return self._head_bytes() + block * self.block_bytes, within

    def _before(self, field: Field | None) -> tuple[Field, ...]:
        fields = self.format.fields
        return fields[: fields.index(field)] if field else fields

    def _head_bytes(self, before: Field | None = None) -> int:
        return self.columns * sum(each.nbytes for each in self._before(before) if not each.span)

    def _fields_bytes(self, before: Field | None = None) -> int:
        spanning = (each for each in self._before(before) if each.span)
        return self.columns * sum(self.block // each.span * each.bits // 8 for each in spanning)


def _transpose(source: np.ndarray, target: np.ndarray, shape: tuple[int, int], bits: int) -> None:
    """Copy matrices whose elements have `bits` bits, transposed. Each fills the last two axes."""
    if bits % 8:
        source = np.unpackbits(source, axis=-1, bitorder="little")
    size = bits if bits % 8 else bits // 8
    turned = source.reshape(*source.shape[:2], *shape, size).swapaxes(2, 3).reshape(source.shape)
    target[...] = np.packbits(turned, axis=-1, bitorder="little") if bits % 8 else turned
