"""`generate`, which spares the whole step its checks of the model where nothing can change that."""

from __future__ import annotations

import inspect
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache, GenerationConfig, GenerationMixin

from tecore.integrations.hf.direct import has_hooks
from tecore.integrations.hf.overrides import Override
from tecore.integrations.hf.published import home_of, is_library

_PLAIN = torch.Tensor, DynamicCache, GenerationConfig, bool, int, float, str, type(None)
_METHODS = [name for name, each in vars(GenerationMixin).items() if inspect.isfunction(each)]

#: During a `generate` that runs none of the caller's code: the models that have been checked.
checked: ContextVar[set[nn.Module] | None] = ContextVar("checked", default=None)


def generate(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The model's own method."""
    is_plain = _is_plain([*args, *kwargs.values()]) and "custom_generate" not in kwargs
    before = checked.set(set() if is_plain and _is_transformers_own(model) else None)
    try:
        return type(model).generate(model, *args, **kwargs)
    finally:
        checked.reset(before)


def _is_plain(value: Any) -> bool:
    """Whether it is data, and not a processor, a streamer or anything else that is called."""
    return all(map(_is_plain, value)) if type(value) in (list, tuple) else type(value) in _PLAIN


def _is_transformers_own(model: nn.Module) -> bool:
    """Whether all that runs between two steps is."""
    if has_hooks(model) or not isinstance(model.forward, Override):
        return False
    if vars(model).keys() & _METHODS != {"generate"}:
        return False
    methods = (getattr(type(model), name) for name in _METHODS)
    return all(inspect.isfunction(each) and is_library(home_of(each)) for each in methods)
