"""GGUF's quantised types. A new one is an entry of `GGUF_TYPES`, and its unpacker."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from tecore.formats import gguf_blocks as blocks
from tecore.formats.format import WHOLE_ROW, Block, Field, Format, Grid, Unpacked

_SUPERBLOCK = 256


def _table(values: Sequence[int]) -> dict[str, Any]:
    """Signed values, as unsigned levels and their zero."""
    return {"levels": tuple(value - min(values) for value in values), "zero": -min(values)}


def _published_grid(kind: str) -> np.ndarray:
    from gguf import quants

    source = getattr(quants, kind)
    source.init_grid()
    return source.grid[0, 0]


@cache
def _magnitude_codes(kind: str, magnitudes: tuple[int, ...]) -> np.ndarray:
    return 2 * np.searchsorted(magnitudes, _published_grid(kind)).astype(np.uint8)


def _signed_grid(kind: str, index: str, span: int, magnitudes: tuple[int, ...]) -> dict[str, Any]:
    """The grid gives each weight a magnitude, and its one stored bit is its sign."""
    grid = Grid(Field("index", index, span), partial(_magnitude_codes, kind, magnitudes))
    return {"grid": grid, **_table([each * sign for each in magnitudes for sign in (1, -1)])}


def _iq2(kind: str, index: str) -> dict[str, Any]:
    grid = _signed_grid(kind, index, 8, (8, 25, 43))
    return {**grid, "factor": 1 / 8, "activation_bound": (2**15 - 1) // 43}


@cache
def _shifted_trits() -> np.ndarray:
    """IQ1's grid of -1, 0 and 1: first moved up by an eighth, and then down."""
    codes = 2 * (_published_grid("IQ1_S") + 1).astype(np.uint8)
    return np.concatenate([codes, codes + 1])


@cache
def _all_trits() -> np.ndarray:
    return (np.arange(1 << 13)[:, None] // 3 ** np.arange(8) % 3).astype(np.uint8)


def _plain(
    name: str, bits: int, size: int, unpack: Callable[[Block], Unpacked], scale: Field, **more: Any
) -> Format:
    """A type with one float for a scale."""
    return Format(name, bits, (scale,), file_bytes=size, unpack=unpack, **more)


def _nested(
    name: str, bits: int, size: int, unpack: Callable[[Block], Unpacked], *inner: Field, **more: Any
) -> Format:
    """A type with a float for each 256 weights, perhaps times an integer for each 16 or 32."""
    scale, span = (_half(_SUPERBLOCK), *inner), _SUPERBLOCK
    return Format(name, bits, scale, file_bytes=size, unpack=unpack, activation_span=span, **more)


def _half(span: int) -> Field:
    return Field("d", "float16", span)


def _sc(dtype: str, span: int) -> Field:
    return Field("sc", dtype, span)


def _minima(dtype: str, span: int) -> tuple[Field, Field]:
    return Field("dmin", "float16", _SUPERBLOCK), Field("m", dtype, span)


_M = (Field("m", "float16", 32),)
_FP4 = _table((0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))  # E2M1, doubled
_IQ4 = _table((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
_TQ1 = Grid(Field("index", "uint13", 8), _all_trits)
_IQ1 = {"grid": Grid(Field("index", "uint12", 8), _shifted_trits), **_table((-7, -9, 1, -1, 9, 7))}
_IQ3_XXS = _signed_grid("IQ3_XXS", "uint8", 4, (4, 12, 20, 28, 36, 44, 52, 62))
_IQ3_S = _signed_grid("IQ3_S", "uint9", 4, (1, 3, 5, 7, 9, 11, 13, 15))

# The name, the stored bits of a code, the bytes of a block in the file, the unpacker, the scale.
GGUF_TYPES = (
    _plain("Q4_0", 4, 18, blocks.q4_0, _half(32), zero=8),
    _plain("Q4_1", 4, 20, blocks.q4_1, _half(32), offset=_M),
    _plain("Q5_0", 5, 22, blocks.q5_0, _half(32), zero=16),
    _plain("Q5_1", 5, 24, blocks.q5_1, _half(32), offset=_M),
    _plain("Q8_0", 8, 34, blocks.q8_0, _half(32), zero=128),
    _plain("Q1_0", 1, 18, blocks.q1_0, _half(128), **_table((-1, 1))),
    _plain("Q2_0", 2, 18, blocks.q2_0, _half(64), zero=1),
    _plain("IQ4_NL", 4, 18, blocks.q4_0, _half(32), **_IQ4),
    _plain("MXFP4", 4, 17, blocks.mxfp4, Field("e", "e8m0", 32), **_FP4),
    _plain("NVFP4", 4, 36, blocks.nvfp4, Field("d", "e4m3", 16), least_block=64, **_FP4),
    _nested("Q2_K", 2, 84, blocks.q2_k, _sc("uint4", 16), offset=_minima("uint4", 16)),
    _nested("Q3_K", 3, 110, blocks.q3_k, _sc("int8", 16), zero=4),
    _nested("Q4_K", 4, 144, blocks.q4_k, _sc("uint8", 32), offset=_minima("uint8", 32)),
    _nested("Q5_K", 5, 176, blocks.q5_k, _sc("uint8", 32), offset=_minima("uint8", 32)),
    _nested("Q6_K", 6, 210, blocks.q6_k, _sc("int8", 16), zero=32),
    _nested("TQ1_0", 0, 54, blocks.tq1_0, zero=1, grid=_TQ1),
    _nested("TQ2_0", 2, 66, blocks.tq2_0, zero=1),
    _nested("IQ1_S", 0, 50, blocks.iq1_s, _sc("odd4", 32), factor=1 / 8, **_IQ1),
    _nested("IQ1_M", 0, 56, blocks.iq1_m, _sc("odd4", 16), factor=1 / 8, **_IQ1),
    _nested("IQ2_XXS", 1, 66, blocks.iq2_xxs, _sc("odd4", 32), **_iq2("IQ2_XXS", "uint8")),
    _nested("IQ2_XS", 1, 74, blocks.iq2_xs, _sc("odd4", 16), **_iq2("IQ2_XS", "uint9")),
    _nested("IQ2_S", 1, 82, blocks.iq2_s, _sc("odd4", 16), **_iq2("IQ2_S", "uint10")),
    _nested("IQ3_XXS", 1, 98, blocks.iq3_xxs, _sc("odd4", 32), factor=1 / 4, **_IQ3_XXS),
    _nested("IQ3_S", 1, 110, blocks.iq3_s, _sc("odd4", 32), **_IQ3_S),
    _nested("IQ4_XS", 4, 136, blocks.iq4_xs, _sc("int8", 32), **_IQ4),
)


def with_row_scales(form: Format) -> Format:
    """The same type, times a float32 for each row."""
    row_scale = Field("row_scales", "float32", WHOLE_ROW)
    return replace(form, name=f"{form.name}_scaled", row_scale=row_scale)
