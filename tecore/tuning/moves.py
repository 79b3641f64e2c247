"""A kernel's knobs as the search sees them: the moves from a config, less the hopeless ones."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tecore.catalog.spec import Config, Knob, Spec
from tecore.compiler import pool
from tecore.targets import Target
from tecore.targets.amx import AMX_FORMS

TILE_KNOBS = ("micro_kernel", "tile_rows", "tile_columns")  # they are legal only together
_FEWEST_ACCUMULATORS = 2 / 3  # of the fullest tile; with fewer, multiplies wait on each other


class Move(NamedTuple):
    changes: Config
    regime: str
    distance: float
    live: bool = False


def _ask(function: str, *arguments: Any) -> Any:
    return pool.run("tecore.compiler.trials", function, *arguments)


@dataclass(frozen=True)
class Moves:
    spec: Spec  # of the kernel
    target: Target
    knobs: Mapping[str, Knob]
    tiles: Sequence[Config]
    amx: bool = False  # whether the machine has it

    @classmethod
    def of(cls, spec: Spec, target: Target, amx: bool = False) -> Moves:
        knobs = {knob.name: knob for knob in _ask("knobs", spec, target)}
        return cls(spec, target, knobs, _ask("combinations", spec, target, TILE_KNOBS), amx)

    @property
    def live(self) -> list[str]:
        return [name for name, knob in self.knobs.items() if knob.live]

    @property
    def default(self) -> Config:
        return {name: knob.default for name, knob in self.knobs.items()}

    def resolve(self, configs: Sequence[Config]) -> list[Config | str]:
        """Each config in full, or why the schedule refuses it."""
        return _ask("resolve", self.spec, self.target, configs)

    def around(self, config: Config) -> Iterator[Move]:
        """Every other value of one knob, and every other tile.

        One config serves CPUs with AMX and without, and each moves only the knobs that it runs on.
        """
        twinned = any(name.startswith("amx_") for name in self.knobs)
        on_amx = self.amx and twinned and config["amx"] == 1 and config["micro_kernel"] in AMX_FORMS
        for move in (*self._tile_moves(config), *self._knob_moves(config)):
            if all(name.startswith("amx_") == on_amx for name in move.changes):
                yield move

    def _knob_moves(self, config: Config) -> Iterator[Move]:
        for name, knob in self.knobs.items():
            # oneDNN has no knobs, so it only enters the final; AMX is left only by request.
            if name in (*TILE_KNOBS, "backend", "amx"):
                continue
            here = knob.choices.index(config[name])
            for index, value in enumerate(knob.choices):
                if self._effect(name, value) != self._effect(name, config[name]):
                    # From near an end of the range, the middle says more than the next value.
                    leap = index == len(knob.choices) // 2 and abs(index - here) > 1
                    distance = 0.5 if leap else abs(index - here)
                    yield Move({name: value}, knob.regime, distance, knob.live)

    def _effect(self, name: str, value: int | str) -> int | str:
        """Blocks that hold the whole of K are all alike."""
        depth = dict(self.spec.sizes).get("k")
        return min(int(value), depth) if depth and name.endswith("_steps") else value

    def _tile_moves(self, config: Config) -> Iterator[Move]:
        def area(tile: Config) -> int:
            return int(tile["tile_rows"]) * int(tile["tile_columns"])

        for tile in self.tiles:
            if len(tile) < len(TILE_KNOBS):  # a schedule that leaves its tile to the micro-kernel
                yield Move(tile, "both", 1)
                continue
            changed = [name for name in TILE_KNOBS if tile[name] != config[name]]
            alike = (each for each in self.tiles if each["micro_kernel"] == tile["micro_kernel"])
            filled = area(tile) / max(map(area, alike))
            if changed and filled >= _FEWEST_ACCUMULATORS:
                # A full, square tile does the most arithmetic for each load.
                stretch = abs(math.log2(int(tile["tile_rows"]) / int(self.default["tile_rows"])))
                distance = 0.5 + stretch + 4 * (1 - filled) + 0.5 * ("micro_kernel" in changed)
                yield Move(tile, "both", distance)
