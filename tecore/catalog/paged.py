"""The kernels of a paged cache: writing it, planning a batch, and attending over it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tecore import reference
from tecore.catalog import score_samples
from tecore.catalog.op import Op, Use, either
from tecore.catalog.sample import (
    MAX_DECODE_TOKENS,
    Array,
    Preparation,
    Sample,
    blank,
    copy,
    normal,
    some,
    zeros,
)
from tecore.catalog.scoring import TracedScore
from tecore.catalog.spec import MAX_HEAD_DIM, Spec, check_head_dim
from tecore.formats.kv import KV_FORMATS, KVFormat, KVRows
from tecore.reference.bounds import require, rounded_once, ulp, wide

DECODE_KEYS = 1024
_PLAN_HEADER_WORDS, _PLAN_REQUEST_WORDS = 5, 4
_CACHES = "key_cache", "value_cache"

_INTEGER_QUERY_ERROR = 0.02  # of a row's norm
_EPSILON = 1e-6
_ROTARY_ERROR = 1e-5  # of float32 arithmetic on the samples' values, which stay below 30

Requests = Sequence[tuple[int, int]]  # each one's queries and keys


def format_of(spec: Spec) -> KVFormat:
    return KV_FORMATS[spec.choice("kv") or spec.dtype]


def rows_of(spec: Spec) -> KVRows:
    """The variant "values" holds their size where it is not the keys', or else "latent" does."""
    key_dim, latent = spec["head_dim"], spec.choice("latent")
    value_dim = int(latent or spec.choice("values") or key_dim)
    check_head_dim(key_dim)
    most = key_dim if latent else MAX_HEAD_DIM
    if value_dim % 8 or not 0 < value_dim <= most:
        raise ValueError(f"value_dim is {value_dim}; wanted a multiple of 8 up to {most}")
    return KVRows(format_of(spec), key_dim, value_dim, bool(latent))


def _batch(
    spec: Spec, requests: Requests, heads: int, kv_heads: int, block_size: int
) -> dict[str, Any]:
    """Keys and values lie request after request; their pages are shuffled."""
    rows = rows_of(spec)
    kv_heads = kv_heads or (heads if heads % 8 else 8)
    if heads % kv_heads:
        raise ValueError(f"there are {heads} heads; wanted a multiple of the {kv_heads} KV heads")
    lengths = np.array([keys for _, keys in requests], np.int32)
    counts = -(-lengths // block_size)
    table = np.zeros((len(counts), counts.max()), np.int32)
    used = np.arange(counts.max()) < counts[:, None]
    table[used] = np.random.default_rng(0).permutation(counts.sum())
    slots = table[..., None].astype(np.int64) * block_size + np.arange(block_size)
    slots = slots.reshape(len(table), -1)
    key = normal(1, (int(lengths.sum()), kv_heads, rows.key_dim), spec.dtype)
    shape = len(key), kv_heads, rows.value_dim
    return {
        "key": key,
        "value": key[..., : rows.value_dim] if rows.latent else normal(2, shape, spec.dtype),
        "slot_mapping": slots[np.arange(slots.shape[1]) < lengths[:, None]],
        "query_start_loc": np.cumsum([0, *(queries for queries, _ in requests)], dtype=np.int32),
        "seq_lens": lengths,
        "block_table": table,
        "num_heads_q": heads,
        "num_heads_kv": kv_heads,
        "blocks": int(counts.sum()),
        "block_size": block_size,
        "k_scale": 1.0,
        "v_scale": 1.0,
    }


def _caches(spec: Spec, batch: dict[str, Any]) -> dict[str, Array]:
    rows, shape = rows_of(spec), (batch["blocks"], batch["num_heads_kv"], batch["block_size"])
    lengths = zip(_CACHES, rows.lengths, strict=True)
    return {
        name: zeros((*shape, length), rows.format.storage) for name, length in lengths if length
    }


def _kv_cache(tecore: Any, spec: Spec, batch: dict[str, Any]) -> Any:
    rows = rows_of(spec)
    return tecore.KVCache(
        *(batch["blocks"], batch["num_heads_kv"], rows.key_dim, batch["block_size"], spec.dtype),
        kv_dtype=rows.format.name,
        deterministic=spec.choice("order") == "fixed",
        value_dim=rows.value_dim,
        latent=rows.latent,
    )


def _written(spec: Spec, batch: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments of `KVCache.write`."""
    return batch["key"], None if rows_of(spec).latent else batch["value"], batch["slot_mapping"]


def _held(spec: Spec, key: Array, value: Array) -> tuple[Array, Array]:
    """Keys and values as the cache rounds them."""
    rows = rows_of(spec)
    return rows.decoded(rows.encoded_keys(key), rows.format.encoded(value))


def _verify_latent(spec: Spec, batch: dict[str, Any], cache: Array, keys: Array) -> None:
    rows, (block, position) = rows_of(spec), np.divmod(batch["slot_mapping"], batch["block_size"])
    actual, _ = rows.decoded(cache[block, :, position], cache)
    expected, _ = _held(spec, keys, keys)
    if rows.format.integer:  # a few levels may be rounded the other way
        step = np.abs(expected).max(axis=-1, keepdims=True) / 127
    else:
        step = ulp(expected, rows.format.fp8 or rows.format.storage) + _ROTARY_ERROR
    require(np.abs(actual - expected) <= step, "cache contents", got=actual, expected=expected)


def _verify_cache(
    spec: Spec, batch: dict[str, Any], cache: Array, rows: Array, exact: bool
) -> None:
    """The order inside a slab is the target's own, so its contents are compared as a set. Unless
    they are `exact`, they may be rounded the other way."""
    if rows_of(spec).latent:
        _verify_latent(spec, batch, cache, rows)
        return
    stored, dim = format_of(spec), rows.shape[-1]
    block, position = np.divmod(batch["slot_mapping"], batch["block_size"])
    for index in some(len(cache), 4):
        for head, slab in enumerate(cache[index]):
            given, wanted_scales = np.split(stored.encoded(rows[block == index, head]), [dim], 1)
            codes, scales = np.split(slab.ravel(), [len(slab) * dim])
            unused, unit = np.zeros((len(slab) - len(given)) * dim), 1.0
            if stored.own_scales:
                found = scales.view(np.float32)[position[block == index]]
                wanted = wanted_scales.copy().view(np.float32).ravel()
                require(np.isclose(found, wanted, 1e-5, 0), "scales", got=found, expected=wanted)
                unit = wanted.min()
            if stored.integer:  # an instruction may take the levels unsigned
                options = [np.sort(np.append(each, unused)) for each in (given, given ^ -128)]
                actual, step = np.sort(codes), np.ones(1)
                expected = min(options, key=lambda each: np.abs(each - actual).max())
            else:
                kind = stored.fp8 or stored.storage
                actual = np.sort(wide(codes.view(kind)))
                expected = np.sort(np.append(wide(given.view(kind)), unused))
                step = (ulp(expected, kind) + _ROTARY_ERROR / unit) * (not exact)
            good = np.abs(actual - expected) <= step
            require(good, "cache contents", got=actual, expected=expected)


def _write_sample(
    spec: Spec,
    tokens: int,
    heads: int = 32,
    kv_heads: int = 0,
    block_size: int = 128,
    requests: Requests = (),
) -> Sample:
    batch = _batch(spec, requests or [(tokens, tokens)], heads, kv_heads, block_size)
    caches, key, value = _caches(spec, batch), batch["key"], batch["value"]

    def verify(*got: Array) -> None:
        for cache, rows in zip(got, (key, value), strict=False):
            _verify_cache(spec, batch, cache, rows, exact=True)

    def public(tecore: Any, _: str) -> Callable[[], Any]:
        cache = _kv_cache(tecore, spec, batch)
        vars(cache).update(caches)
        return partial(cache.write, *_written(spec, batch))

    title, traffic = "x".join(map(str, key.shape)), key.nbytes + value.nbytes
    traffic += len(key) * _token_bytes(spec, batch)
    return Sample(title, {**batch, **caches}, list(caches), verify, public, traffic=traffic)


def _token_bytes(spec: Spec, batch: dict[str, Any]) -> int:
    rows = rows_of(spec)
    return batch["num_heads_kv"] * sum(rows.lengths) * np.dtype(rows.format.storage).itemsize


def _angles(tokens: int, dim: int) -> Array:
    return np.outer(np.arange(tokens), np.geomspace(1, 1e-4, dim // 2))


def _rotary_arguments(tokens: int, dim: int) -> dict[str, Any]:
    angles = _angles(tokens, dim)
    cos_sin = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
    return {"positions": np.arange(tokens), "cos_sin": cos_sin, "neox": 1, "epsilon": _EPSILON}


def _normed(rows: Array, weight: Any) -> Array:
    x = wide(rows)
    if weight is None:
        return x
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + _EPSILON) * weight


def _turned(rows: Array) -> Array:
    real, imaginary = np.split(wide(rows), 2, axis=-1)
    pairs = (real + 1j * imaginary) * np.exp(1j * _angles(len(rows), rows.shape[-1]))[:, None]
    return np.concatenate([pairs.real, pairs.imag], axis=-1)


def _check_query(got: Array, expected: Array) -> None:
    rounded_once(expected, np.full(1, _ROTARY_ERROR), got.dtype).check(got, "query")


def _qkv_sample(
    spec: Spec,
    tokens: int,
    heads: int = 32,
    kv_heads: int = 0,
    block_size: int = 128,
    normed: bool = False,
) -> Sample:
    if spec.choice("latent"):
        return _latent_sample(spec, tokens, heads, block_size)
    batch, dim = _batch(spec, [(tokens, tokens)], heads, kv_heads, block_size), spec["head_dim"]
    parts = [normal(0, (tokens, heads, dim), spec.dtype), batch["key"]]
    parts += [] if spec.choice("value_source") else [batch["value"]]
    weights = [normal(seed, (dim,), np.float32) if normed else None for seed in (3, 4)]
    arguments = {**batch, **_caches(spec, batch), **_rotary_arguments(tokens, dim)}
    arguments |= {"qkv": copy(np.hstack(parts)), "query_norm": weights[0], "key_norm": weights[1]}

    def verify(qkv: Array, key_cache: Array, value_cache: Array) -> None:
        query, key = map(_turned, map(_normed, parts, weights))
        value = _normed(parts[-1], 1.0) if spec.choice("value_norm") else parts[-1]
        _check_query(qkv[:, :heads], query)
        reference.check_equal(qkv[:, heads:], np.hstack(parts[1:]), "keys and values")
        _verify_cache(spec, batch, key_cache, key, exact=False)
        _verify_cache(spec, batch, value_cache, value, exact=value is parts[-1])

    return Sample("x".join(map(str, arguments["qkv"].shape)), arguments, ["qkv", *_CACHES], verify)


def _latent_sample(spec: Spec, tokens: int, heads: int, block_size: int) -> Sample:
    batch, rows = _batch(spec, [(tokens, tokens)], heads, 1, block_size), rows_of(spec)
    query, cut = normal(0, (tokens, heads, rows.key_dim), spec.dtype), rows.value_dim
    arguments = {**batch, **_caches(spec, batch), **_rotary_arguments(tokens, rows.key_dim - cut)}
    arguments |= {"query": copy(query), "latent": batch["key"], "norm": normal(3, (cut,), "f4")}

    def expected(x: Array, weight: Array | None) -> Array:
        return np.concatenate([_normed(x[..., :cut], weight), _turned(x[..., cut:])], axis=-1)

    def verify(got: Array, cache: Array) -> None:
        _check_query(got, expected(query, None))
        _verify_latent(spec, batch, cache, expected(batch["key"], arguments["norm"]))

    return Sample("x".join(map(str, query.shape)), arguments, ["query", "key_cache"], verify)


def _copy_sample(spec: Spec, tokens: int) -> Sample:
    before = {
        name: normal(n, (3, 640), np.int8, 40).view(np.uint8) for n, name in enumerate(_CACHES)
    }
    arguments = {name: copy(cache) for name, cache in before.items()}

    def verify(*got: Array) -> None:
        for cache, given in zip(got, before.values(), strict=True):
            reference.check_equal(cache, given[[2, 1, 2]], "blocks")

    return Sample("1 block", {**arguments, "pairs": np.array([[2, 0]], np.int32)}, _CACHES, verify)


def _attention_sample(
    spec: Spec,
    tokens: int,
    heads: int = 32,
    kv_heads: int = 0,
    block_size: int = 128,
    requests: Requests = (),
    window: int | None = None,
    softcap: float = 0.0,
    biased: bool = False,  # with ALiBi and sinks
) -> Sample:
    """Causal attention. The plan is made beforehand, as one serves all the layers of a step."""
    decode, dim = tokens <= MAX_DECODE_TOKENS, spec["head_dim"]
    title = f"decode {tokens}x{DECODE_KEYS}" if decode else f"prefill 1x{tokens}"
    title = f"mixed {tokens}" if requests else title
    requests = requests or ([(1, DECODE_KEYS)] * tokens if decode else [(tokens, tokens)])
    score = None
    if traced := TracedScore.in_spec(spec):
        requests, score = score_samples.REQUESTS, score_samples.ScoreSample(traced)
        score.require_within(heads)
    batch = _batch(spec, requests, heads, kv_heads, block_size)
    key, value, starts = batch["key"], batch["value"], batch["query_start_loc"]
    query = normal(0, (int(starts[-1]), heads, dim), spec.dtype)
    out = blank((len(query), heads, value.shape[-1]), spec.dtype)
    slopes = np.geomspace(0.25, 2**-8, heads, dtype=np.float32) if biased else None
    sinks = normal(3, (heads,), np.float32) if biased else None
    features: dict[str, Any] = {"softcap": softcap, "alibi_slopes": slopes, "sinks": sinks}
    arguments = {**batch, **features, "query": query, "output": out, "s_aux": sinks}
    arguments |= {"causal": 1, "window_size": window or -1, "scale": dim**-0.5}
    arguments |= score.kernel_arguments if score else {}

    def verify(got: Array) -> None:
        ends, stored = np.cumsum(batch["seq_lens"]), format_of(spec)
        for index in some(len(requests), 4):
            (queries, keys), mine = requests[index], slice(starts[index], starts[index + 1])
            cached, rows = slice(ends[index] - keys, ends[index]), some(queries)
            held = _held(spec, key[cached], value[cached])
            options = {**features, "window": window, "rows": rows, "score": score}
            expected = reference.attention(query[mine], *held, **options)
            if stored.integer:
                slack = _INTEGER_QUERY_ERROR * np.linalg.norm(expected.value, axis=-1)
                expected = replace(expected, bound=expected.bound + slack)
            expected.check(got[mine][rows])

    def public(tecore: Any, _: str) -> Callable[[], Any]:
        cache = _kv_cache(tecore, spec, batch)
        cache.write(*_written(spec, batch))
        plan = cache.plan(heads, starts, batch["seq_lens"], batch["block_table"], window=window)
        return partial(cache.attend, query, plan, out=out, **features)

    plain = _without_score(spec)
    steps = [
        # A prefill attends to keys that it has just written.
        Preparation(
            plain.of_op("cache_write"), lambda _: _caches(spec, batch), {"key": key}, decode
        ),
        Preparation(
            plain.of_op("attention_plan"),
            lambda _: {"plan": zeros((_plan_words(len(requests)),), np.int32)},
            {"enable_kv_split": 1},
        ),
    ]
    seen = sum(int(np.minimum(np.arange(k - q, k) + 1, window or k).sum()) for q, k in requests)
    read = sum(min(k, q - 1 + (window or k)) for q, k in requests)
    traffic = query.nbytes + out.nbytes + read * _token_bytes(spec, batch)
    flops = 2 * seen * heads * (dim + value.shape[-1])
    call = None if score else public
    return Sample(title, arguments, ["output"], verify, call, steps, flops=flops, traffic=traffic)


def _without_score(spec: Spec) -> Spec:
    return replace(spec.varied(score=""), definitions=())


def _plan_words(requests: int) -> int:
    return _PLAN_HEADER_WORDS + requests * _PLAN_REQUEST_WORDS


def _uses(model: Any) -> list[Use]:
    return [Use({"heads": h, "kv_heads": kv, "head_dim": d}) for h, kv, d in model.attentions]


def family(spec: Spec) -> list[Spec]:
    """Every kernel of the cache that `spec` works on. Those of its variants that are not the
    cache's own go to the one kernel that they shape."""
    rows = rows_of(spec)
    if spec.choice("kv") == spec.dtype:
        spec = spec.varied(kv="")
    plain = _without_score(spec)
    own = plain.varied(value_norm="", value_source="")
    equal = rows.lengths[0] == rows.lengths[1]
    return [
        own.of_op("cache_write"),
        *[plain.of_op("qkv_write")] * (equal or rows.latent),
        Spec("cache_copy", "uint8").varied(sizes="" if equal else "unequal"),
        own.of_op("attention_plan"),
        own.of_op("attention"),
        *[spec.of_op("attention").varied(value_norm="", value_source="")] * (spec != plain),
    ]


_REQUESTS = (1, 1500), (70, 70), (5, 133), (1, 1)
_MIXED = {"tokens": 77, "requests": _REQUESTS, "heads": 6, "kv_heads": 2, "block_size": 16}
_paged = partial(
    Op,
    space="attention.space:SPACE",
    sizes={"head_dim": 128},
    variants={"kv": ("", *KV_FORMATS), "order": ("", "fixed"), "values": [""], "latent": [""]},
    helpers=family,
    record="attention",
)
OPS = [
    _paged(
        "cache_write",
        "attention.writing:cache_write",
        sample=_write_sample,
        checks=[{**_MIXED, "requests": _REQUESTS[1:]}],
        group="attention",
        in_model=_uses,
    ),
    _paged(
        "qkv_write",
        "attention.writing:qkv_write",
        sample=_qkv_sample,
        checks=either("normed", [{"tokens": 37, "heads": 6, "kv_heads": 2, "block_size": 16}]),
    ),
    Op(
        "cache_copy",
        "attention.writing:cache_copy",
        dtype="uint8",
        sample=_copy_sample,
        checks=[{"tokens": 1}],
    ),
    _paged(
        "attention_plan",
        "attention.plan:plan",
        room=lambda spec, layout, lengths: {"plan": _plan_words(lengths["requests"])},
    ),
    _paged(
        "attention",
        "attention.driver:attention",
        sample=_attention_sample,
        checks=[
            {**_MIXED, "block_size": 32},
            {**_MIXED, "window": 50, "softcap": 5.0, "biased": True},
            {**_MIXED, "heads": 2, "kv_heads": 2},  # a decode is then a tile of one row
        ],
        group="attention",
        in_model=_uses,
    ),
]
