"""Layers of a transformers cache whose keys and values stay in tecore's blocks.

They take the place of a DynamicCache's own. Whatever reads or writes their `keys` or `values`
unpacks them, and they are then ordinary layers until they are packed again.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tecore.integrations.hf.batch import Batch, Place, Row, write
from tecore.integrations.hf.direct import why_not_direct

_UNPACKED = "keys", "values", "cumulative_length"


def _unpacking(name: str) -> property:
    def get(layer: PagedLayer) -> Any:
        if layer.batch is not None:
            layer.unpack()
        return layer._unpacked[name]

    def put(layer: PagedLayer, value: Any) -> None:
        if layer.batch is not None:
            layer.unpack()
        layer._unpacked[name] = value

    return property(get, put)


class PagedLayer(DynamicLayer):
    """While it has a `batch`, it is a view of one `place` in that."""

    batch: Batch | None = None
    place: Place
    is_alone = False  # whether the batch is its own, and not a Decoder's for all layers
    idle_packings = 0  # how often in a row it was packed, and then read before attention used it
    sliding_window: Any = None
    keys, values = _unpacking("keys"), _unpacking("values")

    def __init__(self, plain: DynamicLayer) -> None:
        attributes = dict(vars(plain))
        self._unpacked = {name: attributes.pop(name) for name in _UNPACKED if name in attributes}
        self._plain_type = type(plain)
        self.__dict__.update(attributes)

    def hold(self, batch: Batch, place: Place, is_alone: bool) -> None:
        self.batch, self.place, self.is_alone = batch, place, is_alone
        self.is_initialized, self.device = True, torch.device("cpu")
        self._unpacked.update(keys=None, values=None)

    def _first_column(self, batch: Batch) -> int:
        """Of those that transformers' own layer would hold."""
        if self.sliding_window is None:
            return 0
        if self.record_past:
            return batch.start
        return max(batch.start, batch.columns - self.sliding_window + 1)

    def _contents(self) -> dict[str, Any]:
        if (batch := self.batch) is None:
            return self._unpacked
        values = *batch.read(self.place, self._first_column(batch)), batch.columns
        return {k: x for k, x in zip(_UNPACKED, values, strict=True) if k in self._unpacked}

    @torch.compiler.disable
    def unpack(self) -> None:
        self._unpacked = self._contents()
        self._let_go()

    def _let_go(self) -> None:
        self.batch = None
        self.__dict__.pop("place", None)

    def get_seq_length(self) -> int:
        return super().get_seq_length() if self.batch is None else self.batch.columns

    def reset(self) -> None:
        self._let_go()
        self.idle_packings = 0
        super().reset()

    def crop(self, tokens_to_remove: int) -> None:
        batch, window = self.batch, self.sliding_window
        columns = self.get_seq_length() + int(tokens_to_remove)
        is_lost = batch and window and batch.start > max(columns - window + 1, 0)
        if batch is None or is_lost or not 0 < columns <= batch.columns:
            super().crop(tokens_to_remove)
        else:
            batch = batch if columns == batch.columns else batch.cropped(columns)
            self.batch = batch.slid(window) if window and self.is_alone else batch

    def batch_select_indices(self, indices: Any) -> None:
        if self.batch is None:
            super().batch_select_indices(indices)
        else:
            self.batch = self.batch.selected(torch.arange(len(self.batch.rows))[indices].tolist())

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.batch is None:
            super().batch_repeat_interleave(repeats)
        else:
            self.batch_select_indices(torch.arange(len(self.batch.rows)).repeat_interleave(repeats))

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        batch = self.batch
        if (
            batch is None
            or torch.compiler.is_compiling()
            or not self._takes(key_states, value_states)
        ):
            return super().update(key_states, value_states, *args, **kwargs)
        window = self.sliding_window
        first = max(batch.columns - window + 1, 0) if window else 0
        batch = batch.store.turns.take(self._appended, batch, key_states, value_states)
        self.batch = batch.slid(window) if window and not self.record_past else batch
        return PagedStates(self, batch, first, 0), PagedStates(self, batch, first, 1)

    def _takes(self, key: torch.Tensor, value: torch.Tensor) -> bool:
        assert self.batch is not None
        if not self.is_alone or why_not_direct(self.place.dtype, key, value) or key.ndim != 4:
            return False
        cache = self.place.cache
        sizes = len(self.batch.rows), cache.num_kv_heads, max(key.shape[2], 1)
        return (key.shape, value.shape) == ((*sizes, cache.head_dim), (*sizes, cache.value_dim))

    def _appended(self, batch: Batch, key: torch.Tensor, value: torch.Tensor) -> Batch:
        """The new columns are taken for tokens. Attention packs again if its mask disagrees."""
        count, rows, slots = key.shape[2], [], []
        for length, (pages,), padding in batch.rows:
            grown = pages.reserved(length, length + count)
            rows.append(Row(length + count, (grown,), padding))
            slots.append(grown.slots(length, length + count))
        write(self.place.cache, key, value, slots)
        return batch.extended(rows, count)

    def __deepcopy__(self, memo: dict[int, Any]) -> PagedLayer:
        if self.batch is not None:
            self.batch = self.batch.shared
            memo.update({id(each): each for each in (self.batch, self.place)})
        twin = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As transformers' own layer, so that it opens without tecore."""
        ours = "batch", "place", "is_alone", "idle_packings", "_unpacked", "_plain_type"
        attributes = {name: each for name, each in vars(self).items() if name not in ours}
        return object.__new__, (self._plain_type,), attributes | self._contents()


class PagedWindowLayer(PagedLayer, DynamicSlidingWindowLayer):
    cumulative_length = property(
        lambda self: self.batch.columns if self.batch else self._unpacked["cumulative_length"],
        _unpacking("cumulative_length").fset,
    )


_PAGED = {DynamicLayer: PagedLayer, DynamicSlidingWindowLayer: PagedWindowLayer}


def can_be_paged(layer: Any) -> bool:
    is_known = type(layer) in _PAGED or type(layer) in _PAGED.values()
    return is_known and "update" not in vars(layer)


def paged_layer(layers: list[Any], number: int) -> PagedLayer:
    """That layer of a cache, which is replaced first if it is transformers' own."""
    if not isinstance(layer := layers[number], PagedLayer):
        layer = layers[number] = _PAGED[type(layer)](layer)
    return layer


class PagedStates(torch.Tensor):
    """A layer's keys (`which` is 0) or values from the column `first` on. Any op unpacks them."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, layer: PagedLayer, batch: Batch, first: int, which: int) -> Any:
        cache, dtype = layer.place.cache, layer.place.dtype
        channels = cache.value_dim if which else cache.head_dim
        shape = len(batch.rows), cache.num_kv_heads, batch.columns - first, channels
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")

    def __init__(self, layer: PagedLayer, batch: Batch, first: int, which: int) -> None:
        self.layer, self.place, self.batch = layer, layer.place, batch
        self.first, self.which = first, which
        self._dense: torch.Tensor | None = None

    def dense(self) -> torch.Tensor:
        if self._dense is None:
            self.layer.unpack()  # or else every step would unpack all the tokens
            self._dense = self.batch.read(self.place, self.first)[self.which]
        return self._dense

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return op(*args, **kwargs)


def are_paged(key: Any, value: Any) -> bool:
    """Whether they are the two results of one `update`, untouched."""
    if not (type(key) is type(value) is PagedStates and key.batch is value.batch):
        return False
    return (key.which, value.which) == (0, 1) and key._dense is value._dense is None


def dense(states: Any) -> Any:
    return states.dense() if type(states) is PagedStates else states
