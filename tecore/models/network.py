"""A model's weights, arranged as a step uses them, with each norm and activation fused in."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tecore.api.rowwise import builtin
from tecore.catalog.spec import Spec
from tecore.models.architecture import LayerKind
from tecore.models.checkpoints.base import Checkpoint
from tecore.models.matrices import Matrix
from tecore.models.projections import Mixture, Projection
from tecore.runtime.progress import Progress

NORM, _ADD = "plain_rms_norm", "add_residual"


@dataclass
class Block:
    kind: LayerKind
    attention_norm: np.ndarray
    qkv: Projection
    q_norm: np.ndarray | None
    k_norm: np.ndarray | None
    sinks: np.ndarray | None
    out: Projection
    attention_post_norm: np.ndarray | None
    mlp_norm: np.ndarray
    mlp: tuple[Projection, Projection | Mixture]  # gate and up, then down; or a router, and experts
    mlp_post_norm: np.ndarray | None


class Network:
    """Making one checks every tensor's name and shape. `pack` then reads them."""

    def __init__(self, checkpoint: Checkpoint, quantize: str | None) -> None:
        self.architecture = architecture = checkpoint.architecture
        self.blocks = [
            _block(checkpoint, index, quantize) for index in range(len(architecture.layers))
        ]
        self.final_norm = checkpoint.vector("final_norm", None, architecture.shape.hidden_size)
        # An error in the head goes straight into the logits, so it keeps more bits.
        gentler = None if quantize in (None, "int8") else "int8-grouped"
        embedding, head = checkpoint.ends()
        cap = "soft_cap" if architecture.logit_cap else ""
        self.head = Projection([head.quantized(gentler)], NORM, cap)
        self._embedding = Projection([embedding.quantized(gentler)]) if embedding else self.head
        if unused := sorted(checkpoint.unused()):
            more = f" and {len(unused) - 1} more" if unused[1:] else ""
            raise ValueError(
                f"the model that its config describes has no use for the tensor {unused[0]}{more}"
            )

    def in_layers(self) -> list[Projection | Mixture]:
        return [each for b in self.blocks for each in (b.qkv, b.out, *b.mlp)]

    def _projections(self) -> list[Projection | Mixture]:
        return list(dict.fromkeys([self.head, self._embedding, *self.in_layers()]))

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._projections())

    def pack(self, progress: bool, any_order: bool) -> None:
        """With `any_order`, many threads may share the sums of a narrow matrix."""
        # Largest first: each is held twice for a moment, which then adds nothing to the peak.
        projections = sorted(self._projections(), key=lambda each: -each.size)
        with Progress("Loading", len(projections), enabled=progress) as bar:
            for projection in projections:
                projection.pack()
                if any_order and isinstance(projection, Projection):
                    projection.allow_any_order()
                bar.advance()

    def embed(self, tokens: np.ndarray, out: np.ndarray) -> None:
        self._embedding.layers[0].rows(tokens, out=out)

    def specs(self) -> Iterator[Spec]:
        yield from self._embedding.specs(rows=True)
        for projection in self._projections():
            yield from projection.specs()
        family = self.architecture.family
        alone = {"scale": family.scaled_embeddings, "add_rms_norm": family.post_norms}
        for name, used in (alone | {NORM: family.experts}).items():
            yield from builtin(name).specs("float32") if used else ()


def _block(checkpoint: Checkpoint, index: int, quantize: str | None) -> Block:
    architecture = checkpoint.architecture
    family, shape, kind = architecture.family, architecture.shape, architecture.layers[index]
    hidden, inner = shape.hidden_size, kind.mlp_size
    queries, keys = shape.num_heads * shape.head_dim, shape.num_kv_heads * shape.head_dim

    def matrices(depth: int, **widths: int) -> list[Matrix]:
        return [
            checkpoint.matrix(role, index, n, depth).quantized(quantize)
            for role, n in widths.items()
        ]

    def side_by_side(together: str, **widths: int) -> Projection:
        if checkpoint.is_fused(together, index):
            widths = {together: sum(widths.values())}
        return Projection(matrices(hidden, **widths), NORM)

    def optional(role: str, n: int, present: bool) -> np.ndarray | None:
        return checkpoint.vector(role, index, n) if present else None

    add = "" if family.post_norms else _ADD
    mlp: tuple[Projection, Projection | Mixture]
    if routing := kind.routing:
        # The router stays as it is stored: it is small, and its errors change which experts run.
        router = checkpoint.matrix("router", index, routing.experts, hidden)
        stacks = checkpoint.experts(index, routing.experts, inner, hidden)
        up, down = (each.quantized(quantize) for each in stacks)
        mlp = Projection([router]), Mixture(up, down, routing, shape.activation)
    else:
        gate_up = side_by_side("gate_up", gate=inner, up=inner)
        mlp = gate_up, Projection(matrices(inner, down=hidden), f"{shape.activation}_and_mul", add)
    return Block(
        kind=kind,
        attention_norm=checkpoint.vector("attention_norm", index, hidden),
        qkv=side_by_side("qkv", q=queries, k=keys, v=keys),
        q_norm=optional("q_norm", shape.head_dim, family.qk_norm),
        k_norm=optional("k_norm", shape.head_dim, family.qk_norm),
        sinks=optional("sinks", shape.num_heads, family.sinks),
        out=Projection(matrices(queries, o=hidden), epilogue=add),
        attention_post_norm=optional("attention_post_norm", hidden, family.post_norms),
        mlp_norm=checkpoint.vector("mlp_norm", index, hidden),
        mlp=mlp,
        mlp_post_norm=optional("mlp_post_norm", hidden, family.post_norms),
    )
