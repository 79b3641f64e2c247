"""A row-wise definition as a Python callable."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tecore.catalog.definition import ALONE, Definition, Outline, parameter_name
from tecore.catalog.spec import Spec
from tecore.runtime import arrays, labels
from tecore.runtime.arrays import Array
from tecore.runtime.kernel import Kernel

_MISSING: Any = object()


class RowwiseOp:
    """Call it with the definition's arguments, and `out` if the results have a place already."""

    def __init__(
        self, definition: Definition, find: Callable[[Spec], Kernel], memo: dict[Any, Any]
    ) -> None:
        """`memo` keeps what `find` returns, and its owner may empty it."""
        self._definition, self._find, self._memo = definition, find, memo
        self.__name__ = definition.name
        self._label = labels.new_label(self, definition.name)
        self._names = [each.name for each in definition.arguments]
        self._defaults = [
            each.default if each.optional else _MISSING for each in definition.arguments
        ]
        self._arrays = [n for n, each in enumerate(definition.arguments) if each.is_array]

    def __repr__(self) -> str:
        return f"<tecore.rowwise {self.__name__}({', '.join(self._names)})>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy holds graphs, not source. It finds its kernels as any other op does."""
        texts = [spec.definition(ALONE) for spec in self.specs("float32")]
        restore = pkgutil.resolve_name("tecore.api.rowwise:restored")
        return restore, (self.__name__, [text for text in texts if text])

    def __call__(self, /, *given: Any, out: Any = None, **named: Any) -> Any:
        values = self._bind(given, named) if named or len(given) != len(self._names) else given
        if (torch := sys.modules.get("torch")) is not None and torch.compiler.is_compiling():
            from tecore.runtime import rowwise_torch

            return rowwise_torch.call(self, values, out)
        key: Any = self._definition.version()
        for n in self._arrays:
            key = key, getattr(values[n], "dtype", values[n] is None)
        x = values[0]
        if (plan := self._memo.get(key)) is None and hasattr(x, "__tecore_apply__"):
            return x.__tecore_apply__(self, values)  # a symbolic value, in a family's function
        run, outline, passed = plan or self._plan(key, values)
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
        (result,) = _new_results(outline, x, self._names[0])
        run(result, *values)
        return arrays.same_kind(x, result)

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
        if count > len(names):
            raise TypeError(f"{self!r} got {count} positional arguments")
        values = [*given, *self._defaults[count:]]
        for name, value in named.items():
            if name not in names[count:]:
                fault = "got two values for" if name in names else "has no argument"
                raise TypeError(f"{self.__name__} {fault} {name!r}")
            values[names.index(name)] = value
        for n in range(count, len(names)):
            if values[n] is _MISSING:
                raise TypeError(f"{self.__name__} needs the argument {names[n]!r}")
        return values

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

    def _plan(self, key: Any, values: Sequence[Any]) -> tuple[Any, Outline, list[int]]:
        """The kernel, and the places of the values that it takes unless it takes them all."""
        dtypes = self._dtypes(values, self._arrays)
        exact = self._definition.version(), dtypes
        if (found := self._memo.get(exact)) is None:
            absent = self._absent(dtypes[1:])
            kernel = self._find(self._definition.spec(dtypes[0], dtypes[1:]))
            run = kernel.caller(input=self._names[0], **self.names(ALONE))
            passed = self._passed(absent) if absent else []
            found = self._memo[exact] = run, self._definition.outline(absent), passed
        if all(values[n] is None or hasattr(values[n], "dtype") for n in self._arrays):
            self._memo[key] = found
        return found


def _new_results(outline: Outline, x: Array, name: str) -> list[Array]:
    if outline.ratio == 1:
        return [arrays.empty_like(x, name)]
    *rows, hidden = arrays.shape_of(x, name)
    return [
        arrays.empty(x, rows, "float32") if length is None else arrays.empty(x, (*rows, length))
        for length in outline.lengths(hidden)
    ]


def _given_results(out: Any, outline: Any) -> Sequence[Array]:
    if not isinstance(out, tuple | list) or len(out) != len(outline.results):
        raise TypeError(f"out must be a tuple of {len(outline.results)} arrays")
    return out
