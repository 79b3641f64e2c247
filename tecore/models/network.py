"""A traced model, fused: the nodes of its step, and their weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tecore.catalog.spec import Spec
from tecore.models.fuser import fuse
from tecore.models.graph import Node, Options, needed
from tecore.models.nodes.attention import Rotation
from tecore.models.nodes.products import Embedding, Product
from tecore.models.nodes.rows import WantedRows
from tecore.models.trace import Trace
from tecore.runtime.progress import Progress


class Network:
    """The one answer to what a model calls. It takes over the trace's nodes."""

    def __init__(self, trace: Trace) -> None:
        self.config = trace.config
        #: The length past which LongRoPE changes every angle, or 0.
        self.long_after = _long_after(trace.nodes)
        self.nodes = fuse(trace.nodes, trace.result, trace.head)
        self.head = trace.head if trace.head in self.nodes else None
        #: The nodes that end in the final hidden states instead of the logits.
        self.hidden_nodes: list[Node] = self.nodes
        if isinstance(self.head, Product):
            last = self.head.prologue_alone()
            # Every step must fill every cache and state, since a later one may ask for logits.
            storing = [node.result for node in self.nodes if not node.is_row_local]
            self.hidden_nodes = needed([*self.nodes, last], [*storing, last.result])
        self.weights = list(dict.fromkeys(each for node in self.nodes for each in node.weights))

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.weights)

    def multiplied(self, with_head: bool = True) -> Iterator[Any]:
        """The weights of each product that a token goes through."""
        for node in self.nodes:
            if not isinstance(node, Embedding) and (with_head or node is not self.head):
                yield from node.weights

    def specs(self, options: Options, hidden: bool = True) -> list[Spec]:
        """Every kernel, with those of the final hidden states if `hidden`."""
        nodes = [*self.nodes, *self.hidden_nodes[-1:] * hidden, WantedRows({}, ())]
        return list(dict.fromkeys(spec for node in nodes for spec in node.specs(options)))

    def pack(self, progress: bool, any_order: bool) -> None:
        # Largest first: each is held twice for a moment, which then adds nothing to the peak.
        with Progress("Loading", len(self.weights), enabled=progress) as bar:
            for each in sorted(self.weights, key=lambda each: -each.size):
                each.pack(any_order)
                bar.advance()


def _long_after(nodes: Sequence[Node]) -> int:
    """A step has one switch, which it passes to the kernels within each position."""
    lengths = {node.rotary.long_after for node in nodes if isinstance(node, Rotation)} - {0}
    if len(lengths) > 1:
        raise ValueError(f"Decoder does not handle longrope after each of {sorted(lengths)} tokens")
    if lengths and any(isinstance(node, Embedding) and node.by_position for node in nodes):
        raise ValueError("Decoder does not handle longrope beside `embed_positions`")
    return max(lengths, default=0)
