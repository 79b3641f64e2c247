"""What sequences offer beyond logits, and what they promise under interrupts, threads and forks."""

import itertools
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from processes import python
from safetensors.numpy import load_file, save_file

import tecore
from tecore.models import step

DATA = Path(__file__).parent / "data"
WINDOWED = DATA / "gemma2.gguf"
TOKENS = np.random.default_rng(0).integers(0, 96, 1700).tolist()


def opened(source=WINDOWED, **options):
    return tecore.Decoder(source, progress=False, **options)


@pytest.fixture
def decoder():
    return opened()


def having(decoder, count):
    sequence = decoder.sequence()
    decoder.extend([sequence], [TOKENS[:count]], last=0)
    return sequence


def test_a_saved_sequence_is_restored_without_a_prefill(decoder, tmp_path):
    sequence = having(decoder, 700)
    sequence.save(tmp_path / "chat")
    other = opened()
    restored = other.restore(tmp_path / "chat")
    assert restored.tokens == TOKENS[:700]
    assert restored._snapshot.cached == 700
    for each in sequence, restored:
        each.truncate(690)
    expected = decoder.extend([sequence], [[5, 6]])
    np.testing.assert_array_equal(other.extend([restored], [[5, 6]]), expected)
    decoder.sequence().save(tmp_path / "chat")
    assert len(other.restore(tmp_path / "chat")) == 0


def test_a_saved_sequence_is_refused_if_damaged_or_of_another_model(decoder, tmp_path, rng):
    path = tmp_path / "chat"
    having(decoder, 40).save(path)
    whole = path.read_bytes()
    changed = bytearray(WINDOWED.read_bytes())
    changed[-3000] ^= 1
    (tmp_path / "tuned.gguf").write_bytes(changed)
    with pytest.raises(ValueError, match="another model"):
        opened(tmp_path / "tuned.gguf").restore(path)
    base = b"gemma2.attention.sliding_window\x04\0\0\0"
    (tmp_path / "wider.gguf").write_bytes(WINDOWED.read_bytes().replace(base + b"\t", base + b"\n"))
    with pytest.raises(ValueError, match="another model, with other sliding_window"):
        opened(tmp_path / "wider.gguf").restore(path)
    for at in [0, 8, 16, 30, *rng.integers(len(whole), size=20), len(whole) - 1]:
        for content in whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]:
            path.write_bytes(content)
            with pytest.raises(ValueError, match=r"damaged|not a saved sequence"):
                decoder.restore(path)
    assert decoder.cache_bytes == 0
    with pytest.raises(ValueError, match="saved sequence"):
        decoder.sequence().save(tmp_path / "tuned.gguf")


def test_the_cap_refuses_a_call_and_changes_nothing(decoder):
    sequence = having(decoder, 64)
    capped = opened(max_cache_bytes=2 * decoder.cache_bytes)
    own = having(capped, 64)
    with pytest.raises(MemoryError, match="max_cache_bytes") as refusal:
        capped.extend([own], [TOKENS[:65]])
    assert (len(own), capped.cache_bytes) == (64, decoder.cache_bytes)
    del refusal  # which was kept until now, with its traceback
    expected = decoder.extend([sequence], [TOKENS[:64]])
    np.testing.assert_array_equal(capped.extend([own], [TOKENS[:64]]), expected)


def test_hidden_states_also_come_from_a_checkpoint_with_no_head(tmp_path):
    tiny = pytest.importorskip("tiny_models")
    model, folder = tiny.saved("llama")
    expected = model.model(tiny.torch.tensor([tiny.TOKENS])).last_hidden_state[0].detach().numpy()
    model.model.save_pretrained(tmp_path)
    model.config.architectures = ["LlamaForCausalLM"]
    for source in folder, tmp_path:
        decoder = tiny.open_exact(source)
        pair = decoder.sequence(), decoder.sequence()
        found = decoder.extend(pair, [tiny.TOKENS, tiny.TOKENS[:9]], last=2, hidden=True)
        assert tiny.error_of(found, expected[[68, 69, 7, 8]]) < 1e-4
    with pytest.raises(ValueError, match="no head"):
        decoder.extend(pair, [[1], [1]])


def test_a_token_that_is_not_a_number_reaches_no_earlier_row(tmp_path):
    folder = pytest.importorskip("tiny_models").saved("llama")[1]
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][95] = np.nan
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    decoder, clean = opened(tmp_path), [each % 95 for each in TOKENS[:50]]
    expected, sequence = decoder.extend([decoder.sequence()], [clean], last=50), decoder.sequence()
    found = decoder.extend([sequence], [[*clean[:40], 95, *clean[41:]]], all_logits=True)
    np.testing.assert_allclose(found[:40], expected[:40], atol=1e-5)
    sequence.truncate(39)
    np.testing.assert_allclose(
        decoder.extend([sequence], [clean[39:40]]), expected[39:40], atol=1e-5
    )


def test_an_interrupt_anywhere_leaves_the_sequences_and_the_blocks_as_they_were(decoder):
    """Python takes a signal as a function starts, or when a native one returns."""
    first = having(decoder, 60)
    second = first.fork()
    before, new = decoder.cache_bytes, [TOKENS[:9], [3]]
    expected = decoder.extend([first.fork(), second.fork()], new)
    for moment in itertools.count():
        events = itertools.count()

        def interrupt(frame, event, _, moment=moment, events=events):
            # Closing a finished generator is an event too, but no signal is taken there.
            is_function = not frame.f_code.co_flags & 0x20 and frame.f_code.co_filename != __file__
            if event in ("call", "c_return") and is_function and next(events) == moment:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            found = decoder.extend([first, second], new)
        except KeyboardInterrupt:
            assert (len(first), len(second), decoder.cache_bytes) == (60, 60, before)
        else:
            break
        finally:
            sys.setprofile(None)
    assert moment > 50
    np.testing.assert_array_equal(found, expected)


def test_a_decode_waits_for_one_step_of_a_prefill(decoder, monkeypatch):
    run, order, short = step.Step.run, [], having(decoder, 3)
    decode = threading.Thread(target=decoder.extend, args=([short], [[1]]))
    turns = decoder._store.turns

    def noted(self, requests, out):
        if not order:
            own = turns._last_in_line
            decode.start()
            while turns._last_in_line is own:
                os.sched_yield()
        order.append(len(requests[0].tokens))
        run(self, requests, out)

    monkeypatch.setattr(step.Step, "run", noted)
    having(decoder, 1600)
    decode.join()
    assert order == [512, 1, 512, 512, 64]


def test_threads_that_extend_one_sequence_lose_no_token(decoder):
    sequence = decoder.sequence()
    threads = [
        threading.Thread(target=decoder.extend, args=([sequence], [[token] * 600]))
        for token in range(3)
    ]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    assert sorted(sequence.tokens) == sorted([0, 1, 2] * 600)


def test_a_child_that_is_forked_during_another_threads_call_can_decode():
    script = """
        import signal, threading
        decoder, done = tecore.Decoder(sys.argv[1], progress=False), threading.Event()
        sequence = decoder.sequence()
        expected = decoder.extend([decoder.sequence()], [[1, 2, 3]])

        def busy():
            while not done.is_set():
                sequence.truncate(0)
                decoder.extend([sequence], [[5] * 1100])

        threading.Thread(target=busy).start()
        for _ in range(5):
            if not (child := os.fork()):
                signal.alarm(120)
                sequence.truncate(0)
                os._exit(int(not np.allclose(decoder.extend([sequence], [[1, 2, 3]]), expected)))
            if status := os.waitpid(child, 0)[1]:
                break
        done.set()
        sys.exit(status and 1)
    """
    python(script, WINDOWED)
