"""From a function written in TE to a `Graph`. Whatever is not listed here is refused by name."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from tecore.catalog.branches import refusing_branches
from tecore.catalog.graph import Argument, Graph, Node, Output, Read, varies
from tecore.catalog.lazy import Expr, te, tirx

MAX_NODES = 1000
MAX_DEPTH = 100
MAX_PARAMETERS = 12  # arguments and results together
_MAX_STEPS = 50 * MAX_NODES
_MAX_INTEGER = 1 << 31

_BINARY = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Min", "Max", "And", "Or")},
    **{name: name.lower() for name in ("LT", "LE", "EQ", "Div", "FloorDiv")},
    "FloorMod": "mod",
}
_MIRRORED = {"GT": "lt", "GE": "le"}
_FUNCTIONS = ["abs", "ceil", "erf", "exp", "floor", "isnan", "log", "log2", "log10", "pow"]
_FUNCTIONS += ["round", "rsqrt", "sigmoid", "sqrt", "tanh", "trunc"]
_SYNONYMS = {"fabs": "abs", "nearbyint": "round"}
# Each reducer's kind, its identity here, and TE's.
_LARGEST = float(np.finfo(np.float32).max)
_REDUCERS = {
    "Add": ("sum", 0.0, 0.0),
    "Max": ("maximum", -math.inf, -_LARGEST),
    "Min": ("minimum", math.inf, _LARGEST),
}
_SIGNS = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "FloorDiv": "//", "FloorMod": "%"}
_SIGNS |= {"LT": "<", "LE": "<=", "GT": ">", "GE": ">=", "EQ": "==", "NE": "!="}


class DefinitionError(ValueError):
    """TE that the row schedule cannot do."""


def trace(
    function: Callable[..., Any], name: str, arguments: Sequence[Argument], absent: Sequence[str]
) -> Graph:
    """Call `function` on symbols, with None for the arrays in `absent`."""
    tracer = Tracer(name)
    given = {each.name: None if each.name in absent else tracer.symbol(each) for each in arguments}
    returned = tracer.call(function, **given)
    is_tuple = isinstance(returned, tuple | list)
    values = list(returned) if is_tuple else [returned]
    if not 0 < len(values) <= MAX_PARAMETERS - len(arguments):
        raise DefinitionError(
            f"{name} has {len(arguments)} arguments and {len(values)} results; wanted at least one "
            f"result, and at most {MAX_PARAMETERS} in all"
        )
    try:
        results = tuple(map(tracer.result, values))
    except RecursionError:
        raise tracer.too_large() from None
    parts = tuple(tracer.nodes), tuple(tracer.reads), tuple(tracer.divisors)
    return Graph(name, tuple(arguments), tuple(absent), *parts, results, is_tuple)


@dataclass(frozen=True)
class Scope:
    """Where an expression stands: what its axes mean, and which positions evaluate it."""

    extent: int
    guard: int | None = None
    axes: tuple[tuple[int, int | None], ...] = ()  # None where a reduction may not use the axis
    stage: str = ""


class Tracer:
    """Turns TE expressions into the nodes of a graph."""

    _DTYPES: ClassVar = {"float32": "float32", "int32": "int64", "int64": "int64", "bool": "bool"}
    _NO_INDEX = "an index cannot depend on data"

    def __init__(self, name: str) -> None:
        self._name = name
        self.nodes: list[Node] = []
        self.reads: dict[Read, None] = {}
        self.divisors: dict[int, None] = {}
        self._numbers: dict[Node, int] = {}
        self._varies: list[bool] = []
        self._is_index: list[bool] = []  # an integer or a condition that no data enters
        self._depths: list[int] = []
        self._seen: dict[tuple[int, Scope], tuple[int, Expr]] = {}
        self._hidden = tirx.Var("H", "int64")
        self._variables = {handle_of(self._hidden): self._node("length", "int64")}
        self._arrays: dict[Any, str] = {}
        self._position = self._node("position", "int64")
        self._once = Scope(self._constant(1, "int64"))

    def symbol(self, argument: Argument) -> Any:
        if argument.is_array:
            tensor = te.placeholder((self._hidden,), "float32", argument.name)
            self._arrays[tensor.op] = argument.name
            return tensor
        variable = tirx.Var(argument.name, "float32")
        self._variables[handle_of(variable)] = self._node("scalar", "float32", text=argument.name)
        self._seen[handle_of(variable), self._once] = self._variables[handle_of(variable)], variable
        return variable

    def call(self, function: Callable[..., Any], /, *symbols: Any, **named: Any) -> Any:
        why = "Python cannot branch on a TE value; use te.if_then_else, te.all and te.any"
        with refusing_branches(lambda condition: self._refusal(condition, self._once, why)):
            return function(*symbols, **named)

    def result(self, returned: Any) -> Output:
        if isinstance(returned, te.TensorSlice):
            if any(isinstance(each, slice) for each in returned.indices):
                raise DefinitionError(
                    f"{self._name} returns a Python slice; write te.compute((n,), lambda j: "
                    f"{returned.tensor.name}[start + j])"
                )
            returned = returned.asobject()
        if not hasattr(returned, "ty"):
            raise DefinitionError(
                f"{self._name} returns {type(returned).__name__}; wanted a te.Tensor, a TE "
                "expression, or a tuple of them"
            )
        length = None
        if not isinstance(returned, te.Tensor):
            value = self._value(returned, self._once)
        elif returned.ndim:
            length = self._length(returned.shape[0], self._once)
            value = self._element(returned, [self._position], Scope(length))
        else:
            value = self._element(returned, [], self._once)
        if self.nodes[value].dtype != "float32":
            raise self._refusal(returned, self._once, "a result must be float32")
        return Output(value, length)

    def too_large(self) -> DefinitionError:
        return DefinitionError(
            f"{self._name} is too large: with its stages inlined, an op may have {MAX_NODES} "
            f"operations, {MAX_DEPTH} deep"
        )

    def _refusal(self, expression: Any, scope: Scope, why: str) -> DefinitionError:
        where = f" in the stage {scope.stage!r}" if scope.stage else ""
        return DefinitionError(f"{self._name} cannot compile `{_text(expression)}`{where}: {why}")

    def _node(self, kind: str, dtype: str, *inputs: int, text: str = "") -> int:
        node = Node(kind, dtype, inputs, text)
        if node not in self._numbers:
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
            self._varies.append(varies(node, (self._varies[each] for each in inputs)))
            self._is_index.append(self._may_index(node) and all(self._is_index[n] for n in inputs))
            self._depths.append(1 + max((self._depths[each] for each in inputs), default=0))
            if len(self.nodes) > MAX_NODES or self._depths[-1] > MAX_DEPTH:
                raise self.too_large()
        return self._numbers[node]

    def _may_index(self, node: Node) -> bool:
        return node.dtype != "float32"

    def _constant(self, value: float, dtype: str = "float32") -> int:
        exact = float(np.float32(value)) if dtype == "float32" else int(value)
        return self._node("constant", dtype, text=repr(exact))

    def _float(self, kind: str, *inputs: int) -> int:
        return self._node(kind, "float32", *inputs)

    def _length(self, expression: Expr, scope: Scope) -> int:
        node = self._value(expression, scope)
        if self._varies[node] or not self._is_index[node]:
            raise self._refusal(expression, scope, "it may depend only on the row's length")
        return node

    def _value(self, expression: Expr, scope: Scope) -> int:
        key = handle_of(expression), scope
        if key not in self._seen:
            if len(self._seen) > _MAX_STEPS:
                raise self.too_large()
            dtype = self._DTYPES.get(str(getattr(expression.ty, "dtype", "")))
            if dtype is None:
                raise self._refusal(expression, scope, "values are float32, int32, int64 or bool")
            # Holding the expression keeps its address from being used again.
            self._seen[key] = self._convert(expression, dtype, scope), expression
        return self._seen[key][0]

    def _convert(self, expression: Expr, dtype: str, scope: Scope) -> int:
        kind = type(expression).__name__
        if kind in ("IntImm", "FloatImm"):
            if kind == "IntImm" and abs(expression.value) > _MAX_INTEGER:
                raise self._refusal(expression, scope, "integers are limited to 2^31")
            return self._constant(expression.value, dtype)
        if kind == "Select":
            parts = expression.condition, expression.true_value, expression.false_value
            return self._select(parts, dtype, scope)
        if kind == "Not":
            return self._node("not", dtype, self._value(expression.a, scope))
        special = {"Var": self._variable, "Cast": self._cast, "Call": self._call}
        return special.get(kind, self._binary)(expression, dtype, scope)

    def _variable(self, expression: Expr, dtype: str, scope: Scope) -> int:
        known = {**self._variables, **dict(scope.axes)}
        if handle_of(expression) not in known:
            raise self._refusal(expression, scope, "it is neither an argument nor the stage's axis")
        if (node := known[handle_of(expression)]) is None:
            why = "a reduction gives one value for the row, so it cannot depend on this index"
            raise self._refusal(expression, scope, why)
        return node

    def _cast(self, expression: Expr, dtype: str, scope: Scope) -> int:
        value = self._value(expression.value, scope)
        source = self.nodes[value].dtype
        if source == dtype:
            return value
        if source == "bool":
            return self._node("select", dtype, value, *(self._constant(n, dtype) for n in (1, 0)))
        if dtype == "bool":
            zero = self._constant(0, source)
            return self._node("not", dtype, self._node("eq", dtype, value, zero))
        if dtype == "int64":
            raise self._refusal(expression, scope, "to round, use te.floor or te.round")
        return self._float("to_float", value)

    def _binary(self, expression: Expr, dtype: str, scope: Scope) -> int:
        kind = type(expression).__name__
        if kind not in (*_BINARY, *_MIRRORED, "NE") or (kind == "Div" and dtype != "float32"):
            raise self._refusal(expression, scope, "the row schedule has no such operation")
        a, b = self._value(expression.a, scope), self._value(expression.b, scope)
        if kind == "NE":
            return self._node("not", dtype, self._node("eq", dtype, a, b))
        if kind in _MIRRORED:
            return self._node(_MIRRORED[kind], dtype, b, a)
        if kind in ("FloorDiv", "FloorMod"):
            if dtype == "float32":
                raise self._refusal(expression, scope, "it is for integers; use te.floor")
            self._note_divisor(expression, scope)
        if kind == "Add" and dtype == "float32":
            return self._sum(a, b)
        return self._node(_BINARY[kind], dtype, a, b)

    def _note_divisor(self, division: Expr, scope: Scope) -> None:
        self.divisors[self._length(division.b, scope)] = None

    def _sum(self, a: int, b: int) -> int:
        """1 + erf(z) and 1 + tanh(z) cancel for negative z. The forms that do not are faster."""
        for one, other in (self.nodes[a], self.nodes[b]), (self.nodes[b], self.nodes[a]):
            if one == Node("constant", "float32", (), "1.0") and other.kind in ("erf", "tanh"):
                return self._float(f"one_plus_{other.kind}", *other.inputs)
        return self._float("add", a, b)

    def _select(self, parts: Sequence[Expr], dtype: str, scope: Scope) -> int:
        condition = self._value(parts[0], scope)
        if_true = self._value(parts[1], self._guarded(scope, condition, True))
        if_false = self._value(parts[2], self._guarded(scope, condition, False))
        return self._node("select", dtype, condition, if_true, if_false)

    def _guarded(self, scope: Scope, condition: int, holds: bool) -> Scope:
        """The scope narrowed by whatever the condition says of positions and lengths alone."""
        if self._is_index[condition]:
            guard = condition if holds else self._node("not", "bool", condition)
            if scope.guard is not None:
                guard = self._node("and", "bool", scope.guard, guard)
            return replace(scope, guard=guard)
        if self.nodes[condition].kind == ("and" if holds else "or"):
            for part in self.nodes[condition].inputs:
                scope = self._guarded(scope, part, holds)
        return scope

    def _call(self, expression: Expr, dtype: str, scope: Scope) -> int:
        name, operands = _callee(expression), list(expression.args)
        if name == "tensor_load":
            indices = [self._value(each, scope) for each in operands[1:]]
            if not all(self._is_index[each] for each in indices):
                raise self._refusal(expression, scope, self._NO_INDEX)
            return self._element(operands[0], indices, scope)
        if name == "if_then_else":
            return self._select(operands, dtype, scope)
        if name not in _FUNCTIONS:
            raise self._refusal(expression, scope, f"the functions are {', '.join(_FUNCTIONS)}")
        values = [self._value(each, scope) for each in operands]
        if any(self.nodes[each].dtype != "float32" for each in values):
            raise self._refusal(expression, scope, "its operands must be float32")
        if name == "isnan":
            return self._node("not", dtype, self._node("eq", dtype, *values, *values))
        if name == "rsqrt":
            return self._float("div", self._constant(1.0), self._float("sqrt", *values))
        return self._float(name, *values)

    def _element(self, tensor: te.Tensor, indices: list[int], scope: Scope) -> int:
        op = tensor.op
        if tensor.ndim > 1:
            raise self._refusal(tensor, scope, "a stage is a row or a scalar, not a matrix")
        if op not in self._arrays and not isinstance(op, te.ComputeOp):
            raise self._refusal(tensor, scope, "it is neither an argument nor made by te.compute")
        may_stray = False
        if indices:
            length = self._length(tensor.shape[0], scope)
            # What does not vary is read ahead of the sweep, even one of no length.
            where = scope if self._varies[indices[0]] or scope.guard is not None else self._once
            inside = (indices[0], length) == (self._position, where.extent)
            guard = None if inside else where.guard
            if op in self._arrays or not inside:
                what = self._arrays.get(op) or "the stage " + re.sub(r"\W", "_", op.name)[:40]
                self.reads[Read(what, indices[0], length, where.extent, guard)] = None
            may_stray = guard is not None
            if length == self._once.extent and op not in self._arrays:
                indices = [self._constant(0, "int64")]
        if op in self._arrays:
            kind = "guarded_load" if may_stray else "load"
            return self._node(kind, "float32", *indices, text=self._arrays[op])
        body = op.body[tensor.value_index]
        axes = tuple(zip((handle_of(axis.var) for axis in op.axis), indices, strict=True))
        if isinstance(body, tirx.Reduce):
            fixed = tuple((axis, None if self._varies[at] else at) for axis, at in axes)
            return self._reduce(body, replace(self._once, axes=fixed, stage=op.name))
        return self._value(body, replace(scope, axes=axes, stage=op.name))

    def _reduce(self, reduction: Expr, outer: Scope) -> int:
        combiner = reduction.combiner
        result = combiner.result[0]
        kind, identity, usual = _REDUCERS.get(type(result).__name__, ("", 0.0, 0.0))
        if not (
            kind
            and len(reduction.source) == 1
            and not reduction.init
            and {handle_of(result.a), handle_of(result.b)}
            == {handle_of(combiner.lhs[0]), handle_of(combiner.rhs[0])}
            and getattr(combiner.identity_element[0], "value", None) in (identity, usual)
            and str(reduction.ty.dtype) == "float32"
        ):
            why = "the reductions are te.sum, te.max and te.min of float32, without `init`"
            raise self._refusal(reduction, outer, why)
        if len(reduction.axis) != 1:
            raise self._refusal(reduction, outer, "a reduction has one axis")
        (axis,) = reduction.axis
        start, extent = (self._length(each, outer) for each in (axis.dom.min, axis.dom.extent))
        at = self._position
        if self.nodes[start].text != "0":
            at = self._node("add", "int64", at, start)
        scope = replace(outer, extent=extent, axes=(*outer.axes, (handle_of(axis.var), at)))
        condition = self._value(reduction.condition, scope)
        if self.nodes[condition].text == "1":
            return self._float(kind, extent, self._value(reduction.source[0], scope))
        term = self._value(reduction.source[0], self._guarded(scope, condition, True))
        return self._float(
            kind, extent, self._float("select", condition, term, self._constant(identity))
        )


def handle_of(expression: Expr) -> int:
    return expression.__chandle__()


def _callee(call: Expr) -> str:
    name = str(getattr(call.op, "name", call.op)).rpartition(".")[2]
    return _SYNONYMS.get(name, name)


def _text(node: Any, depth: int = 5) -> str:
    """An expression much as its author wrote it. TVM's printer names no tensor."""

    def listed(parts: Sequence[Any]) -> str:
        return ", ".join(_text(each, depth - 1) for each in parts)

    kind = type(node).__name__
    if kind in ("Tensor", "Var"):
        return str(node.name)
    if kind.endswith("Imm"):
        return repr(node.value)
    if not depth:
        return "..."
    if kind in _SIGNS:
        inner = f"{_text(node.a, depth - 1)} {_SIGNS[kind]} {_text(node.b, depth - 1)}"
        return inner if depth == 5 else f"({inner})"
    if kind == "Call" and _callee(node) == "tensor_load":
        return f"{node.args[0].name}[{listed(node.args[1:])}]"
    name = _callee(node) if kind == "Call" else kind.lower()
    if kind == "Cast":
        name = str(node.ty.dtype)
    fields = ("condition", "true_value", "false_value", "value", "a", "b")
    parts = getattr(node, "args", None) or getattr(node, "source", None)
    return f"{name}({listed(parts or [getattr(node, f) for f in fields if hasattr(node, f)])})"
