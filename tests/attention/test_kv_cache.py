"""What a KVCache does besides attention: its formats, the fused write, copies and pickles."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, F16, F32, Arena, PagedBatch, normal, rope_table, seeds, sizes, threads

import tecore
from tecore import reference

DIM = 72


def decoder_cache(blocks=4, block_size=16, kv_dtype="float16"):
    return tecore.KVCache(blocks, 2, DIM, block_size, "float32", kv_dtype=kv_dtype)


@pytest.mark.parametrize("stored", [F16, BF16], ids=str)
def test_float32_queries_lose_nothing_over_a_16_bit_cache(stored):
    batch = PagedBatch(Arena(), [(1, 700), (40, 90), (1, 1)], (6, 2), DIM, F32)
    cache = decoder_cache(batch.cache_shape[0], kv_dtype=stored)
    assert cache.key_cache.dtype == stored
    cache.key_cache[...] = cache.value_cache[...] = np.nan
    cache.write(*batch.tokens())
    batch.key, batch.value = batch.key.astype(stored), batch.value.astype(stored)
    batch.check(cache.attend(batch.query, cache.plan(6, batch.starts, batch.lengths, batch.table)))


def turned(x, weight, angles, neox):
    x = x.astype(np.float64)
    if weight is not None:
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-3) * weight
    cos, sin = np.split(angles[:, None].astype(np.float64), 2, axis=-1)
    pairs = np.arange(cos.shape[-1])
    a, b = (pairs, pairs + len(pairs)) if neox else (2 * pairs, 2 * pairs + 1)
    x[..., a], x[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
    return x


@given(seeds, sizes(100), st.sampled_from([0, 2, 18, 64, DIM]), st.booleans(), st.integers(0, 3))
def test_write_qkv(seed, tokens, rot_dim, neox, normed):
    arena, cache = Arena(seed), decoder_cache(8)
    rng, table = arena.rng, rope_table(300, rot_dim, F32)
    given_qkv, positions = normal(rng, (tokens, 7, DIM), F32), rng.integers(0, 300, tokens)
    slots = np.arange(tokens) + rng.integers(20)
    slots[rng.random(tokens) < 0.03] = -1
    query_norm, key_norm = (normal(rng, DIM, F32) if normed & bit else None for bit in (1, 2))
    qkv = arena.inout(given_qkv)
    norms = {"query_norm": arena.input(query_norm), "key_norm": arena.input(key_norm)}
    cache.write_qkv(
        qkv, *map(arena.input, (slots, positions, table)), neox=neox, epsilon=1e-3, **norms
    )
    arena.verify()

    query = turned(given_qkv[:, :3], query_norm, table[positions], neox)
    np.testing.assert_allclose(qkv[:, :3], query, rtol=1e-6, atol=4e-6)
    reference.check_equal(qkv[:, 3:], given_qkv[:, 3:])
    expected, kept = np.zeros((2, 128, 2, DIM)), slots >= 0
    expected[0, slots[kept]] = turned(given_qkv[:, 3:5], key_norm, table[positions], neox)[kept]
    expected[1, slots[kept]] = given_qkv[kept, 5:]
    np.testing.assert_allclose(cache._read(np.arange(128)), expected, rtol=2**-11, atol=4e-6)


def test_write_qkv_without_rotary_and_with_values_from_the_keys(rng):
    cache, given_qk = decoder_cache(), normal(rng, (21, 5, DIM), F32)
    qk, weight, no_angles = given_qk.copy(), normal(rng, DIM, F32), np.zeros((21, 0))
    options = {"value_norm": True, "keys_as_values": True, "key_norm": weight, "epsilon": 1e-3}
    cache.write_qkv(qk, np.arange(21), **options)
    reference.check_equal(qk, given_qk)
    expected = [turned(given_qk[:, 3:], each, no_angles, True) for each in (weight, 1.0)]
    np.testing.assert_allclose(cache._read(np.arange(21)), expected, rtol=2**-11, atol=4e-6)


@pytest.mark.parametrize("count", [1, 7])
@pytest.mark.parametrize("tokens", [1, 3])
def test_few_tokens_share_their_heads_and_queries_turn_alone(tokens, count, rng):
    cache, given_qkv = decoder_cache(), normal(rng, (tokens, 104, DIM), F32)
    table, positions, weight = rope_table(9, DIM, F32), np.arange(tokens) + 5, normal(rng, DIM, F32)
    qkv, alone = given_qkv.copy(), given_qkv[:, :100].copy()
    with threads(count):
        cache.rotate_queries(alone, positions, table, query_norm=weight, epsilon=1e-3)
        assert not cache.key_cache.any()
        cache.write_qkv(qkv, positions, positions, table, query_norm=weight, epsilon=1e-3)
    query = turned(given_qkv[:, :100], weight, table[positions], True)
    np.testing.assert_allclose(alone, query, rtol=1e-6, atol=4e-6)
    reference.check_equal(qkv[:, :100], alone)
    expected = turned(given_qkv[:, 100:102], None, table[positions], True), given_qkv[:, 102:]
    np.testing.assert_allclose(cache._read(positions), expected, rtol=2**-11, atol=4e-6)


def test_float16_refuses_what_would_overflow_before_writing():
    cache, qkv, slots = decoder_cache(), np.ones((3, 6, DIM), F32), np.arange(3)
    qkv[1, 3] = 5e4  # only once it is rotated
    with pytest.raises(ValueError, match=r"token 1 .* overflows a float16 cache"):
        cache.write_qkv(qkv, slots, slots, rope_table(3, DIM, F32))
    qkv[2, 5, 7] = -65520
    with pytest.raises(ValueError, match=r"token 2 .* overflows a float16 cache"):
        cache.write(qkv[:, 2:4], qkv[:, 4:], slots)
    assert (qkv[:, :2] == 1).all()
    assert not cache.key_cache.any()
    qkv[2, 5, 7:10] = 65519, np.inf, np.nan
    cache.write(qkv[:, 2:4], qkv[:, 4:], slots)
    reference.check_equal(cache._read(slots)[1][2, 1, 7:10], np.float32([65504, np.inf, np.nan]))


def test_stored_rows_move_between_caches(rng):
    first, second, rows = decoder_cache(), decoder_cache(1, 32), normal(rng, (2, 9, 2, DIM), F32)
    first.write(*rows, np.arange(9) + 12)
    stored = first._stored_rows(np.arange(9) + 12)
    second._store_rows(np.arange(9), stored)
    reference.check_equal(np.stack(second._read(np.arange(9), "float16")), rows.astype(F16))
    with pytest.raises(ValueError, match="keys do not fit"):
        second._store_rows(np.arange(8), stored)


def test_write_qkv_refuses_before_writing():
    cache, qkv = decoder_cache(), np.ones((2, 7, DIM), F32)
    good = {
        "qkv": qkv,
        "slot_mapping": np.int64([0, 1]),
        "positions": np.int64([1, 2]),
        "cos_sin": rope_table(3, DIM, F32),
    }
    for name, wrong in [
        ("qkv", qkv[:, :4]),
        ("slot_mapping", np.int64([0, 64])),
        ("positions", np.int64([1, 3])),
        ("positions", np.int64([1, -1])),
        ("cos_sin", np.ones((3, DIM + 2), F32)),
        ("cos_sin", np.ones((3, 7), F32)),
        ("key_norm", np.ones(8, F32)),
    ]:
        with pytest.raises(ValueError, match=name):
            cache.write_qkv(**{**good, name: wrong})
    assert (qkv == 1).all()
    assert not cache.value_cache.any()


def test_copy_blocks(rng):
    cache, rows = decoder_cache(), normal(rng, (2, 4, 16, 2, DIM), F16).astype(F32)
    cache.write(*rows.reshape(2, 64, 2, DIM), np.arange(64))
    for wrong in [[0, 1], [2, 4]], [[0, 1], [-1, 2]]:
        with pytest.raises(ValueError, match=r"pairs\[1, .*4 blocks"):
            cache.copy_blocks(wrong)
    cache.copy_blocks([])
    cache.copy_blocks([[3, 0], [0, 2]])
    expected = rows[:, [3, 1, 3, 3]].reshape(2, 64, 2, DIM)
    reference.check_equal(np.stack(cache._read(np.arange(64))), expected)


def test_a_plan_without_copies_follows_its_arrays(rng):
    cache, (key, value) = decoder_cache(), normal(rng, (2, 32, 2, DIM), F16).astype(F32)
    cache.write(key, value, np.arange(32))
    table = np.int32([[0]])
    plan = cache.plan(2, np.int32([0, 1]), np.int32([16]), table, copy=False)
    table[0, 0] = 1
    reference.attention(key[:1], key[16:], value[16:]).check(cache.attend(key[:1], plan))


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        lambda cache: pickle.loads(pickle.dumps(cache)),
        lambda c: c.grown(9),
    ],
    ids=["copy", "deepcopy", "pickle", "grown"],
)
def test_a_duplicate_has_the_contents_and_memory_of_its_own(duplicate, rng):
    cache, (key, value) = decoder_cache(2, 32), normal(rng, (2, 50, 2, DIM), F16).astype(F32)
    cache.write(key, value, np.arange(50))
    other = duplicate(cache)
    cache.write(value, key, np.arange(50))
    out = other.attend(key, other.plan(2, [0, 50], [50], [[0, 1]]))
    reference.attention(key, key, value).check(out)


def test_a_pickle_is_in_plain_order_and_has_a_version(rng):
    cache, rows = decoder_cache(1, 32), normal(rng, (2, 32, 2, DIM), F16)
    cache.write(*rows.astype(F32), np.arange(32))
    state = cache.__getstate__()
    for name, written in zip(("keys", "values"), rows, strict=True):
        reference.check_equal(state[name].view(F16)[0], written.swapaxes(0, 1))
    with pytest.raises(pickle.UnpicklingError, match="version 2"):
        cache.__setstate__({**state, "version": 2})
