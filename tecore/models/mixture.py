"""The matrices of a layer's experts: described first, and packed later."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tecore.api.experts import Experts, expert_specs
from tecore.catalog.spec import Spec
from tecore.models.matrices import Matrix, Packed
from tecore.models.projections import packed


class Mixture:
    """A layer's experts. `matrices` is up and down, or gate, up and down, where a gate is stored
    otherwise than its up. Each holds the rows of one expert after those of another."""

    experts: Experts

    def __init__(
        self, name: str, matrices: Sequence[Matrix], count: int, chosen: int, activation: str
    ) -> None:
        self.name = name  # of transformers' module
        self.matrices, self.activation = list(matrices), activation
        self.count, self.chosen = count, chosen
        *first, down = matrices
        #: Of one expert's two products.
        self.shapes = [(sum(x.n for x in first) // count, first[0].k), (down.n // count, down.k)]
        self.size, self.share = sum(each.n * each.k for each in matrices), chosen / count

    @property
    def nbytes(self) -> int:
        return self.experts.nbytes

    def pack(self, any_order: bool) -> None:
        matrices, self.matrices = self.matrices, []
        if isinstance(form := matrices[0].form, Packed):
            self.experts = form.existing
            return
        *gates, up, down = map(packed, matrices)
        gate = gates[0] if gates else None
        self.experts = Experts.from_layers(up, down, self.count, act=self.activation, gate=gate)
        orders = (each.column_orders for each in matrices)
        self.experts._order_columns([np.frombuffer(x, np.int32) if x else None for x in orders])

    def specs(self) -> Iterator[Spec]:
        *gates, up, down = self.matrices
        shapes, gate = ((up.n, up.k), (down.n, down.k)), gates[0].format if gates else ""
        for matrix in self.matrices:
            yield from matrix.quantiser()
        yield from expert_specs(up.format, down.format, "float32", *shapes, self.activation, gate)
