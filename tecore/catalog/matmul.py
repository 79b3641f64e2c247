"""The product that every GEMM reduces to, and the epilogues of the linear layers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tecore import reference
from tecore.catalog.elementary import f32
from tecore.catalog.lazy import Expr, te, tirx
from tecore.catalog.op import Op, Settings, Use
from tecore.catalog.sample import Array, Preparation, Sample, blank, normal, some, zeros
from tecore.catalog.spec import MAX_FEATURES, MAX_INT8_DEPTH, Spec
from tecore.formats.panels import Panels
from tecore.reference.bounds import F32_EPS, rounded_once, wide

# The types that are a float32's top bits. FP8 weights may be widened to 12 of them, in a uint16.
_SHIFTS = {"bfloat16": 16, "uint16": 20}


def _widen(raw: Expr, dtype: str) -> Expr:
    """The float32 value of stored bits."""
    if dtype in _SHIFTS:
        shift = tirx.const(_SHIFTS[dtype], "uint32")
        return tirx.reinterpret("float32", raw.astype("uint32") << shift)
    return f32(tirx.reinterpret(dtype, raw.asobject() if hasattr(raw, "asobject") else raw))


def multiply_operands(a: Expr, a_dtype: str, b: Expr, b_dtype: str) -> Expr:
    if b_dtype in ("int8", "uint8"):
        return a.astype("int32") * b.astype("int32")
    return _widen(a, a_dtype) * _widen(b, b_dtype)


def blocked_product(a: te.Tensor, a_dtype: str, b: te.Tensor, b_dtype: str) -> te.Tensor:
    """A times B transposed, with every axis cut into blocks of one instruction's size.

    A is [row block, step, row, k]. B is [column block, step, column // ways, column % ways, k].
    """
    row_blocks, steps, rows, depth = a.shape
    column_blocks, _, per_way, ways, _ = b.shape
    s, k = te.reduce_axis((0, steps), "step"), te.reduce_axis((0, depth), "k")

    def product(m: Expr, n: Expr, i: Expr, w: Expr, j: Expr) -> Expr:
        return te.sum(multiply_operands(a[m, s, i, k], a_dtype, b[n, s, j, w, k], b_dtype), [s, k])

    return te.compute((row_blocks, column_blocks, rows, ways, per_way), product, "product")


def unsigned(q: te.Tensor) -> te.Tensor:
    """int8 plus 128, for instructions that take one side unsigned."""
    sign = tirx.const(128, "uint8")
    return te.compute(
        q.shape, lambda j: tirx.reinterpret("uint8", q[j].asobject()) ^ sign, "plus128"
    )


def add_bias(y: te.Tensor, bias: te.Tensor) -> te.Tensor:
    return te.compute(y.shape, lambda n: y[n] + f32(bias[n]), "biased")


def column_sum(weights: te.Tensor) -> te.Tensor:
    """Exact in float32, as K is below 2^17."""
    k = te.reduce_axis((0, weights.shape[0]), "k")
    return te.compute((), lambda: te.sum(f32(weights[k]), axis=k), "column_sum")


def dequantise(
    acc: te.Tensor,
    weight_scale: te.Tensor,
    column_sum: te.Tensor,
    azp_adj: te.Tensor,
    scale: Expr,
    exact_azp: Expr,
    other_azp: Expr,
) -> te.Tensor:
    """One row of an int8 product as float32.

    The row's zero point is exact_azp + other_azp. The first part is taken off in int32, where
    nothing cancels; the second is whatever could overflow there.
    """

    def value(n: Expr) -> Expr:
        centred = f32(acc[n] - column_sum[n] * exact_azp)
        return (centred * weight_scale[n] - azp_adj[n] * other_azp) * scale

    return te.compute(acc.shape, value, "dequantised")


def check_features(n: int, k: int, dtype: str = "", name: str = "weight") -> None:
    deepest = MAX_INT8_DEPTH if dtype == "int8" else MAX_FEATURES
    if n > MAX_FEATURES or k > deepest:
        raise ValueError(
            f"{name} has N = {n} and K = {k}; "
            f"the limits{f' for {dtype}' if dtype else ''} are {MAX_FEATURES} and {deepest}"
        )


@lru_cache(maxsize=1)  # a model's may take a gigabyte, and serve every token count
def _weights(n: int, k: int, dtype: str) -> Array:
    return normal(1, (n, k), dtype, 40 if dtype == "int8" else 0.03)


def _sample(
    spec: Spec, tokens: int, symmetric: bool = True, biased: bool = False, *, form: str
) -> Sample:
    n, k, int8 = spec["n"], spec["k"], form != "linear"
    held = "int8" if int8 else spec.choice("weights") or spec.dtype
    check_features(n, k, held)
    x, out = normal(0, (tokens, k), spec.dtype), blank((tokens, n), spec.dtype)
    weight = _weights(n, k, held)
    bias = normal(2, (n,), spec.dtype) if biased else None
    scale = np.linspace(5e-4, 1e-3, n, dtype=np.float32)
    arguments: dict[str, Any] = {
        "out": out,
        "input": x,
        "weight": weight,
        "bias": bias,
        "symmetric": symmetric,
    }
    if int8:
        arguments["weight_scale"] = scale
    if form == "scaled_mm":
        q = reference.dynamic_quant(x, symmetric)
        arguments |= {"input": q.levels.values, "a_scales": q.scale, "azp": q.azp, "per_token": 1}

    def room(layout: Mapping[str, Any]) -> dict[str, Array]:
        panels = zeros((Panels.of(layout).nbytes(n, k),), np.uint8)
        return {"panels": panels, **({"columns": zeros((4, n), np.float32)} if int8 else {})}

    def verify(got: Array) -> None:
        rows, columns = some(tokens), some(n, 256)
        a, b, c = x[rows], weight[columns], None if bias is None else bias[columns]
        if int8:
            expected = reference.quant_linear(a, b, scale[columns], c, symmetric=symmetric)
        else:
            expected = reference.linear(a, b, c)
            if held != spec.dtype:  # an instruction for 16-bit weights may round x likewise
                slack = 2.0**-8 * np.abs(wide(a)) @ np.abs(wide(b)).T
                expected = replace(expected, bound=expected.bound + slack)
        expected.check(got[np.ix_(rows, columns)])

    def public(tecore: Any, backend: str) -> Callable[[], Any]:
        if held != spec.dtype and not int8:
            return partial(tecore.Linear(weight, None, "te")._fused(bias=bias), x, out=out)
        if not int8:
            return partial(tecore.Linear(weight, bias, backend), x, out=out)
        layer = tecore.QuantLinear(weight, scale, bias, backend, symmetric=symmetric)
        if form == "scaled_mm":
            given = tecore.Quantized(arguments["input"], q.scale, q.azp, spec.dtype)
            return partial(layer, given, out=out)
        return partial(layer, x, out=out)

    packing = Preparation(
        _packer(spec, int8), room, {"weight": weight, "bias": None}, streamed=True
    )
    work: dict[str, Any] = {"flops": 2 * tokens * n * k, "weight_bytes": weight.nbytes}
    work["matrix"] = lambda: wide(weight) * (scale[:, None] if int8 else 1)
    return Sample(f"{tokens}x{k}x{n}", arguments, ["out"], verify, public, [packing], **work)


def _packed_room(spec: Spec, layout: Settings, lengths: Settings) -> Settings:
    return {"panels": Panels.of(layout).nbytes(lengths["n"], lengths["k"])}


def _packer(spec: Spec, int8: bool) -> Spec:
    return Spec(
        "pack_weights", "int8" if int8 else spec.choice("weights") or spec.dtype, spec.sizes
    )


def _on_each_backend(spec: Spec, op: str) -> list[Spec]:
    """Only tecore's own kernels take a prologue, or weights of another float type than x."""
    own_only = spec.choice("prologue") or spec.choice("weights")
    return [spec.of_op(name) for name in ([op] if own_only else [op, f"onednn_{op}"])]


def _float_helpers(spec: Spec) -> list[Spec]:
    return [*_on_each_backend(spec, "linear"), _packer(spec, False)]


def _int8_helpers(spec: Spec) -> list[Spec]:
    products = ["quant_linear"] if spec.choice("prologue") else ["quant_linear", "scaled_mm"]
    kernels = (each for op in products for each in _on_each_backend(spec, op))
    return [*kernels, _packer(spec, True), Spec("dynamic_quant", spec.dtype)]


def linear_uses(model: Any) -> list[Use]:
    return [
        Use({"n": n, "k": k}, name, model.calls[name] / model.num_layers * (name != "lm_head"))
        for name, (n, k) in model.linears.items()
    ]


MATMUL_CHECKS = [
    {"tokens": m, "n": 203, "k": 301, "symmetric": not extras, "biased": extras}
    for m, extras in ((1, False), (7, True), (67, False), (67, True))
]


class _Matmul(Op):
    """Its record is its weights' dtype's, which the variant `weights` gives if x has another."""

    def tuned(self, spec: Spec) -> Spec:
        return super().tuned(spec.of_op(spec.op, spec.choice("weights")))


def _rows_sample(spec: Spec, tokens: int) -> Sample:
    n, k, held = spec["n"], spec["k"], spec.choice("weights") or spec.dtype
    packing = _sample(spec, 1, form="quant_linear" if held == "int8" else "linear")
    weight, scale = packing.arguments["weight"], packing.arguments.get("weight_scale", np.ones(n))
    indices = some(n, max(tokens, 2)).astype(np.int64)
    arguments = {
        **packing.arguments,
        "out": blank((len(indices), k), spec.dtype),
        "indices": indices,
    }

    def verify(got: Array) -> None:
        exact = wide(weight[indices]) * scale[indices, None]
        rounded_once(exact, F32_EPS * np.abs(exact), got.dtype).check(got)

    return Sample(f"{len(indices)}x{k}", arguments, ["out"], verify, steps=packing.steps)


_gemm = partial(_Matmul, space="gemm.plain:SPACE", sizes={"n": 0, "k": 0}, record="matmul")


def _product(name: str, form: str, backend: str = "te", **more: Any) -> Op:
    """`form` is "linear"; "quant_linear", which also quantises x; or "scaled_mm", given int8."""
    return _gemm(
        name,
        "gemm.driver:linear" if backend == "te" else "gemm.onednn:linear",
        options={"form": form},
        helpers=_float_helpers if form == "linear" else _int8_helpers,
        backend=backend,
        arithmetic="" if form == "linear" else "int8",
        sample=partial(_sample, form=form),
        checks=MATMUL_CHECKS,
        **more,
    )


_offered = partial(_product, group="matmul", in_model=linear_uses)
OPS = [
    _gemm("pack_weights", "gemm.packing:pack_weights", room=_packed_room),
    _gemm(
        "weight_rows",
        "gemm.lookup:plain_rows",
        helpers=lambda spec: [_packer(spec, False)],
        sample=_rows_sample,
        checks=[{"tokens": 37, "n": 203, "k": 301}],
    ),
    _offered("linear", "linear", aliases=["matmul"], int8_form="quant_linear"),
    _offered("quant_linear", "quant_linear", w8a8=True),
    _product("scaled_mm", "scaled_mm"),
    _product("onednn_linear", "linear", "onednn"),
    _product("onednn_quant_linear", "quant_linear", "onednn"),
    _product("onednn_scaled_mm", "scaled_mm", "onednn"),
]
