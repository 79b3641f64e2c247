"""`Decoder`'s step beneath a transformers model's own `forward`, over the same packed weights."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from tecore.api.experts import Experts
from tecore.api.layers import Layer
from tecore.integrations.hf.cache import DecodedCache, Held, can_hold
from tecore.integrations.hf.described import why_not_as_described
from tecore.integrations.hf.direct import has_hooks, why_ops_are_watched
from tecore.integrations.hf.fused import experts_of
from tecore.integrations.hf.snapshot import Snapshot
from tecore.integrations.hf.store import Store
from tecore.integrations.hf.weight import PackedWeight, is_whole
from tecore.integrations.report import Note
from tecore.models.architecture import read_architecture
from tecore.models.decoder import Decoder
from tecore.runtime.arrays import as_numpy

_CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
_CACHE_NAMES = "cache", "past_key_values"
_TAKEN = {"input_ids", "attention_mask", "position_ids", "use_cache", "logits_to_keep"}
_OUTPUTS = "hidden_states", "attentions", "router_logits"
_HOOKS = "_forward_hooks", "_forward_pre_hooks"
_TAKEN |= {"return_dict", *_CACHE_NAMES}
_ATTENTIONS = "sdpa", "eager", "flex_attention"


def why_not(model: nn.Module, snapshot: Snapshot) -> str | None:
    """None if the model computes what its config says, and that is what `Decoder` runs."""
    kind, config = type(model), model.config
    if not (kind.__name__.endswith("ForCausalLM") and kind.__module__.startswith("transformers.")):
        return f"{kind.__name__} is not one of transformers' causal language models"
    try:
        architecture = read_architecture(config.to_dict())
    except ValueError as error:
        return str(error)
    if config._attn_implementation not in _ATTENTIONS:
        return f"its attention is the function registered as {config._attn_implementation!r}"
    if architecture.long_after or not getattr(config, "is_causal", True):
        return "its attention is not causal, or its angles change with the length"
    return snapshot.why_not_published() or why_not_as_described(model, snapshot)


class _Parts:
    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def linear(self, name: str) -> Layer:
        module = self._model.get_submodule(name)
        if not is_whole(module.weight) or (layer := module.weight._store.settled()) is None:
            raise ValueError(f"{name} is not packed")
        return layer if getattr(module, "bias", None) is None else layer._fused(bias=module.bias)

    def experts(self, name: str) -> Experts:
        return experts_of(self._model.get_submodule(name))

    def tensor(self, name: str) -> np.ndarray:
        return as_numpy(self._model.get_parameter(name), name)


class _Assumptions:
    """All that a Decoder copied from a model, or assumed of it."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        # A Decoder copies vectors and biases, and there is none if a matrix is not packed.
        named = model.named_parameters()
        copied = [each for name, each in named if each.ndim == 1 or name.endswith("bias")]
        self.snapshot = Snapshot(modules, copied)
        self._inner = modules[1:]
        self._states = [vars(module) for module in modules]
        self._hooks = [each[name] for each in self._states[1:] for name in _HOOKS]
        self._packed = [each for each in model.parameters() if isinstance(each, PackedWeight)]
        self._layers = [each._store.settled() for each in self._packed]
        self._changes = Store.changes

    def is_stale(self) -> bool:
        return self.snapshot.is_stale() or self._has_other_layers()

    def _has_other_layers(self) -> bool:
        if (changes := Store.changes) == self._changes:
            return False
        if [each._store.settled() for each in self._packed] != self._layers:
            return True
        self._changes = changes
        return False

    def why_modules_must_run(self) -> str | None:
        """Reasons that come and go, and are worth no new Decoder."""
        if any(map(dict.get, self._states, itertools.repeat("training"))):
            return "a module is in training mode"
        if any(map(has_hooks, self._inner if any(self._hooks) else self._inner[:1])):
            return "a module has hooks"
        return None


def _decoder_of(model: nn.Module, snapshot: Snapshot, kv_dtype: str) -> Decoder | str:
    stored = model.dtype if kv_dtype == "auto" else kv_dtype
    try:
        config, parts = model.config.to_dict(), _Parts(model)
        return why_not(model, snapshot) or Decoder._from_parts(config, parts, stored, False)
    except (TypeError, ValueError) as error:
        return str(error)


class DecoderForward:
    """A causal language model's `forward`. Calls that the step cannot answer go to its modules."""

    def __init__(self, note: Note, kv_dtype: str = "auto") -> None:
        self._note, self._kv_dtype, self._lock = note, kv_dtype, threading.Lock()
        self._assumed: _Assumptions | None = None
        self._decoder: Decoder | str = ""  # or why there is none

    @property
    def is_built(self) -> bool:
        return isinstance(self._decoder, Decoder)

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
        for name in _CACHE_NAMES:
            if isinstance(kwargs.get(name), DecodedCache):
                _give_back(kwargs[name])
        return type(model).forward(model, *args, **kwargs)

    def decoder(self, model: nn.Module) -> Decoder | str:
        """One that has the model's present weights, or the reason why there is none."""
        with self._lock:
            if self._assumed is None or self._assumed.is_stale():
                assumed = _Assumptions(model)
                self._decoder = _decoder_of(model, assumed.snapshot, self._kv_dtype)
                self._assumed = assumed
            return self._assumed.why_modules_must_run() or self._decoder

    def _decoded(self, model: nn.Module, given: Mapping[str, Any]) -> Any:
        config = model.config
        ids: Any = given.get("input_ids")
        for name in given.keys() - _TAKEN:
            if given[name] is not False or not name.startswith("output_"):
                return f"it was given {name}"
        if any(getattr(config, f"output_{name}", False) for name in _OUTPUTS):
            return "its config asks for more outputs than logits"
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
        if isinstance(decoder := self.decoder(model), str):
            return decoder
        if cache is None:
            cache = DynamicCache(config=config)
        earlier = [max(length - new, 0) for length in lengths]
        if (held := _held(cache, decoder, earlier, model.dtype)) is None:
            return f"it was given a {type(cache).__name__} that Decoder cannot take over"
        tokens = [row[-length:] for row, length in zip(ids.tolist(), lengths, strict=True)]
        try:
            logits = _extend(held, tokens, wanted)
        except (TypeError, ValueError) as error:
            return str(error)
        held.columns += new
        if type(cache) is DynamicCache:
            DecodedCache.take(cache, held)
        keeps = given.get("use_cache", config.use_cache) or not given.keys().isdisjoint(
            _CACHE_NAMES
        )
        output = CausalLMOutputWithPast(logits=logits, **{_CACHE: cache if keeps else None})
        return output if given.get("return_dict", config.return_dict) else output.to_tuple()


_give_back = torch.compiler.disable(DecodedCache.give_back)


def _lengths(given: Mapping[str, Any], rows: int, before: int, new: int) -> list[int] | None:
    """Each row's tokens, old and new, if all its padding is on the left and takes no positions."""
    mask, positions, columns = given.get("attention_mask"), given.get("position_ids"), before + new
    if mask is None:
        lengths = np.full(rows, columns)
    elif type(mask) is not torch.Tensor or mask.shape != (rows, columns):
        return None
    else:
        kept = mask.bool().numpy()
        lengths = kept.sum(1)
        if (kept[:, 1:] < kept[:, :-1]).any():
            return None
    if positions is None:
        return lengths.tolist() if lengths.min() == columns else None
    if type(positions) is not torch.Tensor or positions.shape not in ((rows, new), (1, new)):
        return None
    counted = lengths[:, None] + np.arange(-new, 0)
    return lengths.tolist() if ((positions.numpy() == counted) | (counted < 0)).all() else None


def _held(cache: Any, decoder: Decoder, lengths: list[int], dtype: torch.dtype) -> Held | None:
    """The cache's rows as sequences of those lengths."""
    if type(cache) is DecodedCache:
        if cache.held.decoder is decoder and list(map(len, cache.held.sequences)) == lengths:
            return cache.held
        cache.give_back()
    sizes = decoder._network.architecture.shape
    shape = sizes.num_layers, sizes.num_kv_heads, sizes.head_dim
    if not can_hold(cache, len(lengths), shape):
        return None
    held = Held(
        decoder, [decoder.sequence() for _ in lengths], cache.get_seq_length(), shape, dtype
    )
    if held.columns:
        held.adopt(cache, lengths)
    return held


def _extend(held: Held, tokens: list[list[int]], wanted: int) -> torch.Tensor:
    """The logits of each row's last `wanted` tokens."""
    logits = held.decoder.extend(held.sequences, tokens, all_logits=wanted > 1)
    if wanted > 1 and len(logits) > wanted * len(tokens):
        ends = np.cumsum([len(row) for row in tokens])
        logits = logits[ends[:, None] + np.arange(-wanted, 0)]
    return torch.from_numpy(logits).view(len(tokens), wanted, -1).to(held.dtype)
