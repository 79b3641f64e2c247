"""What some modules' code depends on: each function, global and registry entry that it can reach.

A function is taken to look up every name that it mentions in every namespace that it can reach.
"""

from __future__ import annotations

import dis
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, MappingProxyType
from typing import Any

import torch
from torch import nn

from tecore.integrations.hf import published

CALLING = "forward", "__call__", "_call_impl"
# Where the libraries keep a model's maths. Their other functions are checked, but not read.
_MODEL_CODE = (
    "kernels.",
    *(
        f"transformers.{name}"
        for name in "models. activations cache_utils masking_utils modeling_layers pytorch_utils "
        "modeling_rope_utils integrations.moe integrations.sdpa_attention".split()
    ),
)
_CACHES = "DynamicCache", "DynamicLayer", "DynamicSlidingWindowLayer"

Reading = tuple[Callable[..., Any], tuple[Any, ...]]  # a function and its arguments


@functools.cache
def mentioned_in(code: CodeType) -> frozenset[str]:
    """Its globals and attributes, and the strings that may name more."""
    codes = [code, *(each for _, each in published.nested_code(code))]
    items = [item for each in codes for item in (*each.co_names, *each.co_consts)]
    items += [item for each in items if isinstance(each, tuple | frozenset) for item in each]
    return frozenset(each for each in items if isinstance(each, str))


def is_config(value: Any) -> bool:
    return hasattr(type(value), "_attn_implementation")


def _argument_types() -> list[type]:
    """The classes whose methods a model calls on what it is given."""
    caches = sys.modules.get("transformers.cache_utils")
    return [torch.Tensor, *(getattr(caches, name) for name in _CACHES if caches)]


def _is_plumbing(kind: type) -> bool:
    """A base of all modules or models, which converts, loads and saves them."""
    is_transformers = kind.__module__.startswith("transformers.")
    return kind is nn.Module or (is_transformers and not kind.__module__.startswith(_MODEL_CODE))


class Dependencies:
    """Of the methods `entries` of `kinds`. `choices` are the registries' keys in use."""

    def __init__(
        self, kinds: Iterable[type], choices: Iterable[str], entries: tuple[str, ...] = CALLING
    ) -> None:
        self.readings: list[Reading] = []
        self.names: set[str] = set()  # all that the code mentions
        self.tensors: list[torch.Tensor] = []
        self.patches: list[str] = []  # the libraries' names that stand for something else
        self.branching: list[str] = []  # functions from elsewhere that have an `if`
        self._choices, self._entries = frozenset(choices), entries
        self._seen: dict[Any, Any] = {}  # it keeps each object alive, so that its id stays its own
        self._pending: list[tuple[Any, frozenset[str], type]] = []
        for kind in kinds:
            self._look_in_class(kind, frozenset(entries), kind)
        self._run()

    def follow(self, value: Any, kind: type) -> None:
        """Add what can be reached from an attribute of a module of that class."""
        self._pending.append((value, frozenset(self.names), kind))
        self._run()

    def _is_new(self, subject: Any, *detail: Any) -> bool:
        key = id(subject), *detail
        is_new = key not in self._seen
        self._seen[key] = subject
        return is_new

    def _read(self, read: Callable[..., Any], holder: Any, *key: Any) -> Any:
        if self._is_new(holder, read, *key):
            self.readings.append((read, (holder, *key)))
        return read(holder, *key)

    def _run(self) -> None:
        while self._pending:
            value, names, kind = self._pending.pop()
            value = published.without_descriptor(value)
            if inspect.isfunction(value):
                if self._is_new(value, kind):
                    self._enter(value, kind)
            elif self._is_new(value, names, kind):
                self._pending += ((each, names, kind) for each in self._inside(value, names, kind))

    def _enter(self, function: FunctionType, kind: type) -> None:
        home = published.home_of(function)
        if home.partition(".")[0] == "tecore":
            return
        names = mentioned_in(self._read(getattr, function, "__code__"))
        is_foreign = not (published.is_library(home) or published.is_standard(home))
        is_torch_layer = home.startswith("torch.nn.modules.") and home != nn.Module.__module__
        cells = [each for each in function.__closure__ or () if each != type(each)()]
        if (
            is_foreign
            or home.startswith(_MODEL_CODE)
            or (is_torch_layer and self._entries is CALLING)
        ):
            self.names |= names
            reached = [self._read(getattr, each, "cell_contents") for each in cells]
            reached += self._look_in(function.__globals__, names, home)
            reached += self._read(getattr, function, "__defaults__") or ()
            for owner in kind, *_argument_types():
                self._look_in_class(owner, names, kind)
        else:  # perhaps a decorator
            reached = [each.cell_contents for each in cells if callable(each.cell_contents)]
        self._pending += ((each, names, kind) for each in reached)
        if is_foreign and any("_IF_" in each.opname for each in dis.get_instructions(function)):
            self.branching.append(function.__qualname__)

    def _look_in(self, namespace: dict[str, Any], names: frozenset[str], home: str) -> list[Any]:
        """The values of a module's globals, but for patches."""
        found = {name: self._read(dict.get, namespace, name) for name in names & namespace.keys()}
        return [value for name, value in found.items() if self._accepts(home, name, value)]

    def _accepts(self, home: str, dotted_name: str, value: Any) -> bool:
        if not published.is_library(home) or published.is_published(home, dotted_name, value):
            return True
        self.patches.append(f"{home}.{dotted_name}")
        if inspect.isfunction(value):  # whose code may be put back
            self._read(getattr, value, "__code__")
        return False

    def _look_in_class(self, owner: type, names: frozenset[str], kind: type) -> None:
        for base in owner.__mro__[:-1]:
            members = self._seen.setdefault((id(base), vars), vars(base))
            if not _is_plumbing(base):
                wanted = [name for name in names if hasattr(owner, name)]
            else:
                wanted = [name for name in names & members.keys() if name in CALLING]
            for name in wanted if base is not torch._C.TensorBase else ():
                value = self._read(MappingProxyType.get, members, name)
                dotted_name = f"{base.__qualname__}.{name}"
                if value is not None and self._accepts(base.__module__, dotted_name, value):
                    self._pending.append((value, names, kind))

    def _inside(self, value: Any, names: frozenset[str], kind: type) -> Iterable[Any]:
        """What code that mentions `names` can reach through something other than a function."""
        origin = type(value).__module__
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
        elif inspect.ismodule(value):
            return self._look_in(vars(value), names, value.__name__)
        elif inspect.isclass(value):
            if not (
                published.is_library(value.__module__) or published.is_standard(value.__module__)
            ):
                self._look_in_class(value, names | {"__call__"}, value)
        elif published.is_hub_function(value):
            if self._read(dict.get, vars(value), "forward"):
                self.patches.append(f"the kernel {value.kernel_layer_name}")
            return [type(value).forward]
        elif inspect.ismethod(value):
            return value.__func__, value.__self__
        elif isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        elif isinstance(value, tuple):
            return value
        elif isinstance(value, list):
            count = self._read(len, value)
            return [self._read(operator.getitem, value, at) for at in range(count)]
        elif hasattr(type(value), "_global_mapping"):
            return self._entries_of(value._local_mapping, value._global_mapping)
        elif isinstance(value, dict):
            if value is _rotary_registry():
                return self._entries_of(value)
            self._read(len, value)
            return [self._read(dict.get, value, key) for key in value]
        elif hasattr(value, "__dict__") and not (published.is_library(origin) or is_config(value)):
            self._pending.append((type(value), names, kind))
            return self._look_in(vars(value), names, origin)
        return ()

    def _entries_of(self, *registries: dict[str, Any]) -> Iterable[Any]:
        for registry in registries:
            for key in self._choices:
                if (entry := self._read(dict.get, registry, key)) is None:
                    continue
                if published.is_registered_by_library(key, entry):
                    yield entry
                else:
                    self.patches.append(f"the function registered as {key!r}")


def _rotary_registry() -> Any:
    return getattr(sys.modules.get("transformers.modeling_rope_utils"), "ROPE_INIT_FUNCTIONS", None)
