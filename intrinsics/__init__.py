"""One module an ISA, each offering `vector_unit`, `micro_kernels` and `grouped_kernels`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tecore.intrinsics import arm, x86
from tecore.intrinsics.instruction import Instruction, MicroKernel
from tecore.intrinsics.portable import Rounding, StreamingUnit, VectorUnit
from tecore.targets import Target

__all__ = [
    "Instruction",
    "MicroKernel",
    "Rounding",
    "StreamingUnit",
    "VectorUnit",
    "grouped_kernels",
    "micro_kernels",
    "vector_unit",
]

_ISAS: dict[str, Any] = {"x86_64": x86, "aarch64": arm}


def vector_unit(target: Target) -> VectorUnit:
    return _ISAS[target.arch].vector_unit(target)


def micro_kernels(target: Target, dtype: str) -> list[MicroKernel]:
    """Those that can multiply by weights of `dtype`, best first."""
    return _ISAS[target.arch].micro_kernels(target, dtype)


def grouped_kernels(target: Target, largest_level: int, centre: int = 0) -> list[MicroKernel]:
    """Those that multiply int8 by unsigned levels up to this one exactly, best first.

    The sums may start from a value that, in effect, takes `centre` from each level.
    """
    reach = max(centre, largest_level - centre)
    return [
        each
        for each in _ISAS[target.arch].grouped_kernels(target)
        if each.instruction.exact_depth(largest_level) and each.instruction.exact_depth(reach) >= 8
    ]


def wrappers(target: Target) -> str:
    """The LLVM IR that the target's instructions call."""
    folder = Path(__file__).parent
    return "\n".join((folder / name).read_text() for name in vector_unit(target).wrapper_files)
