"""Lists of token ids, as callers give them."""

from __future__ import annotations

from array import array
from typing import Any


def token_ids(given: Any, name: str, vocabulary: int = 1 << 31) -> array[int]:
    """Raises unless `given` is a flat list, array or tensor of ids below `vocabulary`."""
    try:
        if isinstance(given, str | bytes):
            raise TypeError("it is text, which a tokenizer must encode first")
        ids = list(given.tolist() if hasattr(given, "tolist") else given)
        if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
            bad = next(each for each in ids if not 0 <= each < vocabulary)
            raise ValueError(f"{name} holds {bad}; wanted ids from 0 to {vocabulary - 1}")
        return array("i", ids)
    except TypeError as error:
        raise TypeError(f"{name} must be a flat list of integers: {error}") from None
