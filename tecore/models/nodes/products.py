"""Nodes that read matrices: products, embeddings, and mixtures of experts with their routing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from tecore.api.routing import route, route_spec
from tecore.catalog.spec import Spec
from tecore.models.graph import Node, Options
from tecore.models.mixture import Mixture
from tecore.models.nodes.rows import Rowwise
from tecore.models.projections import Projection

if TYPE_CHECKING:
    from tecore.models.step import Step


@dataclass(eq=False)
class Product(Node):
    """x times some matrices, between two row-wise ops that the fuser may move into it.

    Those ops' other inputs become its own, under the same names.
    """

    projection: Projection
    prologue: Rowwise | None = None
    epilogue: Rowwise | None = None

    @property
    def weights(self) -> Sequence[Projection]:
        return [self.projection]

    @property
    def reusable(self) -> str:
        return self.epilogue.reusable if self.epilogue else ""

    @property
    def fused(self) -> dict[str, Rowwise]:
        both = {"prologue": self.prologue, "epilogue": self.epilogue}
        return {role: each for role, each in both.items() if each}

    def can_take(self, op: Rowwise) -> bool:
        """Whether the op sees whole rows, and its arguments' names are free."""
        taken = {"x"}.union(*(each.parameters for each in self.fused.values()))
        return op.heads == 1 and taken.isdisjoint(op.parameters)

    def take_prologue(self, op: Rowwise) -> None:
        self.prologue = op
        self.inputs |= {"x" if name == op.first else name: x for name, x in op.inputs.items()}

    def take_epilogue(self, op: Rowwise) -> None:
        self.epilogue, self.outputs = op, op.outputs
        self.inputs |= {name: x for name, x in op.inputs.items() if name != op.first}

    def prologue_alone(self) -> Rowwise:
        """A node that makes what the matrices are multiplied by."""
        if (op := self.prologue) is None:
            x = self.inputs["x"]
            return Rowwise.of("scale", x.width, x=x, factor=1.0)
        inputs = {name: self.inputs["x" if name == op.first else name] for name in op.inputs}
        return replace(op, inputs=inputs)

    def specs(self, options: Options) -> Iterable[Spec]:
        return self.projection.specs(False, **self.fused)

    def record(self, step: Step) -> None:
        operands = {name: step.rows(value) for name, value in self.inputs.items()}
        for op in self.fused.values():
            operands |= op.constants
        ops: dict[str, Any] = {role: each.op for role, each in self.fused.items()}
        out, start = step.rows(self.result), 0
        for layer in self.projection.layers:
            stop = start + layer.out_features
            call = partial(layer._fused(**ops), **operands)
            step.program.add(call, out=out[:, start:stop], prefetch=True)
            start = stop


@dataclass(eq=False)
class Embedding(Node):
    """The row of a matrix that each token, or its position, names."""

    projection: Projection
    by_position: bool = False

    is_row_local: ClassVar[bool] = False

    @property
    def weights(self) -> Sequence[Projection]:
        return [self.projection]

    def specs(self, options: Options) -> Iterable[Spec]:
        return self.projection.specs(rows=True)

    def record(self, step: Step) -> None:
        indices = step.positions if self.by_position else step.tokens
        step.program.add(self.projection.layers[0].rows, indices, out=step.rows(self.result))


@dataclass(eq=False)
class Routing(Node):
    """From a router's logits to the weights and the ids of each token's experts."""

    settings: dict[str, Any] = field(default_factory=dict)  # `route`'s keywords

    def specs(self, options: Options) -> Iterable[Spec]:
        ranking = {k: v for k, v in self.settings.items() if k not in ("scoring", "renormalize")}
        return [route_spec("float32", **ranking)]

    def record(self, step: Step) -> None:
        out = tuple(step.rows(each.whole) for each in self.outputs)
        logits, chosen = step.rows(self.inputs["logits"]), self.outputs[0].width
        step.program.add(route, logits, chosen, **self.settings, out=out)


@dataclass(eq=False)
class ExpertSum(Node):
    """The weighted sum of each token's experts, and of a residual that the fuser may add.

    After the result, its outputs hold each (token, expert) pair's two products.
    """

    mixture: Mixture

    @property
    def weights(self) -> Sequence[Mixture]:
        return [self.mixture]

    @property
    def reusable(self) -> str:
        return "residual" * ("residual" in self.inputs)

    def specs(self, options: Options) -> Iterable[Spec]:
        return self.mixture.specs()

    def record(self, step: Step) -> None:
        given: dict[str, Any] = {name: step.rows(value) for name, value in self.inputs.items()}
        inner, outer = (
            step.rows(each.whole).reshape(-1, each.width // self.mixture.chosen)
            for each in self.outputs[1:]
        )
        run = self.mixture.experts._run
        step.program.add(run, step.rows(self.result), **given, inner=inner, outer=outer)
