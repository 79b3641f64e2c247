"""Methods that one module has in place of its class's."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

STATE = "_tecore_state"  # the attribute in which a module's overrides keep what they have learnt


class Transient(dict[Any, Any]):
    """A dictionary whose pickles and copies are empty."""

    def __reduce__(self) -> Any:
        return Transient, ()


class Override:
    """Calls `function(module, ...)`. Unlike a bound method, it can be pickled."""

    def __init__(self, module: nn.Module, name: str, function: Callable[..., Any]) -> None:
        self._module, self.__name__, self.function = module, name, function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(self._module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """transformers reads which arguments a model takes."""
        return inspect.signature(getattr(type(self._module), self.__name__).__get__(self._module))


def override(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    vars(module).update({name: Override(module, name, function), STATE: Transient()})


def remove_overrides(module: nn.Module) -> None:
    for name, value in list(vars(module).items()):
        if isinstance(value, Override | Transient):
            del vars(module)[name]
