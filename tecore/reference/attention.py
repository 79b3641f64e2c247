"""Attention for one request, with the whole matrix of logits in memory."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tecore.reference.bounds import F32_EPS, Array, Expected, ulp, wide

# The norm of a row's error, as a share of the row's norm.
ROW_ERROR = {"bfloat16": 6e-3, "float16": 1e-3, "float32": 1e-5}
# That share covers logits whose terms sum to this in magnitude, as normal inputs' do. Larger
# logits lose more to float32 itself, whatever the kernel.
ORDINARY_LOGIT = 32.0


def attention(
    query: Array,
    key: Array,
    value: Array,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    rows: Array | None = None,
    score: Callable[[Array, int, Array, Array], Array] | None = None,
) -> Expected:
    """query is [Lq,Hq,D]; key is [L,Hkv,D], value [L,Hkv,Dv]. `rows` picks queries to compute.

    `score` takes a head's logits, the head, and the queries' and keys' positions, which broadcast.
    """
    queries, heads, dim = query.shape
    keys, kv_heads, _ = key.shape
    rows = np.arange(queries) if rows is None else rows
    scale = dim**-0.5 if scale is None else scale
    positions = (keys - queries + rows)[:, None]
    ahead = np.arange(keys) - positions  # of each key, from each query
    seen = ahead <= 0 if causal else np.ones(ahead.shape, bool)
    if window is not None:
        seen &= np.abs(ahead) < window

    out = np.zeros((len(rows), heads, value.shape[-1]))
    bound = np.zeros((len(rows), heads))
    group = heads // kv_heads
    for kv_head in range(kv_heads):
        k, v = wide(key[:, kv_head]), wide(value[:, kv_head])
        k_size, v_norm = np.abs(k), np.linalg.norm(v, axis=-1)
        for head in range(kv_head * group, (kv_head + 1) * group):
            q = wide(query[rows, head]) * scale
            logit, size = q @ k.T, np.abs(q) @ k_size.T
            if softcap:
                logit = softcap * np.tanh(logit / softcap)
            if alibi_slopes is not None:
                bias = float(alibi_slopes[head]) * ahead
                logit, size = logit + bias, size + np.abs(bias)
            if score is not None:
                logit = score(logit, head, positions, np.arange(keys))
                size = size + np.where(np.isfinite(logit), np.abs(logit), 0)
            logit = np.where(seen, logit, -np.inf)
            sink = -np.inf if sinks is None else float(sinks[head])
            top = logit.max(axis=-1, keepdims=True, initial=max(sink, -1e300))
            p = np.exp(logit - top)
            p /= np.maximum(p.sum(axis=-1, keepdims=True) + np.exp(sink - top), 1)  # or no key
            out[:, head] = p @ v

            norm = np.linalg.norm(out[:, head], axis=-1)
            drift = p * 2 * F32_EPS * np.maximum(size - ORDINARY_LOGIT, 0)
            bound[:, head] = (ROW_ERROR[query.dtype.name] + drift.sum(-1)) * norm + drift @ v_norm
    underflow = np.sqrt(dim) * ulp(np.zeros(1), query.dtype)  # a sink can take all the weight
    return Expected(out, bound + underflow, query.dtype, by_row=True)
