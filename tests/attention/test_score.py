"""Score functions, against the same functions in NumPy."""

import math
import os
import pickle
import subprocess
import sys
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, F32, Arena, PagedBatch, normal, seeds, sizes, threads
from test_formats import attend, check, filled
from tvm import te

import tecore
from tecore import reference, score
from tecore.export.header import header_of
from tecore.runtime import manifest

INF = math.inf
DIM = 8  # of the float32 kernels, which other tests share


@score
def banded(z, head, query, key, gain: float):
    return te.if_then_else((query - key) % 7 < 3, z * gain, -INF)


def banded_in_numpy(z, head, query, key):
    return np.where((query - key) % 7 < 3, z * 1.5, -INF)


@score
def everything(z, head, query, key, documents, near, far, shown, gain: float = 0.5):
    """Each way to read an array: by one position, in reverse under a guard, and by another's."""
    distance = te.abs(query - key)
    bucket = te.min(te.log2(distance + 1.0), far.shape[0] - 1.0).astype("int32")
    is_near = te.all(key <= query, query - key < near.shape[1])
    bias = te.if_then_else(is_near, near[head, query - key], far[bucket, head])
    keep = te.all(documents[query] == documents[key], shown[key])
    return te.if_then_else(keep, te.tanh(z) * gain + bias, -INF)


def everything_in_numpy(documents, near, far, shown):
    def function(z, head, query, key):
        bucket = np.minimum(np.log2(np.abs(query - key) + 1.0), len(far) - 1).astype(int)
        is_near = (key <= query) & (query - key < near.shape[1])
        bias = np.where(is_near, near[head].take(query - key, mode="clip"), far[bucket, head])
        keep = (documents[query] == documents[key]) & shown[key]
        return np.where(keep, np.tanh(z) * 0.5 + bias.astype(float), -INF)

    return function


def arrays_for(rng, length, heads, longest):
    return {
        "documents": (rng.random(length) < 1 / longest).cumsum() % 3 + 2**40,
        "near": normal(rng, (heads, 37), BF16),
        "far": normal(rng, (7, heads), F32) - 0.25,
        "shown": rng.random(length) < 0.9,
    }


@score
def added(z, head, query, key, bias):
    return z + bias[head, query, key]


def qkv(rng, length, heads=2):
    return [normal(rng, (length, count, DIM), F32) for count in (heads, 1, 1)]


def test_numbers_and_the_built_in_options(rng):
    operands = qkv(rng, 700)  # an item's rows then end in different tiles of keys
    options = {"softcap": 3.0, "alibi_slopes": np.float32([0.1, 0.01]), "window": 90}
    for features in {}, options, {"causal": False, "scale": -0.2, "sinks": np.float32([1, 2])}:
        expected = reference.attention(*operands, score=banded_in_numpy, **features)
        expected.check(tecore.attention(*operands, score=banded, gain=1.5, **features))


CACHES = [("scaled16", F32, 40)]
if os.environ.get("TECORE_TEST_ALL"):
    CACHES += [("int8", BF16, 64), ("fp8_e4m3", BF16, 40), ("bfloat16", BF16, 64)]


@pytest.mark.parametrize(("kv", "dtype", "dim"), CACHES, ids=str)
@given(
    seeds,
    st.lists(st.tuples(st.just(1) | sizes(60), sizes(900)), min_size=1, max_size=2),
    st.sampled_from([1, 4, 7]),
    st.sampled_from([3, 40, 300]),
    st.booleans(),
    st.none() | sizes(100),
    st.sampled_from([1, 16]),
)
def test_arrays(kv, dtype, dim, seed, requests, heads, longest, causal, window, count):
    requests = [(queries, queries + earlier) for queries, earlier in requests]
    batch = PagedBatch(Arena(seed), requests, (heads, 1), dim, dtype, window=window)
    arrays = arrays_for(batch.arena.rng, batch.lengths.max(), heads, longest)
    guarded = {name: batch.arena.input(arrays[name]) for name in ("documents", "near", "far")}
    cache = filled(batch, kv)
    with threads(count):
        out = attend(batch, cache, causal, score=everything, **{**arrays, **guarded})
    check(batch, cache, out, causal=causal, score=everything_in_numpy(**arrays))


def test_an_added_infinity_masks_and_a_row_with_no_key_is_zero(rng):
    query, key, value = qkv(rng, 300)
    bias = normal(rng, (2, 300, 300), F32)
    bias[:, :, 100:280], bias[1, 7], bias[:, :290, 50] = -INF, -INF, -INF
    options = {"causal": False, "score": added, "bias": bias}
    expected = reference.attention(
        query, key, value, causal=False, score=lambda z, head, *_: z + bias[head]
    )
    expected.check(out := tecore.attention(query, key, value, **options))
    assert not out[7, 1].any()
    key[50], value[50], value[150] = np.nan, np.inf, np.nan
    spoilt = tecore.attention(query, key, value, **options)
    np.testing.assert_allclose(spoilt[:290], out[:290], atol=1e-6)
    assert np.isnan(spoilt[290:]).all()


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 40, 40), "index 1 of dimension 0, whose length is 1, for head 1"),
        ((2, 39, 40), "index 39 of dimension 1"),
        ((2, 40, 39), "index 39 of dimension 2, whose length is 39, .* position 39"),
        ((2, 40, 0), "index 0 of dimension 2"),
    ],
)
def test_an_index_outside_an_array_is_refused_before_any_write(shape, message, rng):
    operands, out = qkv(rng, 40), np.full((40, 2, DIM), 7, F32)
    with pytest.raises(ValueError, match=f"^bias is read at {message}"):
        tecore.attention(*operands, out=out, score=added, bias=np.zeros(shape, F32))
    assert (out == 7).all()


def test_a_value_that_the_function_reads_is_followed(rng):
    config, operands = types.SimpleNamespace(period=5), qkv(rng, 30)

    @score
    def banded(z, head, query, key, gain: float):  # it ends up with the other one's kernel
        return te.if_then_else((query - key) % config.period < 3, z * gain, -INF)

    banded.like()
    config.period = 7
    expected = reference.attention(*operands, score=banded_in_numpy)
    expected.check(tecore.attention(*operands, score=banded, gain=1.5))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda z, h, q, k, t: te.sin(z), r"`sin\(z\)`: the functions are"),
        (lambda z, h, q, k, t: t[z.astype("int32")], r"`t\[int32\(z\)\]`: .* depend on the score"),
        (lambda z, h, q, k, t: z + q // k, "`query // key`: .* positive constant"),
        (lambda z, h, q, k, t: q < k, "`query < key`: the result must be float32"),
        (lambda z, h, q, k, t: te.compute((3,), lambda j: t[j])[k], "only its arguments"),
        (lambda z, h, q, k, t: (z, z), "returns tuple"),
        (lambda z, h, q, k, t: -z if h == 0 else z, "`head == 0`: Python cannot branch"),
        (lambda z, h, q, k, t: z if t[q] != t[k] else -INF, r"`t\[query\] != t\[key\]`: Python"),
        (lambda z, h, q, k, t: z if t[k] else -INF, r"`t\[key\]`: Python"),
        (lambda z, h, q, k, t: te.if_then_else(q < k or k < 4, z, 0.0), "`query < key`: Python"),
    ],
)
def test_what_cannot_be_compiled_is_named(function, message, rng):
    with pytest.raises(tecore.CompileError, match=message):
        tecore.attention(*qkv(rng, 2), score=score(function), t=np.zeros(4, F32))


def test_wrong_arguments(rng):
    operands, clashing = qkv(rng, 2), score(lambda z, h, q, k, scale=1.0: z)
    for message, options in {
        "needs its argument gain": {"score": banded},
        "has an argument gian": {"score": banded, "gain": 1, "gian": 1},
        "gain is 'one'": {"score": banded, "gain": "one"},
        "no score function": {"gain": 1},
        "wanted a @tecore.score": {"score": lambda z, h, q, k: z},
        "bias has dtype float64": {"score": added, "bias": np.zeros((2, 2, 2))},
        "attention's own option": {"score": clashing},
    }.items():
        with pytest.raises(TypeError, match=message):
            tecore.attention(*operands, **options)
    with pytest.raises(TypeError, match="four parameters"):
        score(lambda z, head: z)
    assert pickle.loads(pickle.dumps(banded)) is banded


C_PROGRAM = """
#include <stdio.h>
#include "scores.h"
int main(void) {
  static float zeros[3 * 8], value[3 * 8], keys[16 * 8], values[16 * 8], out[3 * 8];
  int64_t slots[] = {0, 1, 2};
  int32_t starts[] = {0, 3}, lengths[] = {3}, table[] = {0}, plan[9], documents[] = {0, 1, 1};
  tecore_error error;
  for (int i = 0; i < 3 * 8; i++) value[i] = 1 << i / 8;
  if (tecore_cache_write_float32_head_dim8(
          zeros, value, keys, values, slots, 3, 1, 1, 16, &error) ||
      tecore_attention_plan_float32_head_dim8(
          plan, starts, lengths, table, 1, NULL, -1, 1, 1, 1, 16, 1, 9, 2, 1, 1, &error))
    return 1;
  for (int length = 3; length > 1; length--)
    if (tecore_attention_float32_head_dim8_score_same_document(
            zeros, keys, values, out, plan, starts, lengths, table, 1, NULL, -1, 1, 0, NULL, NULL,
            NULL, documents, 3, 1, 1, 1, 16, 9, 2, 1, 1, length, &error))
      puts(error.message);
    else
      printf("%g %g %g\\n", out[0], out[8], out[16]);
}
"""


@score
def same_document(z, head, query, key, documents):
    return te.if_then_else(documents[query] == documents[key], z, -INF)


@pytest.mark.slow
@pytest.mark.large
def test_a_library_serves_c_and_python_without_the_source(tmp_path):
    with pytest.raises(TypeError, match=r"same_document.like\(documents=example\)"):
        tecore.build(tmp_path / "scores.so", ops=[same_document])
    form = same_document.like(documents=np.zeros(1, np.int32))
    library = tecore.build(tmp_path / "scores.so", ops=[form], dtype="float32", head_dim=DIM)
    header = header_of(manifest.read(library.read_bytes(), "scores.so"))
    (tmp_path / "scores.h").write_text(header)
    (tmp_path / "main.c").write_text(C_PROGRAM)

    def run(*command):
        environment = {**os.environ, "TECORE_DISABLE_JIT": "1"}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    run("cc", "main.c", library, "-o", "main")
    result, refusal = run("./main").splitlines()
    assert result == "1 2 3"
    assert "documents is read at index 2" in refusal
    assert "5 of 5 are right" in run(sys.executable, "-m", "tecore", "check", library)
    script = """if True:
        import sys; sys.modules["tvm"] = None
        import numpy as np, tecore
        score = tecore.score("same_document", tecore.load("scores.so"))
        value = np.float32([1, 2, 4]).repeat(8).reshape(3, 1, 8)
        options = {"score": score, "documents": np.int32([0, 1, 1])}
        print(*tecore.attention(0 * value, value, value, **options)[:, 0, 0])
        try:
            score.like(documents=np.arange(3))
        except TypeError as error:
            print(error)
    """
    result, refusal = run(sys.executable, "-c", script).splitlines()
    assert result == "1.0 2.0 3.0"
    assert refusal.endswith("for 1-D int32 documents, not for 1-D int64 documents")
