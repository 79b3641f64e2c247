"""What stored bits mean, in NumPy: for checking scales, and for handing codes back."""

from __future__ import annotations

from collections.abc import Mapping

import ml_dtypes
import numpy as np

from tecore.formats.format import CHUNK, Field, Format
from tecore.formats.panels import Panels

Fields = dict[Field, np.ndarray]  # the bits of each, [N, count]


def _unsigned(data: np.ndarray, size: int) -> np.ndarray:
    return np.ascontiguousarray(data).view(f"<u{size}")


def field_values(field: Field, bits: np.ndarray) -> np.ndarray:
    """Float64, from the bits of a float field."""
    raw = bits.astype(f"u{field.nbytes}")
    if field.dtype == "e8m0":
        return np.where(raw == 255, np.nan, np.ldexp(1.0, raw.astype(np.int32) - 128))
    if field.dtype == "e4m3":
        return raw.view(ml_dtypes.float8_e4m3fn).astype(np.float64) / 2
    if field.dtype == "e7m5":
        return np.ldexp(1 + (raw >> 4 & 31) / 32, (raw >> 9).astype(np.int32) - 63)
    with np.errstate(invalid="ignore"):
        dtype = ml_dtypes.bfloat16 if field.dtype == "bfloat16" else field.dtype
        return raw.view(dtype).astype(np.float64)


def zero_points(form: Format, fields: Fields) -> np.ndarray | None:
    if not isinstance(form.zero, Field):
        return None
    return (fields[form.zero] & (15 if form.zero.dtype == "e7m5" else 255)).astype(np.uint8)


def file_floats(form: Format, data: np.ndarray) -> np.ndarray:
    """The float scales and offsets of GGUF blocks [..., a block's bytes], as [..., count]."""
    assert form.unpack

    def read(at: int, size: int = 1) -> np.ndarray:
        return data[..., at : at + size].view(f"<u{size}")[..., 0]

    unpacked = form.unpack(read)
    values = [
        field_values(field, unpacked[field.name](nth))
        for field in (*form.scale, *form.offset)
        for nth in range(form.block // field.span * field.is_float)
    ]
    return np.stack(values, axis=-1)


def of_stored(form: Format, stored: Mapping[str, np.ndarray]) -> tuple[np.ndarray, Fields]:
    """The codes and fields in the arguments of a coded format's packer."""
    return stored["codes"], {f: _unsigned(stored[f.name], f.nbytes) for f in form.fields}


def of_rows(form: Format, rows: np.ndarray, k: int) -> tuple[np.ndarray, Fields]:
    """The codes and fields of a coded format, in the result of `Panels.to_rows`."""
    layout, chunks = Panels(form, 1, 8), np.arange(-(-k // CHUNK))
    codes = np.zeros((len(rows), len(chunks), CHUNK), np.uint8)
    for plane in layout.planes:
        for first in range(0, CHUNK, plane.run):
            byte, shift = plane.place(first)
            at = layout.codes_at(plane, chunks, byte)[:, None] + np.arange(plane.run)
            part = rows[:, at] >> shift & (1 << plane.bits) - 1
            codes[..., first : first + plane.run] |= part << plane.low
    fields = {}
    for field in form.fields:
        starts = range(0, k, field.span) if field.span else [0]
        at = np.array([layout.field_at(field, *divmod(each, CHUNK)) for each in starts], np.int64)
        fields[field] = _unsigned(
            rows[:, (at[:, None] + np.arange(field.nbytes)).ravel()], field.nbytes
        )
    return codes.reshape(len(rows), len(chunks) * CHUNK)[:, :k], fields


def terms(form: Format, codes: np.ndarray, fields: Fields) -> tuple[np.ndarray, np.ndarray]:
    """Of a coded format: scale * code, and what is added to that, in float64."""

    def spread(values: np.ndarray) -> np.ndarray:
        return np.repeat(values, codes.shape[1] // max(values.shape[1], 1), axis=1)

    scale, *offset = (spread(field_values(f, fields[f])) for f in (*form.scale, *form.offset))
    zeros = zero_points(form, fields)
    return scale * codes, sum(offset) - scale * (form.zero if zeros is None else spread(zeros))
