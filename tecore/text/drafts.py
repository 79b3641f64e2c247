"""Guesses at the next tokens, as many as promise the most tokens a second."""

from __future__ import annotations

import itertools
import math
import time
import weakref
from array import array
from typing import TYPE_CHECKING

from tecore.catalog.sampling import NO_TOKEN
from tecore.text.estimates import HitRates, StepCosts
from tecore.text.lookup import LONGEST, Lookup
from tecore.text.prefixes import common_length, keep_prefix
from tecore.text.sampler import Sampler, log_probs_of

if TYPE_CHECKING:
    from tecore.models.decoder import Decoder
    from tecore.models.sequence import Sequence

MAX_GUESSES = 15  # a recurrent state takes back a step of 16 rows cheaply
_MARGIN = 1.05  # the gain that a draft must promise, as its cost is only estimated
_LOOKUP_PRIORS = [(length**2 + 1) / (length**2 + 10) for length in range(LONGEST + 1)]
# A draft model's guesses are told apart by its own probability of them, in fifths.
_MODEL_PRIORS = 0.35, 0.5, 0.65, 0.8, 0.95
_MODEL_PRIOR = 0.7
# Bad luck may make a draft model look useless. It is tried again after this many steps without it,
# and at each doubling.
_FIRST_RETRY = 16

# The draft model's sequence lives as long as the model's, so a chat does not read it again.
_shadows: weakref.WeakKeyDictionary[Sequence, Sequence] = weakref.WeakKeyDictionary()


def costs_of(decoder: Decoder, is_timed: bool) -> StepCosts:
    """Without a clock, a step costs the bytes of weights that it reads."""
    if is_timed:
        return StepCosts()
    return StepCosts(sum(each.nbytes * each.share for each in decoder._network.multiplied()))


class _Plan:
    """Guesses in the making, and how many of them are best sent."""

    def __init__(self, costs: StepCosts) -> None:
        self._costs, self._guesses = costs, list[int]()
        self._all_right, self._expected = 1.0, 1.0  # a chance, and the tokens that the step gives
        self._best, self.rate = 0, _MARGIN

    def __len__(self) -> int:
        return len(self._guesses)

    @property
    def chosen(self) -> list[int]:
        return self._guesses[: self._best]

    def add(self, guess: int, chance: float) -> None:
        self._guesses.append(guess)
        self._all_right *= chance
        self._expected += self._all_right
        if (rate := self._expected / self._costs[len(self) + 1]) > self.rate:
            self._best, self.rate = len(self), rate

    @property
    def is_spent(self) -> bool:
        return self._all_right < 0.05

    def gains_from(self, chance: float, cost: float) -> bool:
        """Whether one more guess is worth making, if each costs that much to make."""
        rows = len(self) + 1
        now = self._expected / (self._costs[rows] + cost * len(self))
        then = (self._expected + self._all_right * chance) / (self._costs[rows + 1] + cost * rows)
        return then > now


class DraftModel:
    """A smaller model. It draws with the model's own random numbers, so the two often agree."""

    def __init__(
        self, decoder: Decoder, vocabulary: int, sampler: Sampler, of: Sequence, is_timed: bool
    ) -> None:
        """It drafts for the sequence `of`, whose model has that `vocabulary`."""
        self._decoder, self._vocabulary, self._sampler = decoder, vocabulary, sampler
        if of not in _shadows or _shadows[of]._store is not decoder._store:
            _shadows[of] = decoder.sequence()
        self._sequence = _shadows[of]
        self._agreed = 0  # the sequence holds that many of the text's tokens, and then `_read`
        self._read: list[int] = []
        self._unjudged: list[tuple[int, int]] = []  # guesses with their kinds
        self._is_timed, self._by_kind = is_timed, HitRates(_MODEL_PRIORS)
        self._refusals = 0  # steps for which it seemed not worth running
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._costs = costs_of(self._decoder, self._is_timed)
        self._overall = HitRates([_MODEL_PRIOR])

    @property
    def hit_rate(self) -> float:
        return self._overall[0]

    def start(self, text: array[int]) -> None:
        known = self._known(text)
        kept = keep_prefix(self._sequence, known)
        self._decoder.extend([self._sequence], [known[kept:]], last=0)
        self._agreed = len(text)

    def observe(self, token: int) -> None:
        if not self._unjudged:
            return
        guess, kind = self._unjudged.pop(0)
        self._by_kind.record(kind, guess == token)
        self._overall.record(0, guess == token)
        if guess != token:
            self._unjudged = []

    def fill(self, plan: _Plan, text: array[int], limit: int, unit: float) -> None:
        """`unit` is the cost of a step of the model."""
        guessed = text[:]
        self._unjudged = []
        while len(plan) < limit and plan.gains_from(self.hit_rate, self._costs.unit / unit):
            started = time.perf_counter()
            unread = self._known(guessed[-1:]) if len(plan) else self._catch_up(text)
            logits = self._decoder.extend([self._sequence], [unread])[:, : self._vocabulary]
            self._read += guessed[len(text) + len(self._read) :]
            guess = self._sampler.draw(logits[0], guessed)
            if guess == NO_TOKEN:
                return
            confidence = math.exp(log_probs_of(logits, [guess])[0])
            kind = min(int(confidence * len(_MODEL_PRIORS)), len(_MODEL_PRIORS) - 1)
            plan.add(guess, self._by_kind[kind])
            guessed.append(guess)
            self._unjudged.append((guess, kind))
            if len(unread) <= 2:  # more is catching up, which says little of a step
                self._costs.record(1, time.perf_counter() - started)
        if not len(plan):
            self._refusals += 1
            if self._refusals.bit_count() == 1 and self._refusals >= _FIRST_RETRY:
                self._start_afresh()

    def _catch_up(self, text: array[int]) -> array[int]:
        """Drop the wrong guesses, and return the text's tokens that are still to read."""
        kept = self._agreed + common_length(self._read, text[self._agreed : -1])
        self._sequence.truncate(kept)
        self._agreed, self._read = len(text), []
        return self._known(text[kept:])

    def _known(self, tokens: array[int]) -> array[int]:
        """With a stand-in for any id that only the model's vocabulary is padded to."""
        size = self._decoder.vocab_size
        if size >= self._vocabulary:
            return tokens
        return array("i", (min(token, size - 1) for token in tokens))


class Drafter:
    """Takes its guesses from the text so far, or from a draft model where that is surer."""

    def __init__(self, text: array[int], costs: StepCosts, model: DraftModel | None = None) -> None:
        self.costs = costs
        self._lookup, self._model = Lookup(text), model
        self._hit_rates = HitRates(_LOOKUP_PRIORS)
        if model:
            model.start(text)

    def observe(self, token: int) -> None:
        """The lookup is judged on every token, also where its guess was not worth a row."""
        for guess, length in itertools.islice(self._lookup.guesses(), 1):
            self._hit_rates.record(length, guess == token)
        self._lookup.append(token)
        if self._model:
            self._model.observe(token)

    def guess(self, text: array[int], limit: int) -> list[int]:
        if not self.costs.unit:
            return []
        plan, limit = _Plan(self.costs), min(limit, MAX_GUESSES)
        _, match = next(self._lookup.guesses(), (0, 0))
        if self._model and (not match or self._model.hit_rate > self._hit_rates[match]):
            self._model.fill(plan, text, limit, self.costs.unit)
        if not len(plan):
            for guess, length in itertools.islice(self._lookup.guesses(), limit):
                plan.add(guess, self._hit_rates[length])
                if plan.is_spent:
                    break
        return plan.chosen
