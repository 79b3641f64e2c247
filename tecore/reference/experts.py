"""A mixture of experts, in float64."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import DTypeLike

from tecore.reference.bounds import F32_EPS, Array, Expected, require, rounded_once, wide


def routing(logits: Array, k: int, sigmoid: bool, renormalize: bool) -> tuple[Array, Array]:
    z = wide(logits)
    ids = np.argsort(-z, axis=-1, kind="stable")[..., :k]
    logs = -np.logaddexp(0, -z) if sigmoid else z - np.logaddexp.reduce(z, axis=-1, keepdims=True)
    chosen = np.take_along_axis(logs, ids, axis=-1)
    if renormalize:
        chosen = chosen - np.logaddexp.reduce(chosen, axis=-1, keepdims=True)
    return np.exp(chosen), ids


def check_routing(
    logits: Array, sigmoid: bool, renormalize: bool, weights: Array, ids: Array
) -> None:
    wanted, wanted_ids = routing(logits, ids.shape[-1], sigmoid, renormalize)
    require(ids == wanted_ids, "ids", got=ids, expected=wanted_ids)
    Expected(wanted, 1e-5 * wanted + 1e-37, np.dtype(np.float32)).check(weights, "weights")


def check_routing_by_score(
    weights: Array,
    ids: Array,
    *,
    logits: Array,
    sigmoid: bool,
    renormalize: bool,
    bias: Array | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_best: int = 1,
    scale: float = 1.0,
    expert_scales: Array | None = None,
    eps: float = 0.0,
) -> None:
    z = wide(logits)
    logs = -np.logaddexp(0, -z) if sigmoid else z - np.logaddexp.reduce(z, axis=-1, keepdims=True)
    scores = np.exp(logs)
    keys = (scores if bias is None else scores + wide(bias)).reshape(*z.shape[:-1], groups, -1)
    merits = np.sort(keys, axis=-1)[..., -group_best:].sum(axis=-1)
    places = np.argsort(np.argsort(-merits, axis=-1, kind="stable"), axis=-1)
    keys = np.where(places[..., None] < top_groups, keys, -np.inf).reshape(z.shape)
    wanted_ids = np.argsort(-keys, axis=-1, kind="stable")[..., : ids.shape[-1]]
    require((ids >= 0) & (ids < z.shape[-1]), "ids", got=ids, expected=wanted_ids)
    # Float32 may order experts otherwise where their keys differ by no more than it rounds.
    found_keys, wanted_keys = (np.take_along_axis(keys, each, -1) for each in (ids, wanted_ids))
    require(np.isclose(found_keys, wanted_keys, 1e-6, 0), "ids", got=ids, expected=wanted_ids)
    wanted = np.take_along_axis(scores, ids, axis=-1)
    if renormalize:
        wanted = wanted / (wanted.sum(axis=-1, keepdims=True) + eps)
    wanted = wanted * scale * (1 if expert_scales is None else wide(expert_scales)[ids])
    Expected(wanted, 1e-5 * np.abs(wanted) + 1e-37, np.dtype(np.float32)).check(weights, "weights")


def activated(x: Array, act: str) -> Array:
    """`act` is the name that `Experts` takes, or that of its row-wise op."""
    y, act = wide(x), act.removesuffix("_and_mul")
    if act in ("relu2", "squared_relu"):
        return np.asarray(np.maximum(y, 0) ** 2)
    g, u = (y[..., ::2], y[..., 1::2]) if act == "swigluoai" else np.split(y, 2, axis=-1)
    if act.startswith("swigluoai"):
        g, u = np.minimum(g, 7), np.clip(u, -7, 7)
        return np.asarray((u + 1) * g / (1 + np.exp(-1.702 * g)))
    if act == "gelu":
        return np.asarray(
            g * (1 + np.vectorize(math.erf, otypes=[float])(g / math.sqrt(2))) / 2 * u
        )
    z = g if act == "silu" else 2 * math.sqrt(2 / math.pi) * (g + 0.044715 * g**3)
    return np.asarray(g / (1 + np.exp(-z)) * u)


def combined(results: Array, weights: Array, dtype: DTypeLike) -> Expected:
    terms = wide(results).reshape(*weights.shape, -1) * wide(weights)[..., None]
    error = weights.shape[1] * F32_EPS * np.abs(terms).sum(axis=1)
    return rounded_once(terms.sum(axis=1), error, np.dtype(dtype))


def check_routed(got: Array, rows: Array, stacked: Array, ids: Array) -> None:
    """Within what rounding the activations to 8 bits explains."""
    matrices = stacked.reshape(-1, got.shape[1], stacked.shape[1])
    wanted = np.stack([matrices[e] @ row for e, row in zip(ids, wide(rows), strict=True)])
    bound = 0.06 * np.linalg.norm(wanted, axis=-1)
    Expected(wanted, bound, got.dtype, by_row=True).check(got)


def mixture(
    x: Array,
    w13: Array,
    w2: Array,
    biases: tuple[Array | None, Array | None],
    weights: Array,
    ids: Array,
    act: str,
) -> Array:
    b13, b2 = (
        np.zeros(w.shape[:2]) if b is None else wide(b)
        for b, w in zip(biases, (w13, w2), strict=True)
    )
    out = np.zeros(x.shape)
    for (token, nth), e in np.ndenumerate(ids):
        inner = activated(wide(w13[e]) @ wide(x[token]) + b13[e], act)
        out[token] += float(weights[token, nth]) * (wide(w2[e]) @ inner + b2[e])
    return out
