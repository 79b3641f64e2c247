"""A layer of a transformers cache whose keys and values stay packed between attention's calls.

It is the cache's own layer under another class. A twin of that layer holds each token's slot in
place of its key, so windows, cropping and beams are transformers' own. Whatever reads the keys or
the values turns the layer back.
"""

from __future__ import annotations

import copy
import functools
import weakref
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from tecore.api.kv_cache import KVCache
from tecore.integrations.hf.direct import why_not_direct
from tecore.integrations.hf.masks import BLOCK
from tecore.runtime.arrays import same_kind

DENSE_LAYERS = DynamicLayer, DynamicSlidingWindowLayer
_MOST_WASTED = 3  # times in a row that a layer is turned back before attention has used it
_wasted: weakref.WeakKeyDictionary[DynamicLayer, int] = weakref.WeakKeyDictionary()


@functools.cache
def _one_block(heads: int, size: int, dtype: torch.dtype, kv_dtype: str) -> KVCache:
    return KVCache(1, heads, size, BLOCK, dtype, kv_dtype=kv_dtype)


def _room(like: KVCache, blocks: int) -> KVCache:
    """Not cleared, as `grown`'s is: fresh pages for each call would cost more than packing does."""
    store, block = object.__new__(KVCache), like.key_cache[0]
    memory = torch.empty(2 * blocks * block.nbytes, dtype=torch.uint8, device="cpu").numpy()
    keys, values = memory.view(block.dtype).reshape(2, blocks, *block.shape)
    vars(store).update(vars(like), num_blocks=blocks, key_cache=keys, value_cache=values)
    return store


def packed(key: torch.Tensor, value: torch.Tensor, slots: np.ndarray, kv_dtype: str) -> KVCache:
    """`key` and `value` are [rows, heads, tokens, head_dim], and `slots` is [rows, tokens]."""
    like = _one_block(key.shape[1], key.shape[3], key.dtype, kv_dtype)
    store = _room(like, int(slots.max()) // BLOCK + 1)
    _write(store, key, value, slots)
    return store


def _write(store: KVCache, key: torch.Tensor, value: torch.Tensor, slots: np.ndarray) -> None:
    key, value = (each.transpose(1, 2).flatten(0, 1) for each in (key, value))
    store.write(key, value, slots.ravel())


def _read(store: KVCache, slots: np.ndarray) -> list[torch.Tensor]:
    """Keys and values as transformers holds them."""
    with torch.inference_mode(False):
        both = (same_kind(torch.empty(0), each) for each in store._read(slots.ravel()))
        return [each.unflatten(0, slots.shape).transpose(1, 2).contiguous() for each in both]


def source_of(cache: Any, number: Any, key: torch.Tensor, value: torch.Tensor) -> Any:
    """The layer whose `update` has just returned these very tensors, or why none can be packed."""
    cache = getattr(cache, "self_attention_cache", cache)
    if not isinstance(cache, DynamicCache) or cache.offloading:
        return f"it was given a {type(cache).__name__}"
    layer: Any = cache.layers[number] if number in range(len(cache.layers)) else None
    is_plain = type(layer) in DENSE_LAYERS
    if not (is_plain and _is_end_of(layer.keys, key) and _is_end_of(layer.values, value)):
        return "it does not attend to a plain layer of its cache"
    return layer if _wasted.get(layer, 0) < _MOST_WASTED else "something keeps reading it"


def note_use(layer: DynamicLayer) -> None:
    _wasted.pop(layer, None)


def _is_end_of(held: Any, given: torch.Tensor) -> bool:
    if type(held) is not torch.Tensor or held.ndim != 4 or not held.numel():
        return False
    return held.is_set_to(given[:, :, -held.shape[2] :])


def _as_states(slots: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    keys = torch.from_numpy(slots[:, None, :, None])
    return keys, keys[..., :0]


def _slots_in(keys: torch.Tensor) -> np.ndarray:
    return keys.numpy()[:, 0, :, 0]


def _on_index(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self.index, name)(*args, **kwargs)


class PagedLayer(DynamicLayer):
    """A slot is written once. Rows share blocks, and a full store is copied without its waste."""

    index: DynamicLayer
    store: KVCache
    filled: list[int]  # how many slots of each taken block have been written

    @staticmethod
    def take(layer: DynamicLayer, store: KVCache, slots: np.ndarray) -> None:
        """`store` has the layer's tokens at the last of `slots`."""
        index = copy.copy(layer)
        index.keys, index.values = _as_states(slots[:, -layer.keys.shape[2] :].copy())
        filled = np.bincount(slots.ravel() // BLOCK).tolist()
        _wasted[layer] = _wasted.get(layer, 0) + 1
        held = {"index": index, "store": store, "filled": filled, "is_sliding": layer.is_sliding}
        layer.__dict__, layer.__class__ = held, PagedLayer

    def give_back(self) -> None:
        dense = copy.copy(self.index)
        dense.keys, dense.values = _read(self.store, _slots_in(dense.keys))
        self._become(dense)

    def _become(self, dense: DynamicLayer) -> None:
        object.__setattr__(self, "__class__", type(dense))
        self.__dict__ = vars(dense)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its keys."""
        rows, _, tokens, _ = self.index.keys.shape
        return rows, self.store.num_kv_heads, tokens, self.store.head_dim

    def __getattr__(self, name: str) -> Any:
        if name in ("keys", "values"):
            give_back(self)
            return getattr(self, name)
        return getattr(self.index, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("keys", "values"):
            give_back(self)
        setattr(self.index if type(self) is PagedLayer else self, name, value)

    get_seq_length = _on_index("get_seq_length")
    get_mask_sizes = _on_index("get_mask_sizes")
    get_max_length = _on_index("get_max_length")
    crop = _on_index("crop")
    reorder_cache = _on_index("reorder_cache")
    batch_select_indices = _on_index("batch_select_indices")
    batch_repeat_interleave = _on_index("batch_repeat_interleave")

    def reset(self) -> None:
        self.index.reset()
        self._become(self.index)
        note_use(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> PagedLayer:
        twin = object.__new__(PagedLayer)
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.give_back()
        return self.__reduce_ex__(protocol)

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self._takes(key_states, value_states):
            give_back(self)
            return self.update(key_states, value_states, *args, **kwargs)
        new = self._reserve(key_states.shape[2])
        _write(self.store, key_states, value_states, new)
        slots = _slots_in(self.index.update(*_as_states(new))[0])
        return PagedStates(self, slots, 0, key_states), PagedStates(self, slots, 1, key_states)

    def _takes(self, key: torch.Tensor, value: torch.Tensor) -> bool:
        rows, heads, tokens, size = self.shape
        if why_not_direct(getattr(torch, self.store.dtype), key, value) or key.shape != value.shape:
            return False
        return bool(tokens and key.numel()) and key.shape[:2] + key.shape[3:] == (rows, heads, size)

    def _reserve(self, count: int) -> np.ndarray:
        """Slots for `count` more tokens in each row, which go on from the row's last."""
        most = len(self.index.keys) * (count // BLOCK + 2)
        if len(self.filled) + most > self.store.num_blocks:
            self._compact(most)
        filled, rows = self.filled, _slots_in(self.index.keys)
        new = np.empty((len(rows), count), np.int64)
        for row, slot in enumerate(rows[:, -1].tolist()):
            block, last = divmod(slot, BLOCK)
            if filled[block] != last + 1:  # another row has gone on, or this one was cropped
                self.store.copy_blocks([(block, len(filled))])
                rows[row, rows[row] // BLOCK == block] += (len(filled) - block) * BLOCK
                block = len(filled)
                filled.append(last + 1)
            room = min(count, BLOCK - filled[block])
            new[row, :room] = np.arange(room) + (block * BLOCK + filled[block])
            filled[block] += room
            if rest := count - room:
                new[row, room:] = np.arange(rest) + len(filled) * BLOCK
                filled += (min(BLOCK, left) for left in range(rest, 0, -BLOCK))
        return new

    def _compact(self, more: int) -> None:
        old, slots = self.store, _slots_in(self.index.keys)
        live, renumbered = np.unique(slots // BLOCK, return_inverse=True)
        store = _room(old, 2 * (len(live) + more))
        store.key_cache[: len(live)] = old.key_cache[live]
        store.value_cache[: len(live)] = old.value_cache[live]
        index = copy.copy(self.index)
        index.keys, index.values = _as_states(renumbered * BLOCK + slots % BLOCK)
        self.__dict__.update(store=store, index=index, filled=[self.filled[at] for at in live])


@torch.compiler.disable
def give_back(layer: Any) -> None:
    if type(layer) is PagedLayer:
        layer.give_back()


class PagedStates(torch.Tensor):
    """What a `PagedLayer` gives as all its keys (`which` is 0) or values. Any op unpacks them."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, layer: PagedLayer, slots: np.ndarray, _: int, new: torch.Tensor) -> Any:
        rows, heads, _, size = new.shape
        shape = rows, heads, slots.shape[1], size
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=new.dtype, device="cpu")

    def __init__(self, layer: PagedLayer, slots: np.ndarray, which: int, _: torch.Tensor) -> None:
        self.layer, self.store, self.slots, self.which = layer, layer.store, slots, which
        self._dense: torch.Tensor | None = None

    def dense(self) -> torch.Tensor:
        if self._dense is None:
            give_back(self.layer)  # or else every step would unpack all the tokens
            self._dense = _read(self.store, self.slots)[self.which]
        return self._dense

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return op(*args, **kwargs)


def are_paged(key: Any, value: Any) -> bool:
    """Whether they are the two results of one `update`, untouched."""
    if not (type(key) is type(value) is PagedStates and key.slots is value.slots):
        return False
    return (key.which, value.which) == (0, 1) and key._dense is value._dense is None


def dense(states: Any) -> Any:
    return states.dense() if type(states) is PagedStates else states
