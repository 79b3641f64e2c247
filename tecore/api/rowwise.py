"""`@tecore.rowwise`, and the catalog's ops that are defined in the same way."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

from tecore.api import dispatch
from tecore.catalog.definition import Definition, Reads, Stored, arguments_of, find_built_in
from tecore.catalog.graph import Graph
from tecore.catalog.tracing import DefinitionError, trace
from tecore.compiler.request import CompileError
from tecore.runtime.rowwise import RowwiseOp
from tecore.runtime.watching import Traces

__all__ = ["RowwiseOp", "builtin", "rowwise"]

Function = Callable[..., Any]
_memo = dispatch.memo()


class _Traced(Definition):
    """A user's function. It is traced again when a value that it reads has changed."""

    def __init__(self, function: Function, name: str) -> None:
        super().__init__(name, arguments_of(function, name))
        self._function, self._graphs = function, Traces(function, self._trace)
        self.version = self._graphs.version  # type: ignore[method-assign]  # every call asks

    def reads(self, version: object) -> Reads | None:
        return self._graphs.reads(version)

    def graph(self, absent: Sequence[str] = ()) -> Graph:
        return self._graphs.get(tuple(absent))

    def _trace(self, absent: Sequence[str]) -> Graph:
        try:
            return trace(self._function, self.name, self.arguments, absent)
        except DefinitionError as error:
            raise CompileError(str(error)) from None


@overload
def rowwise(function: Function, *, name: str | None = None) -> RowwiseOp: ...
@overload
def rowwise(*, name: str | None = None) -> Callable[[Function], RowwiseOp]: ...
def rowwise(function: Function | None = None, *, name: str | None = None) -> Any:
    """Make an op of a function that defines one row in TE. A library serves it as `name`.

    Each array reaches the function as a 1-D float32 te.Tensor, and each parameter annotated `float`
    as a run-time scalar. It returns a row, a scalar, or a tuple of them. TE that cannot be compiled
    raises CompileError on first use.
    """
    if function is None:
        return functools.partial(rowwise, name=name)
    if not callable(function):
        raise TypeError(f"rowwise needs a function, not {type(function).__name__}")
    if name is None:
        name = getattr(function, "__name__", "op").strip("<>")
    if not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(f"name is {name!r:.60}; wanted a Python identifier")
    return _op(_Traced(function, name), function)


@functools.cache
def builtin(name: str) -> RowwiseOp:
    if (definition := find_built_in(name)) is None:
        raise KeyError(f"there is no row-wise op called {name!r}")
    return _op(definition, definition.function)


def restored(name: str, graphs: Sequence[str]) -> RowwiseOp:
    """Pickles name this function."""
    if not graphs:
        return builtin(name)
    return RowwiseOp(Stored(map(Graph.parse, graphs)), dispatch.kernel, _memo)


def _op(definition: Definition, function: Function) -> RowwiseOp:
    op = RowwiseOp(definition, dispatch.kernel, _memo)
    op.__doc__ = function.__doc__
    return op


gelu = builtin("gelu")
gelu_tanh = builtin("gelu_tanh")
gelu_quick = builtin("gelu_quick")
gelu_and_mul = builtin("gelu_and_mul")
gelu_tanh_and_mul = builtin("gelu_tanh_and_mul")
layer_norm = builtin("layer_norm")
gemma_rms_norm = builtin("gemma_rms_norm")
