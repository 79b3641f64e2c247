"""How a cache stores keys and values, whatever the dtype of the queries."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import ml_dtypes
import numpy as np

GROUP = 16  # tokens that are laid out together
SCALE_BYTES = 4

# "scaled16": see `_scaled_codes`.
HALF_BIAS = 15
WIDENING_MASK = 3  # of a row's scale word
NAN_WORD = 0x7FC00000


@dataclass(frozen=True)
class KVFormat:
    """How one row, which is one token of one head, is stored.

    A format with `own_scales` has a float32 scale for each row. A block of one head holds all its
    codes, and then its scales. "int8" stores the row times `rotation`, as levels from -127 to 127.
    """

    name: str
    storage: str  # the dtype of the cache's arrays
    fp8: Any = None  # the type whose bits those are; the caller gives one scale for the cache
    own_scales: bool = False

    @property
    def integer(self) -> bool:
        return self.storage == "int8"

    @property
    def widens(self) -> bool:
        """Whether a row may trade bits of mantissa for exponent."""
        return self.own_scales and not self.integer

    def row_length(self, dim: int) -> int:
        return dim + (SCALE_BYTES // np.dtype(self.storage).itemsize) * self.own_scales

    def encoded(self, values: np.ndarray) -> np.ndarray:
        """The stored rows that the kernels are held to, worked out in float64."""
        wide = values.astype(np.float64)
        if self.fp8:
            largest = float(ml_dtypes.finfo(self.fp8).max)
            return wide.clip(-largest, largest).astype(self.fp8).view(np.uint8)
        if self.widens:
            return _scaled_codes(values.astype(np.float32))
        if not self.integer:
            return values.astype(self.storage)
        rotated = wide @ rotation(wide.shape[-1])
        scales = np.abs(rotated).max(axis=-1, keepdims=True) / 127
        levels = np.rint(rotated / np.where(scales, scales, 1)).astype(np.int8)
        return np.concatenate([levels, scales.astype(np.float32).view(np.int8)], axis=-1)

    def decoded(self, rows: np.ndarray) -> np.ndarray:
        """The values of stored rows, each in plain order and followed by its scale."""
        if not self.own_scales:
            return rows.view(self.fp8 or rows.dtype).astype(np.float32)
        codes, scales = np.split(rows, [-self.row_length(0)], axis=-1)
        scales = np.ascontiguousarray(scales).view(np.float32)
        if self.widens:
            return _scaled_values(codes.view(np.uint16), scales)
        return (codes * scales) @ rotation(codes.shape[-1]).T


KV_FORMATS = {
    each.name: each
    for each in (
        *(KVFormat(name, name) for name in ("bfloat16", "float16", "float32")),
        KVFormat("scaled16", "float16", own_scales=True),
        KVFormat("fp8_e4m3", "uint8", ml_dtypes.float8_e4m3fn),
        KVFormat("fp8_e5m2", "uint8", ml_dtypes.float8_e5m2),
        KVFormat("int8", "int8", own_scales=True),
    )
}
ALIASES = {"fp8": "fp8_e4m3"}


@dataclass(frozen=True)
class KVRows:
    """What a cache keeps for one token of one head.

    A `latent` cache's value is the first part of its key. It keeps the key alone, in plain order:
    that part as a row of the format, and then the rest as another, since their magnitudes differ.
    """

    format: KVFormat
    key_dim: int
    value_dim: int
    latent: bool

    @property
    def key_parts(self) -> list[range]:
        """The channels of each row of the format that a key is made of."""
        cut = self.value_dim if self.latent else self.key_dim
        return [part for part in (range(cut), range(cut, self.key_dim)) if part]

    @property
    def lengths(self) -> tuple[int, int]:
        """The stored elements of a key, and of a value."""
        key = sum(self.format.row_length(len(part)) for part in self.key_parts)
        return key, 0 if self.latent else self.format.row_length(self.value_dim)

    def encoded_keys(self, keys: np.ndarray) -> np.ndarray:
        parts = [self.format.encoded(keys[..., part]) for part in self.key_parts]
        return np.concatenate(parts, axis=-1)

    def decoded(self, keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self.latent:
            return self.format.decoded(keys), self.format.decoded(values)
        parts = np.split(keys, [self.format.row_length(self.value_dim)], axis=-1)
        decoded = [self.format.decoded(part) for part in parts if part.shape[-1]]
        return np.concatenate(decoded, axis=-1), decoded[0]


def exponent_span(widening: int) -> int:
    """The exponents that a row of "scaled16" can hold, with one more above them to round up to."""
    return (32 << widening) - 3


def _scaled_codes(values: np.ndarray) -> np.ndarray:
    """Rows of "scaled16": float16, times a power of two that puts the largest near its top.

    Where the smallest would then be denormal, the row is widened: 1 to 3 bits of each mantissa go
    to the exponent, and the scale's lowest bits say how many. So no finite row overflows or
    underflows. A row that is not finite has zero codes, and a scale of NaN.
    """
    exponents = (values.view(np.int32) >> 23 & 255).astype(np.int64)
    top = exponents.max(axis=-1, keepdims=True)
    bottom = np.where(exponents, exponents, top).min(axis=-1, keepdims=True)
    widening = sum(top - bottom >= exponent_span(each) for each in range(WIDENING_MASK))
    base, mantissa = np.maximum(top - exponent_span(widening), 0), 10 - widening
    kept = (exponents > 0) & (top < 255)
    steps = np.rint(np.ldexp(np.where(kept, np.abs(values), 0), 127 + mantissa - exponents))
    magnitudes = np.where(kept, (exponents - base - 1 << mantissa) + steps.astype(np.int64), 0)
    codes = (magnitudes | np.signbit(values) << 15).astype(np.uint16)
    words = np.where(top < 255, base + HALF_BIAS << 23 | widening, NAN_WORD).astype(np.uint32)
    return np.concatenate([codes, words.view(np.uint16)], axis=-1).view(np.float16)


def _scaled_values(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    words, magnitudes = scales.view(np.uint32), codes.astype(np.uint32) & 0x7FFF
    base = (words & 0x7F800000) - np.uint32(HALF_BIAS << 23)
    bits = np.where(magnitudes, (magnitudes << 13 + (words & WIDENING_MASK)) + base, 0)
    values = (bits | codes.astype(np.uint32) >> 15 << 31).view(np.float32)
    return np.where(np.isnan(scales), scales, values)


def rotation_signs(head_dim: int) -> list[float]:
    """The diagonal of `rotation`'s first factor, for one of its blocks.

    These are the Rudin-Shapiro signs, which keep a constant row from becoming one spike.
    """
    size = head_dim & -head_dim
    return [(-1) ** (i & i >> 1).bit_count() / size**0.5 for i in range(size)]


def rotation(head_dim: int) -> np.ndarray:
    """An orthogonal matrix that spreads outlier channels over their row: signs, and then a
    Hadamard transform of each block of the largest power of two that divides the row."""
    signs = np.array(rotation_signs(head_dim))
    hadamard: np.ndarray = np.ones((1, 1))
    while len(hadamard) < len(signs):
        hadamard = np.kron([[1, 1], [1, -1]], hadamard)
    return np.kron(np.eye(head_dim // len(signs)), signs[:, None] * hadamard)


@dataclass(frozen=True)
class PageLayout:
    """The order within one block of one head, which the micro-kernels choose.

    Within a group, K is [token panel][step of dimensions][token][depth] and V is
    [dimension panel][step of tokens][dimension][depth]. V's last panel may be narrow.
    """

    depth: int
    key_panel: int
    value_panel: int
    value_spans_block: int  # a V panel runs through the whole block, not one group
    key_depth: int = 0  # if it is not `depth`
    key_offset: int = 0  # added to K's levels, where the instruction takes them unsigned

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> PageLayout:
        return cls(**{name: value for name, value in record.items() if name != "format"})

    def record(self) -> dict[str, int | str]:
        """What a library's manifest says. Only caches with integer keys have the last two."""
        fields = asdict(self)
        if not self.key_depth:
            del fields["key_depth"], fields["key_offset"]
        return {"format": "pages", **fields}

    def offsets(self, rows: KVRows, block_size: int) -> list[np.ndarray]:
        """Where each [token, element of its row] lies in a block of keys, and in one of values."""
        if rows.latent:
            return [np.arange(block_size * n).reshape(block_size, n) for n in rows.lengths]
        token, dim = np.ogrid[:block_size, : rows.key_dim]
        depth, panel = self.key_depth or self.depth, self.key_panel
        keys = (
            token // panel * panel * rows.key_dim
            + dim // depth * depth * panel
            + token % panel * depth
            + dim % depth
        )
        dim = np.arange(rows.value_dim)
        depth, span = self.depth, block_size if self.value_spans_block else GROUP
        first = dim // self.value_panel * self.value_panel
        width = np.minimum(self.value_panel, rows.value_dim - first)
        values = (
            token // span * span * rows.value_dim
            + first * span
            + token % span // depth * depth * width
            + (dim - first) * depth
            + token % depth
        )
        scale_length = rows.format.row_length(0)
        scales = token * scale_length + np.arange(scale_length)
        return [np.hstack([each, each.size + scales]) for each in (keys, values)]
