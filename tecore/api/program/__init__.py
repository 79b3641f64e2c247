"""Kernel calls that are recorded once, and replayed as one native call on one team of threads."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from tecore.api.program.calls import Call, Length, Varying
from tecore.api.program.image import Image, Runner
from tecore.catalog.spec import Spec
from tecore.runtime import recording


class Program:
    """A list of calls of layers and ops on NumPy arrays, which are held by address.

    Each kernel still checks its arguments. A refusal is raised as usual, after the calls before it
    have run. One thread runs a program at a time; others wait.
    """

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._python_calls: list[int] = []  # by index
        self._arrays: dict[str, list[np.ndarray]] = {}
        self._most: dict[str, int] = {}
        self._specs: dict[Spec, None] = {}
        self._runner: Runner | None = None
        self._lock = threading.Lock()

    @property
    def specs(self) -> tuple[Spec, ...]:
        """The kernels that it calls."""
        return tuple(self._specs)

    def varying(self, name: str, array: np.ndarray) -> np.ndarray:
        """A view of `array` of which a run uses only the first `name` rows.

        The same goes for views made from it that keep its first axis, whole or merged with the
        next. One array may be given under several names.
        """
        if not (isinstance(array, np.ndarray) and array.ndim and len(array)):
            raise ValueError(f"{name} wants a NumPy array with at least one row")
        self._arrays.setdefault(name, []).append(array)
        self._most[name], self._runner = min(map(len, self._arrays[name])), None
        return Varying(name, array).view()

    def length(self, name: str) -> int:
        """Stands for the length `name`, where a kernel takes an integer."""
        length = Length(self._most[name])
        length.name = name
        return length

    def add(
        self, function: Callable[..., Any], /, *values: Any, prefetch: bool = False, **keywords: Any
    ) -> Any:
        """Call `function`, and record its kernel calls instead of running them.

        With `prefetch`, threads that wait in earlier calls fetch the start of their shares of the
        largest fixed array that this one reads.
        """
        result, recorded = recording.record(lambda: function(*values, **keywords))
        if not recorded:
            raise ValueError(f"{function!r} called no kernel, so there is nothing to record")
        calls = [Call(each.function, each.values, {}, each.kernel) for each in recorded]
        if any(each.kernel.info.backend == "onednn" for each in recorded):
            # It makes a plan for each count of rows, and starts threads of its own.
            calls = [Call(function, values, keywords, None)]
        for call in calls:
            call.check()
            call.fetched = call.largest_input() if prefetch else None
        with self._lock:
            self._specs.update(dict.fromkeys(each.kernel.record.spec for each in recorded))
            if calls[0].kernel is None:
                self._python_calls.append(len(self.calls))
            self.calls += calls
            self._runner = None
        return result

    def run(self, /, **lengths: int | np.ndarray) -> None:
        """Make the calls. Each varying name is given its length.

        A name that has one array may be given another like it instead, of as many rows or fewer.
        """
        if lengths.keys() != self._most.keys():
            raise TypeError(f"got the lengths {sorted(lengths)}; wanted {sorted(self._most)}")
        extents = {name: self._extent(name, lengths[name]) for name in self._most}
        with self._lock:
            runner = self._runner = self._runner or Runner(Image(self.calls), list(extents))
            runner.patch(list(extents.values()))
            step = 0
            for stop in (*self._python_calls, len(self.calls)):
                # A refused call is mended or explained by making it in the ordinary way.
                while step < stop and (step := runner.replay(step, stop)) < stop:
                    _call_from_python(self.calls[step], extents)
                    step += 1
                if stop < len(self.calls):
                    _call_from_python(self.calls[stop], extents)
                step = stop + 1

    def _extent(self, name: str, given: int | np.ndarray) -> tuple[int, int]:
        """The length, and how many bytes the name's array has moved."""
        moved = 0
        if isinstance(given, np.ndarray):
            model, *others = self._arrays[name]
            like = (model.dtype, model.shape[1:], model.strides)
            found = (given.dtype, given.shape[1:], given.strides if given.size else model.strides)
            if others or found != like or not given.flags.writeable:
                raise ValueError(f"{name} must be writable, and laid out like the one it replaces")
            moved = given.ctypes.data - model.ctypes.data
            given = len(given)
        if not 0 <= (length := operator.index(given)) <= self._most[name]:
            raise ValueError(f"{name} is {length}; wanted 0 to {self._most[name]}")
        return length, moved


def _call_from_python(call: Call, extents: dict[str, tuple[int, int]]) -> None:
    def now(value: Any) -> Any:
        if isinstance(value, Length):
            return extents[value.name][0]
        if (varying := Varying.behind(value)) is None:
            return value
        length, moved = extents[varying.name]
        rows = value[: length * varying.rows_for_each(value)]
        return Varying(varying.name, rows, moved).view() if moved and rows.size else rows

    call.function(*map(now, call.values), **{key: now(each) for key, each in call.keywords.items()})
