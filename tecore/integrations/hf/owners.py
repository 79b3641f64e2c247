"""Which modules hold each parameter of a model, and what they do with it."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import nn

Owner = tuple[str, nn.Module, str]  # a module's name, the module, and its name for a parameter


def owners_in(model: nn.Module) -> list[list[Owner]]:
    """Who holds each parameter. Not the parameters, so that each is freed once it is replaced."""
    found: dict[int, list[Owner]] = defaultdict(list)
    for name, module in model.named_modules():
        for key, parameter in module._parameters.items():
            if parameter is not None:
                found[id(parameter)].append((name, module, key))
    return list(found.values())


def parameter_of(owners: list[Owner]) -> Any:
    _, module, key = owners[0]
    return module._parameters[key]


def assign(owners: list[Owner], parameter: torch.Tensor) -> None:
    for _, module, key in owners:
        module._parameters[key] = parameter


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return any(kind.__name__ == "Conv1D" for kind in type(module).__mro__)


def multiplies(module: nn.Module, key: str) -> bool:
    if isinstance(module, nn.MultiheadAttention):
        return key.endswith("proj_weight")
    is_router = type(module).__name__.endswith(("TopKRouter", "TopkRouter"))
    return key == "weight" and (isinstance(module, nn.Linear) or is_conv1d(module) or is_router)


def matmul_weights(owners: list[Owner]) -> int:
    """How many, packed or not. Convolutions and experts multiply too, but lookups do not."""
    weight = parameter_of(owners)
    counted = any(
        multiplies(module, key) or (not isinstance(module, nn.Embedding) and _is_matrix(key))
        for _, module, key in owners
    )
    return weight.numel() * (counted and weight.ndim > 1)


def _is_matrix(key: str) -> bool:
    return "bias" not in key and any(word in key for word in ("weight", "proj", "w1", "w2", "v1"))
