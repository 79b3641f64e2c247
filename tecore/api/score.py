"""`@tecore.score`: a user's change to attention's scores, compiled into its softmax."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tecore.catalog.graph import Argument
from tecore.catalog.paged import family
from tecore.catalog.scoring import SEEN_AS, ArrayForm, Forms, TracedScore, score_arguments
from tecore.catalog.spec import Spec
from tecore.catalog.tracing import DefinitionError
from tecore.compiler.request import CompileError
from tecore.runtime import arrays
from tecore.runtime.library import Library
from tecore.runtime.watching import Traces


class Score:
    """A function for the `score` option of `attention` and `KVCache.attend`."""

    def __init__(
        self, name: str, arguments: Sequence[Argument], trace: Callable[[Forms], TracedScore]
    ) -> None:
        self.name, self._trace = name, trace
        self._arguments = {each.name: each for each in arguments}

    def __repr__(self) -> str:
        return f"<tecore.score {self.name}>"

    def like(self, **examples: Any) -> ScoreForm:
        """For `build`: the function on arrays with the dtypes and dimensions of these examples."""
        numbers = {name: 0.0 for name, each in self._arguments.items() if not each.is_array}
        traced, _ = self.bind({**numbers, **examples})
        return ScoreForm(traced)

    def attention_specs(self, dtype: str, head_dim: int) -> list[Spec]:
        if needed := [a.name for a in self._arguments.values() if a.is_array and not a.optional]:
            examples = ", ".join(f"{name}=example" for name in needed)
            raise TypeError(f"{self.name} takes arrays, so build {self.name}.like({examples})")
        return self.like().attention_specs(dtype, head_dim)

    def refuse_names(self, options: Collection[str]) -> None:
        for name in self._arguments.keys() & options:
            raise TypeError(f"{self.name} has a parameter {name}, which is attention's own option")

    def bind(self, given: Mapping[str, Any]) -> tuple[TracedScore, list[Any]]:
        """The function as it is now, traced for these arguments, and their values in order."""
        for name in given.keys() - self._arguments.keys():
            raise TypeError(f"neither attention nor {self.name} has an argument {name}")
        forms, values = [], []
        for name, is_array, optional, default in self._arguments.values():
            value = given.get(name, default)
            if value is None and not (optional and is_array):
                raise TypeError(f"{self.name} needs its argument {name}")
            if value is not None and is_array:
                form, value = _described(name, value)
                forms.append(form)
            values += [] if value is None else [value]
        try:
            return self._trace(tuple(forms)), values
        except DefinitionError as error:
            raise CompileError(str(error)) from None


class _Written(Score):
    """One whose source is at hand. It is traced again when a value that it reads has changed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, name = function, getattr(function, "__name__", "score").strip("<>")
        traces = Traces(function, functools.partial(TracedScore.of, function, name))
        super().__init__(name, score_arguments(function, name), traces.get)
        self.__doc__, self.__module__ = function.__doc__, function.__module__

    def __reduce__(self) -> str:
        return self._function.__qualname__


def _stored(name: str, library: Library) -> Score:
    found = (TracedScore.in_spec(record.spec) for record in library._manifest.kernels)
    held = [each for each in found if each and each.graph.name == name]
    by_forms = {each.forms: each for each in held}
    if not held or len({each.graph.text for each in held}) > len(by_forms):
        count = "several score functions" if held else "no score function"
        raise KeyError(f"{library.path} has {count} called {name!r}")

    def trace(forms: Forms) -> TracedScore:
        if forms not in by_forms:
            built = "; or ".join(map(_listed, by_forms))
            raise TypeError(f"{library.path} has {name} for {built}, not for {_listed(forms)}")
        return by_forms[forms]

    return Score(name, held[0].graph.arguments, trace)


def _listed(forms: Forms) -> str:
    return ", ".join(f"{rank}-D {dtype} {name}" for name, dtype, rank in forms) or "no arrays"


@dataclass(frozen=True)
class ScoreForm:
    """A score function for given kinds of arrays, which `build` takes as an op."""

    traced: TracedScore

    def attention_specs(self, dtype: str, head_dim: int) -> list[Spec]:
        spec = self.traced.within(Spec.of("attention", dtype, head_dim=head_dim))
        return list(dict.fromkeys([spec, *family(spec)]))


def _described(name: str, array: Any) -> tuple[ArrayForm, Any]:
    """An array's form, and the array as a kernel takes it."""
    dtype, rank = arrays.dtype_of(array, name), len(arrays.shape_of(array, name))
    if dtype not in SEEN_AS:
        raise TypeError(f"{name} has dtype {dtype}; wanted one of {', '.join(SEEN_AS)}")
    if dtype == "bool":
        array = (array if isinstance(array, np.ndarray) else np.from_dlpack(array)).view(np.uint8)
    return ArrayForm(name, dtype, rank), array


def score(function: Callable[..., Any] | str, library: Library | None = None) -> Score:
    """Make a score function of `function(z, head, query, key, ...)`, which is written in TE.

    z is the scaled q·k, and the next three are int32: the query's head, and the positions of the
    query and the key. Each further parameter is an array, or a number annotated `float`. It returns
    the new score, which is -inf to mask the key. TE that cannot be compiled raises CompileError on
    first use.

    Given a name and a loaded `library`, it returns the function that was built into that.
    """
    if isinstance(function, str) and library is not None:
        return _stored(function, library)
    if not callable(function):
        raise TypeError(f"score needs a function, not {type(function).__name__}")
    return _Written(function)
