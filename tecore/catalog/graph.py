"""A row-wise definition as plain data: what tracing leaves of the TE, with its stages inlined.

It needs no TVM, so it names a kernel in the cache, travels to the compiler, and stays in a library.
"""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

FORMAT_VERSION = 1
MAX_STRIDE = 4  # up to here, a strided read is whole loads and a shuffle
REDUCTIONS = ("sum", "maximum", "minimum")  # their inputs are an extent and a term
LOADS = ("load", "guarded_load")  # a guarded one may point outside its row where it is not selected

INTEGER_KINDS: dict[str, Callable[..., Any]] = {
    **{kind: getattr(operator, kind) for kind in ("add", "sub", "mul", "lt", "le", "eq")},
    "floordiv": lambda a, b: a // max(b, 1),  # the kernel refuses a smaller divisor
    "mod": lambda a, b: a % max(b, 1),
    "max": max,
    "min": min,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "select": lambda condition, a, b: a if condition else b,
}


class Argument(NamedTuple):
    name: str
    is_array: bool
    optional: bool = False  # an array then defaults to None
    default: float | None = None


class Node(NamedTuple):
    """One value. "position" is the index of the sweep that evaluates it: a result's or a sum's."""

    kind: str
    dtype: str  # float32, int64 or bool; in a score function, int32 too
    inputs: tuple[int, ...] = ()  # earlier nodes
    text: str = ""  # a constant, or an argument's name


class Read(NamedTuple):
    """At each position below `extent` where `guard` holds, `at` must lie below `length`."""

    what: str
    at: int
    length: int
    extent: int
    guard: int | None


class Output(NamedTuple):
    value: int
    length: int | None  # None for a scalar


@dataclass(frozen=True, eq=False)
class Graph:
    name: str
    arguments: tuple[Argument, ...]
    absent: tuple[str, ...]  # the optional arrays that it was traced without
    nodes: tuple[Node, ...]
    reads: tuple[Read, ...]
    divisors: tuple[int, ...]  # each must be positive
    results: tuple[Output, ...]
    is_tuple: bool

    @functools.cached_property
    def text(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **asdict(self)}, separators=(",", ":"))

    @classmethod
    def parse(cls, text: str) -> Graph:
        stored = json.loads(text)
        if (version := stored["version"]) != FORMAT_VERSION:
            raise ValueError(
                f"a row-wise op is stored in version {version}, and this tecore reads version "
                f"{FORMAT_VERSION}; upgrade tecore, or build the library again"
            )
        return cls(
            stored["name"],
            tuple(Argument(*each) for each in stored["arguments"]),
            tuple(stored["absent"]),
            tuple(Node(kind, dtype, tuple(of), text) for kind, dtype, of, text in stored["nodes"]),
            tuple(Read(*each) for each in stored["reads"]),
            tuple(stored["divisors"]),
            tuple(Output(*each) for each in stored["results"]),
            stored["is_tuple"],
        )

    def kind(self, node: int) -> str:
        return self.nodes[node].kind

    def fold(self, rule: Callable[[Node, list[Any]], Any]) -> list[Any]:
        """A value for each node, given those of its inputs."""
        values: list[Any] = []
        for node in self.nodes:
            values.append(rule(node, [values[each] for each in node.inputs]))
        return values

    def needed(self, roots: Iterable[int]) -> list[int]:
        """These nodes and all that they depend on, in order."""
        found = set(roots)
        for number in reversed(range(len(self.nodes))):
            if number in found:
                found.update(self.nodes[number].inputs)
        return sorted(found)

    @functools.cached_property
    def live(self) -> list[Node]:
        return [self.nodes[each] for each in self.needed(result.value for result in self.results)]

    @functools.cached_property
    def varies(self) -> list[bool]:
        """Whether each node depends on the position."""
        return self.fold(varies)

    def stride(self, index: int) -> int | None:
        """How far an index moves with each position, if that is a small constant."""
        found = self._strides[index]
        return found if found is not None and abs(found) <= MAX_STRIDE else None

    @functools.cached_property
    def _strides(self) -> list[int | None]:
        def rule(node: Node, strides: list[Any]) -> int | None:
            if not varies(node, [self.varies[each] for each in node.inputs]):
                return 0
            if node.kind == "position":
                return 1
            if None in strides or not node.dtype.startswith("int"):
                return None
            if node.kind in ("add", "sub"):
                return INTEGER_KINDS[node.kind](*strides)
            factors = [int(self.nodes[n].text) for n in node.inputs if self.kind(n) == "constant"]
            return sum(strides) * factors[0] if node.kind == "mul" and factors else None

        return self.fold(rule)

    def lengths(self, hidden: int) -> list[int | None]:
        """The length of each result, for rows of length `hidden`."""
        known: dict[int, Any] = {}
        for number in self._length_nodes:
            kind, _, inputs, text = self.nodes[number]
            if kind in ("constant", "length"):
                known[number] = int(text) if text else hidden
            else:
                known[number] = INTEGER_KINDS[kind](*(known[each] for each in inputs))
        return [None if length is None else max(known[length], 0) for _, length in self.results]

    @functools.cached_property
    def _length_nodes(self) -> list[int]:
        return self.needed(each.length for each in self.results if each.length is not None)

    @functools.cached_property
    def ratio(self) -> int:
        """r if the result is one row of length H // r, else 0."""
        if self.is_tuple or self.results[0].length is None:
            return 0
        length = self.nodes[self.results[0].length]
        if length.kind == "floordiv" and list(map(self.kind, length.inputs)) == _H_OVER_CONSTANT:
            return max(int(self.nodes[length.inputs[1]].text), 0)
        return int(length.kind == "length")

    def in_step(self, name: str) -> bool:
        """Whether the result is one whole row, and the array is only ever read at the position."""
        loads = (node for node in self.live if node.kind in LOADS and node.text == name)
        return self.ratio == 1 and all(self.kind(node.inputs[0]) == "position" for node in loads)

    @functools.cached_property
    def elementwise(self) -> bool:
        reduces = any(node.kind in REDUCTIONS for node in self.live)
        return self.in_step(self.arguments[0].name) and not reduces


_H_OVER_CONSTANT = ["length", "constant"]


def varies(node: Node, inputs: Iterable[bool]) -> bool:
    return node.kind == "position" or (node.kind not in REDUCTIONS and any(inputs))
