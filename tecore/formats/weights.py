"""The table of weight formats."""

from __future__ import annotations

import itertools

from tecore.formats.format import WHOLE_ROW, Field, Format
from tecore.formats.gguf_types import GGUF_TYPES, with_row_scales

CODE_BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (16, 32, 64, 128, 256, 512, 1024, WHOLE_ROW)
_SHORT = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "e7m5": "e7m5"}
_PLAIN = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8}
# Their codes are e4m3 floats.
FP8 = {
    span: Format(f"fp8g{span}", 8, (Field("scales", "float32", span),)) for span in (32, 64, 128)
}


def coded(
    bits: int, group: int, scale_dtype: str, zero_points: bool, offsets: bool = False
) -> Format:
    """Integer codes with a scale for each group, and perhaps a zero point or a float offset.

    With neither, zero is the middle code.
    """
    scale = Field("scales", scale_dtype, group)
    name = f"int{bits}g{group or 'row'}_{_SHORT[scale_dtype]}"
    if offsets:
        return Format(f"{name}o", bits, (scale,), offset=(Field("offsets", scale_dtype, group),))
    if zero_points:
        zero = scale if scale_dtype == "e7m5" else Field("zero_points", "uint8", group)
        return Format(f"{name}z", bits, (scale,), zero)
    return Format(name, bits, (scale,), 1 << bits - 1)


def searched(bits: int, group: int) -> Format:
    """What tecore's own quantiser makes. Its scales are all exact in bfloat16."""
    return coded(4, group, "e7m5", True) if bits == 4 else coded(bits, group, "bfloat16", False)


_CODED = itertools.product(CODE_BITS, GROUP_SIZES, ("float16", "bfloat16", "float32"))
_SHIFTS = (False, False), (True, False), (False, True)
FORMATS = {
    each.name: each
    for each in (
        *itertools.starmap(Format, _PLAIN.items()),
        *FP8.values(),
        *GGUF_TYPES,
        *map(with_row_scales, GGUF_TYPES),
        *(coded(*codes, *shift) for codes in _CODED for shift in _SHIFTS),
        *(searched(4, group) for group in GROUP_SIZES),
    )
}
# What users call the quantiser's defaults.
ALIASES = {"int4": searched(4, 32), "int8-grouped": searched(8, 32)}


def weight_format(name: str) -> Format:
    if found := ALIASES.get(name) or FORMATS.get(name) or FORMATS.get(name.upper()):
        return found
    known = ", ".join([*ALIASES, *(each.name for each in GGUF_TYPES)])
    raise ValueError(f"there is no weight format called {name!r}; choose from {known}")
