"""Choosing each token's experts."""

from __future__ import annotations

from typing import Any

from tecore.api import dispatch
from tecore.api.paged import integer
from tecore.catalog.spec import Spec
from tecore.runtime import arrays
from tecore.runtime.arrays import Array

_KERNELS = {op: dispatch.ByDtype(op, 2, "logits") for op in ("route", "route_by_score")}


def route(
    logits: Array,
    k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    *,
    bias: Array | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_best: int = 1,
    scale: float = 1.0,
    expert_scales: Array | None = None,
    eps: float = 0.0,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """The float32 weights and int32 ids of each token's `k` best experts, best first.

    An expert's score is the "softmax" or "sigmoid" of its logit. Experts are ranked by score +
    `bias`, and of equal ones the lower id comes first. With `groups`, they are cut into that many
    runs; a run is ranked by the sum of its `group_best` (1 or 2) best, and only the `top_groups`
    best runs are chosen from.

    A weight is the score, without the bias. With `renormalize` it is divided by the sum of the
    chosen scores + `eps`. It is then multiplied by `scale`, and by its entry of `expert_scales`.
    Both arrays are float32 [experts].
    """
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"scoring is {scoring!r}; wanted 'softmax' or 'sigmoid'")
    *tokens, experts = arrays.shape_of(logits, "logits")
    if not 0 < integer(k, "k") <= experts:
        raise ValueError(f"k is {k}; wanted 1 to {experts}, the experts in logits")
    weights, ids = out or (
        arrays.empty(logits, (*tokens, k), each) for each in ("float32", "int32")
    )
    if (found := arrays.shape_of(ids, "out")[-1]) != k:
        raise ValueError(f"out has room for {found} experts; wanted k, {k}")
    op, more = _kernel_for(bias, groups, top_groups, group_best, scale, expert_scales, eps)
    kernel = _KERNELS[op][getattr(logits, "dtype", None)]
    kernel(weights, ids, logits, scoring == "sigmoid", renormalize, *more)
    return out or (arrays.same_kind(logits, weights), arrays.same_kind(logits, ids))


def route_spec(dtype: str, **keywords: Any) -> Spec:
    """The kernel that `route` calls, given its keywords from `bias` to `eps`. Of the two arrays,
    it matters only whether they are None."""
    return Spec(_kernel_for(**keywords)[0], dtype)


def _kernel_for(
    bias: Any = None,
    groups: int = 1,
    top_groups: int = 1,
    group_best: int = 1,
    scale: float = 1.0,
    expert_scales: Any = None,
    eps: float = 0.0,
) -> tuple[str, tuple[Any, ...]]:
    """The op, and its arguments after `renormalize`."""
    is_plain = (groups, top_groups, scale, eps) == (1, 1, 1, 0)
    if is_plain and bias is None and expert_scales is None:
        return "route", ()
    return "route_by_score", (bias, groups, top_groups, group_best, scale, expert_scales, eps)
