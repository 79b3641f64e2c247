"""Where kernels run: the little that measuring needs of a machine, and this machine's version."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tecore.api import dispatch
from tecore.bench.calls import in_order
from tecore.catalog import sample
from tecore.runtime import host, tune_logs
from tecore.runtime.dnnl_library import OneDnnUnavailable
from tecore.runtime.dnnl_matmul import DnnlMatmul
from tecore.runtime.library import lacking, open_library
from tecore.targets import Target
from tecore.targets.amx import amx_usable
from tecore.tuning.candidates import Built

Arguments = Mapping[str, Any]  # by parameter name; an optional array may be left out
Timer = Callable[[int], float]  # makes that many calls, and returns the seconds of one


@dataclass(frozen=True)
class Identity:
    cpu: str
    target: Target
    threads: int
    cold_bytes: int  # this much data overflows every cache
    amx: bool


class Device(ABC):
    identity: Identity

    @abstractmethod
    def put(self, array: np.ndarray) -> Any:
        """A copy of the array that kernels can take."""

    @abstractmethod
    def overwrite(self, held: Any, array: np.ndarray) -> None: ...

    @abstractmethod
    def get(self, held: Any) -> np.ndarray: ...

    @abstractmethod
    def clone(self, held: Any) -> Any: ...

    @abstractmethod
    def call(self, kernel: Built, arguments: Arguments) -> None: ...

    @abstractmethod
    def timer(self, kernel: Built, sets: Sequence[Arguments], turn: Any) -> Timer:
        """Each call takes the next of `sets`. Timers of the same data share the counter `turn`."""

    def has_onednn(self, dtype: str) -> bool:
        """Whether it can be timed for weights of `dtype`."""
        return False


def local_timer(runs: Sequence[Callable[[], Any]], turn: np.ndarray) -> Timer:
    def timer(count: int) -> float:
        first = int(turn[0])
        turn[0] += count
        calls = [runs[index % len(runs)] for index in range(first, first + count)]
        start = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - start) / count

    return timer


class LocalDevice(Device):
    def __init__(self, target: Target | None, threads: int | None, cold_bytes: int = 0) -> None:
        target = target or dispatch.default_target()
        if reason := lacking(target):
            raise ValueError(
                f"kernels for {target.name} cannot be timed here: {reason}. "
                "Tune on a machine that runs them, or reach one with --rpc"
            )
        host.set_num_threads(threads)
        threads = host.get_num_threads()
        self.identity = Identity(tune_logs.cpu_model(), target, threads, cold_bytes, amx_usable())
        self._functions: dict[str, Callable[..., None]] = {}

    def put(self, array: np.ndarray) -> np.ndarray:
        return sample.copy(array)

    def clone(self, held: np.ndarray) -> np.ndarray:
        return sample.copy(held)

    def overwrite(self, held: np.ndarray, array: np.ndarray) -> None:
        held[...] = array

    def get(self, held: np.ndarray) -> np.ndarray:
        return held

    def call(self, kernel: Built, arguments: Arguments) -> None:
        self._bound(kernel, arguments)()

    def timer(self, kernel: Built, sets: Sequence[Arguments], turn: np.ndarray) -> Timer:
        return local_timer([self._bound(kernel, arguments) for arguments in sets], turn)

    def has_onednn(self, dtype: str) -> bool:
        try:
            DnnlMatmul(np.zeros((64, 64), dtype), 1)
        except OneDnnUnavailable:
            return False
        return True

    def _bound(self, kernel: Built, arguments: Arguments) -> Callable[[], None]:
        if kernel.name not in self._functions:
            library = open_library(None, kernel.library)
            self._functions[kernel.name] = library._kernel(kernel.record).caller()
        return partial(self._functions[kernel.name], *in_order(kernel.record, arguments))
