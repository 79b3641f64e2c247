"""Choosing each token's experts, and adding up what they return."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from tecore import ir
from tecore.catalog import attention, experts, norms
from tecore.catalog.elementary import at_least
from tecore.ir import Expr, Pointer
from tecore.ir.entry import ROWS, Arguments, Operand, Parameter, Scalar
from tecore.schedules.context import Context
from tecore.schedules.rowwise.sweeps import RowSchedule

_GRAIN = 1 << 14  # elements worth a thread
_COMBINING_GRAIN = 1 << 12  # less, as most of what it reads lies in other cores' caches
_COLUMN_STEP = 64  # a row is cut at multiples of this, so that threads share no cache line
_SMALLEST_NORMAL = 2.0**-126


def _choose(logits: Pointer, count: Expr, k: Expr, best: Pointer, ids: Pointer) -> None:
    """The k largest, largest first. Of equal ones the first wins, and a NaN loses to any number."""
    with ir.loop(count) as expert:
        logit, place = logits[expert], ir.Cell(tirx.min(expert, k))

        def beats(other: Expr) -> Expr:
            return tirx.any(logit > other, tirx.all(tirx.Not(other == other), logit == logit))

        before = tirx.BufferLoad(best.declare(), best.lanes(tirx.max(place.live - 1, 0), 1))
        with ir.repeat_while(tirx.all(place.live > 0, beats(before))):
            at = place.get()
            with ir.when(at < k):
                best[at], ids[at] = best[at - 1], ids[at - 1]
            place.add(-1)
        with ir.when(place.get() < k):
            best[place.get()], ids[place.get()] = logit, expert


@contextmanager
def _routing_entry(context: Context, *more: Parameter) -> Iterator[Arguments]:
    context.micro_kernel = f"{context.target.name}-vector"
    with context.entry(
        Operand("weights", "float32", (ROWS, "k"), written=True),
        Operand("ids", "int32", (ROWS, "k"), written=True),
        Operand("logits", context.dtype, (ROWS, "experts")),
        Scalar("sigmoid", "int64"),
        Scalar("renormalize", "int64"),
        *more,
    ) as call:
        count, k = call["experts"], call["k"]
        message = f"logits has {{}} experts; the limit is {experts.MAX_EXPERTS}"
        call.require(count <= experts.MAX_EXPERTS, message, count)
        call.require(tirx.all(k > 0, k <= count), "k is {}; wanted 1 to {}, the experts", k, count)
        yield call


@contextmanager
def _each_token(
    context: Context, call: Arguments, *arrays: tuple[str, Expr]
) -> Iterator[tuple[Expr, Pointer, list[Pointer]]]:
    """In parallel: each row, its logits in float32, and scratch memory for `arrays`."""
    rows, count = call["rows"], call["experts"]
    tasks = ir.let(ir.clamp(8 * rows * count // _GRAIN, 1, call.threads))
    with ir.parallel(tasks) as task, ir.scratch(("float32", count), *arrays) as (wide, *scratch):
        with ir.loop(*ir.part(rows, tasks, task)) as row:
            schedule = RowSchedule(context.unit, count)
            logits = norms.converted(schedule.input(call.logits.row(row)), "float32")
            schedule.output(logits, wide)
            schedule.run()
            yield row, wide, scratch


def route(context: Context) -> None:
    """Ranks the logits themselves, and scores only what the weights need."""
    with _routing_entry(context) as call:
        count, k = call["experts"], call["k"]
        with _each_token(context, call, ("float32", k)) as (row, wide, (best,)):
            _choose(wide, count, k, best, call.ids.row(row))
            # A share is of the chosen experts' scores, or of all; a plain sigmoid is neither.
            among, kept = call.renormalize != 0, call.weights.row(row)
            shared = Pointer(ir.let(ir.select(among, best.address, wide.address)), "float32")
            for sigmoid in ir.switch(call.sigmoid != 0):
                schedule = RowSchedule(context.unit, ir.select(among, k, count))
                scores = experts.scores(schedule.input(shared), best[0], sigmoid)
                (total,) = schedule.run(experts.total(scores))
                if sigmoid:
                    (unit,) = RowSchedule(context.unit, k).run(experts.unit_score(best[0]))
                    total = ir.select(among, total, unit)
                schedule = RowSchedule(context.unit, k)
                scores = experts.scores(schedule.input(best), best[0], sigmoid)
                schedule.output(attention.scaled(scores, ir.let(1.0 / total)), kept)
                schedule.run()


def route_by_score(context: Context) -> None:
    """Scores every expert, and ranks score + bias within the best groups."""
    with _routing_entry(
        context,
        Operand("bias", "float32", ("experts",), optional=True),
        Scalar("groups", "int64"),
        Scalar("top_groups", "int64"),
        Scalar("group_best", "int64"),
        Scalar("scale", "float32"),
        Operand("expert_scales", "float32", ("experts",), optional=True),
        Scalar("eps", "float32"),
    ) as call:
        count, k = call["experts"], call["k"]
        size = _group_size(call)
        arrays = [("float32", count)] * 3 + [("int32", count)]
        with _each_token(context, call, *arrays) as (row, scores, (keys, best, merits, chosen)):
            _score(context, call, scores)
            with ir.loop(count) as expert:
                keys[expert] = scores[expert]
            with ir.when(call.bias.present), ir.loop(count) as expert:
                keys[expert] = keys[expert] + call.bias.data[expert]
            with ir.when(call.top_groups < call.groups):
                with ir.loop(call.groups) as group:
                    _choose(keys + group * size, size, call.group_best, best, chosen)
                    merits[group] = best[0]
                    with ir.when(call.group_best == 2):
                        merits[group] = best[0] + best[1]
                _choose(merits, call.groups, call.groups, best, chosen)
                with ir.loop(call.top_groups, call.groups) as place, ir.loop(size) as member:
                    keys[ir.index(chosen[place]) * size + member] = -math.inf
            _choose(keys, count, k, best, call.ids.row(row))
            _weigh(call, scores, call.ids.row(row), call.weights.row(row))


def _group_size(call: Arguments) -> Expr:
    count, groups, top, best = call["experts"], call.groups, call.top_groups, call.group_best
    size = ir.let(count // tirx.max(groups, 1))
    message = "groups is {}; wanted a divisor of the {} experts"
    call.require(size * groups == count, message, groups, count)
    message = "top_groups is {}; wanted {} to {}, so that they hold k experts"
    least = ir.ceil_div(call["k"], size)
    call.require(tirx.all(top >= least, top <= groups), message, top, least, groups)
    most = tirx.min(size, 2)
    call.require(tirx.all(best > 0, best <= most), "group_best is {}; wanted 1 to {}", best, most)
    return size


def _score(context: Context, call: Arguments, row: Pointer) -> None:
    """Turn a row of logits into scores."""
    count = call["experts"]
    with ir.when(call.sigmoid != 0):
        schedule = RowSchedule(context.unit, count)
        schedule.output(experts.scores(schedule.input(row), tirx.const(0.0, "float32"), True), row)
        schedule.run()
    with ir.otherwise():
        schedule = RowSchedule(context.unit, count)
        (peak,) = schedule.run(experts.largest(schedule.input(row)))
        schedule = RowSchedule(context.unit, count)
        numerators = experts.scores(schedule.input(row), peak, False)
        schedule.output(numerators, row)
        (total,) = schedule.run(experts.total(numerators))
        schedule = RowSchedule(context.unit, count)
        schedule.output(attention.scaled(schedule.input(row), ir.let(1.0 / total)), row)
        schedule.run()


def _weigh(call: Arguments, scores: Pointer, ids: Pointer, weights: Pointer) -> None:
    total = ir.Cell(call.eps)
    with ir.loop(call["k"]) as nth:
        total.add(scores[ir.index(ids[nth])])
    # Scores that have all underflowed give weights of 0.
    divisor = ir.let(ir.select(call.renormalize != 0, at_least(total.get(), _SMALLEST_NORMAL), 1.0))
    with ir.loop(call["k"]) as nth:
        expert = ir.index(ids[nth])
        weights[nth] = scores[expert] / divisor * call.scale
        with ir.when(call.expert_scales.present):
            weights[nth] = weights[nth] * call.expert_scales.data[expert]


def combine(context: Context) -> None:
    dtype = context.dtype
    context.micro_kernel = f"{context.target.name}-vector"
    with context.entry(
        Operand("out", dtype, ("tokens", "hidden"), written=True, may_be="residual"),
        Operand("results", "float32", ("pairs", "hidden")),
        Operand("weights", "float32", ("tokens", "k"), optional=True),
        Operand("residual", dtype, ("tokens", "hidden"), optional=True),
    ) as call:
        tokens, hidden, pairs = call["tokens"], call["hidden"], call["pairs"]
        k = ir.let(pairs // tirx.max(tokens, 1))
        message = "results has {} rows; wanted a multiple of the {} tokens"
        call.require(k * tokens == pairs, message, pairs, tokens)
        with ir.when(tirx.all(call.weights.present, tokens > 0)):
            found = call.weights.length(1)
            call.require(found == k, "weights has {} for each token; wanted {}", found, k)
        # Threads share out the tokens' columns, so that one token keeps them busy too.
        steps = ir.let(ir.ceil_div(hidden, _COLUMN_STEP))
        tasks = ir.let(ir.clamp(pairs * hidden // _COMBINING_GRAIN, 1, call.threads))
        with ir.parallel(tasks) as task, ir.scratch(("float32", hidden)) as (total,):
            low, high = ir.part(tokens * steps, tasks, task)
            divisor = tirx.max(steps, 1)
            with ir.loop(ir.let(low // divisor), ir.let(ir.ceil_div(high, divisor))) as token:
                first, last = (
                    ir.let(ir.clamp((bound - token * steps) * _COLUMN_STEP, 0, hidden))
                    for bound in (low, high)
                )
                _combine_columns(context, call, k, token, first, ir.let(last - first), total)


def _combine_columns(
    context: Context,
    call: Arguments,
    k: Expr,
    token: Expr,
    first: Expr,
    width: Expr,
    total: Pointer,
) -> None:
    total.clear(width)
    with ir.loop(k) as nth:
        weight = ir.Cell(1.0)
        with ir.when(call.weights.present):
            weight.set(call.weights.row(token)[nth])
        schedule = RowSchedule(context.unit, width, unroll=2)
        result = schedule.input(call.results.row(token * k + nth) + first)
        schedule.output(experts.weighted_sum(schedule.input(total), result, weight.get()), total)
        schedule.run()
    for added in ir.switch(call.residual.present):
        schedule = RowSchedule(context.unit, width)
        y = schedule.input(total)
        if added:
            y = norms.add_residual(y, schedule.input(call.residual.row(token) + first))
        schedule.output(norms.converted(y, context.dtype), call.out.row(token) + first)
        schedule.run()
