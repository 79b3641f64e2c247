"""A mixture of experts on packed weights that the caller owns."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tecore.api import dispatch
from tecore.api.experts import gate_of, stacked
from tecore.api.mixing import NAMES, Product, mix
from tecore.catalog.spec import Spec
from tecore.formats.panels import BARE_MULTIPLE
from tecore.runtime import arrays
from tecore.runtime.arrays import Array
from tecore.runtime.kernel import Kernel
from tecore.runtime.torch_tensors import is_torch

_ISA_WORDS = ("auto", "amx", "vec", "vec16", "neon", "vxe", "vsx", "rvv")
_calls = dispatch.memo()


def _check(weight: Array, name: str, isa: str) -> str:
    """Returns the dtype."""
    if isa not in _ISA_WORDS:
        raise ValueError(f"isa is {isa!r}; wanted one of {', '.join(_ISA_WORDS)}")
    dtype, shape = arrays.float_dtype(weight.dtype, name), tuple(weight.shape)
    if len(shape) != 3 or shape[1] % BARE_MULTIPLE or shape[2] % BARE_MULTIPLE:
        raise ValueError(
            f"{name} has shape {shape}; wanted [E, N, K], with N and K multiples of "
            f"{BARE_MULTIPLE}. tecore.Experts takes any sizes"
        )
    return dtype


def _packer(dtype: str) -> Kernel:
    return dispatch.kernel(Spec("pack_experts", dtype).varied(bare="1"))


def _rows(weight: Array, name: str) -> Array:
    if not (weight.is_contiguous() if is_torch(weight) else weight.flags.c_contiguous):
        raise ValueError(f"{name} is not contiguous, as packed weights must be")
    experts, n, k = weight.shape
    return weight.reshape(experts * n, k)


def _products(dtype: str, gate: str) -> list[Callable[..., None]]:
    if (dtype, gate) not in _calls:
        wide = Spec("routed_linear", "float32").varied(weights=dtype * (dtype != "float32"))
        specs = {"w13": Spec("routed_linear", dtype), "w2": wide.varied(prologue=gate)}
        _calls[dtype, gate] = [
            dispatch.kernel(spec.varied(bare="1"), _packer(dtype)).caller(**NAMES, panels=name)
            for name, spec in specs.items()
        ]
    return _calls[dtype, gate]


def prepack_moe_weight(weight: Array, packed_weight: Array, isa: str) -> None:
    """Reorder [E, N, K] into `packed_weight`, which has the same shape and dtype."""
    source = arrays.as_numpy(weight, "weight")
    packed = arrays.as_numpy(packed_weight, "packed_weight", written=True)
    packer = _packer(_check(source, "weight", isa))
    if packed.shape != source.shape:
        raise ValueError(f"packed_weight has shape {packed.shape}; wanted {source.shape}")
    rows = _rows(np.ascontiguousarray(source), "weight")
    packer.caller(panels="packed_weight")(_rows(packed, "packed_weight"), rows)


def cpu_fused_moe(
    output: Array,
    input: Array,
    w13: Array,
    w2: Array,
    w13_bias: Array | None,
    w2_bias: Array | None,
    topk_weights: Array,
    topk_id: Array,
    skip_weighted: bool,
    act: str,
    isa: str,
) -> None:
    """Each token's sum over its experts of weight * (w2 · act(w13 · x + b13) + b2)."""
    up, down, (up_bias, down_bias) = stacked(w13, w2, w13_bias, w2_bias)
    _check(down, "w2", isa)
    dtype = arrays.dtype_of(input, "input")
    for name, array in ("w13", up), ("w2", down), ("w13_bias", up_bias), ("w2_bias", down_bias):
        if array is not None and (found := arrays.dtype_name(array.dtype)) != dtype:
            raise TypeError(f"{name} has dtype {found}; wanted {dtype}, as input has")

    sizes = up.shape[0], up.shape[2], up.shape[1]

    def product(call: Callable[..., None], rows: Array, bias: Array | None) -> Product:
        return lambda out, x, ids: call(out, x, rows, bias, ids, sizes[0])

    first, second = _products(dtype, gate_of(act))
    products = (
        product(first, _rows(up, "w13"), up_bias),
        product(second, _rows(down, "w2"), down_bias),
    )
    mix(output, input, None if skip_weighted else topk_weights, topk_id, products, sizes)
