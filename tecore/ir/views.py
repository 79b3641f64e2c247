"""Strided arrays as a kernel sees them: reading a DLTensor, addressing rows, finding overlaps."""

from __future__ import annotations

from enum import IntEnum

from tvm import tirx

from tecore import ir
from tecore.ir import Expr, Pointer


class Word(IntEnum):
    """The int64 words that `describe` writes for an array."""

    DATA = 0
    NDIM = 1
    SHAPE = 2
    STRIDES = 3
    ITEM_BYTES = 4
    COUNT = 5
    LOW = 6  # the range of addresses that it touches
    HIGH = 7
    ROWS = 8  # the product of all dimensions but the last
    ROW_STRIDE = 9  # or RAGGED, if one stride does not step through all rows
    FOLDED = 10  # whether two of its elements might share memory
    CONTIGUOUS = 11


RAGGED = -(1 << 62)


def _geometry(words: Pointer) -> tuple[Expr, Pointer, Pointer]:
    shape, strides = Pointer(words[Word.SHAPE], "int64"), Pointer(words[Word.STRIDES], "int64")
    return words[Word.NDIM], shape, strides


def describe(tensor: Expr, address: Expr, spare_strides: Expr) -> None:
    """Fill the words at `address` from a DLTensor."""
    words, fields = Pointer(address, "int64"), Pointer(tensor, "int64")
    item = ir.let(ir.index(fields.view("uint8")[21]) // 8)
    data = ir.let(fields[0] + fields[5])
    compact = ir.let(fields[4] == 0)
    words[Word.DATA], words[Word.ITEM_BYTES] = data, item
    words[Word.NDIM], words[Word.SHAPE] = fields.view("int32")[4], fields[3]
    words[Word.STRIDES] = ir.select(compact, spare_strides, fields[4])
    ndim, shape, strides = _geometry(words)

    count, rows, row_stride = ir.Cell(1), ir.Cell(1), ir.Cell(0)
    low, high, nested = ir.Cell(0), ir.Cell(1), ir.Cell(True)
    contiguous = ir.Cell(True)
    with ir.loop(ndim) as from_end:
        axis = ir.let(ndim - 1 - from_end)
        with ir.when(compact):
            strides[axis] = count.get()
        length, stride = shape[axis], strides[axis]
        with ir.when(length != 1):
            contiguous.set(tirx.all(contiguous.live, stride == count.live))
            count.set(count.live * length)
            nested.set(tirx.all(nested.live, stride >= high.live - low.live))
            low.add(tirx.min(stride * (length - 1), 0))
            high.add(tirx.max(stride * (length - 1), 0))
            with ir.when(from_end > 0):
                follows = ir.select(stride == row_stride.live * rows.live, row_stride.live, RAGGED)
                row_stride.set(ir.select(rows.live == 1, stride, follows))
                rows.set(rows.live * length)
    empty = count.get() == 0
    words[Word.COUNT], words[Word.ROWS] = count.get(), rows.get()
    words[Word.ROW_STRIDE], words[Word.FOLDED] = row_stride.get(), 0
    words[Word.CONTIGUOUS] = contiguous.get()
    words[Word.LOW] = ir.select(empty, 0, data + low.get() * item)
    words[Word.HIGH] = ir.select(empty, 0, data + high.get() * item)
    with ir.when(tirx.Not(tirx.any(empty, nested.get()))):
        _find_folds(words)


def _find_folds(words: Pointer) -> None:
    """No element repeats if each axis steps over everything that the finer axes span."""
    ndim, shape, strides = _geometry(words)
    with ir.loop(ndim) as axis, ir.when(shape[axis] > 1):
        step, span = ir.let(tirx.abs(strides[axis])), ir.Cell(1)
        with ir.loop(ndim) as other:
            other_step = ir.let(tirx.abs(strides[other]))
            with ir.when(tirx.all(other != axis, other_step <= step)):
                span.add(other_step * (shape[other] - 1))
        with ir.when(step < span.get()):
            words[Word.FOLDED] = 1


def locate(address: Expr, row: Expr, result: Expr) -> None:
    """The offset of a row, whatever the leading strides."""
    ndim, shape, strides = _geometry(Pointer(address, "int64"))
    rest, offset = ir.Cell(row), ir.Cell(0)
    with ir.loop(ndim - 1) as from_end:
        axis = ir.let(ndim - 2 - from_end)
        length = shape[axis]
        offset.add(tirx.truncmod(rest.live, length) * strides[axis])
        rest.set(tirx.truncdiv(rest.live, length))
    Pointer(result, "int64")[0] = offset.get()


class Relation(IntEnum):
    APART = 0
    SAME = 1
    UNKNOWN = 2


def relate(first: Expr, second: Expr, result: Expr) -> None:
    """Tell how two arrays lie whose address ranges intersect.

    Slices of one larger array interleave without touching: some stride is a period within which
    they occupy different intervals.
    """
    a, b = Pointer(first, "int64"), Pointer(second, "int64")
    (ndim, shape, strides), (other_ndim, other_shape, other_strides) = _geometry(a), _geometry(b)
    relation = Pointer(result, "int64")
    same = ir.Cell(tirx.all(*(a[w] == b[w] for w in (Word.DATA, Word.NDIM, Word.ITEM_BYTES))))
    with ir.loop(tirx.min(ndim, other_ndim)) as axis:
        steps_alike = tirx.any(shape[axis] == 1, strides[axis] == other_strides[axis])
        same.set(tirx.all(same.live, shape[axis] == other_shape[axis], steps_alike))
    relation[0] = ir.select(same.get(), int(Relation.SAME), int(Relation.UNKNOWN))
    with ir.loop(ndim) as axis, ir.when(relation[0] == int(Relation.UNKNOWN)):
        period = ir.let(tirx.abs(strides[axis]) * a[Word.ITEM_BYTES])
        with ir.when(period > 0):
            (start, width), (other_start, other_width) = _within(a, period), _within(b, period)
            gap = ir.let((other_start - start) % period)
            with ir.when(tirx.all(gap >= width, gap + other_width <= period)):
                relation[0] = int(Relation.APART)


def _within(words: Pointer, period: Expr) -> tuple[Expr, Expr]:
    """Where an array starts and how far it reaches, leaving out whole periods."""
    ndim, shape, strides = _geometry(words)
    item = words[Word.ITEM_BYTES]
    start, width = ir.Cell(words[Word.DATA]), ir.Cell(item)
    with ir.loop(ndim) as axis:
        step = ir.let(strides[axis] * item)
        with ir.when(tirx.truncmod(step, period) != 0):
            reach = ir.let(step * (shape[axis] - 1))
            start.add(tirx.min(reach, 0))
            width.add(tirx.abs(reach))
    return start.get(), width.get()


class View:
    """An array argument. An absent optional one has no elements and a null address."""

    def __init__(self, name: str, dtype: str, words: Pointer, present: Expr) -> None:
        self.name, self.dtype, self.words, self.present = name, dtype, words, present
        self.data = Pointer(words[Word.DATA], dtype)
        self.ndim, self._shape, self._strides = _geometry(words)
        self.count, self.rows = words[Word.COUNT], words[Word.ROWS]
        self.row_stride = words[Word.ROW_STRIDE]

    def length(self, axis: Expr) -> Expr:
        return self._shape[axis]

    def stride(self, axis: Expr) -> Expr:
        return self._strides[axis]

    def row(self, row: Expr) -> Pointer:
        offset = ir.Cell(row * self.row_stride)
        with ir.when(self.row_stride == RAGGED, rare=True):
            result = ir.stack("int64", 1)
            ir.subroutine(locate, self.words.address, ir.index(row), result.address)
            offset.set(result[0])
        return (self.data + offset.get()).fixed()
