"""vLLM's FP8 and NVFP4 layers on tecore's kernels, exactly as their checkpoints store them.

They are packed before vLLM's own processing, which would round fused projections to one scale.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from vllm.model_executor.layers.quantization import fbgemm_fp8, fp8, modelopt
from vllm.model_executor.layers.quantization.compressed_tensors import schemes

from tecore.api.layers import Layer
from tecore.integrations.quantised import compressed_config, quantised_matrix
from tecore.integrations.traceable import TraceableLayer
from tecore.models.matrices import Matrix, stacked

Tensors = Mapping[str, torch.Tensor]

_METHODS = (
    fp8.Fp8LinearMethod,
    fbgemm_fp8.FBGEMMFp8LinearMethod,
    modelopt.ModelOptLinearMethod,
    schemes.CompressedTensorsW8A8Fp8,
    schemes.CompressedTensorsW8A16Fp8,
    schemes.CompressedTensorsW4A4Fp4,
)
_CHOOSERS = "init_fp8_linear_kernel", "init_wfp8_a16_linear_kernel", "init_nvfp4_linear_kernel"
_NVFP4 = {"weights": {"type": "float", "num_bits": 4, "group_size": 16}}
_NEVER_LOADED = torch.finfo(torch.float32).min


class Kernel:
    """What vLLM's methods ask of the kernel that they chose. Activations are not rounded."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def input_quant_key(self) -> None:
        return None

    def apply_weights(self, layer: Any, x: torch.Tensor, bias: Any = None) -> torch.Tensor:
        return layer.tecore_product(x, bias)


def install() -> None:
    for kind in _METHODS:
        # vLLM's registries of kernels would not do: it chooses Marlin for NVFP4 without them.
        namespace = vars(sys.modules[kind.__module__])
        namespace.update(dict.fromkeys(namespace.keys() & _CHOOSERS, Kernel))
        process = kind.process_weights_after_loading
        kind.process_weights_after_loading = functools.partialmethod(_pack, process)


def _pack(method: Any, vllms_own: Any, layer: Any) -> None:
    if not any(isinstance(each, Kernel) for each in vars(method).values()):  # ModelOpt's MXFP8
        vllms_own(method, layer)
        return
    held = {k: x for k, x in layer.named_parameters(recurse=False) if k.startswith("weight")}
    sizes = layer.logical_widths, layer.input_size_per_partition
    tensors = {name: each.data for name, each in held.items()}
    packed = joined([tensors], *sizes, getattr(layer, "weight_block_size", None))
    layer.tecore_product = TraceableLayer(packed)
    method.use_marlin = True  # so that latent attention reads the weights through `apply`
    if not getattr(layer, "_cpu_skip_gemm_dispatch", False):  # which AMX's reads as they are
        for each in held.values():
            release(each)


def release(weight: torch.Tensor) -> None:
    """Free its memory. vLLM still reads its shape."""
    weight.data = weight.new_zeros(()).expand(weight.shape)


def joined(loaded: Iterable[Tensors], widths: list[int], k: int, block: Any) -> Layer:
    """One layer of them all. Each holds projections of those widths, one after another."""
    matrix = stacked(
        [x for each in loaded for x in _shards(each, widths, k, block and list(block))]
    )
    return matrix.form.layer(matrix.read())


def _shards(tensors: Tensors, widths: list[int], k: int, block: list[int] | None) -> list[Matrix]:
    if "weight_packed" in tensors:
        config = compressed_config(_NVFP4)
    elif tensors["weight"].dtype == torch.uint8:
        config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    else:
        config = {"quant_method": "fp8", "weight_block_size": block}
    # Blocks may span projections that the checkpoint stored as one.
    widths = [sum(widths)] if block and any(n % block[0] for n in widths) else widths
    parts = {name: _split(each, widths, block) for name, each in tensors.items()}
    return [
        quantised_matrix(config, {name: each[at] for name, each in parts.items()}, n, k)
        for at, n in enumerate(widths)
    ]


def _split(tensor: torch.Tensor, widths: list[int], block: list[int] | None) -> Any:
    if tensor.ndim < 2:  # one scale for each projection, or only the first for them all
        scales = tensor.reshape(-1).expand(len(widths))
        return torch.where(scales == _NEVER_LOADED, scales.max(), scales).split(1)
    if len(tensor) == sum(widths):
        return tensor.split(widths)
    assert block is not None
    return tensor.split([math.ceil(n / block[0]) for n in widths])
