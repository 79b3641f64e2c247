"""Weights packed once for one backend, behind both the layers and the handler ops."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tecore.api import dispatch
from tecore.catalog import all_ops
from tecore.catalog.matmul import check_features
from tecore.catalog.spec import Spec
from tecore.formats.format import Format
from tecore.formats.panels import Column, Panels
from tecore.runtime import abi, arrays
from tecore.runtime.arrays import Array
from tecore.runtime.dnnl_library import OneDnnUnavailable
from tecore.runtime.dnnl_matmul import DnnlMatmul
from tecore.runtime.kernel import KernelInfo
from tecore.targets.cpu import has_amx

BACKENDS = ("auto", "te", "onednn")
PREFER_ONEDNN = "prefer onednn"
LAYER_NAMES = {"input": "x", "a_scales": "x.scale", "azp": "x.azp"}


def matrix(value: Array, name: str, axes: str) -> np.ndarray:
    array = arrays.as_numpy(value, name)
    if array.ndim != 2:
        raise ValueError(f"{name} has shape {array.shape}; wanted 2 dimensions, {axes}")
    return array


class Weights(ABC):
    """A matrix [N, K] as some kernels read it. `names` renames arguments in their errors."""

    format: Format
    panels: np.ndarray | None

    def __init__(self, packer: Spec, n: int, k: int, names: Mapping[str, str]) -> None:
        self.n, self.k, self._names = n, k, names
        self._packer = dispatch.kernel(packer)
        self._layout = Panels.of(self._packer.record.layout)
        self.format = self._layout.format
        self._functions: dict[Spec, Callable[..., None]] = {}

    def _room(self) -> np.ndarray:
        return arrays.aligned_zeros((self._layout.nbytes(self.n, self.k),), "uint8", weights=True)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.held if each is not None)

    @property
    @abstractmethod
    def held(self) -> tuple[np.ndarray | None, ...]:
        """Its arrays, as the kernel that reads rows takes them."""

    @property
    @abstractmethod
    def info(self) -> KernelInfo: ...

    def spec(self, op: str, dtype: str) -> Spec:
        return product_spec(op, dtype, self.format.name, self.n, self.k)

    def function(self, spec: Spec, **names: str) -> Callable[..., None]:
        """A function with the parameters of the TE kernel `spec`."""
        if (found := self._functions.get(spec)) is None:
            found = self._functions[spec] = self._function(spec, {**self._names, **names})
        return found

    def _function(self, spec: Spec, names: Mapping[str, str]) -> Callable[..., None]:
        return dispatch.kernel(spec, self._packer).caller(**names)

    def allow_any_order(self) -> None:
        """Let many threads share a sum, whose bits then depend on them and on the batch."""
        assert self.panels is not None
        self.panels[: 8 * (abi.ANY_ORDER_WORD + 1)].view(np.int64)[abi.ANY_ORDER_WORD] = 1

    def on_te(self) -> Weights:
        """The same weights, for tecore's own kernels."""
        return self

    def to_rows(self) -> np.ndarray:
        """A copy, in an order that is the same for every target: uint8 [N, a row's bytes]."""
        assert self.panels is not None
        return self._layout.to_rows(self.panels, self.n, self.k)


def product_spec(op: str, dtype: str, weights: str, n: int, k: int) -> Spec:
    """The kernel `op` for activations of `dtype`. It names the weights' format unless that is plain
    from the op and the dtype."""
    implied = all_ops()[op].arithmetic or dtype
    return Spec.of(op, dtype, n=n, k=k).varied(weights=weights * (weights != implied))


class GroupedWeights(Weights):
    panels: np.ndarray

    def __init__(self, form: Format, n: int, k: int, order: np.ndarray | None) -> None:
        check_features(n, k)
        super().__init__(product_spec("pack_grouped", "uint8", form.name, n, k), n, k, LAYER_NAMES)
        self.panels, self.order = self._room(), order

    @classmethod
    def packed(
        cls,
        form: Format,
        stored: Mapping[str, np.ndarray],
        n: int,
        k: int,
        order: np.ndarray | None = None,
    ) -> GroupedWeights:
        """`stored` has the arguments of the format's packer."""
        weights = cls(form, n, k, order)
        names = (each["name"] for each in weights._packer.record.parameters[1:])
        weights._packer.caller()(weights.panels, *(stored[name] for name in names))
        return weights

    @classmethod
    def restored(
        cls, form: Format, rows: np.ndarray, k: int, order: np.ndarray | None
    ) -> GroupedWeights:
        """From the result of `to_rows`."""
        weights = cls(form, len(rows), k, order)
        weights._touch()
        weights._layout.from_rows(rows, weights.panels, k)
        return weights

    def _touch(self) -> None:
        """Pack zeros, so that each page goes to the NUMA node of the thread that will read it."""
        rows = self.format.stored_widths(self.k)
        zeros = (np.broadcast_to(np.zeros(size, np.uint8), (self.n, size)) for size in rows)
        self._packer.caller()(self.panels, *zeros)

    @property
    def held(self) -> tuple[np.ndarray | None, ...]:
        return self.panels, self.order

    @property
    def info(self) -> KernelInfo:
        reason = "oneDNN has no kernel for grouped weights"
        named = {"op": "grouped_matmul", "dtype": self.format.name, "reason": reason}
        return dataclasses.replace(self._packer.info, **named)


class PackedWeights(Weights):
    """Plain weights, on either backend. Those of int8 come with scales."""

    def __init__(
        self,
        weight: np.ndarray,
        backend: str,
        names: Mapping[str, str],
        scale: Array | None = None,
        bias: Array | None = None,
        cache_size: int = 32,
    ) -> None:
        self.dtype, (n, k), self.backend = str(weight.dtype), weight.shape, backend
        check_features(n, k, self.dtype, names.get("weight", "weight"))
        super().__init__(Spec.of("pack_weights", self.dtype, n=n, k=k), n, k, names)
        self._dnnl, self._reason = self._choose_backend(weight, backend, cache_size)
        self.columns = arrays.aligned_zeros((4, n), "float32") if self.dtype == "int8" else None
        self.panels = None if self._dnnl else self._room()
        pack = self._packer.caller(**names)
        if self.columns is not None:
            pack(self.panels, weight, self.columns, scale, bias)
        elif self.panels is not None:
            pack(self.panels, weight)

    @property
    def held(self) -> tuple[np.ndarray | None, ...]:
        packed = self._dnnl.packed if self._dnnl else self.panels
        return (packed,) if self.columns is None else (packed, self.columns)

    def to_rows(self) -> np.ndarray:
        return self._dnnl.unpack().view(np.uint8) if self._dnnl else super().to_rows()

    def unpacked(self) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
        """Copies of the weight, the scale and the bias that it was made from."""
        weight = np.ascontiguousarray(self.to_rows()).view(arrays.NUMPY_DTYPES[self.dtype])
        if self.columns is None:
            return weight, None, None
        return weight, self.columns[Column.SCALE].copy(), self.columns[Column.BIAS].copy()

    def on_te(self) -> Weights:
        if self._dnnl is None:
            return self
        weight, scale, bias = self.unpacked()
        return PackedWeights(weight, "te", self._names, scale, bias)

    def _choose_backend(
        self, weight: np.ndarray, backend: str, cache_size: int
    ) -> tuple[DnnlMatmul | None, str]:
        reason = "the handler ops prefer oneDNN" if backend == PREFER_ONEDNN else "asked for"
        choice = backend
        if backend == "auto":
            record = self._packer.record
            choice, reason = str(record.config["backend"]), f"faster, says {record.config_source}"
            if choice == "auto":
                # Kernels for a lesser target, or from an older library, do not use it.
                amx = (
                    has_amx() and self.dtype in ("bfloat16", "int8") and "amx" not in record.config
                )
                choice = "onednn" if amx else "te"
                reason = "only oneDNN uses AMX" if amx else "the default"
        if choice == "te":
            return None, reason
        try:
            return DnnlMatmul(weight, cache_size), reason
        except OneDnnUnavailable as error:
            if backend == "onednn":
                raise OneDnnUnavailable(
                    f'backend="onednn" cannot run {self.dtype}: {error}'
                ) from None
            return None, f"{self.dtype}: {error}"

    @property
    def info(self) -> KernelInfo:
        info = dataclasses.replace(self._packer.info, op="matmul", reason=self._reason)
        if self._dnnl:
            return dataclasses.replace(info, backend="onednn", micro_kernel=self._dnnl.kernel_name)
        return info

    def _function(self, spec: Spec, names: Mapping[str, str]) -> Callable[..., None]:
        if self._dnnl is None:
            return super()._function(spec, names)
        call = super()._function(spec.of_op(f"onednn_{spec.op}"), names)
        return _OneDnnCall(call, self._dnnl, self._names)

    def product(self, op: str, dtype: str) -> Callable[..., None]:
        """A function with the parameters of the TE kernel `op`. Its third is `self.panels`."""
        return self.function(self.spec(op, dtype))


@dataclasses.dataclass(frozen=True)
class _OneDnnCall:
    call: Callable[..., None]
    dnnl: DnnlMatmul
    names: Mapping[str, str]

    def __call__(self, out: Array, x: Array, _: None, *rest: Any) -> None:
        rows = math.prod(arrays.shape_of(x, self.names["input"])[:-1]) or 1
        for first in range(0, rows, self.dnnl.most_rows):
            with self.dnnl.plan(first, min(self.dnnl.most_rows, rows - first)) as plan:
                self.call(out, x, plan, *rest)
