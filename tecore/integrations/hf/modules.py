"""The torch modules that stand in for a model's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from tecore.integrations import traceable
from tecore.integrations.packed_rows import PackedRows
from tecore.integrations.torch_ops import NO_GRADIENT

_PACKED = "tecore.torch.accelerate packed this model's weights for this process"


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return result.detach()

    @staticmethod
    def backward(*_: Any) -> NoReturn:
        raise RuntimeError(f"{NO_GRADIENT}. Train a model that was not accelerated")


@torch.compiler.disable
def _attach_refusal(result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
    return _NoGradient.apply(result.detach(), *inputs)


def without_gradient(result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
    """Lets a forward pass run with autograd on, and makes `backward` fail instead of skip it."""
    if torch.is_grad_enabled() and any(each.requires_grad for each in inputs):
        return _attach_refusal(result, *inputs)
    return result


def refuse_conversion(convert: Callable[[torch.Tensor], torch.Tensor], dtype: torch.dtype) -> None:
    """`convert` is what `to`, `float` and the like apply to each tensor of a module."""
    converted = convert(torch.empty(0, dtype=dtype, device="cpu"))
    if converted.dtype != dtype or converted.device.type != "cpu":
        raise RuntimeError(
            f"cannot convert to {converted.dtype} on {converted.device}: {_PACKED}, as {dtype} "
            "on the CPU. Convert the model before accelerating it"
        )


class _Packed(nn.Module):
    """A module whose weight is no longer a tensor."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(f"{type(self).__name__} has no weight tensor: {_PACKED}")
        return super().__getattr__(name)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        refuse_conversion(fn, self.dtype)
        return self

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            f"cannot save, load or copy the weights: {_PACKED}. Do that before accelerating it"
        )

    _save_to_state_dict = _load_from_state_dict = __getstate__ = _refuse


class PackedLinear(_Packed):
    def __init__(self, layer: traceable.Layer, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.product = traceable.TraceableLayer(layer)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return without_gradient(self.product(input), input)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.product.describe()}"


class PackedEmbedding(_Packed):
    def __init__(self, original: nn.Embedding, rows: PackedRows) -> None:
        super().__init__(original.weight.dtype)
        self.num_embeddings, self.embedding_dim = original.weight.shape
        self.padding_idx, self.rows = original.padding_idx, rows

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.rows[input]

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


class RMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = weight, eps

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        result = traceable.rms_norm(hidden_states, weight, self.eps)
        return without_gradient(result, hidden_states, weight)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"
