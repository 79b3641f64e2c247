"""What kernels and layers hold, measured as the resident memory of a fresh process."""

import ctypes
import mmap
import os
import platform
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import tecore
from tecore.runtime import arrays

PRELUDE = """
import re, numpy as np, ml_dtypes, tecore
def megabytes(field="VmRSS"):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
"""
TINY = Path(__file__).parents[1] / "models" / "data"
BACKENDS = ["auto", "te", *(["onednn"] if platform.machine() == "x86_64" else [])]


def growth(script):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_layer_holds_one_copy_of_its_weights(backend):
    held = growth(f"""
        tecore.Linear(np.ones((64, 64), "f4"), backend="{backend}")(np.ones((3, 64), "f4"))
        before = megabytes()
        layer = tecore.Linear(np.ones((4096, 4096), "f4"), backend="{backend}")
        layer(np.ones((3, 4096), "f4"))
        print(megabytes() - before)
    """)
    assert 64 <= held <= 1.1 * 64


def test_int8_weights_are_held_once():
    weight = np.ones((4096, 4096), np.int8)
    assert weight.nbytes <= tecore.QuantLinear(weight, 1.0).nbytes <= 1.1 * weight.nbytes


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_memory_is_flat_over_row_counts_and_layers(backend):
    grown = growth(f"""
        w, x, y = np.ones((64, 64), "f4"), np.ones((2300, 64), "f4"), np.ones((2300, 64), "f4")
        layer = tecore.Linear(w, backend="{backend}")
        def work(counts):
            for m in counts:
                layer(x[:m], y[:m])
                if m % 4 == 0:
                    tecore.Linear(w, backend="{backend}")(x[:m], y[:m])
        work(range(2300, 2000, -1))
        before = megabytes()
        work(range(1, 2000))
        print(megabytes() - before)
    """)
    assert grown < 4


def test_packed_weights_get_pages_that_no_thread_has_touched():
    """Linux puts a page on the NUMA node that first writes it. malloc would reuse the last ones."""
    for _ in range(3):
        np.ones(8 << 20, np.uint8)
        room = arrays.aligned_zeros((2 << 20,), "uint8")
        resident, first = np.ones(len(room) // mmap.PAGESIZE, np.uint8), room.ctypes.data
        arguments = map(ctypes.c_size_t, (first, len(room), resident.ctypes.data))
        assert ctypes.CDLL(None).mincore(*arguments) == 0
        assert not (resident & 1).any()


def test_small_matrices_give_their_memory_back_one_by_one():
    """They share huge pages. Every eighth stays, and must keep its weights."""
    held = growth("""
        w, x = np.ones((512, 512), "f4"), np.ones((1, 512), "f4")
        tecore.Linear(w, backend="te")(x)
        before = megabytes()
        layers = [tecore.Linear(w * n, backend="te") for n in range(128)][::8]
        assert [layer(x)[0, -1] for layer in layers] == [512 * n for n in range(0, 128, 8)]
        print(megabytes() - before)
    """)
    assert 16 <= held < 40


def test_memory_is_flat_while_sequences_come_and_go():
    """The model has experts, and layers with and without a window."""
    steps = 100_000 if os.environ.get("TECORE_STRESS") else 4000
    grown = growth(f"""
        decoder = tecore.Decoder({str(TINY / "gpt-oss.gguf")!r}, progress=False)
        rng = np.random.default_rng(0)
        held = [decoder.sequence() for _ in range(6)]
        decoder.extend(held, [[1] * 700] * 6)  # as much as they will ever hold
        def work(steps):
            for _ in range(steps):
                at, other, action = rng.integers([6, 6, 24])
                if action == 0:
                    held[at] = decoder.sequence()
                    decoder.extend([held[at]], [rng.integers(0, 96, rng.integers(1, 400))])
                elif action == 1:
                    held[at] = held[other].fork()
                elif action == 2:
                    held[at].truncate(rng.integers(len(held[at]) + 1))
                batch = [each for each in held[other:] if len(each) < 700]
                decoder.extend(batch, [[5]] * len(batch))
        work(1000)
        before = megabytes()
        work({steps})
        print(megabytes() - before)
    """)
    assert grown < 0.5


def test_a_long_prefill_needs_little_scratch():
    grown = growth("""
        tokens = 32768
        q, kv = np.ones((tokens, 2, 64), "bfloat16"), np.ones((tokens, 1, 64), "bfloat16")
        cache, out = tecore.KVCache(tokens // 32, 1, 64), np.zeros_like(q) + q + q
        cache.write(kv, kv, np.arange(tokens))
        table = [range(tokens // 32)]
        cache.attend(q[:1], cache.plan(2, [0, 1], [1], table))
        before = megabytes()
        cache.attend(q, cache.plan(2, [0, tokens], [tokens], table), out=out)
        assert (out == 1).all()
        print(megabytes("VmHWM") - before)
    """)
    assert grown < 64
