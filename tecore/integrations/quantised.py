"""Quantised tensors that an engine has loaded, read as `Decoder` reads a checkpoint's."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from tecore.api.layers import Layer
from tecore.models.checkpoints.base import check_shape, missing
from tecore.models.checkpoints.safetensors_files import FLOATS
from tecore.models.checkpoints.schemes import Mxfp4, read_scheme
from tecore.models.fields import Fields
from tecore.runtime.arrays import as_numpy, dtype_name

_MODULE = "layer"
_TYPES = {"uint8": "U8", "int8": "I8", "int32": "I32", "int64": "I64"}
_TYPES |= {dtype: name for name, dtype in FLOATS.items()}


class _Loaded:
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = {f"{_MODULE}.{name}": each for name, each in tensors.items()}
        self.unused: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def claim(self, name: str, shape: Any, types: Collection[str] = tuple(FLOATS)) -> str:
        if name not in self:
            raise missing(name)
        tensor = self._tensors[name]
        if (found := _TYPES.get(dtype_name(tensor.dtype), "")) not in types:
            raise ValueError(f"the tensor {name} has dtype {tensor.dtype}")
        if shape is not None:
            check_shape(name, tuple(tensor.shape), shape)
        return found

    def read(self, name: str) -> np.ndarray:
        return as_numpy(self._tensors[name], name)


def quantised_layer(
    config: Mapping[str, Any], tensors: Mapping[str, torch.Tensor], n: int, k: int
) -> Layer:
    """`config` is a quantization_config that covers this layer. Or else ValueError says why."""
    loaded: Any = _Loaded(tensors)
    matrix = read_scheme(Fields(config), "float16").matrix(loaded, _MODULE, n, k)
    if matrix is None:
        raise ValueError("it holds no quantised weights")
    matrix.form.format(k)
    return matrix.form.layer(matrix.read())


def mxfp4_layer(blocks: torch.Tensor, scales: torch.Tensor) -> Layer:
    """All experts' rows, from `blocks` [E, N, K / 32, 16] and `scales` [E, N, K / 32]."""
    loaded: Any = _Loaded({"w_blocks": blocks, "w_scales": scales})
    count, n, groups = scales.shape
    matrix = Mxfp4().stacked(loaded, f"{_MODULE}.w", count, n, 32 * groups)
    return matrix.form.layer(matrix.read())


def compressed_config(scheme: Mapping[str, Any]) -> dict[str, Any]:
    """The quantization_config that gives every linear layer one compressed-tensors scheme."""
    groups = {"group_0": {**scheme, "targets": ["Linear"]}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}
