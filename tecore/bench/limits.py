"""What this machine can do at best, measured with the current target and thread count."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tecore.api import dispatch
from tecore.bench import suite
from tecore.catalog.case import Case
from tecore.catalog.probes import peak_probe
from tecore.catalog.spec import Spec
from tecore.runtime.host import get_num_threads

_PEAK_REPEATS = 10_000
_SECONDS = 0.4  # for each figure; a new thread may share a core for the first tenth of one
_LEAST_BYTES, _BYTES_A_THREAD = 512 << 20, 32 << 20  # several times any last-level cache


@dataclass(frozen=True)
class Limits:
    memory_bytes_per_second: float
    ops_per_second: Callable[..., float]  # as `peak`


def arithmetic_of(case: Case) -> tuple[str, bool]:
    """The type that it multiplies in, and whether its weights are grouped."""
    return case.arithmetic, case.op.record == "grouped_matmul"


def fastest(call: Callable[[], None], seconds: float = _SECONDS) -> float:
    times: list[float] = []
    while sum(times) < seconds or len(times) < 3:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def peak(dtype: str, grouped: bool = False, seconds: float = _SECONDS) -> float:
    """Operations a second; a multiply-add counts two."""
    probe, operations = dispatch.kernel(peak_probe(dtype, grouped)).caller(), np.zeros(1, np.int64)
    least = fastest(lambda: probe(operations, _PEAK_REPEATS), seconds)
    return int(operations[0]) / least


def reader(size: int) -> Callable[[], None]:
    """A call that reads the same `size` bytes each time, on every thread."""
    probe = dispatch.kernel(Spec("bandwidth_probe", "int8")).caller()
    return functools.partial(probe, np.ones(size // 4, np.int32))


def measure() -> Limits:
    size = max(_LEAST_BYTES, _BYTES_A_THREAD * get_num_threads(), suite.cold_bytes())
    return Limits(size / fastest(reader(size)), functools.cache(peak))
