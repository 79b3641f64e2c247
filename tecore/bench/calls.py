"""A sample bound to kernels, with all set-up done."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tecore
from tecore.api import dispatch
from tecore.catalog.sample import Sample
from tecore.catalog.spec import Spec
from tecore.reference.bounds import Array
from tecore.runtime.manifest import KernelRecord

MAX_COPIES = 1024  # of weights; tiny ones would otherwise take longer to set up than to time


@dataclass(frozen=True)
class Contender:
    run: Callable[[], Any]
    outputs: Callable[[Any], Sequence[Array]]  # given what `run` returned
    owner: Any = None  # the layer that it runs on, or whatever else must stay alive
    period: int = 1  # how many runs it takes to use each copy of the weights
    comparable: Callable[[Array], Array] = lambda output: output  # between libraries

    def results(self) -> Sequence[Array]:
        """Run once. Only the first results can be verified, as some ops work in place."""
        return self.outputs(self.run())


def in_turn(runs: Sequence[Callable[[], Any]]) -> Callable[[], Any]:
    """A function that calls the next of `runs` each time."""
    if len(runs) == 1:
        return runs[0]
    turn = itertools.cycle(runs)
    return lambda: next(turn)()  # noqa: PLW0108 - `next` must run on each call


def copies_for(cold_bytes: int, size: int) -> int:
    """How many copies of some data it takes to fill `cold_bytes`."""
    return min(max(1, -(-cold_bytes // size)), MAX_COPIES) if size else 1


def in_order(record: KernelRecord, arguments: Mapping[str, Any]) -> list[Any]:
    return [arguments.get(parameter["name"]) for parameter in record.parameters]


def on_kernel(sample: Sample, main: Any, beside: Callable[[Spec, Any], Any]) -> Callable[[], Any]:
    """The sample's call of the Kernel `main`, after its steps. `beside` finds their kernels."""
    arguments = dict(sample.arguments)
    for step in sample.steps:
        helper = beside(step.spec, main)
        arguments |= step.fills(helper.record.layout)
        helper.caller()(*in_order(helper.record, {**arguments, **step.given}))
    return partial(main.caller(), *in_order(main.record, arguments))


def bind(spec: Spec, sample: Sample, backend: str, copies: int = 1) -> Contender:
    """tecore's call, made as a user makes it. It writes the sample's own arrays."""
    runs = [
        sample.public(tecore, backend)
        if sample.public
        else on_kernel(sample, dispatch.kernel(spec), dispatch.kernel)
        for _ in range(copies)
    ]
    outputs = [sample.arguments[name] for name in sample.outputs]
    return Contender(in_turn(runs), lambda _: outputs, getattr(runs[0], "func", None), copies)


def info_of(spec: Spec, call: Contender) -> tecore.KernelInfo:
    """Of a call from `bind`. A layer knows which backend it chose."""
    return getattr(call.owner, "info", None) or dispatch.kernel(spec).info
