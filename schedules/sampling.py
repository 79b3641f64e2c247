"""Drawing a token from each row of logits, and scoring a given one.

Nothing is sorted. Top-k is a cutoff that is found by bisection, and top-p is checked after a draw.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tvm import te, tirx

from tecore import ir
from tecore.catalog import experts
from tecore.catalog import sampling as maths
from tecore.catalog.elementary import LOG2_E
from tecore.catalog.spec import MAX_FEATURES
from tecore.intrinsics import VectorUnit
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Arguments, Operand, Scalar
from tecore.schedules.context import Context
from tecore.schedules.rowwise.sweeps import RowSchedule

_GRAIN = 1 << 15  # logits worth a thread
_FEW = 256  # once only one value in this many is in doubt, bisection goes on with those alone
_COLDEST, _HOTTEST = 1e-30, 1e30  # temperatures whose reciprocals float32 holds with room to spare
_TINY = 2.0**-126
_UNIFORMS = 2.0**31  # how many values a token's hash takes


@dataclass(frozen=True, eq=False)
class _Row:
    unit: VectorUnit
    values: Pointer
    length: Expr

    def schedule(self, unroll: int = 2) -> RowSchedule:
        return RowSchedule(self.unit, self.length, unroll=unroll, compact=True)

    def reduced(self, definition: Callable[..., te.Tensor], *arguments: Expr) -> Expr:
        schedule = self.schedule()
        (result,) = schedule.run(definition(schedule.input(self.values), *arguments))
        return result

    @contextmanager
    def each_where(self, *tests: Callable[[Expr, Expr], Expr]) -> Iterator[Expr]:
        """The places of the few values that pass every `test(values, their place)`, in order.

        The row must be readable up to a whole chunk.
        """
        chunk = self.unit.chunk
        with ir.loop(0, self.length, chunk) as start, ExitStack() as nested:
            values, masks = self.values.load(start, chunk), []
            for test in tests:
                masks.append(test(values, start))
                some = ir.llvm("vector.reduce.or", "bool", functools.reduce(tirx.And, masks))
                nested.enter_context(ir.when(some, rare=test is tests[-1]))
            with ir.loop(start, tirx.min(start + chunk, self.length)) as at:
                with ir.when(tirx.all(*(test(self.values[at], at) for test in tests))):
                    yield at


def _like(value: Expr, model: Expr) -> Expr:
    return ir.splat(value, ir.lanes_of(model))


def _kth_largest(row: _Row, spare: Pointer, peak: Expr, k: Expr) -> Expr:
    """Or the least finite value, if there are fewer than k. It may fill `spare`."""
    address, length = ir.Cell(row.values.address), ir.Cell(row.length)
    # It lies from `low` to just below `high`. The counts are of the values in play from there up.
    low, from_low = ir.Cell(row.reduced(maths.least_finite, peak)), ir.Cell(_float(row.length))
    high, from_high = ir.Cell(peak + tirx.abs(peak) * 2.0**-22 + _TINY), ir.Cell(0.0)
    wanted = ir.Cell(_float(k))
    middle = low.live * 0.5 + high.live * 0.5
    with ir.repeat_while(tirx.all(low.live < middle, middle < high.live)):
        in_play = _Row(row.unit, Pointer(address.get(), "float32"), length.get())
        half = ir.let(middle)
        pivots = [ir.let(each * 0.5 + half * 0.5) for each in (low.live, high.live)] + [half]
        schedule = in_play.schedule(unroll=1)
        values = schedule.input(in_play.values)
        counts = schedule.run(*(maths.count_from(values, pivot) for pivot in pivots))
        for pivot, count in zip(pivots, counts, strict=True):
            with ir.when(tirx.all(count >= wanted.live, pivot > low.live)):
                low.set(pivot)
                from_low.set(count)
            with ir.when(tirx.all(count < wanted.live, pivot < high.live)):
                high.set(pivot)
                from_high.set(count)
        with ir.when((from_low.live - from_high.live) * _FEW < _float(in_play.length)):
            first, last = low.get(), high.get()
            length.set(0)
            with in_play.each_where(
                lambda x, _: tirx.And(x >= _like(first, x), x < _like(last, x))
            ) as at:
                spare[length.get()] = in_play.values[at]
                length.add(1)
            address.set(spare.address)
            for cell in wanted, from_low, from_high:
                cell.set(cell.live - from_high.live)
    return low.get()


def _float(count: Expr) -> Expr:
    return count.astype("float32")


def _mixed(word: Expr) -> Expr:
    """SplitMix64's output function."""
    word = word.astype("uint64")
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        word = ir.let((word ^ word >> _uint64(shift)) * _uint64(multiplier))
    return ir.let(word ^ word >> _uint64(31))


def _uint64(value: int) -> Expr:
    return tirx.const(value, "uint64")


def _uniforms(key: Expr, first: Expr, lanes: int) -> Expr:
    """For each token from `first`, a whole number below `_UNIFORMS` as a float."""

    def word(value: int) -> Expr:
        return ir.splat(value, lanes, "uint32")

    low, high = (ir.splat(half.astype("uint32"), lanes) for half in (key, key >> _uint64(32)))
    start = ir.splat(first.astype("uint32") * tirx.const(0x9E3779B9, "uint32"), lanes)
    steps = ir.concat([tirx.const(lane * 0x9E3779B9 % 2**32, "uint32") for lane in range(lanes)])
    bits = ir.let(start + ir.let(steps + low))
    bits = ir.let((bits ^ bits >> word(16)) * word(0x7FEB352D) ^ high)
    bits = ir.let((bits ^ bits >> word(15)) * word(0x846CA68B))
    return ir.let(ir.bits(bits >> word(1), "int32").astype(ir.vector_of("float32", lanes)))


def _race(weights: _Row, cutoff: Expr, key: Expr) -> Expr:
    """Of the tokens with a weight from `cutoff` up, the one with the least waiting time over it."""
    winner, record = ir.Cell(maths.NO_TOKEN), ir.Cell(1e30)  # in units of 1 / _UNIFORMS

    def may_lead(weight: Expr, at: Expr) -> Expr:
        # A waiting time is at least its uniform, so few tokens need a logarithm.
        return _uniforms(key, at, ir.lanes_of(weight)) < weight * _like(record.get(), weight)

    with weights.each_where(lambda x, _: x >= _like(cutoff, x), may_lead) as at:
        uniform = ir.let((_uniforms(key, at, 1) + 0.5) / _UNIFORMS)
        (waiting,) = weights.schedule().run(maths.waiting_time(uniform))
        time = ir.let(waiting * _UNIFORMS / weights.values[at])
        with ir.when(time < record.get()):
            winner.set(at)
            record.set(time)
    return winner.get()


def _penalised(row: _Row, logits: Pointer, call: Arguments) -> Expr:
    """Copy the logits into `row`, the history's lowered. Returns how many are not NaN."""
    schedule = row.schedule()
    given = schedule.input(logits)
    schedule.output(te.compute(given.shape, lambda j: given[j], "copy"), row.values)
    (numbers,) = schedule.run(maths.count_from(given, ir.as_expr(-math.inf)))
    with ir.loop(call.history.count) as nth:
        token, penalty = ir.index(call.history.data[nth]), call.repetition_penalty
        logit = logits[token]
        row.values[token] = ir.select(logit > 0.0, logit / penalty, logit * penalty)
    return numbers


def _first_at(row: _Row, peak: Expr) -> Expr:
    first = ir.Cell(row.length)
    with row.each_where(lambda x, _: x >= _like(peak, x)) as at:
        first.set(tirx.min(first.live, at))
    return first.get()


def _drawn(row: _Row, spare: Pointer, peak: Expr, key: Expr, call: Arguments) -> Expr:
    """It turns the row's logits into weights."""
    least_logit = ir.Cell(-math.inf)
    with ir.when(tirx.all(call.top_k > 0, call.top_k < row.length)):
        least_logit.set(_kth_largest(row, spare, peak, call.top_k))
    schedule = row.schedule()
    factor = ir.let(LOG2_E / ir.clamp(call.temperature, _COLDEST, _HOTTEST))
    weights = maths.weights(schedule.input(row.values), peak, factor, least_logit.get())
    schedule.output(weights, row.values)
    (total,) = schedule.run(experts.total(weights))

    # A winner is in the nucleus unless heavier tokens fill it. If they do, those race again.
    nucleus = ir.let(tirx.max(call.top_p * total, 1.0))  # the peak's weight, 1, is always in it
    cutoff = ir.Cell(ir.select(nucleus > 1.0, tirx.max(call.min_p, _TINY), 1.0))
    winner, is_open = ir.Cell(maths.NO_TOKEN), ir.Cell(True)
    with ir.repeat_while(is_open.live):
        winner.set(_race(row, cutoff.get(), key))
        is_open.set(False)
        with ir.when(call.top_p < 1.0):
            next_float = ir.bits(row.values[winner.get()], "int32") + tirx.const(1, "int32")
            cutoff.set(ir.bits(next_float, "float32"))
            is_open.set(row.reduced(maths.total_from, cutoff.get()) >= nucleus)
    return winner.get()


def _require_ids(call: Arguments, name: str) -> None:
    ids, count = getattr(call, name), call["vocabulary"]
    message = f"logits has {{}} columns; wanted 1 to {MAX_FEATURES}"
    call.require(tirx.all(count > 0, count <= MAX_FEATURES), message, count)
    with ir.loop(ids.count) as nth:
        token = ir.index(ids.data[nth])
        message = f"{name} holds {{}}; wanted ids from 0 to {{}}"
        call.require(tirx.all(token >= 0, token < count), message, token, count - 1)


def _tasks(call: Arguments) -> Expr:
    rows = call["rows"]
    return ir.let(ir.clamp(rows * call["vocabulary"] // _GRAIN, 1, tirx.min(rows, call.threads)))


def sample(context: Context) -> None:
    """Row r is drawn at `position` + r. A `top_k` of 0 keeps every token."""
    context.micro_kernel = f"{context.target.name}-vector"
    with context.entry(
        Operand("tokens", "int32", ("rows",), written=True),
        Operand("logits", "float32", ("rows", "vocabulary")),
        Operand("history", "int32", ("length",), optional=True),
        Scalar("temperature", "float32"),
        Scalar("top_k", "int64"),
        Scalar("top_p", "float32"),
        Scalar("min_p", "float32"),
        Scalar("repetition_penalty", "float32"),
        Scalar("seed", "int64"),
        Scalar("position", "int64"),
    ) as call:
        _require_ids(call, "history")
        call.require(call.temperature >= 0.0, "temperature must be 0 or more")
        call.require(call.top_k >= 0, "top_k is {}; wanted 0 or more", call.top_k)
        for name in "top_p", "min_p":
            share = getattr(call, name)
            call.require(tirx.all(share >= 0.0, share <= 1.0), f"{name} must be from 0 to 1")
        call.require(call.repetition_penalty > 0.0, "repetition_penalty must be positive")
        count, tasks = call["vocabulary"], _tasks(call)
        padded = "float32", count + context.unit.chunk
        with ir.parallel(tasks) as task, ir.scratch(padded, padded) as (values, spare):
            row = _Row(context.unit, values, count)
            with ir.loop(*ir.part(call["rows"], tasks, task)) as index:
                numbers = _penalised(row, call.logits.row(index), call)
                peak = row.reduced(maths.peak)
                call.tokens.data[index] = maths.NO_TOKEN
                with ir.when(tirx.all(numbers == _float(count), tirx.abs(peak) < math.inf)):
                    with ir.when(call.temperature == 0.0):
                        call.tokens.data[index] = _first_at(row, peak)
                    with ir.otherwise():
                        step = (call.position + index + 1).astype("uint64")
                        key = _mixed(_mixed(call.seed) + step * _uint64(0x9E3779B97F4A7C15))
                        call.tokens.data[index] = _drawn(row, spare, peak, key, call)


def log_probs(context: Context) -> None:
    context.micro_kernel = f"{context.target.name}-vector"
    with context.entry(
        Operand("out", "float32", ("rows",), written=True),
        Operand("logits", "float32", ("rows", "vocabulary")),
        Operand("tokens", "int32", ("rows",)),
    ) as call:
        _require_ids(call, "tokens")
        tasks = _tasks(call)
        with ir.parallel(tasks) as task, ir.loop(*ir.part(call["rows"], tasks, task)) as index:
            row = _Row(context.unit, call.logits.row(index), call["vocabulary"])
            logit = row.values[ir.index(call.tokens.data[index])]
            call.out.data[index] = row.reduced(maths.log_prob, logit)
