"""`Decoder.log_probs`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tecore.text.prefixes import keep_prefix, own_sequence, restoring
from tecore.text.sampler import log_probs_of
from tecore.text.token_ids import token_ids

if TYPE_CHECKING:
    from tecore.models.decoder import Decoder
    from tecore.models.sequence import Sequence

_MOST_LOGITS = 1 << 24  # held at once: 64 MiB


def log_probs(
    decoder: Decoder, prompt: Any, tokens: Any, *, sequence: Sequence | None = None
) -> np.ndarray:
    """The float32 log-probability of each of `tokens`, after `prompt` and those before it.

    A `sequence` keeps what it shares with the prompt, and ends up holding both. If the call raises,
    it has the tokens that it had.
    """
    prompt = token_ids(prompt, "prompt", decoder.vocab_size)
    text = prompt + token_ids(tokens, "tokens", decoder.vocab_size)
    if not prompt:
        raise ValueError("prompt is empty; to score a whole text, give its first token as prompt")
    sequence = own_sequence(decoder, sequence)
    found = [np.empty(0, np.float32)]
    rows = max(1, _MOST_LOGITS // decoder.vocab_size)
    with restoring(sequence, sequence.tokens):
        keep_prefix(sequence, prompt)
        for start in range(len(prompt), len(text), rows):
            scored = text[start : start + rows]
            unread = text[len(sequence) : start + len(scored) - 1]
            logits = decoder.extend([sequence], [unread], last=len(scored))
            found.append(log_probs_of(logits, scored))
            del logits  # before the next are made
        for token in text[len(sequence) :]:
            sequence._append(token)
        return np.concatenate(found)
