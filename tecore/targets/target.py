"""Targets: an architecture and the CPU features that kernels may use.

Nothing here imports TVM, so a process that only runs kernels can still choose among them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tecore.targets.cpu import host_arch, host_features

# Each architecture's features, with all that each one implies.
IMPLIED: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        "avx2": (),  # the whole x86-64-v3 level: FMA, F16C and BMI too
        "avxvnni": ("avx2",),
        "avx512": ("avx2",),  # x86-64-v4
        "avx512vnni": ("avx512", "avx2"),
        "avx512bf16": ("avx512vnni", "avx512", "avx2"),
    },
    "aarch64": {"dotprod": (), "i8mm": ("dotprod",), "bf16": ("dotprod",)},
}


def with_implied(arch: str, features: Iterable[str]) -> set[str]:
    """Return `features` and all that they imply."""
    return {each for feature in features for each in (feature, *IMPLIED[arch][feature])}


@dataclass(frozen=True)
class Target:
    """What a kernel is compiled for. Features are normalised, so equal targets compare equal."""

    arch: str
    features: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if self.arch not in IMPLIED:
            raise ValueError(f"unknown architecture {self.arch!r}; use x86_64 or aarch64")
        if unknown := sorted(set(self.features) - set(IMPLIED[self.arch])):
            known = ", ".join(IMPLIED[self.arch])
            raise ValueError(f"unknown {self.arch} feature {unknown[0]!r}; choose from {known}")
        features = with_implied(self.arch, self.features)
        # AVX-512 kernels use the EVEX form of VNNI, and Zen 4 and Ice Lake lack the VEX form.
        if "avx512" in features:
            features.discard("avxvnni")
        object.__setattr__(self, "features", frozenset(features))

    def __str__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        """The one spelling, which means the same on every host and names the cache folder."""
        return _NAMES[self]

    @property
    def rank(self) -> int:
        """Of two builds that a CPU can run, the one with the higher rank is the better."""
        return [target for target in ALL_TARGETS if target.arch == self.arch].index(self)

    @property
    def llvm(self) -> dict[str, Any]:
        """The argument for `tvm.target.Target`. It enables only what `features` imply."""
        if self.arch == "aarch64":
            # LSE's atomics are older than SDOT, and do not retry when many cores meet.
            mcpu, extra = (
                "generic",
                self.features | ({"neon", "lse"} if self.features else {"neon"}),
            )
        else:
            level = "-v4" if "avx512" in self.features else "-v3" if self.features else ""
            mcpu, extra = f"x86-64{level}", self.features - {"avx2", "avx512"}
        return {
            "kind": "llvm",
            "mtriple": f"{self.arch}-linux-gnu",
            "mcpu": mcpu,
            "mattr": [f"+{feature}" for feature in sorted(extra)],
        }

    def missing_on(self, other: Target) -> list[str]:
        """What `other` lacks to run this target's code: features, or the architecture."""
        return self._missing(other.arch, other.features)

    def missing_on_host(self) -> list[str]:
        """What this machine lacks to run this target's code.

        Unlike `missing_on(host_target())`, it knows that some AVX-512 CPUs also have AVX-VNNI.
        """
        return self._missing(host_arch(), host_features())

    def _missing(self, arch: str, features: frozenset[str]) -> list[str]:
        return [self.arch] if arch != self.arch else sorted(self.features - features)


_NAMES = {
    Target(arch, frozenset(features)): name
    for name, arch, features in [
        ("generic-x86", "x86_64", []),
        ("avx2", "x86_64", ["avx2"]),
        ("avx2-vnni", "x86_64", ["avxvnni"]),
        ("avx512", "x86_64", ["avx512"]),
        ("avx512-vnni", "x86_64", ["avx512vnni"]),
        ("avx512-bf16", "x86_64", ["avx512bf16"]),
        ("neon", "aarch64", []),
        ("neon-dot", "aarch64", ["dotprod"]),
        ("neon-i8mm", "aarch64", ["i8mm"]),
        ("neon-bf16", "aarch64", ["bf16"]),
        ("neon-bf16-i8mm", "aarch64", ["bf16", "i8mm"]),
    ]
}

#: Every target; within an architecture, the best comes last.
ALL_TARGETS = tuple(_NAMES)


@functools.cache
def host_target() -> Target:
    """The best target that this machine can run."""
    return Target(host_arch(), host_features())
