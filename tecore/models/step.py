"""One step of a model, from tokens to results, recorded as a program that is one native call."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tecore.api.program import Program
from tecore.models.graph import Buffer, Node, Value, readers
from tecore.models.nodes.rows import Copy, WantedRows
from tecore.models.rotary import Rotary
from tecore.models.states.protocol import Pool, State
from tecore.runtime import arrays

MAX_TOKENS = 512  # in one step, which bounds its buffers
_MOVED_AT_ONCE = 32  # elements; a row that `WantedRows` moves is padded to a multiple


class Request(NamedTuple):
    """One sequence's share of a step. The results of its last `wanted` tokens are returned."""

    tokens: Sequence[int]
    start: int  # the position of the first
    wanted: int
    states: Sequence[State]  # one for each pool, with room for these tokens
    variant: int  # of the rotary angles


def for_wanted_rows(nodes: Sequence[Node]) -> tuple[list[Node], set[Buffer]]:
    """Nodes that leave out unwanted rows once no later token needs them, and their buffers."""
    if not nodes[-1].is_row_local:
        nodes = [*nodes, Copy.of([nodes[-1].result])]
    read_by, tail = readers(nodes), list[Node]()
    for node in reversed(nodes):
        if node.is_row_local and all(x in tail for each in node.outputs for x in read_by[each]):
            tail.insert(0, node)
    short = {buffer for node in tail for buffer in node.outputs}
    crossing = (x.buffer for node in tail for x in node.inputs.values() if x.buffer not in short)
    places = {each: Buffer(each.width, each.dtype).whole for each in crossing}
    gathers = [WantedRows({"x": old.whole}, (new.buffer,)) for old, new in places.items()]
    moved = [copy.copy(node) for node in tail]
    for node in moved:
        node.follow(places)
    body = [node for node in nodes if short.isdisjoint(node.outputs)]
    return [*body, *gathers, *moved], short | {each.buffer for each in places.values()}


class Step:
    """It holds the pools' present arrays, and serves sequences of up to `length` tokens.

    Rows are in the order of their requests and tokens. With two `variants` of the angles, position
    p is given to the kernels as 2p or 2p + 1.
    """

    def __init__(
        self, nodes: Sequence[Node], pools: Sequence[Pool], length: int, variants: int = 1
    ) -> None:
        self.length, self.variants = length, variants
        self.program = Program()
        self.tokens = self.indices("tokens", "int64")
        self.positions = self.indices("tokens", "int64")
        self.moves = self.indices("moves", "int32", 2)  # of wanted rows, from and to
        self.lengths = self.indices("requests", "int32")  # of each sequence, with its new tokens
        self.starts = self.program.varying("bounds", np.zeros(MAX_TOKENS + 1, np.int32))
        # The same for the wanted tokens alone, where a layer only reads an earlier one's cache.
        self.wanted_positions = self.indices("wanted", "int64")
        self.wanted_starts = self.program.varying("bounds", np.zeros(MAX_TOKENS + 1, np.int32))
        self._places_wanted = False
        self._capacities = {slots: slots.capacity for pool in pools for slots in pool.slots}
        self.feeds = {pool: pool.feed(self) for pool in pools}
        self._angles: dict[Rotary, np.ndarray] = {}
        self._views: dict[tuple[int, int, str], np.ndarray] = {}
        self._record(nodes)

    def serves(self, length: int) -> bool:
        is_current = all(each.capacity == held for each, held in self._capacities.items())
        return is_current and length <= self.length

    def run(self, requests: Sequence[Request], out: np.ndarray) -> None:
        """`out` has a row for each wanted token."""
        row = done = 0
        variants, moves = self.variants, list[tuple[int, int]]()
        for nth, (tokens, start, wanted, states, variant) in enumerate(requests):
            rows, stop = slice(row, row + len(tokens)), start + len(tokens)
            row = rows.stop
            self.tokens[rows] = tokens
            self.positions[rows] = range(start * variants + variant, stop * variants, variants)
            if wanted and row > done + wanted:
                moves += zip(range(row - wanted, row), range(done, done + wanted), strict=True)
            if self._places_wanted:
                self.wanted_positions[done : done + wanted] = self.positions[row - wanted : row]
                self.wanted_starts[nth + 1] = done + wanted
            done += wanted
            self.starts[nth + 1], self.lengths[nth] = row, stop
            for feed, state in zip(self.feeds.values(), states, strict=True):
                feed.fill(nth, rows, state, start, stop)
        count = len(requests)
        if moves:
            self.moves[: len(moves)] = moves
        extents = {"tokens": row, "requests": count, "bounds": count + 1, "wanted": done}
        self.program.run(**extents, logits=out, moves=len(moves))

    # For nodes and feeds, while the step is recorded.

    def indices(self, extent: str, dtype: str, *shape: int) -> np.ndarray:
        """An array to fill before each run, with a row for each of "tokens" or "requests"."""
        return self.program.varying(extent, np.zeros((MAX_TOKENS, *shape), dtype))

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """For the rows of the node being recorded: their positions, and each request's first."""
        if self._writing not in self._short:
            return self.positions, self.starts
        self._places_wanted = True
        return self.wanted_positions, self.wanted_starts

    def feed(self, pool: Pool) -> Any:
        """The pool's own kind of `Feed`."""
        return self.feeds[pool]

    def angles(self, rotary: Rotary) -> np.ndarray:
        if rotary not in self._angles:
            self._angles[rotary] = rotary.table(self.length, self.variants)
        return self._angles[rotary]

    def rows(self, value: Value, heads: int = 1) -> np.ndarray:
        """A value's array: [tokens, width], or with several heads [tokens, heads, size]."""
        memory, extent = self.memory[value.buffer], self._extent(value.buffer)
        if (key := (id(memory), value.buffer.width, extent)) not in self._views:
            self._views[key] = self.program.varying(extent, memory[:, : value.buffer.width])
        view = self._views[key]
        view = view if value.is_whole else view[:, value.start : value.stop]
        return view if heads == 1 else view.reshape(MAX_TOKENS, heads, -1)

    def for_each_row(self, constant: np.ndarray) -> np.ndarray:
        """A weight of [heads, size], repeated for each row of the node that is being recorded."""
        repeated = np.broadcast_to(constant, (MAX_TOKENS, *constant.shape))
        return self.program.varying(
            "wanted" if self._writing in self._short else "tokens", repeated
        )

    def _extent(self, buffer: Buffer) -> str:
        if buffer is self._result:
            return "logits"
        return "wanted" if buffer in self._short else "tokens"

    def _record(self, whole: Sequence[Node]) -> None:
        nodes, self._short = for_wanted_rows(whole)
        self._result, self.memory = nodes[-1].outputs[0], _allocate(nodes)
        for node in nodes:
            self._writing = node.outputs[0]
            node.record(self)


def _allocate(nodes: Sequence[Node]) -> dict[Buffer, np.ndarray]:
    """Memory for each buffer. Once nothing reads a buffer any more, a later one gets its memory."""
    last_reader = {each.buffer: node for node in nodes for each in node.inputs.values()}
    padded = {node.outputs[0] for node in nodes if isinstance(node, WantedRows)}
    for node in reversed(nodes):
        if node.outputs[0] in padded and node.reusable in node.inputs:
            padded.add(node.inputs[node.reusable].buffer)
    # Each run gives its own array for the result, so this one is never touched.
    result = nodes[-1].outputs[0]
    memory = {result: np.empty((MAX_TOKENS, result.width), np.float32)}
    spare: defaultdict[tuple[int, str], list[np.ndarray]] = defaultdict(list)
    for node in nodes:
        read = [each.buffer for each in node.inputs.values()]
        ending = [each for each in dict.fromkeys(read) if last_reader[each] is node]
        reused = node.inputs.get(node.reusable)
        is_free = reused and reused.buffer in ending and read.count(reused.buffer) == 1
        if reused and is_free and reused.is_whole and node.outputs[0] is not result:
            memory[node.outputs[0]] = memory[reused.buffer]
            ending.remove(reused.buffer)
        for buffer in (each for each in node.outputs if each not in memory):
            width = buffer.width + -buffer.width % _MOVED_AT_ONCE * (buffer in padded)
            free, shape = spare[width, buffer.dtype], (MAX_TOKENS, width)
            memory[buffer] = free.pop() if free else arrays.aligned_zeros(shape, buffer.dtype)
        for buffer in (*ending, *(each for each in node.outputs if each not in last_reader)):
            spare[memory[buffer].shape[1], buffer.dtype].append(memory[buffer])
    return memory
