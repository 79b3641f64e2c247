"""Tells a plain RMSNorm from its look-alikes. Every family has a class of its own, and neither
names nor attributes show a 1 + weight, so the module is tried on numbers."""

from __future__ import annotations

import inspect

import torch
from torch import nn


def plain_rms_norm_eps(module: nn.Module) -> float | None:
    """The module's epsilon, if it computes x / sqrt(mean(x²) + eps) * weight and nothing else."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    state = dict(module.named_parameters()) | dict(module.named_buffers())
    if not isinstance(eps, float) or list(state) != ["weight"] or state["weight"].ndim != 1:
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    generator, width = torch.Generator().manual_seed(0), len(state["weight"])
    weight = torch.randn(width, generator=generator, dtype=torch.float32)
    # The small rows show where epsilon enters, the offset whether a mean is taken away, and the
    # large rows whether anything is clipped.
    sizes = torch.tensor([eps**0.5 or 1.0, 1.0, 1e4], dtype=torch.float32)[:, None]
    x = (torch.randn(2, 3, width, generator=generator, dtype=torch.float32) + 1) * sizes
    try:
        with torch.no_grad():
            found = torch.func.functional_call(module, {"weight": weight}, (x,))
    except (RuntimeError, ValueError, TypeError):
        return None
    wanted = nn.functional.rms_norm(x, (width,), weight, eps)
    alike = isinstance(found, torch.Tensor) and (found.shape, found.dtype) == (x.shape, x.dtype)
    return eps if alike and torch.allclose(found, wanted, rtol=1e-4, atol=1e-6) else None
