"""Whether a name in torch or transformers still stands for the code that they published.

A patch may be older than `accelerate`, so the reference is each module's file.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

_MEMOISED = type(functools.cache(len))


def is_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in ("torch", "transformers", "kernels")


def is_standard(module_name: str) -> bool:
    return module_name.partition(".")[0] in sys.stdlib_module_names


def home_of(function: FunctionType) -> str:
    """The module that defines it. `functools.wraps` overwrites `__module__`."""
    return function.__globals__.get("__name__", "")


def nested_code(code: CodeType, prefix: str = "") -> Iterator[tuple[str, CodeType]]:
    """Every function and class within it, with its dotted name."""
    for inner in filter(inspect.iscode, code.co_consts):
        yield prefix + inner.co_name, inner
        yield from nested_code(inner, f"{prefix}{inner.co_name}.")


def is_hub_function(value: Any) -> bool:
    """If `kernels` is installed, it turns some of transformers' functions into modules."""
    forward = getattr(type(value), "forward", None)
    return inspect.isfunction(forward) and home_of(forward).startswith("kernels.")


def without_descriptor(member: Any) -> Any:
    if isinstance(member, property):
        return member.fget
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


@functools.cache
def _definitions(module_name: str) -> dict[str, list[CodeType]]:
    """What a module's file defines, by dotted name."""
    loader: Any = getattr(sys.modules.get(module_name), "__loader__", None)
    code = loader.get_code(module_name) if hasattr(loader, "get_code") else None
    found = defaultdict(list)
    for name, each in nested_code(code) if code else ():
        found[name].append(each)
    return dict(found)


def _is_in_its_file(function: FunctionType) -> bool:
    home = home_of(function)
    if not is_library(home):
        return is_standard(home)
    return any(function.__code__ in each for each in _definitions(home).values())


def _undecorated(value: Any) -> FunctionType | None:
    """The function beneath its decorators, if it and they are all published ones."""
    if is_hub_function(value):
        value = type(value).forward
    while isinstance(value, _MEMOISED) or (inspect.isfunction(value) and _is_in_its_file(value)):
        if hasattr(value, "__wrapped__"):
            value = value.__wrapped__
        elif home_of(value).startswith("kernels."):  # which does not mark all that it wraps
            enclosed = inspect.getclosurevars(value).nonlocals.values()
            value = next(filter(inspect.isfunction, enclosed), None)
        else:
            return value
    return None


def is_published(module_name: str, dotted_name: str, value: Any) -> bool:
    """Whether a library's module, or a class in it, binds that name as its file does."""
    name, value = dotted_name.rpartition(".")[2], without_descriptor(value)
    defined = _definitions(module_name).get(dotted_name)
    if inspect.isclass(value):
        origin = value.__module__
        if defined:
            return (origin, value.__name__) == (module_name, name)
        is_another_layer = hasattr(value, "forward") and value.__name__ != name
        return is_standard(origin) or (is_library(origin) and not is_another_layer)
    if function := _undecorated(value):
        if defined:
            return function.__code__ in defined
        return function.__name__.endswith(name) or home_of(function) == module_name
    if inspect.isfunction(value):  # torch wraps some of its C methods
        return _is_in_its_file(value) and not inspect.isfunction(inspect.unwrap(value))
    if inspect.isbuiltin(value):
        return not defined and name.replace("_", "") in value.__name__.replace("_", "")
    if is_hub_function(value):
        return False
    origin = type(value).__module__
    is_data = not callable(value) and not isinstance(value, functools.partialmethod)
    return not defined and (is_data or is_library(origin) or origin == "typing")


def is_registered_by_library(key: str, value: Any) -> bool:
    """Whether it is transformers' own entry of a registry, whose names all contain their keys."""
    function = _undecorated(value)
    if function is None or home_of(function).startswith("transformers.models."):
        return False
    return key in function.__name__
