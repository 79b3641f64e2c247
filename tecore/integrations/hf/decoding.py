"""`Decoder`'s step beneath a transformers model's own `forward`, over the same packed weights."""

from __future__ import annotations

import dataclasses
import itertools
import threading
from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from tecore.integrations.hf import generating
from tecore.integrations.hf.batch import Batch, Place, Row
from tecore.integrations.hf.cache import can_be_paged, paged_layer
from tecore.integrations.hf.direct import why_ops_are_watched
from tecore.integrations.hf.live import Assumptions, LiveDecoder, live_decoder
from tecore.integrations.report import Note
from tecore.models.decoder import Decoder
from tecore.models.sequence import Sequence
from tecore.models.states.store import Snapshot

_CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
_CACHE_NAMES = "cache", "past_key_values"
_TAKEN = {"input_ids", "attention_mask", "position_ids", "use_cache", "logits_to_keep"}
_TAKEN |= {"return_dict", *_CACHE_NAMES}


class DecoderForward:
    """A causal language model's `forward`. Calls that the step cannot answer go to its modules."""

    def __init__(self, note: Note, kv_dtype: str = "auto") -> None:
        self._note, self._kv_dtype, self._lock = note, kv_dtype, threading.Lock()
        self._assumed: Assumptions | None = None
        self._decoder: LiveDecoder | str = ""  # or why there is none

    @property
    def is_built(self) -> bool:
        return isinstance(self._decoder, LiveDecoder)

    def __reduce__(self) -> Any:
        return DecoderForward, (self._note, self._kv_dtype)

    def __call__(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            given = {name: each for name, each in kwargs.items() if each is not None}
            if len(args) > ("input_ids" not in given):
                result = "it was called with several positional arguments"
            else:
                result = self._decoded(model, given | dict(zip(["input_ids"], args, strict=False)))
            if not isinstance(result, str):
                return result
            self._note(f"module by module, since {result}")
        return type(model).forward(model, *args, **kwargs)

    def decoder(self, model: nn.Module) -> LiveDecoder | str:
        """One that has the model's present weights, or the reason why there is none."""
        checked = generating.checked.get()
        if checked and model in checked:
            return self._decoder
        with self._lock:
            if self._assumed is None or self._assumed.is_stale():
                assumed = Assumptions(model)
                self._decoder = live_decoder(model, assumed.watch, self._kv_dtype)
                self._assumed = assumed
            found = self._assumed.why_modules_must_run() or self._decoder
        if checked is not None and isinstance(found, LiveDecoder):
            checked.add(model)
        return found

    def _decoded(self, model: nn.Module, given: Mapping[str, Any]) -> Any:
        ids: Any = given.get("input_ids")
        for name in given.keys() - _TAKEN:
            if given[name] is not False or not name.startswith("output_"):
                return f"it was given {name}"
        if torch.is_grad_enabled() or model.training or torch.is_autocast_enabled("cpu"):
            return "autograd, training or autocast is on"
        if reason := why_ops_are_watched():
            return reason
        if type(ids) is not torch.Tensor or ids.ndim != 2 or not ids.numel():
            return "its input is not a batch of token ids"
        (rows, new), wanted = ids.shape, given.get("logits_to_keep", 0)
        cache = next((given[name] for name in _CACHE_NAMES if name in given), None)
        before = cache.get_seq_length() if isinstance(cache, DynamicCache) else 0
        lengths = _lengths(given, rows, before, new)
        if lengths is None or type(wanted) is not int or wanted < 0:
            return "it has padding on the right, or a mask or positions of its own"
        wanted = min(wanted or new, new)
        if min(lengths) < wanted:
            return "the logits of padding were asked for"
        if isinstance(live := self.decoder(model), str):
            return live
        keeps = cache is not None or given.get("use_cache", model.config.use_cache)
        cache = DynamicCache(config=model.config) if cache is None else cache
        earlier = [max(length - new, 0) for length in lengths]
        tokens = [row[-length:] for row, length in zip(ids.tolist(), lengths, strict=True)]
        try:
            batch = _batch_of(cache, live, earlier)
            logits, after = _extend(live.decoder, batch, tokens, new, wanted)
        except (TypeError, ValueError) as error:
            return str(error)
        _hand_over(cache, live.places, after)
        logits = logits.to(next(iter(live.places.values())).dtype)
        output = CausalLMOutputWithPast(logits=logits, **{_CACHE: cache if keeps else None})
        return output if given.get("return_dict", model.config.return_dict) else output.to_tuple()


def _lengths(given: Mapping[str, Any], rows: int, before: int, new: int) -> list[int] | None:
    """Each row's tokens, old and new, if all its padding is on the left and takes no positions."""
    mask, positions, columns = given.get("attention_mask"), given.get("position_ids"), before + new
    if mask is not None and (type(mask) is not torch.Tensor or mask.shape != (rows, columns)):
        return None
    lengths = [columns] * rows
    if mask is not None and 0 in (kept := mask.bool().numpy().tobytes()):
        by_row = [kept[at : at + columns].lstrip(b"\0") for at in range(0, len(kept), columns)]
        if any(0 in each for each in by_row):
            return None
        lengths = list(map(len, by_row))
    if positions is None:
        return lengths if min(lengths) == columns else None
    if type(positions) is not torch.Tensor or positions.shape not in ((rows, new), (1, new)):
        return None
    for length, row in zip(lengths, itertools.cycle(positions.tolist())):
        first = max(length - new, 0)
        if row[new - (length - first) :] != list(range(first, length)):
            return None
    return lengths


def _batch_of(cache: Any, live: LiveDecoder, lengths: list[int]) -> Batch:
    """The cache's rows, with that many tokens each. Raises ValueError if they cannot be had."""
    if type(cache) is not DynamicCache or cache.offloading or "update" in vars(cache):
        raise ValueError(f"it was given a {type(cache).__name__} that Decoder cannot take over")
    store, count = live.decoder._store, len(cache.layers)
    layers = {number: cache.layers[number] for number in live.places if number < count}
    is_whole = len(layers) == len(live.places)
    batch, *others = {getattr(each, "batch", None) for each in layers.values()} or [None]
    is_shared = is_whole and not others
    if (
        is_shared
        and batch
        and batch.store is store
        and [row.length for row in batch.rows] == lengths
    ):
        return batch
    columns = cache.get_seq_length()
    if not is_whole and (columns or cache.layer_class_to_replicate is None):
        raise ValueError("its cache has too few layers")
    for number, layer in layers.items():
        if not _fits(layer, live.places[number], len(lengths), columns):
            raise ValueError(f"layer {number} of its cache is not one that Decoder can take over")
    kept = np.arange(columns) >= columns - np.array(lengths)[:, None]
    return store.turns.take(_adopted, live, layers if columns else {}, kept)


def _fits(layer: Any, place: Place, rows: int, columns: int) -> bool:
    """Whether it is an ordinary layer that holds every key which the step would attend to."""
    if not can_be_paged(layer) or layer.get_seq_length() != columns:
        return False
    if (window := getattr(layer, "sliding_window", None)) not in (None, place.pool.window):
        return False
    if not columns:
        return True
    cache, held = place.cache, layer.keys.shape[-2]
    shapes = [(rows, cache.num_kv_heads, held, each) for each in (cache.head_dim, cache.value_dim)]
    least = min(columns, window - 1) if window else columns
    return [layer.keys.shape, layer.values.shape] == shapes and least <= held <= columns


def _adopted(live: LiveDecoder, layers: Mapping[int, Any], kept: np.ndarray) -> Batch:
    batch = Batch.reserved(live.decoder._store, kept)
    for number, layer in layers.items():
        batch.write(live.places[number], layer.keys.detach().float(), layer.values.detach().float())
    held = min((layer.keys.shape[2] for layer in layers.values()), default=0)
    return dataclasses.replace(batch, start=batch.columns - held)


def _extend(
    decoder: Decoder, batch: Batch, tokens: list[list[int]], columns: int, wanted: int
) -> tuple[torch.Tensor, Batch]:
    """The logits of each row's last `wanted` tokens, and the batch with `columns` more."""
    # Nothing is ever computed again, so the earlier tokens' ids do not matter.
    snapshots = (Snapshot(array("i", [0]) * n, n, states) for n, states, _ in batch.rows)
    sequences = [Sequence(batch.store, each) for each in snapshots]
    logits = decoder.extend(sequences, tokens, last=wanted)
    after = batch.extended([Row(len(each), each._snapshot.states) for each in sequences], columns)
    if any(len(row) < columns for row in tokens):
        padding = np.array([after.columns - row.length for row in after.rows])
        after = dataclasses.replace(after, kept=np.arange(padding.max()) >= padding[:, None])
    return torch.from_numpy(logits.reshape(len(tokens), wanted, -1)), after


def _hand_over(cache: DynamicCache, places: Mapping[int, Place], batch: Batch) -> None:
    layers = cache.layers
    layers += (cache.layer_class_to_replicate() for _ in range(len(layers), max(places) + 1))
    for number, place in places.items():
        if getattr(layer := layers[number], "batch", None) and layer.place is place:
            layer.batch = batch
        else:
            paged_layer(layers, number).hold(batch, place, is_alone=False)
