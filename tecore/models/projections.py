"""The matrix products of a step: described first, and packed later."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tecore.api.experts import Experts, expert_specs
from tecore.api.layers import Layer, layer_specs
from tecore.api.program import Program
from tecore.api.rowwise import builtin
from tecore.catalog.spec import Spec
from tecore.models.architecture import Routing
from tecore.models.matrices import Matrix, Packed, runs


def _packed(matrix: Matrix, **fused: Any) -> Layer:
    try:
        rows = matrix.read()
        if "bias" in rows:
            fused["bias"] = rows["bias"]
        return matrix.form.layer(rows)._fused(**fused)
    except ValueError as error:
        raise ValueError(f"{matrix.name}: {error}") from None


class Projection:
    """Matrices of one input, whose results lie side by side. Those of one form make one layer."""

    share = 1.0  # of its weights that a token meets

    def __init__(self, matrices: Sequence[Matrix], prologue: str = "", epilogue: str = "") -> None:
        self._matrices, self.layers = runs(matrices), list[Layer]()
        self.size = sum(each.n * each.k for each in matrices)
        names = {"prologue": prologue, "epilogue": epilogue}
        self._fused: dict[str, Any] = {role: builtin(name) for role, name in names.items() if name}

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    def pack(self) -> None:
        self.layers = [_packed(matrix, **self._fused) for matrix in self._matrices]
        self._matrices = []  # which lets go of the file

    def allow_any_order(self) -> None:
        for layer in self.layers:
            layer._weights.allow_any_order()

    def specs(self, rows: bool = False) -> Iterator[Spec]:
        """`rows` adds the kernel that makes it an embedding."""
        for matrix in self._matrices:
            sizes = matrix.n, matrix.k
            yield from layer_specs(matrix.format, "float32", *sizes, **self._fused, rows=rows)
            yield from matrix.quantiser()

    def record(self, program: Program, x: np.ndarray, out: np.ndarray, **operands: Any) -> None:
        start = 0
        for layer in self.layers:
            columns = slice(start, start := start + layer.out_features)
            program.add(layer, x, out=out[:, columns], prefetch=True, **operands)


class Mixture:
    """A layer's experts. `up` and `down` hold the rows of one after those of another."""

    experts: Experts

    def __init__(self, up: Matrix, down: Matrix, routing: Routing, activation: str) -> None:
        self._matrices, self._activation, self.routing = [up, down], activation, routing
        self.size, self.share = up.n * up.k + down.n * down.k, routing.chosen / routing.experts

    @property
    def nbytes(self) -> int:
        return self.experts.nbytes

    def pack(self) -> None:
        (up, down), count = self._matrices, self.routing.experts
        if isinstance(up.form, Packed):
            self.experts = up.form.existing
        else:
            layers = _packed(up), _packed(down)
            self.experts = Experts.from_layers(*layers, count, act=self._activation)
        self._matrices = []

    def specs(self) -> Iterator[Spec]:
        up, down = self._matrices
        shapes = (up.n, up.k), (down.n, down.k)
        yield from expert_specs(up.format, down.format, "float32", *shapes, self._activation)
        yield from (*up.quantiser(), *down.quantiser())
