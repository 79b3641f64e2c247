"""A linear layer whose weights are 8-bit floats."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tecore.api.layers import Layer, check_finite, wide_bias
from tecore.api.paged import integer
from tecore.api.rowwise import RowwiseOp
from tecore.api.weights import LAYER_NAMES, Weights, matrix, product_spec
from tecore.catalog.fp8 import E4M3
from tecore.catalog.matmul import check_features
from tecore.formats.format import Format
from tecore.formats.weights import FP8, weight_format
from tecore.runtime import arrays
from tecore.runtime.arrays import Array
from tecore.runtime.kernel import KernelInfo

_LARGEST_SCALE = 2.0**100  # so that no weight overflows


def fp8_format(columns: int, k: int) -> Format:
    """The format for rows of `k` weights, of which `columns` in turn share a scale."""
    for group in sorted(FP8, reverse=True):
        if columns >= k or columns % group == 0:
            return FP8[group]
    raise ValueError(f"FP8 blocks are {columns} columns wide; wanted a multiple of {min(FP8)}")


class _Fp8Weights(Weights):
    panels: np.ndarray

    def __init__(self, form: Format, codes: np.ndarray, scales: np.ndarray) -> None:
        n, k = codes.shape
        super().__init__(product_spec("pack_fp8", "uint8", form.name, n, k), n, k, LAYER_NAMES)
        self.panels = self._room()
        self._packer.caller()(self.panels, codes, scales)

    def unpacked(self) -> tuple[np.ndarray, np.ndarray]:
        """Copies of the codes and the scales that it was made from."""
        group, columns = self.format.block, self._layout.columns
        n, groups = math.ceil(self.n / columns) * columns, math.ceil(self.k / group)
        blocks = self._layout.to_rows(self.panels, n, self.k).reshape(n, groups, 4 + group)
        scales, codes = blocks[..., :4].copy().view(np.float32)[..., 0], blocks[..., 4:]
        if "swapped" in self._packer.record.layout:  # see SwappedPanels
            codes = codes.reshape(n // 16, 2, 8, groups * group // 2, 2).swapaxes(1, 4)
        return codes.reshape(n, groups * group)[: self.n, : self.k].copy(), scales[: self.n]

    @property
    def held(self) -> tuple[np.ndarray | None, ...]:
        return (self.panels,)

    @property
    def info(self) -> KernelInfo:
        reason = "oneDNN has no kernel for FP8 weights"
        named = {"op": "fp8_matmul", "dtype": self.format.name, "reason": reason}
        return dataclasses.replace(self._packer.info, **named)


class Fp8Linear(Layer):
    """y = x · (scales * weight)ᵀ + bias, for `weight` [N, K] of float8_e4m3fn or of its bytes.

    `scales` is one number, one for each row, or one for each `block` of (rows, columns), such as
    (128, 128). x may have any float dtype, and is not quantised to 8 bits.
    """

    __module__ = "tecore"  # the name that pickles hold
    _weights: _Fp8Weights

    def __init__(
        self,
        weight: Array,
        scales: Array | float = 1.0,
        bias: Array | None = None,
        *,
        block: tuple[int, int] | None = None,
        epilogue: RowwiseOp | None = None,
    ) -> None:
        codes = _codes(weight)
        check_features(*codes.shape)
        form, spread = _scales_by_group(scales, block, *codes.shape)
        self._prepare(wide_bias(bias, len(codes)), epilogue)
        self._hold(_Fp8Weights(form, codes, spread))

    @property
    def format(self) -> str:
        """The name by which `build`, `bench` and `tune` know how the weights are stored."""
        return self._weights.format.name

    def _op(self) -> str:
        return "fp8_linear"

    def _arguments(self, bias: Array | None) -> tuple[Any, ...]:
        if bias is not self._bias:
            bias = wide_bias(bias, self._weights.n)
        return self._weights.panels, bias

    def _stored(self) -> dict[str, Any]:
        codes, scales = self._weights.unpacked()
        return {"format": self.format, "codes": codes, "scales": scales}

    def _restore(self, state: Mapping[str, Any]) -> None:
        self._hold(_Fp8Weights(weight_format(state["format"]), state["codes"], state["scales"]))


def _codes(weight: Array) -> np.ndarray:
    if arrays.is_torch(weight) and arrays.dtype_name(weight.dtype) == "float8_e4m3fn":
        import torch

        weight = weight.view(torch.uint8)
    array = matrix(weight, "weight", "[N, K]")
    if array.dtype not in (E4M3, np.uint8):
        raise TypeError(f"weight has dtype {array.dtype}; wanted float8_e4m3fn, or its bytes")
    codes = array.view(np.uint8)
    # NaN is 0x7F or 0xFF, which are the largest signed and unsigned bytes.
    if codes.max(initial=0) == 0xFF or codes.view(np.int8).max(initial=0) == 0x7F:
        at = np.argwhere(codes & 0x7F == 0x7F)[0].tolist()
        raise ValueError(f"weight{at} is nan; wanted finite numbers")
    return codes


def _scales_by_group(
    scales: Array | float, block: tuple[int, int] | None, n: int, k: int
) -> tuple[Format, np.ndarray]:
    """The format that they fit, and float32 [N, its groups in a row]."""
    given = arrays.as_numpy(arrays.small_array(scales, "float32", "scales"), "scales")
    arrays.float_dtype(given.dtype, "scales")
    if block is None:
        if given.size != 1 and given.shape not in ((n,), (n, 1)):
            raise ValueError(f"scales has shape {given.shape}; wanted 1 or N, {n}, or a `block`")
        rows, columns = (1 if given.size == n else max(n, 1)), max(k, 1)
        given = given.reshape(-1, 1)
    else:
        if len(block) != 2 or min(integer(size, "block") for size in block) < 1:
            raise ValueError(f"block is {block}; wanted two positive sizes, rows and columns")
        rows, columns = block
        if given.shape != (wanted := (math.ceil(n / rows), math.ceil(k / columns))):
            raise ValueError(f"scales has shape {given.shape}; wanted {wanted}, one for each block")
    given = given.astype(np.float32)
    check_finite(given, "scales", _LARGEST_SCALE)
    form = fp8_format(columns, k)
    return form, given[np.arange(n)[:, None] // rows, np.arange(0, k, form.block) // columns]
