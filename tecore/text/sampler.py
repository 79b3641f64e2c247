"""Drawing tokens from logits."""

from __future__ import annotations

import math
import numbers
import secrets
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np

from tecore.api import dispatch
from tecore.api.paged import integer
from tecore.catalog.sampling import LOG_PROBS, SAMPLE
from tecore.catalog.spec import MAX_FEATURES


class Sampler:
    """Checked settings. A token depends only on them, its logits and the tokens before it."""

    def __init__(
        self,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        min_p: float | None,
        repetition_penalty: float | None,
        seed: int | None,
        suppressed: Iterable[int] = (),
    ) -> None:
        top_k = 0 if top_k is None else integer(top_k, "top_k")
        if top_k < 0:
            raise ValueError(f"top_k is {top_k}; wanted 1 or more, or 0 for no limit")
        penalty = 1 if repetition_penalty is None else repetition_penalty
        self._penalty = _number(penalty, "repetition_penalty", 1e-6, 1e6)
        seed = secrets.randbits(63) if seed is None else integer(seed, "seed")
        self._settings = (
            _number(temperature, "temperature", 0, math.inf),
            min(top_k, MAX_FEATURES),
            _number(1 if top_p is None else top_p, "top_p", 0, 1),
            _number(0 if min_p is None else min_p, "min_p", 0, 1),
            self._penalty,
            (seed + (1 << 63)) % (1 << 64) - (1 << 63),  # its low 64 bits
        )
        self._suppressed = np.array([x for x in suppressed if 0 <= x < MAX_FEATURES], np.intp)
        self._token = np.empty(1, np.int32)

    def draw(self, logits: np.ndarray, text: array[int]) -> int:
        """The token after `text`, from one row of logits; NO_TOKEN if they are not numbers.

        The logits of suppressed tokens are overwritten.
        """
        if len(self._suppressed):
            logits[self._suppressed[self._suppressed < len(logits)]] = -np.inf
        history = None
        if self._penalty != 1:
            history = np.array(text, np.int32)
            history = history[history < len(logits)]  # a draft model may have fewer ids
        sample = dispatch.kernel(SAMPLE).caller()
        sample(self._token, logits[None], history, *self._settings, len(text))
        return int(self._token[0])


def log_probs_of(logits: np.ndarray, tokens: Any) -> np.ndarray:
    """Each row's log-probability of its token."""
    out = np.empty(len(logits), np.float32)
    dispatch.kernel(LOG_PROBS).caller()(out, logits, np.array(tokens, np.int32))
    return out


def _number(value: Any, name: str, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not low <= float(value) <= high or math.isinf(value):
        wanted = f"{low:g} to {high:g}" if high < math.inf else f"a finite number from {low:g} up"
        raise ValueError(f"{name} is {value}; wanted {wanted}")
    return float(value)
