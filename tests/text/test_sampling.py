"""The kernels that draw and score tokens."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statistics_of_draws import assert_drawn_from

from tecore.api import dispatch
from tecore.catalog.sampling import NO_TOKEN, SAMPLE
from tecore.reference import sampling as reference
from tecore.reference.sampling import Settings
from tecore.text.sampler import log_probs_of

NONE = np.zeros(0, np.int32)


def draw(logits, settings, history=NONE, seed=0, position=0):
    tokens = np.empty(len(logits), np.int32)
    dispatch.kernel(SAMPLE).caller()(tokens, logits, history, *settings, seed, position)
    return tokens


@given(
    vocabulary=st.sampled_from([1, 2, 15, 77, 1000, 20_011]),
    spread=st.sampled_from([0, 0.1, 3, 50]),
    coarse=st.booleans(),
    settings=st.builds(
        Settings,
        st.sampled_from([0, 1e-3, 0.7, 1, 5]),
        st.sampled_from([0, 0, 1, 2, 40, 5000]),
        st.sampled_from([1, 1, 0, 0.3, 0.9, 0.999]),
        st.sampled_from([0, 0, 0.05, 1]),
        st.sampled_from([1, 0.5, 2]),
    ),
    seed=st.integers(0, 2**63 - 1),
)
def test_each_token_wins_the_race_among_those_that_the_filters_keep(
    vocabulary, spread, coarse, settings, seed
):
    rng = np.random.default_rng(seed)
    logits = rng.standard_normal((24, vocabulary), np.float32) * spread
    if coarse:  # with ties, and with tokens that are ruled out
        logits = logits.round()
        logits[:, 1::3] = -np.inf
    history = rng.integers(vocabulary, size=30, dtype=np.int32)
    before = logits.copy()
    tokens = draw(logits, settings, history, seed, 5)
    reference.check_draws(logits, history, settings, seed, 5, tokens)
    assert np.array_equal(logits, before)


@pytest.mark.parametrize(
    "settings", [Settings(), Settings(0.6, 30), Settings(1.5, 0, 0.8), Settings(1, 0, 1, 0.1, 1.7)]
)
def test_draws_have_the_distribution_that_transformers_filters_give(rng, settings):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    logits, history = rng.standard_normal((1, 200), np.float32), np.arange(0, 200, 3, np.int32)
    scores = torch.from_numpy(logits).double()
    for each in (
        transformers.RepetitionPenaltyLogitsProcessor(float(settings.repetition_penalty)),
        transformers.TemperatureLogitsWarper(float(settings.temperature)),
        transformers.TopKLogitsWarper(settings.top_k or 200),
        transformers.TopPLogitsWarper(settings.top_p),
        transformers.MinPLogitsWarper(settings.min_p),
    ):
        scores = each(torch.from_numpy(history).long()[None], scores)
    tokens = draw(np.broadcast_to(logits, (200_000, 200)), settings, history)
    assert_drawn_from(tokens, scores.softmax(-1)[0].numpy())


def test_neighbouring_positions_and_seeds_draw_independently():
    logits = np.zeros((100_000, 20), np.float32)
    first, second = (draw(logits, Settings(), seed=seed) for seed in (1, 2))
    for pairs in first * 20 + second, first[::2] * 20 + first[1::2]:
        assert_drawn_from(pairs, np.full(400, 1 / 400))


def test_a_long_tail_of_unlikely_tokens_gets_its_share():
    logits = np.full(50_000, -13, np.float32)
    logits[123] = 0
    tail = 1 - 1 / np.exp(logits, dtype=np.float64).sum()
    tokens = draw(np.broadcast_to(logits, (8000, 50_000)), Settings())
    assert_drawn_from(tokens != 123, np.array([1 - tail, tail]))


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_numbers_give_no_token(temperature):
    logits = np.zeros((4, 50), np.float32)
    logits[0, 49], logits[1, 3], logits[2], logits[3, 7] = np.nan, np.inf, -np.inf, 99
    assert draw(logits, Settings(temperature, 5, 0.5)).tolist() == [NO_TOKEN] * 3 + [7]


def test_top_k_holds_at_any_temperature(rng):
    logits = np.broadcast_to(rng.permutation(500).astype(np.float32), (200, 500))
    assert set(logits[0, draw(logits, Settings(1e38, 3))]) == {497, 498, 499}
    assert set(logits[0, draw(logits, Settings(1e-42, 3))]) == {499}


@pytest.mark.parametrize("vocabulary", [1, 77, 250_003])
def test_log_probs(rng, vocabulary):
    logits = rng.standard_normal((5, vocabulary), np.float32) * 5 + 300
    tokens = rng.integers(vocabulary, size=5)
    reference.log_probs(logits, tokens).check(log_probs_of(logits, tokens))


def test_an_id_outside_the_logits_is_refused():
    logits = np.zeros((1, 9), np.float32)
    with pytest.raises(ValueError, match="history holds 9; wanted ids from 0 to 8"):
        draw(logits, Settings(), np.array([9], np.int32))
    with pytest.raises(ValueError, match="tokens holds -1"):
        log_probs_of(logits, [-1])
