"""When a kernel may be called on a tensor behind torch's back."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._device import DeviceContext

_PLAIN = torch.Tensor, torch.nn.Parameter


def why_not_direct(dtype: torch.dtype, *tensors: Any) -> str | None:
    """None if torch need not see a call on these tensors, each of which may be None."""
    recording = torch.is_grad_enabled()
    for each in tensors:
        if each is None:
            continue
        if type(each) not in _PLAIN or not each.is_cpu or each.is_sparse or each.is_nested:
            return "an argument is not a dense CPU tensor"
        if each.dtype != dtype:
            return f"its arguments mix {dtype} and {each.dtype}"
        if recording and each.requires_grad:
            return "autograd is on; use torch.no_grad()"
    return why_ops_are_watched()


def why_ops_are_watched() -> str | None:
    """None unless something expects to see, and may change, each of torch's ops."""
    if torch._C._is_tracing() or torch._C._are_functorch_transforms_active():
        return "it is being traced or transformed"
    if torch._C._len_torch_dispatch_stack():
        return "a TorchDispatchMode is active"
    if torch._C._len_torch_function_stack():
        modes = torch.overrides._get_current_function_mode_stack()
        if any(type(each) is not DeviceContext for each in modes):
            return "a TorchFunctionMode is active"
    return None


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether something expects the module to be called."""
    everywhere = torch.nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return True
    # transformers leaves the hooks that collect hidden states in place, idle.
    origins = (getattr(each, "__module__", "") for each in module._forward_hooks.values())
    idle = "transformers.utils.output_capturing"
    return bool(module._forward_pre_hooks) or any(each != idle for each in origins)
