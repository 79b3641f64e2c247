"""Puts one attention call's keys and values into blocks, or finds them there."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.cache_utils import DynamicCache

from tecore.api.kv_cache import KVCache
from tecore.integrations.hf.batch import Batch, Place, write
from tecore.integrations.hf.cache import PagedStates, can_be_paged, paged_layer
from tecore.integrations.hf.masks import Requests
from tecore.models.states.pages import BLOCK, PagedPool
from tecore.models.states.store import Store

_MOST_IDLE_PACKINGS = 3


class Blocks(NamedTuple):
    """What a plan needs to know of the keys that some requests see."""

    cache: KVCache
    lengths: np.ndarray
    table: np.ndarray
    window: int | None


@functools.cache
def _one_block(heads: int, sizes: tuple[int, int], dtype: torch.dtype, kv_dtype: str) -> KVCache:
    return KVCache(1, heads, sizes[0], BLOCK, dtype, kv_dtype=kv_dtype, value_dim=sizes[1])


def _uncleared(key: torch.Tensor, value: torch.Tensor, blocks: int, kv_dtype: str) -> KVCache:
    """A cache for such keys and values. Fresh pages for each call would cost more than packing."""
    like = _one_block(key.shape[1], (key.shape[3], value.shape[3]), key.dtype, kv_dtype)
    cache = object.__new__(KVCache)
    vars(cache).update(vars(like), num_blocks=blocks)
    for name in "key_cache", "value_cache":
        block = getattr(like, name)[0]
        memory = torch.empty(blocks * block.nbytes, dtype=torch.uint8, device="cpu").numpy()
        setattr(cache, name, memory.view(block.dtype).reshape(blocks, *block.shape))
    return cache


def packed_for_one_call(
    key: torch.Tensor, value: torch.Tensor, requests: Requests, kv_dtype: str = "auto"
) -> Blocks:
    """`key` and `value` are [rows, heads, tokens, channels]."""
    slots, table = requests.own_blocks
    cache = _uncleared(key, value, table.size, kv_dtype)
    write(cache, key, value, slots)
    return Blocks(cache, requests.lengths, table[requests.rows], requests.window)


def why_not_kept(cache: Any, number: Any, key: torch.Tensor, value: torch.Tensor) -> str | None:
    """None if that layer's `update` has just returned these very tensors, and it can be packed."""
    if not isinstance(cache, DynamicCache) or cache.offloading:
        return f"it was given a {type(cache).__name__}"
    layer: Any = cache.layers[number] if number in range(len(cache.layers)) else None
    is_unpacked = can_be_paged(layer) and getattr(layer, "batch", None) is None
    if not (is_unpacked and _is_end_of(layer.keys, key) and _is_end_of(layer.values, value)):
        return "it does not attend to a plain layer of its cache"
    if getattr(layer, "idle_packings", 0) >= _MOST_IDLE_PACKINGS:
        return "something keeps reading it"
    return None


def _is_end_of(held: Any, given: torch.Tensor) -> bool:
    if type(held) is not torch.Tensor or held.ndim != 4 or not held.numel():
        return False
    return held.is_set_to(given[:, :, -held.shape[2] :])


def packed_into_layer(
    cache: Any, number: Any, key: Any, value: Any, requests: Requests, kv_dtype: str
) -> Blocks:
    """That layer of the cache keeps its keys and values in blocks from now on."""
    layer = paged_layer(cache.layers, number)
    held = layer.keys, layer.values
    rows, _, columns, _ = held[0].shape
    store = Store()
    pool = store.pool(PagedPool, layer.sliding_window)
    pool.add(_uncleared(*held, rows * (columns // BLOCK + 4), kv_dtype))
    kept, place = requests.kept[:, -columns:], Place(pool, 0, 0, key.dtype)
    batch = Batch.reserved(store, kept, layer.get_seq_length() - columns).with_padding(pool)
    batch.write(place, *held)
    layer.hold(batch, place, is_alone=True)
    layer.idle_packings += 1
    blocks = _blocks_in(batch, place, requests) if columns == key.shape[2] else None
    return blocks or packed_for_one_call(key, value, requests, kv_dtype)


def found_in_layer(key: PagedStates, requests: Requests, may_shift: bool) -> Blocks | None:
    """None if the mask disagrees with the one that they were packed under. With `may_shift`, a
    row's first key may have any position."""
    blocks = _blocks_in(key.batch, key.place, requests)
    if blocks is None or not (may_shift or blocks.lengths is requests.lengths):
        return None
    key.layer.idle_packings = 0
    return blocks


def _blocks_in(batch: Batch, place: Place, requests: Requests) -> Blocks | None:
    """Each row must see its last tokens, all of them from some column on."""
    stored = batch.kept_from(batch.columns - requests.kept.shape[1])
    if not np.array_equal(stored & requests.from_first_seen, requests.kept):
        return None
    behind = [row.length - seen for row, seen in zip(batch.rows, requests.seen, strict=True)]
    if (shifted := requests.after(behind)) is None:
        return None
    tables = [row.states[0].table for row in batch.rows]
    table = np.zeros((len(tables), max(map(len, tables))), np.int32)
    for own, numbers in zip(table, tables, strict=True):
        own[: len(numbers)] = numbers
    lengths, window = shifted
    return Blocks(place.cache, lengths, table[requests.rows], window)
