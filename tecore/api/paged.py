"""The kernels of paged attention for one dtype, format and head size, which share a layout."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tecore.api import dispatch
from tecore.catalog.paged import family
from tecore.catalog.scoring import TracedScore, parameter_name
from tecore.catalog.spec import Spec
from tecore.formats.kv import ALIASES, KV_FORMATS, KVFormat
from tecore.runtime import arrays
from tecore.runtime.abi import PlanHeader, PlanRequest
from tecore.runtime.arrays import Array

_KEPT_SCORES = 64  # a function whose reads cannot be watched is traced anew at each call


def integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; wanted an integer") from None


def split_sinks(sinks: Array | None) -> tuple[Array | None, Array | None]:
    """The kernel has one parameter for float32 sinks and one for bfloat16."""
    if sinks is not None and arrays.dtype_name(getattr(sinks, "dtype", "")) == "bfloat16":
        return None, sinks
    return sinks, None


def kv_format(kv_dtype: Any, dtype: str) -> KVFormat:
    names = {"auto": dtype, **{name: name for name in KV_FORMATS}, **ALIASES}
    if (name := arrays.dtype_name(kv_dtype)) not in names:
        raise ValueError(f"kv_dtype is {kv_dtype!r}; wanted one of {', '.join(names)}")
    return KV_FORMATS[names[name]]


def specs(
    dtype: str,
    head_dim: int,
    kv_dtype: Any = "auto",
    deterministic: bool = False,
    *,
    value_dim: int | None = None,
    latent: bool = False,
    value_norm: bool = False,
    keys_as_values: bool = False,
) -> list[Spec]:
    """Every kernel that a `KVCache` can call. The last two options are those of `write_qkv`."""
    variant = {"kv": kv_format(kv_dtype, dtype).name, "order": "fixed" if deterministic else ""}
    value_dim = head_dim if value_dim is None else value_dim
    if latent or value_dim != head_dim:
        variant["latent" if latent else "values"] = str(value_dim)
    variant |= _value_variant(value_norm, keys_as_values)
    return family(Spec.of("attention", dtype, head_dim=head_dim).varied(**variant))


def _value_variant(value_norm: bool, keys_as_values: bool) -> dict[str, str]:
    return {"value_norm": "rms" * bool(value_norm), "value_source": "keys" * bool(keys_as_values)}


class PagedKernels:
    """Those of some `specs`. `names` renames arguments in errors."""

    def __init__(self, specs: Iterable[Spec], names: dict[str, str]) -> None:
        self._specs, self._names = {spec.op: spec for spec in specs}, names
        self.attention = dispatch.kernel(self._specs["attention"])
        self.attend = self.attention.caller(**names)
        self._scored: dict[TracedScore, Callable[..., None]] = {}
        self._qkv_writers: dict[tuple[bool, bool], Callable[..., None]] = {}

    def _beside(self, op: str, **variant: str) -> Callable[..., None]:
        spec = self._specs[op].varied(**variant)
        return dispatch.kernel(spec, self.attention).caller(**self._names)

    def attend_with(self, score: TracedScore) -> Callable[..., None]:
        if score not in self._scored:
            if len(self._scored) >= _KEPT_SCORES:
                self._scored.clear()
            kernel = dispatch.kernel(score.within(self._specs["attention"]), self.attention)
            names = {parameter_name(each.name): each.name for each in score.arguments}
            self._scored[score] = kernel.caller(**self._names, **names)
        return self._scored[score]

    @functools.cached_property
    def write(self) -> Callable[..., None]:
        return self._beside("cache_write")

    def qkv_writer(self, value_norm: bool, keys_as_values: bool) -> Callable[..., None]:
        key = value_norm, keys_as_values
        if key not in self._qkv_writers:
            self._qkv_writers[key] = self._beside("qkv_write", **_value_variant(*key))
        return self._qkv_writers[key]

    @functools.cached_property
    def write_latent(self) -> Callable[..., None]:
        return self._beside("qkv_write")

    @functools.cached_property
    def copy(self) -> Callable[..., None]:
        return dispatch.kernel(self._specs["cache_copy"].hinted()).caller()

    @functools.cached_property
    def _plan(self) -> Callable[..., None]:
        return self._beside("attention_plan")

    def plan(self, query_start_loc: Array, seq_lens: Array, *rest: Any) -> np.ndarray:
        """`rest` is the remainder of the plan kernel's parameters."""
        requests = arrays.shape_of(seq_lens, "seq_lens")[0]
        words = np.empty(len(PlanHeader) + requests * len(PlanRequest), np.int32)
        self._plan(words, query_start_loc, seq_lens, *rest)
        return words
