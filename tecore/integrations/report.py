"""What an integration swapped in a model, and what it left."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True, repr=False)
class Report:
    """By module name: what runs each swapped module now, and why each other one was left.

    `fallbacks` fills while the model runs, with the swapped modules that torch had to run instead.
    """

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    fallbacks: dict[str, str] = field(default_factory=dict)
    share: float | None = None  # of the weights in matrix products, those that tecore multiplies

    def __repr__(self) -> str:
        lines = [f"tecore swapped {len(self.swapped)} modules and left {len(self.left)}"]
        if self.share is not None:
            lines.insert(0, f"{self.share:.1%} of the matmul weights run on tecore")
        sections = {"swapped": self.swapped, "left": self.left, "torch ran": self.fallbacks}
        for verb, entries in sections.items():
            groups = Counter(
                (re.sub(r"\.\d+\b", ".*", name), detail) for name, detail in entries.items()
            )
            lines += (f"  {verb} {n} x {name}: {detail}" for (name, detail), n in groups.items())
        return "\n".join(lines)


@dataclass(frozen=True)
class Note:
    """Call it with the reason why torch ran a swapped module."""

    fallbacks: dict[str, str]
    name: str

    def __call__(self, reason: str) -> None:
        self.fallbacks[self.name] = reason

    def about(self, part: str) -> Note:
        return Note(self.fallbacks, f"{self.name}.{part}")

    @property
    def owner(self) -> Note:
        return Note(self.fallbacks, self.name.rpartition(".")[0])
