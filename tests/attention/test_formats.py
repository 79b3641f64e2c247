"""8-bit and scaled caches, and the deterministic order. Other targets run this file too."""

import itertools
import os
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from masking import check_masked_rows
from support import (
    BF16,
    F32,
    Arena,
    PagedBatch,
    every_pattern,
    normal,
    rope_table,
    seeds,
    sizes,
    threads,
)

import tecore
from tecore import ops, reference
from tecore.formats.kv import KV_FORMATS

# Each costs three compiles. Head sizes of 8 times an odd number leave every panel narrow.
ALL_CACHES = {
    "int8-bf16": ("int8", BF16, 64),
    "int8-f32": ("int8", F32, 40),
    "e4m3-bf16": ("fp8_e4m3", BF16, 40),
    "e5m2-bf16": ("fp8_e5m2", BF16, 96),
    "scaled16-f32": ("scaled16", F32, 40),
}
CHOSEN = os.environ.get("TECORE_TEST_CACHES", " ".join(ALL_CACHES)).split()
FP8 = {"fp8_e4m3": ml_dtypes.float8_e4m3fn, "fp8_e5m2": ml_dtypes.float8_e5m2}
# Of the norm, on normal inputs.
ERROR = {"int8": 0.02, "fp8_e4m3": 0.05, "fp8_e5m2": 0.1, "scaled16": 4e-4}


def each(prefix=""):
    names = [name for name in CHOSEN if name.startswith(prefix)]
    return pytest.mark.parametrize(
        ("kv", "dtype", "dim"), [ALL_CACHES[n] for n in names], ids=names
    )


def is_deterministic(kv):
    """Both orders are tested without a kernel for each."""
    return kv != "fp8_e4m3"


def new_cache(kv, dtype, dim, blocks, kv_heads=1, block=16):
    """Every byte is 0xFF, which is NaN as fp8 and as a scale."""
    options = {"kv_dtype": kv, "deterministic": is_deterministic(kv)}
    cache = tecore.KVCache(blocks, kv_heads, dim, block, dtype, **options)
    cache.key_cache.view(np.uint8)[...] = cache.value_cache.view(np.uint8)[...] = 0xFF
    return cache


def filled(batch, kv):
    blocks, kv_heads, block, dim = batch.cache_shape
    cache = new_cache(kv, batch.dtype, dim, blocks, kv_heads, block)
    cache.write(*batch.tokens())
    return cache


def attend(batch, cache, causal=True, **features):
    indices = batch.starts, batch.lengths, batch.table
    plan = cache.plan(batch.heads, *indices, causal=causal, window=batch.window)
    return cache.attend(batch.query, plan, **features)


def exact(batch, key, value, **features):
    for slots, rows in zip(batch.slots, itertools.pairwise(batch.starts), strict=True):
        operands = batch.query[slice(*rows)], key[slots], value[slots]
        yield slice(*rows), reference.attention(*operands, window=batch.window, **features)


def relative_error(got, expected):
    return np.linalg.norm(got.astype(np.float64) - expected) / np.linalg.norm(expected)


def check(batch, cache, out, **features):
    """Against attention over what the cache holds. The rest is the rounding of integer queries."""
    key, value = (np.zeros(batch.key.shape, F32) for _ in range(2))
    key[batch.written], value[batch.written] = cache._read(batch.written, "float32")
    slack = 0 if cache.kv_dtype != "int8" else 3e-4 if batch.dtype == F32 else 0.02
    for rows, expected in exact(batch, key, value, **features):
        expected.bound[...] += slack * np.linalg.norm(expected.value, axis=-1)
        expected.check(out[rows])


@each()
@given(
    seeds,
    st.lists(st.tuples(st.just(1) | sizes(36), st.just(0) | sizes(600)), min_size=1, max_size=3),
    st.sampled_from([1, 2, 3, 4, 7]),
    st.sampled_from([16, 48, 128]),
    st.none() | sizes(100),
    st.data(),
)
def test_every_option(kv, dtype, dim, seed, requests, group, block, window, data):
    requests = [(queries, queries + earlier) for queries, earlier in requests]
    batch = PagedBatch(Arena(seed), requests, (2 * group, 2), dim, dtype, block, window=window)
    options = {
        "causal": [True, False],
        "scale": [None, -0.1],
        "softcap": [0.0, 1.5],
        "alibi_slopes": [None, np.geomspace(0.5, 2**-8, 2 * group, dtype=F32)],
        "sinks": [None, normal(batch.arena.rng, 2 * group, F32, 2)],
    }
    features = {
        name: data.draw(st.sampled_from(each), label=name) for name, each in options.items()
    }
    cache = filled(batch, kv)
    with threads(data.draw(st.sampled_from([1, 16]), label="threads")):
        check(batch, cache, attend(batch, cache, **features), **features)


@each()
def test_every_height_of_tile_and_split_keys(kv, dtype, dim):
    requests = [*((n, 5 * n) for n in range(1, 27)), (1, 2100), (3, 1300)]
    batch = PagedBatch(Arena(), requests, (1, 1), dim, dtype, 32)
    cache = filled(batch, kv)
    with threads(8):
        check(batch, cache, attend(batch, cache))


@each()
def test_the_error_on_normal_inputs(kv, dtype, dim):
    batch = PagedBatch(Arena(), [(30, 500)], (2, 1), dim, dtype)
    ((_, expected),) = exact(batch, batch.key, batch.value)
    assert relative_error(attend(batch, filled(batch, kv)), expected.value) < ERROR[kv]


@each("int8")
def test_int8_keeps_rows_of_any_size_and_with_outliers(kv, dtype, dim, rng):
    rows = normal(rng, (2, 37, 1, dim), F32) * np.logspace(-20, 20, 37)[:, None, None]
    rows[0, :, :, 3] *= 100
    rows[1, :20] += 30 * np.abs(rows[1, :20, :, :1])  # a large mean
    rows, cache = rows.astype(dtype), new_cache(kv, dtype, dim, 3)
    cache.write(*rows, np.arange(37))
    wide = rows.astype(np.float64)
    error = np.linalg.norm(np.stack(cache._read(np.arange(37), "float32")) - wide, axis=-1)
    assert (error <= 0.01 * np.linalg.norm(wide, axis=-1)).all()


@each()
def test_nan_is_kept_and_zero_rows_are_exact(kv, dtype, dim):
    batch = PagedBatch(Arena(), [(1, 5)] * 5, (1, 1), dim, dtype)
    batch.key[batch.slots[0][2], 0, 1] = batch.value[batch.slots[1][2], 0, 1] = np.nan
    batch.query[2, 0, 1], batch.value[batch.slots[3]] = np.nan, 0
    batch.query[4] = batch.key[batch.slots[4]] = 0
    out = attend(batch, filled(batch, kv)).astype(F32)[:, 0]
    assert np.isnan(out).any(axis=-1).tolist() == [True, True, True, False, False]
    assert not out[3].any()
    assert relative_error(out[4], batch.value[batch.slots[4], 0].astype(F32).mean(0)) < ERROR[kv]


@each()
@pytest.mark.parametrize("window", [None, 21])
def test_a_masked_key_or_value_reaches_no_row(kv, dtype, dim, window):
    batch = PagedBatch(Arena(), [(70, 600), (3, 45)], (3, 1), dim, dtype, window=window)
    check_masked_rows(batch, lambda: attend(batch, filled(batch, kv)), is_deterministic(kv))


@each("scaled16")
@given(seeds, st.sampled_from([0, 15, 24, 40, 58, 100]), st.sampled_from([1, 30]))
def test_scaled16_takes_channels_of_any_size(kv, dtype, dim, seed, power, queries):
    batch = PagedBatch(Arena(seed), [(queries, 150)], (2, 1), dim, dtype)
    ((_, expected),) = exact(batch, batch.key, batch.value)
    rng = batch.arena.rng
    powers = power * rng.choice([-1, 1], (2, 1)) * (rng.random((2, dim)) < rng.choice([0.1, 0.9]))
    key_gain, value_gain = np.exp2(powers).astype(F32)
    batch.query, batch.key = batch.query / key_gain, batch.key * key_gain
    batch.value = batch.value * value_gain
    cache = filled(batch, kv)
    lost_bits = (power > 15) + (power > 48) + (power > 112)
    assert relative_error(attend(batch, cache) / value_gain, expected.value) < 4e-4 * 2**lost_bits


@each("scaled16")
def test_scaled16_stores_what_its_format_says(kv, dtype, dim, rng):
    spread = np.linspace(0, 125, 48)[:, None, None]
    powers = np.clip(rng.uniform(-spread, spread, (2, 48, 1, dim)) + rng.normal(0, 40), -140, 125)
    rows = (normal(rng, powers.shape, F32).clip(-2, 2) * np.exp2(powers)).astype(F32)
    rows[0, 3], rows[0, 4, 0, :5], rows[1, 5, 0, 1] = 0, 0, np.inf
    cache = new_cache(kv, dtype, dim, 3)
    cache.write(*rows, np.arange(48))
    stored = np.stack(list(cache._stored_rows(np.arange(48)).values()))
    reference.check_equal(stored, KV_FORMATS[kv].encoded(rows).view(np.uint8))
    rows[1, 5] = np.nan
    np.testing.assert_allclose(cache._read(np.arange(48)), rows, rtol=2**-8, atol=2**-126)


@each("scaled16")
def test_scaled16_on_both_sides_of_needing_to_widen(kv, dtype, dim, rng):
    """Each row's exponent fields are a top, and one that is 27 to 30 below it or denormal."""
    top, below = np.meshgrid([1, 28, 29, 30, 31, 127, 253, 254], [27, 28, 29, 30])
    fields = np.stack([top, np.maximum(top - below, 0)], -1).reshape(32, 1, 2)
    mantissas = rng.choice([0, 1, 0x1000, 0x3000, 0x1001, 0x7FF000, 0x7FFFFF], (2, 32, 1, dim))
    signs = rng.integers(0, 2, mantissas.shape)
    rows = (signs << 31 | np.tile(fields, dim // 2) << 23 | mantissas).astype(np.uint32).view(F32)
    cache = new_cache(kv, dtype, dim, 2)
    cache.write(*rows, np.arange(32))
    stored = np.stack(list(cache._stored_rows(np.arange(32)).values()))
    reference.check_equal(stored, KV_FORMATS[kv].encoded(rows).view(np.uint8))


@each("e")
def test_fp8_rounds_every_value_to_nearest_even_and_reads_it_back(kv, dtype, dim):
    values = np.resize(every_pattern(dtype), (-(-(2**16) // dim), 1, dim))
    count, largest = len(values), float(ml_dtypes.finfo(FP8[kv]).max)
    cache = new_cache(kv, dtype, dim, count)
    cache.write(np.zeros_like(values), values, 16 * np.arange(count))
    ones = np.ones(count, np.int32)
    plan = cache.plan(1, np.arange(count + 1), ones, np.arange(count)[:, None])
    with np.errstate(invalid="ignore"):
        expected = values.astype(F32).clip(-largest, largest).astype(FP8[kv]).astype(dtype)
    reference.check_equal(cache.attend(np.zeros_like(values), plan), expected)


@each("e4m3")
def test_fp8_through_the_ops_with_scales(kv, dtype, dim):
    batch = PagedBatch(Arena(), [(1, 300), (25, 40)], (4, 2), dim, dtype, 32)
    arena, scales = batch.arena, {"k_scale": 0.003, "v_scale": 0.7}
    caches = [arena.output(batch.cache_shape, np.uint8, "dense") for _ in range(2)]
    key, value, slots = batch.tokens()
    ops.cpu_attn_reshape_and_cache(
        key, value, *caches, slots, "vec", kv_cache_dtype="fp8", **scales
    )
    plan = ops.get_scheduler_metadata(
        2, 4, 2, dim, batch.lengths, dtype, batch.starts, True, -1, "vec", True, None, "fp8"
    )
    out = arena.output(batch.query.shape, dtype)

    def run(**changed):
        ops.cpu_attention_with_kv_cache(
            batch.query, *caches, out, batch.starts, batch.lengths, dim**-0.5, True, None, -1,
            batch.table, 0.0, scheduler_metadata=plan, kv_cache_dtype=kv, **{**scales, **changed},
        )  # fmt: skip

    for name, wrong in itertools.product(scales, (0.0, -1.0, np.nan, np.inf)):
        with pytest.raises(ValueError, match=name):
            run(**{name: wrong})
    run()
    # Most keys are beyond 448 times their scale, and saturate.
    batch.key, batch.value = (
        (rows.astype(F32) / F32.type(scale)).clip(-448, 448).astype(FP8[kv]).astype(F32) * scale
        for rows, scale in zip((batch.key, batch.value), scales.values(), strict=True)
    )
    batch.check(out)
    arena.verify()


@each("int8")
def test_write_qkv_and_pickles(kv, dtype, dim, rng):
    qkv, slots = normal(rng, (21, 4, dim), dtype), np.arange(21)
    plain, fused = (new_cache(kv, dtype, dim, 2) for _ in range(2))
    plain.write(qkv[:, 2:3], qkv[:, 3:], slots)
    fused.write_qkv(qkv, slots, 0 * slots, rope_table(1, dim, F32))
    reference.check_equal(fused.key_cache, plain.key_cache)
    reference.check_equal(fused.value_cache, plain.value_cache)
    reference.check_equal(pickle.loads(pickle.dumps(plain)).key_cache, plain.key_cache)
    rows = plain.__getstate__()["keys"][0, 0]
    levels, scales = rows[:, :dim].view(np.int8), rows[:, dim:].copy().view(F32)
    assert (np.abs(levels).max(axis=1) == 127).all()
    norms = [np.linalg.norm(x, axis=1) for x in (levels * scales, qkv[:16, 2].astype(F32))]
    np.testing.assert_allclose(*norms, rtol=0.01)


@each("int8")
@pytest.mark.parametrize("window", [None, 700])
def test_deterministic_bits_depend_on_the_request_alone(kv, dtype, dim, window, rng):
    length, first = 1600, 1490
    query, key, value = (normal(rng, (length, heads, dim), dtype) for heads in (3, 1, 1))

    def run(edges, count, block, others=0):
        blocks = -(-length // block)
        cache, table = (
            new_cache(kv, dtype, dim, blocks, 1, block),
            [[*range(blocks)]] * (others + 1),
        )
        for start, end in itertools.pairwise([0, *edges]):
            cache.write(key[start:end], value[start:end], np.arange(start, end))
            if start:
                starts = [*range(others + 1), others + end - start]
                with threads(count):
                    plan = cache.plan(3, starts, [999] * others + [end], table, window=window)
                    yield cache.attend(query[start - others : end], plan)[others:]

    whole = np.concatenate([*run([first, length], 1, 32)])
    for edges, count, block, others in [
        (range(first, length + 1), 2, 32, 0),
        ([first, 1491, 1499, 1535, 1537, length], 16, 48, 0),
        ([first, 1492, length], 3, 16, 5),
    ]:
        reference.check_equal(np.concatenate([*run(edges, count, block, others)]), whole)
