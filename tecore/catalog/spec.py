"""Specs: which kernel is wanted, whatever the target."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

FLOAT_DTYPES = ("bfloat16", "float16", "float32")


MAX_HEAD_DIM = 1024
MAX_BLOCK_SIZE = 8192
MAX_FEATURES = 1 << 22  # N and K of a matmul
MAX_INT8_DEPTH = (1 << 17) - 1  # beyond it, K products of -128 * -128 overflow int32

# Kernels take these sizes at run time. In a spec they only choose among tuning records.
# Where no record has the same HINTS, one with others serves.
HINTS = frozenset({"heads", "kv_heads"})
_RUN_TIME_SIZES = HINTS | {"n", "k"}

Config = Mapping[str, int | str]  # a schedule's knobs


@dataclass(frozen=True)
class Knob:
    name: str
    choices: tuple[int | str, ...]  # in order, so that neighbours behave alike
    default: int | str
    regime: str = "both"  # or "decode" or "prefill", if it matters to those token counts only
    live: bool = False  # a schedule can take it as a run-time value, so a trial needs no compiling


@dataclass(frozen=True, order=True)
class Spec:
    """An op, the dtype of its activations (of its weights, for packing), and its fixed sizes."""

    op: str
    dtype: str
    sizes: tuple[tuple[str, int], ...] = ()
    # What else shapes the binary, by name: an operand's Format, or a definition that is fused in.
    variant: tuple[tuple[str, str], ...] = ()
    # The text of users' definitions, for the compiler alone: `variant` holds a digest of each.
    definitions: tuple[tuple[str, str], ...] = field(default=(), compare=False, repr=False)

    @classmethod
    def of(cls, op: str, dtype: str, **sizes: int) -> Spec:
        return cls(op, dtype, tuple(sorted(sizes.items())))

    def varied(self, **variant: str) -> Spec:
        """With these entries of `variant` set, or removed where they are empty."""
        merged = {**dict(self.variant), **variant}
        return replace(self, variant=tuple(sorted(pair for pair in merged.items() if pair[1])))

    def choice(self, name: str) -> str:
        """An entry of `variant`, or "" if there is none."""
        return dict(self.variant).get(name, "")

    def defining(self, role: str, name: str, text: str) -> Spec:
        """With a user's definition, as `text` of any form, under the variant `role`."""
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        texts = {**dict(self.definitions), role: text}
        return replace(self.varied(**{role: f"{name}_{digest}"}), definitions=tuple(texts.items()))

    def definition(self, role: str) -> str:
        """The text given to `defining`, or ""."""
        return dict(self.definitions).get(role, "")

    def of_op(self, op: str, dtype: str = "") -> Spec:
        """Another op's spec, of the same sizes and variant."""
        return replace(self, op=op, dtype=dtype or self.dtype)

    def hinted(self, **sizes: object) -> Spec:
        """With those of `sizes` that are HINTS in place of its own."""
        hints = {name: size for name in HINTS if isinstance(size := sizes.get(name), int) and size}
        fixed = {name: size for name, size in self.sizes if name not in HINTS}
        return replace(self, sizes=tuple(sorted({**fixed, **hints}.items())))

    def __getitem__(self, size: str) -> int:
        return dict(self.sizes)[size]

    @property
    def name(self) -> str:
        sizes = (f"{size}{value}" for size, value in self.sizes)
        return "_".join([self.op, self.dtype, *sizes, *map("_".join, self.variant)])

    @property
    def compiled(self) -> Spec:
        """The part that shapes the binary."""
        fixed = tuple(size for size in self.sizes if size[0] not in _RUN_TIME_SIZES)
        return replace(self, sizes=fixed)

    @property
    def tuned(self) -> Spec:
        """The spec of the tuning record. Kernels that share packed data share one config."""
        from tecore.catalog import all_ops  # whose files import this one

        return all_ops()[self.op].tuned(self) if self.op in all_ops() else self


def check_head_dim(head_dim: int) -> None:
    if head_dim % 8 or not 0 < head_dim <= MAX_HEAD_DIM:
        raise ValueError(
            f"head_dim (the head size) is {head_dim}; wanted a multiple of 8 up to {MAX_HEAD_DIM}"
        )


def check_block_size(block_size: int) -> None:
    if block_size % 16 or not 0 < block_size <= MAX_BLOCK_SIZE:
        raise ValueError(
            f"block_size is {block_size}; wanted a multiple of 16 up to {MAX_BLOCK_SIZE}"
        )
