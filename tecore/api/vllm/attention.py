"""Paged attention on caches that the caller owns."""

from __future__ import annotations

from typing import Any

import numpy as np

from tecore.api import dispatch
from tecore.api.paged import PagedKernels, integer, specs, split_sinks
from tecore.api.vllm.keywords import also_named
from tecore.runtime import arrays
from tecore.runtime.arrays import Array

_ISA_WORDS = ("auto", "amx", "vec", "vec16", "neon", "vxe", "vsx", "rvv")
KV_WORDS = ("auto", "fp8", "fp8_e4m3", "fp8_e5m2")
_NAMES = {"s_aux_bfloat16": "s_aux"}
_MLA_NAMES = {"key_cache": "kv_cache", "output": "out", "block_table": "block_tables"}

_latent_kernels: dict[tuple[str, int, int], PagedKernels] = dispatch.memo()
_by_array: dict[Any, PagedKernels] = dispatch.memo()


class _Layouts:
    """A bare cache carries no mark of its layout. So if `load` changes the layout after caches were
    written, only those that have been written since are accepted."""

    def __init__(self) -> None:
        self.last_written: dict[tuple[str, int, str], Any] = {}
        self.written_since_change: dict[int, Any] | None = None

    def note_kernels(self, key: tuple[str, int, str], layout: Any) -> None:
        if (
            self.last_written.setdefault(key, layout) != layout
            and self.written_since_change is None
        ):
            self.written_since_change = {}

    def note_write(self, cache: Array, kernels: PagedKernels) -> None:
        assert self.written_since_change is not None
        self.written_since_change[_address(cache)] = kernels.attention.record.layout

    def check(self, cache: Array, kernels: PagedKernels) -> None:
        assert self.written_since_change is not None
        if self.written_since_change.get(_address(cache)) != kernels.attention.record.layout:
            raise ValueError(
                "key_cache may be in another layout: it was not written since tecore.load changed "
                "the kernels. Load the library first, or write the cache again"
            )


def _address(cache: Array) -> int:
    is_tensor = arrays.is_torch(cache)
    return cache.data_ptr() if is_tensor else arrays.as_numpy(cache, "key_cache").ctypes.data


_layouts = _Layouts()
# An fp8 cache is plain bytes, whose dtype tells neither their format nor the keys' dtype, which
# decides their order. So the kernels that last wrote at each address are remembered.
_fp8_writers: dict[int, PagedKernels] = {}


def _check_fp8_writer(cache: Array, kernels: PagedKernels) -> None:
    writer = _fp8_writers.get(_address(cache), kernels)
    if writer is kernels:
        return
    theirs, ours = writer.attention.record, kernels.attention.record
    if (theirs.spec.variant, theirs.layout) != (ours.spec.variant, ours.layout):
        raise ValueError(
            f"key_cache was written as {theirs.spec.choice('kv')} from {theirs.spec.dtype} keys; "
            f"it cannot be read as {ours.spec.choice('kv')} for {ours.spec.dtype} queries"
        )


def _kernels(dtype: str, head_dim: int, kv_dtype: str) -> PagedKernels:
    key = dtype, head_dim, kv_dtype
    if key not in _by_array:
        _by_array[key] = kernels = PagedKernels(specs(*key), _NAMES)
        _layouts.note_kernels(key, kernels.attention.record.layout)
    return _by_array[key]


def _kernels_for(array: Array, name: str, kv_dtype: str) -> PagedKernels:
    try:
        return _by_array[array.dtype, array.shape[-1], kv_dtype]
    except (AttributeError, IndexError, KeyError, TypeError):
        pass
    dtype, shape = (
        arrays.float_dtype(arrays.dtype_of(array, name), name),
        arrays.shape_of(array, name),
    )
    if len(shape) != 3:
        raise ValueError(f"{name} has shape {shape}; wanted [tokens, heads, head_dim]")
    try:
        kernels = _kernels(dtype, shape[-1], kv_dtype)
    except ValueError as error:
        raise type(error)(f"{name} has shape {shape}: {error}") from None
    if hasattr(array, "dtype"):
        _by_array[array.dtype, shape[-1], kv_dtype] = kernels
    return kernels


def _check_words(isa: str, isa_name: str, kv_cache_dtype: str) -> None:
    if isa not in _ISA_WORDS:
        raise ValueError(f"{isa_name} is {isa!r}; wanted one of {', '.join(_ISA_WORDS)}")
    if kv_cache_dtype not in KV_WORDS:
        raise ValueError(
            f"kv_cache_dtype is {kv_cache_dtype!r}; wanted one of {', '.join(KV_WORDS)}"
        )


def cpu_attn_reshape_and_cache(
    key: Array,
    value: Array,
    key_cache: Array,
    value_cache: Array,
    slot_mapping: Array,
    isa: str,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    kv_cache_dtype: str = "auto",
) -> None:
    """Write each token's key and value at its slot. Negative slots are skipped."""
    _check_words(isa, "isa", kv_cache_dtype)
    kernels = _kernels_for(key, "key", kv_cache_dtype)
    scales = () if kv_cache_dtype == "auto" else (k_scale, v_scale)
    kernels.write(key, value, key_cache, value_cache, slot_mapping, *scales)
    if scales:
        _fp8_writers[_address(key_cache)] = kernels
    if _layouts.written_since_change is not None:
        _layouts.note_write(key_cache, kernels)


@also_named(casual="causal")
def get_scheduler_metadata(
    num_req: int,
    num_heads_q: int,
    num_heads_kv: int,
    head_dim: int,
    seq_lens: Array,
    dtype: Any,
    query_start_loc: Array,
    causal: bool,
    window_size: int,
    isa_hint: str,
    enable_kv_split: bool,
    dynamic_causal: Array | None = None,
    kv_cache_dtype: str = "auto",
) -> Array:
    """Plan one step for all layers. The plan is an int32 array, valid for any thread count."""
    _check_words(isa_hint, "isa_hint", kv_cache_dtype)
    dtype, head_dim = arrays.float_dtype(dtype, "dtype"), integer(head_dim, "head_dim")
    kernels = _kernels(dtype, head_dim, kv_cache_dtype)
    if (requests := arrays.shape_of(seq_lens, "seq_lens")[0]) != integer(num_req, "num_req"):
        raise ValueError(f"num_req is {num_req}, but seq_lens has {requests} entries")
    mask = causal, dynamic_causal, window_size
    plan = kernels.plan(
        query_start_loc, seq_lens, None, *mask, num_heads_q, num_heads_kv, 0, 0, enable_kv_split
    )
    return arrays.same_kind(seq_lens, plan)


@also_named(scheduler_metadata="plan")
def cpu_attention_with_kv_cache(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    output: Array,
    query_start_loc: Array,
    seq_lens: Array,
    scale: float,
    causal: bool,
    alibi_slopes: Array | None,
    sliding_window_size: int,
    block_table: Array,
    softcap: float,
    plan: Array,
    s_aux: Array | None = None,
    dynamic_causal: Array | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    kv_cache_dtype: str = "auto",
) -> None:
    """Attention for a batch of decode and prefill requests, whose new tokens are in the cache."""
    _check_words("auto", "isa", kv_cache_dtype)
    kernels = _kernels_for(query, "query", kv_cache_dtype)
    scales = () if kv_cache_dtype == "auto" else (k_scale, v_scale)
    if scales:
        _check_fp8_writer(key_cache, kernels)
    if _layouts.written_since_change is not None:
        _layouts.check(key_cache, kernels)
    batch = query_start_loc, seq_lens, block_table, causal, dynamic_causal, sliding_window_size
    features = scale, softcap, alibi_slopes, *split_sinks(s_aux), *scales
    kernels.attend(query, key_cache, value_cache, output, plan, *batch, *features)


def mla_decode_kvcache(
    out: Array, query: Array, kv_cache: Array, scale: float, block_tables: Array, seq_lens: Array
) -> None:
    """Latent attention for one query of each request. kv_cache is [blocks, block_size, head_dim]
    in plain order, and a value is as many of a row's first channels as `out` has."""
    given = {"query": query, "kv_cache": kv_cache, "out": out}
    shapes = {name: arrays.shape_of(array, name) for name, array in given.items()}
    for name, shape in shapes.items():
        if len(shape) != 3:
            raise ValueError(f"{name} has shape {shape}; wanted 3 dimensions")
    (requests, heads, head_dim), value_dim = shapes["query"], shapes["out"][-1]
    if (found := arrays.shape_of(seq_lens, "seq_lens")[0]) != requests:
        raise ValueError(f"seq_lens has {found} entries; wanted the {requests} of query")
    dtype = arrays.float_dtype(arrays.dtype_of(query, "query"), "query")
    if (key := (dtype, head_dim, value_dim)) not in _latent_kernels:
        try:
            family = specs(dtype, head_dim, value_dim=value_dim, latent=True)
        except ValueError as error:
            raise ValueError(f"query is {shapes['query']}, out {shapes['out']}: {error}") from None
        _latent_kernels[key] = PagedKernels(family, _MLA_NAMES)
    kernels, starts = _latent_kernels[key], np.arange(requests + 1, dtype=np.int32)
    mask = True, None, -1
    plan = kernels.plan(starts, seq_lens, None, *mask, heads, 1, 0, 0, True)
    one_head = arrays.as_numpy(kv_cache, "kv_cache")[:, None]
    features = scale, 0.0, None, None, None
    kernels.attend(query, one_head, out, plan, starts, seq_lens, block_tables, *mask, *features)
