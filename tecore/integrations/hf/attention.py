"""tecore's attention, registered with transformers under the name "tecore".

Only attention modules see that name. The model builds its usual masks, and its cache turns back
into a usual one, so any call that the kernels cannot take goes to torch's attention unchanged.
"""

from __future__ import annotations

import inspect
import sys
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface, Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tecore.catalog.spec import check_head_dim
from tecore.integrations.hf import masks, paging, scores
from tecore.integrations.hf.cache import are_paged, dense
from tecore.integrations.hf.dependencies import is_config, mentioned_in
from tecore.integrations.hf.direct import why_not_direct
from tecore.integrations.hf.overrides import override
from tecore.integrations.hf.store import DTYPES
from tecore.integrations.hf.verdicts import remembered
from tecore.integrations.hf.watch import Watch, shared_config
from tecore.integrations.report import Note

NAME = "tecore"
# "sdpa" is one function for all models, but each has an "eager" of its own. These are standard,
# and the tests compare each with its original.
STANDARD_EAGER = frozenset(
    f"{family}Attention"
    for family in "Llama Mistral Ministral Mixtral Qwen2 Qwen3 Qwen2Moe Qwen3Moe "
    "Gemma Gemma2 Gemma3 Phi3 SmolLM3 Granite Olmo2 GptOss".split()
)

_read_masks: Any = WeakIdKeyDictionary()  # so that a pass's layers share the work
# While a module that tecore attends for is running: its forward, and the cache that it was given.
_running: ContextVar[tuple[CachedForward, Any] | None] = ContextVar("running", default=None)


class ConfigView:
    """An attention module's config: the model's own, but for the name of its attention."""

    _OWN = "shared", "note"

    def __init__(self, shared: Any, note: Note) -> None:
        self.shared, self.note = shared, note

    @property
    def _attn_implementation(self) -> str:
        is_ours = not torch.compiler.is_compiling() and _running.get()
        return NAME if is_ours else self.shared._attn_implementation

    def __getattr__(self, name: str) -> Any:
        if name in self._OWN or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.shared, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._OWN:
            vars(self)[name] = value
        else:
            setattr(self.shared, name, value)


def _methods(kind: type) -> list[Any]:
    members = (each for base in kind.__mro__[:-2] for each in vars(base).values())
    return [inspect.unwrap(each) for each in members if inspect.isfunction(each)]


def is_attention(module: nn.Module) -> bool:
    """Whether it calls the attention function that its config names."""
    names = (each.__code__.co_names for each in _methods(type(module)))
    return any("ALL_ATTENTION_FUNCTIONS" in each for each in names)


def _why_not_standard(module: nn.Module, watch: Watch) -> str | None:
    """None if the function that its config names is known to compute standard attention."""
    kind, config = type(module), shared_config(module.config)
    theirs = config._attn_implementation
    is_listed = kind.__name__ in STANDARD_EAGER and kind.__module__.startswith("transformers.")
    is_known = theirs == "sdpa" or (theirs == "eager" and is_listed)
    # A module that looks for an implementation's name would not find it.
    if not is_known or any(theirs in mentioned_in(each.__code__) for each in _called_by(kind)):
        return f"{kind.__name__} is not known to compute standard attention under {theirs!r}"
    return watch.why_not_published()


def _called_by(kind: type) -> list[Any]:
    """A class's methods, and all the functions that those call."""
    found = _methods(kind)
    for function in found:  # which grows meanwhile
        named = map(function.__globals__.get, mentioned_in(function.__code__))
        found += {inspect.unwrap(each) for each in named if inspect.isfunction(each)} - {*found}
    return found


def swap(module: nn.Module, note: Note, kv_dtype: str) -> str | None:
    """Returns the reason if the module is left."""
    if not is_config(config := vars(module).get("config")):
        return f"{type(module).__name__} has no config"
    if reason := _why_not_standard(module, Watch([module])):
        return reason
    if isinstance(size := getattr(module, "head_dim", None), int) and (why := _why_not_size(size)):
        return why
    module.config = ConfigView(config, note)
    override(module, "forward", CachedForward(kv_dtype, note.about("cache")))
    return None


@dataclass(frozen=True)
class CachedForward:
    """An attention module's `forward`. It turns tecore's attention on, and lets that see the
    cache, to keep it packed."""

    kv_dtype: str
    note: Note

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            self.stays_in_float("torch.compile runs its attention")
            return type(module).forward(module, *args, **kwargs)
        if reason := remembered(module, _why_not_standard, children=False):
            self.note.owner(reason)
            self.stays_in_float(reason)
        cache = next((each for each in (*kwargs.values(), *args) if isinstance(each, Cache)), None)
        before = _running.set(None if reason else (self, cache))
        try:
            return type(module).forward(module, *args, **kwargs)
        finally:
            _running.reset(before)

    def stays_in_float(self, reason: str) -> None:
        if self.kv_dtype != "auto":
            self.note(f"it is not {self.kv_dtype}, since {reason}")


def _why_not_size(head_dim: int) -> str | None:
    try:
        check_head_dim(head_dim)
    except ValueError as error:
        return str(error)
    return None


def _attend(module: nn.Module, /, *args: Any, **options: Any) -> tuple[torch.Tensor, Any]:
    config = module.config
    eager = config.shared._attn_implementation == "eager"
    result = _on_tecore(module, eager, *args, **options)
    if not isinstance(result, str):
        return result, None
    config.note(result)
    if running := _running.get():
        running[0].stays_in_float("torch's attention read it")
    args = tuple(map(dense, args))
    if eager:
        return sys.modules[type(module).__module__].eager_attention_forward(
            module, *args, **options
        )
    return ALL_ATTENTION_FUNCTIONS["sdpa"](module, *args, **options)


def _on_tecore(
    module: nn.Module,
    eager: bool,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *others: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> torch.Tensor | str:
    """The result as [rows, queries, heads, head_dim], or else why torch must compute it."""
    bias = options.get("position_bias")
    if others or options.get("dropout") or (eager and bias is not None):
        return "it has dropout, or arguments of its own"
    if options.get("output_attentions", getattr(module.config, "output_attentions", False)):
        return "its weights were asked for"
    if not (is_paged := are_paged(key, value) and key.dtype == query.dtype):
        key, value = dense(key), dense(value)
    sinks = options.get("s_aux") if eager else None
    if reason := why_not_direct(query.dtype, query, bias, *() if is_paged else (key, value)):
        return reason
    if sinks is not None and (reason := why_not_direct(sinks.dtype, sinks)):
        return reason
    if query.dtype not in DTYPES or torch.is_autocast_enabled("cpu"):
        return "it runs in float64 or under autocast"
    if query.ndim != 4 or key.ndim != 4 or key.shape[:3] != value.shape[:-1] or not key.numel():
        return "its keys and values differ in shape"
    (rows, heads, queries, size), (key_rows, kv_heads, keys, key_size) = query.shape, key.shape
    if (rows, size) != (key_rows, key_size) or heads % kv_heads or not queries:
        return "its queries and keys differ in shape"
    if reason := _why_not_size(size) or _why_not_size(value.shape[3]):
        return reason
    shape = rows, heads, queries, keys
    if not all(_broadcasts(each, shape) for each in (attention_mask, bias) if each is not None):
        return (
            "its mask or its position bias has another shape than its scores, or needs a gradient"
        )
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    requests, terms = _requests(attention_mask, bias, shape, bool(causal) and not eager)
    if requests is None:
        return "a query sees no key, or there are more causal queries than keys"
    blocks = paging.found_in_layer(key, requests, terms is None) if is_paged else None
    blocks = blocks or _packed(module, dense(key), dense(value), requests)
    features = {"scale": scaling, "softcap": softcap or 0.0}
    features["sinks"] = None if sinks is None else sinks.float()
    return _attended(query, keys, blocks, requests, terms, features)


def _broadcasts(tensor: Any, shape: tuple[int, ...]) -> bool:
    if type(tensor) is not torch.Tensor or tensor.ndim != 4 or tensor.requires_grad:
        return False
    fits = all(length in (1, each) for length, each in zip(tensor.shape, shape, strict=True))
    return fits and tensor.shape[3] == shape[3] and tensor.dtype in (torch.bool, *DTYPES)


def _requests(
    mask: Any, bias: Any, shape: tuple[int, int, int, int], causal: bool
) -> tuple[masks.Requests | None, scores.Terms | None]:
    """What the kernels attend to, and the terms of their score function if they need one."""
    rows, _, queries, keys = shape
    if mask is None:
        requests = masks.unmasked(rows, queries, keys, causal and queries > 1)
        return requests, None if bias is None else scores.Terms(bias=bias)
    requests, terms, has_blind = _read(mask, (rows, queries, keys))
    if has_blind and (mask.is_floating_point() or bias is not None):
        return None, None
    if requests is not None and bias is None:
        return requests, None
    return masks.unmasked(rows, queries, keys, False), terms.plus(bias)


def _read(
    mask: torch.Tensor, shape: tuple[int, int, int]
) -> tuple[masks.Requests | None, scores.Terms, bool]:
    """The mask as requests if it can be, as terms, and whether some query sees no key."""
    copy, known, reading = _read_masks.get(mask, [None] * 3)
    if known != shape or not torch.equal(mask, copy):
        copy = mask.clone()
        allowed, bias = terms = scores.terms_of(copy)
        assert allowed is not None
        is_plain = bias is None and mask.shape[1] == 1
        requests = masks.masked(allowed[:, 0].expand(shape).numpy()) if is_plain else None
        reading = requests, terms, not allowed.numpy().any(3).all()
        _read_masks[mask] = copy, shape, reading
    return reading


def _attended(
    query: torch.Tensor,
    keys: int,
    blocks: paging.Blocks,
    requests: masks.Requests,
    terms: scores.Terms | None,
    features: dict[str, Any],
) -> torch.Tensor:
    (rows, heads, queries, _), (cache, lengths, table, window) = query.shape, blocks
    output = query.new_empty(rows, queries, heads, cache.value_dim)
    flat_query, flat_output = query.transpose(1, 2).flatten(0, 1), output.flatten(0, 1)
    # A score function's arrays serve all the requests of a call. With one, a row is a request.
    count = 1 if terms is not None and terms.differ_by_row else len(lengths)
    for first in range(0, len(lengths), count):
        own, starts = slice(first, first + count), requests.starts[first : first + count + 1]
        batch = starts - starts[0], lengths[own], table[own]
        plan = cache.plan(heads, *batch, causal=requests.causal[own], window=window)
        if terms is not None:
            features |= terms.arguments(first, (heads, queries, keys), lengths[first] - queries)
        tokens = slice(starts[0], starts[-1])
        cache.attend(flat_query[tokens], plan, **features, out=flat_output[tokens])
    if len(requests.blind):
        flat_output[requests.blind] = 0
    return output


def _packed(module: nn.Module, key: Any, value: Any, requests: masks.Requests) -> paging.Blocks:
    """If they are a layer of the model's cache, that keeps the result in their place."""
    forward, cache = _running.get() or (None, None)
    if forward and cache is not None:
        layer = getattr(cache, "self_attention_cache", cache), getattr(module, "layer_idx", None)
        if (reason := paging.why_not_kept(*layer, key, value)) is None:
            return paging.packed_into_layer(*layer, key, value, requests, forward.kv_dtype)
        forward.stays_in_float(reason)
    return paging.packed_for_one_call(key, value, requests)


AttentionInterface.register(NAME, _attend)
