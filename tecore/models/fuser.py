"""The fuser: from the nodes of a trace to the few kernels of a step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from tecore.catalog.experts import GATES
from tecore.models.graph import Buffer, Node, Value, needed, readers, writers
from tecore.models.nodes.attention import Attention, Rotation
from tecore.models.nodes.products import ExpertSum, Product
from tecore.models.nodes.rows import Copy, Rowwise
from tecore.models.projections import Projection

Kind = TypeVar("Kind", bound=Node)
_COMMUTATIVE = "add_residual", "multiply"
_NORM_KEYWORDS = {"q": "query_norm", "k": "key_norm", "v": "value_norm"}


def fuse(nodes: Sequence[Node], result: Value, head: Node | None) -> list[Node]:
    """Nodes that compute the same `result`. The last one writes it, as a whole buffer.

    The given nodes are used up. `head` stays a product of its own.
    """
    last = Copy.of([result])
    fused = needed([*nodes, last], [last.result])
    join_products = partial(_join_products, apart=head)
    for rewrite in _merge_neighbours, join_products, _fuse_prologues, _fuse_epilogues:
        fused = needed(rewrite(fused), [last.result])
    (result,) = last.inputs.values()
    return fused[:-1] if result == fused[-2].result else fused


class _Uses:
    """Who writes and who reads each buffer."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.writers, self.readers = writers(nodes), readers(nodes)

    def private(self, value: Value, kind: type[Kind]) -> Kind | None:
        """The node that makes just this value, for one reader, if it is of that kind."""
        node = self.writers[value.buffer]
        is_private = value == node.result and len(self.readers[value.buffer]) == 1
        return node if is_private and isinstance(node, kind) else None

    def op(self, value: Value, heads: int, *names: str) -> Rowwise | None:
        node = self.private(value, Rowwise)
        return node if node and node.heads == heads and node.built_in in names else None

    def product_input(self, value: Value) -> Value | None:
        node = self.writers[value.buffer]
        return node.inputs["x"] if isinstance(node, Product) else None


def _merge_neighbours(nodes: Sequence[Node]) -> list[Node]:
    """Where one kernel does the work of a node and of those just before it, use that."""
    uses, merged = _Uses(nodes), list[Node]()
    for node in nodes:
        if isinstance(node, Attention):
            merged += _merge_into_attention(node, uses)
        elif isinstance(node, Rowwise) and node.built_in in _MERGERS and len(node.inputs) == 2:
            a, b = node.inputs.values()
            merge = _MERGERS[node.built_in]
            found = merge(b, a, node.heads, uses) or merge(a, b, node.heads, uses) or [node]
            found[-1].outputs = node.outputs
            uses.writers[node.outputs[0]] = found[-1]
            merged += found
        else:
            merged.append(node)
    return merged


def _merge_sum(term: Value, residual: Value, heads: int, uses: _Uses) -> list[Node]:
    names = {"plain_rms_norm": "add_rms_norm", "scale": "add_scaled"}
    if (before := uses.op(term, heads, *names)) is None:
        return []
    arguments = before.inputs | before.constants | {"residual": residual}
    return [Rowwise.of(names[before.built_in], term.width, heads, **arguments)]


def _merge_gate(gate: Value, other: Value, heads: int, uses: _Uses) -> list[Node]:
    if sigmoid := uses.op(gate, heads, "sigmoid"):
        return [Rowwise.of("sigmoid_gate", gate.width, x=other, gate=sigmoid.inputs["x"])]
    if (activation := uses.op(gate, heads, "silu", "gelu", "gelu_tanh")) is None:
        return []
    # A gated activation reads both from one row, which costs nothing if one product writes them.
    halves = activation.inputs["x"], other
    first, second = map(uses.product_input, halves)
    if first is None or first != second:
        return []
    both = Copy.of(halves)
    return [both, Rowwise.of(GATES[activation.built_in], gate.width, x=both.result)]


_MERGERS: dict[str, Callable[[Value, Value, int, _Uses], list[Node]]] = {
    "add_residual": _merge_sum,
    "multiply": _merge_gate,
}


def _merge_into_attention(node: Attention, uses: _Uses) -> list[Node]:
    """The cache's write also normalises each head of q, k and v, and turns those of q and k."""
    if node.latent or node.value_dim != node.head_dim:
        return [node]
    values, factor = dict(node.inputs), {}
    if (scaled := uses.op(values["q"], 1, "scale_row")) and len(scaled.inputs) == 2:
        values["q"], factor = scaled.inputs["x"], {"factor": scaled.inputs["factor"]}
    heads = {"q": node.heads, "k": node.kv_heads, "v": node.kv_heads}
    _take_rotations(node, values, heads, uses)
    _take_norms(node, values, heads, uses)
    if not node.writing:
        return [node]
    if "v" in values and values["v"] == values["k"]:
        node.writing["keys_as_values"] = True
        del values["v"]
    qkv = Copy.of(values.values(), is_overwritten=True)
    node.inputs = {"qkv": qkv.result, **factor}
    return [qkv, node]


def _take_rotations(
    node: Attention, values: dict[str, Value], heads: Mapping[str, int], uses: _Uses
) -> None:
    """If q and k turn alike, `values` is left with what they were before."""
    names = values.keys() - {"v"}
    found = {x: uses.private(values[x], Rotation) for x in names}
    rotations = {name: x for name, x in found.items() if x and x.heads == heads[name]}
    kinds = {(each.rotary, each.interleaved) for each in rotations.values()}
    if rotations.keys() == names and len(kinds) == 1:
        node.rotary, interleaved = kinds.pop()
        node.writing["neox"] = not interleaved
        values.update({name: each.inputs["x"] for name, each in rotations.items()})


def _take_norms(
    node: Attention, values: dict[str, Value], heads: Mapping[str, int], uses: _Uses
) -> None:
    """The write has one epsilon, and no weight for v."""
    for name, value in values.items():
        norm = uses.op(value, heads[name], "plain_rms_norm")
        if not norm or np.ndim(weight := norm.constants.get("weight", 0)) != 1:
            continue
        if name == "v" and np.any(weight != 1):
            continue
        if node.writing.setdefault("epsilon", norm.constants["eps"]) == norm.constants["eps"]:
            node.writing[_NORM_KEYWORDS[name]] = name == "v" or weight
            values[name] = norm.inputs["x"]


def _join_products(nodes: Sequence[Node], apart: Node | None) -> list[Node]:
    """Products of one input become one, in an order that makes copies of their results needless."""
    copied = [x.buffer for node in nodes if isinstance(node, Copy) for x in node.inputs.values()]
    rank = {buffer: nth for nth, buffer in enumerate(dict.fromkeys(copied))}
    groups: dict[Value, list[Product]] = {}
    for node in nodes:
        if isinstance(node, Product) and node is not apart:
            groups.setdefault(node.inputs["x"], []).append(node)
    places: dict[Buffer, Value] = {}
    for group in (each for each in groups.values() if len(each) > 1):
        ordered = sorted(group, key=lambda each: rank.get(each.outputs[0], len(rank)))
        projection = Projection.joined([each.projection for each in ordered])
        joined, start = Buffer(projection.shape[0]), 0
        for each in ordered:
            places[each.outputs[0]] = Value(joined, start, each.result.width)
            start += each.result.width
        group[0].projection, group[0].outputs = projection, (joined,)
    for node in nodes:
        node.follow(places)
    return _skip_copies(needed(nodes, [nodes[-1].result]))


def _skip_copies(nodes: Sequence[Node]) -> list[Node]:
    """A copy of columns that lie side by side already is a view of them."""
    read_by, places = readers(nodes), dict[Buffer, Value]()
    viewed: set[Buffer] = set()
    for node in nodes:
        node.follow(places)
        if not isinstance(node, Copy) or node.heads > 1:
            continue
        first, *others = parts = list(node.inputs.values())
        pairs = zip(parts, others, strict=False)
        if not all(a.buffer is b.buffer and a.stop == b.start for a, b in pairs):
            continue
        rivals = (x for r in read_by[first.buffer] if r is not node for x in r.inputs.values())
        if node.is_overwritten and (first.buffer in viewed or any(map(first.overlaps, rivals))):
            continue
        places[node.outputs[0]] = first.columns(0, node.result.width)
        viewed.add(first.buffer)
    return list(nodes)


def _fuse_prologues(nodes: Sequence[Node]) -> list[Node]:
    uses = _Uses(nodes)
    for node in nodes:
        if not isinstance(node, Product):
            continue
        before = uses.private(node.inputs["x"], Rowwise)
        if before and before.op.ratio and node.can_take(before):
            node.take_prologue(before)
    return list(nodes)


def _fuse_epilogues(nodes: Sequence[Node]) -> list[Node]:
    """A product that takes an epilogue runs in its place, where all its inputs are ready."""
    uses, hosts = _Uses(nodes), dict[Node, Node]()
    order = {node: nth for nth, node in enumerate(nodes)}
    for op in nodes:
        if not (isinstance(op, Rowwise) and op.op.elementwise):
            continue
        if op.built_in in _COMMUTATIVE and len(op.inputs) == 2:
            values = sorted(op.inputs.values(), key=lambda x: -order[uses.writers[x.buffer]])
            op.inputs = dict(zip(op.op._names, values, strict=True))
        host = uses.private(op.inputs[op.first], Node)  # type: ignore[type-abstract]
        if isinstance(host, Product) and host.can_take(op) and len(host.projection.matrices) == 1:
            host.take_epilogue(op)
            hosts[op] = host
        elif isinstance(host, ExpertSum) and op.built_in == "add_residual" and not op.constants:
            host.inputs["residual"] = op.inputs["residual"]
            host.outputs = op.outputs[0], *host.outputs[1:]
            hosts[op] = host
    moved = set(hosts.values())
    return [hosts.get(node, node) for node in nodes if node not in moved]
