"""A row-wise definition as a Python callable."""

from __future__ import annotations

import functools
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tecore.catalog.definition import ALONE, Definition, Outline, parameter_name
from tecore.catalog.graph import Argument
from tecore.catalog.spec import Spec
from tecore.runtime import arrays, labels, torch_tensors
from tecore.runtime.arrays import Array
from tecore.runtime.kernel import Kernel
from tecore.runtime.vectorcall import with_vectorcall

_MISSING: Any = object()

# Two functions with an op's parameters. A call runs `quick`: most calls are like the one before,
# so it tries that one's kernel, which checks its arguments and writes nothing if it refuses them.
_ENTRIES = """
def quick({values}, *, out=None):
    try:
        memo[label]  # loading a library empties the memo
        reads, attempt, kind, new_result = shortcut
        for read, value in reads:
            if read() is not value:
                raise LookupError
    except Exception:  # there is no such kernel, or what the definition read has changed
        pass
    else:
        if out is not None:
            if attempt(out, {values}) is None:
                return out
        elif type(value0) is kind and attempt(result := new_result(value0), {values}) is None:
            return result
    return call(({values},), out)

def traceable({values}, *, out=None):
    return (call_traced if is_compiling() else call)(({values},), out)
"""


class _Plan(NamedTuple):
    """How an op serves arguments of certain dtypes."""

    kernel: Kernel
    run: Callable[..., None]
    outline: Outline
    passed: list[int]  # the places of the values that the kernel takes, unless it takes them all


def _entries(definition: Definition) -> dict[str, Any]:
    """The scope of `_ENTRIES`. Binding *args in Python would take as long as a row's norm."""
    arguments = definition.arguments
    scope: dict[str, Any] = {"is_compiling": _is_compiling}
    exec(_ENTRIES.format(values=", ".join(f"value{n}" for n in range(len(arguments)))), scope)
    for entry in scope["quick"], scope["traceable"]:
        # The user's names stay out of the source, where they could hide its own.
        out, *others = entry.__code__.co_varnames[len(arguments) :]
        names = *(each.name for each in arguments), out, *(f".{each}" for each in others)
        entry.__code__ = entry.__code__.replace(co_varnames=names)
        entry.__defaults__ = tuple(_default(each) for each in arguments)
        entry.__name__ = entry.__qualname__ = definition.name
    return scope


def _default(argument: Argument) -> Any:
    return argument.default if argument.optional else _MISSING


@with_vectorcall
class RowwiseOp(functools.partial[Any]):
    """Call it with the definition's arguments, and `out` if the results have a place already."""

    func: Any = None  # hides `partial`'s own, since torch.compile traces this in place of a call

    def __new__(cls, definition: Definition, *_: Any) -> RowwiseOp:
        scope = _entries(definition)
        op = super().__new__(cls, scope["quick"])
        op.func = scope["traceable"]
        return op

    def __init__(
        self, definition: Definition, find: Callable[[Spec], Kernel], memo: dict[Any, Any]
    ) -> None:
        """`memo` keeps what `find` returns, and its owner may empty it."""
        self._definition, self._find, self._memo = definition, find, memo
        self.__name__ = definition.name
        self._label = labels.new_label(self, definition.name)
        self._names = [each.name for each in definition.arguments]
        self._defaults = list(map(_default, definition.arguments))
        self._arrays = [n for n, each in enumerate(definition.arguments) if each.is_array]
        self._call_traced = functools.partial(_call_traced, self._label, definition.arguments)
        self.func.__globals__.update(
            call=self._call, call_traced=self._call_traced, memo=memo, label=self._label
        )

    def __get__(self, instance: Any, owner: Any = None) -> RowwiseOp:
        """As an attribute of a class it is no method, which `partial` is from Python 3.14."""
        return self

    def __repr__(self) -> str:
        return f"<tecore.rowwise {self.__name__}({', '.join(self._names)})>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy holds graphs, not source. It finds its kernels as any other op does."""
        texts = [spec.definition(ALONE) for spec in self.specs("float32")]
        restore = pkgutil.resolve_name("tecore.api.rowwise:restored")
        return restore, (self.__name__, [text for text in texts if text])

    def _call(self, values: Sequence[Any], out: Any) -> Any:
        self._require_all(values)
        if _is_compiling():
            return self._call_traced(values, out)
        key = version = self._definition.version()
        for n in self._arrays:
            key = key, getattr(values[n], "dtype", values[n] is None)
        x = values[0]
        if (plan := self._memo.get(key)) is None and hasattr(x, "__tecore_apply__"):
            return x.__tecore_apply__(self, values)  # a symbolic value, in a family's function
        plan = plan or self._plan(key, values)
        self._remember(plan, version, x)
        _, run, outline, passed = plan
        if passed:
            values = [values[n] for n in passed]
        if outline.is_tuple:
            results = (
                _new_results(outline, x, self._names[0])
                if out is None
                else _given_results(out, outline)
            )
            run(*results, *values)
            return tuple(arrays.same_kind(x, each) for each in results) if out is None else out
        if out is not None:
            run(out, *values)
            return out
        result = _new_result(outline, self._names[0], x)
        run(result, *values)
        return arrays.same_kind(x, result)

    def _remember(self, plan: _Plan, version: object, x: Array) -> None:
        """Give `quick` this call's kernel, if that takes all the values and writes one array."""
        if plan.passed or plan.outline.is_tuple:
            return
        is_plain = type(x) is np.ndarray or torch_tensors.is_torch(x)
        if is_plain and (reads := self._definition.reads(version)) is not None:
            new_result = functools.partial(_new_result, plan.outline, self._names[0])
            # The memo outlives the op, so it must not hold the user's objects, as `reads` does.
            self.func.__globals__["shortcut"] = reads, plan.kernel.attempt, type(x), new_result
            self._memo[self._label] = True

    @property
    def elementwise(self) -> bool:
        """Whether it can be a layer's epilogue."""
        return self._definition.outline().elementwise

    @property
    def ratio(self) -> int:
        """r if its result is one row, r times shorter than its first argument's. Otherwise 0."""
        return self._definition.outline().ratio

    def spec(self, dtype: str) -> Spec:
        return self._definition.spec(dtype)

    def specs(self, dtype: str) -> list[Spec]:
        return self._definition.specs(dtype)

    def fused_spec(self, spec: Spec, role: str) -> Spec:
        """`spec` with this op fused in, and all its arrays in the spec's dtype."""
        return self._definition.within(spec, role)

    def fuse(self, spec: Spec, role: str, named: Mapping[str, Any]) -> tuple[Spec, list[Any]]:
        """`spec` with this op fused in, and what its kernel takes after its own arguments."""
        values = self._bind((None,), named)
        dtypes = self._dtypes(values, self._arrays[1:])
        key = self._definition.version(), spec, role, dtypes
        if (found := self._memo.get(key)) is None:
            absent = self._absent(dtypes)
            outline, whole = self._definition.outline(absent), self._definition.outline()
            if (outline.ratio, outline.elementwise) != (whole.ratio, whole.elementwise):
                raise ValueError(
                    f"{self.__name__} cannot be fused: it is another kind of op without "
                    f"{', '.join(absent)}"
                )
            fused = self._definition.within(spec, role, dtypes)
            found = self._memo[key] = fused, self._passed(absent)[1:]
        return found[0], [values[n] for n in found[1]]

    def names(self, role: str) -> dict[str, str]:
        """What errors should call the kernel's parameters."""
        return {parameter_name(role, name): name for name in self._names[1:]}

    def _bind(self, given: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        count, names = len(given), self._names
        values = [*given, *self._defaults[count:]]
        for name, value in named.items():
            if name not in names[count:]:
                fault = "got two values for" if name in names else "has no argument"
                raise TypeError(f"{self.__name__} {fault} {name!r}")
            values[names.index(name)] = value
        self._require_all(values)
        return values

    def _require_all(self, values: Sequence[Any]) -> None:
        for name, value in zip(self._names, values, strict=True):
            if value is _MISSING:
                raise TypeError(f"{self.__name__} needs the argument {name!r}")

    def _dtypes(self, values: Sequence[Any], which: Sequence[int]) -> tuple[str, ...]:
        names = self._names
        return tuple(
            ""
            if values[n] is None and self._defaults[n] is None
            else arrays.float_dtype(arrays.dtype_of(values[n], names[n]), names[n])
            for n in which
        )

    def _absent(self, dtypes: Sequence[str]) -> list[str]:
        pairs = zip(self._definition.arrays, dtypes, strict=True)
        return [name for name, dtype in pairs if not dtype]

    def _passed(self, absent: Sequence[str]) -> list[int]:
        return [n for n, name in enumerate(self._names) if name not in absent]

    def _plan(self, key: Any, values: Sequence[Any]) -> _Plan:
        dtypes = self._dtypes(values, self._arrays)
        exact = self._definition.version(), dtypes
        if (found := self._memo.get(exact)) is None:
            absent = self._absent(dtypes[1:])
            kernel = self._find(self._definition.spec(dtypes[0], dtypes[1:]))
            run = kernel.caller(input=self._names[0], **self.names(ALONE))
            passed = self._passed(absent) if absent else []
            found = self._memo[exact] = _Plan(kernel, run, self._definition.outline(absent), passed)
        if all(values[n] is None or hasattr(values[n], "dtype") for n in self._arrays):
            self._memo[key] = found
        return found


def _is_compiling() -> bool:
    return (torch := sys.modules.get("torch")) is not None and torch.compiler.is_compiling()


def _call_traced(label: str, arguments: Sequence[Argument], values: Sequence[Any], out: Any) -> Any:
    """torch.compile takes an op for a plain `partial`, so it is given the op's parts."""
    from tecore.runtime import rowwise_torch

    return rowwise_torch.call(label, arguments, values, out)


def _new_result(outline: Outline, name: str, x: Array) -> Array:
    return arrays.empty_like(x, name) if outline.ratio == 1 else _new_results(outline, x, name)[0]


def _new_results(outline: Outline, x: Array, name: str) -> list[Array]:
    *rows, hidden = arrays.shape_of(x, name)
    return [
        arrays.empty(x, rows, "float32") if length is None else arrays.empty(x, (*rows, length))
        for length in outline.lengths(hidden)
    ]


def _given_results(out: Any, outline: Any) -> Sequence[Array]:
    if not isinstance(out, tuple | list) or len(out) != len(outline.results):
        raise TypeError(f"out must be a tuple of {len(outline.results)} arrays")
    return out
