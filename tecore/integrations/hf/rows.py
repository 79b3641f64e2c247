"""Norms and activations: the trials that recognise them, and their forward on tecore."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from tecore.integrations import traceable
from tecore.integrations.hf.direct import why_not_direct
from tecore.integrations.hf.store import DTYPES
from tecore.integrations.hf.verdicts import alike, twin_of, verdict
from tecore.integrations.report import Note

Function = Callable[..., torch.Tensor]

# What a module must compute to get the kernel of that name.
_NORMS: dict[str, Function] = {
    "rms_norm": lambda x, w, _, eps: functional.rms_norm(x, w.shape, w, eps),
    "gemma_rms_norm": lambda x, w, _, eps: functional.rms_norm(x, w.shape, 1 + w, eps),
    "layer_norm": lambda x, w, bias, eps: functional.layer_norm(x, w.shape, w, bias, eps),
}
_ACTIVATIONS: dict[str, Function] = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
}


def _takes_one_tensor(module: nn.Module) -> bool:
    return len(inspect.signature(type(module).forward).parameters) == 2


def _eps(module: nn.Module) -> Any:
    held = vars(module)
    return held.get("variance_epsilon", held.get("eps"))


def norm_kind(module: nn.Module) -> str | None:
    """The name of the norm that the module computes over the last axis, if it is just that."""
    eps, state = _eps(module), dict(module.named_parameters()) | dict(module.named_buffers())
    if not isinstance(eps, float) or sorted(state) not in (["weight"], ["bias", "weight"]):
        return None
    if state["weight"].ndim != 1 or not _takes_one_tensor(module) or module._buffers:
        return None
    generator, width = torch.Generator().manual_seed(0), len(state["weight"])
    trial = {name: torch.randn(width, generator=generator, dtype=torch.float32) for name in state}
    # The small rows show where epsilon enters, the offset whether a mean is taken away, and the
    # large rows whether anything is clipped.
    sizes = torch.tensor([eps**0.5 or 1.0, 1.0, 1e4], dtype=torch.float32)[:, None]
    x = (torch.randn(2, 3, width, generator=generator, dtype=torch.float32) + 1) * sizes
    found = twin_of(module, _parameters={**module._parameters, **trial}).forward(x)
    arguments = x, trial["weight"], trial.get("bias"), eps
    return next((k for k, f in _NORMS.items() if alike(found, f(*arguments), 1e-4)), None)


def activation_kind(module: nn.Module) -> str | None:
    if module._parameters or module._buffers or not _takes_one_tensor(module):
        return None
    x = torch.linspace(-3, 3, 96, dtype=torch.float64).sinh().view(2, 3, 16) * 20
    found = twin_of(module).forward(x.clone())
    return next((k for k, f in _ACTIVATIONS.items() if alike(found, f(x), 1e-6)), None)


@dataclass(frozen=True)
class RowForward:
    """A norm's or an activation's `forward`, on tecore's kernel for each call that allows it."""

    note: Note

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            x = args[0] if len(args) == 1 and not kwargs else None
            if not isinstance(result := _on_tecore(module, x), str):
                return result
            self.note(result)
        return type(module).forward(module, *args, **kwargs)


def row_kernel(module: nn.Module) -> str | None:
    return norm_kind(module) if module._parameters else activation_kind(module)


def _on_tecore(module: nn.Module, x: Any) -> torch.Tensor | str:
    if not isinstance(x, torch.Tensor) or x.dtype not in DTYPES or not x.ndim:
        return "its input is not one tensor of 16- or 32-bit floats"
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
    if reason := why_not_direct(x.dtype, x, weight, bias):
        return reason
    kernel, reason = verdict(module, row_kernel)
    if kernel is None:
        return reason
    if kernel in _ACTIVATIONS:
        return traceable.rowwise(kernel, x)
    if x.shape[-1:] != weight.shape:
        return "its input has another shape than its weight"
    return traceable.norm(kernel, x, weight, bias, _eps(module))
