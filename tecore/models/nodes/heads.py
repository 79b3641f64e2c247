"""A product in which each head has a matrix of its own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tecore.api.layers import layer_specs
from tecore.api.rowwise import builtin
from tecore.catalog.spec import Spec
from tecore.models.graph import Node, Options
from tecore.models.matrices import Floats, Matrix, Rows
from tecore.models.nodes.rows import record_copy
from tecore.models.projections import Projection, packed

if TYPE_CHECKING:
    from tecore.models.step import Step


class HeadProjection(Projection):
    """The rows of one head's matrix after those of another. They run as experts do."""

    def __init__(self, matrix: Matrix, name: str, reading: Sequence[Spec] = ()) -> None:
        """`reading` has the kernels that reading the matrix calls."""
        super().__init__([matrix], [name])
        self._reading = reading

    def pack(self, any_order: bool) -> None:
        super().pack(any_order=False)

    def specs(self, rows: bool = False, **fused: Any) -> Iterator[Spec]:
        *others, product = super().specs()
        yield from (*self._reading, *others, _routed(product))

    def __call__(self, x: np.ndarray, heads: np.ndarray, out: np.ndarray) -> None:
        """x is [tokens, heads, K], and `out` [tokens * heads, N]. `heads` numbers the rows."""
        (layer,) = self.layers
        product = layer._weights.function(_routed(layer._weights.spec(layer._op(), "float32")))
        product(out, x, *layer._fixed, heads, heads.shape[1])


def _routed(product: Spec) -> Spec:
    return product.of_op(f"routed_{product.op}")


def each_transposed(matrix: Matrix, heads: int) -> tuple[Matrix, list[Spec]]:
    """Each head's part transposed, and the kernels that reading it calls.

    Scales run along the rows of a quantised matrix, so it is widened to float32, which is exact.
    """
    is_float = isinstance(matrix.form, Floats)

    def read() -> Rows:
        weight = matrix.read()["weight"] if is_float else packed(matrix).rows(np.arange(matrix.n))
        parts = weight.reshape(heads, -1, matrix.k).swapaxes(1, 2)
        return {"weight": np.ascontiguousarray(parts).reshape(heads * matrix.k, -1)}

    transposed = replace(matrix, n=heads * matrix.k, k=matrix.n // heads, read=read)
    if is_float:
        return transposed, []
    _, *widening = layer_specs(matrix.format, "float32", matrix.n, matrix.k, rows=True)
    return replace(transposed, form=Floats("float32")), widening


@dataclass(eq=False)
class HeadProduct(Node):
    """Each head's first K channels times that head's matrix, followed by its other channels."""

    projection: HeadProjection
    heads: int

    @property
    def weights(self) -> Sequence[Projection]:
        return [self.projection]

    def specs(self, options: Options) -> Iterable[Spec]:
        return [*self.projection.specs(), *builtin("scale").specs("float32")]

    def record(self, step: Step) -> None:
        n, k = self.projection.shape[0] // self.heads, self.projection.shape[1]
        x, out = (step.rows(each) for each in (self.inputs["x"], self.result))
        x, out = (each.reshape(len(each), self.heads, -1) for each in (x, out))
        numbers = np.tile(np.arange(self.heads, dtype=np.int32), (len(x), 1))
        numbers = step.program.varying(step._extent(self.result.buffer), numbers)
        pairs = out.reshape(-1, out.shape[-1])
        step.program.add(self.projection, x[..., :k], numbers, pairs[:, :n], prefetch=True)
        if x.shape[-1] > k:
            record_copy(step, x[..., k:], out[..., n:])
