"""A score function inside attention: its sweep over a row's keys, its mask, and its reads.

Lanes run past the keys that a row sees, so no load trusts its index. The call is refused beforehand
if an index is outside its array where it counts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

from tvm import te, tirx

from tecore import ir
from tecore.catalog import attention as maths
from tecore.catalog import scoring
from tecore.catalog.elementary import f32
from tecore.catalog.graph import Read
from tecore.catalog.scoring import TracedScore
from tecore.intrinsics import VectorUnit
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Arguments, Operand, Parameter, Scalar
from tecore.ir.views import View
from tecore.schedules.attention.plan import BatchEntry
from tecore.schedules.attention.space import TILE_KEYS
from tecore.schedules.rowwise.reading import OPERATIONS, Gathered
from tecore.schedules.rowwise.stages import Bindings, Stages
from tecore.schedules.rowwise.sweeps import RowSchedule, Source

_MOST_KEYS = TILE_KEYS[-1]  # in one sweep
_MAX_LENGTH = (1 << 31) - 1


class Keys(NamedTuple):
    """One sweep: a head and a query, and `count` keys, which are whole chunks, from `first`."""

    head: Expr
    query: Expr
    first: Expr
    count: Expr


def parameters(traced: TracedScore) -> list[Parameter]:
    forms = {form.name: form for form in traced.forms}

    def parameter(argument: str) -> Parameter:
        name = scoring.parameter_name(argument)
        if argument not in forms:
            return Scalar(name, "float32")
        _, dtype, rank = forms[argument]
        shape = tuple(f"{name}_length{axis}" for axis in range(rank))
        return Operand(name, "uint8" if dtype == "bool" else dtype, shape)

    return [parameter(each.name) for each in traced.arguments]


@dataclass(frozen=True, eq=False)
class ScoreFunction:
    """A traced function, and the kernel's value for each of its arguments."""

    unit: VectorUnit
    traced: TracedScore
    given: Mapping[str, View | Expr]

    def apply(self, keys: Keys, scores: Pointer, scale: Expr) -> None:
        """Scale a row's scores and pass them through the function, in place."""
        stages = self._stages(keys)
        stages.bind_scores(maths.scaled(stages.schedule.input(scores, "scores"), scale))
        stages.schedule.output(stages.row(self.traced.value), scores)
        stages.schedule.run()

    def unmasked(self, keys: Keys) -> tuple[Expr, Expr]:
        """The least range of the keys, counted from their first, that holds all unmasked ones."""
        stages, mask = self._stages(keys), self.traced.mask
        assert mask is not None
        masked, none = stages.row(mask), f32(ir.let(keys.count.astype("int32")))

        def where_shown(otherwise: Expr, k: Expr) -> Expr:
            return tirx.Select(masked[k], otherwise, f32(k.astype("int32")))

        first = stages.reduced(te.min, partial(where_shown, ir.let(none)))
        last = stages.reduced(te.max, partial(where_shown, f32(-1.0)))
        low, high = stages.schedule.run(first, last)
        return ir.let(ir.index(low)), ir.let(ir.index(high) + 1)

    @property
    def masks_by_head(self) -> bool:
        return self.traced.mask is not None and self.traced.reads_head(self.traced.mask)

    def check_lengths(self, call: Arguments) -> None:
        for name, _, rank in self.traced.forms:
            view = self.given[name]
            for length in map(view.length, range(rank)):
                message = f"{view.name} has a dimension of {{}}; the limit is {_MAX_LENGTH}"
                call.require(length <= _MAX_LENGTH, message, length)

    def check_reads(self, call: Arguments, request: BatchEntry) -> None:
        """Refuse an index outside its array, for any head and query and a key that it sees."""
        for read in self.traced.graph.reads:
            nodes = [read.at] if read.guard is None else [read.at, read.guard]
            heads = call["heads"] if self.traced.reads_head(*nodes) else 1
            with ir.loop(request.queries) as query, ir.loop(heads) as head:
                low, high = request.visible(query, query)
                if not any(self.traced.graph.varies[each] for each in nodes):
                    high = low + 1
                with ir.loop(low, high, _MOST_KEYS) as first:
                    count = ir.let(tirx.min(high - first, _MOST_KEYS))
                    self._check_read(call, read, Keys(head, request.position(query), first, count))

    def _check_read(self, call: Arguments, read: Read, keys: Keys) -> None:
        whole = keys._replace(count=ir.let(ir.round_up(keys.count, self.unit.chunk)))
        stages, count = self._stages(whole), ir.let(keys.count.astype("int32"))
        length, index = stages.evaluated(read.length), stages.row(read.at)
        guard = None if read.guard is None else stages.row(read.guard)

        def stray(k: Expr) -> Expr:
            outside = tirx.any(index[k] < 0, index[k] >= length.astype(index.dtype))
            counts = tirx.all(k.astype("int32") < count, True if guard is None else guard[k])
            return tirx.Select(tirx.all(outside, counts), f32(index[k]), f32(-math.inf))

        (worst,) = stages.schedule.run(stages.reduced(te.max, stray))
        axis = self.traced.graph.nodes[read.length].text.rpartition("#")[2]
        message = (
            f"{self.given[read.what].name} is read at index {{}} of dimension {axis}, "
            "whose length is {}, for head {} and the query at position {}"
        )
        call.require(worst <= -math.inf, message, worst, length, keys.head, keys.query)

    def _stages(self, keys: Keys) -> _ScoreStages:
        integers = {scoring.HEAD: keys.head, scoring.QUERY: keys.query}
        for name, _, rank in self.traced.forms:
            lengths = map(self.given[name].length, range(rank))
            integers |= {scoring.length_name(name, n): each for n, each in enumerate(lengths)}
        values = {name: ir.let(ir.index(each).astype("int32")) for name, each in integers.items()}
        first = ir.let(ir.index(keys.first).astype("int32"))
        bindings = Bindings(self.traced.graph, keys.count, {**self.given, **values}, first)
        return _ScoreStages(bindings, self.unit)


class _ScoreStages(Stages):
    """The nodes of a score function over one sweep, whose length the bindings call `hidden`."""

    def __init__(self, bindings: Bindings, unit: VectorUnit) -> None:
        self.schedule = RowSchedule(unit, bindings.hidden, multiple=unit.chunk)
        super().__init__(bindings, self.schedule, extent=0)
        self._sources: dict[int, Any] = {}

    def bind_scores(self, scores: te.Tensor) -> None:
        self._scores = scores

    def reduced(self, reducer: Callable[..., Expr], term: Callable[[Expr], Expr]) -> te.Tensor:
        k = te.reduce_axis((0, self.schedule.length), "k")
        return te.compute((), lambda: reducer(term(k.var), axis=k), "extreme")

    def evaluated(self, node: int) -> Expr:
        """A node that does not depend on the key, ahead of the sweep."""
        stages = _ScoreStages(self._bound, self.schedule.unit)
        return stages.schedule.run(stages.scalar(node))[0]

    def _leaf(self, kind: str, dtype: str, text: str, j: Expr) -> Expr:
        return super()._leaf(kind, dtype, text, j.astype("int32") if kind == "position" else j)

    def _expression(self, number: int, j: Expr) -> Expr:
        kind, dtype, inputs, _ = self._graph.nodes[number]
        if kind != "to_integer":
            return super()._expression(number, j)
        value = self._value(inputs[0], j)
        if self._graph.nodes[inputs[0]].dtype == "float32":  # LLVM's overflow is undefined
            limit = 2.0 ** (8 * ir.ITEM_BYTES[dtype] - 1) * (1 - 2.0**-24)
            value = tirx.Min(tirx.Max(value, f32(-limit)), f32(limit))
        return value.astype(dtype)

    def _load(self, number: int, j: Expr) -> Expr:
        _, dtype, indices, name = self._graph.nodes[number]
        if name == scoring.SCORE:
            return self._scores(j)
        varies = self._graph.varies[number]
        if number not in self._sources:
            source = self._source(cast(View, self._bound.values[name]), indices)
            if varies:
                self._sources[number] = self.schedule.input(source, name)
            else:
                raw, is_half = source.load(0, 1), source.dtype in ("bfloat16", "float16")
                value = self.schedule.unit.widen(raw, source.dtype) if is_half else raw
                self._sources[number] = ir.let(value)
        found = self._sources[number]
        return (found(j) if varies else found).astype(dtype)

    def _source(self, view: View, indices: Sequence[int]) -> Source:
        """An array's elements along the keys."""
        varies, start = self._graph.varies, view.data
        stride = self._graph.stride(indices[-1])
        in_line = stride is not None and not any(varies[each] for each in indices[:-1])
        present = view.count > 0
        for axis, node in enumerate(indices[:-1] if in_line else indices):
            if not varies[node]:
                start += _within(self.evaluated(node), view.length(axis)) * view.stride(axis)
        if not in_line:
            return self._gathered(view, start.fixed(), indices)
        first, length = ir.opaque(self._at_first(indices[-1])), view.length(len(indices) - 1)
        length = ir.let(ir.select(present, length, 0))
        return Gathered(start.fixed(), length, lambda offset: first + stride * offset, stride)

    def _at_first(self, number: int) -> Expr:
        """An index that moves in even strides, at the sweep's first key."""
        kind, _, inputs, _ = self._graph.nodes[number]
        if kind == "position":
            return self._bound.first
        if not self._graph.varies[number]:
            return self.evaluated(number)
        return ir.let(OPERATIONS[kind](*map(self._at_first, inputs)))

    def _gathered(self, view: View, start: Pointer, indices: Sequence[int]) -> Pointer:
        """One sweep works out the indices, and then their elements are copied one by one."""
        stages, steps = _ScoreStages(self._bound, self.schedule.unit), []
        for axis, node in enumerate(indices):
            if self._graph.varies[node]:
                row = ir.stack(self._graph.nodes[node].dtype, _MOST_KEYS)
                stages.schedule.output(stages.row(node), row)
                stride = 1 if axis == len(indices) - 1 else view.stride(axis)
                steps.append((row, view.length(axis), stride))
        stages.schedule.run()
        elements = ir.stack(view.dtype, _MOST_KEYS)
        with ir.when(view.count > 0), ir.loop(self.schedule.length) as key:
            offset = sum(_within(row[key], length) * stride for row, length, stride in steps)
            elements.store(key, start[offset])
        return elements


def _within(index: Expr, length: Expr) -> Expr:
    """The index, or the last if it is outside."""
    wide, last = (ir.index(each).astype("uint64") for each in (index, length - 1))
    return ir.let(ir.index(tirx.min(wide, last)))
