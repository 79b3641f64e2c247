"""Timing of calls in turn, so that a change in the machine's speed falls on all of them."""

from __future__ import annotations

import gc
import time
from collections.abc import Sequence

from tecore.bench.calls import Contender

BATCH_SECONDS = 2e-3  # far above the clock's resolution, and short enough to dodge interruptions
MIN_ROUNDS, MAX_ROUNDS = 3, 15


def _batch(call: Contender, repeat: int) -> float:
    run = call.run
    start = time.perf_counter()
    for _ in range(repeat):
        run()
    return (time.perf_counter() - start) / repeat


def time_in_turn(calls: Sequence[Contender], budget: float = 0.05) -> list[float]:
    """The seconds of each call in its best round, of rounds that give each about `budget`.

    The best, not the median: a busy neighbour can stall a barrier for most of a short run.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        for call in calls:
            _batch(call, call.period)  # libraries finish setting up on a handle's first use
        estimates = [_batch(call, 1) for call in calls]
        repeats = [max(1, round(BATCH_SECONDS / seconds)) for seconds in estimates]
        samples: list[list[float]] = [[] for _ in calls]
        for index in range(MAX_ROUNDS):
            for call, estimate, repeat, taken in zip(
                calls, estimates, repeats, samples, strict=True
            ):
                if index >= MIN_ROUNDS and sum(taken) * repeat > budget:
                    continue
                if estimate < budget:
                    call.run()  # takes the caches back from the call before
                taken.append(_batch(call, repeat))
        return [min(taken) for taken in samples]
    finally:
        if collecting:
            gc.enable()
