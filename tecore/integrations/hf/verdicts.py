"""Whether a kernel may stand for a module, now.

Families name and arrange their modules as they like, so each module is tried on numbers. The trial
is made again whenever anything that the module's code depends on has changed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from tecore.integrations.hf.overrides import STATE, Override, Transient
from tecore.integrations.hf.watch import Watch

T = TypeVar("T")
Trial = Callable[[nn.Module], str | None]  # gives the name of the kernel that computes the module
_TRIAL_ERRORS = RuntimeError, ValueError, TypeError, IndexError, AssertionError, AttributeError


class Verdict(NamedTuple):
    kernel: str | None
    reason: str = ""  # why there is none


def remembered(module: nn.Module, judge: Callable[..., T], *args: Any, children: bool = True) -> T:
    """`judge(module, watch, *args)`, which is called again only after something has changed."""
    state = vars(module).setdefault(STATE, Transient())
    watch, result = state.get(judge, (None, None))
    if watch is None or watch.is_stale():
        watch = Watch(list(module.modules()) if children else [module])
        result = judge(module, watch, *args)
        state[judge] = watch, result
    return result


def examine(module: nn.Module, trial: Trial) -> Verdict:
    return _judge(module, Watch(list(module.modules())), trial)


def verdict(module: nn.Module, trial: Trial) -> Verdict:
    """`examine`, for each call of a module whose forward is overridden."""
    return remembered(module, _judge, trial)


def _judge(module: nn.Module, watch: Watch, trial: Trial) -> Verdict:
    if reason := watch.why_not_published():
        return Verdict(None, reason)
    if watch.code.branching:
        return Verdict(None, f"{watch.code.branching[0]} has a branch, which a trial may miss")
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            kernel = trial(module)
    except _TRIAL_ERRORS:
        kernel = None
    return Verdict(kernel, f"{type(module).__name__} computes something that no kernel does")


def alike(found: Any, wanted: torch.Tensor, rtol: float) -> bool:
    if not isinstance(found, torch.Tensor):
        return False
    same_form = (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    return same_form and torch.allclose(found, wanted, rtol=rtol, atol=rtol / 10)


def twin_of(module: nn.Module, **attributes: Any) -> nn.Module:
    """A shallow copy to try things on. It runs its class's code, and has no hooks."""
    twin = object.__new__(type(module))
    own = {name: each for name, each in vars(module).items() if not isinstance(each, Override)}
    own.pop("forward", None)
    children = {name: twin_of(each) for name, each in module.named_children()}
    vars(twin).update(own, _modules=children, _forward_hooks={}, _forward_pre_hooks={})
    vars(twin).update(attributes)
    return twin
