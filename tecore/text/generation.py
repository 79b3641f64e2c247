"""`Decoder.generate`."""

from __future__ import annotations

import time
from array import array
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tecore.api.paged import integer
from tecore.catalog.sampling import NO_TOKEN
from tecore.models.config import MAX_LENGTH
from tecore.models.states.protocol import CacheFullError
from tecore.text.drafts import Drafter, DraftModel, costs_of
from tecore.text.prefixes import keep_prefix, own_sequence, restoring
from tecore.text.sampler import Sampler
from tecore.text.token_ids import token_ids

if TYPE_CHECKING:
    from tecore.models.decoder import Decoder
    from tecore.models.sequence import Sequence

_PADDING = 0.01  # models with one tokenizer may pad their vocabularies differently, by this share


def generate(
    decoder: Decoder,
    prompt: Any,
    max_tokens: int | None = 256,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    stop: Any = None,
    sequence: Sequence | None = None,
    draft: Decoder | bool | None = True,
) -> Iterator[int]:
    """The tokens that follow `prompt`, one at a time. A `temperature` of 0 takes the likeliest.

    It ends after `max_tokens`, or before a token in `stop`, which is by default the model's end
    tokens. A `sequence` keeps what it shares with the prompt, and from the first token on holds
    the prompt and what has been yielded. Drafts change only the speed: they are looked up in the
    text so far, and also come from `draft` if that is a smaller Decoder. False turns them off.
    """
    text = token_ids(prompt, "prompt", decoder.vocab_size)
    if not text:
        raise ValueError("prompt is empty; wanted at least one token")
    if max_tokens is not None and (max_tokens := integer(max_tokens, "max_tokens")) < 0:
        raise ValueError(f"max_tokens is {max_tokens}; wanted 0 or more, or None for no limit")
    settings = temperature, top_k, top_p, min_p, repetition_penalty, seed
    sampler = Sampler(*settings, decoder._suppressed_tokens)
    sequence = own_sequence(decoder, sequence)
    if stop is None:
        stop = decoder._end_tokens
    else:
        stop = [stop] if isinstance(stop, int | np.integer) else stop
        stop = set(token_ids(stop, "stop", decoder.vocab_size))
    if isinstance(draft, type(decoder)):
        if abs(draft.vocab_size - decoder.vocab_size) > _PADDING * decoder.vocab_size:
            raise ValueError(
                f"draft has a vocabulary of {draft.vocab_size:,}, and the model one of "
                f"{decoder.vocab_size:,}; they must share a tokenizer"
            )
    elif not isinstance(draft, bool | None):
        raise TypeError(f"draft must be a Decoder, True or False, not {type(draft).__name__}")
    end = len(text) + (MAX_LENGTH if max_tokens is None else max_tokens)
    # A step's size changes its rounding, so a seed repeats a text only if the clock has no say.
    is_timed = seed is None or decoder._is_deterministic
    return _Generation(decoder, sequence, text, sampler, end, is_timed).tokens(stop, draft or False)


@dataclass
class _Generation:
    """Each token is drawn from the model's own logits, as it would be with no drafts. A draft only
    has the next row of logits ready, in case it guessed that token."""

    decoder: Decoder
    sequence: Sequence
    text: array[int]  # the prompt, and what has been yielded
    sampler: Sampler
    end: int  # the text's greatest length
    is_timed: bool  # whether drafts go by the steps' measured costs

    def tokens(self, stop: Container[int], draft: Decoder | bool) -> Iterator[int]:
        sequence, text = self.sequence, self.text
        if len(text) == self.end:
            return
        with restoring(sequence, sequence.tokens):
            drafter = self._drafter(draft)
            kept = keep_prefix(sequence, text)
            logits = self.decoder.extend([sequence], [text[kept:]])
        guesses: list[int] = []
        while True:
            for row, guess in zip(logits, [*guesses, None], strict=False):
                if (token := self._drawn(row)) in stop:
                    return
                text.append(token)
                sequence._append(token)
                yield token
                if len(text) == self.end:
                    return
                if len(sequence) != len(text):
                    raise RuntimeError("the sequence was changed while `generate` was using it")
                if drafter:
                    drafter.observe(token)
                if token != guess:
                    break
            try:
                guesses = drafter.guess(text, self._room()) if drafter else []
                logits = self._step(guesses, drafter)
            except CacheFullError:  # drafts must not end a text that fits
                guesses, drafter = [], None
                logits = self._step(guesses, drafter)

    def _drafter(self, draft: Decoder | bool) -> Drafter | None:
        costs, vocabulary = costs_of(self.decoder, self.is_timed), self.decoder.vocab_size
        if isinstance(draft, bool):
            return Drafter(self.text, costs) if draft else None
        model = DraftModel(draft, vocabulary, self.sampler, self.sequence, self.is_timed)
        return Drafter(self.text, costs, model)

    def _drawn(self, logits: np.ndarray) -> int:
        if (token := self.sampler.draw(logits, self.text)) == NO_TOKEN:
            raise RuntimeError(f"the logits after {len(self.text)} tokens are NaN or infinite")
        return token

    def _room(self) -> int:
        """How many guesses a step may hold. Passing LongRoPE's switch would change all its rows."""
        length, switch = len(self.text), self.decoder._network.long_after
        longest = min(self.end - 1, switch if length <= switch else MAX_LENGTH)
        return max(longest - length, 0)

    def _step(self, guesses: list[int], drafter: Drafter | None) -> np.ndarray:
        """The logits after the text, and after each guess. The sequence shows only the text."""
        sequence, text = self.sequence, self.text
        with restoring(sequence, text):
            started = time.perf_counter()
            sequence.truncate(len(text) - 1)
            logits = self.decoder.extend([sequence], [[text[-1], *guesses]], all_logits=True)
            sequence._rewind(len(text))
        if drafter:
            drafter.costs.record(len(logits), time.perf_counter() - started)
        return logits
