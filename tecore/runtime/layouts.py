"""Where the bridge finds things inside NumPy's and torch's objects.

Neither library promises its layout to code that was not compiled against its headers, so both are
tried on sample objects before a bridge reads them. Exported libraries bake these numbers in.
"""

from __future__ import annotations

import ctypes
import functools
from enum import IntEnum
from typing import Any

import numpy as np

from tecore.runtime.dlpack import capsule_pointer

# Words of PyArrayObject after the object header, and bytes of PyArray_Descr after it.
DATA, NDIM, SHAPE, STRIDES, DESCR, FLAGS = 0, 1, 2, 3, 5, 6
BYTE_ORDER, TYPE_NUMBER = 10, 12
WRITEABLE = 0x400

_EXCHANGE_TENSOR_VIEW = 5  # the word of DLPackExchangeAPI that fills a DLTensor in place
_TENSOR_IMPL_WORDS = 22  # torch asserts that a TensorImpl has at least these


class Torch(IntEnum):
    """The words of the record through which a bridge reads tensors. They may only be appended."""

    TENSOR = 0  # two Python types
    PARAMETER = 1
    IMPL_AT = 2  # the word of a Python tensor that points at its TensorImpl
    KEYS_AT = 3  # words of a TensorImpl
    VERSION_AT = 4
    PLAIN_KEYS = 5  # the dispatch keys of a dense CPU tensor with nothing lazy about it
    INFERENCE_KEYS = 6
    EXPORT = 7  # functions
    STORAGE_BYTES = 8
    STORAGE_OFFSET = 9
    GRAD_ENABLED = 10
    REQUIRES_GRAD = 11
    BUMP_VERSION = 12


_TORCH_SYMBOLS = {
    Torch.STORAGE_BYTES: "aoti_torch_get_storage_size",
    Torch.STORAGE_OFFSET: "aoti_torch_get_storage_offset",
    Torch.GRAD_ENABLED: "aoti_torch_grad_mode_is_enabled",
    Torch.REQUIRES_GRAD: "_ZNK3c1010TensorImpl13requires_gradEv",
    Torch.BUMP_VERSION: "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE",
}


class Tracing(Exception):
    """torch made no real tensors, so the probe says nothing. A later one may."""


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))


def _numpy_matches(sample: np.ndarray) -> bool:
    """No pointer is followed before the fields around it have been found right."""
    header = object.__basicsize__
    fields, descr = _words(id(sample) + header, FLAGS + 1), id(sample.dtype) + header
    return (
        (fields[DATA], fields[DESCR]) == (sample.ctypes.data, id(sample.dtype))
        and fields[NDIM] & 0xFFFFFFFF == sample.ndim
        and bool(fields[FLAGS] & WRITEABLE) == sample.flags.writeable
        and ctypes.string_at(descr + BYTE_ORDER, 1).decode("latin-1") == sample.dtype.byteorder
        and ctypes.c_int32.from_address(descr + TYPE_NUMBER).value == sample.dtype.num
        and tuple(_words(fields[SHAPE], sample.ndim)) == sample.shape
        and tuple(_words(fields[STRIDES], sample.ndim)) == sample.strides
    )


@functools.cache
def check_numpy() -> None:
    samples = np.zeros((3, 5), np.float32), np.frombuffer(bytes(56), ">i4").reshape(1, 2, 7)
    if not all(map(_numpy_matches, samples)):
        raise RuntimeError(
            f"NumPy {np.__version__} lays out its arrays in a way that this tecore cannot read; "
            "install NumPy 2, or a later tecore"
        )


def torch_record(torch: Any) -> np.ndarray | None:
    """None if anything is not as expected. Tensors then go through Python, which is only slower."""
    try:
        words = _torch_functions(torch) | _torch_fields(torch)
    except (AttributeError, OSError, RuntimeError, TypeError, ValueError):
        return None
    words |= {Torch.TENSOR: id(torch.Tensor), Torch.PARAMETER: id(torch.nn.Parameter)}
    return np.array([words[word] for word in Torch], np.uint64)


def _torch_functions(torch: Any) -> dict[Torch, int]:
    table = capsule_pointer(torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    export = _words(table, _EXCHANGE_TENSOR_VIEW + 1)[-1]
    if ctypes.c_uint32.from_address(table).value != 1 or not export:
        raise ValueError("another major version of DLPack")
    code = ctypes.CDLL(torch._C.__file__)
    return {Torch.EXPORT: export} | {
        word: ctypes.cast(code[name], ctypes.c_void_p).value or 0
        for word, name in _TORCH_SYMBOLS.items()
    }


def _torch_fields(torch: Any) -> dict[Torch, int]:
    """Each field is the one word that behaves like it. Unpacking fails on none or several."""
    modes = torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()
    if modes or torch.compiler.is_compiling() or torch._C._is_tracing():
        raise Tracing
    with torch.inference_mode():
        inference = torch.empty(3, device="cpu")
    # Inside an op's kernel, aliases would get version counters of their own.
    aliasing = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)
    with aliasing, torch.inference_mode(False):
        plain, other = torch.empty(3, device="cpu"), torch.empty(3, device="cpu")
        samples = plain, plain.detach(), other, inference
    if any(type(each) is not torch.Tensor for each in samples):
        raise Tracing
    keys = [torch._C._dispatch_keys(each).raw_repr() for each in samples]
    head = _words(id(plain), torch._C.TensorBase.__basicsize__ // 8)
    (impl_at,) = (at for at, word in enumerate(head) if word == plain._cdata)
    columns = list(zip(*(_words(each._cdata, _TENSOR_IMPL_WORDS) for each in samples), strict=True))
    (keys_at,) = (at for at, column in enumerate(columns) if list(column) == keys)
    # An alias shares its tensor's version counter, and an inference tensor has none.
    (version_at,) = (
        at
        for at, (first, alias, second, none) in enumerate(columns)
        if first == alias != second and first and second and not none
    )
    return {
        Torch.IMPL_AT: impl_at,
        Torch.KEYS_AT: keys_at,
        Torch.VERSION_AT: version_at,
        Torch.PLAIN_KEYS: keys[0],
        Torch.INFERENCE_KEYS: keys[-1],
    }
