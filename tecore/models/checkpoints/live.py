"""Layers that are packed already, and that a transformers model goes on using."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tecore.models.checkpoints.base import Checkpoint, ExpertLayout
from tecore.models.matrices import Matrix, Packed
from tecore.models.tensors import check_shape


class Parts(Protocol):
    """By the names of transformers' modules and parameters."""

    def linear(self, name: str) -> Any: ...
    def experts(self, name: str) -> Any: ...
    def tensor(self, name: str) -> np.ndarray: ...


@dataclass(frozen=True)
class _Stack(Packed):
    """One of the two layers of experts that exist already."""

    index: int

    def format(self, k: int) -> str:
        return Packed(self.existing._layers[self.index]).format(k)


class LiveCheckpoint(Checkpoint):
    def __init__(self, config: Mapping[str, Any], parts: Parts) -> None:
        super().__init__(config)
        self._parts = parts

    def _matrix(self, module: str, n: int, k: int, bias: bool, transposed: bool) -> Matrix:
        found = self._parts.linear(module)
        check_shape(f"{module}.weight", (found.out_features, found.in_features), (n, k))
        return Matrix(module, n, k, Packed(found), dict)

    def head(
        self, module: str, n: int, k: int, bias: bool, tied_to: Matrix | None
    ) -> tuple[Matrix, bool]:
        head = self.matrix(module, n, k)
        return head, tied_to is not None and head.form == tied_to.form

    def _vector(self, name: str, shape: tuple[int, ...], plus_one: bool) -> np.ndarray:
        stored = self._parts.tensor(name)
        check_shape(name, stored.shape, shape)
        return stored.astype(np.float32) + np.float32(plus_one)

    def _experts(self, module: str, layout: ExpertLayout) -> tuple[Matrix, Matrix]:
        experts = self._parts.experts(module)
        return (
            Matrix(module, layout.count * layout.up_rows, layout.hidden, _Stack(experts, 0), dict),
            Matrix(module, layout.count * layout.hidden, layout.inner, _Stack(experts, 1), dict),
        )
