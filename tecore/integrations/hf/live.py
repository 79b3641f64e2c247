"""A `Decoder` over a transformers model's own packed weights, and what it assumes of the model."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from tecore.api.experts import Experts
from tecore.api.layers import Layer
from tecore.integrations.hf.batch import Place
from tecore.integrations.hf.described import why_not_as_described
from tecore.integrations.hf.direct import has_hooks
from tecore.integrations.hf.fused import experts_of
from tecore.integrations.hf.store import Store
from tecore.integrations.hf.watch import Watch
from tecore.integrations.hf.weight import PackedWeight, is_whole
from tecore.models.checkpoints.declared import DeclaredCheckpoint
from tecore.models.checkpoints.live import LiveCheckpoint
from tecore.models.config import MAX_LENGTH
from tecore.models.decoder import Decoder, options_of
from tecore.models.family import REGISTERED
from tecore.models.graph import Node
from tecore.models.nodes.attention import Attention, Rotation
from tecore.models.states import store as states
from tecore.models.trace import Trace
from tecore.models.tracer import trace_model
from tecore.runtime.arrays import as_numpy

_ATTENTIONS = "sdpa", "eager", "flex_attention"
_OUTPUTS = "output_hidden_states", "output_attentions", "output_router_logits"
_HOOKS = "_forward_hooks", "_forward_pre_hooks"


class LiveDecoder(NamedTuple):
    decoder: Decoder
    places: dict[int, Place]  # by the number of each layer that stores keys and values


def why_no_decoder(model: nn.Module, watch: Watch) -> str | None:
    """None if the model computes what its config says, and that is what `Decoder` runs."""
    kind, config = type(model), model.config
    if not (kind.__name__.endswith("ForCausalLM") and kind.__module__.startswith("transformers.")):
        return f"{kind.__name__} is not one of transformers' causal language models"
    try:
        trace = trace_model(DeclaredCheckpoint(config.to_dict(), sizes_only=True))
    except ValueError as error:
        return str(error)
    if (family := REGISTERED.get(config.model_type)) and not family.is_built_in:
        return f"the family {config.model_type!r} is not tecore's own, so it may differ"
    if reason := _why_not_cacheable(trace):
        return reason
    if config._attn_implementation not in _ATTENTIONS:
        return f"its attention is the function registered as {config._attn_implementation!r}"
    if not getattr(config, "is_causal", True):
        return "its attention is not causal"
    return watch.why_not_published() or why_not_as_described(model, watch)


def _why_not_cacheable(trace: Trace) -> str | None:
    """None if what the step keeps for a sequence can stand for transformers' cache."""
    for node in trace.nodes:
        if isinstance(node, Rotation) and node.rotary.long_after:
            return "its angles change with the length"
        is_plain = type(node) is Attention and not node.latent
        if type(node).attach is not Node.attach and not is_plain:
            return "its layers keep a state or a latent row, which transformers' cache must hold"
    return None


def live_decoder(model: nn.Module, watch: Watch, kv_dtype: str) -> LiveDecoder | str:
    """Or else the reason why there is none."""
    try:
        if reason := why_no_decoder(model, watch):
            return reason
        trace = trace_model(LiveCheckpoint(model.config.to_dict(), _Parts(model)))
        _take_frequencies(model, trace)
        storing = [x for x in trace.nodes if isinstance(x, Attention) and x.source is None]
        options = options_of(model.dtype if kv_dtype == "auto" else kv_dtype)
        # transformers may crop or read any column, so windows keep all their tokens.
        decoder = Decoder._of(trace, options, states.Store(history=MAX_LENGTH))
    except (TypeError, ValueError) as error:
        return str(error)
    pools = decoder._store.pools
    places = {
        trace.layers[node]: Place(node.pool, pools.index(node.pool), node.index, model.dtype)
        for node in storing
    }
    return LiveDecoder(decoder, places)


def _take_frequencies(model: nn.Module, trace: Trace) -> None:
    """Turn by the model's own, which converting it to 16 bits has rounded."""
    buffers = {name.rpartition(".")[2]: each for name, each in model.named_buffers()}
    kinds = getattr(model.config, "layer_types", None)
    for node in trace.nodes:
        if isinstance(node, Rotation):
            own = f"{kinds[trace.layers[node]]}_inv_freq" if kinds else ""
            frequencies = buffers.get(own, buffers.get("inv_freq"))
            if frequencies is None or len(frequencies) != len(node.rotary.frequencies):
                raise ValueError("its rotary embedding is not as its config describes it")
            node.rotary = dataclasses.replace(node.rotary, frequencies=tuple(frequencies.tolist()))


class _Parts:
    def __init__(self, model: nn.Module) -> None:
        self._modules = dict(model.named_modules(remove_duplicate=False))

    def _module(self, name: str) -> Any:
        if name not in self._modules:
            raise ValueError(f"it has no module {name}")
        return self._modules[name]

    def linear(self, name: str) -> Layer:
        module = self._module(name)
        if not is_whole(module.weight) or (layer := module.weight._store.settled()) is None:
            raise ValueError(f"{name} is not packed")
        return layer if getattr(module, "bias", None) is None else layer._fused(bias=module.bias)

    def experts(self, name: str) -> Experts:
        return experts_of(self._module(name))

    def tensor(self, name: str) -> np.ndarray:
        owner, _, attribute = name.rpartition(".")
        return as_numpy(getattr(self._module(owner), attribute, None), name)


class Assumptions:
    """All that a Decoder copied from a model, or assumed of it."""

    def __init__(self, model: nn.Module) -> None:
        modules, parameters = list(model.modules()), dict(model.named_parameters())
        # A Decoder copies vectors and biases, and there is none if a matrix is not packed.
        copied = [x for name, x in parameters.items() if x.ndim == 1 or name.endswith("bias")]
        self.watch = Watch(modules, copied)
        self._wants_more = any(getattr(model.config, name, False) for name in _OUTPUTS)
        self._inner = modules[1:]
        self._states = [vars(module) for module in modules]
        self._hooks = [each[name] for each in self._states[1:] for name in _HOOKS]
        self._packed = [each for each in parameters.values() if isinstance(each, PackedWeight)]
        self._layers = [each._store.settled() for each in self._packed]
        self._changes = Store.changes

    def is_stale(self) -> bool:
        return self.watch.is_stale() or self._has_other_layers()

    def _has_other_layers(self) -> bool:
        if (changes := Store.changes) == self._changes:
            return False
        if [each._store.settled() for each in self._packed] != self._layers:
            return True
        self._changes = changes
        return False

    def why_modules_must_run(self) -> str | None:
        """Reasons that leave the Decoder as it is."""
        if self._wants_more:
            return "its config asks for more outputs than logits"
        if any(map(dict.get, self._states, itertools.repeat("training"))):
            return "a module is in training mode"
        if any(map(has_hooks, self._inner if any(self._hooks) else self._inner[:1])):
            return "a module has hooks"
        return None
