"""Layers that keep a state instead of keys."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tecore.catalog.convolution import MAX_WIDTH, check_width
from tecore.catalog.recurrent_ops import check_dims
from tecore.models.graph import Buffer, Value
from tecore.models.nodes.recurrent import Convolution, Recurrence
from tecore.models.scope.base import ModuleCalls
from tecore.models.symbols import Symbol, finite_number, own_floats, symbolic, whole_number


class RecurrentCalls(ModuleCalls):
    def causal_conv(
        self,
        name: str,
        x: Symbol,
        width: int,
        *,
        bias: bool = False,
        activation: str | None = None,
        gates: tuple[Symbol, Symbol] | None = None,
    ) -> Symbol:
        """A module's depthwise convolution over the last `width` tokens, and then any activation.

        x is multiplied by the first of `gates`, and the result by the second.
        """
        check_width(width := whole_number(width, "the convolution's width", MAX_WIDTH))
        channels, is_silu = symbolic(x).value.width, activation in ("silu", "swish")
        if gates and activation and not is_silu:
            raise ValueError(f"activation is {activation!r}; between gates, only silu is supported")
        weight = self.weight(f"{name}.weight", channels, 1, width)
        settings = {
            "weight": np.ascontiguousarray(weight[:, 0].T),
            "bias": self.weight(f"{name}.bias", channels) if bias else None,
            "silu": is_silu,
        }
        inputs = {"x": x.value}
        if gates:
            before, after = gates
            inputs |= _values(channels, before=before, after=after)
        y = self._add(Convolution(inputs, (Buffer(channels),), settings), x.shape)
        return self.activation(y, activation) if activation and not is_silu else y

    def decay_rates(self, heads: int) -> np.ndarray:
        """-exp(A_log) for each head. GGUF stores that itself, which a family names "A"."""
        return self.weight("A", heads) if self.has("A") else -np.exp(self.weight("A_log", heads))

    def gated_delta_rule(
        self,
        q: Symbol,
        k: Symbol,
        v: Symbol,
        a: Symbol,
        b: Symbol,
        rate: np.ndarray,
        bias: np.ndarray,
        *,
        norm: np.ndarray | None = None,
        eps: float | None = None,
        gate: Symbol | None = None,
        tiled: bool = False,
    ) -> Symbol:
        """As `tecore.gated_delta_rule`. `eps` is the norm's, by default `rms_norm_eps`."""
        node = _recurrence(
            "gated_delta_rule", q, k, v, gate, {"a": a, "b": b}, rate=rate, bias=bias
        )
        eps = self.config.rms_norm_eps if eps is None else finite_number(eps, "eps")
        node.settings |= {"epsilon": eps, "tiled": bool(tiled)}
        if norm is not None:
            node.settings["norm"] = own_floats(norm, "norm", v.shape[-1])
        return self._add(node, v.shape)

    def mamba2_scan(
        self,
        q: Symbol,
        k: Symbol,
        v: Symbol,
        a: Symbol,
        rate: np.ndarray,
        bias: np.ndarray,
        skip: np.ndarray,
        *,
        gate: Symbol | None = None,
        min_step: float = 0.0,
        max_step: float = math.inf,
    ) -> Symbol:
        """As `tecore.mamba2_scan`."""
        node = _recurrence("mamba2_scan", q, k, v, gate, {"a": a}, rate=rate, bias=bias, skip=skip)
        node.settings |= {"min_step": float(min_step), "max_step": float(max_step)}
        return self._add(node, v.shape)


def _values(width: int, **symbols: Any) -> dict[str, Value]:
    for name, each in symbols.items():
        if symbolic(each, name).value.width != width:
            raise ValueError(f"{name} has shape {each.shape}; wanted {width} values")
    return {name: each.value for name, each in symbols.items()}


def _recurrence(
    op: str,
    q: Symbol,
    k: Symbol,
    v: Symbol,
    gate: Symbol | None,
    of_each_head: dict[str, Symbol],
    **weights: np.ndarray,
) -> Recurrence:
    queries, keys, values = (
        symbolic(x, name).shape for x, name in zip((q, k, v), "qkv", strict=True)
    )
    if queries != keys or not len(keys) == len(values) == 2 or values[0] % keys[0]:
        raise ValueError(
            f"q, k and v have the shapes {queries}, {keys} and {values}; wanted (heads, size), the "
            "same for q and k, and for v a multiple of their heads"
        )
    check_dims(keys[1], values[1])
    inputs = {"query": q.value, "key": k.value, "value": v.value}
    inputs |= _values(values[0], **of_each_head)
    inputs |= {} if gate is None else _values(v.value.width, gate=gate)
    settings = {name: own_floats(each, name, values[0]) for name, each in weights.items()}
    return Recurrence(inputs, (Buffer(v.value.width),), settings, op, keys, values)
