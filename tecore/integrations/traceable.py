"""Norms and layers for model code: a direct call when eager, an opaque op under torch.compile."""

from __future__ import annotations

from typing import Any

import torch

import tecore
from tecore.api.layers import Layer
from tecore.api.rowwise import builtin
from tecore.integrations.custom_ops import define, new_handle, traced_product

_rms_norm = define(
    "rms_norm(Tensor x, Tensor? weight, float eps) -> Tensor",
    tecore.rms_norm,
    lambda x, *_: x.new_empty(x.shape),
)
_fused_add_rms_norm = define(
    "fused_add_rms_norm(Tensor x, Tensor residual, Tensor? weight, float eps) -> (Tensor, Tensor)",
    tecore.fused_add_rms_norm,
    lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)),
)


def _call_builtin(name: str, x: torch.Tensor, arrays: Any, scalars: Any) -> torch.Tensor:
    return builtin(name)(x, *arrays, *scalars)


# By name alone, so that a graph which was cached on disk runs in another process.
_rowwise = define(
    "rowwise(str name, Tensor x, Tensor?[] arrays, float[] scalars) -> Tensor",
    _call_builtin,
    lambda name, x, *_: x.new_empty((*x.shape[:-1], x.shape[-1] // builtin(name).ratio)),
)


class TraceableLayer:
    """A layer that takes its bias with each call, and that a cached graph can find again."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.out_features = layer, layer.out_features
        self.handle = new_handle(self)

    def product(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return self.layer(x) if bias is None else self.layer._with_bias(x, bias)

    def __call__(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """vLLM gives `bias` with each call, since only one tensor-parallel rank may add it."""
        if torch.compiler.is_compiling():
            return traced_product(x, self.handle, self.out_features, bias)
        return self.product(x, bias)

    def describe(self) -> str:
        return describe(self.layer)


def describe(layer: Layer) -> str:
    info = layer.info
    return f"{info.dtype} matmul ({info.backend}, {info.micro_kernel})"


def rowwise(name: str, x: torch.Tensor, arrays: Any = (), scalars: Any = ()) -> torch.Tensor:
    """One of the catalog's row-wise ops, whose other arrays come before its scalars."""
    call = _rowwise if torch.compiler.is_compiling() else _call_builtin
    return call(name, x, list(arrays), list(scalars))


def norm(name: str, x: torch.Tensor, weight: Any, bias: Any, eps: float) -> torch.Tensor:
    if name == "rms_norm":
        return rms_norm(x, weight, eps)
    return rowwise(name, x, (weight, bias) if name == "layer_norm" else (weight,), (eps,))


def rms_norm(x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
    return (_rms_norm if torch.compiler.is_compiling() else tecore.rms_norm)(x, weight, eps)


def fused_add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor | None, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    call = _fused_add_rms_norm if torch.compiler.is_compiling() else tecore.fused_add_rms_norm
    return call(x, residual, weight, eps)
