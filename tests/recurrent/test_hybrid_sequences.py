"""Sequences of models that keep states: cuts, forks, going back, failures and saving."""

import functools

import numpy as np
import pytest
from hybrid_models import TOKENS, error_of, logits_of, open_exact, saved
from hypothesis import given
from hypothesis import strategies as st
from support import threads

from tecore.models.states.recurrent import GAP, MAX_CHECKPOINTS, REACH, RecurrentPool
from tecore.models.step import Step

ONE_OF_EACH = "qwen3_5", "lfm3", "granite-dense"
EXACT = 1e-4


@functools.cache
def decoder_of(name):
    return open_exact(saved(name)[1], deterministic=True)


@pytest.fixture
def computed(monkeypatch):
    """How many tokens each step has run through the model."""
    counts, run = [], Step.run

    def counted(self, requests, out):
        counts.append(sum(len(each.tokens) for each in requests))
        run(self, requests, out)

    monkeypatch.setattr(Step, "run", counted)
    return counts


def fresh_logits(decoder, tokens):
    return decoder.extend([decoder.sequence()], [tokens])


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_2000_tokens_however_they_are_cut(name, rng):
    """The models' decays run from 0.9999 to e^-50."""
    decoder, tokens = decoder_of(name), TOKENS[:2000]
    expected = logits_of(saved(name)[0], tokens)
    for cuts in [], range(1, 2000), np.sort(rng.choice(range(1, 2000), 40, replace=False)):
        sequence = decoder.sequence()
        pieces = np.split(np.array(tokens), cuts)
        found = [decoder.extend([sequence], [each], all_logits=True) for each in pieces]
        assert error_of(np.vstack(found), expected) < 1e-3


_MOVES = st.tuples(st.sampled_from(["extend", "extend", "fork", "back"]), st.integers(0, 2**16))


@pytest.mark.parametrize("name", ONE_OF_EACH)
@given(moves=st.lists(_MOVES, min_size=4, max_size=14))
def test_any_history_gives_the_logits_of_its_tokens(name, moves):
    decoder = decoder_of(name)
    sequences = [decoder.sequence()]
    for move, seed in moves:
        rng = np.random.default_rng(seed)
        chosen = sequences[seed % len(sequences)]
        if move == "fork":
            sequences.append(chosen.fork())
        elif move == "back":
            chosen.truncate(max(len(chosen) - rng.choice([1, 7, 16, 40]), 0))
        else:
            new = [rng.integers(0, 96, rng.choice([1, 1, 5, 16, 50])) for _ in sequences]
            found = decoder.extend(sequences, new)
            expected = [fresh_logits(decoder, each.tokens) for each in sequences]
            assert error_of(found, np.vstack(expected)) < EXACT


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_drafts_are_taken_back_without_running_the_model(name, computed, rng):
    decoder = decoder_of(name)
    sequence = decoder.sequence()
    decoder.extend([sequence], [TOKENS[:600]])
    for _ in range(60):
        sequence.truncate(len(sequence) - rng.choice([16, rng.integers(17)]))
        computed.clear()
        found = decoder.extend([sequence], [new := rng.integers(0, 96, rng.integers(16, 20))])
        assert computed == [len(new)]
    assert error_of(found, fresh_logits(decoder, sequence.tokens)) < EXACT


@pytest.mark.parametrize(("name", "turn"), [("qwen3_5", 23), ("qwen3_5", 272), ("lfm3", 6000)])
def test_going_far_back_replays_little_and_checkpoints_are_bounded(name, turn, computed):
    decoder = open_exact(saved(name)[1])
    sequence, states = decoder.sequence(), decoder._store.pool(RecurrentPool).states
    for start in range(0, len(TOKENS), turn):
        decoder.extend([sequence], [TOKENS[start : start + turn]])
        assert states.in_use <= MAX_CHECKPOINTS
    for back in [*range(17, REACH, 371), REACH]:
        twin = sequence.fork()
        twin.truncate(len(TOKENS) - back)
        computed.clear()
        found = decoder.extend([twin], [[5]])
        assert sum(computed) <= GAP
    assert error_of(found, fresh_logits(decoder, twin.tokens)) < EXACT
    twin.truncate(100)
    assert error_of(decoder.extend([twin], [[5]]), fresh_logits(decoder, twin.tokens)) < EXACT
    del sequence, twin
    assert decoder.cache_bytes == 0


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_same_bits_in_any_batch_on_any_threads(name):
    decoder = decoder_of(name)
    alone, joined, other = (decoder.sequence() for _ in range(3))
    for piece in TOKENS[:530], [3], TOKENS[:20], [4]:
        with threads(1):
            expected = decoder.extend([alone], [piece])
        with threads(3):
            found = decoder.extend([other, joined], [TOKENS[7:40], piece])
        assert found[1].tobytes() == expected.tobytes()


@pytest.mark.parametrize(("count", "failing_step"), [(1, 1), (20, 1), (1100, 3)])
def test_a_call_that_fails_after_writing_changes_nothing(count, failing_step, monkeypatch):
    decoder, run, steps = decoder_of("qwen3_5"), Step.run, []
    sequence, control = decoder.sequence(), decoder.sequence()
    decoder.extend([sequence, control], [TOKENS[:45]] * 2)
    held = decoder.cache_bytes

    def failing(self, requests, out):
        steps.append(run(self, requests, out))
        if len(steps) == failing_step:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Step, "run", failing)
        decoder.extend([sequence], [TOKENS[100 : 100 + count]])
    assert decoder.cache_bytes == held
    found, expected = decoder.extend([sequence, control], [[1, 2]] * 2)
    assert found.tobytes() == expected.tobytes()


def test_many_sequences_outgrow_the_pool():
    decoder = open_exact(saved("qwen3_5")[1])
    sequences = [decoder.sequence() for _ in range(40)]
    for nth, each in enumerate(sequences):
        decoder.extend([each], [TOKENS[: 30 + nth]])
    found = decoder.extend(sequences, [[TOKENS[30 + nth]] for nth in range(40)])
    assert error_of(found, logits_of(saved("qwen3_5")[0], TOKENS[:70])[30:]) < EXACT


def test_states_count_towards_the_limit():
    roomy = open_exact(saved("qwen3_5")[1])
    roomy.extend([held := roomy.sequence()], [TOKENS[:40]])
    states = roomy._store.pool(RecurrentPool).states.slot_bytes
    decoder = open_exact(saved("qwen3_5")[1], max_cache_bytes=roomy.cache_bytes + states // 2)
    decoder.extend([held := decoder.sequence()], [TOKENS[:40]])
    with pytest.raises(MemoryError, match="max_cache_bytes"):
        decoder.extend([held], [TOKENS[:16]])
    assert len(held) == 40


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("length", [0, 5, 70])
def test_a_saved_sequence_goes_on_with_the_same_bits(name, length, computed, tmp_path):
    decoder = decoder_of(name)
    decoder.extend([sequence := decoder.sequence()], [TOKENS[:length]], last=0)
    sequence.save(tmp_path / "saved")
    restored = decoder.restore(tmp_path / "saved")
    for each in sequence, restored:
        each.truncate(max(length - 16, 0))
    computed.clear()
    found, expected = decoder.extend([restored, sequence], [TOKENS[:30]] * 2)
    assert found.tobytes() == expected.tobytes()
    assert computed == [60]


def test_a_saved_sequence_holds_nothing_of_the_slots_earlier_users(tmp_path):
    contents = []
    for secret in TOKENS[100:131], TOKENS[200:231]:
        decoder = open_exact(saved("qwen3_5")[1])
        fresh_logits(decoder, secret)
        decoder.extend([sequence := decoder.sequence()], [TOKENS[:3]])
        sequence.save(tmp_path / "saved")
        contents.append((tmp_path / "saved").read_bytes())
    assert contents[0] == contents[1]
