"""Families: the function that says what a model computes, with its defaults and its GGUF names."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Gguf:
    """How GGUF files store a family, where that differs from how they store Llama.

    A tensor's name within a layer has no prefix, and a module's has no ".weight".
    """

    architecture: str
    #: Metadata keys, without the architecture, and the config fields that they hold. A key that
    #: changes nothing holds "".
    fields: Mapping[str, str] = field(default_factory=dict)
    #: transformers' names, and GGUF's.
    names: Mapping[str, str] = field(default_factory=dict)
    #: Whether the converter made neighbours of the rows of Q and K that turn together.
    permuted: bool = False
    #: Called with the config and the file's `GgufSettings`, to finish the first from the second.
    finish: Callable[[dict[str, Any], Any], None] | None = None
    #: Given the `GgufSettings`, where several families share an architecture.
    when: Callable[[Any], bool] | None = None
    #: Matrices that some files hold in place of several, with those in their order.
    merged: Mapping[str, Sequence[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Family:
    model_type: str
    function: Callable[..., Any]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    gguf: tuple[Gguf, ...] = ()
    older_names: Mapping[str, str] = field(default_factory=dict)
    inside: tuple[str, ...] = ()

    @property
    def is_built_in(self) -> bool:
        return str(getattr(self.function, "__module__", "")).startswith("tecore.")


REGISTERED: dict[str, Family] = {}


def family(
    *model_types: str,
    defaults: Mapping[str, Any] | None = None,
    gguf: Gguf | Sequence[Gguf] = (),
    older_names: Mapping[str, str] | None = None,
    inside: Sequence[str] = (),
) -> Callable[[Function], Function]:
    """Register a function as the maths of the models whose config has one of `model_types`.

    It is called with a `Scope`, and returns the logits. `defaults` are the values of fields that a
    config may leave out. `older_names` has parts of tensors' names that some checkpoints spell in
    another way. `inside` lists the types of multimodal models that hold it as their text model.
    """
    if not model_types or not all(isinstance(each, str) and each for each in model_types):
        raise TypeError('family takes one or more model types, as in @tecore.family("llama")')
    files = (gguf,) if isinstance(gguf, Gguf) else tuple(gguf)
    if not all(isinstance(each, Gguf) for each in files):
        raise TypeError(f"gguf is {gguf!r:.60}; wanted a tecore.Gguf")
    outer = (inside,) if isinstance(inside, str) else tuple(inside)

    def register(function: Function) -> Function:
        for name in (each.strip().lower() for each in model_types):
            new = Family(name, function, dict(defaults or {}), files, older_names or {}, outer)
            # Ours are imported on first use, which must not undo a user's own.
            if not (new.is_built_in and name in REGISTERED):
                REGISTERED[name] = new
        return function

    return register
