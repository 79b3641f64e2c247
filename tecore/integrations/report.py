"""What an integration swapped in a model, and what it left."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True, repr=False)
class Report:
    """By module name: what runs each swapped module now, and why each other one was left."""

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = [f"tecore swapped {len(self.swapped)} modules and left {len(self.left)}"]
        for verb, entries in ("swapped", self.swapped), ("left", self.left):
            groups = Counter(
                (re.sub(r"\.\d+\b", ".*", name), detail) for name, detail in entries.items()
            )
            lines += (f"  {verb} {n} x {name}: {detail}" for (name, detail), n in groups.items())
        return "\n".join(lines)
