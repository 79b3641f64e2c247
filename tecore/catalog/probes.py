"""Kernels that measure the machine."""

from __future__ import annotations

from tecore.catalog.op import Op
from tecore.catalog.spec import Spec


def peak_probe(dtype: str, grouped: bool = False) -> Spec:
    """Grouped weights have their own instructions, which are never AMX's."""
    return Spec("peak_probe", dtype).varied(unit="vector" * grouped)


def probes(dtype: str) -> list[Spec]:
    peaks = peak_probe(dtype), peak_probe("int8"), peak_probe("int8", grouped=True)
    return [*peaks, Spec("bandwidth_probe", "int8")]


_NO_RESULT = {"unchecked": "it only measures the machine, and has no result"}
OPS = [
    Op("peak_probe", "probes:peak", options=_NO_RESULT),
    Op("bandwidth_probe", "probes:bandwidth", options=_NO_RESULT),
]
