"""Quantised tensors that an engine has loaded, read as `Decoder` reads a checkpoint's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from tecore.api.layers import Layer
from tecore.models.fields import Fields
from tecore.models.matrices import Matrix
from tecore.models.quantization import Mxfp4, read_scheme
from tecore.models.tensors import DTYPES, NamedTensors
from tecore.runtime.arrays import as_numpy, dtype_name

_MODULE = "layer"
_FP8 = {dtype.name: dtype for dtype in DTYPES.values() if dtype.name.startswith("float8")}


def _named(tensors: Mapping[str, torch.Tensor]) -> NamedTensors:
    arrays = {}
    for name, tensor in tensors.items():
        if (fp8 := _FP8.get(dtype_name(tensor.dtype))) is not None:
            arrays[f"{_MODULE}.{name}"] = as_numpy(tensor.view(torch.uint8), name).view(fp8)
        else:
            arrays[f"{_MODULE}.{name}"] = as_numpy(tensor, name)
    return NamedTensors(arrays)


def quantised_matrix(
    config: Mapping[str, Any], tensors: Mapping[str, torch.Tensor], n: int, k: int
) -> Matrix:
    """`config` is a quantization_config that covers this layer. Or else ValueError says why."""
    matrix = read_scheme(Fields(config), "float16").matrix(_named(tensors), _MODULE, n, k)
    if matrix is None:
        raise ValueError("it holds no quantised weights")
    matrix.form.format(k)
    return matrix


def quantised_layer(
    config: Mapping[str, Any], tensors: Mapping[str, torch.Tensor], n: int, k: int
) -> Layer:
    matrix = quantised_matrix(config, tensors, n, k)
    return matrix.form.layer(matrix.read())


def mxfp4_layer(blocks: torch.Tensor, scales: torch.Tensor) -> Layer:
    """All experts' rows, from `blocks` [E, N, K / 32, 16] and `scales` [E, N, K / 32]."""
    loaded = _named({"w_blocks": blocks, "w_scales": scales})
    count, n, groups = scales.shape
    matrix = Mxfp4().stacked(loaded, f"{_MODULE}.w", count, n, 32 * groups)
    return matrix.form.layer(matrix.read())


def compressed_config(scheme: Mapping[str, Any]) -> dict[str, Any]:
    """The quantization_config that gives every linear layer one compressed-tensors scheme."""
    groups = {"group_0": {**scheme, "targets": ["Linear"]}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}
