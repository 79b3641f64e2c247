"""vLLM's RMSNorm, with and without the residual, on tecore's kernels."""

from __future__ import annotations

import functools
import types
from typing import Any

import torch

from tecore.integrations import traceable
from tecore.integrations.vllm import logger


def swap(norm: Any) -> str | None:
    """Returns the reason if the norm is left."""
    if norm.variance_size_override is not None:
        return "it takes the variance of only a part of each row"
    norm._forward_method = types.MethodType(_forward, norm)
    return None


def _forward(norm: Any, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
    passes_weight = norm.pass_weight if residual is None else norm.pass_weight_add
    weight = norm.weight if passes_weight else None
    if (weight is not None and weight.dtype != x.dtype) or (
        residual is not None and residual.dtype != x.dtype
    ):
        _say_mixed_dtypes()
        return norm.forward_native(x, residual)
    if residual is None:
        return traceable.rms_norm(x, weight, norm.variance_epsilon)
    return traceable.fused_add_rms_norm(x, residual, weight, norm.variance_epsilon)


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


@torch.compiler.assume_constant_result  # runs while tracing, where logging would break the graph
def _say_mixed_dtypes() -> None:
    _warn_once("tecore left the norms whose input, weight and residual differ in dtype to vLLM")
