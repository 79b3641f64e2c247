"""Score functions: what attention makes of each scaled q·k before its softmax.

One is traced to a `Graph` whose position is the key's. The first result is the new score. A second,
if there is one, says where that is -inf whatever the score was, so that such keys can be skipped.
"""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from tecore.catalog.definition import argument_of
from tecore.catalog.graph import Argument, Graph, Node, Output, Read
from tecore.catalog.lazy import Expr, te, tirx
from tecore.catalog.spec import FLOAT_DTYPES, Spec
from tecore.catalog.tracing import MAX_PARAMETERS, DefinitionError, Scope, Tracer, handle_of

ROLE = "score"  # in a spec
# The names of values in a graph. No argument can have them.
SCORE, HEAD, QUERY = "#score", "#head", "#query"
# The dtypes that an array may have, and how the function sees each.
SEEN_AS = {
    **dict.fromkeys(FLOAT_DTYPES, "float32"),
    **dict.fromkeys(("int8", "uint8", "int32"), "int32"),
    **{name: name for name in ("int64", "bool")},
}
_LEADING = 4  # the score, the head, the query and the key


class ArrayForm(NamedTuple):
    name: str
    dtype: str
    rank: int


Forms = tuple[ArrayForm, ...]  # of the arrays that a call gives


def length_name(array: str, axis: int) -> str:
    return f"{array}#{axis}"


def parameter_name(argument: str) -> str:
    return f"{ROLE}_{argument}"


def score_arguments(function: Callable[..., Any], name: str) -> tuple[Argument, ...]:
    """Those after the first four."""
    parameters = list(inspect.signature(function).parameters.values())
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    if len(positional) < _LEADING:
        raise TypeError(f"{name} must start with four parameters: z, head, query and key")
    if len(parameters) > _LEADING + MAX_PARAMETERS:
        raise TypeError(f"{name} has more than {MAX_PARAMETERS} parameters after the first four")
    return tuple(argument_of(each, name) for each in parameters[_LEADING:])


@dataclass(frozen=True)
class TracedScore:
    graph: Graph
    forms: Forms

    @classmethod
    def of(cls, function: Callable[..., Any], name: str, forms: Forms) -> TracedScore:
        return cls(_ScoreTracer(name).graph(function, forms), forms)

    @classmethod
    def in_spec(cls, spec: Spec) -> TracedScore | None:
        if not spec.choice(ROLE):
            return None
        listed, _, text = spec.definition(ROLE).partition("\n")
        fields = (each.split(":") for each in listed.split())
        forms = tuple(ArrayForm(name, dtype, int(rank)) for name, dtype, rank in fields)
        return cls(Graph.parse(text), forms)

    def within(self, spec: Spec) -> Spec:
        listed = " ".join(":".join(map(str, form)) for form in self.forms)
        symbol = re.sub(r"\W", "", self.graph.name, flags=re.ASCII)[:32]
        return spec.defining(ROLE, symbol, f"{listed}\n{self.graph.text}")

    @property
    def arguments(self) -> list[Argument]:
        """Those that the kernel takes."""
        return [each for each in self.graph.arguments if each.name not in self.graph.absent]

    @property
    def value(self) -> int:
        return self.graph.results[0].value

    @property
    def mask(self) -> int | None:
        """The node that is true where a key is hidden."""
        return self.graph.results[1].value if len(self.graph.results) > 1 else None

    def reads_head(self, *nodes: int) -> bool:
        return any(self.graph.nodes[each].text == HEAD for each in self.graph.needed(nodes))


class _ScoreTracer(Tracer):
    """Integers keep their width, and an index may be anything that the score does not enter."""

    _DTYPES: ClassVar = {name: name for name in ("float32", "int32", "int64", "bool")}
    _NO_INDEX = "an index cannot depend on the score"

    def graph(self, function: Callable[..., Any], forms: Forms) -> Graph:
        arguments, by_name = score_arguments(function, self._name), {f.name: f for f in forms}
        absent = tuple(a.name for a in arguments if a.is_array and a.name not in by_name)
        self._symbols: list[Expr] = []  # holding them keeps their addresses from being used again
        self._lengths: dict[str, list[int]] = {}
        position = self._node("position", "int32")
        leading = (
            self._symbol("z", self._node("load", "float32", position, text=SCORE)),
            self._symbol("head", self._node("scalar", "int32", text=HEAD)),
            self._symbol("query", self._node("scalar", "int32", text=QUERY)),
            self._symbol("key", position),
        )
        given = {each.name: self._argument(each, by_name) for each in arguments}
        returned = self.call(function, *leading, **given)
        try:
            results = self._results(returned)
        except RecursionError:
            raise self.too_large() from None
        nodes, reads = tuple(self.nodes), tuple(self.reads)
        return Graph(self._name, arguments, absent, nodes, reads, (), results, is_tuple=False)

    def _symbol(self, name: str, node: int) -> Expr:
        self._symbols.append(variable := tirx.Var(name, self.nodes[node].dtype))
        self._variables[handle_of(variable)] = node
        return variable

    def _argument(self, argument: Argument, forms: Mapping[str, ArrayForm]) -> Any:
        if not argument.is_array:
            return self.symbol(argument)
        if argument.name not in forms:
            return None
        name, dtype, rank = forms[argument.name]
        texts = [length_name(name, axis) for axis in range(rank)]
        self._lengths[name] = [self._node("scalar", "int32", text=text) for text in texts]
        shape = [self._symbol(f"{name}.shape[{n}]", at) for n, at in enumerate(self._lengths[name])]
        tensor = te.placeholder(shape, SEEN_AS[dtype], name)
        self._arrays[tensor.op] = name
        return tensor

    def _results(self, returned: Any) -> tuple[Output, ...]:
        if isinstance(returned, int | float) and not isinstance(returned, bool):
            returned = tirx.const(returned, "float32")
        returned = returned.asobject() if hasattr(returned, "asobject") else returned
        if isinstance(returned, te.Tensor) or not hasattr(returned, "ty"):
            kind = type(returned).__name__
            raise DefinitionError(f"{self._name} returns {kind}; wanted one TE expression")
        value = self._value(returned, self._once)
        if self.nodes[value].dtype != "float32":
            why = 'the result must be float32; to mask, te.if_then_else(keep, z, -float("inf"))'
            raise self._refusal(returned, self._once, why)
        self._never, self._always = (self._constant(n, "bool") for n in (0, 1))
        self._masks: dict[tuple[int, float], int] = {}
        if (mask := self._equals(value, -math.inf)) == self._never:
            return (Output(value, None),)
        # Adding -inf to a score of NaN must mask it too.
        masked = self._float("select", mask, self._constant(-math.inf), value)
        return Output(masked, None), Output(mask, None)

    def _equals(self, number: int, infinity: float) -> int:
        """A condition under which a node is `infinity`, whatever the score."""
        if (number, infinity) not in self._masks:
            self._masks[number, infinity] = self._find_equals(number, infinity)
        return self._masks[number, infinity]

    def _find_equals(self, number: int, infinity: float) -> int:
        kind, _, inputs, text = self.nodes[number]
        if kind == "constant":
            return self._always if float(text) == infinity else self._never
        if kind in ("load", "log", "log2") and self._is_index[number] and self._varies[number]:
            return self._node("eq", "bool", number, self._constant(infinity))
        if kind not in ("select", "add", "sub", "min", "max"):
            return self._never
        a = self._equals(inputs[-2], infinity)
        b = self._equals(inputs[-1], -infinity if kind == "sub" else infinity)
        if kind == "select" and self._is_index[inputs[0]]:
            otherwise = self._node("not", "bool", inputs[0])
            return self._logic(
                "or", self._logic("and", inputs[0], a), self._logic("and", otherwise, b)
            )
        needs_both = kind in ("select", "max" if infinity < 0 else "min")
        return self._logic("and" if needs_both else "or", a, b)

    def _logic(self, kind: str, a: int, b: int) -> int:
        neutral, decisive = (self._always, self._never)[:: 1 if kind == "and" else -1]
        if decisive in (a, b):
            return decisive
        if neutral in (a, b):
            return b if a == neutral else a
        return self._node(kind, "bool", a, b)

    def _may_index(self, node: Node) -> bool:
        return node.text != SCORE

    def _cast(self, expression: Expr, dtype: str, scope: Scope) -> int:
        value = self._value(expression.value, scope)
        if dtype.startswith("int") and self.nodes[value].dtype not in (dtype, "bool"):
            return self._node("to_integer", dtype, value)
        return super()._cast(expression, dtype, scope)

    def _note_divisor(self, division: Expr, scope: Scope) -> None:
        divisor = self.nodes[self._value(division.b, scope)]
        if divisor.kind != "constant" or int(divisor.text) < 1:
            raise self._refusal(division, scope, "an integer divisor must be a positive constant")

    def _element(self, tensor: te.Tensor, indices: list[int], scope: Scope) -> int:
        if (name := self._arrays.get(tensor.op)) is None:
            why = "a score function reads only its arguments; write expressions, not te.compute"
            raise self._refusal(tensor, scope, why)
        if not all(self.nodes[each].dtype.startswith("int") for each in indices):
            raise self._refusal(tensor, scope, "an index must be an integer")
        for index, length in zip(indices, self._lengths[name], strict=True):
            self.reads[Read(name, index, length, length, scope.guard)] = None
        if (dtype := str(tensor.dtype)) != "bool":
            return self._node("load", dtype, *indices, text=name)
        stored, zero = self._node("load", "int32", *indices, text=name), self._constant(0, "int32")
        return self._node("lt", "bool", zero, stored)


def unchanged(z: Expr, head: Expr, query: Expr, key: Expr) -> Expr:
    return z


def soft_cap(z: Expr, head: Expr, query: Expr, key: Expr, softcap: float) -> Expr:
    return te.tanh(z * (1.0 / softcap)) * softcap


def alibi(z: Expr, head: Expr, query: Expr, key: Expr, alibi_slopes: te.Tensor) -> Expr:
    return z + alibi_slopes[head] * (key - query)
