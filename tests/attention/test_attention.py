"""Paged attention through the ops and KVCache, and its unpaged form."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from masking import check_masked_rows
from support import (
    BF16,
    DIRECT_LAYOUTS,
    F16,
    F32,
    Arena,
    PagedBatch,
    normal,
    poisoned,
    seeds,
    sizes,
    threads,
)

import tecore
from tecore import ops, reference

# Each pair of head size and dtype costs a compile, so there are few.
KERNELS = [(40, BF16), (64, BF16), (128, BF16), (72, F16), (8, F32), (80, F32)]
each_kernel = pytest.mark.parametrize(("dim", "dtype"), KERNELS, ids=str)
each_dtype = pytest.mark.parametrize(("dim", "dtype"), [(64, BF16), (72, F16), (8, F32)], ids=str)

MIXED = [(1, 70), (19, 19), (5, 133), (1, 1)]  # (queries, keys)

head_counts = st.tuples(st.sampled_from([1, 2, 3, 4, 7]), st.integers(1, 2)).map(
    lambda drawn: (drawn[0] * drawn[1], drawn[1])
)
one_request = st.tuples(st.just(1) | sizes(36), st.just(0) | sizes(140)).map(
    lambda drawn: (drawn[0], sum(drawn))
)
windows = st.none() | sizes(100)


def slopes(heads):
    return (2.0 ** -np.linspace(1, 8, heads)).astype(F32)


def draw_features(data, rng, heads):
    sink_dtype = data.draw(st.sampled_from([None, F32, BF16]), label="sinks")
    return {
        "scale": data.draw(st.sampled_from([None, 0.05, -0.1, 0.0]), label="scale"),
        "softcap": data.draw(st.sampled_from([0.0, 1.5, 30.0]), label="softcap"),
        "alibi_slopes": slopes(heads) if data.draw(st.booleans(), label="alibi") else None,
        "sinks": None if sink_dtype is None else normal(rng, heads, sink_dtype, 2),
    }


def draw_causal(data, count):
    each = st.lists(st.booleans(), min_size=count, max_size=count)
    return data.draw(st.booleans() | each, label="causal")


@each_kernel
@given(
    seeds,
    st.lists(one_request, min_size=1, max_size=3),
    head_counts,
    st.sampled_from([16, 32, 48, 128]),
    st.integers(0, 2),
    windows,
    st.data(),
)
def test_any_batch(dim, dtype, seed, requests, heads, block, shared, window, data):
    arena = Arena(seed)
    batch = PagedBatch(arena, requests, heads, dim, dtype, block, shared=shared, window=window)
    batch.run(
        split=data.draw(st.booleans(), label="split"),
        causal=draw_causal(data, len(requests)),
        **draw_features(data, arena.rng, heads[0]),
    )


@each_dtype
@given(seeds, st.lists(one_request, min_size=1, max_size=3), head_counts, windows, st.data())
def test_kv_cache(dim, dtype, seed, requests, heads, window, data):
    arena = Arena(seed)
    batch = PagedBatch(arena, requests, heads, dim, dtype, 32, window=window)
    cache = tecore.KVCache(batch.cache_shape[0], heads[1], dim, dtype=dtype.name)
    assert cache.key_cache.shape == cache.value_cache.shape == batch.cache_shape
    cache.key_cache[...] = cache.value_cache[...] = np.nan
    cache.write(*map(arena.input, batch.tokens()))

    causal = draw_causal(data, len(requests))
    indices = batch.starts, batch.lengths, batch.table
    if data.draw(st.booleans(), label="lists"):
        indices = [array.tolist() for array in indices]
    plan = cache.plan(heads[0], *indices, causal=causal, window=window)
    features = draw_features(data, arena.rng, heads[0])
    out = arena.output(batch.query.shape, dtype)
    assert cache.attend(arena.input(batch.query), plan, out=out, **features) is out
    batch.check(out, causal=causal, **features)
    arena.verify()


@each_dtype
@given(seeds, one_request, head_counts, st.booleans(), windows, st.data())
def test_unpaged(dim, dtype, seed, lengths, heads, causal, window, data):
    arena = Arena(seed)
    query = arena.normal((lengths[0], heads[0], dim), dtype)
    key, value = (arena.normal((lengths[1], heads[1], dim), dtype) for _ in range(2))
    features = {"causal": causal, "window": window, **draw_features(data, arena.rng, heads[0])}
    out = arena.output(query.shape, dtype) if seed % 2 else None
    result = tecore.attention(query, key, value, out=out, **features)
    assert out is None or result is out
    reference.attention(query, key, value, **features).check(result)
    arena.verify()


@each_dtype
def test_every_combination_of_features(dim, dtype, rng):
    options = {
        "causal": [True, False, [True, False, True, False]],
        "softcap": [0.0, 2.0],
        "alibi_slopes": [None, slopes(2)],
        "sinks": [None, normal(rng, 2, F32, 2)],
    }
    for window in None, 11:
        batch = PagedBatch(Arena(0, DIRECT_LAYOUTS), MIXED, (2, 1), dim, dtype, window=window)
        caches = batch.caches()
        for values in itertools.product(*options.values()):
            features = dict(zip(options, values, strict=True))
            batch.check(batch.attend(caches, batch.plan(values[0]), **features), **features)


@each_kernel
def test_every_partial_tile(dim, dtype):
    few_keys = [(1, keys) for keys in range(1, 67)]
    few_queries = [(queries, queries + 3) for queries in range(1, 18)]
    around_blocks = [(2, edge + d) for edge in (128, 256, 512) for d in (-1, 0, 1)]
    for i, (requests, heads) in enumerate(
        [
            (few_keys, (2, 1)),
            (few_queries, (1, 1)),
            (around_blocks, (3, 1)),
            ([(67, 67), (131, 140), (259, 259)], (1, 1)),
            *(([(1, 37), (3, 20)], (group, 1)) for group in (5, 6, 8, 9, 17, 71)),
        ]
    ):
        PagedBatch(Arena(i, DIRECT_LAYOUTS), requests, heads, dim, dtype).run()


@each_dtype
def test_windows_at_block_edges(dim, dtype):
    for window, causal in itertools.product((1, 2, 16, 17, 64, 257, 2**31 - 1), (True, False)):
        arena = Arena(window, DIRECT_LAYOUTS)
        requests = [(1, 600), (35, 300), (1, 64), (20, 20)]
        PagedBatch(arena, requests, (2, 1), dim, dtype, window=window).run(causal=causal)


@each_kernel
def test_unused_slots_do_not_matter(dim, dtype):
    for keys in 1, 7, 33:
        batch = PagedBatch(Arena(keys, ["dense"]), [(1, keys), (keys, keys)], (4, 2), dim, dtype)
        clean = batch.attend(batch.caches(fill=0), batch.plan())
        batch.check(clean)
        for fill in np.nan, np.inf:
            reference.check_equal(batch.attend(batch.caches(fill), batch.plan()), clean)


@each_dtype
def test_nan_in_one_query_stays_in_its_row(dim, dtype):
    batch = PagedBatch(Arena(), MIXED, (4, 2), dim, dtype)
    batch.query[0, 1, 3] = batch.query[7, 2, 0] = np.nan
    assert np.isnan(batch.run().astype(F32)).sum() == 2 * dim


@each_kernel
@pytest.mark.parametrize("window", [None, 21])
@pytest.mark.parametrize("count", [1, 16])
def test_a_masked_key_or_value_reaches_no_row(dim, dtype, window, count):
    requests = [(70, 100), (3, 700)]
    batch = PagedBatch(Arena(0, DIRECT_LAYOUTS), requests, (3, 1), dim, dtype, 32, window=window)
    with threads(count):
        check_masked_rows(batch, lambda: batch.attend(batch.caches(), batch.plan()), False)


@each_dtype
def test_an_infinite_value_stays_in_its_channel(dim, dtype, rng):
    query, key, value = normal(rng, (3, 40, 1, dim), dtype)
    value[20, 0, 3], value[30, 0, 5] = np.inf, np.nan
    out = tecore.attention(query, key, value)[:, 0].astype(F32)
    assert (out[20:, 3] == np.inf).all()
    assert np.isnan(out[30:, 5]).all()
    assert np.isfinite(out).sum() == out.size - 30


@each_dtype
def test_extreme_logits(dim, dtype):
    batch = PagedBatch(Arena(0, DIRECT_LAYOUTS), [*MIXED, (1, 1100)], (2, 1), dim, dtype)
    for scale in 1000 * dim**-0.5, -1000 * dim**-0.5, 0.0:
        batch.run(scale=scale)
        batch.run(scale=scale, softcap=20.0, sinks=np.float32([-1e4, 1e4]))
    batch.run(sinks=np.float32([-np.inf, 0]))
    # Every logit far below zero: a running maximum that starts at zero would underflow them all.
    batch.query, batch.key = np.abs(batch.query), np.abs(batch.key) + dtype.type(1)
    batch.run(scale=-1000 / dim)


@each_dtype
@pytest.mark.parametrize(("planned", "running"), [(1, 1), (2, 2), (16, 16), (64, 2), (1, 5)])
def test_long_decodes_at_any_thread_count(dim, dtype, planned, running):
    for requests, window, features in [
        ([(1, 4100)], None, {}),
        # The sink must count once, however many parts are merged.
        ([(1, 2500), (40, 90), (2, 3)], 2000, {"sinks": np.float32([8, 5]), "softcap": 9.0}),
        ([(1, 2049)], None, {"alibi_slopes": slopes(2)}),
    ]:
        batch = PagedBatch(Arena(0, DIRECT_LAYOUTS), requests, (2, 1), dim, dtype, window=window)
        with threads(planned):
            plan = batch.plan()
        with threads(running):
            caches = batch.caches()
            for _ in range(2):  # a plan serves every layer, so a run must not use it up
                out = batch.attend(caches, plan, **features)
        batch.check(out, **features)
        batch.arena.verify()


@each_dtype
def test_empty_batches_and_requests(dim, dtype):
    assert PagedBatch(Arena(), [], (4, 2), dim, dtype).run().shape == (0, 4, dim)
    # Engines pad a batch with requests that have no queries.
    PagedBatch(Arena(), [(0, 5), (3, 20), (0, 0), (1, 4)], (4, 2), dim, dtype).run()
    query, key = np.empty((0, 4, dim), dtype), np.ones((5, 2, dim), dtype)
    assert tecore.attention(query, key, key).shape == (0, 4, dim)


@each_kernel
def test_cache_write_touches_only_its_slots(dim, dtype, rng):
    key, value = normal(rng, (2, 6, 2, dim), dtype)
    slots = np.int64([17, -1, 63, 48, -5, 18])
    caches = poisoned((2, 4, 2, 16, dim), dtype)
    ops.cpu_attn_reshape_and_cache(key, value, *caches, slots, "vec16")
    # The order inside a slab is the target's own, so compare each slab's contents as a set.
    for cache, source in zip(caches.astype(F32), (key, value), strict=True):
        for block, head in np.ndindex(4, 2):
            slab = cache[block, head]
            expected = source[slots // 16 == block, head].astype(F32)
            reference.check_equal(np.sort(slab[~np.isnan(slab)]), np.sort(expected, axis=None))


@each_dtype
def test_generation_step_by_step_on_slices_of_one_array(dim, dtype, rng):
    qkv = normal(rng, (40, 8, dim), dtype)
    query, key, value = qkv[:, :4], qkv[:, 4:6], qkv[:, 6:]
    cache, table = tecore.KVCache(3, 2, dim, 16, dtype.name), [2, 0, 1]
    slots = (16 * np.array(table)[:, None] + np.arange(16)).ravel()
    cache.write(value, key, slots[:40])  # an earlier request's tokens, to be overwritten
    steps = []
    for start, end in itertools.pairwise([0, 13, 14, 15, 16, 17, 34, 35, 40]):
        cache.write(key[start:end], value[start:end], slots[start:end])
        steps.append(
            cache.attend(query[start:end], cache.plan(4, [0, end - start], [end], [table]))
        )
    reference.attention(query, key, value).check(np.concatenate(steps))


@pytest.mark.large
@pytest.mark.parametrize(
    ("dim", "dtype"), [(80, BF16), (112, BF16), (256, F16), (512, BF16), (1024, F32)], ids=str
)
def test_other_head_sizes(dim, dtype):
    PagedBatch(Arena(dim), [*MIXED, (70, 600)], (4, 2), dim, dtype).run()


@pytest.mark.large
@pytest.mark.parametrize(
    ("requests", "heads", "window"),
    [
        ([(1100, 1100)], (4, 1), None),
        ([(700, 1500)], (3, 3), 300),
        ([(1, 70001)], (4, 1), None),
        ([(1 + i % 3, 3 + i % 50) for i in range(400)], (9, 3), None),
    ],
    ids=["prefill", "chunk with a window", "decode", "many requests"],
)
def test_large(requests, heads, window):
    PagedBatch(Arena(0, DIRECT_LAYOUTS), requests, heads, 64, BF16, 32, window=window).run()
