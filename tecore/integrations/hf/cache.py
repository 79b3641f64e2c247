"""A transformers cache whose keys and values live in a `Decoder`'s sequences.

It is the caller's own DynamicCache under another class. Whatever touches its layers turns it back.
"""

from __future__ import annotations

import copy
from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache

from tecore.integrations.hf.paging import DENSE_LAYERS, PagedLayer
from tecore.models.decoder import Decoder
from tecore.models.nodes.attention import Attention
from tecore.models.sequence import Sequence
from tecore.models.states.store import Snapshot
from tecore.runtime.arrays import same_kind


@dataclass
class Held:
    """Each row is a sequence, after as much padding as fills its columns."""

    decoder: Decoder
    sequences: list[Sequence]
    columns: int
    shape: tuple[int, int, int]  # layers, KV heads and head size
    dtype: torch.dtype

    def dense(self, layer: int) -> torch.Tensor:
        """[2, rows, heads, columns, head_dim], with zeros for the padding."""
        _, heads, size = self.shape
        both = torch.zeros(2, len(self.sequences), heads, self.columns, size, dtype=self.dtype)
        for row, sequence in enumerate(self.sequences):
            cache, slots = self._place(sequence, layer)
            stored = cache._read(slots)
            for target, values in zip(both, stored, strict=True):
                padding = self.columns - len(sequence)
                target[row, :, padding:] = same_kind(target, values).transpose(0, 1)
        return both

    def _place(self, sequence: Sequence, layer: int) -> tuple[Any, np.ndarray]:
        node = [each for each in self.decoder._network.nodes if isinstance(each, Attention)][layer]
        pages: Any = sequence._snapshot.states[sequence._store.pools.index(node.pool)]
        return node.pool.caches[node.index], np.array(pages.slots(0, len(sequence)), np.int64)

    def adopt(self, cache: DynamicCache, lengths: list[int]) -> None:
        self.decoder._store.turns.take(self._adopt, cache, lengths)

    def _adopt(self, cache: DynamicCache, lengths: list[int]) -> None:
        for row, (sequence, length) in enumerate(zip(self.sequences, lengths, strict=True)):
            states = sequence._store.reserved(sequence._snapshot.states, 0, length)
            sequence._snapshot = Snapshot(array("i", [0] * length), length, states)
            for index, layer in enumerate(cache.layers):
                key, value = (
                    each[row, :, self.columns - length :].transpose(0, 1).detach().float()
                    for each in (layer.keys, layer.values)
                )
                target, slots = self._place(sequence, index)
                target.write(key, value, slots)


def can_hold(cache: Any, rows: int, shape: tuple[int, int, int]) -> bool:
    """Whether it is an ordinary cache that has all its tokens, and the same in every layer."""
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    if any(type(each) not in (*DENSE_LAYERS, PagedLayer) for each in cache.layers):
        return False
    count, heads, size = shape
    if not any(each.get_seq_length() for each in cache.layers):
        return len(cache.layers) in (0, count)
    wanted = rows, heads, cache.get_seq_length(), size
    held = (t for x in cache.layers for t in ([x] if type(x) is PagedLayer else [x.keys, x.values]))
    return len(cache.layers) == count and all(getattr(t, "shape", ()) == wanted for t in held)


class DecodedCache(DynamicCache):
    """It answers what `generate` asks without its layers, which are empty meanwhile."""

    held: Held

    @staticmethod
    def take(cache: DynamicCache, held: Held) -> None:
        cache.reset()
        cache.held, cache.__class__ = held, DecodedCache

    def give_back(self) -> None:
        held = self.held
        filled = DynamicCache()
        vars(filled).update(vars(self), layers=copy.deepcopy(vars(self)["layers"]))
        for layer in range(held.shape[0] if held.columns else 0):
            filled.update(*held.dense(layer), layer)
        del filled.held
        self.__class__, self.__dict__ = DynamicCache, vars(filled)

    @property
    def layers(self) -> list[Any]:
        self.give_back()
        return self.layers

    @layers.setter
    def layers(self, layers: list[Any]) -> None:
        self.give_back()
        self.layers = layers

    is_compileable = False
    is_croppable = is_initialized = True

    def __len__(self) -> int:
        return self.held.shape[0]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.held.columns

    def activate_past_recording(self, **options: Any) -> None:
        DynamicCache.activate_past_recording(_Layers(vars(self)["layers"]), **options)

    def reset(self) -> None:
        del self.held
        self.__class__ = DynamicCache

    def crop(self, tokens_to_remove: int) -> None:
        held, count = self.held, -int(tokens_to_remove)
        if not 0 <= count <= min(map(len, held.sequences), default=0):
            self.give_back()
            self.crop(tokens_to_remove)
            return
        for sequence in held.sequences:
            sequence.truncate(len(sequence) - count)
        held.columns -= count

    def batch_select_indices(self, indices: Any) -> None:
        sequences = self.held.sequences
        rows = torch.arange(len(sequences))[indices].tolist()
        self.held.sequences = [sequences[row].fork() for row in rows]

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.held.sequences)).repeat_interleave(repeats))

    def __deepcopy__(self, memo: dict[int, Any]) -> DecodedCache:
        twin = object.__new__(DecodedCache)
        memo[id(self.held.decoder)] = self.held.decoder  # and sequences copy by forking
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.give_back()
        return self.__reduce_ex__(protocol)


@dataclass
class _Layers:
    layers: list[Any]
