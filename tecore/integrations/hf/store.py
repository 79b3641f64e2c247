"""The values behind a packed parameter: a layer, and a dense copy only while one is needed."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import torch

from tecore.api import dispatch
from tecore.api.fp8 import Fp8Linear
from tecore.api.grouped import GroupedLinear
from tecore.api.layers import Layer, Linear, QuantLinear, check_finite
from tecore.api.quantize import GROUP_SIZE, quantized_layer
from tecore.catalog.grouped import quantiser_of
from tecore.formats.weights import coded
from tecore.integrations.custom_ops import new_handle
from tecore.integrations.report import Note
from tecore.runtime.arrays import as_numpy, dtype_name, same_kind

DTYPES = torch.bfloat16, torch.float16, torch.float32
_READS_BEFORE_KEEPING = 3  # so a model that reads a weight in every pass unpacks it only thrice
_PRODUCTS_BEFORE_DROPPING = 16


@dataclass(frozen=True)
class Recipe:
    """How to pack a parameter's values, at first and whenever they change."""

    quantize: str | None = None
    backend: str = "auto"
    transposed: bool = False  # whether a matrix is [K, N]
    stacked: int = 0  # how many matrices the parameter has along a first axis, if it has one

    def pack(self, values: torch.Tensor) -> Layer:
        weight = (values.mT if self.transposed else values).flatten(0, int(self.stacked > 0))
        if self.quantize == "int4" and self.stacked:
            return _symmetric_int4(weight)  # transformers loads no experts with zero points
        return quantized_layer(weight, self.quantize, backend=self.backend)


def unpacked(layer: Layer, dtype: torch.dtype) -> torch.Tensor:
    """The matrix [N, K] that a layer multiplies by."""
    if isinstance(layer, GroupedLinear):
        return layer.rows(torch.arange(layer.out_features, device="cpu"), dtype=dtype)
    if isinstance(layer, Fp8Linear):
        codes, scales = layer._weights.unpacked()
        groups = np.arange(layer.in_features) // layer._weights.format.block
        values = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales[:, groups]
    else:
        assert isinstance(layer, Linear | QuantLinear)
        weight, scale, _ = layer._weights.unpacked()
        values = weight if scale is None else weight * scale[:, None]
    return same_kind(torch.empty(0), np.ascontiguousarray(values)).to(dtype)


def _symmetric_int4(weight: torch.Tensor) -> Layer:
    array, form = as_numpy(weight, "weight"), coded(4, GROUP_SIZE, "bfloat16", False)
    check_finite(array, "weight")
    (n, k), quantiser = array.shape, quantiser_of(form.name, dtype_name(array.dtype))
    codes, scales = np.empty((n, k), np.uint8), np.empty((n, k // GROUP_SIZE), ml_dtypes.bfloat16)
    dispatch.kernel(quantiser).caller()(codes, scales.view(np.uint8), array)
    return GroupedLinear.from_codes(codes, scales, group_size=GROUP_SIZE)


class Store:
    """Layers are never written, so copies of a store share one until either changes."""

    changes = 0  # counts what may have changed any store, so that watching them all is quick

    def __init__(self, layer: Layer | None, dtype: torch.dtype, recipe: Recipe, note: Note) -> None:
        self.layer, self.dtype, self.recipe, self.note = layer, dtype, recipe, note
        self._dense: torch.Tensor | None = None
        self._exposed = False  # whether `_dense` may have been written
        self._reads = self._idle = 0
        self._register()

    def _register(self) -> None:
        Store.changes += 1
        self.handle = new_handle(self)

    @classmethod
    def holding(cls, values: torch.Tensor, recipe: Recipe, note: Note) -> Store:
        """A store of any tensor. What cannot be packed stays dense."""
        store = cls(None, values.dtype, recipe, note)
        store._dense, store._exposed = values.detach().contiguous(), True
        store.settled()
        return store

    def settled(self) -> Layer | None:
        """The layer that holds the present values, if one can."""
        if (dense := self._dense) is None:
            return self.layer
        if self._exposed:
            if self.layer is None or not torch.equal(dense, self._unpacked()):
                self.layer = self._repacked(dense)
            self._exposed, self._idle = False, _PRODUCTS_BEFORE_DROPPING
        self._idle += 1
        if self.layer is not None and self._idle > _PRODUCTS_BEFORE_DROPPING:
            self._dense, self._reads = None, 0
        return self.layer

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the parameter, while it is packed."""
        assert self.layer is not None
        n, k, count = self.layer.out_features, self.layer.in_features, self.recipe.stacked
        matrix = (n // (count or 1), k)[:: -1 if self.recipe.transposed else 1]
        return (count, *matrix) if count else matrix

    def _repacked(self, dense: torch.Tensor) -> Layer | None:
        try:
            if self.recipe.stacked not in (0, *dense.shape[:-2]):
                raise ValueError("the count of experts has changed")
            return self.recipe.pack(dense)
        except (TypeError, ValueError) as error:
            self.note(f"its new values cannot be packed: {error}")
            return None

    def _unpacked(self) -> torch.Tensor:
        assert self.layer is not None
        with torch.inference_mode(False):
            rows = unpacked(self.layer, self.dtype).unflatten(0, (self.recipe.stacked or 1, -1))
            return (rows.mT if self.recipe.transposed else rows).contiguous().view(self.shape)

    def values(self) -> torch.Tensor:
        """The parameter as a contiguous tensor, which must not be written."""
        dense = self._dense
        return self._unpacked() if dense is None else dense

    def read(self, by: object) -> torch.Tensor:
        """`values`, for an op that may be part of every forward pass."""
        values, self._reads, self._idle = self.values(), self._reads + 1, 0
        if self._reads >= _READS_BEFORE_KEEPING:
            self._dense = values
            self.note(f"{by} read its weight, so an unpacked copy is kept")
        return values

    def exposed(self) -> torch.Tensor:
        """`values`, to be written. The next product packs them again if they changed."""
        Store.changes += 1
        self._dense, self._exposed = self.values(), True
        return self._dense

    @property
    def was_unpacked(self) -> bool:
        return bool(self._reads or self._exposed)

    def adopt(self, layer: Layer) -> None:
        Store.changes += 1
        self.layer, self._dense, self._exposed = layer, None, False

    def product(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if (layer := self.settled()) is not None:
            return layer._with_bias(x, bias)
        values = self.values()
        return torch.nn.functional.linear(x, values.T if self.recipe.transposed else values, bias)

    def __getstate__(self) -> dict[str, Any]:
        dense = self._dense if self.settled() is None else None
        return {**vars(self), "_dense": dense, "handle": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    def __deepcopy__(self, memo: dict[int, Any]) -> Store:
        twin = Store(self.settled(), self.dtype, self.recipe, copy.deepcopy(self.note, memo))
        if twin.layer is None:
            twin._dense = self.values().clone()
        return twin
