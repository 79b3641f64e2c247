"""Looking up tuned configs."""

from __future__ import annotations

from tecore.spec import Config, Spec
from tecore.target import Target


def lookup(spec: Spec, target: Target) -> list[tuple[Config, str]]:
    """The configs recorded for `spec.tuned`, best claim first, each with where it stands."""
    return []
