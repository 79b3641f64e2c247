"""Bringing a sequence to given tokens, while keeping what it has computed of them."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tecore.models.decoder import Decoder
    from tecore.models.sequence import Sequence


def common_length(first: Iterable[int], second: Iterable[int]) -> int:
    length = 0
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        length += 1
    return length


def own_sequence(decoder: Decoder, given: Any) -> Sequence:
    """`given`, once it is known to be the decoder's, or a new sequence for None."""
    if given is None:
        return decoder.sequence()
    if not isinstance(given, type(new := decoder.sequence())):
        raise TypeError(f"sequence is of type {type(given).__name__}; wanted a sequence()")
    if given._store is not new._store:
        raise ValueError("sequence belongs to another Decoder")
    return given


def keep_prefix(sequence: Sequence, prompt: Collection[int]) -> int:
    """Cut the sequence back to what it shares with the prompt, and return that length.

    The prompt's last token is left out, since only reading it gives the logits that follow.
    """
    length = min(common_length(sequence.tokens, prompt), len(prompt) - 1)
    sequence.truncate(length)
    return length


@contextlib.contextmanager
def restoring(sequence: Sequence, tokens: Iterable[int]) -> Iterator[None]:
    """If the body raises, the sequence holds `tokens`. Those it lost are computed when needed."""
    try:
        yield
    except BaseException:
        tokens = list(tokens)
        sequence.truncate(common_length(sequence.tokens, tokens))
        for token in tokens[len(sequence) :]:
            sequence._append(token)
        raise
