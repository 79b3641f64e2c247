"""AMX is no target of its own: the kernels for AVX-512 BF16 look for it when they run."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Mapping

from tecore.targets.cpu import has_amx

# The instruction that takes over from each micro-kernel.
AMX_FORMS = {"avx512-vdpbf16ps": "amx-tdpbf16ps", "avx512-vpdpbusd": "amx-tdpbusd"}
# Attention over integer keys has one for each product, and its signed operand is the other one.
_AS_RUN = {**AMX_FORMS, "avx512-vpdpbusd+avx512-vdpbf16ps": "amx-tdpbsud+amx-tdpbf16ps"}
_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA = 158, 0x1023, 18


@functools.cache
def amx_usable() -> bool:
    """The same question that intrinsics/amx.ll asks."""
    if not has_amx() or os.environ.get("TECORE_DISABLE_AMX", "").startswith("1"):
        return False
    return bool(ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA) == 0)


def as_run(micro_kernel: str, config: Mapping[str, object]) -> str:
    """The micro-kernel that a kernel with this config runs in this process."""
    on_tiles = config.get("amx") and micro_kernel in _AS_RUN and amx_usable()
    return _AS_RUN[micro_kernel] if on_tiles else micro_kernel
