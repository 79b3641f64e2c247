"""The weights that a GGUF tensor stands for, by none of the code that packs or multiplies them."""

from __future__ import annotations

import numpy as np

from tecore.reference.bounds import Array, wide

# Types that the `gguf` package cannot decode: a float16, then 16 bytes of codes for these levels.
_LEVELS = {"Q1_0": (-1, 1), "Q2_0": (-1, 0, 1, 2)}


def gguf_values(data: Array, kind: str) -> Array:
    """Float64 [N, K], from uint8 [N, a row's bytes]."""
    if kind not in _LEVELS:
        import gguf

        return wide(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))
    blocks, levels = data.reshape(-1, 18), np.array(_LEVELS[kind])
    codes = blocks[:, 2:, None] >> np.arange(0, 8, len(levels) // 2) & len(levels) - 1
    scales = wide(np.ascontiguousarray(blocks[:, :2]).view("<f2"))
    return np.asarray((scales[..., None] * levels[codes]).reshape(len(data), -1))
