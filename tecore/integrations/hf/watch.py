"""Notices, cheaply, any change to what decides the results of some modules."""

from __future__ import annotations

import copy
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from tecore.integrations.hf.dependencies import CALLING, Dependencies, Reading, is_config
from tecore.integrations.hf.overrides import Override
from tecore.runtime.arrays import as_numpy

_TABLES = "_modules", "_parameters", "_buffers"
_TORCHS_OWN = frozenset(vars(nn.Module()))


def shared_config(config: Any) -> Any:
    """The model's own config, where an attention module has a view of it."""
    return vars(config).get("shared", config)


def choices_of(modules: Iterable[nn.Module]) -> set[str]:
    """The keys that their configs pick in transformers' registries."""
    found = set()
    for config in _configs(modules):
        rotary = getattr(config, "rope_parameters", None) or {}
        kinds = [each for each in (rotary, *rotary.values()) if isinstance(each, Mapping)]
        found |= {each.get("rope_type") for each in kinds}
        found |= {config._attn_implementation, getattr(config, "_experts_implementation", None)}
    return {each for each in found if isinstance(each, str)}


def _configs(modules: Iterable[nn.Module]) -> list[Any]:
    held = (vars(module).get("config") for module in modules)
    shared = [shared_config(each) for each in held if is_config(each)]
    return list({id(each): each for each in shared}.values())


class Watch:
    """It watches the modules' classes, code, attributes, parameters and configs, and the values of
    their buffers and of `copied`. The first module is the one that is being called.

    A model's is checked before every step, when the weights have pushed it out of the CPU's caches.
    So the checks are flat lists, and loops that run in C.
    """

    def __init__(self, modules: list[nn.Module], copied: Iterable[torch.Tensor] = ()) -> None:
        self.code = Dependencies(dict.fromkeys(map(type, modules)), choices_of(modules))
        # A name may be built from a suffix, as in f"{kind}_scaling".
        self._suffixes = tuple(name for name in self.code.names if name.startswith("_"))
        self.patches = self.code.patches
        readings = [each for module in modules for each in self._readings_of(module, modules[0])]
        self._watch(readings + self.code.readings)
        self._configs = _configs(modules)
        self._settings = [copy.deepcopy(vars(each)) for each in self._configs]
        buffers = (each for module in modules for each in module._buffers.values())
        held = *copied, *buffers, *self.code.tensors
        self._tensors = list(filter(_is_dense, held))
        self._addresses = [each.data_ptr() for each in self._tensors]
        self._views: list[Any] = [_bytes_of(each) for each in self._tensors]
        self._values = b"".join(self._views)

    def attributes(self, module: nn.Module) -> dict[str, Any]:
        """Those that the code can read, apart from what every module has."""
        held, names = vars(module), self.code.names.union(CALLING)
        own = held.keys() - _TORCHS_OWN
        return {name: held[name] for name in own if name in names or name.endswith(self._suffixes)}

    def _readings_of(self, module: nn.Module, called: nn.Module) -> Iterator[Reading]:
        held, kind = vars(module), type(module)
        yield type, (module,)
        yield len, (held,)
        for table in filter(held.get, _TABLES):
            yield dict.get, (held, table)
            yield from ((dict.get, (held[table], name)) for name in held[table])
        if held["_modules"]:
            yield len, (held["_modules"],)
        for name, value in self.attributes(module).items():
            if module is called and name == "forward":
                continue
            yield dict.get, (held, name)
            if isinstance(value, Override):
                continue
            if callable(getattr(kind, name, None)):
                self.patches.append(f"{name} of a {kind.__name__}")
            else:
                self.code.follow(value, kind)

    def _watch(self, readings: list[Reading]) -> None:
        by_function: dict[Callable[..., Any], list[Any]] = defaultdict(list)
        for read, arguments in readings:
            by_function[read].append(arguments)
        # Lengths come first, so that no list is indexed past its end.
        sized = by_function.pop(len)
        self._sized = [each for (each,) in sized]
        self._lengths = list(map(len, self._sized))
        columns = [(read, list(zip(*rows, strict=True))) for read, rows in by_function.items()]
        self._groups = [(read, each, list(map(read, *each))) for read, each in columns]

    def why_not_published(self) -> str | None:
        return f"{self.patches[0]} has been replaced" if self.patches else None

    def is_stale(self) -> bool:
        if list(map(len, self._sized)) != self._lengths:
            return True
        for read, columns, values in self._groups:
            if any(map(operator.is_not, map(read, *columns), values)):
                return True
        if list(map(vars, self._configs)) != self._settings:
            return True
        return bool(self._tensors) and (
            list(map(torch.Tensor.data_ptr, self._tensors)) != self._addresses
            or b"".join(self._views) != self._values
        )


def _is_dense(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter)
    return is_plain and tensor.is_cpu and tensor.layout == torch.strided and tensor.numel() > 0


def _bytes_of(tensor: torch.Tensor) -> np.ndarray:
    """A view of its memory, from its first element to its last."""
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return as_numpy(tensor.detach().as_strided([last + 1], [1]).view(torch.uint8), "a tensor")
