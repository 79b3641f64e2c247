"""Attention that no preset's layer calls: score functions, and a latent cache."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tecore import reference
from tecore.api.score import score
from tecore.catalog.case import Case
from tecore.catalog.lazy import Expr, te
from tecore.catalog.sample import Array, Sample, blank, normal, some
from tecore.catalog.spec import Spec

_PREFILL, _DOCUMENT = 2048, 128
_HEADS, _KV_HEADS, _HEAD_DIM = 32, 8, 128
_LATENT_HEADS, _LATENT_DIM, _VALUE_DIM, _LATENT_BLOCK = 20, 576, 512, 16


@score
def relative_bias(z: Expr, head: Expr, query: Expr, key: Expr, bias: te.Tensor) -> Expr:
    return z + bias[head, query - key]


@score
def same_document(z: Expr, head: Expr, query: Expr, key: Expr, documents: te.Tensor) -> Expr:
    return te.if_then_else(documents[query] == documents[key], z, -math.inf)


@dataclass(frozen=True)
class _OwnCase(Case):
    """It makes its own sample, and peers know it by its label."""

    make: Callable[[str], Sample] | None = None

    @property
    def name(self) -> str:
        return self.label

    @property
    def peer_op(self) -> str:
        return self.label

    def sample(self) -> Sample:
        assert self.make is not None
        return self.make(self.spec.dtype)


def _scored(
    options: dict[str, Any], in_numpy: Callable[..., Array], span: int, dtype: str
) -> Sample:
    """A causal prefill in runs of `span` tokens."""
    query = normal(0, (_PREFILL, _HEADS, _HEAD_DIM), dtype)
    key, value = (normal(seed, (_PREFILL, _KV_HEADS, _HEAD_DIM), dtype) for seed in (1, 2))
    out, rows = blank(query.shape, dtype), some(_PREFILL)

    def verify(got: Array) -> None:
        reference.attention(query, key, value, rows=rows, score=in_numpy).check(got[rows])

    def public(tecore: Any, _: str) -> Callable[[], Any]:
        """From plain arrays, as the peer's are, so packing them is timed too."""
        return partial(tecore.attention, query, key, value, out=out, **options)

    arguments = {"query": query, "key": key, "value": value, "output": out, **options}
    arguments["seq_lens"] = np.array([_PREFILL])
    flops = 2 * _PREFILL * (span + 1) * _HEADS * _HEAD_DIM
    return Sample(f"prefill 1x{_PREFILL}", arguments, ["output"], verify, public, flops=flops)


def _with_bias(dtype: str) -> Sample:
    bias = normal(3, (_HEADS, _PREFILL), np.float32)
    options = {"score": relative_bias, "bias": bias}
    return _scored(options, lambda z, head, q, k: z + bias[head, q - k], _PREFILL, dtype)


def _with_documents(dtype: str) -> Sample:
    ids = np.arange(_PREFILL, dtype=np.int32) // _DOCUMENT
    options = {"score": same_document, "documents": ids}
    return _scored(
        options, lambda z, _, q, k: np.where(ids[q] == ids[k], z, -np.inf), _DOCUMENT, dtype
    )


def _latent_decode(requests: int, keys: int, dtype: str) -> Sample:
    blocks, scale = requests * keys // _LATENT_BLOCK, _LATENT_DIM**-0.5
    cache = normal(1, (blocks, _LATENT_BLOCK, _LATENT_DIM), dtype)
    table = np.random.default_rng(0).permutation(blocks).astype(np.int32).reshape(requests, -1)
    query = normal(0, (requests, _LATENT_HEADS, _LATENT_DIM), dtype)
    out = blank((requests, _LATENT_HEADS, _VALUE_DIM), dtype)
    arguments = {"out": out, "query": query, "kv_cache": cache, "scale": scale}
    arguments |= {"block_tables": table, "seq_lens": np.full(requests, keys, np.int32)}

    def verify(got: Array) -> None:
        for index in some(requests, 4):
            key = cache[table[index]].reshape(keys, 1, _LATENT_DIM)
            reference.attention(query[[index]], key, key[..., :_VALUE_DIM]).check(got[[index]])

    def public(tecore: Any, _: str) -> Callable[[], Any]:
        return partial(tecore.ops.mla_decode_kvcache, **arguments)

    flops = 2 * requests * keys * _LATENT_HEADS * (_LATENT_DIM + _VALUE_DIM)
    return Sample(f"{requests}x{keys}", arguments, ["out"], verify, public, flops=flops)


def score_cases(dtype: str) -> list[Case]:
    spec = Spec.of("attention", dtype, head_dim=_HEAD_DIM)
    samples = {"relative_bias": _with_bias, "documents": _with_documents}
    return [_OwnCase(spec, _PREFILL, {}, label, make=make) for label, make in samples.items()]


def latent_cases(dtype: str) -> list[Case]:
    spec = Spec.of("attention", dtype, head_dim=_LATENT_DIM).varied(latent=str(_VALUE_DIM))
    return [
        _OwnCase(spec, requests, {}, "mla_decode", make=partial(_latent_decode, requests, keys))
        for requests, keys in ((1, 8192), (16, 1024))
    ]


GROUPS = {"latent": latent_cases, "score": score_cases}
