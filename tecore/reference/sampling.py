"""Sampling and log-probabilities."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tecore.reference.bounds import F32_EPS, Array, Expected, require, require_form, wide

_SLACK = 1e-4  # on a logit, a mass or a race, within which float32 may decide either way


class Settings(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0


def probabilities(logits: Array, history: Array, settings: Settings, slack: float = 0.0) -> Array:
    """Of each token, for one row. A positive `slack` loosens top-p and min-p."""
    x, penalty = wide(logits), settings.repetition_penalty
    x[history] = np.where(x[history] > 0, x[history] / penalty, x[history] * penalty)
    if settings.temperature == 0:
        return wide(np.arange(len(x)) == x.argmax())
    weights = np.exp((x - x.max()) / settings.temperature)
    if 0 < settings.top_k < len(x):
        weights[x < np.sort(x)[-settings.top_k]] = 0
    if settings.top_p < 1:
        ranked = np.sort(weights)[::-1]
        needed = np.searchsorted(ranked.cumsum(), (settings.top_p + slack) * ranked.sum())
        weights[weights < ranked[min(needed, len(x) - 1)]] = 0
    weights[weights < min(settings.min_p * (1 - slack), 1)] = 0
    return weights / weights.sum()


def _split_mix(word: int) -> int:
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        word %= 1 << 64
        word = (word ^ word >> shift) * multiplier
    word %= 1 << 64
    return word ^ word >> 31


def waiting_times(seed: int, position: int, count: int) -> Array:
    """Each token's exponential variate."""
    high, low = divmod(_split_mix(_split_mix(seed) + (position + 1) * 0x9E3779B97F4A7C15), 1 << 32)
    bits = np.arange(count, dtype=np.uint32) * np.uint32(0x9E3779B9) + np.uint32(low)
    bits = (bits ^ bits >> 16) * np.uint32(0x7FEB352D) ^ np.uint32(high)
    bits = (bits ^ bits >> 15) * np.uint32(0x846CA68B)
    return -np.log1p(-(wide(bits >> 1) + 0.5) / 2**31)


def check_draws(
    logits: Array, history: Array, settings: Settings, seed: int, position: int, tokens: Array
) -> None:
    """Each row's token passes the filters, and no other that does beats it in the race."""
    require_form(tokens, logits.shape[:1], np.int32, "tokens")
    require((tokens >= 0) & (tokens < logits.shape[1]), "tokens", got=tokens)
    drawn, best = np.empty((2, len(tokens)))
    for row, token in enumerate(tokens):
        times = waiting_times(seed, position + row, logits.shape[1])
        loose, tight = (probabilities(logits[row], history, settings, s) for s in (_SLACK, -_SLACK))
        drawn[row], best[row] = (loose / times)[token], (loose / times)[tight > 0].max()
    require(drawn >= best * (1 - _SLACK), "the race", token=tokens, score=drawn, best=best)


def log_probs(logits: Array, tokens: Array) -> Expected:
    shifted = wide(logits) - wide(logits).max(-1, keepdims=True)
    value = shifted[np.arange(len(tokens)), tokens] - np.log(np.exp(shifted).sum(-1))
    return Expected(value, F32_EPS * (64 + 2 * np.abs(value)), np.dtype(np.float32))
