"""The gated delta rule and Mamba-2's scan, for one head. Products are `blocked_product`.

Both take each token as S <- decay S + k u^T, and give S^T q. They differ in the update u: the
delta rule's is strength (v - decay S^T k), and Mamba-2's is step v.

S is not brought up to date for each token. With the tokens j that it lacks, it stands for
`shrink` S + sum(remaining[j] k[j] u[j]^T), where `remaining` is a product of the later decays.
Products stay within [0, 1], where differences of summed logarithms would cancel or overflow.
"""

from __future__ import annotations

from tecore.catalog.elementary import at_least, at_most, f32, polynomial
from tecore.catalog.functions import exp, sigmoid
from tecore.catalog.lazy import Expr, te, tirx

UNIT_EPSILON = 1e-6  # under the root, where a query or a key is scaled to unit length
# A smaller factor becomes 0, so that no product of two is a denormal, which some CPUs are slow at.
_LEAST_DECAY = 2.0**-60
# log((1 + s) / (1 - s)) / s in s², for s <= 1/3: 2e-08
_LOG_SERIES = [2 / odd for odd in range(1, 15, 2)]


def _flushed(decay: Expr) -> Expr:
    return tirx.Select(decay < _LEAST_DECAY, f32(0.0), decay)


def _softplus(x: Expr) -> Expr:
    small = exp(te.abs(x) * -1.0)
    s = small / (small + 2.0)
    return s * polynomial(s * s, _LOG_SERIES) + at_least(x, 0.0)


def time_steps(a: te.Tensor, bias: Expr) -> te.Tensor:
    return te.compute(a.shape, lambda t: _softplus(f32(a[t]) + bias), "steps")


def limited(steps: te.Tensor, low: Expr, high: Expr) -> te.Tensor:
    return te.compute(steps.shape, lambda t: at_most(at_least(steps[t], low), high), "limited")


def decays(steps: te.Tensor, rate: Expr) -> te.Tensor:
    return te.compute(steps.shape, lambda t: _flushed(exp(steps[t] * rate)), "decays")


def strengths(b: te.Tensor) -> te.Tensor:
    return te.compute(b.shape, lambda t: sigmoid(f32(b[t])), "strengths")


def unit_length(x: te.Tensor, length: float) -> te.Tensor:
    """The row, scaled to this length."""
    k = te.reduce_axis((0, x.shape[0]), "k")
    squares = te.compute((), lambda: te.sum(f32(x[k]) * f32(x[k]), axis=k), "squares")
    factor = te.compute((), lambda: length / te.sqrt(squares() + UNIT_EPSILON), "factor")
    return te.compute(x.shape, lambda d: f32(x[d]) * factor(), "unit")


def decayed(
    remaining: te.Tensor, shrink: Expr, decay: Expr, newest: Expr
) -> tuple[te.Tensor, te.Tensor]:
    """What remains of each update, and of S, once the token `newest` has come."""

    def share(j: Expr) -> Expr:
        is_earlier = j.astype("int32") < newest.astype("int32")
        return tirx.Select(is_earlier, _flushed(remaining[j] * decay), f32(1.0))

    return (
        te.compute(remaining.shape, share, "remaining"),
        te.compute((), lambda: _flushed(shrink * decay), "shrink"),
    )


def coefficients(scores: te.Tensor, remaining: te.Tensor, factor: Expr) -> te.Tensor:
    """What each update is multiplied by, given its key's product with a query or a later key."""
    return te.compute(scores.shape, lambda j: scores[j] * remaining[j] * factor, "coefficients")


def combined(x: te.Tensor, factor: Expr, y: te.Tensor, y_factor: Expr) -> te.Tensor:
    return te.compute(x.shape, lambda d: f32(x[d]) * factor + f32(y[d]) * y_factor, "combined")


def scaled(x: te.Tensor, factor: Expr) -> te.Tensor:
    return te.compute(x.shape, lambda d: f32(x[d]) * factor, "scaled")
