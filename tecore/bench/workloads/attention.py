"""Workloads on a paged cache: writing it, and attending over it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import tecore
from tecore import reference
from tecore.bench.workloads.base import Call, Inputs, Workload
from tecore.bench.workloads.data import itemsize, normal, sample, zeros
from tecore.reference.bounds import Array, Expected, wide


@dataclass(frozen=True)
class _Paged(Workload):
    requests: tuple[tuple[int, int], ...]  # each one's queries and keys
    heads: int
    kv_heads: int
    head_dim: int
    block_size: int = 128

    @property
    def queries(self) -> int:
        return sum(queries for queries, _ in self.requests)

    @property
    def keys(self) -> int:
        return sum(keys for _, keys in self.requests)

    @property
    def cache_shape(self) -> tuple[int, int, int, int]:
        blocks = sum(-(-keys // self.block_size) for _, keys in self.requests)
        return blocks, self.kv_heads, self.block_size, self.head_dim

    def inputs(self) -> Inputs:
        """Keys and values lie request after request; their pages are shuffled."""
        size = self.block_size
        lengths = np.array([keys for _, keys in self.requests], np.int32)
        counts = -(-lengths // size)
        table = np.zeros((len(counts), counts.max()), np.int32)
        used = np.arange(counts.max()) < counts[:, None]
        table[used] = np.random.default_rng(0).permutation(counts.sum())
        slots = (table[..., None].astype(np.int64) * size + np.arange(size)).reshape(len(table), -1)
        shape = (self.keys, self.kv_heads, self.head_dim)
        return {
            "query": normal(0, (self.queries, self.heads, self.head_dim), self.dtype),
            "key": normal(1, shape, self.dtype),
            "value": normal(2, shape, self.dtype),
            "slots": slots[np.arange(slots.shape[1]) < lengths[:, None]],
            "starts": np.cumsum([0, *(queries for queries, _ in self.requests)], dtype=np.int32),
            "lengths": lengths,
            "table": table,
        }

    def _cache(self) -> Any:
        blocks = self.cache_shape[0]
        return tecore.KVCache(blocks, self.kv_heads, self.head_dim, self.block_size, self.dtype)


@dataclass(frozen=True)
class CacheWrite(_Paged):
    """Writes all the keys of `requests`. Results: the two caches, which began as zeros."""

    @property
    def op(self) -> str:
        return "cache_write"

    @property
    def name(self) -> str:
        return f"cache_write {self.keys}x{self.kv_heads}x{self.head_dim}"

    @property
    def nbytes(self) -> int:
        return 4 * self.keys * self.kv_heads * self.head_dim * itemsize(self.dtype)

    def bind(self, inputs: Inputs) -> Call:
        cache = self._cache()
        cache.key_cache[...] = cache.value_cache[...] = 0
        run = partial(cache.write, inputs["key"], inputs["value"], inputs["slots"])
        return Call(run, lambda _: [cache.key_cache, cache.value_cache])

    def verify(self, inputs: Inputs, results: Sequence[Array]) -> None:
        reference.check_equal(*self.compared(inputs, results), "cache contents")

    def compared(self, inputs: Inputs, results: Sequence[Array]) -> tuple[Array, Array]:
        # The order inside a slab is the target's own; attention is what tests it.
        blocks, heads, size, dim = self.cache_shape
        chosen = sample(blocks, 4)
        plain = np.zeros((2, blocks, heads, size, dim), self.dtype)
        block, position = np.divmod(inputs["slots"], size)
        for cache, name in zip(plain, ("key", "value"), strict=True):
            cache[block, :, position] = inputs[name]
        got, expected = (
            np.sort(wide([cache[chosen] for cache in caches]).reshape(-1, size * dim))
            for caches in (results, plain)
        )
        return got, expected


@dataclass(frozen=True)
class Attention(_Paged):
    """Causal attention. The plan is made beforehand, as one serves all the layers of a step."""

    window: int | None = None
    softcap: float = 0.0
    biased: bool = False  # with ALiBi and sinks

    @property
    def op(self) -> str:
        return "attention"

    @property
    def name(self) -> str:
        count, (queries, keys) = len(self.requests), self.requests[0]
        if len(set(self.requests)) > 1 or queries not in (1, keys):
            return f"attention mixed {self.queries} on {self.keys}"
        return f"attention {'decode' if queries == 1 else 'prefill'} {count}x{keys}"

    @property
    def flops(self) -> int:
        seen = sum(
            int(np.minimum(np.arange(keys - queries, keys) + 1, self.window or keys).sum())
            for queries, keys in self.requests
        )
        return 4 * seen * self.heads * self.head_dim

    @property
    def nbytes(self) -> int:
        keys = sum(min(k, q - 1 + (self.window or k)) for q, k in self.requests)
        rows = self.queries * self.heads + keys * self.kv_heads
        return 2 * rows * self.head_dim * itemsize(self.dtype)

    def inputs(self) -> Inputs:
        inputs = super().inputs()
        if self.biased:
            inputs["alibi_slopes"] = np.geomspace(0.25, 2**-8, self.heads, dtype=np.float32)
            inputs["sinks"] = normal(3, (self.heads,), np.float32)
        return inputs

    def bind(self, inputs: Inputs) -> Call:
        cache = self._cache()
        cache.write(inputs["key"], inputs["value"], inputs["slots"])
        indices = inputs["starts"], inputs["lengths"], inputs["table"]
        plan = cache.plan(self.heads, *indices, window=self.window)
        out = zeros(inputs["query"].shape, self.dtype)
        run = partial(cache.attend, inputs["query"], plan, out=out, **self._features(inputs))
        return Call(run, lambda _: [out], cache)

    def verify(self, inputs: Inputs, results: Sequence[Array]) -> None:
        for got, expected in self._sampled(inputs, results[0]):
            expected.check(got)

    def compared(self, inputs: Inputs, results: Sequence[Array]) -> tuple[Array, Array]:
        got, expected = zip(*self._sampled(inputs, results[0]), strict=True)
        return np.concatenate(got), np.concatenate([part.value for part in expected])

    def _features(self, inputs: Inputs) -> dict[str, Any]:
        per_head = {name: inputs.get(name) for name in ("alibi_slopes", "sinks")}
        return {"softcap": self.softcap, **per_head}

    def _sampled(self, inputs: Inputs, out: Array) -> list[tuple[Array, Expected]]:
        starts, ends, parts = inputs["starts"], np.cumsum(inputs["lengths"]), []
        for request in sample(len(self.requests), 4):
            queries, keys = self.requests[request]
            mine, rows = slice(starts[request], starts[request + 1]), sample(queries)
            cached = slice(ends[request] - keys, ends[request])
            arrays = inputs["query"][mine], inputs["key"][cached], inputs["value"][cached]
            features = self._features(inputs)
            expected = reference.attention(*arrays, window=self.window, rows=rows, **features)
            parts.append((out[mine][rows], expected))
        return parts
