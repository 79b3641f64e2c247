"""Decoder.generate and Decoder.log_probs."""

import itertools
import json
import shutil
import tracemalloc
import types
from pathlib import Path

import numpy as np
import pytest
from small_models import open_model, write_model
from small_vocabularies import ID, write_gguf
from statistics_of_draws import assert_drawn_from

import tecore
from tecore.models.sources import locate
from tecore.reference import sampling as reference
from tecore.reference.sampling import Settings
from tecore.text import scoring
from tecore.text.estimates import StepCosts
from tecore.text.tokenizer import suppressed_tokens

PROMPT = [5, 80, 17, 200, 3, 44]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def decoder(folder):
    return open_model(folder)


@pytest.fixture(scope="module")
def smaller(tmp_path_factory):
    return open_model(write_model(tmp_path_factory.mktemp("draft"), 0.1, len(ID) - 2))


@pytest.fixture(params=["lookup", "model"])
def draft(request, smaller):
    return smaller if request.param == "model" else True


@pytest.fixture(autouse=True)
def _free_rows(monkeypatch):
    """Drafts are as long as can be, whatever the clock says."""
    monkeypatch.setattr(StepCosts, "__getitem__", lambda self, rows: 1.0)
    monkeypatch.setattr("tecore.text.drafts._Plan.gains_from", lambda plan, *_: len(plan) < 3)


class Spy:
    """Notes how many tokens each step of a decoder computes."""

    def __init__(self, run):
        self.run, self.rows = run, []

    def __call__(self, pieces, *rest):
        self.rows.append(sum(each.stop - each.start for each in pieces))
        return self.run(pieces, *rest)


@pytest.fixture
def steps(decoder, monkeypatch):
    monkeypatch.setattr(decoder, "_run", spied := Spy(decoder._run))
    return spied.rows


def logits_after(decoder, tokens):
    return decoder.extend([decoder.sequence()], [tokens])[0]


def greedy(decoder, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_after(decoder, tokens).argmax()))
    return tokens[len(prompt) :]


def test_drafts_save_steps_and_change_no_token(decoder, draft, steps):
    expected = greedy(decoder, PROMPT, 120)
    steps.clear()
    assert list(decoder.generate(PROMPT, 120, temperature=0, stop=(), draft=draft)) == expected
    assert len(steps) < 100
    steps.clear()
    assert list(decoder.generate(PROMPT, 120, temperature=0, stop=(), draft=False)) == expected
    assert steps == [len(PROMPT)] + [1] * 119


def test_suppressed_tokens_are_never_drawn(decoder, draft, tmp_path):
    suppressed, text = greedy(decoder, PROMPT, 3), list(PROMPT)
    for _ in range(30):
        logits = logits_after(decoder, text)
        logits[suppressed] = -np.inf
        text.append(int(logits.argmax()))
    listed = [*suppressed, len(ID) - 1, -1, 10**6]  # llama.cpp drops those out of range
    settings = write_model(tmp_path) / "generation_config.json"
    settings.write_text(json.dumps({"suppress_tokens": listed}))
    found = open_model(tmp_path).generate(PROMPT, 30, temperature=0, stop=(), draft=draft)
    assert [*PROMPT, *found] == text
    file = write_gguf(tmp_path / "m.gguf", {"suppress_tokens": listed})
    assert suppressed_tokens(locate(file)) == listed


def test_a_model_whose_files_are_gone_does_not_lose_its_end_tokens_in_silence(tmp_path):
    decoder = open_model(write_model(tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    with pytest.raises(FileNotFoundError, match=r"config\.json does not exist"):
        decoder.generate(PROMPT)


def test_steps_for_logits_and_for_hidden_states_are_each_recorded_once(decoder, monkeypatch):
    for hidden in False, True:
        decoder.extend([decoder.sequence()], [PROMPT], hidden=hidden)
    monkeypatch.setattr(decoder, "_new_step", None)
    assert logits_after(decoder, PROMPT).shape == (len(ID),)


def test_a_seed_gives_the_same_tokens_with_any_drafts(decoder, draft):
    def run(**options):
        return list(decoder.generate(PROMPT, 150, top_p=0.7, repetition_penalty=1.1, **options))

    assert run(seed=1, stop=(), draft=draft) == run(seed=1, stop=(), draft=False)
    assert run(seed=1) != run(seed=-(2**70))
    assert run() != run()


def test_with_a_seed_the_clock_does_not_decide_the_steps(decoder, draft, monkeypatch, rng):
    monkeypatch.undo()
    monkeypatch.setattr(decoder, "_run", spied := Spy(decoder._run))
    clock = types.SimpleNamespace(perf_counter=itertools.accumulate(rng.random(9999)).__next__)
    for module in "generation", "drafts":
        monkeypatch.setattr(f"tecore.text.{module}.time", clock)

    def steps_of(seed):
        spied.rows.clear()
        list(decoder.generate(PROMPT, 150, temperature=0, seed=seed, stop=(), draft=draft))
        return list(spied.rows)

    assert steps_of(1) == steps_of(1) != steps_of(None)
    assert max(steps_of(1)[1:]) > 1


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5"])
def test_a_hybrid_takes_wrong_drafts_back(name, monkeypatch):
    file = Path(__file__).parents[1] / "recurrent" / "data" / f"{name}.gguf"
    decoder, twin = (open_model(file, deterministic=True) for _ in range(2))
    options = {"temperature": 0.3, "top_k": 2, "seed": 0, "stop": ()}
    expected = list(decoder.generate([5, 80, 17], 150, draft=False, **options))
    monkeypatch.setattr(decoder, "_run", spied := Spy(decoder._run))
    for draft in True, twin:
        spied.rows.clear()
        assert list(decoder.generate([5, 80, 17], 150, draft=draft, **options)) == expected
        assert 1 < max(spied.rows[1:]) <= 16


def test_a_draft_model_that_is_no_cheaper_is_not_run(decoder, folder, monkeypatch):
    monkeypatch.undo()
    twin = open_model(folder)
    monkeypatch.setattr(twin, "_run", spied := Spy(twin._run))
    assert len(list(decoder.generate(PROMPT, 50, seed=0, stop=(), draft=twin))) == 50
    assert spied.rows == [len(PROMPT)]


def test_drafted_texts_have_the_models_distribution(decoder, draft, steps):
    settings = Settings(0.9, 2, repetition_penalty=1.05)
    options = {**settings._asdict(), "stop": ()}
    prompt = PROMPT + list(decoder.generate(PROMPT, 150, seed=0, **options))
    chances = {(): 1.0}
    for _ in range(6):
        longer = {}
        for text, chance in chances.items():
            history = [*prompt, *text]
            row = reference.probabilities(logits_after(decoder, history), history, settings)
            longer |= {(*text, token): chance * row[token] for token in np.flatnonzero(row)}
        chances = longer
    steps.clear()
    options |= {"sequence": decoder.sequence(), "draft": draft}
    texts = [tuple(decoder.generate(prompt, 6, seed=seed, **options)) for seed in range(1000)]
    assert len(steps) < 5800
    outcomes = list(chances)
    assert_drawn_from([outcomes.index(text) for text in texts], np.array(list(chances.values())))


def test_the_penalty_counts_the_prompt_and_the_reply(decoder):
    text, settings = list(PROMPT), Settings(0, repetition_penalty=3)
    for token in decoder.generate(PROMPT, 60, **settings._asdict(), stop=()):
        assert reference.probabilities(logits_after(decoder, text), text, settings)[token] == 1
        text.append(token)
    assert len(text) == len(PROMPT) + 60


def test_at_every_token_the_sequence_holds_just_what_was_yielded(decoder, draft, tmp_path):
    sequence, text = decoder.sequence(), list(PROMPT)
    for token in decoder.generate(
        PROMPT, 90, temperature=0, stop=(), sequence=sequence, draft=draft
    ):
        text.append(token)
        assert sequence.tokens == text
        sequence.save(tmp_path / "saved")
        for copy in sequence.fork(), decoder.restore(tmp_path / "saved"):
            found = decoder.extend([copy], [[9]])[0]
            assert np.allclose(found, logits_after(decoder, [*text, 9]), atol=1e-4)
    assert text == PROMPT + greedy(decoder, PROMPT, 90)


def test_a_stream_that_was_left_does_not_disturb_its_sequence(decoder):
    expected = greedy(decoder, PROMPT, 100)
    sequence = decoder.sequence()
    stream = decoder.generate(PROMPT, temperature=0, stop=(), sequence=sequence)
    taken = list(itertools.islice(stream, 80))
    decoder.extend([sequence], [expected[80:82]])
    with pytest.raises(RuntimeError, match="was changed"):
        next(stream)
    rest = decoder.generate(sequence.tokens, 18, temperature=0, stop=(), sequence=sequence)
    assert taken + expected[80:82] + list(rest) == expected


def test_only_what_follows_the_common_prefix_is_computed(decoder, smaller, steps, monkeypatch):
    sequence, options = decoder.sequence(), {"temperature": 0, "stop": (), "draft": smaller}
    list(decoder.generate(PROMPT * 9, 1, sequence=sequence, **options))
    other = [*PROMPT * 5, 1, 2, 3]
    expected = greedy(decoder, other, 1)
    monkeypatch.setattr(smaller, "_run", spied := Spy(smaller._run))
    for computed in 3, 1:
        steps.clear()
        assert list(decoder.generate(other, 1, sequence=sequence, **options)) == expected
        assert (steps, spied.rows[-1], sequence.tokens) == ([computed], computed, other + expected)


def test_it_ends_before_a_stop_token_which_is_by_default_the_models(decoder, tmp_path, monkeypatch):
    expected = greedy(decoder, PROMPT, 5)
    sequence = decoder.sequence()
    found = decoder.generate(PROMPT, None, temperature=0, stop=[expected[4]], sequence=sequence)
    assert list(found) == expected[:4] == sequence.tokens[len(PROMPT) :]
    assert list(decoder.generate(PROMPT, 0)) == []

    write_model(tmp_path / "ends", eos_token_id=[expected[2]])
    monkeypatch.chdir(tmp_path)
    ending = open_model("ends")
    monkeypatch.chdir(tmp_path / "ends")
    assert list(ending.generate(PROMPT, temperature=0)) == expected[:2]
    assert ending.tokenizer.encode("Hel") == [ID["Hel"]]


def test_drafts_stop_at_the_switch_of_longrope(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1] * 8, "long_factor": [9] * 8}
    rope |= {"original_max_position_embeddings": 64, "rope_theta": 1e4}
    folder = write_model(tmp_path, 0.25, rope_parameters=rope, max_position_embeddings=256)
    decoder = open_model(folder)
    for length in range(54, 58):
        prompt = list(range(length))
        found = decoder.generate(prompt, 14, temperature=0, stop=(), draft=decoder)
        assert list(found) == greedy(decoder, prompt, 14)


def test_drafts_do_not_end_a_text_that_fits_the_cache(decoder, folder):
    held = decoder.cache_bytes
    decoder.extend([sequence := decoder.sequence()], [[0] * 128])
    capped = open_model(folder, max_cache_bytes=decoder.cache_bytes - held)
    sequence, found = capped.sequence(), []
    with pytest.raises(MemoryError, match="max_cache_bytes"):
        found += capped.generate(PROMPT, temperature=0, stop=(), sequence=sequence)
    assert sequence.tokens == PROMPT + found == PROMPT + greedy(decoder, PROMPT, 129 - len(PROMPT))


@pytest.mark.parametrize("at", [0, 1, 9])
def test_an_interrupted_step_loses_nothing(decoder, monkeypatch, at):
    sequence, calls, run = decoder.sequence(), itertools.count(), decoder._run
    decoder.extend([sequence], [before := [*PROMPT[:3], 1, 2]])

    def interrupted(*given):
        if next(calls) == at:
            raise KeyboardInterrupt
        return run(*given)

    monkeypatch.setattr(decoder, "_run", interrupted)
    found = []
    with pytest.raises(KeyboardInterrupt):
        found += decoder.generate(PROMPT, temperature=0, stop=(), sequence=sequence)
    assert sequence.tokens == (PROMPT + found if at else before)
    expected = logits_after(decoder, [*sequence.tokens, 9])
    assert np.allclose(decoder.extend([sequence], [[9]])[0], expected, atol=1e-4)


def test_logits_that_are_nan_raise(tmp_path):
    with pytest.raises(RuntimeError, match="after 6 tokens are NaN"):
        next(open_model(write_model(tmp_path, np.nan)).generate(PROMPT))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"prompt": "Hello"}, TypeError, "a tokenizer must encode"),
        ({"prompt": []}, ValueError, "prompt is empty"),
        ({"prompt": [999]}, ValueError, "prompt holds 999"),
        ({"max_tokens": -1}, ValueError, "max_tokens is -1"),
        ({"temperature": -1}, ValueError, "temperature is -1"),
        ({"temperature": float("nan")}, ValueError, "temperature is nan"),
        ({"temperature": "1"}, TypeError, "temperature must be a number"),
        ({"top_k": 0.5}, TypeError, "top_k is 0.5"),
        ({"top_p": 90}, ValueError, "top_p is 90; wanted 0 to 1"),
        ({"min_p": -0.1}, ValueError, "min_p"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty is 0"),
        ({"seed": 1.5}, TypeError, "seed"),
        ({"stop": ["\n"]}, TypeError, "stop must be a flat list of integers"),
        ({"sequence": []}, TypeError, "sequence is of type list"),
        ({"draft": "small"}, TypeError, "draft must be a Decoder"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(decoder, options, error, message):
    with pytest.raises(error, match=message):
        decoder.generate(**{"prompt": PROMPT, **options})


def test_another_models_sequence_or_vocabulary_is_refused(decoder, tmp_path):
    other = open_model(write_model(tmp_path, vocabulary=100))
    with pytest.raises(ValueError, match="another Decoder"):
        decoder.generate(PROMPT, sequence=other.sequence())
    with pytest.raises(ValueError, match="must share a tokenizer"):
        decoder.generate(PROMPT, draft=other)


@pytest.mark.parametrize("count", [0, 1, 7, 8, 30])
def test_log_probs_are_those_of_the_logits(decoder, monkeypatch, rng, count):
    monkeypatch.setattr(scoring, "_MOST_LOGITS", 7 * decoder.vocab_size)
    tokens, sequence = rng.integers(200, size=count).tolist(), decoder.sequence()
    decoder.extend([sequence], [[*PROMPT, 1, 2]])
    logits = decoder.extend([decoder.sequence()], [PROMPT + tokens], all_logits=True)
    expected = reference.log_probs(logits[len(PROMPT) - 1 : -1], np.array(tokens, int)).value
    for found in (
        decoder.log_probs(PROMPT, tokens),
        decoder.log_probs(PROMPT, tokens, sequence=sequence),
    ):
        assert (found.dtype, found.shape) == (np.float32, (count,))
        assert np.allclose(found, expected, atol=1e-4)
    assert sequence.tokens == PROMPT + tokens


def test_log_probs_hold_only_a_chunk_of_logits(decoder, monkeypatch):
    monkeypatch.setattr(scoring, "_MOST_LOGITS", 64 * decoder.vocab_size)
    tokens = [7] * 2000
    decoder.log_probs(PROMPT, tokens)
    tracemalloc.start()
    decoder.log_probs(PROMPT, tokens)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(tokens) * decoder.vocab_size * 4 / 5


def test_failed_log_probs_leave_the_sequence_as_it_was(folder, monkeypatch):
    monkeypatch.setattr(scoring, "_MOST_LOGITS", 64 * len(ID))
    decoder = tecore.Decoder(folder, None, "float32", progress=False, max_cache_bytes=100_000)
    sequence = decoder.sequence()
    expected = logits_after(decoder, [*PROMPT, 1, 2, 3])
    decoder.extend([sequence], [[*PROMPT, 1, 2]])
    with pytest.raises(MemoryError):
        decoder.log_probs(PROMPT, [7] * 2000, sequence=sequence)
    assert np.allclose(decoder.extend([sequence], [[3]])[0], expected, atol=1e-4)
