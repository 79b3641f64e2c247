"""Layers that keep a state, one token after another."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tecore.reference.bounds import F32_EPS, Array, Expected, rounded_once, ulp, wide

# Of the largest result that a state and a query of those sizes could give.
RECURRENCE_ERROR = 1e-5
_NEGLIGIBLE = 1e-15  # kernels drop what has decayed by 2^-60


class Updates(NamedTuple):
    """Each token's step of each head: S <- decay S + key value^T."""

    decays: Array  # [tokens, heads]
    keys: Array  # [tokens, heads, key_dim]
    values: Array  # [tokens, heads, value_dim]

    def applied(self, state: Array) -> Array:
        for decay, key, value in zip(*self, strict=True):
            state = _stepped(state, decay, key, value)
        return state


class Outputs(NamedTuple):
    """A recurrence's rows, [tokens, heads, value_dim], and how long each one's error may be."""

    rows: Array
    errors: Array

    def scaled(self, factors: Array) -> Outputs:
        return Outputs(self.rows * factors, self.errors * np.abs(factors).max(axis=-1))

    def gated(self, gate: Array) -> Outputs:
        return self.scaled(silu(wide(gate)))

    def normed(self, weight: Array, epsilon: float) -> Outputs:
        squares = np.mean(self.rows**2, axis=-1, keepdims=True)
        return self.scaled(wide(weight) / np.sqrt(squares + epsilon))

    def expected(self, dtype: DTypeLike) -> Expected:
        rounding = np.linalg.norm(ulp(self.rows, dtype), axis=-1)
        return Expected(self.rows, self.errors + rounding + _NEGLIGIBLE, np.dtype(dtype), True)


def _softplus(x: Array) -> Array:
    return np.logaddexp(0, x)


def silu(x: Array) -> Array:
    return x * np.exp(-_softplus(-x))


def _unit(x: Array) -> Array:
    return x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + 1e-6)


def _stepped(state: Array, decay: Array, key: Array, value: Array) -> Array:
    return decay[:, None, None] * state + key[:, :, None] * value[:, None, :]


def _read(state: Array, query: Array) -> Array:
    return (query[:, None, :] @ state)[:, 0]


def _outputs(state: Array, queries: Array, updates: Updates) -> Outputs:
    rows, sizes = np.empty_like(updates.values), np.empty_like(updates.decays)
    for token, update in enumerate(zip(*updates, strict=True)):
        state = _stepped(state, *update)
        rows[token] = _read(state, queries[token])
        sizes[token] = np.linalg.norm(state, axis=(1, 2))
    return Outputs(rows, RECURRENCE_ERROR * sizes * np.linalg.norm(queries, axis=-1))


def gated_delta_rule(
    state: Array,
    query: Array,
    key: Array,
    value: Array,
    a: Array,
    b: Array,
    rate: Array,
    bias: Array,
) -> tuple[Outputs, Updates]:
    """`state` is [heads, key_dim, value_dim]. Each head has its own query and key."""
    decays = np.exp(wide(rate) * _softplus(wide(a) + bias))
    strengths = np.exp(-_softplus(-wide(b)))
    updates = Updates(decays, _unit(wide(key)), wide(value))
    running = wide(state)
    for decay, k, v, strength in zip(*updates, strengths, strict=True):
        v[...] = strength[:, None] * (v - decay[:, None] * _read(running, k))
        running = _stepped(running, decay, k, v)
    queries = _unit(wide(query)) / np.sqrt(query.shape[-1])
    return _outputs(wide(state), queries, updates), updates


def mamba2_scan(
    state: Array,
    query: Array,
    key: Array,
    value: Array,
    a: Array,
    rate: Array,
    bias: Array,
    skip: Array,
    step_limits: tuple[float, float] = (0.0, np.inf),
) -> tuple[Outputs, Updates]:
    """The paper calls query, key, value, rate and skip C, B, x, A and D."""
    steps = np.clip(_softplus(wide(a) + bias), *step_limits)
    updates = Updates(np.exp(wide(rate) * steps), wide(key), steps[..., None] * wide(value))
    rows, errors = _outputs(wide(state), wide(query), updates)
    skipped = wide(skip)[:, None] * wide(value)
    errors += RECURRENCE_ERROR * np.linalg.norm(skipped, axis=-1)
    return Outputs(rows + skipped, errors), updates


def causal_conv(
    rows: Array,
    weight: Array,
    bias: Array | None,
    activated: bool,
    gate: Array | None,
    dtype: DTypeLike,
) -> Expected:
    """`weight` is [width, channels]. The first width - 1 `rows` come before the first result."""
    windows = np.lib.stride_tricks.sliding_window_view(wide(rows), len(weight), axis=0)
    terms, offset = windows * wide(weight).T, 0.0 if bias is None else wide(bias)
    value = terms.sum(axis=-1) + offset
    error = (len(weight) + 16) * F32_EPS * (np.abs(terms).sum(axis=-1) + np.abs(offset))
    factor = 1.0 if gate is None else wide(gate)
    value = silu(value) if activated else value
    return rounded_once(value * factor, error * np.abs(factor), np.dtype(dtype))
