"""Evaluates TE expressions on one chunk of a row, with the target's own conversions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import te, tirx

from tecore import ir
from tecore.intrinsics import Rounding, VectorUnit
from tecore.intrinsics.portable import ROUNDER, cast, multiply_add
from tecore.ir import Expr

_LLVM_NAMES = {"tirx.fabs": "fabs", "tirx.sqrt": "sqrt", "unfused": "arithmetic.fence"}


def _callee(node: Expr) -> str:
    name = node.op.name if isinstance(node, tvm.ir.Call) else ""
    return node.args[0].value if name == "tirx.call_pure_extern" else name


class Lanes:
    """The `width` elements from `start`. A tail narrower than a chunk is repeated to fill one,
    so it runs the same arithmetic. Whatever does not depend on the position stays scalar.
    """

    def __init__(
        self,
        unit: VectorUnit,
        rows: Mapping[Any, Any],
        scalars: Mapping[Any, Expr],
        roundings: Mapping[int, Rounding],
        start: Expr,
        width: int,
        deinterleaved: bool,
    ) -> None:
        self._unit, self._rows, self._scalars = unit, rows, scalars
        self._roundings = roundings
        self._start, self._width, self._deinterleaved = start, width, deinterleaved
        self._positions: set[Any] = set()
        self._known: dict[Any, Expr] = {}

    def scalar(self, tensor: te.Tensor) -> Expr:
        return self._value(tensor.op.body[0])

    def reduced(self, tensor: te.Tensor) -> Expr:
        """The terms that these elements bring to a reduction."""
        return self.vector(self._value(self._term(tensor)))

    def _term(self, tensor: te.Tensor) -> Expr:
        reduction = tensor.op.body[0]
        self._positions.add(identity(reduction.axis[0].var))
        return reduction.source[0]

    def stored(self, tensor: te.Tensor) -> Expr:
        return ir.pick(self._stage(tensor), range(self._width))

    def vector(self, value: Expr) -> Expr:
        return ir.splat(value, self._unit.chunk)

    def add_once(self, tensor: te.Tensor, total: Expr) -> Expr:
        """Add a sum's terms to its totals, leaving out the lanes that only repeat others."""
        chunk, term = self._unit.chunk, self._term(tensor)
        if self._width == chunk and isinstance(term, tirx.Mul):
            a, b = map(self.vector, self._alike(term.a, term.b))
            return multiply_add(a, b, total)
        terms = self.reduced(tensor)
        if self._width < chunk:
            genuine = self._order() < ir.splat(self._width, chunk, "int32")
            terms = ir.select(genuine, terms, ir.splat(0.0, chunk))
        return total + terms

    def _order(self) -> Expr:
        """Which element of the chunk each lane holds."""
        chunk = self._unit.chunk
        order = [*range(0, chunk, 2), *range(1, chunk, 2)] if self._deinterleaved else range(chunk)
        return ir.pick(tirx.Ramp(0, 1, chunk), order)

    def _offsets(self) -> Expr:
        """Each lane's position, less `start`. It repeats along with a tail's elements."""
        return ir.pick(self._order(), (lane % self._width for lane in range(self._unit.chunk)))

    def _stage(self, tensor: te.Tensor) -> Expr:
        if not tensor.ndim:
            return self._scalars[tensor.op]
        if tensor.op not in self._known:
            if tensor.op in self._rows:
                loaded = self._rows[tensor.op].load(self._start, self._width)
                value = ir.pick(loaded, (lane % self._width for lane in range(self._unit.chunk)))
            else:
                self._positions.add(identity(tensor.op.axis[0].var))
                value = self.vector(self._value(tensor.op.body[0]))
            self._known[tensor.op] = ir.let(value)
        return self._known[tensor.op]

    def _value(self, node: Expr) -> Expr:
        if identity(node) not in self._known:
            self._known[identity(node)] = ir.let(self._lower(node))
        return self._known[identity(node)]

    def _alike(self, *nodes: Expr) -> list[Expr]:
        values = [self._value(node) for node in nodes]
        return [ir.splat(value, max(map(ir.lanes_of, values))) for value in values]

    def _lower(self, node: Expr) -> Expr:
        if identity(node) in self._positions:
            return self.vector(ir.index(self._start)) + cast(self._offsets(), "int64")
        if isinstance(node, tirx.Var | tirx.IntImm | tirx.FloatImm):
            return node
        if isinstance(node, tirx.Cast):
            return self._convert(node)
        if isinstance(node, tirx.Select):
            return tirx.Select(*self._alike(node.condition, node.true_value, node.false_value))
        if isinstance(node, tvm.ir.Call):
            return self._call(node)
        if isinstance(node, tirx.Not):
            return tirx.Not(self._value(node.a))
        if isinstance(node, tirx.Add | tirx.Sub) and ir.dtype_of(node) == "float32":
            return self._sum(node)
        return type(node)(*self._alike(node.a, node.b))

    def _sum(self, node: Expr) -> Expr:
        """Left to LLVM, a product could be fused in one copy of a loop and not in another."""
        sign = -1.0 if isinstance(node, tirx.Sub) else 1.0
        if isinstance(node.a, tirx.Mul):
            a, b, c = self._alike(node.a.a, node.a.b, node.b)
            return multiply_add(a, b, c * sign)
        if isinstance(node.b, tirx.Mul):
            a, b, c = self._alike(node.b.a, node.b.b, node.a)
            return multiply_add(a * sign, b, c)
        return type(node)(*self._alike(node.a, node.b))

    def _call(self, node: Expr) -> Expr:
        name = _callee(node)
        if name == "te.tensor_load":
            if len(node.args) > 1 and isinstance(node.args[1], tirx.IntImm):
                return self._rows[node.args[0].op].load(node.args[1], 1)
            if len(node.args) > 1 and identity(node.args[1]) not in self._positions:
                raise ValueError(f"{node.args[0].name}[{node.args[1]}] is not read in step")
            return self._stage(node.args[0])
        operand = self._value(node.args[-1])
        if name == "tirx.reinterpret":
            return ir.bits(operand, ir.dtype_of(node))
        if name == "tirx.nearbyint":  # exact below 2^22, and baseline x86 has no instruction
            return ir.let(operand + ROUNDER) - ROUNDER
        return ir.llvm(_LLVM_NAMES[name], ir.dtype_of(operand), operand)

    def _convert(self, node: Expr) -> Expr:
        source, result, unit = ir.dtype_of(node.value), ir.dtype_of(node), self._unit
        rounding = self._roundings.get(identity(node), Rounding.ANY_INPUT)
        if result == "int8" and _callee(node.value) == "tirx.nearbyint":
            level = node.value.args[0]
            if rounding is Rounding.ANY_TIE and isinstance(level, tirx.Mul):
                a, b = self._alike(level.a, level.b)
                return unit.product_to_int8(a, b, self._deinterleaved)
            return unit.to_int8(self._value(level), self._deinterleaved)
        if result == "int32" and identity(node.value) in self._positions:
            return self.vector(ir.index(self._start).astype("int32")) + self._offsets()
        value = self._value(node.value)
        if source in ("bfloat16", "float16"):
            return unit.widen(value, source, self._deinterleaved and ir.lanes_of(value) > 1)
        if result == "bfloat16":
            return unit.to_bfloat16(value, rounding, self._deinterleaved)
        return unit.to_float16(value) if result == "float16" else cast(value, result)


def identity(node: Expr) -> int:
    """A node's identity: `==` on expressions builds a comparison."""
    return node.__chandle__()
