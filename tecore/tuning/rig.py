"""A task's arrays on a device, and each candidate's calls on them.

Kernels are called as a library exports them, which works on any device. Candidates share every
array that they can, so that the luck of an address favours none of them.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tecore.bench import calls
from tecore.catalog.case import Case
from tecore.catalog.sample import Preparation
from tecore.tuning.candidates import Built, Candidate
from tecore.tuning.device import Arguments, Device, Timer, local_timer


@dataclass(eq=False)
class Filled:
    """Copies of what a step wrote. Taken in turn they never stay in cache, as in a model."""

    copies: Sequence[Arguments]
    turn: Any


@dataclass(frozen=True)
class Ready:
    timer: Timer
    keep_alive: Any


class Rig:
    def __init__(self, device: Device, cases: Sequence[Case]) -> None:
        self._device = device
        self._filled: weakref.WeakValueDictionary[Any, Filled] = weakref.WeakValueDictionary()
        self._held: dict[int, Any] = {}
        self._samples = [(case, case.sample()) for case in cases]
        self._verified: list[list[bytes]] = [[] for _ in cases]
        self._turn = device.put(np.zeros(1, np.int64))

    def checked(self, candidate: Candidate) -> list[Ready | None]:
        """The candidate on each case that it is for. Raises MismatchError if it gets one wrong."""
        check = self._on_onednn if candidate.config.get("backend") == "onednn" else self._on_kernel
        return [
            check(candidate, index) if candidate.only in ("", case.regime) else None
            for index, (case, _) in enumerate(self._samples)
        ]

    def _on_kernel(self, candidate: Candidate, index: int) -> Ready:
        device, (_, sample) = self._device, self._samples[index]
        own = {"knobs": device.put(np.array(candidate.live or [0], np.int64))}
        sets, turn, kept = [own], self._turn, []
        for step in sample.steps:
            filled = self._run(step, candidate.helpers[step.spec.op], sample.arguments, sets[0])
            if len(filled.copies) > 1:
                sets, turn = [{**sets[0], **copy} for copy in filled.copies], filled.turn
            else:
                sets = [{**each, **filled.copies[0]} for each in sets]
            kept.append(filled)
        shared = self._on_device(candidate.kernel, sample.arguments)
        sets = [{**shared, **each} for each in sets]
        for name in sample.outputs:
            device.overwrite(shared[name], sample.arguments[name])
        device.call(candidate.kernel, sets[-1])
        results = [device.get(shared[name]) for name in sample.outputs]
        if (bits := [each.tobytes() for each in results]) != self._verified[index]:
            sample.verify(*results)
            self._verified[index] = bits  # most knobs change no bit, and references are slow
        return Ready(device.timer(candidate.kernel, sets, turn), kept)

    def _on_onednn(self, _: Candidate, index: int) -> Ready:
        case = self._samples[index][0]
        sample, cold = case.sample(), self._device.identity.cold_bytes
        copies = calls.copies_for(cold * (case.regime == "decode"), sample.weight_bytes)
        call = calls.bind(case.spec, sample, "onednn", copies)
        sample.verify(*call.results())
        timer = local_timer([call.run], np.zeros(1, np.int64))
        timer(copies)  # each copy makes its primitive on first use
        return Ready(timer, call)

    def _run(
        self, step: Preparation, helper: Built, arguments: Arguments, earlier: Arguments
    ) -> Filled:
        """Packed data is shared by the cases and the candidates that would pack it alike."""
        device, given = self._device, {**arguments, **step.given}
        sources = (id(value) for value in step.given.values() if isinstance(value, np.ndarray))
        key = repr(helper.record.layout), *sources
        if (filled := self._filled.get(key)) is None:
            empty = step.fills(helper.record.layout)
            first = {name: device.put(array) for name, array in empty.items()}
            device.call(helper, {**self._on_device(helper, given), **earlier, **first})
            size = sum(array.nbytes for array in empty.values())
            count = calls.copies_for(device.identity.cold_bytes * step.streamed, size)
            more = ({n: device.clone(held) for n, held in first.items()} for _ in range(count - 1))
            filled = Filled([first, *more], device.put(np.zeros(1, np.int64)))
            if helper.record.layout and len(key) > 1:
                self._filled[key] = filled
        return filled

    def _on_device(self, kernel: Built, arguments: Arguments) -> Arguments:
        """Each array is sent once, so an op that works in place stays in place."""
        names = (parameter["name"] for parameter in kernel.record.parameters)
        taken = {name: arguments.get(name) for name in names}
        for value in taken.values():
            if isinstance(value, np.ndarray) and id(value) not in self._held:
                self._held[id(value)] = self._device.put(value)
        return {name: self._held.get(id(value), value) for name, value in taken.items()}
