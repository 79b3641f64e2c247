"""Values of another size than the keys, and values that are the keys' first part."""

import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from masking import check_masked_rows
from support import BF16, F16, F32, Arena, PagedBatch, normal, rope_table, seeds, sizes, threads
from test_kv_cache import turned

import tecore
from tecore import ops, reference

# The format, the dtype, the sizes of a key and a value, and whether the cache is latent.
CACHES = [
    ("scaled16", F32, 88, 72, True),
    ("int8", BF16, 96, 64, True),
    ("auto", F16, 24, 40, False),
]
if os.environ.get("TECORE_TEST_ALL"):
    CACHES += [("fp8", BF16, 96, 64, True), ("int8", BF16, 192, 128, False)]
    CACHES += [("scaled16", F32, 40, 8, False), ("int8", F32, 576, 512, True)]
ERROR = {"auto": 1e-3, "scaled16": 5e-4, "int8": 0.02, "fp8": 0.06}  # of the output's norm
each_cache = pytest.mark.parametrize("kind", CACHES, ids=str)
each_latent_cache = pytest.mark.parametrize("kind", [c for c in CACHES if c[-1]], ids=str)


def new_cache(kind, blocks, kv_heads=1, block=16):
    kv, dtype, dim, value_dim, latent = kind
    options = {"kv_dtype": kv, "value_dim": value_dim, "latent": latent}
    cache = tecore.KVCache(blocks, kv_heads, dim, block, dtype, **options)
    cache.key_cache.view(np.uint8)[...] = cache.value_cache.view(np.uint8)[...] = 0xFF
    return cache


def new_batch(kind, seed, requests, heads, block=16, window=None):
    _, dtype, dim, value_dim, latent = kind
    batch = PagedBatch(Arena(seed), requests, heads, dim, dtype, block, window=window)
    values = normal(batch.arena.rng, (*batch.key.shape[:2], value_dim), dtype)
    batch.value = batch.key[..., :value_dim] if latent else values
    return batch


def filled(kind, batch):
    cache, (key, value, slots) = new_cache(kind, *batch.cache_shape[:3]), batch.tokens()
    cache.write(key, None if cache.latent else value, slots)
    return cache


def attend(batch, cache):
    plan = cache.plan(batch.heads, batch.starts, batch.lengths, batch.table, window=batch.window)
    return cache.attend(batch.query, plan)


def error_of(batch, out):
    queries = np.split(batch.query, batch.starts[1:-1])
    expected = np.concatenate(
        [
            reference.attention(query, batch.key[at], batch.value[at], window=batch.window).value
            for query, at in zip(queries, batch.slots, strict=True)
        ]
    )
    return np.linalg.norm(out.astype(np.float64) - expected) / np.linalg.norm(expected)


@each_cache
@given(
    seeds,
    st.lists(st.tuples(st.just(1) | sizes(20), sizes(500)), min_size=1, max_size=3),
    st.sampled_from([(1, 1), (20, 1), (6, 2)]),
    st.sampled_from([16, 48]),
    st.none() | sizes(100),
    st.sampled_from([1, 16]),
)
def test_any_batch(kind, seed, requests, heads, block, window, count):
    requests = [(queries, queries + earlier) for queries, earlier in requests]
    batch = new_batch(kind, seed, requests, heads, block, window)
    with threads(count):
        assert error_of(batch, attend(batch, filled(kind, batch))) < ERROR[kind[0]]


@each_cache
def test_a_masked_key_or_value_reaches_no_row(kind):
    batch = new_batch(kind, 0, [(40, 100), (3, 45)], (3, 1), window=21)
    check_masked_rows(batch, lambda: attend(batch, filled(kind, batch)), False)


@each_latent_cache
def test_the_parts_of_a_latent_row_may_differ_in_size(kind):
    batch, cut = new_batch(kind, 0, [(2, 90)], (4, 1)), kind[3]
    batch.key[..., cut:] *= 64
    batch.query[..., cut:] /= 64
    if kind[0] == "scaled16":
        batch.key[..., -1] *= 2.0**30
        batch.query[..., -1] /= 2.0**30
    assert error_of(batch, attend(batch, filled(kind, batch))) < ERROR[kind[0]]


@each_cache
def test_copies_and_pickles(kind):
    batch = new_batch(kind, 0, [(5, 30)], (2, 1))
    cache = filled(kind, batch)
    out, blocks = attend(batch, cache), cache.num_blocks
    other = pickle.loads(pickle.dumps(cache)).grown(2 * blocks)
    other.copy_blocks([[block, blocks + block] for block in range(blocks)])
    batch.table[:, :2] += blocks
    reference.check_equal(attend(batch, other), out)


@each_latent_cache
@pytest.mark.parametrize("neox", [True, False])
def test_write_latent(kind, neox, rng):
    kv, dtype, dim, cut, _ = kind
    cache, table, weight = new_cache(kind, 3), rope_table(50, dim - cut, F32), normal(rng, cut, F32)
    given_query, latent = normal(rng, (35, 3, dim), dtype), normal(rng, (35, 1, dim), dtype)
    query, slots, positions = given_query.copy(), np.arange(35) + 5, rng.integers(0, 50, 35)
    cache.write_latent(query, latent, slots, positions, table, neox=neox, norm=weight, epsilon=1e-3)

    def rotated(rows):
        return turned(rows[..., cut:], None, table[positions], neox)

    reference.check_equal(query[..., :cut], given_query[..., :cut])
    np.testing.assert_allclose(query[..., cut:].astype(F32), rotated(given_query), 2**-8, 4e-6)
    normed = turned(latent[..., :cut], weight, np.zeros((35, 0)), neox)
    expected = np.concatenate([normed, rotated(latent)], axis=-1)
    error = np.linalg.norm(cache._read(slots, "float32")[0] - expected) / np.linalg.norm(expected)
    assert error < ERROR[kv]


def test_each_write_is_for_its_own_kind_of_cache():
    latent, unequal, row = (
        new_cache(CACHES[0], 1),
        new_cache(CACHES[2], 1),
        np.ones((1, 1, 88), F32),
    )
    with pytest.raises(ValueError, match="value must be None"):
        latent.write(row, row, [0])
    with pytest.raises(ValueError, match="use write_latent"):
        latent.write_qkv(row, np.int64([0]))
    with pytest.raises(ValueError, match="not latent"):
        unequal.write_latent(row, row, np.int64([0]))
    for options in {"value_dim": 12}, {"value_dim": 1032}, {"value_dim": 72, "latent": True}:
        with pytest.raises(ValueError, match="value_dim"):
            tecore.KVCache(1, 1, 64, **options)


def test_unpaged_values_of_another_size(rng):
    (query, key), value = normal(rng, (2, 33, 2, 24), F16), normal(rng, (33, 2, 40), F16)
    reference.attention(query, key, value).check(tecore.attention(query, key, value))


def test_mla_decode_kvcache():
    kind = "auto", BF16, 576, 512, True
    batch = new_batch(kind, 0, [(1, 300), (1, 1), (1, 47)], (20, 1))
    kv_cache = np.full((len(batch.key), 576), np.nan, BF16)
    for slots in batch.slots:
        kv_cache[slots] = batch.key[slots, 0]
    out = batch.arena.output((3, 20, 512), BF16)
    arguments = kv_cache.reshape(-1, 16, 576), 576**-0.5, batch.table
    ops.mla_decode_kvcache(out, batch.query, *arguments, batch.lengths)
    assert error_of(batch, out) < 4e-3
    batch.arena.verify()
    with pytest.raises(ValueError, match="block_tables"):
        ops.mla_decode_kvcache(out, batch.query, *arguments, batch.lengths + 16)
