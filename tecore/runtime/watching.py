"""Traces of a user's function that follow the values that it reads.

Tracing takes a millisecond, and a call of a kernel a microsecond. So the function's bytecode is
searched for what it reads, such as `config.cap` or `limits["cap"]`, and each call compares those
values with the ones that were traced. Where that search cannot be sure, every call traces.
"""

from __future__ import annotations

import dis
import enum
import functools
import operator
import re
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Generic, TypeVar, cast

import numpy as np

from tecore.catalog.definition import Reads

Trace = TypeVar("Trace")
_Reader = Callable[[], Any]
_Step = Callable[[Any], Any]  # from an object to its attribute or item

_MAX_VALUES = 2000  # comparing more takes as long as tracing
_MAX_ARRAY_BYTES = 1 << 20
_ABSENT = object()
_CONSTANTS: tuple[type, ...] = int, float, complex, str, bytes, range, np.generic, np.dtype
_CONSTANTS += enum.Enum, re.Pattern, types.NoneType, types.NotImplementedType
# Their functions read nothing but their arguments, and their objects never change.
_COMPILER = {"tvm", "tvm_ffi"}
_PURE = _COMPILER | {"builtins", "functools", "itertools", "math", "numpy", "operator", "typing"}
_PURE |= {"_functools", "_operator", "abc", "collections", "types"}
_IMPURE = (__import__, eval, exec, globals, input, open, super)
_WRITERS = {"add", "append", "extend"}  # methods that return nothing of their container
_PLAIN_BASES = object, types.SimpleNamespace
_IMMUTABLE_TYPE = 1 << 8  # a flag of the types that are written in C
_CONTAINERS = dict, list, tuple, set, frozenset
# What Python adds to a class for its own use, and some methods that no definition calls.
_BOOKKEEPING = {"_abc_impl", "__annotate_func__", "__repr__", "__replace__"}
_BOOKKEEPING |= {"__setattr__", "__delattr__"}


class Traces(Generic[Trace]):
    """A function's traces, one for each form in which it is called.

    `trace(form)` runs the function. Two results are the same if their `repr` is.
    """

    def __init__(self, function: Callable[..., Any], trace: Callable[[Any], Trace]) -> None:
        self._function, self._trace = function, trace
        self._versions: dict[str, object] = {}
        # One attribute, so that another thread sees the three of one moment.
        self._state: tuple[_Snapshot | None, dict[Hashable, Trace], object] = None, {}, object()

    def version(self) -> object:
        """A key for the traces as they are now. No other function shares it."""
        snapshot, traces, version = self._state
        if snapshot is not None and snapshot.are_current():
            return version
        if snapshot is None or snapshot.complete:
            snapshot = _Snapshot(self._function)
        self._state = snapshot, {}, object()  # in case tracing raises
        traces = {form: self._trace(form) for form in list(traces)}
        version = self._versions.setdefault(repr(traces), object()) if traces else object()
        self._state = snapshot, traces, version
        return version

    def reads(self, version: object) -> Reads | None:
        """`version` holds while each reader returns the same object. None if that cannot tell."""
        snapshot, _, present = self._state
        return snapshot.values if snapshot and snapshot.by_identity and present is version else None

    def get(self, form: Hashable = None) -> Trace:
        self.version()
        traces = self._state[1]
        if form not in traces:
            traces[form] = self._trace(form)
        return traces[form]


class _UnwatchableError(Exception):
    """The function may read something that cannot be compared."""


class _Snapshot:
    """The values that a function can read, as they were when this was made."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.values: list[tuple[_Reader, Any]] = []
        self._visited: dict[Hashable, Any] = {}  # holds them, so that no id is used again
        try:
            self._watch_whole(function)
            self.complete = True
        except (_UnwatchableError, RecursionError):
            self.complete = False
        self.by_identity = self.complete and all(
            _attempt(read) is value for read, value in self.values
        )

    def are_current(self) -> bool:
        try:
            for read, value in self.values:
                if (now := read()) is not value and not _same(now, value):
                    return False
        except Exception:  # such as an attribute that was deleted
            return False
        return self.complete

    def _watch(self, read: _Reader) -> Any:
        """Returns the present value."""
        if len(self.values) + len(self._visited) > _MAX_VALUES:
            raise _UnwatchableError
        if (value := _attempt(read)) is _ABSENT:
            read = partial(_attempt, read)
        self.values.append((read, value))
        return value

    def _watch_path(self, value: Any, steps: Iterable[_Step]) -> None:
        for step in steps:
            if value is _ABSENT or _is_pure_code(value):
                break
            value = self._watch(partial(step, value))
        self._watch_whole(value)

    def _is_new(self, key: Hashable, value: Any) -> bool:
        is_new = key not in self._visited
        self._visited[key] = value
        return is_new

    def _watch_whole(self, value: Any) -> None:
        """All that code could learn from `value`, were it called or passed on."""
        if any(value is each for each in _IMPURE):
            raise _UnwatchableError
        if value is _ABSENT or isinstance(value, _CONSTANTS) or _is_pure_code(value):
            return
        if not self._is_new(id(value), value):
            return
        if isinstance(value, types.FunctionType):
            self._watch_function(value, {})
        elif isinstance(value, types.MethodType) and isinstance(value.__func__, types.FunctionType):
            code = value.__func__.__code__
            if not code.co_argcount:  # self is among its *args
                self._watch_whole(value.__self__)
            bound = dict.fromkeys(code.co_varnames[: min(code.co_argcount, 1)], value.__self__)
            self._watch_function(value.__func__, bound)
        else:
            for part in self._parts(value):
                self._watch_whole(part)

    def _watch_function(self, function: types.FunctionType, bound: Mapping[str, Any]) -> None:
        if not self._is_new((function, *map(id, bound.values())), bound):
            return
        code, scope = function.__code__, function.__globals__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        variables = {name: partial(getattr, cell, "cell_contents") for name, cell in cells}
        variables |= {name: partial(bound.get, name) for name in bound}
        for (is_global, name), paths in _paths(code).items():
            if read := partial(scope.get, name) if is_global else variables.get(name):
                value = self._watch(read)
                if is_global and name not in scope:  # a builtin, unless it is assigned later
                    value = cast(Any, function).__builtins__.get(name)
                for steps in paths.values():
                    self._watch_path(value, steps)
        self._watch_whole(function.__defaults__)
        self._watch_whole(function.__kwdefaults__)

    def _parts(self, value: Any) -> Iterable[Any]:
        """Watches which objects `value` holds, and returns them."""
        if isinstance(value, types.BuiltinMethodType):
            return [] if value.__name__ in _WRITERS else [value.__self__]
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, functools.cached_property):
            return [value.func]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if type(value) is np.ndarray and value.nbytes <= _MAX_ARRAY_BYTES and value.dtype != object:
            self._watch(value.tobytes)
            return []
        if isinstance(value, type):
            self._watch(partial(_identities, vars(value)))
            members = (each for name, each in vars(value).items() if _is_member(name, each))
            return [*value.__bases__, *members]
        return self._instance_parts(value)

    def _instance_parts(self, value: Any) -> Iterable[Any]:
        parts: list[Any] = [type(value), getattr(value, "__dict__", None)]
        if isinstance(value, _CONTAINERS):
            if len(value) > _MAX_VALUES:
                raise _UnwatchableError
            if not isinstance(value, tuple | frozenset):
                self._watch(partial(_identities, value))
            self._visited[id(value), "items"] = items = _items(value)
            return [*parts, *items]
        for base in type(value).__mro__:
            if base not in _PLAIN_BASES and _is_native(base):  # it may hide its state
                raise _UnwatchableError
            for each in vars(base).values():
                if isinstance(each, types.MemberDescriptorType):  # a slot
                    parts.append(self._watch(partial(each.__get__, value)))
        return parts


def _attempt(read: _Reader) -> Any:
    try:
        return read()
    except Exception:  # a branch that is never taken may name what does not exist
        return _ABSENT


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if hasattr(container, "values") else [*container]


def _identities(container: Any) -> bytes:
    return np.array(list(map(id, _items(container))), np.int64).tobytes()


def _same(now: Any, before: Any) -> bool:
    """For values that are made anew at each reading, such as a property's or a bound method."""
    if type(now) is not type(before):
        return False
    if isinstance(now, bytes | types.MethodType | types.BuiltinMethodType):
        return bool(now == before)
    return isinstance(now, _CONSTANTS) and repr(now) == repr(before)  # which tells -0.0 from 0.0


def _package(name: Any) -> str:
    return str(name).partition(".")[0]


def _is_pure_code(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return _package(value.__name__) in _PURE
    if isinstance(value, types.FunctionType):  # whose __module__ a decorator may have copied
        return _package(value.__globals__.get("__name__")) in _PURE
    if isinstance(value, type | types.BuiltinFunctionType):
        return _package(value.__module__) in _PURE
    return isinstance(value, np.ufunc) or _package(type(value).__module__) in _COMPILER


def _is_native(kind: type) -> bool:
    constructor = vars(kind).get("__new__")
    return bool(kind.__flags__ & _IMMUTABLE_TYPE) or isinstance(
        constructor, types.BuiltinMethodType
    )


def _is_member(name: str, value: Any) -> bool:
    """Whether this entry of a class's dict is code or data of the user's."""
    if name in _BOOKKEEPING or isinstance(value, types.MemberDescriptorType):
        return False
    return isinstance(value, types.FunctionType) or not name.endswith("__")


@functools.lru_cache(maxsize=1024)
def _paths(code: types.CodeType) -> dict[tuple[bool, str], dict[str, list[_Step]]]:
    """What is taken from each variable, which is known by whether it is global and by its name."""
    paths: dict[tuple[bool, str], dict[str, list[_Step]]] = {}
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for at, instruction in enumerate(instructions):
        kind = instruction.opname
        if kind == "IMPORT_NAME" and _package(instruction.argval) not in _PURE:
            raise _UnwatchableError
        if kind in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF") or "LOAD_FAST" in kind:
            steps, is_global = list(_steps(instructions, at + 1)), kind[5:] in ("GLOBAL", "NAME")
            for name, taken in _loaded(code, instruction, steps):
                paths.setdefault((is_global, name), {})[repr(taken)] = taken
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for variable, own in _paths(inner).items():
                paths.setdefault(variable, {}).update(own)
    return paths


def _loaded(
    code: types.CodeType, instruction: dis.Instruction, steps: list[_Step]
) -> Iterator[tuple[str, list[_Step]]]:
    """From Python 3.13, LOAD_FAST may load two variables, or the cell that a closure takes."""
    *others, last = [instruction.argval] if type(instruction.argval) is str else instruction.argval
    cells = code.co_cellvars + code.co_freevars if "FAST" in instruction.opname else ()
    yield from ((name, []) for name in others if name not in cells)
    if last not in cells:
        yield last, steps


def _steps(instructions: list[dis.Instruction], at: int) -> Iterator[_Step]:
    """The attributes and constant items that are taken from the top of the stack, from `at` on."""
    while at + 1 < len(instructions):
        first, second = instructions[at : at + 2]
        if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield operator.attrgetter(first.argval)
            at += 1
        elif (first.opname, second.opname) == ("LOAD_CONST", "BINARY_SUBSCR"):
            yield operator.itemgetter(first.argval)
            at += 2
        else:
            return
