"""What is guessed, and how much of it is sent, under a clock of the test's own."""

import itertools
from array import array

import pytest

from tecore.text.drafts import MAX_GUESSES, Drafter
from tecore.text.estimates import StepCosts
from tecore.text.lookup import Lookup


def guessed(text, count):
    return [token for token, _ in itertools.islice(Lookup(text).guesses(), count)]


def test_the_longest_match_is_followed_and_a_loop_goes_on():
    assert guessed([1, 2, 3, 4, 9, 3, 5, 1, 2, 3], 2) == [4, 9]
    assert guessed([7, 8, 7], 5) == [8, 7, 8, 7, 8]
    assert guessed([1, 2, 3], 1) == []


def test_a_copy_resumes_after_an_edit():
    assert guessed([1, 2, 3, 4, 5, 6, 7, 5, 8, 1, 2, 3, 99, 5], 2) == [6, 7]


def speed(prompt, reply, seconds_of):
    """Over that of plain decoding."""
    text, total = array("i", prompt), 0.0
    drafter, rest = Drafter(text, StepCosts()), list(reply)
    steps = itertools.count()
    while rest:
        guesses = drafter.guess(text, len(rest) - 1)
        assert len(guesses) <= MAX_GUESSES
        total += (seconds := seconds_of(1 + len(guesses), next(steps)))
        drafter.costs.record(1 + len(guesses), seconds)
        for guess in [*guesses, None]:
            text.append(token := rest.pop(0))
            drafter.observe(token)
            if token != guess:
                break
    return len(reply) / total


@pytest.mark.parametrize("row_cost", [0.05, 0.3, 1.0, 2.0])
@pytest.mark.parametrize("vocabulary", [4, 30, 1000])
def test_a_text_with_nothing_to_copy_loses_little(rng, row_cost, vocabulary):
    prompt, reply = rng.integers(vocabulary, size=(2, 400)).tolist()
    assert speed(prompt, reply, lambda rows, _: 1 + row_cost * (rows - 1)) > 0.97


def test_a_copy_gains_nearly_all_that_it_can_although_some_steps_are_slow(rng):
    prompt = rng.integers(1000, size=600).tolist()

    def seconds_of(rows, step):
        return 1 + 0.25 * (rows - 1) + 5 * (step in (0, 3))

    assert speed(prompt, prompt, seconds_of) > 0.85 * 16 / seconds_of(16, 1)


def test_drafts_keep_below_a_size_at_which_steps_turn_dear(rng):
    prompt = rng.integers(1000, size=1000).tolist()
    assert speed(prompt, prompt, lambda rows, _: 1 if rows <= 4 else rows) > 3


def test_drafts_come_back_after_a_busy_spell(rng):
    prompt = rng.integers(1000, size=600).tolist()

    def seconds_of(rows, step):
        return (1 + 0.25 * (rows - 1)) * (5 if 2 <= step < 12 and rows > 1 else 1)

    assert speed(prompt, prompt, seconds_of) > 1.8
