"""The ops of layers that keep a state. They write `out`, `states` and `journals` in place.

Request i has the rows from `starts[i]` to `starts[i + 1]`. Its row of `slots` names the state to
read and to write, the journal to read and to write, how many tokens that journal holds, and how
many of those and of the new ones to fold into the state.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tecore.api import dispatch
from tecore.catalog.convolution import check_width
from tecore.catalog.recurrent_ops import check_dims
from tecore.catalog.spec import Spec
from tecore.runtime import arrays
from tecore.runtime.arrays import Array


def _float_dtype(rows: Array, name: str) -> str:
    return arrays.float_dtype(arrays.dtype_of(rows, name), name)


def _recurrence(op: str, key: Array, value: Array) -> Callable[..., None]:
    key_dim, value_dim = arrays.shape_of(key, "key")[-1], arrays.shape_of(value, "value")[-1]
    check_dims(key_dim, value_dim)
    spec = Spec.of(op, _float_dtype(value, "value"), key_dim=key_dim, value_dim=value_dim)
    return dispatch.kernel(spec).caller()


def causal_conv(
    out: Array,
    x: Array,
    weight: Array,
    states: Array,
    starts: Array,
    slots: Array,
    *,
    journals: Array | None = None,
    bias: Array | None = None,
    silu: bool = False,
    before: Array | None = None,
    after: Array | None = None,
) -> None:
    """A depthwise convolution of each request's rows, by a `weight` of [width, channels].

    With both gates, it convolves `before` * x, and multiplies the result by `after`.
    """
    gates = () if before is None and after is None else (before, after)
    width = arrays.shape_of(weight, "weight")[0]
    check_width(width)
    spec = Spec.of("causal_conv", _float_dtype(x, "x"), width=width)
    kernel = dispatch.kernel(spec.varied(gates="gated" if gates else "")).caller()
    kernel(out, x, *gates, weight, bias, silu, states, journals, starts, slots)


def gated_delta_rule(
    out: Array,
    query: Array,
    key: Array,
    value: Array,
    a: Array,
    b: Array,
    rate: Array,
    bias: Array,
    states: Array,
    starts: Array,
    slots: Array,
    *,
    journals: Array | None = None,
    norm: Array | None = None,
    epsilon: float = 1e-6,
    gate: Array | None = None,
    tiled: bool = False,
) -> None:
    """S <- exp(rate softplus(a + bias)) S, S <- S + k (sigmoid(b) (v - S^T k))^T, out = S^T q.

    q and k are scaled to unit length first, and q by key_dim^-1/2. Each head's result may be
    RMS-normed with the weights `norm`, and then multiplied by SiLU of `gate`. Heads that share a
    key head are neighbours, unless they are `tiled`: then head j reads key head j mod key_heads.
    """
    kernel = _recurrence("gated_delta_rule", key, value)
    shared = out, query, key, value, a, rate, bias, gate, states, journals, starts, slots
    kernel(*shared, b, norm, epsilon, tiled)


def mamba2_scan(
    out: Array,
    query: Array,
    key: Array,
    value: Array,
    a: Array,
    rate: Array,
    bias: Array,
    skip: Array,
    states: Array,
    starts: Array,
    slots: Array,
    *,
    journals: Array | None = None,
    gate: Array | None = None,
    min_step: float = 0.0,
    max_step: float = math.inf,
) -> None:
    """With step = softplus(a + bias): S <- exp(rate step) S + k (step v)^T, out = S^T q + skip v.

    The paper calls query, key, value, rate and skip C, B, x, A and D. The result may be multiplied
    by SiLU of `gate`.
    """
    kernel = _recurrence("mamba2_scan", key, value)
    shared = out, query, key, value, a, rate, bias, gate, states, journals, starts, slots
    kernel(*shared, skip, min_step, max_step)
