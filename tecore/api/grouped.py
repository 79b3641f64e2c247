"""Linear layers whose weights have 1 to 8 bits, and a scale for each group along K."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tecore.api import dispatch
from tecore.api.fp8 import Fp8Linear
from tecore.api.layers import Layer, check_finite, wide_bias
from tecore.api.paged import integer
from tecore.api.rowwise import RowwiseOp
from tecore.api.weights import GroupedWeights, matrix
from tecore.catalog.grouped import quantiser_of
from tecore.catalog.matmul import check_features
from tecore.formats import decoding
from tecore.formats.format import WHOLE_ROW, Format
from tecore.formats.gguf_types import GGUF_TYPES, with_row_scales
from tecore.formats.weights import CODE_BITS, GROUP_SIZES, coded, searched, weight_format
from tecore.runtime import arrays
from tecore.runtime.arrays import Array

_LARGEST_WEIGHT = 2.0**60  # that the quantiser's scales reach
_CHECKED_BYTES = 1 << 20  # at once


class GroupedLinear(Layer):
    """y = x · weightᵀ + bias. The float `weight` [N, K] is quantised here, to 4 or 8 `bits`.

    Each `group_size` weights of a row share a scale; None or -1 means the whole row. x may have any
    float dtype. It is quantised to int8 inside the call, with a scale for each 32 values, or for
    each 256 beside the GGUF types whose blocks are that long.
    """

    __module__ = "tecore"  # the name that pickles hold
    _weights: GroupedWeights

    def __init__(
        self,
        weight: Array,
        bias: Array | None = None,
        *,
        bits: int = 4,
        group_size: int | None = 32,
        epilogue: RowwiseOp | None = None,
    ) -> None:
        array = matrix(weight, "weight", "[N, K]")
        (n, k), dtype = array.shape, arrays.float_dtype(array.dtype, "weight")
        form = searched(_bits(bits, (4, 8)), _group(group_size, k))
        check_features(n, k)
        form.check_depth(k)
        self._prepare(wide_bias(bias, n), epilogue)
        check_finite(array, "weight", _LARGEST_WEIGHT)
        codes = np.empty((n, k), np.uint8)
        scales = np.zeros((n, 2 * (k // form.scale[0].span if form.scale[0].span else 1)), np.uint8)
        dispatch.kernel(quantiser_of(form.name, dtype)).caller()(codes, scales, array)
        self._hold(GroupedWeights.packed(form, {"codes": codes, "scales": scales}, n, k))

    @classmethod
    def from_gguf(
        cls,
        data: Array,
        kind: Any,
        bias: Array | None = None,
        *,
        row_scales: Array | None = None,
        epilogue: RowwiseOp | None = None,
    ) -> GroupedLinear | Fp8Linear:
        """From a tensor as `gguf` reads it: uint8 [N, a row's bytes], and its type or its name.

        `row_scales`, float32 [N], multiplies each row of weights. F8_E4M3 gives an `Fp8Linear`.
        """
        name = getattr(kind, "name", kind)
        if str(name).upper() == "F8_E4M3":
            return Fp8Linear(
                data, 1.0 if row_scales is None else row_scales, bias, epilogue=epilogue
            )
        form = next((each for each in GGUF_TYPES if each.name == str(name).upper()), None)
        if form is None:
            known = ", ".join([*(each.name for each in GGUF_TYPES), "F8_E4M3"])
            plain = "; F32, F16 and BF16 are for Linear" * (name in ("F32", "F16", "BF16"))
            raise ValueError(f"the GGUF type {name!r} is not supported; choose from {known}{plain}")
        array = matrix(data, "data", "[N, a row's bytes]")
        if array.dtype != np.uint8:
            raise TypeError(f"data has dtype {array.dtype}; wanted uint8")
        blocks, left = divmod(array.shape[1], form.file_bytes)
        if left:
            raise ValueError(
                f"data has rows of {array.shape[1]} bytes; wanted a multiple of {form.file_bytes}, "
                f"the bytes of {form.block} weights in {form.name}"
            )
        _check_scales(form, array)
        stored = {"data": array}
        if row_scales is not None:
            form, stored["row_scales"] = with_row_scales(form), _row_scales(row_scales, len(array))
        return cls._from_stored(form, stored, blocks * form.block, bias, epilogue)

    @classmethod
    def from_codes(
        cls,
        codes: Array,
        scales: Array,
        zero_points: Array | None = None,
        *,
        offsets: Array | None = None,
        bits: int = 4,
        group_size: int | None = 32,
        bias: Array | None = None,
        order: Array | None = None,
        epilogue: RowwiseOp | None = None,
    ) -> GroupedLinear:
        """weight = scales * (codes - zero_points), for codes [N, K] from 0 to 2^bits - 1.

        `scales` and `zero_points` are [N, groups]; without the latter, zero is 2^(bits - 1).
        With `offsets`, which are like `scales`, weight = scales * codes + offsets instead.
        With `order`, column j of the codes belongs to input order[j].
        """
        codes, scales = matrix(codes, "codes", "[N, K]"), matrix(scales, "scales", "[N, groups]")
        (n, k), bits = codes.shape, _bits(bits, CODE_BITS)
        group, dtype = _group(group_size, k), arrays.float_dtype(scales.dtype, "scales")
        form = coded(bits, group, dtype, zero_points is not None, offsets is not None)
        check_features(n, k)
        form.check_depth(k)
        fields = {"scales": scales}
        if offsets is not None:
            fields["offsets"] = _offsets(offsets, scales, zero_points)
        if zero_points is not None:
            zeros = matrix(zero_points, "zero_points", "[N, groups]")
            fields["zero_points"] = _bytes(zeros, "zero_points", 255)
        for name, field in fields.items():
            if field.shape != (wanted := (n, k // group if group else 1)):
                raise ValueError(f"{name} has shape {field.shape}; wanted {wanted}, [N, groups]")
        check_finite(scales, "scales")
        stored = {name: np.ascontiguousarray(each).view(np.uint8) for name, each in fields.items()}
        stored["codes"] = _bytes(codes, "codes", (1 << bits) - 1)
        return cls._from_stored(form, stored, k, bias, epilogue, _permutation(order, k))

    @classmethod
    def _from_stored(
        cls,
        form: Format,
        stored: Mapping[str, np.ndarray],
        k: int,
        bias: Array | None = None,
        epilogue: RowwiseOp | None = None,
        order: np.ndarray | None = None,
    ) -> GroupedLinear:
        layer, n = cls.__new__(cls), len(next(iter(stored.values())))
        layer._prepare(wide_bias(bias, n), epilogue)
        layer._hold(GroupedWeights.packed(form, stored, n, k, order))
        return layer

    @property
    def format(self) -> str:
        """The name by which `build`, `bench` and `tune` know how the weights are stored."""
        return self._weights.format.name

    def _op(self) -> str:
        return "grouped_linear"

    def _arguments(self, bias: Array | None) -> tuple[Any, ...]:
        if bias is not self._bias:
            bias = wide_bias(bias, self._weights.n)
        return self._weights.panels, bias, self._weights.order

    def _codes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """What `from_codes` would take, with float32 scales. Not for GGUF types or offsets."""
        form = self._weights.format
        if form.unpack or form.offset:
            raise ValueError(f"{form.name} weights have no plain codes and scales")
        codes, fields = decoding.of_rows(form, self._weights.to_rows(), self._weights.k)
        scales = decoding.field_values(form.scale[0], fields[form.scale[0]]).astype(np.float32)
        return codes, scales, decoding.zero_points(form, fields)

    def _stored(self) -> dict[str, Any]:
        weights = self._weights
        shape = {"format": weights.format.name, "k": weights.k, "order": weights.order}
        return {**shape, "rows": weights.to_rows()}

    def _restore(self, state: Mapping[str, Any]) -> None:
        form = weight_format(state["format"])
        self._hold(GroupedWeights.restored(form, state["rows"], state["k"], state["order"]))


def _check_scales(form: Format, data: np.ndarray) -> None:
    step = max(_CHECKED_BYTES // max(data.shape[1], 1), 1)
    for first in range(0, len(data), step):
        rows = np.ascontiguousarray(data[first : first + step])
        blocks = rows.reshape(len(rows), rows.shape[1] // form.file_bytes, form.file_bytes)
        scales = decoding.file_floats(form, blocks)
        if not np.isfinite(scales).all():
            row, block, nth = np.argwhere(~np.isfinite(scales))[0]
            raise ValueError(
                f"data has a scale of {scales[row, block, nth]} in row {first + row}, block "
                f"{block}; wanted finite scales"
            )


def _row_scales(row_scales: Array, n: int) -> np.ndarray:
    """As the packer takes them."""
    array = arrays.as_numpy(row_scales, "row_scales")
    arrays.float_dtype(array.dtype, "row_scales")
    if array.shape != (n,):
        raise ValueError(f"row_scales has shape {array.shape}; wanted {(n,)}, one for each row")
    check_finite(array, "row_scales")
    return array.astype(np.float32).view(np.uint8).reshape(n, 4)


def _offsets(offsets: Array, scales: np.ndarray, zero_points: Array | None) -> np.ndarray:
    if zero_points is not None:
        raise ValueError("both zero_points and offsets were given; wanted at most one")
    array = matrix(offsets, "offsets", "[N, groups]")
    if array.dtype != scales.dtype:
        raise TypeError(f"offsets has dtype {array.dtype}; wanted that of scales, {scales.dtype}")
    check_finite(array, "offsets")
    return array


def _bits(bits: Any, allowed: tuple[int, ...]) -> int:
    if integer(bits, "bits") not in allowed:
        raise ValueError(f"bits is {bits}; wanted one of {', '.join(map(str, allowed))}")
    return int(bits)


def _group(group_size: Any, k: int) -> int:
    size = -1 if group_size is None else integer(group_size, "group_size")
    if size != WHOLE_ROW and size in GROUP_SIZES:
        return size
    if size not in (-1, k):
        sizes = ", ".join(str(each) for each in GROUP_SIZES if each)
        raise ValueError(f"group_size is {size}; wanted one of {sizes}, or None for a whole row")
    return WHOLE_ROW


def _bytes(array: np.ndarray, name: str, largest: int) -> np.ndarray:
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} has dtype {array.dtype}; wanted integers")
    low, high = int(array.min(initial=0)), int(array.max(initial=0))
    if low < 0 or high > largest:
        raise ValueError(f"{name} holds {low if low < 0 else high}; wanted 0 to {largest}")
    return array.astype(np.uint8, copy=False)


def _permutation(order: Array | None, k: int) -> np.ndarray | None:
    if order is None:
        return None
    given = arrays.as_numpy(arrays.small_array(order, "int64", "order"), "order")
    if given.dtype.kind not in "iu" or not np.array_equal(np.sort(given), np.arange(k)):
        raise ValueError(f"order is not a permutation of 0 to {k - 1}")
    return None if np.array_equal(given, np.arange(k)) else given.astype(np.int32)
