"""Small, awkward workloads that show whether a kernel is right on this machine."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from tecore.bench.workloads import (
    Attention,
    CacheWrite,
    Matmul,
    Norm,
    NormQuant,
    Quant,
    Rotary,
    SiluAndMul,
    Workload,
)

Sizes = Mapping[str, int]
Builder = Callable[[str, Sizes], list[Workload]]

# One row with a vector tail, and enough rows for several threads.
_SHAPES = (1, 77), (131, 1000)
_BOTH = False, True
_REQUESTS = (1, 1500), (70, 70), (5, 133), (1, 1)


def _norm(fused: bool) -> Builder:
    return lambda dtype, _: [Norm(dtype, *shape, fused) for shape in _SHAPES]


def _norm_quant(fused: bool) -> Builder:
    return lambda dtype, _: [
        NormQuant(dtype, *shape, fused, symmetric) for shape in _SHAPES for symmetric in _BOTH
    ]


def _quant(static: bool) -> Builder:
    return lambda dtype, _: [
        Quant(dtype, *shape, static, symmetric) for shape in _SHAPES for symmetric in _BOTH
    ]


def _matmul(form: str) -> Builder:
    def build(dtype: str, sizes: Sizes) -> list[Workload]:
        n, k = sizes.get("n", 203), sizes.get("k", 301)
        return [
            Matmul(dtype, m, n, k, form, symmetric=not extras, bias=extras, backend="te")
            for m, extras in ((1, False), (7, True), (67, False), (67, True))
        ]

    return build


def _silu_and_mul(dtype: str, _: Sizes) -> list[Workload]:
    return [SiluAndMul(dtype, *shape) for shape in _SHAPES]


def _rotary(dtype: str, _: Sizes) -> list[Workload]:
    return [
        Rotary(dtype, tokens, 5 * 72, 3 * 72, 72, neox) for tokens in (1, 131) for neox in _BOTH
    ]


def _cache_write(dtype: str, sizes: Sizes) -> list[Workload]:
    return [CacheWrite(dtype, _REQUESTS[1:], 6, 2, sizes.get("head_dim", 64), 16)]


def _attention(dtype: str, sizes: Sizes) -> list[Workload]:
    shape = _REQUESTS, 6, 2, sizes.get("head_dim", 64)
    return [
        Attention(dtype, *shape, block_size=32),
        Attention(dtype, *shape, block_size=16, window=50, softcap=5.0, biased=True),
    ]


CHECKS: dict[str, Builder] = {
    "rms_norm": _norm(fused=False),
    "fused_add_rms_norm": _norm(fused=True),
    "rms_norm_quant": _norm_quant(fused=False),
    "fused_add_rms_norm_quant": _norm_quant(fused=True),
    "static_quant": _quant(static=True),
    "dynamic_quant": _quant(static=False),
    "silu_and_mul": _silu_and_mul,
    "rotary_embedding": _rotary,
    "linear": _matmul("linear"),
    "quant_linear": _matmul("quant_linear"),
    "scaled_mm": _matmul("scaled_mm"),
    "cache_write": _cache_write,
    "attention": _attention,
}
