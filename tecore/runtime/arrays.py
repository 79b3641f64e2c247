"""The three kinds of array that users bring: NumPy's, torch's, and any other through DLPack."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from tecore.catalog.spec import FLOAT_DTYPES
from tecore.runtime import abi, dlpack, pages, torch_tensors
from tecore.runtime.torch_tensors import is_torch

Array = Any

NUMPY_DTYPES = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in abi.DLPACK_TYPES
}
_ALIGNMENT = 64
_MAPPED_BYTES = 256 << 10
_dtype_names: dict[Any, str] = {
    "bf16": "bfloat16",
    **dict.fromkeys(("f16", "fp16"), "float16"),
    **dict.fromkeys(("f32", "fp32"), "float32"),
}


def as_numpy(value: Array, name: str, written: bool = False) -> np.ndarray:
    """A plain NumPy view of the same memory. If only a copy can be had, it is read-only, or with
    `written` an error."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ndarray):
        if np.ma.is_masked(value):
            raise ValueError(f"{name} has masked elements, which no kernel heeds; fill them first")
        return np.asarray(value)
    if is_torch(value):
        tensor, copied = torch_tensors.plain(value, name)
        if copied and written:
            raise ValueError(f"{name} is lazily negated; wanted a tensor that can be written")
        array = dlpack.to_numpy(tensor, name)
        if copied:
            array.flags.writeable = False
        return array
    if not hasattr(value, "__dlpack__"):
        raise TypeError(
            f"{name} is of type {type(value).__name__}; wanted a NumPy array, a torch tensor "
            "or another DLPack array"
        )
    return dlpack.to_numpy(value, name, written)


def sliceable(value: Array, name: str, written: bool = False) -> Array:
    """A dense torch tensor as it is, and any other array as NumPy's view of it."""
    is_dense = is_torch(value) and value.is_cpu and not (value.is_nested or value.is_sparse)
    return value if is_dense else as_numpy(value, name, written)


def dtype_name(dtype: Any) -> str:
    """The name of a NumPy or torch dtype, of a NumPy scalar type, or of a name."""
    try:
        return _dtype_names[dtype]  # printing a NumPy dtype takes microseconds
    except (KeyError, TypeError):
        is_scalar_type = isinstance(dtype, type) and issubclass(dtype, np.generic)
        name = str(np.dtype(dtype) if is_scalar_type else dtype).removeprefix("torch.")
    if name in NUMPY_DTYPES:
        _dtype_names[dtype] = name
    return name


def float_dtype(dtype: Any, name: str) -> str:
    """`dtype`'s name, if it is one that the kernels compute in."""
    if (found := dtype_name(dtype)) not in FLOAT_DTYPES:
        raise TypeError(f"{name} has dtype {found}; wanted bfloat16, float16 or float32")
    return found


def dtype_of(value: Array, name: str) -> str:
    known = type(value) is np.ndarray or is_torch(value)
    return dtype_name(value.dtype if known else as_numpy(value, name).dtype)


def shape_of(value: Array, name: str) -> tuple[int, ...]:
    """The shape of an array that has at least one dimension."""
    known = type(value) is np.ndarray or is_torch(value)
    shape = tuple(value.shape if known else as_numpy(value, name).shape)
    if not shape:
        raise ValueError(f"{name} has no dimensions; wanted at least 1")
    return shape


def aligned_zeros(shape: Sequence[int], dtype: str, weights: bool = False) -> np.ndarray:
    """Zeros that start on a cache line. Large ones lie in pages that no thread has touched."""
    size = math.prod(shape) * NUMPY_DTYPES[dtype].itemsize
    mapped = pages.for_weights if weights else pages.fresh
    raw = mapped(size) if size >= _MAPPED_BYTES else np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(NUMPY_DTYPES[dtype]).reshape(shape)


def empty(like: Array, shape: Sequence[int], dtype: str | None = None, name: str = "x") -> Array:
    """Room for a result, with `like`'s dtype by default. Pass it through `same_kind` when full."""
    if is_torch(like):
        torch = sys.modules["torch"]
        return torch.empty(
            shape, dtype=getattr(torch, dtype) if dtype else like.dtype, device="cpu"
        )
    return np.empty(shape, NUMPY_DTYPES[dtype] if dtype else as_numpy(like, name).dtype)


def empty_like(like: Array, name: str = "x") -> Array:
    if type(like) is np.ndarray:
        return np.empty(like.shape, like.dtype)
    return empty(like, shape_of(like, name), None, name)


def same_kind(like: Array, result: Array) -> Array:
    """`result` as an array of `like`'s library, or as NumPy if that has no `from_dlpack`."""
    if isinstance(like, np.ndarray) or not isinstance(result, np.ndarray):
        return result
    library: Any
    if is_torch(like):
        library = sys.modules["torch"]
    elif hasattr(like, "__array_namespace__"):
        library = like.__array_namespace__()
    else:
        library = sys.modules.get(type(like).__module__.partition(".")[0])
    convert = getattr(library, "from_dlpack", None)
    return convert(dlpack.Exported(result)) if convert else result


def small_array(value: Any, dtype: str, name: str) -> Array:
    """Python numbers or sequences of them as an array; arrays and None pass through."""
    if value is None or (hasattr(value, "__dlpack__") and not isinstance(value, np.generic)):
        return value
    try:
        given = np.atleast_1d(np.asarray(value))
    except ValueError as error:
        raise ValueError(f"{name} is not rectangular: {error}") from None
    if given.size and given.dtype.kind not in ("biu" if "int" in dtype else "biuf"):
        raise TypeError(f"{name} holds {given.dtype} values; wanted {dtype}")
    with np.errstate(over="ignore"):
        converted = given.astype(NUMPY_DTYPES[dtype])
    if "int" in dtype and not np.array_equal(converted, given):
        raise ValueError(f"{name} holds a value that does not fit {dtype}")
    return converted
