"""What every workload offers."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tecore
from tecore.reference.bounds import Array, MismatchError

Inputs = dict[str, Array]

# Other libraries round more often, or quantise a little differently, and are not wrong for it.
ROUGH_ERROR = 0.03


@dataclass(frozen=True)
class Call:
    """An op bound to its arguments, with all set-up done."""

    run: Callable[[], Any]
    outputs: Callable[[Any], Sequence[Array]]  # given what `run` returned
    owner: Any = None  # the layer or cache that it runs on, or whatever else must stay alive
    period: int = 1  # how many runs it takes to use each copy of the weights

    def results(self) -> Sequence[Array]:
        """Run once. Only the first results can be verified, as some ops work in place."""
        return self.outputs(self.run())


def in_turn(runs: Sequence[Callable[[], Any]]) -> Callable[[], Any]:
    """A function that calls the next of `runs` each time."""
    if len(runs) == 1:
        return runs[0]
    turn = itertools.cycle(runs)
    return lambda: next(turn)()  # noqa: PLW0108 - `next` must run on each call


@dataclass(frozen=True)
class Workload(ABC):
    dtype: str

    @property
    @abstractmethod
    def op(self) -> str:
        """The name of the kernel that does the work."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The least that one call must read and write."""

    @property
    def flops(self) -> int:
        """Multiplies and adds, for the ops that they can limit."""
        return 0

    @property
    def arithmetic(self) -> str:
        """The type in which those are done."""
        return self.dtype

    @abstractmethod
    def inputs(self) -> Inputs:
        """The same arrays every time. Calls leave them as they are."""

    @abstractmethod
    def bind(self, inputs: Inputs) -> Call:
        """tecore's call."""

    @abstractmethod
    def verify(self, inputs: Inputs, results: Sequence[Array]) -> None:
        """Raise `MismatchError` unless the results meet the op's accuracy bound."""

    @abstractmethod
    def compared(self, inputs: Inputs, results: Sequence[Array]) -> tuple[Array, Array]:
        """A sample of the results as real numbers, and of what they should be."""

    def verify_roughly(self, inputs: Inputs, results: Sequence[Array]) -> None:
        """Raise `MismatchError` unless the results are recognisably those of this op."""
        got, expected = self.compared(inputs, results)
        with np.errstate(all="ignore"):
            error = np.linalg.norm(got.astype(np.float64) - expected) / np.linalg.norm(expected)
        if not error <= ROUGH_ERROR:
            raise MismatchError(f"off by {error:.0%}")

    def info(self, call: Call) -> Any:
        """The `KernelInfo` of a call from `bind` that has run, or None."""
        if call.owner is not None:
            return call.owner.info
        used = (k for k in reversed(tecore.kernels()) if (k.op, k.dtype) == (self.op, self.dtype))
        return next(used, None)
