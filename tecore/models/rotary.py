"""The angles by which queries and keys turn, for each way of stretching a model's context."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tecore.models.fields import Fields

_COMMON = "rope_type type rope_theta partial_rotary_factor original_max_position_embeddings"
_FIELDS = {
    "default": "factor",
    "linear": "factor",
    "llama3": "factor low_freq_factor high_freq_factor",
    # transformers ignores attn_factor, which DeepSeek's distilled models carry.
    "yarn": "factor attention_factor beta_fast beta_slow mscale mscale_all_dim truncate finetuned "
    "attn_factor",
    "proportional": "factor",
    "longrope": "factor attention_factor short_factor long_factor",
}


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # radians a position, for each pair of channels
    gain: float = 1.0
    # LongRoPE: every position of a sequence longer than `long_after` turns by other frequencies.
    long_frequencies: tuple[float, ...] = ()
    long_after: int = 0

    def table(self, positions: int, variants: int) -> np.ndarray:
        """Cosines, then sines. With two variants, row 2p + 1 is position p of a long sequence."""
        both = np.array([self.frequencies, self.long_frequencies or self.frequencies])
        angles = (np.arange(positions)[:, None, None] * both[:variants]).reshape(-1, both.shape[1])
        return (self.gain * np.hstack([np.cos(angles), np.sin(angles)])).astype(np.float32)


def read_rotary(rope: Fields, head_dim: int, context: float) -> Rotary:
    """`rope` is transformers' rope_parameters, and `context` its max_position_embeddings."""
    key = rope.first("rope_type", "type")
    kind = rope.text(key, "default")
    if kind not in _FIELDS:
        raise rope.unsupported(key, ", ".join(_FIELDS))
    for unknown in sorted(rope.values.keys() - f"{_COMMON} {_FIELDS[kind]}".split()):
        if not rope.text(key) and unknown in " ".join(_FIELDS.values()).split():
            raise ValueError(f"{rope.path}{key} is missing, and {unknown} means nothing without it")
        raise rope.unsupported(unknown)
    share = rope.number("partial_rotary_factor", 1.0)
    width = head_dim if kind == "proportional" else int(head_dim * min(share, 1))
    if share > 1 or width < 2 or width % 2:
        raise rope.wrong("partial_rotary_factor", f"an even number of {head_dim} channels")
    theta = rope.number("rope_theta")
    if theta <= 1:
        raise rope.wrong("rope_theta", "more than 1")
    plain = theta ** -(np.arange(0, width, 2) / width)
    trained = rope.number("original_max_position_embeddings", context)

    if kind == "default":
        return Rotary(tuple(plain))
    if kind == "proportional":  # the whole head is paired, but only the fastest pairs turn
        turning = np.arange(len(plain)) < int(share * head_dim // 2)
        return Rotary(tuple(plain * turning / rope.number("factor", 1.0)))
    if kind == "linear":
        return Rotary(tuple(plain / rope.number("factor")))
    if kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        kept = _ramp(plain * trained / (2 * math.pi), low, high)
        return Rotary(tuple(plain * (kept + (1 - kept) / rope.number("factor"))))
    factor = rope.number("factor", context / trained)
    if kind == "yarn":
        return _yarn(rope, plain, theta, trained, factor)
    return _longrope(rope, plain, trained, factor)


def _ramp(x: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.clip((x - low) / (high - low or 1e-3), 0, 1)


def yarn_gain(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn(rope: Fields, plain: np.ndarray, theta: float, trained: float, factor: float) -> Rotary:
    def pair_that_turns(times: float) -> float:
        return len(plain) * math.log(trained / (2 * math.pi * times), theta)

    low = pair_that_turns(rope.number("beta_fast", 32))
    high = pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    slowed = _ramp(np.arange(len(plain)), max(low, 0), min(high, 2 * len(plain) - 1))
    usual = yarn_gain(factor)
    if rope.literal("mscale") and rope.literal("mscale_all_dim"):
        own, of_all = (yarn_gain(factor, rope.number(x)) for x in ("mscale", "mscale_all_dim"))
        usual = own / of_all
    frequencies = plain * (1 - slowed + slowed / factor)
    return Rotary(tuple(frequencies), rope.number("attention_factor", usual))


def _longrope(rope: Fields, plain: np.ndarray, trained: float, factor: float) -> Rotary:
    def slowed(key: str) -> tuple[float, ...]:
        factors = rope.items(key, (int, float), len(plain))
        if not factors or not all(0 < each < 1e38 for each in factors):
            raise ValueError(f"{rope.path}{key} must be {len(plain)} positive numbers")
        return tuple(plain / factors)

    usual = math.sqrt(1 + math.log(max(factor, 1), max(trained, 2)))
    gain = rope.number("attention_factor", usual)
    short, long = slowed("short_factor"), slowed("long_factor")
    return Rotary(short, gain) if short == long else Rotary(short, gain, long, int(trained))
