"""The matrices of a layer's experts: described first, and packed later."""

from __future__ import annotations

from collections.abc import Iterator

from tecore.api.experts import Experts, expert_specs
from tecore.catalog.spec import Spec
from tecore.models.matrices import Matrix, Packed
from tecore.models.projections import packed


class Mixture:
    """A layer's experts. `up` and `down` hold the rows of one after those of another."""

    experts: Experts

    def __init__(
        self, name: str, up: Matrix, down: Matrix, count: int, chosen: int, activation: str
    ) -> None:
        self.name = name  # of transformers' module
        self.matrices, self.activation = [up, down], activation
        self.count, self.chosen = count, chosen
        self.shapes = [(each.n // count, each.k) for each in self.matrices]  # of one expert
        self.size, self.share = up.n * up.k + down.n * down.k, chosen / count

    @property
    def nbytes(self) -> int:
        return self.experts.nbytes

    def pack(self, any_order: bool) -> None:
        up, down = self.matrices
        if isinstance(up.form, Packed):
            self.experts = up.form.existing
        else:
            layers = packed(up), packed(down)
            self.experts = Experts.from_layers(*layers, self.count, act=self.activation)
        self.matrices = []

    def specs(self) -> Iterator[Spec]:
        up, down = self.matrices
        shapes = (up.n, up.k), (down.n, down.k)
        yield from (*up.quantiser(), *down.quantiser())
        yield from expert_specs(up.format, down.format, "float32", *shapes, self.activation)
