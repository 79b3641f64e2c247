"""Row-wise ops that are one function in TE: a user's, or one of the catalog's own."""

from __future__ import annotations

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tecore import catalog
from tecore.catalog.graph import Argument, Graph
from tecore.catalog.spec import Spec
from tecore.catalog.tracing import trace

# A definition has a role in a spec: "epilogue", say, or this one in a kernel of its own.
ALONE = "definition"
USERS_OP = "rowwise"
MAX_OPTIONAL = 4  # a library holds a kernel for each choice of them
_SHORT = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "": "none"}
_LONG = {short: dtype for dtype, short in _SHORT.items()}

Reads = Sequence[tuple[Callable[[], Any], Any]]  # functions, each with what it once returned


def argument_of(parameter: inspect.Parameter, name: str) -> Argument:
    """A parameter of the function `name`, as an array or a number."""
    optional, hint = parameter.default is not parameter.empty, parameter.annotation
    hint = getattr(hint, "__name__", hint)
    is_number = isinstance(parameter.default, int | float)
    is_scalar = hint == "float" or (parameter.annotation is parameter.empty and is_number)
    if (
        parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        or hint in ("int", "bool", "str")
        or isinstance(parameter.default, bool)
        or (optional and not (is_number if is_scalar else parameter.default is None))
    ):
        raise TypeError(
            f"{name} has the parameter `{parameter}`; wanted an array, which may default to None, "
            "or a number annotated `float`. Take other constants from a closure"
        )
    if parameter.name == "out":
        raise TypeError(f"{name} has a parameter called out, which names an op's result")
    default = float(parameter.default) if is_number else None
    return Argument(parameter.name, not is_scalar, optional, default)


def arguments_of(function: Callable[..., Any], name: str) -> tuple[Argument, ...]:
    parameters = inspect.signature(function).parameters.values()
    arguments = [argument_of(each, name) for each in parameters]
    if not arguments or not arguments[0].is_array or arguments[0].optional:
        raise TypeError(f"the first parameter of {name} must be an array, with no default")
    if sum(each.is_array and each.optional for each in arguments) > MAX_OPTIONAL:
        raise TypeError(f"{name} has more than {MAX_OPTIONAL} optional arrays")
    return tuple(arguments)


class Definition(ABC):
    """A signature, and a graph for each set of optional arrays that a call leaves out."""

    def __init__(self, name: str, arguments: Sequence[Argument]) -> None:
        self.name, self.arguments = name, tuple(arguments)
        self.arrays = [each.name for each in arguments[1:] if each.is_array]

    @abstractmethod
    def graph(self, absent: Sequence[str] = ()) -> Graph: ...

    def outline(self, absent: Sequence[str] = ()) -> Outline:
        """What a caller must know of the results."""
        return self.graph(absent)

    def version(self) -> object:
        """A key for the graphs as they are now. No other definition shares it."""
        return self

    def reads(self, version: object) -> Reads | None:
        """`version` holds while each reader returns the same object. None if that cannot tell."""
        return ()

    def spec(self, dtype: str, dtypes: Sequence[str] = ()) -> Spec:
        """A kernel of its own. `dtypes` are those of `arrays`, with "" for one that is absent."""
        return self.within(Spec(USERS_OP, dtype), ALONE, dtypes)

    def within(self, spec: Spec, role: str, dtypes: Sequence[str] = ()) -> Spec:
        """`spec` with this fused in."""
        absent = [name for name, dtype in zip(self.arrays, dtypes, strict=False) if not dtype]
        symbol = re.sub(r"\W", "", self.name, flags=re.ASCII)[:32]
        return _typed(spec, role, dtypes).defining(role, symbol, self.graph(absent).text)

    def specs(self, dtype: str) -> list[Spec]:
        """A kernel for each choice of optional arrays, starting with all of them."""
        choices: list[list[str]] = [[]]
        for each in self.arguments[1:]:
            if each.is_array:
                kinds = [dtype, ""] if each.optional else [dtype]
                choices = [[*chosen, kind] for chosen in choices for kind in kinds]
        return [self.spec(dtype, chosen) for chosen in choices]


def _typed(spec: Spec, role: str, dtypes: Sequence[str]) -> Spec:
    usual = all(each == spec.dtype for each in dtypes)
    return spec.varied(
        **{f"{role}_types": "" if usual else "_".join(map(_SHORT.__getitem__, dtypes))}
    )


class BuiltIn(Definition):
    """It states its result's length, so that calling it needs no TVM. The compiler traces it."""

    is_tuple = False

    def __init__(self, function: Callable[..., Any], ratio: int, elementwise: bool) -> None:
        super().__init__(function.__name__, arguments_of(function, function.__name__))
        self.function, self.ratio, self.elementwise = function, ratio, elementwise

    def graph(self, absent: Sequence[str] = ()) -> Graph:
        return trace(self.function, self.name, self.arguments, absent)

    def outline(self, absent: Sequence[str] = ()) -> BuiltIn:
        return self

    def lengths(self, hidden: int) -> list[int | None]:
        return [hidden // self.ratio]

    def spec(self, dtype: str, dtypes: Sequence[str] = ()) -> Spec:
        return _typed(Spec(self.name, dtype), ALONE, dtypes)

    def within(self, spec: Spec, role: str, dtypes: Sequence[str] = ()) -> Spec:
        return _typed(spec, role, dtypes).varied(**{role: self.name})


Outline = Graph | BuiltIn


def built_in(*, ratio: int = 1, elementwise: bool = False) -> Callable[[Any], BuiltIn]:
    """`ratio` is the input's length over the result's."""
    return lambda function: BuiltIn(function, ratio, elementwise)


def find_built_in(name: str) -> BuiltIn | None:
    op = catalog.all_ops().get(name)
    return op.options.get(ALONE) if op else None


class Stored(Definition):
    """Graphs from a library, whose source is gone."""

    def __init__(self, graphs: Iterable[Graph]) -> None:
        self._graphs = {graph.absent: graph for graph in graphs}
        model = next(iter(self._graphs.values()))
        super().__init__(model.name, model.arguments)

    def graph(self, absent: Sequence[str] = ()) -> Graph:
        if tuple(absent) not in self._graphs:
            left_out = ", ".join(absent) or "nothing"
            raise ValueError(f"the library has no form of {self.name} that leaves out {left_out}")
        return self._graphs[tuple(absent)]


@dataclass(frozen=True)
class Instance:
    """A definition as one spec has it."""

    definition: Definition
    absent: Sequence[str]
    dtypes: Mapping[str, str]  # of the arrays after the first, without those that are absent

    @classmethod
    def of(cls, spec: Spec, role: str = ALONE) -> Instance:
        text = spec.definition(role)
        name = spec.choice(role) or spec.op
        definition = Stored([Graph.parse(text)]) if text else find_built_in(name)
        if definition is None:
            raise ValueError(f"there is no row-wise op called {name}")
        listed = spec.choice(f"{role}_types")
        dtypes = [_LONG[each] for each in listed.split("_")] if listed else []
        named = dict(
            zip(definition.arrays, dtypes or [spec.dtype] * len(definition.arrays), strict=True)
        )
        absent = [name for name, dtype in named.items() if not dtype]
        return cls(definition, absent, {name: dtype for name, dtype in named.items() if dtype})

    @property
    def graph(self) -> Graph:
        return self.definition.graph(self.absent)


def parameter_name(role: str, argument: str) -> str:
    """What a kernel calls an argument after the first."""
    return f"{'arg' if role == ALONE else role}_{argument}"


def result_names(count: int, is_tuple: bool) -> list[str]:
    return [f"out{number}" for number in range(count)] if is_tuple else ["out"]
