"""What a module of stacked experts computes."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from tecore.integrations.hf.verdicts import twin_of

STACKS = "gate_up_proj", "down_proj"
BIASES = "gate_up_proj_bias", "down_proj_bias"


def _halves(function: Callable[..., torch.Tensor], **options: str) -> Callable[..., torch.Tensor]:
    return lambda x: function(x.chunk(2, -1)[0], **options) * x.chunk(2, -1)[1]


def _swigluoai(x: torch.Tensor) -> torch.Tensor:
    gate, up = x[..., ::2].clamp(max=7), x[..., 1::2].clamp(-7, 7)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


# What a module's gate must compute to get the kernel of that name.
_GATES = {
    "silu": _halves(functional.silu),
    "gelu": _halves(functional.gelu),
    "gelu_tanh": _halves(functional.gelu, approximate="tanh"),
    "swigluoai": _swigluoai,
}


def is_transposed(module: nn.Module) -> bool:
    """Whether each expert is [K, N], as gpt-oss's are."""
    return module.gate_up_proj.shape[2] == 2 * module.down_proj.shape[1]


def by_rows(module: nn.Module) -> list[torch.Tensor]:
    """Its stacks as [experts, N, K]."""
    stacks = [getattr(module, name).detach() for name in STACKS]
    return [each.mT for each in stacks] if is_transposed(module) else stacks


def has_stacks(module: nn.Module) -> bool:
    held = module._parameters
    if set(held) not in ({*STACKS}, {*STACKS, *BIASES}) or module._buffers:
        return False
    return all(getattr(held[name], "ndim", 0) == 3 for name in STACKS)


def gate_kind(module: nn.Module) -> str | None:
    """Its activation, if it sums weighted gated layers. It is tried with small weights."""
    held = module._parameters
    if not has_stacks(module):
        return None
    turned = is_transposed(module)
    first, (count, hidden, inner) = (each.shape for each in by_rows(module))
    if first != (count, 2 * inner, hidden):
        return None
    generator = torch.Generator().manual_seed(0)
    shapes = (count, 32, 32), (count, 32, 16), (count, 32), (count, 32), (3, 32), (3, 2)
    up, down, *biases, x, shares = (
        torch.randn(shape, generator=generator, dtype=torch.float32) for shape in shapes
    )
    # The small row tells the GELUs apart, and the large one shows whether anything is clamped.
    x *= torch.tensor([[0.2], [1], [30]], dtype=torch.float32)
    ids, biases = torch.arange(6).view(3, 2) % count, [each * (len(held) > 2) for each in biases]
    stacks = [each.mT.contiguous() if turned else each for each in (up, down)]
    trial = dict(zip(STACKS + BIASES, stacks + biases, strict=True))
    inside = torch.einsum("tkih,th->tki", up[ids], x) + biases[0][ids]
    found = twin_of(module, _parameters={n: trial[n] for n in held}).forward(x, ids, shares)
    for kind, gate in _GATES.items():
        results = torch.einsum("tkhi,tki->tkh", down[ids], gate(inside)) + biases[1][ids]
        wanted = torch.einsum("tkh,tk->th", results, shares)
        errors = (found - wanted).norm(dim=1) / wanted.norm(dim=1)
        if found.shape == wanted.shape and errors.max() < 1e-5:
            return kind
    return None
