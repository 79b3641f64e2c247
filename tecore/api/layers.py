"""Linear layers, whose weights are packed once."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from tecore.api.functional import Quantized, dynamic_scaled_int8_quant
from tecore.api.rowwise import RowwiseOp
from tecore.api.weights import (
    BACKENDS,
    LAYER_NAMES,
    PREFER_ONEDNN,
    PackedWeights,
    Weights,
    matrix,
    product_spec,
)
from tecore.catalog import fp8, grouped
from tecore.catalog.spec import Spec
from tecore.formats.weights import weight_format
from tecore.runtime import arrays
from tecore.runtime.arrays import Array
from tecore.runtime.kernel import KernelInfo

PICKLE_VERSION = 1
_CHECKED_AT_ONCE = 1 << 20
_KEPT: Any = object()

Self = TypeVar("Self", bound="Layer")


def _check_backend(backend: str) -> str:
    if backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}; wanted one of {', '.join(BACKENDS)}")
    return backend


def _own_bias(bias: Array | None, n: int) -> np.ndarray | None:
    if bias is None:
        return None
    vector = arrays.as_numpy(bias, "bias")
    arrays.float_dtype(vector.dtype, "bias")
    if vector.shape != (n,):
        raise ValueError(f"bias has shape {vector.shape}; wanted ({n},), the rows of weight")
    return vector.copy()


def wide_bias(bias: Array | None, n: int) -> np.ndarray | None:
    vector = _own_bias(bias, n)
    return None if vector is None else vector.astype(np.float32, copy=False)


def check_finite(array: np.ndarray, name: str, limit: float = math.inf) -> None:
    """Integers cannot hold NaN or infinity, so quantising would hide them."""
    array = np.atleast_1d(array)
    bits, step = (
        f"u{array.itemsize}",
        max(1, _CHECKED_AT_ONCE // max(math.prod(array.shape[1:]), 1)),
    )
    with np.errstate(over="ignore"):
        bound = np.array(limit, array.dtype).view(bits)
    for first in range(0, len(array), step):
        # Without their sign, floats order as their bits do, and NaN comes last.
        beyond = array[first : first + step].view(bits) & (1 << 8 * array.itemsize - 1) - 1 >= bound
        if beyond.any():
            row, *rest = map(int, np.argwhere(beyond)[0])
            at, size = (first + row, *rest), "" if limit == math.inf else f" below {limit:.3g}"
            raise ValueError(f"{name}{list(at)} is {array[at]}; wanted finite numbers{size}")


def check_version(holder: object, state: Mapping[str, Any]) -> None:
    if (version := state.get("version")) != PICKLE_VERSION:
        raise ValueError(
            f"the {type(holder).__name__} was stored in version {version}, and this tecore reads "
            f"version {PICKLE_VERSION}; upgrade tecore"
        )


class Layer(ABC):
    """What the layers share: calls with fused row-wise ops, reading rows back, and pickling."""

    _weights: Weights

    def _prepare(
        self, bias: np.ndarray | None, epilogue: RowwiseOp | None, prologue: RowwiseOp | None = None
    ) -> None:
        if epilogue is not None and not isinstance(epilogue, RowwiseOp):
            found = type(epilogue).__name__
            raise TypeError(f"epilogue is of type {found}; wanted an op from tecore.rowwise")
        if epilogue and not epilogue.elementwise:
            raise ValueError(
                f"the epilogue {epilogue.__name__} is not element-wise: each result must depend "
                "only on the same column of its arguments"
            )
        fusions = {"prologue": prologue, "epilogue": epilogue}
        self._bias, self._fusions = bias, {role: op for role, op in fusions.items() if op}
        self._products: dict[Any, Callable[..., None]] = {}  # by the dtype of x

    def _hold(self, weights: Any) -> None:
        self._weights = weights
        self._fixed = self._arguments(self._bias)

    @abstractmethod
    def _op(self) -> str: ...

    @abstractmethod
    def _arguments(self, bias: Array | None) -> tuple[Any, ...]:
        """What its kernel takes after `out` and x."""

    @abstractmethod
    def _stored(self) -> dict[str, Any]: ...

    @abstractmethod
    def _restore(self, state: Mapping[str, Any]) -> None: ...

    @property
    def in_features(self) -> int:
        return self._weights.k

    @property
    def out_features(self) -> int:
        return self._weights.n

    @property
    def nbytes(self) -> int:
        """The size of the packed weights, which are the only copy that the layer keeps."""
        return self._weights.nbytes

    @property
    def info(self) -> KernelInfo:
        """Which backend and micro-kernel run this layer, and why."""
        return self._weights.info

    def __call__(self, /, x: Array, out: Array | None = None, **operands: Any) -> Array:
        """x is [..., K], and the result [..., N]. `operands` are the epilogue's other arguments."""
        result = self._room(x) if out is None else out
        if not operands and (product := self._products.get(getattr(x, "dtype", None))):
            product(result, x, *self._fixed)
        else:
            self._run(result, x, self._fixed, operands)
        return arrays.same_kind(x, result) if out is None else out

    def rows(self, indices: Array, out: Array | None = None, *, dtype: Any = "float32") -> Array:
        """Those rows of the weight as floats, [..., K]: the layer as an embedding table."""
        given = arrays.as_numpy(arrays.small_array(indices, "int64", "indices"), "indices")
        if given.dtype.kind not in "iu":
            raise TypeError(f"indices has dtype {given.dtype}; wanted integers")
        weights, result = self._weights.on_te(), out
        if out is None:
            shape = np.shape(indices) if np.isscalar(indices) else given.shape
            like = indices if arrays.is_torch(indices) else given
            result = arrays.empty(like, (*shape, weights.k), arrays.float_dtype(dtype, "dtype"))
        dtype = arrays.float_dtype(arrays.dtype_of(result, "out"), "out")
        spec = weights.spec(_ops_for(weights.format.name)[1], dtype)
        weights.function(spec)(result, given.astype(np.int64, copy=False), *weights.held)
        return arrays.same_kind(indices, result) if out is None else out

    def _room(self, x: Array, dtype: str | None = None) -> Array:
        return arrays.empty(x, (*arrays.shape_of(x, "x")[:-1], self._weights.n), dtype)

    def _dtype_for(self, x: Array) -> str:
        return arrays.float_dtype(arrays.dtype_of(x, "x"), "x")

    def _run(self, out: Array, x: Array, fixed: tuple[Any, ...], operands: dict[str, Any]) -> None:
        product, fused = self._product(self._op(), self._dtype_for(x), operands)
        if not self._fusions and (key := getattr(x, "dtype", None)) is not None:
            self._products[key] = product
        product(out, x, *fixed, *fused)

    def _product(
        self, op: str, dtype: str, operands: dict[str, Any]
    ) -> tuple[Callable[..., None], list[Any]]:
        """The kernel, and the arguments of the ops that are fused into it."""
        spec, values = self._weights.spec(op, dtype), []
        names: dict[str, str] = {}
        if operands and not self._fusions:
            raise TypeError(f"the layer has no epilogue to take {', '.join(map(repr, operands))}")
        left = dict(operands)
        for nth, (role, fused) in enumerate(self._fusions.items(), 1):
            own = fused.names(role)
            mine = [name for name in left if name in own.values() or nth == len(self._fusions)]
            spec, taken = fused.fuse(spec, role, {name: left.pop(name) for name in mine})
            values += taken
            names |= own
        return self._weights.function(spec, **names), values

    def _with_bias(self, x: Array, bias: Array | None) -> Array:
        """For engines that choose the bias on each call. `x` is a NumPy array or a tensor."""
        result, fixed = self._room(x), self._arguments(bias)
        if product := self._products.get(x.dtype):
            product(result, x, *fixed)
        else:
            self._run(result, x, fixed, {})
        return result

    def _fused(
        self: Self,
        prologue: RowwiseOp | None = None,
        epilogue: RowwiseOp | None = None,
        bias: Array | None = _KEPT,
    ) -> Self:
        """The same weights on tecore's own kernels, for float32 x, between other row-wise ops.

        The weights are shared, unless they were oneDNN's.
        """
        layer = copy.copy(self)
        wide = wide_bias(self._bias if bias is _KEPT else bias, self._weights.n)
        layer._prepare(wide, epilogue, prologue)
        layer._hold(self._weights.on_te())
        layer._widen()
        return layer

    def _widen(self) -> None:  # noqa: B027
        """Take float32 x from now on."""

    def __repr__(self) -> str:
        info = self.info
        sizes = f"{self.in_features} -> {self.out_features}"
        kernel = f"{info.backend}: {info.micro_kernel}"
        return f"<tecore.{type(self).__name__} {sizes}, {info.dtype}, {kernel}>"

    def __copy__(self: Self) -> Self:
        layer = type(self).__new__(type(self))
        layer.__dict__.update(self.__dict__)
        return layer

    def __getstate__(self) -> dict[str, Any]:
        return {"version": PICKLE_VERSION, "bias": self._bias, **self._fusions, **self._stored()}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        check_version(self, state)
        self._prepare(state["bias"], state.get("epilogue"), state.get("prologue"))
        self._restore(state)


def _ops_for(weights: str) -> tuple[str, str]:
    """The ops that multiply by weights of a format, and that read their rows back."""
    form = weight_format(weights)
    if form.name in fp8.FORMAT_NAMES:
        return "fp8_linear", "fp8_rows"
    if form.grouped:
        return "grouped_linear", "grouped_rows"
    return "quant_linear" if form.name == "int8" else "linear", "weight_rows"


def layer_specs(
    weights: str,
    dtype: str,
    n: int,
    k: int,
    prologue: RowwiseOp | None = None,
    epilogue: RowwiseOp | None = None,
    rows: bool = False,
) -> list[Spec]:
    """The TE kernels of a layer whose weights have that format, for x and operands of `dtype`."""
    name, (op, rows_op) = weight_format(weights).name, _ops_for(weights)
    spec = product_spec(op, dtype, name, n, k)
    packers = {"fp8_linear": fp8.packer_of, "grouped_linear": grouped.packer_of}
    packer = packers[op](spec) if op in packers else Spec("pack_weights", name, spec.sizes)
    for role, fused in ("prologue", prologue), ("epilogue", epilogue):
        spec = fused.fused_spec(spec, role) if fused else spec
    return [spec, packer, *[product_spec(rows_op, dtype, name, n, k)] * rows]


class Linear(Layer):
    """y = x · weightᵀ + bias, for weight [N, K]. All arrays have the weight's dtype.

    `backend` is "te", "onednn" (which raises if oneDNN cannot run it), or "auto" for the faster.
    `epilogue` is an element-wise op from `rowwise`, applied to y before it is rounded and stored.
    """

    __module__ = "tecore"  # the name that pickles hold
    _weights: PackedWeights

    def __init__(
        self,
        weight: Array,
        bias: Array | None = None,
        backend: str = "auto",
        *,
        epilogue: RowwiseOp | None = None,
    ) -> None:
        array = matrix(weight, "weight", "[N, K]")
        self._dtype = arrays.float_dtype(array.dtype, "weight")
        vector = _own_bias(bias, len(array))
        if vector is not None and vector.dtype != array.dtype:
            raise TypeError(f"bias has dtype {vector.dtype}; wanted {self._dtype}, as weight has")
        self._prepare(vector, epilogue)
        self._hold(PackedWeights(array, _check_backend(backend), LAYER_NAMES))

    def _op(self) -> str:
        return "linear"

    def _arguments(self, bias: Array | None) -> tuple[Any, ...]:
        return self._weights.panels, bias

    def _dtype_for(self, x: Array) -> str:
        return self._dtype

    def _widen(self) -> None:
        self._dtype = "float32"

    def _stored(self) -> dict[str, Any]:
        weights = self._weights
        names = {"format": weights.dtype, "dtype": self._dtype, "backend": weights.backend}
        return {**names, "rows": weights.to_rows()}

    def _restore(self, state: Mapping[str, Any]) -> None:
        self._dtype = state["dtype"]
        weight = np.ascontiguousarray(state["rows"]).view(arrays.NUMPY_DTYPES[state["format"]])
        self._hold(PackedWeights(weight, _portable(state["backend"]), LAYER_NAMES))


def _portable(backend: str) -> str:
    """What was stored must open on a machine where oneDNN cannot run it. `info` says if so."""
    return PREFER_ONEDNN if backend == "onednn" else backend


class QuantLinear(Layer):
    """A linear layer with int8 weights and activations (W8A8), and float results.

    `weight` is int8 with a `weight_scale` of 1 or N entries, or float with none: then it is
    quantised here, for each output channel unless `per_channel` is false. Float activations are
    quantised for each token, `symmetric` or not, unless `input_scale` (and `input_azp`) fix that.
    """

    __module__ = "tecore"  # the name that pickles hold
    _weights: PackedWeights

    def __init__(
        self,
        weight: Array,
        weight_scale: Array | float | None = None,
        bias: Array | None = None,
        backend: str = "auto",
        *,
        symmetric: bool = True,
        input_scale: Array | float | None = None,
        input_azp: Array | int | None = None,
        per_channel: bool = True,
        epilogue: RowwiseOp | None = None,
    ) -> None:
        _check_backend(backend)
        self._prepare(None, epilogue)  # the bias is packed with the scales
        array, scale = _int8_weights(matrix(weight, "weight", "[N, K]"), weight_scale, per_channel)
        vector = wide_bias(bias, len(array))
        self._quantising = *_static_parameters(input_scale, input_azp), bool(symmetric)
        self._hold(PackedWeights(array, backend, LAYER_NAMES, scale, vector))

    def __call__(self, /, x: Array | Quantized, out: Array | None = None, **operands: Any) -> Array:
        """x is float [..., K] or a `Quantized`; the result is [..., N] in x's float dtype."""
        if type(x) is not Quantized:
            return Layer.__call__(self, x, out, **operands)
        values, scale, azp, dtype = x
        fused: list[Any] = []
        if operands or (product := self._products.get((Quantized, dtype))) is None:
            product, fused = self._product("scaled_mm", arrays.float_dtype(dtype, "x"), operands)
            if not self._fusions:
                self._products[Quantized, dtype] = product
        result = self._room(values, arrays.dtype_name(dtype)) if out is None else out
        product(result, values, *self._fixed[:3], scale, azp, None, _EITHER_SCALING, *fused)
        return arrays.same_kind(values, result) if out is None else out

    def _op(self) -> str:
        return "quant_linear"

    def _arguments(self, bias: Array | None) -> tuple[Any, ...]:
        return self._weights.panels, bias, self._weights.columns, *self._quantising

    def _stored(self) -> dict[str, Any]:
        packed = dict(zip(("rows", "scale", "packed_bias"), self._weights.unpacked(), strict=True))
        return {**packed, "backend": self._weights.backend, "quantising": self._quantising}

    def _restore(self, state: Mapping[str, Any]) -> None:
        self._quantising, backend = state["quantising"], _portable(state["backend"])
        columns = state["scale"], state["packed_bias"]
        self._hold(PackedWeights(state["rows"], backend, LAYER_NAMES, *columns))


_EITHER_SCALING = -1  # one scale, or one for each token


def _int8_weights(weight: np.ndarray, scale: Any, per_channel: bool) -> tuple[np.ndarray, Array]:
    if weight.dtype == np.int8:
        if scale is None:
            raise ValueError("weight is int8, so it needs a weight_scale")
        given = arrays.as_numpy(
            arrays.small_array(scale, "float32", "weight_scale"), "weight_scale"
        )
        arrays.float_dtype(given.dtype, "weight_scale")  # checkpoints often store it in 16 bits
        return weight, given.astype(np.float32)
    if scale is not None:
        raise TypeError(f"weight has dtype {weight.dtype}; with a weight_scale it must be int8")
    arrays.float_dtype(weight.dtype, "weight")
    check_finite(weight, "weight")
    quantised = dynamic_scaled_int8_quant(weight if per_channel else weight.reshape(1, weight.size))
    return quantised.values.reshape(weight.shape), quantised.scale


def _static_parameters(scale: Any, azp: Any) -> tuple[np.ndarray | None, np.ndarray | None]:
    if scale is None:
        if azp is not None:
            raise ValueError("input_azp needs an input_scale")
        return None, None
    own_scale = _one_value(scale, "float32", "input_scale")
    if not (np.isfinite(own_scale[0]) and own_scale[0]):
        raise ValueError(f"input_scale is {own_scale[0]}; wanted a finite, non-zero number")
    return own_scale, None if azp is None else _one_value(azp, "int32", "input_azp")


def _one_value(value: Any, dtype: str, name: str) -> np.ndarray:
    array = arrays.as_numpy(arrays.small_array(value, dtype, name), name)
    if array.size != 1:
        raise ValueError(f"{name} has {array.size} elements; wanted 1")
    return arrays.small_array(array.item(), dtype, name)
