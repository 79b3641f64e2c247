"""A graph evaluated as it stands, in float64, with a bound on what float32 may make of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tecore.catalog.graph import LOADS, REDUCTIONS, Graph
from tecore.reference.bounds import F32_EPS, F32_TINY, Array, Expected, rounded_once, wide

_LARGEST = float(np.finfo(np.float32).max)
_SUM_ERROR = 32 * F32_EPS  # of the sum of the terms' magnitudes
_FUNCTION_ERROR = 8 * F32_EPS

erfc = np.vectorize(math.erfc, otypes=[float])


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


_STEPS: dict[str, Any] = {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "round": np.rint}
_SMOOTH: dict[str, Callable[[Array], Array]] = {
    **{name: getattr(np, name) for name in ("exp", "log", "log2", "log10", "sqrt", "tanh")},
    "erf": np.vectorize(math.erf, otypes=[float]),
    "sigmoid": sigmoid,
    "one_plus_erf": lambda x: erfc(-x),
    "one_plus_tanh": lambda x: 2 * sigmoid(2 * x),
}
_NUMPY_NAMES = {"sub": "subtract", "mul": "multiply", "div": "divide", "pow": "power"}
_NUMPY_NAMES |= {"floordiv": "floor_divide", "max": "maximum", "min": "minimum", "select": "where"}
_NUMPY_NAMES |= {"lt": "less", "le": "less_equal", "eq": "equal", "to_float": "float64"}
_NUMPY_NAMES |= {kind: f"logical_{kind}" for kind in ("and", "or", "not")}


def numpy_function(kind: str) -> Callable[..., Array]:
    """What computes a node from its inputs."""
    return {**_SMOOTH, **_STEPS}.get(kind) or getattr(np, _NUMPY_NAMES.get(kind, kind))


class _Value(NamedTuple):
    exact: Any  # it broadcasts to [rows, positions]
    error: Any = 0.0  # for a condition, whether it might go either way


def expected(graph: Graph, given: Mapping[str, Any]) -> list[Expected]:
    """Each result, for arrays of one or two dimensions."""
    x = given[graph.arguments[0].name]
    evaluator = _Evaluator(graph, given, x.shape[-1])
    results = []
    with np.errstate(all="ignore"):
        for result, length in zip(graph.results, graph.lengths(x.shape[-1]), strict=True):
            columns = 1 if length is None else length
            found = evaluator.value(result.value, columns)
            shape = x.shape[:-1] if length is None else (*x.shape[:-1], length)
            full = len(np.atleast_2d(x)), columns
            value, error = (np.broadcast_to(each, full).reshape(shape) for each in found)
            dtype = np.dtype(np.float32) if length is None else x.dtype
            results.append(rounded_once(value, np.where(np.isnan(error), np.inf, error), dtype))
    return results


class _Evaluator:
    def __init__(self, graph: Graph, given: Mapping[str, Any], hidden: int) -> None:
        self._graph, self._given, self._hidden = graph, given, hidden
        self._known: dict[tuple[int, int], _Value] = {}

    def value(self, node: int, extent: int) -> _Value:
        key = node, extent if self._graph.varies[node] else 1
        if key not in self._known:
            self._known[key] = self._evaluate(*key)
        return self._known[key]

    def _evaluate(self, node: int, extent: int) -> _Value:
        kind, dtype, inputs, text = self._graph.nodes[node]
        if kind in REDUCTIONS:
            return self._reduce(kind, *inputs)
        if not inputs:
            leaves: dict[str, Callable[[], Any]] = {
                "constant": lambda: np.array(float(text)).astype(dtype.replace("32", "64")),
                "length": lambda: np.int64(self._hidden),
                "position": lambda: np.arange(extent),
                "scalar": lambda: wide(np.float32(self._given[text])),
            }
            return _Value(leaves[kind]())
        operands = [self.value(each, extent) for each in inputs]
        if kind in LOADS:
            rows, index = np.atleast_2d(self._given[text]), np.ravel(operands[0].exact)
            return _Value(wide(np.take(rows, index, axis=1, mode="clip")))
        exact = numpy_function(kind)(*(each.exact for each in operands))
        error = _error(kind, exact, *operands)
        if dtype == "float32":
            exact = np.where(np.abs(exact) > _LARGEST, exact * np.inf, exact)
            if kind in ("add", "sub", "mul", "div", "to_float"):
                error = error + F32_EPS * np.abs(exact) + 2.0**-149
            error = np.where(np.isfinite(exact), error, 0.0)
        return _Value(exact, error)

    def _reduce(self, kind: str, length: int, term: int) -> _Value:
        extent = max(int(self.value(length, 1).exact), 0)
        found = self.value(term, extent)
        shape = np.broadcast_shapes(np.shape(found.exact), (1, extent))
        terms, errors = (np.broadcast_to(each, shape) for each in found)
        if kind == "sum":
            errors = errors + _SUM_ERROR * np.abs(terms)
            return _Value(terms.sum(1, keepdims=True), errors.sum(1, keepdims=True))
        none = -np.inf if kind == "maximum" else np.inf
        extreme = getattr(np, kind).reduce(terms, 1, keepdims=True, initial=none)
        return _Value(extreme, errors.max(1, keepdims=True, initial=0.0))


def _error(kind: str, exact: Array, *operands: _Value) -> Array:
    """What the operands' errors, and a function's own, may do to a result."""
    (a, a_error), (b, b_error) = operands[0], operands[-1]
    if kind in _STEPS or kind in _SMOOTH:
        function = {**_STEPS, **_SMOOTH}[kind]
        # An exponential rounds its argument once more.
        reach = a_error + (kind not in _STEPS and not kind.startswith("log")) * F32_EPS * np.abs(a)
        moved = np.maximum(*(np.abs(function(a + side * reach) - exact) for side in (-1, 1)))
        own = (kind in _SMOOTH) * (_FUNCTION_ERROR * np.abs(exact) + 2 * F32_TINY)
        return np.where(np.isfinite(a), moved, 0.0) + own
    if kind == "select":
        first, second = operands[1:]
        either = np.abs(wide(first.exact) - wide(second.exact)) + first.error + second.error
        return np.where(a_error != 0, either, np.where(a, first.error, second.error))
    if kind in ("lt", "le", "eq"):
        return wide((a_error + b_error > 0) & (np.abs(wide(a) - wide(b)) <= a_error + b_error))
    if kind == "mul":
        return np.abs(a) * b_error + np.abs(b) * a_error + a_error * b_error
    if kind == "div":
        return (a_error + np.abs(exact) * b_error) / np.maximum(np.abs(b) - b_error, 0)
    if kind == "pow":
        corners = (np.power(a + i * a_error, b + j * b_error) for i in (-1, 1) for j in (-1, 1))
        moved = np.max([np.abs(each - exact) for each in corners], axis=0)
        size = np.abs(exact) + F32_TINY
        return moved + _FUNCTION_ERROR * size * (1 + np.abs(np.log(size))) + 2 * F32_TINY
    return sum((each.error for each in operands), np.zeros(()))
