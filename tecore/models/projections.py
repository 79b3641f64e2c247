"""The matrices of a step: described first, and packed later."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tecore.api.layers import Layer, layer_specs
from tecore.catalog.spec import Spec
from tecore.models.matrices import Matrix, runs


def packed(matrix: Matrix) -> Layer:
    try:
        rows = matrix.read()
        bias: dict[str, Any] = {"bias": rows["bias"]} if "bias" in rows else {}
        return matrix.form.layer(rows)._fused(**bias)
    except ValueError as error:
        raise ValueError(f"{matrix.name}: {error}") from None


class Projection:
    """Matrices of one input, whose results lie side by side. Those of one form make one layer."""

    share = 1.0  # of its weights that a token meets

    def __init__(self, matrices: Sequence[Matrix], names: Sequence[str]) -> None:
        """`names` are those that the family asked for, which a file may spell otherwise."""
        self.matrices, self.names, self.layers = list(matrices), list(names), list[Layer]()
        self.shape = sum(each.n for each in matrices), matrices[0].k
        self.size = self.shape[0] * self.shape[1]

    @classmethod
    def joined(cls, parts: Sequence[Projection]) -> Projection:
        matrices = [matrix for part in parts for matrix in part.matrices]
        return cls(matrices, list(dict.fromkeys(name for part in parts for name in part.names)))

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    def pack(self, any_order: bool) -> None:
        """With `any_order`, many threads may share the sums of a narrow matrix."""
        self.layers = [packed(matrix) for matrix in runs(self.matrices)]
        self.matrices = []  # which lets go of the file
        for layer in self.layers if any_order else ():
            layer._weights.allow_any_order()

    def specs(self, rows: bool = False, **fused: Any) -> Iterator[Spec]:
        """With `rows`, the kernel that makes it an embedding takes the place of its product."""
        for matrix in runs(self.matrices):
            sizes = matrix.n, matrix.k
            product, *others = layer_specs(matrix.format, "float32", *sizes, **fused, rows=rows)
            yield from (*matrix.quantiser(), *others, *[product] * (not rows))
