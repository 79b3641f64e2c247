"""Every place where the plugin attaches to vLLM."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.model_executor.kernels import linear as linear_kernels
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.platforms import PlatformEnum
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

import tecore
from tecore.integrations.report import Report
from tecore.integrations.vllm import attention, experts, latent, linears, logger, rows, small_floats


def install() -> None:
    # vLLM's attention uses AMX, and counts on its linear layers to have asked Linux for that.
    torch.cpu._init_amx()
    # These variables key vLLM's cache of compiled graphs, and ours are not the same as its own.
    envs.environment_variables["TECORE_VLLM"] = lambda: tecore.__version__
    # The CPU platform ignores a backend of any other name.
    register_backend(AttentionBackendEnum.CPU_ATTN)(attention.Backend)
    register_backend(AttentionBackendEnum.CPU_MLA)(latent.Backend)
    # register_linear_kernel would put ours behind a kernel that accepts everything.
    linear_kernels._POSSIBLE_INT8_KERNELS[PlatformEnum.CPU].insert(0, linears.Int8Kernel)
    linear_kernels._POSSIBLE_KERNELS[PlatformEnum.CPU].insert(0, linears.GroupedKernel)
    # There is no registry for float layers.
    layer_utils.dispatch_cpu_unquantized_gemm = functools.partial(
        linears.pack_float_layer, layer_utils.dispatch_cpu_unquantized_gemm
    )
    small_floats.install()
    experts.install()
    load_model = BaseModelLoader.load_model

    @functools.wraps(load_model)
    def load_and_report(*args: Any, **kwargs: Any) -> nn.Module:
        model = load_model(*args, **kwargs)
        logger.info("%s", _finish(model))
        return model

    BaseModelLoader.load_model = load_and_report


def _finish(model: nn.Module) -> Report:
    """Swap the norms and activations. The other layers chose their kernels while loading."""
    report = Report()
    swapped: str | None
    for name, module in model.named_modules():
        kind = type(module).__name__
        if hasattr(module, "impl") and "Attention" in kind:
            swapped = getattr(module.impl, "tecore_kernel", None)
            reason = getattr(module.impl, "why_not_tecore", f"tecore has no kernel for {kind}")
        elif isinstance(module, LinearBase | ParallelLMHead):
            swapped, reason = linears.outcome(module)
        elif isinstance(module, RoutedExperts):
            swapped, reason = experts.outcome(module)
        else:
            swapped, reason = rows.swap(module)
        if reason:
            report.left[name] = reason
        elif swapped:
            report.swapped[name] = swapped
    return report
