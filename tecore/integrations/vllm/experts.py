"""vLLM's experts on tecore's kernels. The packed order is ours, so packing and running both change.

vLLM's own kernels for quantised experts need AMX on x86, and it refuses a model that none can run.
So its choice of one is skipped wherever tecore takes the layer.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.fused_moe.oracle import fp8, int8, int_wna16, mxfp4, nvfp4
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQMoEMethod
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQMoEMethod
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_nvfp4 as w4a4,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8 as w8a8_fp8,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_int8 as w8a8,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as wna16,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4MoEMethod

import tecore
from tecore.api.layers import Layer
from tecore.catalog.experts import GATES
from tecore.formats.weights import GROUP_SIZES
from tecore.integrations.quantised import compressed_config, mxfp4_layer, quantised_layer
from tecore.integrations.vllm.small_floats import joined, release

_FloatExperts = cpu_moe.CPUUnquantizedExperts
Tensors = dict[str, torch.Tensor]  # of w13 or of w2, by the rest of their names
Reader = Callable[
    [Any, Tensors, list[int], int], Layer
]  # given the method, an expert's widths, and K


def install() -> None:
    _FloatExperts.process_weights_after_loading = _pack
    _FloatExperts.apply = _apply
    grouped = int_wna16.select_wna16_moe_backend, int_wna16.WNA16MoEBackend.CPU
    per_token = int8.select_int8_moe_backend, int8.Int8MoeBackend.CPU
    _take(wna16.CompressedTensorsWNA16MoEMethod, _compressed, *grouped)
    _take(w8a8.CompressedTensorsW8A8Int8MoEMethod, _compressed, *per_token)
    _take(AutoAWQMoEMethod, _awq, *grouped)
    _take(AutoGPTQMoEMethod, _gptq, *grouped)
    _take(GptOssMxfp4MoEMethod, _mxfp4, mxfp4.select_mxfp4_moe_backend, mxfp4.Mxfp4MoeBackend.CPU)
    for kind in (
        Fp8MoEMethod,
        w8a8_fp8.CompressedTensorsW8A8Fp8MoEMethod,
        modelopt.ModelOptFp8MoEMethod,
    ):
        _take(kind, _small_floats, fp8.select_fp8_moe_backend, fp8.Fp8MoeBackend.CPU)
    for kind in w4a4.CompressedTensorsW4A4Nvfp4MoEMethod, modelopt.ModelOptNvFp4FusedMoE:
        _take(kind, _small_floats, nvfp4.select_nvfp4_moe_backend, nvfp4.NvFp4MoeBackend.EMULATION)


def _pack(experts: Any, layer: nn.Module) -> None:
    act = experts.moe_config.activation.value
    biases = (getattr(layer, name, None) for name in ("w13_bias", "w2_bias"))
    packed = tecore.Experts(layer.w13_weight, layer.w2_weight, *biases, act=act)
    experts.tecore_experts = layer.tecore_experts = packed
    release(layer.w13_weight)
    release(layer.w2_weight)


def _apply(
    experts: Any,
    output: Any,
    hidden_states: Any,
    topk_weights: Any,
    topk_ids: Any,
    apply_router_weight_on_input: bool,
    **_: Any,
) -> None:
    weights = None if apply_router_weight_on_input else topk_weights
    experts.tecore_experts(hidden_states, weights, topk_ids, out=output)


def _take(kind: Any, read: Reader, choose: Any, backend: Any) -> None:
    """Make one of vLLM's methods of quantising run on tecore, for each layer that allows it."""
    start = kind.__init__

    def choose_ours(config: Any, *args: Any, **kwargs: Any) -> Any:
        if _why_not(config, kwargs.get("quant_config")):
            return choose(config, *args, **kwargs)
        return backend, _FloatExperts

    @functools.wraps(start)
    def __init__(method: Any, *args: Any, **kwargs: Any) -> None:
        start(method, *args, **kwargs)
        if method.experts_cls is _FloatExperts:
            method.process_weights_after_loading = functools.partial(_pack_codes, method, read)
            method.get_fused_moe_quant_config = lambda layer: FUSED_MOE_UNQUANTIZED_CONFIG
            method.apply = _apply_codes

    setattr(sys.modules[kind.__module__], choose.__name__, choose_ours)
    kind.__init__ = __init__


def _why_not(moe: Any, grid: Any) -> str | None:
    """`grid` is the quantisation's config, if that says how integer codes are grouped."""
    if moe.activation.value not in GATES or moe.swiglu_limit or moe.swiglu_alpha or moe.swiglu_beta:
        return f"tecore has no kernel for this form of {moe.activation.value}"
    if moe.moe_parallel_config.use_ep:
        return "its experts are shared out between workers"
    bits, group = getattr(grid, "num_bits", 4), getattr(grid, "group_size", None)
    if bits not in (4, 8) or group not in (None, -1, *GROUP_SIZES):
        return f"tecore has no kernel for {bits} bits in groups of {group}"
    return None


def _pack_codes(method: Any, read: Reader, layer: Any) -> None:
    moe, layers = method.moe, []
    count, hidden, inner = (
        moe.num_local_experts,
        moe.hidden_dim,
        moe.intermediate_size_per_partition,
    )
    for prefix, widths, k in ("w13_", [inner, inner], hidden), ("w2_", [hidden], inner):
        named = layer.named_parameters(recurse=False)
        held = {name.removeprefix(prefix): t for name, t in named if name.startswith(prefix)}
        tensors = {name: each.data for name, each in held.items()}
        bias = tensors.pop("bias").flatten() if "bias" in tensors else None
        layers.append(read(method, tensors, widths, k)._fused(bias=bias))
        for each in held.values():
            release(each)
    up, down = layers
    layer.tecore_experts = tecore.Experts.from_layers(up, down, count, act=moe.activation.value)


def _apply_codes(layer: Any, x: Any, topk_weights: Any, topk_ids: Any, **_: Any) -> torch.Tensor:
    if layer.apply_router_weight_on_input:  # then each token has one expert
        x, topk_weights = x * topk_weights.to(x.dtype), None
    return layer.tecore_experts(x, topk_weights, topk_ids)


def _compressed(method: Any, tensors: Tensors, widths: list[int], k: int) -> Layer:
    parts = {"weights": method.weight_quant, "input_activations": method.input_quant}
    scheme = {name: each.model_dump(mode="json") for name, each in parts.items() if each}
    stacked = {name: each.flatten(0, 1) for name, each in tensors.items()}
    return quantised_layer(
        compressed_config(scheme), stacked, method.moe.num_local_experts * sum(widths), k
    )


def _awq(method: Any, tensors: Tensors, widths: list[int], k: int) -> Layer:
    config = {"quant_method": "awq", "bits": 4, "group_size": method.quant_config.group_size}
    side_by_side = {name: each.transpose(0, 1).flatten(1) for name, each in tensors.items()}
    return quantised_layer(config, side_by_side, method.moe.num_local_experts * sum(widths), k)


def _gptq(method: Any, tensors: Tensors, widths: list[int], k: int) -> Layer:
    """vLLM loads only symmetric ones, which are compressed-tensors' transposed."""
    config, names = method.quant_config, {"weight_packed": "qweight", "weight_scale": "scales"}
    scheme = {"weights": {"num_bits": config.weight_bits, "group_size": config.group_size}}
    stacked = {name: tensors[theirs].mT.flatten(0, 1) for name, theirs in names.items()}
    return quantised_layer(
        compressed_config(scheme), stacked, method.moe.num_local_experts * sum(widths), k
    )


def _mxfp4(method: Any, tensors: Tensors, widths: list[int], k: int) -> Layer:
    return mxfp4_layer(tensors["weight"].unflatten(2, (-1, 16)), tensors["weight_scale"])


def _small_floats(method: Any, tensors: Tensors, widths: list[int], k: int) -> Layer:
    held = {name: each for name, each in tensors.items() if name.startswith("weight")}
    experts = (
        {name: x[at] for name, x in held.items()} for at in range(method.moe.num_local_experts)
    )
    grid = getattr(method, "weight_quant", None)
    block = grid.block_structure if grid else getattr(method, "weight_block_size", None)
    return joined(experts, widths, k, block)


def outcome(module: Any) -> tuple[str | None, str | None]:
    if (packed := getattr(module, "tecore_experts", None)) is None:
        method = module.quant_method
        grid = getattr(method, "weight_quant", getattr(method, "quant_config", None))
        return None, _why_not(
            method.moe, grid
        ) or f"tecore has no kernel for {type(method).__name__}"
    return f"{packed.info.dtype} experts, {packed.info.micro_kernel}", None
