"""What one generation has learnt so far: how often guesses are right, and what steps cost."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from statistics import median_low

_PRIOR_WEIGHT = 4  # in guesses
_MEMORY = 0.99  # what a guess of the same kind leaves of those before it
_ROW_COST = 0.2  # of a further row, as a share of a step of one, until one has been timed
_PROBE = 16  # every so many steps one more row is hoped to be cheap, lest it never be timed again
_SECOND_ROW = 0.5  # where no draft pays, only a likely guess is worth that trial


class HitRates:
    """For each kind of guess, the chance that it is right if those before it were."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._hits, self._tries = [0.0] * len(priors), [0.0] * len(priors)

    def __getitem__(self, kind: int) -> float:
        hits = self._hits[kind] + _PRIOR_WEIGHT * self._priors[kind]
        return hits / (self._tries[kind] + _PRIOR_WEIGHT)

    def record(self, kind: int, is_hit: bool) -> None:
        self._hits[kind] = self._hits[kind] * _MEMORY + is_hit
        self._tries[kind] = self._tries[kind] * _MEMORY + 1


class StepCosts:
    """What a step of some rows costs, in steps of one row.

    A row costs the median of what it did in the three steps nearest in size. So costs may rise in
    stairs, and one step that a busy machine slowed is not believed. Given a `fixed_unit`, the
    clock is ignored.
    """

    def __init__(self, fixed_unit: float = 0.0) -> None:
        self.unit = fixed_unit  # or the seconds of a step of one row, once there have been two
        self._is_fixed = bool(fixed_unit)
        self._singles: deque[float] = deque(maxlen=5)
        self._row_costs: dict[int, deque[float]] = {}  # by the step's rows
        self._costs: dict[int, float] = {}
        self._steps = 0

    def __getitem__(self, rows: int) -> float:
        if rows > 1 and self._steps % _PROBE == 0:
            hoped = _SECOND_ROW if rows == 2 else _ROW_COST
            return min(self._timed(rows), self._timed(rows - 1) + hoped)
        return self._timed(rows)

    def _timed(self, rows: int) -> float:
        if rows not in self._costs:
            timed = {1: [_ROW_COST] * 2, **self._row_costs}
            nearest = sorted(timed, key=lambda size: abs(size - rows))
            row_costs = [cost for size in nearest for cost in timed[size]]
            self._costs[rows] = 1 + (rows - 1) * median_low(row_costs[:3])
        return self._costs[rows]

    def record(self, rows: int, seconds: float) -> None:
        if self._is_fixed:
            return
        self._steps += 1
        if rows == 1:
            self._singles.append(seconds)
            self.unit = median_low(self._singles) if len(self._singles) > 1 else 0.0
        else:
            row_cost = max(seconds / self.unit - 1, 0.0) / (rows - 1)
            self._row_costs.setdefault(rows, deque(maxlen=3)).appendleft(row_cost)
            self._costs = {}
