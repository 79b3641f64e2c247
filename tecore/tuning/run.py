"""One task's search, and the final contest that decides what is logged."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace

from tecore.catalog import all_ops
from tecore.catalog.names import with_helpers
from tecore.catalog.spec import Config
from tecore.targets.cpu import usable_cores
from tecore.tuning import log, verdict
from tecore.tuning.candidates import Candidate
from tecore.tuning.log import CaseTiming, Outcome, Trial
from tecore.tuning.machine import Rounds, TrialError
from tecore.tuning.moves import Moves
from tecore.tuning.search import PROMISING, Search, changes
from tecore.tuning.tasks import Task
from tecore.tuning.tuner import Tuner
from tecore.tuning.verdict import Comparison, Timings

_GLANCE = Rounds(3, 15, 0.25, cutoff=1.05)
_BASELINE = Rounds(4, 15, 0.25)
_SECOND_LOOK = Rounds(6, 31, 0.45)
_FINAL = Rounds(9, 101, 1.2)
_BATCH = 4  # a larger one would wander from the best config for too long
_COMPILE_SECONDS = 2.0  # of one kernel, such as a finalist with its live knobs compiled in
_PLAIN_TO_SEE = 0.4  # the logarithm of a speed-up that needs no long contest
_HINTS = 3
_LEAST_STEP = 0.007


def tune(tuner: Tuner, tasks: Sequence[Task]) -> None:
    for task, history, is_last in tuner.schedule(tasks):
        _TaskRun(tuner, task, history, is_last).run()


class _TaskRun:
    def __init__(self, tuner: Tuner, task: Task, history: Sequence[Outcome], last: bool) -> None:
        self._began = time.monotonic()
        self._tuner, self._machine, self._task, self._last = tuner, tuner.machine, task, last
        identity, spec = self._machine.identity, task.record
        self._space = space = Moves.of(task.kernels[0], identity.target, identity.amx)
        has_backends = any(all_ops()[s.op].backend != "te" for s in with_helpers(task.kernels[0]))
        self._tries_onednn = has_backends and self._machine.has_onednn(spec.dtype)
        self._in_use = tuner.config_in_use(space, spec)
        history = [each for each in history if each.default == space.default]
        self._search = self._new_search(history)
        stamp = spec, identity.target.name, identity.cpu, identity.threads
        self._outcome = Outcome(*stamp, task.label, task.tokens, space.default, space.default)
        self._outcome.before, self._outcome.scale = changes(self._in_use, space.default), task.scale
        self._speedup = 1.0  # of the best config over the default
        self._final_seconds = 0.0

    def _new_search(self, history: Sequence[Outcome]) -> Search:
        space, options = self._space, self._tuner.options
        if options.start:
            history, start = [], space.resolve([options.start])[0]
            if isinstance(start, str):
                raise ValueError(f"--start is not legal for {self._task.label}: {start}")
        else:
            starts = space.resolve([*(each.best for each in history[-1:]), self._in_use])
            start = next(each for each in starts if not isinstance(each, str))
        tried = [{**space.default, **trial.changes} for each in history for trial in each.trials]
        # What won on another shape is the best guess for this one, and is compiled already.
        kind = self._task.record.compiled
        siblings = [each for each in self._tuner.outcomes if each.spec.compiled == kind]
        hints = [each.best for each in siblings if each.best != each.default][::-1][:_HINTS]
        regimes = {case.regime for case in self._task.cases if not case.guard}
        return Search(space, _searchable(start, space), regimes, options.seed, tried, hints)

    def run(self) -> None:
        outcome = self._outcome
        try:
            self._tuner.report(self._task.label, 0)
            self._measure_limits()
            self._explore()
            overdraft = time.monotonic() + self._final_seconds - self._tuner.options.deadline
            if overdraft < max(2.0, 0.3 * self._final_seconds):  # or it is left to the next run
                self._tuner.report(f"{self._task.label}: confirming", 0)
                self._confirm()
                if any(r.flops and outcome.share_of_peak(r)[0] > 1 for r in outcome.results):
                    self._measure_limits(again=True)  # the probes were disturbed
        except TrialError as error:
            if not self._tuner.stopping:
                self._tuner.failed = True
                warnings.warn(f"tecore: could not tune {self._task.label}: {error}", stacklevel=1)
        finally:
            outcome.best, outcome.seconds = (
                self._search.best,
                round(time.monotonic() - self._began, 1),
            )
            if outcome.trials or outcome.config:
                twins = self._task.twins if outcome.config else ()
                for each in outcome, *map(self._outcome_of, twins):
                    log.append(self._tuner.options.log, each)
                    self._tuner.outcomes.append(each)

    def _outcome_of(self, twin: Task) -> Outcome:
        own, factor = self._outcome, twin.scale / self._task.scale
        results = [result.scaled(factor) for result in own.results]
        shared = replace(own, seconds=0.0, trials=[], results=results)
        return replace(shared, spec=twin.record, label=twin.label, scale=twin.scale)

    def _measure_limits(self, again: bool = False) -> None:
        limits = self._tuner.limits(self._task, again)
        self._outcome.bytes_per_second, self._outcome.ops_per_second = limits

    def _compile(self, *configs: Config, live: Sequence[str] = ()) -> list[Candidate]:
        candidates = []
        for built in self._tuner.compiler.candidates(self._task.kernels, configs, live):
            if not isinstance(built, Candidate):
                raise TrialError(str(built).strip().splitlines()[-1])
            candidates.append(built)
        return candidates

    def _time(self, candidates: Sequence[Candidate], rounds: Rounds) -> list[Timings]:
        """Equal configs are timed once. A second attempt lets a pool replace a lost machine."""
        distinct = {each.key: each for each in candidates}
        try:
            timings = self._machine.time(list(distinct.values()), rounds)
        except TrialError:
            timings = self._machine.time(list(distinct.values()), rounds)
        by_config = dict(zip(distinct, timings, strict=True))
        return [by_config[each.key] for each in candidates]

    def _explore(self) -> None:
        search = self._search
        self._machine.use(self._task)
        self._default, self._best = self._compile(
            self._space.default, search.best, live=self._space.live
        )
        try:
            default, best = self._time([self._default, self._best], _BASELINE)
        except TrialError as error:
            if search.best == self._space.default:
                raise
            self._note(search.best, error=str(error))
            search.accept(self._space.default)
            self._best, self._in_use = self._default, self._space.default
            default = best = self._time([self._default], _BASELINE)[0]
        self._final_seconds = self._cost_of_final(default)
        deadline = self._tuner.deadline_for(self._task, list(map(min, best)), self._began)
        if self._best.config != self._space.default:
            self._speedup = self._compare(best, default).overall.speedup
            self._note(search.best, self._speedup, accepted=True)
        self._search_until(deadline - self._final_seconds)

    def _search_until(self, deadline: float) -> None:
        """A compile costs as much as ten live trials, so each kind gets half of the time."""
        search, trials, limit = self._search, self._outcome.trials, self._tuner.options.trials
        goal = len(trials) + (limit or math.inf)
        spent, step = {True: 0.0, False: 0.0}, {True: 0.0, False: _COMPILE_SECONDS}  # by liveness
        while not self._tuner.stopping and len(trials) < goal:
            if search.settled and not self._last and limit is None:
                break  # the time is better spent on the tasks that wait
            now = time.monotonic()
            for live in sorted(spent, key=lambda live: spent[live] + step[live] / 2):
                count = min(_BATCH, _BATCH if live else usable_cores(), goal - len(trials))
                fits = now + step[live] / 2 < deadline or not trials
                if fits and (batch := search.propose(int(count), live)):
                    break
            else:
                break
            self._try(batch)
            self._machine.tidy([self._default, self._best])
            step[live] = time.monotonic() - now
            spent[live] += step[live]

    def _cost_of_final(self, timings: Timings) -> float:
        contenders = 2 + (self._in_use != self._space.default) + self._tries_onednn
        calls = sum(map(min, timings)) * (contenders * (_FINAL.least + 1) + 1)
        return max(_FINAL.seconds, calls) + _COMPILE_SECONDS * bool(self._space.live)

    def _compare(self, challenger: Timings, holder: Timings) -> Comparison:
        return Comparison(self._task.cases, challenger, holder)

    def _note(
        self, config: Config, speedup: float = 0.0, accepted: bool = False, error: str = ""
    ) -> None:
        trials = self._outcome.trials
        trials.append(
            Trial(changes(config, self._space.default), round(speedup, 4), accepted, error[:200])
        )
        note = f"{self._task.label}: trial {len(trials)}, best {self._speedup - 1:+.1%}"
        self._tuner.report(note, 1)

    def _try(self, batch: Sequence[Config]) -> None:
        built = self._tuner.compiler.candidates(self._task.kernels, batch, self._space.live)
        if self._tuner.stopping:  # Ctrl-C also reaches the linker
            return
        sound = []
        for config, candidate in zip(batch, built, strict=True):
            try:
                if not isinstance(candidate, Candidate):
                    raise TrialError(str(candidate).strip().splitlines()[-1])
                sound_here = replace(candidate, only=self._only_regime(config))
                self._machine.check(sound_here)
                sound.append(sound_here)
            except TrialError as error:
                self._note(config, error=str(error))
        glances = self._glance(sound)
        for candidate, glance in glances:
            self._search.observe(candidate.config, glance.by_regime)
        glances.sort(key=lambda pair: pair[1].overall.value)
        for candidate, glance in glances[:-1]:
            self._note(candidate.config, self._speedup * glance.overall.speedup)
        for candidate, glance in glances[-1:]:
            if glance.overall.speedup > PROMISING:
                self._look_again(replace(candidate, only=""))
            else:
                self._note(candidate.config, self._speedup * glance.overall.speedup)

    def _only_regime(self, config: Config) -> str:
        knobs = self._space.knobs
        regime, *others = {knobs[name].regime for name in changes(config, self._best.config)}
        return "" if others or regime == "both" else regime

    def _glance(self, candidates: Sequence[Candidate]) -> list[tuple[Candidate, Comparison]]:
        if not candidates:
            return []
        try:
            best, *others = self._machine.time([self._best, *candidates], _GLANCE)
        except TrialError as error:
            if len(candidates) > 1:  # find the culprit
                return [pair for each in candidates for pair in self._glance([each])]
            self._note(candidates[0].config, error=str(error))
            return []
        return [(c, self._compare(own, best)) for c, own in zip(candidates, others, strict=True)]

    def _look_again(self, candidate: Candidate) -> None:
        try:
            default, best, own = self._time([self._default, self._best, candidate], _SECOND_LOOK)
        except TrialError as error:
            self._note(candidate.config, error=str(error))
            return
        step, total = self._compare(own, best), self._compare(own, default)
        # A config that loses a case to the default could never be kept, unless it is on its way up.
        keepable = not total.loses_a_case or not step.loses_a_case or self._speedup < 1 / PROMISING
        # Two looks agree by now, and a wrong step costs little: the final is the strict test.
        accepted = keepable and step.overall.value > max(step.overall.noise / 4, _LEAST_STEP)
        if accepted:
            self._search.accept(candidate.config)
            self._best, self._speedup = candidate, total.overall.speedup
        self._note(candidate.config, total.overall.speedup, accepted)

    def _confirm(self) -> None:
        """Time the finalists afresh, with no live knob, so that earlier luck does not count."""
        default, task = self._space.default, self._task
        own = [default, _searchable(self._in_use, self._space), self._search.best]
        configs = [*own, *[{**default, "backend": "onednn"}] * self._tries_onednn]
        unchanged = all(config == default for config in own)  # then one more compile buys nothing
        finalists = self._compile(*configs, live=self._space.live if unchanged else ())
        for index in range(len(finalists) - 1, 0, -1):
            try:
                self._machine.check(finalists[index])
            except TrialError as error:
                self._note(configs[index], error=str(error))
                finalists[index], configs[index] = finalists[0], default
        timings = self._time(finalists, _BASELINE)
        rivals = (
            own
            for each, own in zip(finalists, timings, strict=True)
            if each.key != finalists[0].key
        )
        if any(abs(self._compare(own, timings[0]).overall.value) < _PLAIN_TO_SEE for own in rivals):
            timings = self._time(finalists, _FINAL)
        winner = verdict.choose(task.cases, timings[:3], current=1)
        config, before = configs[winner], 1
        if configs[-1].get("backend") == "onednn":
            before = 3 if self._in_use["backend"] == "onednn" else 1
            # The knobs are kept even where oneDNN wins, as they serve whatever it cannot run.
            if verdict.choose(task.cases, [timings[winner], timings[3]], current=int(before == 3)):
                config, winner = {**config, "backend": "onednn"}, 3
        elif "backend" in config:  # no other was timed, so an earlier choice stands
            config = {**config, "backend": self._in_use["backend"]}
        ratios = (self._compare(timings[index], timings[0]).ratios for index in (winner, before))
        columns = zip(task.cases, task.work, timings[0], *ratios, strict=True)
        for case, work, samples, *gains in columns:
            seconds = verdict.typical(samples)
            times = (seconds / each for each in (1, *(gain.speedup for gain in gains)))
            result = CaseTiming(case.tokens, case.guard, work.flops, work.nbytes, *times)
            self._outcome.results.append(result.scaled(task.scale))
        self._outcome.config = config


def _searchable(config: Config, space: Moves) -> Config:
    """The search times tecore's own kernels, whichever backend a record chose."""
    return {**config, "backend": space.default["backend"]} if "backend" in config else config
