"""Whatever has happened to a sequence or to a file, the Decoder is right or says what is wrong."""

import collections
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import seeds, threads

import tecore

DATA = Path(__file__).parent / "data"
CASES = [("gpt-oss", "float32"), ("phi3", "float32")]  # a window and experts; angles that change
if os.environ.get("TECORE_STRESS"):
    CASES += [("gemma3", "int8"), ("qwen3-moe", "fp8"), ("mixtral", "auto")]

lengths = st.sampled_from([0, 1, 1, 2, 31, 32, 33, 70, 300, 520])
actions = st.tuples(st.sampled_from(["extend", "extend", "fork", "cut", "undo", "drop"]), lengths)


def check_books(decoder, sequences):
    """A block is in use just if a sequence holds it, and is written in place only by its owner."""
    for nth, pool in enumerate(decoder._store.pools):
        pages = [each._snapshot.states[nth] for each in sequences]
        held = collections.Counter(block for each in pages for block in each.table[each.first :])
        assert pool.in_use == len(held)
        own = (block for each in pages for block in each.table[max(each.first, each.common) :])
        assert all(held[block] == 1 for block in own)


@pytest.mark.parametrize(("model", "kv_dtype"), CASES)
@settings(max_examples=settings().max_examples // 3)
@given(seeds, st.lists(actions, min_size=4, max_size=14), st.sampled_from([1, 2, 9]))
def test_logits_depend_on_the_tokens_alone(model, kv_dtype, seed, history, count):
    """Deterministic logits have the bits of a fresh prefill, which other tests hold to float64."""
    decoder = tecore.Decoder(DATA / f"{model}.gguf", None, kv_dtype, deterministic=True)
    rng, held = np.random.default_rng(seed), {decoder.sequence(): []}

    def act(action, length):
        sequence = list(held)[rng.integers(len(held))]
        if action == "fork":
            held[sequence.fork()] = list(held[sequence])
        elif action == "drop" and len(held) > 1:
            del held[sequence]
        elif action in ("cut", "undo"):
            kept = min(length, len(sequence)) if action == "cut" else max(len(sequence) - length, 0)
            sequence.truncate(kept)
            del held[sequence][kept:]
        else:
            batch = [sequence, *(x for x in held if x is not sequence and rng.random() < 0.6)]
            new = [rng.integers(0, 96, rng.choice([length, 1])).tolist() for _ in batch]
            every = not all(new) or rng.random() < 0.3
            with threads(count):
                found = decoder.extend(batch, new, all_logits=every)
            expected = []
            for each, more in zip(batch, new, strict=True):
                held[each] += more
                alone = decoder.extend([decoder.sequence()], [held[each]], all_logits=True)
                expected.append(alone[len(alone) - (len(more) if every else 1) :])
            np.testing.assert_array_equal(found, np.vstack(expected))

    for step in [*history, ("extend", 1)]:
        act(*step)
        assert [len(each) for each in held] == [len(each) for each in held.values()]
        check_books(decoder, held)


@pytest.mark.parametrize("source", ["gpt-oss.gguf", "gptq-4-reordered/model.safetensors"])
@given(seeds)
def test_a_damaged_header_is_read_or_refused(source, tmp_path, seed):
    rng, original = np.random.default_rng(seed), DATA / source
    data = np.fromfile(original, np.uint8)
    if original.suffix == ".gguf":  # which lists its tensors after its settings
        end = original.read_bytes().rfind(b".weight") + 50
        values = [0, 1, 2, 8, 9, 127, 255]
    else:
        shutil.copy(original.with_name("config.json"), tmp_path)
        end, values = 8 + int(data[:8].view(np.int64)[0]), list(b'0129-,"FI')
    data[rng.integers(end, size=rng.integers(1, 3))] = rng.choice(values)
    data.tofile(path := tmp_path / original.name)
    try:
        decoder = tecore.Decoder(path if path.suffix == ".gguf" else tmp_path, None, "float32")
    except ValueError as error:
        assert str(tmp_path) in str(error)
    else:
        assert decoder.extend([decoder.sequence()], [[0, 1]]).shape == (1, decoder.vocab_size)
