"""What is tuned: for each record, the cases that judge it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tecore.catalog import all_ops
from tecore.catalog.case import Case, model_uses
from tecore.catalog.fused_samples import unfused
from tecore.catalog.op import Use
from tecore.catalog.sample import MAX_DECODE_TOKENS
from tecore.catalog.spec import Spec
from tecore.models import ModelShape
from tecore.models.graph import Options
from tecore.models.mixture import Mixture
from tecore.models.network import Network
from tecore.models.shape import labelled

_USUAL_TOKENS = 1, 16, 48, 512
_FEW_ROWS = 2, 4, 5, 8  # of drafts and small batches, for which a matmul has other tiles
_GUARD_TOKENS = {"decode": 1, "prefill": 128}
_BLOCK_SIZE = 32  # KVCache's default
# For each thread, and twice over where the arithmetic is quick. More columns only repeat the same
# work; with fewer, packing the rows would count for too much.
_SEARCH_WEIGHTS, _FEWEST_COLUMNS = 1 << 21, 384
_SAMPLE_CHOSEN = 2  # the experts that each token of a routed op's sample meets


class ExpertCounts(NamedTuple):
    experts: int
    chosen: int


class Work(NamedTuple):
    flops: int
    nbytes: int


@dataclass(frozen=True, eq=False)
class Task:
    label: str
    record: Spec  # what it is logged as
    cases: tuple[Case, ...]  # of a wide matmul, only a part of the columns
    work: tuple[Work, ...]  # of each case
    kernels: tuple[Spec, ...]  # the one that is timed, and its helpers
    calls: int = 1  # in a model's step
    scale: float = 1.0  # the whole, over that part
    twins: tuple[Task, ...] = ()  # that have the same cases, and so take its result

    @property
    def tokens(self) -> list[int]:
        return [case.tokens for case in self.cases if not case.guard]


class Workload(NamedTuple):
    """A task, before the machine is known."""

    cases: Sequence[Case]
    calls: int = 1
    routing: ExpertCounts | None = None  # of a mixture's experts

    @property
    def record(self) -> Spec:
        return self.cases[0].spec.hinted(**self.cases[0].settings).tuned

    def task(self, threads: int, amx: bool = False) -> Task:
        whole, cases, scale = self.cases[0], self.cases, 1.0
        shown = (f"{name}={size}" for name, size in whole.sizes.items() if name != "block_size")
        if self.routing:
            cases, scale = _some_experts(cases, self.routing)
        elif {"n", "k"} <= whole.sizes.keys():
            quick = whole.arithmetic == "int8" or (amx and whole.arithmetic == "bfloat16")
            cases, scale = _some_columns(cases, threads * (1 + quick))
        work = []
        for case in cases:
            sample = case.sample()
            work.append(Work(sample.flops, sample.nbytes))
        kernels = cases[0].spec, *(step.spec for step in sample.steps)
        label = " ".join([whole.name, *shown])
        return Task(label, self.record, tuple(cases), tuple(work), kernels, self.calls, scale)


def _some_columns(cases: Sequence[Case], shares: int) -> tuple[Sequence[Case], float]:
    """A part of a wide matmul, and the whole over that part."""
    n, k = cases[0].spec["n"], cases[0].spec["k"]
    columns = max(_SEARCH_WEIGHTS // k // _FEWEST_COLUMNS, 1) * _FEWEST_COLUMNS * shares
    if 2 * columns > n:
        return cases, 1.0
    return [_resized(case, n=columns) for case in cases], n / columns


def _some_experts(cases: Sequence[Case], routing: ExpertCounts) -> tuple[Sequence[Case], float]:
    """Fewer and narrower experts, each of which meets as many rows as in the model."""
    width = cases[0].spec["n"] // routing.experts
    columns, scale = min(width, _FEWEST_COLUMNS), routing.chosen / _SAMPLE_CHOSEN
    parts = []
    for case in cases:
        # Idle experts would fill the copies that keep the chosen ones out of the caches.
        experts = min(round(routing.experts / scale), 2 * _SAMPLE_CHOSEN * case.tokens)
        parts.append(_resized(case, n=experts * columns, experts=experts))
    return parts, scale * width / columns


def _resized(case: Case, **sizes: int) -> Case:
    return replace(Case.of(case.spec, case.tokens, case.label, **sizes), guard=case.guard)


def merged(tasks: Sequence[Task], start: Callable[[Task], object]) -> list[Task]:
    """Wide matmuls of one depth are timed alike, so those with one `start` share a search."""
    groups: list[list[Task]] = []
    for task in tasks:
        alike = (g for g in groups if g[0].cases == task.cases and start(g[0]) == start(task))
        if (group := next(alike, None)) is None:
            groups.append(group := [])
        group.append(task)
    return [replace(first, twins=tuple(others)) for first, *others in groups]


def of_use(spec: Spec, use: Use, tokens: Sequence[int] | None, layers: int = 1) -> Workload:
    """A record serves every token count, so a regime that was not asked for gets a guard."""
    tokens = tokens or _USUAL_TOKENS + _FEW_ROWS * ("k" in dict(spec.sizes) | dict(use.settings))
    if not use.per_layer:  # a prefill needs the logits of its last token only
        tokens = [count for count in tokens if count <= MAX_DECODE_TOKENS] or [1]
    paged = {"block_size": _BLOCK_SIZE} if "block_size" in all_ops()[spec.op].settings else {}
    asked = [Case.of(spec, count, use.label, **paged, **use.settings) for count in {*tokens}]
    guards = [
        replace(asked[0], tokens=count, guard=True)
        for regime, count in _GUARD_TOKENS.items()
        if all(case.regime != regime for case in asked)
    ]
    cases = sorted([*asked, *guards], key=lambda case: case.tokens)
    return Workload(cases, round(use.per_layer * layers) or 1)


def one_for_each_record(workloads: Sequence[Workload]) -> list[Workload]:
    """Of ops that share a record, the one that the record is named after is timed."""
    found: dict[Spec, Workload] = {}
    for workload in sorted(
        workloads, key=lambda workload: workload.cases[0].spec.op != workload.record.op
    ):
        first = found.setdefault(workload.record, workload._replace(calls=0))
        if first.cases[0].spec == workload.cases[0].spec:
            found[workload.record] = first._replace(calls=first.calls + workload.calls)
    return list(found.values())


def of_model(
    model: ModelShape, dtype: str, int8: bool, tokens: Sequence[int] | None
) -> list[Workload]:
    workloads = []
    for op, use in model_uses(model, int8):
        # W8A8 models keep the output layer in float, and no other.
        unused = op.int8_form if use.per_layer else op.w8a8
        if not (int8 and unused):
            workloads.append(of_use(op.spec(dtype, **use.settings), use, tokens, model.num_layers))
    return one_for_each_record(workloads)


def of_both(decoder: Sequence[Workload], single: Sequence[Workload]) -> list[Workload]:
    """A record that serves both ways of running a model counts in each."""
    found = {workload.record: workload for workload in decoder}
    for workload in single:
        shared = found[workload.record].calls if workload.record in found else 0
        found[workload.record] = workload._replace(calls=workload.calls + shared)
    return list(found.values())


def of_decoder(network: Network, options: Options, tokens: Sequence[int] | None) -> list[Workload]:
    """Its products and its attention, without what is fused into them, which has no knobs."""
    calls: Counter[tuple[Spec, str, ExpertCounts | None]] = Counter()
    for node in network.nodes:
        labels = {shape: name for each in node.weights for name, shape in labelled(each)}
        mixtures = (each for each in node.weights if isinstance(each, Mixture))
        routing = next((ExpertCounts(each.count, each.chosen) for each in mixtures), None)
        for spec in map(unfused, node.specs(options)):
            op, sizes = all_ops()[spec.op], dict(spec.sizes)
            if op.group and op.record:
                shape = sizes.get("n", 0) // (routing.experts if routing else 1), sizes.get("k", 0)
                calls[spec, labels.get(shape, ""), routing] += 1
    workloads = []
    for (spec, label, routing), count in calls.items():
        use = Use(dict(spec.sizes), label, int(label != "lm_head"))
        workloads.append(of_use(spec.hinted(), use, tokens, count)._replace(routing=routing))
    return one_for_each_record(workloads)
