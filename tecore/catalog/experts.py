"""A mixture of experts: routing, a linear layer whose rows choose their weights, and the sum."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tecore.catalog import all_ops, fp8, grouped, matmul
from tecore.catalog.elementary import at_most, exp, f32
from tecore.catalog.lazy import Expr, te
from tecore.catalog.op import Op, either
from tecore.catalog.sample import Array, Preparation, Sample, blank, normal, zeros
from tecore.catalog.spec import Spec
from tecore.formats.panels import BARE_MULTIPLE
from tecore.reference import experts as reference

MAX_EXPERTS = 1 << 16


def scores(logits: te.Tensor, peak: Expr, sigmoid: bool) -> te.Tensor:
    """Softmax's numerators, or sigmoids times `unit_score`, which keeps the largest near 1."""

    def score(j: Expr) -> Expr:
        if not sigmoid:
            return exp(logits[j] - peak)
        low = at_most(logits[j], 0.0)
        return exp(low - at_most(peak, 0.0)) / (exp(-te.abs(logits[j])) + 1.0)

    return te.compute(logits.shape, score, "scores")


def unit_score(peak: Expr) -> te.Tensor:
    return te.compute((), lambda: exp(-at_most(f32(peak), 0.0)), "unit")


def total(values: te.Tensor) -> te.Tensor:
    k = te.reduce_axis((0, values.shape[0]), "k")
    return te.compute((), lambda: te.sum(values[k], axis=k), "total")


def largest(values: te.Tensor) -> te.Tensor:
    k = te.reduce_axis((0, values.shape[0]), "k")
    return te.compute((), lambda: te.max(values[k], axis=k), "largest")


def weighted_sum(so_far: te.Tensor, result: te.Tensor, weight: Expr) -> te.Tensor:
    return te.compute(so_far.shape, lambda j: result[j] * weight + so_far[j], "weighted_sum")


def _route_sample(
    spec: Spec, tokens: int, experts: int = 60, sigmoid: bool = False, renormalize: bool = True
) -> Sample:
    logits, k = normal(0, (tokens, experts), spec.dtype, 2), min(experts, 6)
    outputs = {"weights": blank((tokens, k), np.float32), "ids": blank((tokens, k), np.int32)}
    arguments = {**outputs, "logits": logits, "sigmoid": sigmoid, "renormalize": renormalize}
    verify = partial(reference.check_routing, logits, sigmoid, renormalize)
    return Sample(f"{tokens}x{experts}", arguments, list(outputs), verify)


def _by_score_sample(spec: Spec, tokens: int, sigmoid: bool = False) -> Sample:
    logits, bias = normal(0, (tokens, 60), spec.dtype, 2), normal(1, (60,), "float32", 0.1)
    scales = np.linspace(0.5, 2, 60, dtype=np.float32)
    outputs = {"weights": blank((tokens, 6), np.float32), "ids": blank((tokens, 6), np.int32)}
    rule: dict[str, Any] = {"logits": logits, "sigmoid": sigmoid, "renormalize": sigmoid}
    rule |= {"bias": bias, "groups": 5, "top_groups": 2, "group_best": 1 + sigmoid}
    rule |= {"scale": 2.5, "expert_scales": scales, "eps": 1e-6}
    verify = partial(reference.check_routing_by_score, **rule)
    return Sample(f"{tokens}x60", {**outputs, **rule}, list(outputs), verify)


def _combine_sample(spec: Spec, tokens: int, hidden: int = 2048) -> Sample:
    results, weights = normal(0, (3 * tokens, hidden), "float32"), normal(1, (tokens, 3), "float32")
    arguments = {"out": blank((tokens, hidden), spec.dtype), "results": results, "weights": weights}
    expected = reference.combined(results, weights, spec.dtype)
    return Sample(f"{tokens}x{hidden}", arguments, ["out"], expected.check)


def _routed_sample(spec: Spec, tokens: int, experts: int = 7, *, plain: Op) -> Sample:
    """`plain` is the layer without routing. `n` counts the columns of all the experts."""
    assert plain.sample
    width, prologue = -(-spec["n"] // experts), spec.choice("prologue")
    k, bare = spec["k"], spec.choice("bare")
    if bare:
        k, width = (-(-size // BARE_MULTIPLE) * BARE_MULTIPLE for size in (k, width))
    sizes = (("k", k), ("n", experts * width))
    whole = plain.sample(
        replace(spec, op=plain.name, sizes=sizes).varied(prologue="", bare=""), tokens
    )
    assert whole.matrix
    x, matrix = whole.arguments["input"], whole.matrix
    if prologue:
        ratio = 2 if prologue in {*GATES.values(), *ACTIVATIONS_OF_HALVES.values()} else 1
        x = normal(0, (tokens, ratio * x.shape[1]), spec.dtype)
    ids = np.random.default_rng(0).integers(experts, size=2 * tokens).astype(np.int32)
    routing = {"input": x, "ids": ids, "experts": experts, "out": blank((len(ids), width), "f4")}

    def verify(got: Array) -> None:
        rows = reference.activated(x, prologue) if prologue else x
        reference.check_routed(got, rows.repeat(2, axis=0), matrix(), ids)

    steps = whole.steps
    if bare:
        weight = whole.arguments["weight"]
        packer = Spec("pack_experts", str(weight.dtype)).varied(bare=bare)
        steps = [
            Preparation(
                packer, lambda _: {"panels": zeros(weight.shape, weight.dtype)}, streamed=True
            )
        ]
    chosen = len(set(ids.tolist()))
    work: dict[str, Any] = {
        "flops": 2 * whole.flops // experts,
        "weight_bytes": whole.weight_bytes * chosen // experts,
    }
    arguments = {**whole.arguments, **routing}
    title, traffic = f"{tokens}x{k}x{width}, 2 of {experts}", work["weight_bytes"]
    return Sample(title, arguments, ["out"], verify, None, steps, traffic=traffic, **work)


# The row-wise op that each activation's name stands for.
GATES = {
    "silu": "silu_and_mul",
    "gelu": "gelu_and_mul",
    "gelu_tanh": "gelu_tanh_and_mul",
    "swigluoai": "swigluoai",
}
ACTIVATIONS = GATES | {"relu2": "squared_relu"}
# The same, where the gate is a product of its own and so cannot alternate with the up.
ACTIVATIONS_OF_HALVES = GATES | {"swigluoai": "swigluoai_halves"}


def _routed(plain: Op) -> Op:
    """The same form of layer, on the same packed weights. Its helpers make a whole mixture."""

    def helpers(spec: Spec) -> list[Spec]:
        if spec.choice("prologue"):
            return []
        held = spec.choice("weights") or spec.dtype * (
            spec.dtype != "float32" and not plain.arithmetic
        )
        wide = spec.of_op(spec.op, "float32").varied(weights=held)
        products = [spec, *(wide.varied(prologue=op) for op in ACTIVATIONS.values())]
        others = [Spec(op, spec.dtype) for op in ("route", "route_by_score", "combine_experts")]
        if plain.name == "linear":  # for the ops with vLLM's signatures
            products += [
                each.varied(bare="1")
                for each in (*products, Spec("pack_experts", held or spec.dtype))
            ]
        packers = plain.helpers(spec.of_op(plain.name))
        return [*products, *others, *(each for each in packers if not all_ops()[each.op].options)]

    return replace(
        plain,
        name=f"routed_{plain.name}",
        schedule="gemm.routed:linear",
        options={**plain.options, "bias": "float32"},
        helpers=helpers,
        sample=partial(_routed_sample, plain=plain),
        checks=[{"tokens": m, "n": 203, "k": 288} for m in (1, 150)],
        group="experts",
        aliases=(),
        in_model=Op.in_model,
        int8_form="",
    )


_PLAIN = {op.name: op for op in (*matmul.OPS, *grouped.OPS, *fp8.OPS)}
OPS = [
    *(_routed(_PLAIN[name]) for name in ("linear", "quant_linear", "grouped_linear", "fp8_linear")),
    Op(
        "route",
        "routing:route",
        sample=_route_sample,
        checks=either("sigmoid", either("renormalize", [{"tokens": 131}])),
        group="experts",
    ),
    Op(
        "route_by_score",
        "routing:route_by_score",
        sample=_by_score_sample,
        checks=either("sigmoid", [{"tokens": 131}]),
        group="experts",
    ),
    replace(
        _PLAIN["pack_weights"], name="pack_experts", schedule="gemm.packing:pack_bare", room=Op.room
    ),
    Op("combine_experts", "routing:combine", sample=_combine_sample),
]
