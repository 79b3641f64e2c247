"""vLLM's float and W8A8 linear layers on tecore's kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.kernels.linear.scaled_mm.ScaledMMLinearKernel import (
    Int8ScaledMMLinearKernel,
)
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

import tecore
from tecore.integrations.traceable import TraceableLayer

_DTYPES = torch.bfloat16, torch.float16, torch.float32


def outcome(layer: Any) -> tuple[str, str | None]:
    """What runs the layer, or else why tecore does not."""
    if product := getattr(layer, "tecore_product", None):
        return product.describe(), None
    method = getattr(layer, "scheme", None) or layer.quant_method
    return "", f"tecore has no kernel for {type(method).__name__} with these weights"


def pack_float_layer(original: Callable[..., None], layer: Any, remove_weight: bool) -> None:
    """Stands in for `original`, vLLM's dispatch_cpu_unquantized_gemm."""
    weight = layer.weight
    if weight.is_meta or weight.ndim != 2 or weight.dtype not in _DTYPES:
        original(layer, remove_weight)
    elif isinstance(layer, VocabParallelEmbedding) and not isinstance(layer, ParallelLMHead):
        # Only some models use their embedding as the output layer, so do not pack it before then.
        layer.cpu_linear = functools.partial(_pack_and_call, layer)
    else:
        _pack(layer)
        if remove_weight:
            layer.weight = torch.nn.Parameter(weight.new_empty(0), requires_grad=False)


def _pack(layer: Any) -> None:
    layer.tecore_product = product = TraceableLayer(tecore.Linear(layer.weight))
    layer.cpu_linear = lambda x, _, bias: product(x, bias)


def _pack_and_call(layer: Any, *arguments: Any) -> torch.Tensor:
    _pack(layer)
    return layer.cpu_linear(*arguments)


class Int8Kernel(Int8ScaledMMLinearKernel):
    """One kernel quantises the activations and multiplies."""

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    @classmethod
    def can_implement(cls, c: Any) -> tuple[bool, None]:
        return True, None

    def process_weights_after_loading(self, layer: Any) -> None:
        weight, scale, input_scale, input_azp, _ = self._get_layer_params(layer)
        if not self.config.is_channelwise:  # one scale for each of the fused projections
            widths = torch.tensor(layer.logical_widths)
            scale = scale.flatten().expand(len(widths)).repeat_interleave(widths)
        symmetric, static = self.config.input_symmetric, {}
        if self.config.is_static_input_scheme:
            static = _covering(input_scale, None if symmetric else input_azp)
        packed = tecore.QuantLinear(weight, scale.flatten(), symmetric=symmetric, **static)
        layer.tecore_product = TraceableLayer(packed)
        setattr(layer, self.layer_param_names[0], None)

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return layer.tecore_product(x, bias)


def _covering(scales: torch.Tensor, azps: torch.Tensor | None) -> dict[str, Any]:
    """Fused projections read one input, so its quantisation must span all of their ranges."""
    if azps is None:
        return {"input_scale": scales.max().item()}
    low, high = (scales * (-128 - azps.int())).min(), (scales * (127 - azps.int())).max()
    step = (high - low) / 255
    return {"input_scale": step.item(), "input_azp": round((-128 - low / step).item())}
