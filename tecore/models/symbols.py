"""The symbolic values that a family's function computes with."""

from __future__ import annotations

import copy
import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from tecore.api.rowwise import RowwiseOp, builtin
from tecore.catalog.definition import BuiltIn
from tecore.catalog.graph import INTEGER_KINDS, Graph
from tecore.models.fields import MAX_VOCAB
from tecore.models.graph import Buffer, Node, Value
from tecore.models.matrices import Packed
from tecore.models.nodes.products import Product
from tecore.models.nodes.rows import Copy, Rowwise
from tecore.models.projections import Projection
from tecore.models.trace import Trace

Shape = tuple[int, ...]


def whole_number(value: Any, name: str, limit: int = MAX_VOCAB) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 0 < value <= limit:
        raise ValueError(f"{name} is {value!r:.60}; wanted a whole number from 1 to {limit:,}")
    return int(value)


def finite_number(value: Any, name: str) -> float:
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if not isinstance(value, numbers.Real) or not abs(float(value)) < 3e38:
        raise ValueError(f"{name} is {value!r:.60}; wanted a finite number")
    return float(value)


def own_floats(given: Any, name: str = "", length: int | None = None) -> np.ndarray:
    """A float32 copy, since a family may go on to change its array. `length` makes it a vector."""
    if length is not None and np.shape(given) != (length,):
        raise ValueError(f"{name} has shape {np.shape(given)}; wanted ({length},)")
    return np.array(given, np.float32, order="C", ndmin=1)


def shape_of(given: int | Sequence[int], name: str) -> Shape:
    sizes = tuple(given) if isinstance(given, tuple | list) else (given,)
    if len(sizes) not in (1, 2):
        raise ValueError(f"{name} is {given!r:.60}; wanted a width, or (heads, size)")
    return tuple(whole_number(each, name) for each in sizes)


class Symbol:
    """One float32 row for each token. `shape` is (width,), or (heads, size) for a row of heads."""

    __array_ufunc__ = None  # so that `weights * x` comes here

    def __init__(self, trace: Trace, value: Value, shape: Shape | None = None) -> None:
        self.trace, self.value, self.shape = trace, value, shape or (value.width,)

    def __repr__(self) -> str:
        return f"<symbolic value of shape {self.shape}>"

    @property
    def heads(self) -> int:
        return math.prod(self.shape[:-1])

    def after(self, node: Node, shape: Shape | None = None) -> Symbol:
        """The result of a node, which joins this value's trace."""
        self.trace.add(node)
        return Symbol(self.trace, node.result, shape)

    def reshape(self, *shape: int) -> Symbol:
        """The same row, as (width,) or (heads, size). One length may be -1."""
        sizes = tuple(shape[0]) if shape and isinstance(shape[0], tuple | list) else shape
        known = math.prod(whole_number(each, "a length") for each in sizes if each != -1)
        sizes = tuple(self.value.width // known if each == -1 else each for each in sizes)
        if math.prod(sizes) != self.value.width:
            raise ValueError(f"cannot reshape {self.shape} to {shape}")
        return Symbol(self.trace, self.value, shape_of(sizes, "the shape"))

    def split(self, *sizes: int) -> list[Symbol]:
        """Consecutive parts of the last axis, which `sizes` must add up to."""
        stops = list(itertools.accumulate(whole_number(each, "a size") for each in sizes))
        if stops[-1:] != [self.shape[-1]]:
            raise ValueError(f"cannot split {self.shape} into {sizes}: they must add up to it")
        return [self._columns(stop - size, stop) for size, stop in zip(sizes, stops, strict=True)]

    def _columns(self, start: int, stop: int) -> Symbol:
        value, shape = self.value, (*self.shape[:-1], stop - start)
        if self.heads == 1:
            return Symbol(self.trace, value.columns(start, stop - start), shape)
        out, writer = (Buffer(math.prod(shape)),), self.trace.writers[value.buffer]
        if isinstance(writer, Product) and writer is not self.trace.head:
            (matrix,) = writer.projection.matrices
            if not isinstance(matrix.form, Packed):  # then taking some of its rows costs nothing
                rows = np.arange(value.start, value.stop).reshape(self.shape)[:, start:stop].ravel()
                part = Projection([matrix.reordered(rows)], writer.projection.names)
                return self.after(Product(dict(writer.inputs), out, part), shape)
        return self.after(Copy({"x": value}, out, self.heads, (start, stop)), shape)

    def elementwise(self, name: str, **arguments: Any) -> Symbol:
        """One of the catalog's ops on the whole row, whatever its heads."""
        return self.after(Rowwise.of(name, self.value.width, x=self.value, **arguments), self.shape)

    def _operand(self, other: Any) -> Value | np.ndarray:
        if isinstance(other, Symbol):
            if other.value.width != self.value.width or other.trace is not self.trace:
                raise ValueError(f"the shapes {self.shape} and {other.shape} do not match")
            return other.value
        weights = np.asarray(other, np.float32)
        if weights.size != self.value.width and weights.shape not in ((), (1,), self.shape[-1:]):
            raise ValueError(f"the shapes {self.shape} and {weights.shape} do not match")
        return np.resize(weights, self.value.width)

    def __add__(self, other: Any) -> Symbol:
        return self.elementwise("add_residual", residual=self._operand(other))

    def __mul__(self, other: Any) -> Symbol:
        if not isinstance(other, Symbol) and np.size(other) == 1:
            factor = finite_number(other, "the factor")
            # A weight's value must not choose the kernels, which are built without weights.
            is_needless = factor == 1 and not isinstance(other, np.ndarray | np.float32)
            return self if is_needless else self.elementwise("scale", factor=factor)
        if isinstance(other, Symbol) and other.value.width != self.value.width:
            rows, factors = sorted([self, other], key=lambda each: -each.value.width)
            if factors.value.width == 1 or factors.shape == (rows.heads, 1):
                arguments = {"x": rows.value, "factor": factors.value}
                node = Rowwise.of("scale_row", rows.value.width, factors.heads, **arguments)
                return self.after(node, rows.shape)
        return self.elementwise("multiply", factor=self._operand(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Symbol:
        return self * -1.0

    def __sub__(self, other: Any) -> Symbol:
        return self + -other

    def __rsub__(self, other: Any) -> Symbol:
        return -self + other

    def __truediv__(self, other: Any) -> Symbol:
        if isinstance(other, Symbol):
            raise TypeError("to divide by a symbolic value, write a @tecore.rowwise op")
        return self * (1 / other)

    def _has_no_numbers(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "a symbolic value has no numbers yet, so Python cannot branch on it, compare it or "
            "index it; use `split`, or te.if_then_else in a @tecore.rowwise op"
        )

    __bool__ = __float__ = __int__ = __getitem__ = __array__ = _has_no_numbers
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _has_no_numbers
    __hash__ = object.__hash__

    def __tecore_apply__(self, op: RowwiseOp, values: Sequence[Any]) -> Any:
        """What calling a row-wise op on this value gives. It sees each head as a row."""
        is_built_in = isinstance(op._definition, BuiltIn)
        if not is_built_in:  # a copy keeps today's graphs, whatever its function reads later
            op = self.trace.memo.get(op) or self.trace.memo.setdefault(op, copy.copy(op))
        node = Rowwise({}, (), op, {}, self.heads)
        arrays = {}
        for argument, value in zip(op._definition.arguments, values, strict=True):
            name = argument.name
            if not argument.is_array:
                node.constants[name] = finite_number(value, name)
            elif isinstance(value, Symbol):
                node.inputs[name], arrays[name] = value.value, value.shape
            elif value is not None or not argument.optional:
                constant = own_floats(value)
                arrays[name] = constant.shape
                node.constants[name] = constant.ravel() if self.heads == 1 else constant
        outline, hidden = op._definition.outline(node.absent), self.shape[-1]
        for name, shape in arrays.items():
            same_rows = shape[:-1] == self.shape[:-1] or (name in node.constants and not shape[1:])
            if not same_rows or shape[-1] not in (hidden, _reach(outline, name, hidden)):
                raise ValueError(f"{name} has shape {shape}; {op.__name__} wants {self.shape}")
        if is_built_in and hidden % op.ratio:
            raise ValueError(f"{op.__name__} wants an even width, not {hidden}")
        if len(arrays) == 1 and is_built_in and op.elementwise:
            node.heads = 1
        lengths = [1 if each is None else each for each in outline.lengths(hidden)]
        node.outputs = tuple(Buffer(self.heads * whole_number(n, "a length")) for n in lengths)
        self.trace.add(node)
        results = tuple(
            Symbol(self.trace, buffer.whole, (*self.shape[:-1], length))
            for buffer, length in zip(node.outputs, lengths, strict=True)
        )
        return results if outline.is_tuple else results[0]

    def apply(self, name: str, *values: Any) -> Symbol:
        """One of the catalog's row-wise ops."""
        return builtin(name)(self, *values)


def _reach(outline: Graph | BuiltIn, name: str, hidden: int) -> int:
    """Where an op's reads of one array end, if it plainly reads only a first part."""
    if isinstance(outline, BuiltIn):
        return hidden
    reads = [each for each in outline.reads if each.what == name]
    if not reads or any(x.guard is not None or outline.stride(x.at) is None for x in reads):
        return hidden

    def integer(number: int, position: int = 0) -> int:
        kind, _, inputs, text = outline.nodes[number]
        if not inputs:
            return {"length": hidden, "position": position}[kind] if not text else int(text)
        return INTEGER_KINDS[kind](*(integer(each, position) for each in inputs))

    return 1 + max(integer(x.at, at) for x in reads for at in (0, integer(x.extent) - 1))


def symbolic(value: Any, name: str = "x") -> Symbol:
    if not isinstance(value, Symbol):
        raise TypeError(f"{name} is of type {type(value).__name__}; wanted a symbolic value")
    return value
