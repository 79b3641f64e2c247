"""Rows of a packed weight, so that a tied embedding can share the output layer's only copy."""

from __future__ import annotations

import torch

import tecore
from tecore.runtime.arrays import same_kind

_ROWS_AT_ONCE = 4096


class PackedRows:
    """`panels` views the layer's memory as [panel, column, step, k]."""

    def __init__(self, panels: torch.Tensor, rows: int, width: int) -> None:
        self._panels, self._rows, self._width = panels, rows, width

    @classmethod
    def of(cls, layer: tecore.Linear, weight: torch.Tensor) -> PackedRows | None:
        """None unless the view gives back `weight`, which the layer was made from, exactly."""
        if (panels := layer._weights.by_row()) is None:
            return None
        rows = cls(same_kind(weight, panels), layer.out_features, layer.in_features)
        pieces = torch.arange(layer.out_features).split(_ROWS_AT_ONCE)
        return rows if all(torch.equal(rows[ids], weight[ids]) for ids in pieces) else None

    def __getitem__(self, ids: torch.Tensor) -> torch.Tensor:
        # Indexing alone would take negative ids, and those of the last panel's padding.
        if not torch.compiler.is_compiling() and ((ids < 0) | (ids >= self._rows)).any():
            raise IndexError(f"a token id is out of range; wanted 0 to {self._rows - 1}")
        columns = self._panels.shape[1]
        found = self._panels[ids // columns, ids % columns]
        return found.flatten(-2)[..., : self._width].contiguous()
