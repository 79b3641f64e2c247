"""Which configs to try next.

The search changes one knob of the best config so far, the nearest values first. A decode knob and
a prefill knob share a trial, since each is judged by its own cases. Once every neighbour has been
tried, it changes several knobs at a time. Moves of live knobs and moves that need compiling are
proposed apart, so that the caller can share its time between them.
"""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from tecore.catalog.spec import Config
from tecore.tuning.moves import TILE_KNOBS, Move, Moves

PROMISING = 1.01  # a smaller speed-up is not worth a second look
_CLEARLY_WORSE = 0.96
_JUMP_ATTEMPTS = 200

Key = tuple[tuple[str, int | str], ...]


def key_of(config: Config) -> Key:
    return tuple(sorted(config.items()))


def changes(config: Config, base: Config) -> Config:
    return {name: value for name, value in config.items() if base.get(name) != value}


class Search:
    """`regimes` are those that should gain. `hints` are changes to try before any other."""

    def __init__(
        self,
        space: Moves,
        start: Config,
        regimes: Iterable[str],
        seed: int,
        tried: Iterable[Config] = (),
        hints: Iterable[Config] = (),
    ) -> None:
        self.best, self._space, self._seed = start, space, seed
        self._regimes = {"both", *regimes}
        self._tried = {key_of(config) for config in (start, *tried)}
        self._hints = list(hints)
        self._visits: Counter[Key] = Counter()  # of each move, from whichever config
        self._penalties: Counter[Key] = Counter()
        self._seen_from_best: set[Key] = set()
        self._random = random.Random(seed)

    @property
    def settled(self) -> bool:
        """Whether every single change to the best config has been tried."""
        hinted = any(map(self._is_new, self._hints))
        return not (hinted or self._open_moves(live=True) or self._open_moves(live=False))

    def propose(self, count: int, live: bool) -> list[Config]:
        """Up to `count` new, legal configs: any hints, then moves of the `live` kind of knob."""
        batch: list[Config] = []
        for change in self._changes(live):
            if self._is_new(change):
                config = {**self.best, **change}
                self._tried.add(key_of(config))
                batch += [c for c in self._space.resolve([config]) if not isinstance(c, str)]
                if len(batch) == count:
                    break
        return batch

    def observe(self, config: Config, speedups: Mapping[str, float]) -> None:
        """Learn from a config's speed over the best one's, in each regime."""
        changed = changes(config, self.best)
        regimes = {name: self._space.knobs[name].regime for name in changed}
        for regime in dict.fromkeys(regimes.values()):
            part = {name: changed[name] for name in changed if regimes[name] == regime}
            if part.keys() & TILE_KNOBS:
                part |= {name: config[name] for name in TILE_KNOBS if name in config}
            own = [value for name, value in speedups.items() if regime in (name, "both")]
            if own and max(own) > PROMISING and min(own) > 1 / PROMISING:
                self._hints.append(part)  # alone, and on top of whatever else wins meanwhile
            elif own and min(own) < _CLEARLY_WORSE and len(part) == 1:
                self._discourage_beyond(*next(iter(part.items())))

    def accept(self, config: Config) -> None:
        for name, value in changes(config, self.best).items():
            self._visits[key_of({name: self.best[name]})] += 2
            choices = self._space.knobs[name].choices
            old, new = choices.index(self.best[name]), choices.index(value)
            further = new + (1 if new > old else -1)
            if name not in TILE_KNOBS and 0 <= further < len(choices):
                self._hints.append({name: choices[further]})
        self.best = config
        self._seen_from_best.clear()

    def _discourage_beyond(self, name: str, value: int | str) -> None:
        choices = self._space.knobs[name].choices
        here, there = choices.index(self.best[name]), choices.index(value)
        for worse in choices[there:] if there > here else choices[: there + 1]:
            self._penalties[key_of({name: worse})] += 3

    def _is_new(self, change: Config) -> bool:
        return key_of({**self.best, **change}) not in self._tried

    def _moves(self, config: Config, live: bool) -> list[Move]:
        return [
            m for m in self._space.around(config) if m.regime in self._regimes and m.live == live
        ]

    def _open_moves(self, live: bool) -> list[Move]:
        def rank(move: Move) -> float:
            key = key_of(move.changes)
            # The same for every shape, so that searches share the kernels that they compile.
            tie = random.Random(f"{self._seed}{key}").random()
            return move.distance + 3 * self._visits[key] + self._penalties[key] + tie

        unseen = (
            m for m in self._moves(self.best, live) if key_of(m.changes) not in self._seen_from_best
        )
        return sorted((move for move in unseen if self._is_new(move.changes)), key=rank)

    def _changes(self, live: bool) -> Iterator[Config]:
        while self._hints:
            yield self._hints.pop(0)
        while moves := self._open_moves(live):
            chosen = [moves[0]]
            if moves[0].regime != "both":
                chosen += [m for m in moves if m.regime not in ("both", moves[0].regime)][:1]
            for move in chosen:
                self._visits[key_of(move.changes)] += 1
                self._seen_from_best.add(key_of(move.changes))
            yield {name: value for move in chosen for name, value in move.changes.items()}
        for _ in range(_JUMP_ATTEMPTS):
            yield self._jump(live)

    def _jump(self, live: bool) -> Config:
        config = self.best
        for _ in range(self._random.choice((2, 2, 3, 4))):
            if moves := self._moves(config, live):
                weights = [
                    (1 + m.distance + self._penalties[key_of(m.changes)]) ** -2 for m in moves
                ]
                config = {**config, **self._random.choices(moves, weights)[0].changes}
        return changes(config, self.best)
