"""The workloads that one decoder layer of a model makes."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from tecore.models import ModelShape

MAX_DECODE_TOKENS = 32  # a step of up to this many tokens is taken for a batch of decodes
DECODE_KEYS = 1024


def cold_bytes() -> int:
    """Enough weights to overflow all the last-level caches that this process may use."""
    caches = {}
    for cpu in os.sched_getaffinity(0):
        folder = Path(f"/sys/devices/system/cpu/cpu{cpu}/cache/index3")
        try:
            kibibytes = int((folder / "size").read_text().strip().removesuffix("K"))
            caches[(folder / "shared_cpu_list").read_text()] = kibibytes << 10
        except (OSError, ValueError):
            continue
    return min(max(3 * sum(caches.values()), 128 << 20), 1 << 30)


def _norm(model: ModelShape, dtype: str, tokens: int) -> Iterator[Workload]:
    for fused in False, True:
        yield Norm(dtype, tokens, model.hidden_size, fused)


def _quant(model: ModelShape, dtype: str, tokens: int) -> Iterator[Workload]:
    for static, symmetric in (True, True), (False, True), (False, False):
        yield Quant(dtype, tokens, model.hidden_size, static, symmetric)
    for fused in False, True:
        yield NormQuant(dtype, tokens, model.hidden_size, fused)


def _small(model: ModelShape, dtype: str, tokens: int) -> Iterator[Workload]:
    yield SiluAndMul(dtype, tokens, model.intermediate_size)
    query, key = model.num_heads * model.head_dim, model.num_kv_heads * model.head_dim
    yield Rotary(dtype, tokens, query + key, query, model.head_dim)


def _matmul(model: ModelShape, dtype: str, tokens: int) -> Iterator[Workload]:
    decode = tokens <= MAX_DECODE_TOKENS
    cold = cold_bytes() if decode else 0
    for form in "linear", "quant_linear":
        for label, (n, k) in model.linears.items():
            if decode or label != "lm_head":  # a prefill needs the logits of its last token only
                yield Matmul(dtype, tokens, n, k, form, cold_bytes=cold, label=label)


def _attention(model: ModelShape, dtype: str, tokens: int) -> Iterator[Workload]:
    if not model.attention_covered:
        return
    heads = model.num_heads, model.num_kv_heads, model.head_dim
    prefill = ((tokens, tokens),)
    yield CacheWrite(dtype, prefill, *heads)
    decodes = ((1, DECODE_KEYS),) * tokens
    yield Attention(dtype, decodes if tokens <= MAX_DECODE_TOKENS else prefill, *heads)


GROUPS = {
    "norm": _norm,
    "quant": _quant,
    "small": _small,
    "matmul": _matmul,
    "attention": _attention,
}


def workloads(
    model: ModelShape, groups: Sequence[str], dtype: str, tokens: Sequence[int]
) -> list[Workload]:
    return [work for g in groups for count in tokens for work in GROUPS[g](model, dtype, count)]
