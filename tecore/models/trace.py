"""What running a family's function leaves behind."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from tecore.models.checkpoints.base import Checkpoint
from tecore.models.config import Config
from tecore.models.graph import Buffer, Node, Value


@dataclass(eq=False)
class Trace:
    """Every tensor's name and shape has been checked, but no matrix has been read."""

    checkpoint: Checkpoint
    config: Config
    quantize: str | None
    nodes: list[Node] = field(default_factory=list)
    writers: dict[Buffer, Node] = field(default_factory=dict)
    layers: dict[Node, int] = field(default_factory=dict)  # of the nodes that a layer's scope made
    result: Value = field(init=False)  # the logits; or without a head, the final hidden states
    head: Node | None = None
    # What later calls share with earlier ones, such as a rotary table or a cache.
    memo: dict[Hashable, Any] = field(default_factory=dict)

    def add(self, node: Node, layer: int | None = None) -> None:
        self.nodes.append(node)
        self.writers.update(dict.fromkeys(node.outputs, node))
        if layer is not None:
            self.layers[node] = layer
