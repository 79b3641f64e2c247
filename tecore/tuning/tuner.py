"""What a run's searches share: the machine, the logs and the budget."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tecore.bench.limits import arithmetic_of
from tecore.catalog.probes import peak_probe
from tecore.catalog.spec import Config, Spec
from tecore.runtime import tune_logs
from tecore.tuning import log
from tecore.tuning.budget import headroom, share
from tecore.tuning.candidates import Compiler
from tecore.tuning.log import Outcome
from tecore.tuning.machine import Machine
from tecore.tuning.moves import Moves
from tecore.tuning.tasks import Task, merged

_LEAST_SECONDS = 6.0  # that is worth giving a task, as its first and last kernels must compile


@dataclass(frozen=True)
class Options:
    log: Path
    deadline: float = math.inf  # on the monotonic clock
    trials: int | None = None  # for each task
    seed: int = 0
    start: Config = field(default_factory=dict)


class Tuner:
    """`report` hears of each step. `outcomes` holds what was logged, however the run ends."""

    def __init__(
        self, machine: Machine, options: Options, report: Callable[[str, int], None]
    ) -> None:
        self.machine, self.options, self.report = machine, options, report
        self.compiler = Compiler(machine.identity.target)
        self.outcomes: list[Outcome] = []
        self.stopping = False  # set it to finish with what has been found
        self.failed = False  # some kernel could not be run at all
        self._records = tune_logs.read(options.log) if options.log.exists() else []
        self._limits: dict[Spec, float] = {}

    def schedule(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, list[Outcome], bool]]:
        """Each task that there is time for, with its earlier searches and whether it is last."""
        tasks = merged(tasks, lambda task: [each.config for each in self._ranked(task.record)])
        current = (r for r in self._records if r.fields.get("versions") == log.VERSIONS)
        logged = log.outcomes(current)
        history = {task: self._history(task, logged) for task in tasks}
        self._spent = {task: sum(each.seconds for each in history[task]) for task in tasks}
        self._least = {task: self._least_seconds(task) for task in tasks}
        self._headroom = headroom(self._least)
        # What has had least for its headroom goes first, so a short budget is spent where it pays.
        self._waiting = sorted(
            tasks, key=lambda task: (self._spent[task] + _LEAST_SECONDS) / self._headroom[task]
        )
        while self._waiting and not self.stopping:
            if self.options.deadline - time.monotonic() < _LEAST_SECONDS / 2 and self.outcomes:
                break
            task = self._waiting.pop(0)
            yield task, history[task], not self._waiting

    def deadline_for(self, task: Task, seconds: Sequence[float], began: float) -> float:
        """When a task must end, now that its cases have been timed."""
        self._headroom[task] = headroom(self._least, {task: seconds})[task]
        left = self.options.deadline - began
        own = max(share([task, *self._waiting], self._headroom, self._spent, left), _LEAST_SECONDS)
        return began + (left if left - own < _LEAST_SECONDS else own)

    def _least_seconds(self, task: Task) -> list[float]:
        bandwidth, peak = self.limits(task)
        return [max(work.nbytes / bandwidth, work.flops / (peak or 1)) for work in task.work]

    def limits(self, task: Task, again: bool = False) -> tuple[float, float]:
        """Bytes a second, and operations a second where they matter."""
        computes, probe = task.work[0].flops > 0, peak_probe(*arithmetic_of(task.cases[0]))
        peak = self.limit("peak", probe, again) if computes else 0
        return self.limit("bandwidth", Spec("bandwidth_probe", "int8"), again), peak

    def _history(self, task: Task, logged: Sequence[Outcome]) -> list[Outcome]:
        identity = self.machine.identity
        machine = identity.cpu, identity.target.name, identity.threads
        same = task.record, machine, task.tokens
        return [each for each in logged if (each.spec, each.machine, each.tokens) == same]

    def _newest_first(self) -> list[tune_logs.Record]:
        return [*reversed(self._records), *tune_logs.user_records()]

    def records(self) -> list[dict[str, Any]]:
        """The user's from before this run, as the lines of one log."""
        return [record.fields for record in reversed(self._newest_first())]

    def _ranked(self, record: Spec) -> list[tune_logs.Record]:
        machine = self.machine.identity
        own = self._newest_first()
        return tune_logs.ranked(own, record, machine.target.name, machine.cpu, machine.threads)

    def config_in_use(self, space: Moves, record: Spec) -> Config:
        found = self._ranked(record)
        for each, config in zip(found, space.resolve([r.config or {} for r in found]), strict=True):
            if not isinstance(config, str):
                return config
            warnings.warn(f"tecore: skipped the config of {each.source}: {config}", stacklevel=1)
        return space.default

    def limit(self, method: str, probe: Spec, again: bool) -> float:
        if again or probe not in self._limits:
            found = self.machine.probe(method, self.compiler.build(probe, {}))
            self._limits[probe] = max(round(found), self._limits.get(probe, 0))
        return self._limits[probe]
