"""`Decoder`'s step beneath a transformers model's own `forward`, over the same packed weights."""

from __future__ import annotations

import copy
import itertools
import operator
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
from tecore.integrations.hf.direct import has_hooks
from tecore.integrations.hf.experts import gate_kind
from tecore.integrations.hf.fused import experts_of
from tecore.integrations.hf.overrides import Override
from tecore.integrations.hf.store import Store
from tecore.integrations.hf.weight import PackedWeight, is_whole
from tecore.integrations.report import Note
from tecore.models.checkpoints.declared import DeclaredCheckpoint
from tecore.models.checkpoints.live import LiveCheckpoint
from tecore.models.config import MAX_LENGTH
from tecore.models.decoder import Decoder, options_of
from tecore.models.network import Network
from tecore.models.states.store import Store as States
from tecore.models.tracer import trace_model
from tecore.runtime.arrays import as_numpy

_CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
_CACHE_NAMES = "cache", "past_key_values"
_TAKEN = {"input_ids", "attention_mask", "position_ids", "use_cache", "logits_to_keep"}
_OUTPUTS = "hidden_states", "attentions", "router_logits"
_HOOKS = "_forward_hooks", "_forward_pre_hooks"
_TABLES = "_modules", "_parameters", "_buffers"
_UNUSED_NUMBERS = "padding_idx", "vocab_size", "warnings_issued", "generation_config"
_TAKEN |= {"return_dict", *_CACHE_NAMES}


def why_not(model: nn.Module) -> str | None:
    """Whether the model is what its config says, and that is what `Decoder` runs."""
    kind, config = type(model), model.config
    if not (kind.__name__.endswith("ForCausalLM") and kind.__module__.startswith("transformers.")):
        return f"{kind.__name__} is not one of transformers' causal language models"
    try:
        network = Network(trace_model(DeclaredCheckpoint(config.to_dict(), sizes_only=True)))
    except ValueError as error:
        return str(error)
    experts = (each for each in model.modules() if type(each).__name__.endswith("Experts"))
    if not all(isinstance(each.forward, Override) or gate_kind(each) for each in experts):
        return "its experts stay in torch"
    if network.long_after or not getattr(config, "is_causal", True):
        return "its attention is not causal, or its angles change with the length"
    with torch.device("meta"):
        described = dict(kind(copy.deepcopy(config)).named_modules())
    present = dict(model.named_modules())
    for name in {**described, **present}:
        if not _is_as_described(present.get(name), described.get(name)):
            return f"{name or 'the model'} is not as its config describes it"
    return None


def _numbers(module: nn.Module) -> dict[str, Any]:
    """Such as a scale, a window or an epsilon. Linear layers have none but their shapes."""
    held = () if isinstance(module, nn.Linear | nn.Embedding) else vars(module).items()
    plain = int, float, type(None)
    ours = {name: each for name, each in held if type(each) in plain and name[0] != "_"}
    return {name: each for name, each in ours.items() if name not in _UNUSED_NUMBERS}


def _is_as_described(module: Any, described: Any) -> bool:
    if type(module) is not type(described):
        return False
    if any(vars(module).get(name) != each for name, each in _numbers(described).items()):
        return False
    if not type(module).__name__.endswith("RotaryEmbedding"):
        return True
    # Loosely, since converting a model rounds them.
    pairs = zip(module.buffers(), type(module)(module.config).buffers(), strict=False)
    return all(a.is_cpu and torch.allclose(a.float(), b, rtol=0.01, atol=1e-7) for a, b in pairs)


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


class _Snapshot:
    """All that a Decoder copied from a model, or assumed of it.

    It is checked before every step, when the weights have pushed it out of the CPU's caches. So
    the checks are flat lists and loops that run in C.
    """

    def __init__(self, model: nn.Module) -> None:
        self._config = copy.deepcopy(vars(model.config))
        self._modules = list(model.modules())[1:]
        self._states = [vars(module) for module in self._modules]
        tables = [model._modules, *(each[name] for each in self._states for name in _TABLES)]
        self._tables = [each.values() for each in tables if each]
        self._members = list(itertools.chain.from_iterable(self._tables))
        self._hooks = [each[name] for each in self._states for name in _HOOKS]
        numbers = [(vars(m), name, x) for m in self._modules for name, x in _numbers(m).items()]
        self._holders, self._names, self._numbers = map(list, zip(*numbers, strict=True))
        self._packed = [each for each in model.parameters() if isinstance(each, PackedWeight)]
        self._layers = [each._store.settled() for each in self._packed]
        self._changes = Store.changes
        self._vectors = [each for name, each in model.named_parameters() if _is_small(name, each)]
        self._addresses = [each.data_ptr() for each in self._vectors]
        self._views: list[Any] = [_bytes(each.detach()) for each in self._vectors]
        self._values = b"".join(self._views)

    def is_stale(self, model: nn.Module) -> bool:
        members = list(itertools.chain.from_iterable(self._tables))
        return (
            len(members) != len(self._members)
            or any(map(operator.is_not, members, self._members))
            or list(map(dict.get, self._holders, self._names)) != self._numbers
            or self._has_other_layers()
            or list(map(torch.Tensor.data_ptr, self._vectors)) != self._addresses
            or b"".join(self._views) != self._values
            or self._config != vars(model.config)
        )

    def _has_other_layers(self) -> bool:
        if (changes := Store.changes) == self._changes:
            return False
        if [each._store.settled() for each in self._packed] != self._layers:
            return True
        self._changes = changes
        return False

    def is_watched(self) -> bool:
        """Whether something expects the modules to be called."""
        forwards = map(dict.get, self._states, itertools.repeat("forward"))
        if not {type(None), Override}.issuperset(map(type, forwards)):
            return True
        return any(map(has_hooks, self._modules if any(self._hooks) else self._modules[:1]))


def _is_small(name: str, parameter: torch.Tensor) -> bool:
    """A Decoder copies vectors and biases, and there is none if a matrix is not packed."""
    is_copied = parameter.ndim == 1 or name.endswith("bias")
    return type(parameter) is nn.Parameter and is_copied and parameter.is_cpu


def _bytes(tensor: torch.Tensor) -> np.ndarray:
    return as_numpy(tensor.contiguous(), "a parameter").view(np.uint8)


def _decoder_of(model: nn.Module, kv_dtype: str) -> Decoder | str:
    stored = model.dtype if kv_dtype == "auto" else kv_dtype
    try:
        if reason := why_not(model):
            return reason
        trace = trace_model(LiveCheckpoint(model.config.to_dict(), _Parts(model)))
        return Decoder._of(trace, options_of(stored), States(history=MAX_LENGTH))
    except (TypeError, ValueError) as error:
        return str(error)


class DecoderForward:
    """A causal language model's `forward`. Calls that the step cannot answer go to its modules."""

    def __init__(self, note: Note, kv_dtype: str = "auto") -> None:
        self._note, self._kv_dtype, self._lock = note, kv_dtype, threading.Lock()
        self._snapshot: _Snapshot | None = None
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
            if self._snapshot is None or self._snapshot.is_stale(model):
                self._decoder, self._snapshot = _decoder_of(model, self._kv_dtype), _Snapshot(model)
            return "a module has hooks" if self._snapshot.is_watched() else self._decoder

    def _decoded(self, model: nn.Module, given: Mapping[str, Any]) -> Any:
        config = model.config
        ids: Any = given.get("input_ids")
        if extra := [
            name for name, each in given.items() if name not in _TAKEN and each is not False
        ]:
            return f"it was given {extra[0]}"
        if any(getattr(config, f"output_{name}", False) for name in _OUTPUTS):
            return "its config asks for more outputs than logits"
        if torch.is_grad_enabled() or model.training or torch.is_autocast_enabled("cpu"):
            return "autograd, training or autocast is on"
        if torch._C._is_tracing() or torch._C._are_functorch_transforms_active():
            return "it is being traced or transformed"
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
    sizes = decoder._network.config
    shape = sizes.num_hidden_layers, sizes.num_key_value_heads, sizes.head_dim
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
