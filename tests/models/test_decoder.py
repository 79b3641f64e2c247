"""Decoder against transformers, and what its sequences promise."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from processes import python
from support import threads
from tiny_models import MODELS, SIZES, TOKENS, all_logits, error_of, logits_of, open_exact, saved

import tecore
from tecore.models import step
from tecore.models.checkpoints.declared import DeclaredCheckpoint
from tecore.models.decoder import options_of
from tecore.models.states.pages import BLOCK
from tecore.models.states.store import HISTORY
from tecore.models.tracer import trace_model

EXACT = 1e-4  # float32 throughout
LONG = np.random.default_rng(0).integers(0, 96, 2300).tolist()


@pytest.fixture(scope="module")
def llama():
    return open_exact(saved("llama")[1])


def blocks_in_use(decoder):
    gc.collect()
    return [pool.in_use for pool in decoder._store.pools]


@pytest.mark.parametrize("name", MODELS)
def test_each_family_gives_the_logits_of_transformers(name):
    model, folder = saved(name)
    decoder = open_exact(folder)
    assert error_of(all_logits(decoder), logits_of(model)) < EXACT

    # A prefill, decodes, and a second chunk. Phi-3 changes all its angles after 64 tokens.
    sequence = decoder.sequence()
    for stop in 30, 31, 32, 33, 63, 64, 65, 70:
        found = decoder.extend([sequence], [TOKENS[len(sequence) : stop]])
        assert error_of(found, logits_of(model, TOKENS[:stop])[-1:]) < EXACT
    sequence.truncate(40)
    found = decoder.extend([sequence], [TOKENS[40:50]], all_logits=True)
    assert error_of(found, logits_of(model, TOKENS[:50])[40:]) < EXACT


@pytest.mark.parametrize("name", ["llama", "gemma3-scaled"])
def test_long_prompts_are_chunked_and_the_cache_grows(name):
    model, folder = saved(name)
    decoder, expected = open_exact(folder), logits_of(model, LONG)
    first, second = decoder.sequence(), decoder.sequence()
    found = decoder.extend([first, second], [LONG[:700], LONG[:-1]], all_logits=True)
    assert error_of(found, np.vstack([expected[:700], expected[:-1]])) < 10 * EXACT  # their angles
    found = decoder.extend([second, first], [LONG[-1:], LONG[700:1900]])
    assert error_of(found, expected[[-1, 1899]]) < 10 * EXACT


def test_more_sequences_than_a_step_holds(llama):
    count = step.MAX_TOKENS + 3
    sequences = [llama.sequence() for _ in range(count)]
    lengths = np.arange(count) % 3 + 1
    found = llama.extend(sequences, [TOKENS[:length] for length in lengths])
    assert error_of(found, logits_of(saved("llama")[0])[lengths - 1]) < EXACT


@pytest.mark.parametrize("name", ["llama", "gemma3-scaled"])
def test_any_mix_of_operations_gives_each_sequence_its_own_logits(name, rng):
    model, folder = saved(name)
    decoder = open_exact(folder)
    held, checks = [(decoder.sequence(), [])], {}
    for _ in range(40):
        sequence, tokens = held[rng.integers(len(held))]
        action = rng.integers(4)
        if action == 0 and len(held) < 5:
            held.append((sequence.fork(), list(tokens)))
        elif action == 1:
            length = int(rng.integers(len(tokens) + 1))
            sequence.truncate(length)
            del tokens[length:]
        elif action == 2 and len(held) > 2:
            held.pop(rng.integers(len(held)))
        batch = [held[index] for index in rng.permutation(len(held))[:3]]
        new = [rng.integers(0, 96, rng.choice([1, 1, 7, 33, 150])) for _ in batch]
        found = decoder.extend([each for each, _ in batch], new)
        for (sequence, tokens), more, row in zip(batch, new, found, strict=True):
            tokens.extend(more.tolist())
            assert len(sequence) == len(tokens)
            checks[tuple(tokens)] = row
    del held, batch, sequence
    assert not any(blocks_in_use(decoder))
    while checks:  # one pass of the reference serves every history that the longest begins with
        expected = logits_of(model, longest := max(checks, key=len))
        for tokens in [each for each in checks if each == longest[: len(each)]]:
            assert error_of(checks.pop(tokens), expected[len(tokens) - 1]) < 10 * EXACT


def test_forks_share_blocks_until_they_write(llama):
    first = llama.sequence()
    llama.extend([first], [LONG[: 3 * BLOCK + 5]])
    forks = [first.fork(), copy.copy(first), copy.deepcopy(first)]
    assert blocks_in_use(llama) == [4]
    llama.extend(forks, [[1], [2], [3]])
    assert blocks_in_use(llama) == [7]
    del forks
    first.truncate(BLOCK)
    assert blocks_in_use(llama) == [1]


def test_a_window_frees_its_blocks_and_any_truncation_is_still_right():
    model, folder = saved("gemma3-scaled")
    decoder, expected = open_exact(folder), logits_of(model, LONG[:1500])
    sequence = decoder.sequence()
    decoder.extend([sequence], [LONG[:1500]])
    windowed, full = blocks_in_use(decoder)
    assert windowed <= (HISTORY + 9) // BLOCK + 2 < full
    for length, recomputed in (1500 - HISTORY, False), (700, True):
        sequence.truncate(length)
        assert (sequence._snapshot.cached != length) == recomputed
        found = decoder.extend([sequence], [LONG[length : length + 2]], all_logits=True)
        assert error_of(found, expected[length : length + 2]) < 10 * EXACT


@pytest.mark.parametrize(
    ("tokens", "error", "message"),
    [
        ([[1], [96]], ValueError, r"tokens\[1\] holds 96; wanted ids from 0 to 95"),
        ([[1], [3, -1]], ValueError, "holds -1"),
        ([[1], [2**70]], ValueError, "holds 1180591620717411303424"),
        ([[1], []], ValueError, r"tokens\[1\] is empty"),
        ([[1]], ValueError, "2 sequences, but 1 lists"),
        ([1, 2], TypeError, r"tokens\[0\] must be a flat list"),
        ([[1], [1.0]], TypeError, "list of integers"),
        ([[1], [[1, 2]]], TypeError, "flat list"),
        ([[1], "hello"], TypeError, "tokenizer"),
    ],
)
def test_bad_tokens_leave_every_sequence_as_it_was(llama, tokens, error, message):
    sequences = [llama.sequence(), llama.sequence()]
    llama.extend(sequences, [TOKENS[:5], TOKENS[:9]])
    with pytest.raises(error, match=message):
        llama.extend(sequences, tokens)
    found = llama.extend(sequences, np.array([TOKENS[5:6], TOKENS[9:10]], np.uint8))
    assert error_of(found, logits_of(saved("llama")[0])[[5, 9]]) < EXACT


def test_other_mistakes(llama):
    sequence, folder = llama.sequence(), saved("llama")[1]
    for call, error, message in [
        (lambda: llama.extend(sequence, [1]), TypeError, "must be a list"),
        (lambda: llama.extend([None], [[1]]), TypeError, "NoneType"),
        (lambda: llama.extend([sequence] * 2, [[1], [2]]), ValueError, "given twice"),
        (lambda: open_exact(folder).extend([sequence], [[1]]), ValueError, "another Decoder"),
        (lambda: sequence.truncate(1), ValueError, "length is 1"),
        (lambda: sequence.truncate(-1), ValueError, "length is -1"),
        (lambda: pickle.dumps(sequence), TypeError, "use its `save`"),
        (lambda: copy.deepcopy(llama), TypeError, "open its source again"),
        (lambda: tecore.Decoder(folder, "int3"), ValueError, "quantize is 'int3'"),
        (lambda: tecore.Decoder(folder, kv_dtype="int4"), ValueError, "kv_dtype is 'int4'"),
        (lambda: tecore.Decoder("smollm2-135m"), ValueError, "has no weights"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert llama.extend([], []).shape == (0, 96)
    assert llama.extend([sequence], [[]], all_logits=True).shape == (0, 96)


def test_an_interrupt_between_chunks_undoes_the_whole_call(monkeypatch):
    model, folder = saved("gemma3-scaled")
    decoder, run, steps = open_exact(folder), step.Step.run, iter(range(2))
    sequence = decoder.sequence()
    decoder.extend([sequence], [LONG[:50]])

    def interrupted(*arguments):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        run(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(step.Step, "run", interrupted)
        decoder.extend([sequence], [LONG[::-1]])
    found = decoder.extend([sequence], [LONG[50:60]], all_logits=True)
    assert error_of(found, logits_of(model, LONG[:60])[50:]) < EXACT


def test_threads_may_share_a_decoder(llama):
    def decode(length):
        sequence = llama.sequence()
        return [llama.extend([sequence], [[token]])[0] for token in TOKENS[:length]]

    expected = logits_of(saved("llama")[0])
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(decode, [70, 50, 60]):
            assert error_of(np.array(found), expected[: len(found)]) < EXACT


@pytest.mark.parametrize("limit", [None, 2], ids=["seven-threads", "fewer-than-asked"])
def test_any_team_size(limit, tmp_path):
    model, folder = saved("llama")
    script = """
        tecore.set_num_threads(7)
        decoder = tecore.Decoder(sys.argv[1], kv_dtype="float32")
        sequence, tokens = decoder.sequence(), list(map(int, sys.argv[3:]))
        parts = tokens[:-1], tokens[-1:]
        logits = [decoder.extend([sequence], [part], all_logits=True) for part in parts]
        np.save(sys.argv[2], np.vstack(logits))
        assert not {"torch", "transformers"} & set(sys.modules)
    """
    python(script, folder, tmp_path / "logits.npy", *LONG[:400], OMP_THREAD_LIMIT=limit)
    assert error_of(np.load(tmp_path / "logits.npy"), logits_of(model, LONG[:400])) < EXACT


@pytest.mark.parametrize(
    ("kv_dtype", "bound"), [("auto", 1e-3), ("float16", 2e-3), ("int8", 2e-2), ("fp8", 1e-1)]
)
def test_smaller_caches(kv_dtype, bound):
    model, folder = saved("llama")
    decoder = tecore.Decoder(folder, kv_dtype=kv_dtype, progress=False)
    sequence = decoder.sequence()
    decoder.extend([sequence], [TOKENS[:40]])
    found = decoder.extend([sequence.fork()], [TOKENS[40:]], all_logits=True)
    assert bound / 100 < error_of(found, logits_of(model)[40:]) < bound


@pytest.mark.parametrize(
    ("name", "quantize"), [("llama", None), ("llama", "int8-grouped"), ("mixtral", None)]
)
def test_deterministic_logits_depend_on_neither_batch_nor_threads(name, quantize):
    decoder = open_exact(saved(name)[1], quantize=quantize, deterministic=True)

    def logits(count, others):
        sequences = [decoder.sequence() for _ in range(others + 1)]
        with threads(count):
            prompts = [LONG[7 : 20 + 90 * index] for index in range(others)]
            first = decoder.extend(sequences, [*prompts, LONG[:1500]])[-1]
            return np.array([first, decoder.extend(sequences, [[5]] * len(sequences))[-1]])

    alone = logits(1, 0)
    for count, others in (2, 0), (1, 3), (5, 17):
        np.testing.assert_array_equal(logits(count, others), alone)


def test_many_threads_share_sums_unless_the_decoder_is_deterministic():
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "dtype": "float32"}
    checkpoint = DeclaredCheckpoint(SIZES | sizes | {"model_type": "llama"})

    def logits(deterministic, count):
        decoder = tecore.Decoder._of(trace_model(checkpoint), options_of("float32", deterministic))
        with threads(count):
            return decoder.extend([decoder.sequence()], [TOKENS[:3]])

    np.testing.assert_array_equal(logits(True, 12), logits(True, 1))
    assert 0 < error_of(logits(False, 12), logits(False, 1)) < 1e-5
