"""A paged KV cache that owns its memory, and attention over it or over plain arrays."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tecore.api.paged import PagedKernels, integer, specs, split_sinks
from tecore.api.score import Score
from tecore.catalog.paged import rows_of
from tecore.catalog.spec import check_block_size
from tecore.formats.kv import PageLayout
from tecore.runtime import arrays, torch_tensors
from tecore.runtime.arrays import Array, small_array
from tecore.runtime.kernel import KernelInfo

_NAMES = {
    "output": "out",
    "s_aux": "sinks",
    "s_aux_bfloat16": "sinks",
    "num_heads_q": "num_heads",
    "dynamic_causal": "causal",
}
_ATTEND_OPTIONS = "query", "plan", "scale", "softcap", "alibi_slopes", "sinks", "score"
_STORED = "keys", "values"
_UNPAGED_BLOCK = 32
_MAX_ELEMENTS = 1 << 38  # of one layer's keys
_STATE_VERSION = 1  # of a pickle
_ARGUMENTS = (
    *("num_blocks", "num_kv_heads", "head_dim", "block_size"),
    *("dtype", "kv_dtype", "deterministic", "value_dim", "latent"),
)


@dataclass(frozen=True, eq=False)
class AttentionPlan:
    """One step's batch, checked and shared out. It serves every layer's cache of the same shape."""

    _arguments: tuple[Any, ...]


class KVCache:
    """Keys and values of one layer, in `num_blocks` blocks of `block_size` tokens.

    Slot s is position s % block_size of block s // block_size. The order of elements within a
    block is the target's own, and the cache keeps the kernels that know it. `dtype` is that of
    the arrays passed in and out, and `kv_dtype` is how keys and values are stored. If
    `deterministic`, a query's output has the same bits in any batch and on any number of threads.

    Values have `value_dim` channels, by default as many as keys. In a `latent` cache they are the
    first channels of the keys, and only the keys are stored.
    """

    def __init__(
        self,
        num_blocks: int,
        num_kv_heads: int,
        head_dim: int,
        block_size: int = 32,
        dtype: Any = "bfloat16",
        *,
        kv_dtype: Any = "auto",
        deterministic: bool = False,
        value_dim: int | None = None,
        latent: bool = False,
        _heads: int = 0,  # of the queries, to tell apart the tuning records of two models
    ) -> None:
        self.num_kv_heads = integer(num_kv_heads, "num_kv_heads")
        self.head_dim = integer(head_dim, "head_dim")
        self.block_size = integer(block_size, "block_size")
        self.dtype = arrays.float_dtype(dtype, "dtype")
        self.value_dim = self.head_dim if value_dim is None else integer(value_dim, "value_dim")
        self.deterministic, self.latent = bool(deterministic), bool(latent)
        family = specs(
            *(self.dtype, self.head_dim, kv_dtype, self.deterministic),
            value_dim=self.value_dim,
            latent=self.latent,
        )
        self._rows = rows_of(family[0])
        self.kv_dtype = self._rows.format.name
        check_block_size(self.block_size)
        self._allocate(num_blocks)
        self._kernels = PagedKernels(
            (spec.hinted(kv_heads=self.num_kv_heads, heads=_heads) for spec in family), _NAMES
        )
        self._scales = (1.0,) * len(self._arrays) if self._rows.format.fp8 else ()

    @property
    def _arrays(self) -> tuple[np.ndarray, ...]:
        """The caches that kernels take."""
        return (self.key_cache,) if self.latent else (self.key_cache, self.value_cache)

    def _allocate(self, num_blocks: int) -> None:
        self.num_blocks = integer(num_blocks, "num_blocks")
        for name, count in ("num_blocks", self.num_blocks), ("num_kv_heads", self.num_kv_heads):
            if not 0 < count < 1 << 31:
                raise ValueError(f"{name} is {count}; wanted 1 or more, below 2^31")
        shape = self.num_blocks, self.num_kv_heads, self.block_size, self.head_dim
        if math.prod(shape) > _MAX_ELEMENTS:
            raise ValueError(
                f"num_blocks, num_kv_heads, block_size and head_dim are {shape}; "
                "wanted a cache of at most 2^38 elements"
            )
        # In memory the heads come first. A decode reads one head's blocks in turn, and where they
        # are consecutive the hardware's prefetcher can follow it.
        outer = self.num_kv_heads, self.num_blocks, self.block_size
        self.key_cache, self.value_cache = (
            arrays.aligned_zeros((*outer, length), self._rows.format.storage).swapaxes(0, 1)
            for length in self._rows.lengths
        )

    def grown(self, num_blocks: int) -> KVCache:
        """A copy with `num_blocks` blocks, of which the new ones are empty."""
        if integer(num_blocks, "num_blocks") < self.num_blocks:
            raise ValueError(f"num_blocks is {num_blocks}; wanted {self.num_blocks} or more")
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        copy._allocate(num_blocks)
        copy.key_cache[: self.num_blocks] = self.key_cache
        copy.value_cache[: self.num_blocks] = self.value_cache
        return copy

    def __copy__(self) -> KVCache:
        return self.grown(self.num_blocks)

    def __deepcopy__(self, memo: dict[int, Any]) -> KVCache:
        return self.grown(self.num_blocks)

    def __getstate__(self) -> dict[str, Any]:
        """The stored bytes as [block, head, token, row], which is no target's own order."""
        rows = self._plain([slabs.take(at, axis=2) for slabs, at in self._slabs()])
        keys, values = (each.view(np.uint8) for each in rows)
        arguments = {name: getattr(self, name) for name in _ARGUMENTS}
        return {"version": _STATE_VERSION, "arguments": arguments, "keys": keys, "values": values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.get("version")) != _STATE_VERSION:
            raise pickle.UnpicklingError(
                f"the KVCache was stored in version {version}; this tecore reads {_STATE_VERSION}"
            )
        KVCache.__init__(self, **state["arguments"])
        rows = self._plain([state[name].view(self.key_cache.dtype) for name in _STORED])
        for (slabs, at), each in zip(self._slabs(), rows, strict=True):
            slabs[:, :, at] = each

    @property
    def _layout(self) -> PageLayout:
        return PageLayout.of(self._kernels.attention.record.layout)

    def _slabs(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For keys and for values: [block, head, element], and where each token's row lies."""
        offsets = self._layout.offsets(self._rows, self.block_size)
        caches = self.key_cache, self.value_cache
        flat = (cache.reshape(self.num_blocks, self.num_kv_heads, -1) for cache in caches)
        return list(zip(flat, offsets, strict=True))

    def _plain(self, rows: list[np.ndarray]) -> list[np.ndarray]:
        """Rows of keys and of values without this target's offset on the keys, or back with it."""
        keys, values = rows
        if self._layout.key_offset:
            keys = keys.copy()
            keys[..., : self.head_dim] ^= np.int8(-128)
        return [keys, values]

    def _places(self, slots: np.ndarray) -> list[tuple[np.ndarray, tuple[np.ndarray, ...]]]:
        """For keys and for values: an array, and the index of [tokens, kv_heads, row] in it."""
        block, position = np.divmod(np.asarray(slots, np.int64)[:, None], self.block_size)
        heads = np.arange(self.num_kv_heads)[:, None]
        return [(slabs, (block[..., None], heads, at[position])) for slabs, at in self._slabs()]

    def _stored_rows(self, slots: np.ndarray) -> dict[str, np.ndarray]:
        """The bytes at `slots`, as [tokens, kv_heads, row], which is no target's own order."""
        rows = self._plain([np.ascontiguousarray(slabs[at]) for slabs, at in self._places(slots)])
        return {name: each.view(np.uint8) for name, each in zip(_STORED, rows, strict=True)}

    def _store_rows(self, slots: np.ndarray, rows: Mapping[str, np.ndarray]) -> None:
        """The inverse of `_stored_rows`."""
        storage = self.key_cache.dtype
        for name, length in zip(_STORED, self._rows.lengths, strict=True):
            wanted = len(slots), self.num_kv_heads, length * storage.itemsize
            if name not in rows or rows[name].shape != wanted or rows[name].dtype != np.uint8:
                raise ValueError(f"the stored {name} do not fit this cache; wanted uint8 {wanted}")
        plain = self._plain([np.ascontiguousarray(rows[name]).view(storage) for name in _STORED])
        for (slabs, at), each in zip(self._places(slots), plain, strict=True):
            slabs[at] = each

    def _read(self, slots: np.ndarray, dtype: str = "") -> tuple[np.ndarray, np.ndarray]:
        """The keys and values at `slots`, as [tokens, kv_heads, channels], by default in the
        cache's `dtype`."""
        stored = (each.view(self.key_cache.dtype) for each in self._stored_rows(slots).values())
        key, value = self._rows.decoded(*stored)
        return key.astype(dtype or self.dtype), value.astype(dtype or self.dtype)

    @property
    def info(self) -> KernelInfo:
        return self._kernels.attention.info

    def write(self, key: Array, value: Array | None, slot_mapping: Array | Sequence[int]) -> None:
        """Store [tokens, kv_heads, head_dim] at the given slots. Negative slots are skipped.

        A latent cache takes None for `value`.
        """
        if type(slot_mapping) is not np.ndarray:
            slot_mapping = small_array(slot_mapping, "int64", "slot_mapping")
        if self.latent and value is not None:
            raise ValueError("value must be None: a latent cache's values are part of its keys")
        rows = (key,) if self.latent else (key, value)
        self._kernels.write(*rows, *self._arrays, slot_mapping, *self._scales)

    def write_qkv(
        self,
        qkv: Array,
        slot_mapping: Array,
        positions: Array | None = None,
        cos_sin: Array | None = None,
        *,
        neox: bool = True,
        query_norm: Array | None = None,
        key_norm: Array | None = None,
        epsilon: float = 1e-6,
        value_norm: bool = False,
        keys_as_values: bool = False,
    ) -> None:
        """From qkv [tokens, heads + 2 * kv_heads, head_dim]: normalise and rotate each head of q,
        in place, and of k, and store k and v. cos_sin and the norms' weights are float32.

        `value_norm` is an RMSNorm of v with no weight. With `keys_as_values`, qkv has no heads of
        v, and v is k as it was given.
        """
        if slot_mapping is None:
            raise TypeError("slot_mapping is None; wanted an array")
        rotary = positions, cos_sin, neox, query_norm, key_norm, epsilon, *self._scales
        self._qkv_writer(value_norm, keys_as_values)(qkv, *self._arrays, slot_mapping, *rotary)

    def rotate_queries(
        self,
        query: Array,
        positions: Array | None = None,
        cos_sin: Array | None = None,
        *,
        neox: bool = True,
        query_norm: Array | None = None,
        epsilon: float = 1e-6,
    ) -> None:
        """What `write_qkv` does to q, for a layer that reads this cache and stores nothing."""
        rotary = positions, cos_sin, neox, query_norm, None, epsilon, *self._scales
        self._qkv_writer(False, False)(query, *self._arrays, None, *rotary)

    def _qkv_writer(self, value_norm: bool, keys_as_values: bool) -> Callable[..., None]:
        if self.latent or self.value_dim != self.head_dim:
            other = "write_latent" if self.latent else "write"
            raise ValueError(f"this cache's values are unlike its keys; use {other}")
        return self._kernels.qkv_writer(value_norm, keys_as_values)

    def write_latent(
        self,
        query: Array,
        latent: Array,
        slot_mapping: Array,
        positions: Array | None = None,
        cos_sin: Array | None = None,
        *,
        neox: bool = True,
        norm: Array | None = None,
        epsilon: float = 1e-6,
    ) -> None:
        """Store latent [tokens, kv_heads, head_dim], with its first `value_dim` channels normalised
        and the rest rotated. That rest of query [tokens, heads, head_dim] is rotated in place."""
        if not self.latent:
            raise ValueError("this cache is not latent; use write or write_qkv")
        rotary = positions, cos_sin, neox, norm, epsilon, *self._scales
        self._kernels.write_latent(query, latent, self.key_cache, slot_mapping, *rotary)

    def copy_blocks(self, pairs: Array | Sequence[Sequence[int]]) -> None:
        """Copy the first block of each pair over the second, one pair after another."""
        no_pairs = isinstance(pairs, Sequence) and not pairs
        pairs = np.empty((0, 2), np.int32) if no_pairs else small_array(pairs, "int32", "pairs")
        keys, values = (
            cache.reshape(self.num_blocks, self.num_kv_heads, -1).view(np.uint8)
            for cache in (self.key_cache, self.value_cache)
        )
        for head in range(self.num_kv_heads):
            self._kernels.copy(keys[:, head], values[:, head], pairs)

    def plan(
        self,
        num_heads: int,
        query_start_loc: Array | Sequence[int],
        seq_lens: Array | Sequence[int],
        block_table: Array | Sequence[Sequence[int]],
        *,
        causal: bool | Array | Sequence[bool] = True,
        window: int | None = None,
        copy: bool = True,
    ) -> AttentionPlan:
        """Plan a step. Request r has queries query_start_loc[r:r + 2], the last of its
        seq_lens[r] tokens, which lie in the blocks block_table[r]. The plan keeps copies,
        or without `copy` the int32 arrays themselves."""
        keep = _own if copy else arrays.as_numpy
        starts, lengths = keep(query_start_loc, "query_start_loc"), keep(seq_lens, "seq_lens")
        table = keep(block_table, "block_table")
        if not lengths.size and not table.size:
            table = table.reshape(0, 0)
        for_all = isinstance(causal, int | np.bool_)
        flags = (bool(causal), None) if for_all else (True, keep(causal, "causal"))
        if window is not None and integer(window, "window") < 1:
            raise ValueError(f"window is {window}; wanted 1 or more, or None")
        batch = starts, lengths, table, *flags, -1 if window is None else window
        words = self._kernels.plan(
            *batch, num_heads, self.num_kv_heads, self.num_blocks, self.block_size, True
        )
        return AttentionPlan((words, *batch))

    def attend(
        self,
        query: Array,
        plan: AttentionPlan,
        *,
        scale: float | None = None,
        softcap: float = 0.0,
        alibi_slopes: Array | None = None,
        sinks: Array | None = None,
        out: Array | None = None,
        score: Score | None = None,
        **arguments: Any,
    ) -> Array:
        """Attention for query [tokens, heads, head_dim]. `scale` defaults to head_dim ** -0.5.

        `arguments` are those of the function `score`.
        """
        if type(plan) is not AttentionPlan:
            raise TypeError(
                f"plan is of type {type(plan).__name__}; wanted the result of KVCache.plan"
            )
        kernel, values = self._kernels.attend, list[Any]()
        if score is not None or arguments:
            traced, values = _checked_score(score, arguments, _ATTEND_OPTIONS).bind(arguments)
            kernel = self._kernels.attend_with(traced)
        result = self._room_for(query) if out is None else out
        features = (
            self.head_dim**-0.5 if scale is None else scale,
            softcap,
            alibi_slopes,
            *split_sinks(sinks),
            *self._scales,
        )
        kernel(query, *self._arrays, result, *plan._arguments, *features, *values)
        return arrays.same_kind(query, result) if out is None else out

    def _room_for(self, query: Array) -> Array:
        if self.value_dim == self.head_dim:
            return arrays.empty_like(query, "query")
        shape = *arrays.shape_of(query, "query")[:-1], self.value_dim
        return arrays.empty(query, shape, name="query")


def _checked_score(score: Any, arguments: Mapping[str, Any], options: Sequence[str]) -> Score:
    if score is None:
        raise TypeError(f"got the argument {next(iter(arguments))}, but no score function for it")
    if not isinstance(score, Score):
        raise TypeError(f"score is of type {type(score).__name__}; wanted a @tecore.score function")
    score.refuse_names(options)
    return score


def _own(indices: Any, name: str) -> np.ndarray:
    array = arrays.as_numpy(small_array(indices, "int32", name), name)
    if not array.dtype.isnative:
        raise TypeError(
            f"{name} has dtype {array.dtype}; wanted int32 in this machine's byte order"
        )
    return array.copy() if array.dtype == np.int32 else small_array(array.tolist(), "int32", name)


def attention(
    query: Array,
    key: Array,
    value: Array,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    out: Array | None = None,
    score: Score | None = None,
    **arguments: Any,
) -> Array:
    """Attention without a cache, for query [Lq, heads, D], key [L, kv_heads, D] and value
    [L, kv_heads, Dv].

    The queries are the last Lq of the L positions. Key and value are packed into a temporary cache.
    """
    if score is not None or arguments:
        _checked_score(score, arguments, ("key", "value", "causal", "window"))
    given = {"query": query, "key": key, "value": value}
    shapes = {name: arrays.shape_of(array, name) for name, array in given.items()}
    for name, shape in shapes.items():
        if len(shape) != 3 or not shape[1]:
            raise ValueError(f"{name} has shape {shape}; wanted [tokens, heads, head_dim]")
    (queries, heads, _), (keys, kv_heads, head_dim), (*_, value_dim) = shapes.values()
    if keys < (queries if causal or window is not None else min(queries, 1)):
        raise ValueError(f"key has {keys} tokens, too few for the {queries} of query")
    if shapes["query"][2] != head_dim:
        raise ValueError(f"query has head size {shapes['query'][2]}, but key has {head_dim}")
    if out is not None and (found_dim := arrays.shape_of(out, "out")[-1]) != value_dim:
        raise ValueError(f"out has head size {found_dim}, but value has {value_dim}")
    if heads % kv_heads:
        raise ValueError(f"query has {heads} heads; wanted a multiple of the {kv_heads} of key")
    blocks = max(1, -(-keys // _UNPAGED_BLOCK))
    dtype = arrays.float_dtype(arrays.dtype_of(key, "key"), "key")
    if (found := arrays.dtype_of(query, "query")) != dtype:
        raise TypeError(f"query has dtype {found}, but key has {dtype}")
    cache = KVCache(blocks, kv_heads, head_dim, _UNPAGED_BLOCK, dtype, value_dim=value_dim)
    table = np.arange(blocks, dtype=np.int32)[None]
    plan = cache.plan(heads, [0, queries], [keys], table, causal=causal, window=window)
    cache.write(key, value, np.arange(keys, dtype=np.int64))
    features: dict[str, Any] = {"softcap": softcap, "alibi_slopes": alibi_slopes, "sinks": sinks}
    result = cache.attend(query, plan, scale=scale, out=out, score=score, **features, **arguments)
    torch_tensors.note_written([result], [key, value])  # the cache hides them from autograd
    return result
