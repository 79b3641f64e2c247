"""Mixtures of experts, and the routing that chooses among them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tecore.api import dispatch
from tecore.api.grouped import GroupedLinear
from tecore.api.layers import PICKLE_VERSION, Layer, Linear, QuantLinear, check_version, layer_specs
from tecore.api.mixing import NAMES, Product, mix, stages
from tecore.api.paged import integer
from tecore.catalog.experts import GATES, MAX_EXPERTS
from tecore.catalog.spec import Spec
from tecore.runtime import arrays
from tecore.runtime.arrays import Array
from tecore.runtime.kernel import KernelInfo

_ROUTE = dispatch.ByDtype("route", 2, "logits")
_LAYERS: dict[str | None, Callable[..., Layer]] = {
    None: partial(Linear, backend="te"),
    "int8": partial(QuantLinear, backend="te"),
    "int4": partial(GroupedLinear, bits=4),
    "int8-grouped": partial(GroupedLinear, bits=8),
}


def route(
    logits: Array,
    k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    *,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """The float32 weights and int32 ids of each token's `k` best experts, best first.

    `scoring` is "softmax" or "sigmoid". With `renormalize`, a token's weights add up to 1.
    Of experts with equal logits, the one with the lower id comes first.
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
    _ROUTE[getattr(logits, "dtype", None)](weights, ids, logits, scoring == "sigmoid", renormalize)
    return out or (arrays.same_kind(logits, weights), arrays.same_kind(logits, ids))


def gate_of(act: str) -> str:
    if act not in GATES:
        raise ValueError(f"act is {act!r}; wanted one of {', '.join(GATES)}")
    return GATES[act]


class Experts:
    """Each token's sum, over its experts e, of weight · (w2[e] · act(w13[e] · x + b13) + b2).

    `w13` is [E, 2I, H] and `w2` is [E, H, I]. The first I results of w13 are the gate, except with
    "swigluoai", where gate and up alternate. `quantize` is "int8", "int4" or "int8-grouped".
    """

    __module__ = "tecore"  # the name that pickles hold

    def __init__(
        self,
        w13: Array,
        w2: Array,
        w13_bias: Array | None = None,
        w2_bias: Array | None = None,
        *,
        act: str = "silu",
        quantize: str | None = None,
    ) -> None:
        if quantize not in _LAYERS:
            raise ValueError(f"quantize is {quantize!r}; wanted one of {list(_LAYERS)}")
        gate_of(act)
        up, down, biases = stacked(w13, w2, w13_bias, w2_bias)
        layers = (
            _LAYERS[quantize](each.reshape(len(each) * each.shape[1], each.shape[2]), bias=bias)
            for each, bias in zip((up, down), biases, strict=True)
        )
        self._hold(*layers, count=len(up), act=act)

    @classmethod
    def from_layers(cls, up: Layer, down: Layer, count: int, *, act: str = "silu") -> Experts:
        """From layers that hold `count` experts' rows one after another: [E·2I, H] and [E·H, I].

        They may be of any kind, such as `GroupedLinear.from_gguf` gives, and are not copied.
        """
        for name, layer in ("up", up), ("down", down):
            if not isinstance(layer, Layer) or layer._fusions:
                raise TypeError(f"{name} is {layer!r:.80}; wanted a tecore layer with no epilogue")
        gate_of(act)
        if not 0 < integer(count, "count") <= MAX_EXPERTS:
            raise ValueError(f"count is {count}; wanted 1 to {MAX_EXPERTS} experts")
        found, wanted = (up.out_features, down.out_features), (2 * down.in_features, up.in_features)
        if found != (count * wanted[0], count * wanted[1]):
            raise ValueError(
                f"up and down have {found[0]} and {found[1]} rows; wanted {count} times "
                f"{wanted[0]} (2I) and {wanted[1]} (H)"
            )
        experts = cls.__new__(cls)
        experts._hold(up, down, count=int(count), act=act)
        return experts

    def _hold(self, *layers: Layer, count: int, act: str) -> None:
        self._up, self._down = (layer._fused() for layer in layers)
        self.count, self.act = count, act
        self._found: dict[str, tuple[Product, Product]] = {}  # by the dtype of x

    def __getstate__(self) -> dict[str, Any]:
        layers = self._up, self._down
        return {"version": PICKLE_VERSION, "layers": layers, "count": self.count, "act": self.act}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        check_version(self, state)
        self._hold(*state["layers"], count=state["count"], act=state["act"])

    @property
    def nbytes(self) -> int:
        return self._up.nbytes + self._down.nbytes

    @property
    def info(self) -> KernelInfo:
        """Which micro-kernel multiplies by w13."""
        return self._up.info

    def __repr__(self) -> str:
        sizes = f"{self._up.in_features} -> {self._down.in_features}"
        return (
            f"<tecore.Experts {self.count} of {sizes}, {self.info.dtype}, {self.info.micro_kernel}>"
        )

    def __call__(
        self, x: Array, topk_weights: Array | None, topk_ids: Array, out: Array | None = None
    ) -> Array:
        """x and the result are [tokens, H]. Weights (float32, or None for 1) and ids (int32) are
        [tokens, k], as `route` returns them."""
        result = arrays.empty_like(x) if out is None else out
        dtype = arrays.float_dtype(arrays.dtype_of(x, "x"), "x")
        sizes = self.count, self._up.in_features, self._down.in_features
        mix(result, x, topk_weights, topk_ids, self._products(dtype), sizes)
        return arrays.same_kind(x, result) if out is None else out

    def _products(self, dtype: str) -> tuple[Product, Product]:
        if dtype not in self._found:
            self._found[dtype] = self._find_products(dtype)
        return self._found[dtype]

    def _find_products(self, dtype: str) -> tuple[Product, Product]:
        def product(layer: Layer, spec: Spec) -> Product:
            call, fixed, count = layer._weights.function(spec, **NAMES), layer._fixed, self.count
            return lambda out, rows, ids: call(out, rows, *fixed, ids, count)

        up, down = self._up, self._down
        specs = _routed(
            up._weights.spec(up._op(), dtype), down._weights.spec(down._op(), "float32"), self.act
        )
        return product(up, specs[0]), product(down, specs[1])

    def _run(
        self,
        out: Array,
        x: Array,
        weights: Array | None,
        ids: Array,
        inner: Array,
        outer: Array,
        residual: Array | None = None,
    ) -> None:
        """Three plain kernel calls, for a Program, given room for each pair's float32 results."""
        stages(
            out, x, weights, ids, self._products(arrays.dtype_of(x, "x")), inner, outer, residual
        )


def _routed(up: Spec, down: Spec, act: str) -> tuple[Spec, Spec]:
    gated = down.varied(prologue=gate_of(act))
    return up.of_op(f"routed_{up.op}"), gated.of_op(f"routed_{down.op}")


def expert_specs(
    up: str, down: str, dtype: str, up_shape: tuple[int, int], down_shape: tuple[int, int], act: str
) -> list[Spec]:
    """The kernels of routing and of experts whose stacked weights have these formats and shapes."""
    (first, *packs_up), (second, *packs_down) = (
        layer_specs(up, dtype, *up_shape),
        layer_specs(down, "float32", *down_shape),
    )
    others = (Spec(op, dtype) for op in ("route", "combine_experts"))
    return [*_routed(first, second, act), *packs_up, *packs_down, *others]


def stacked(
    w13: Array, w2: Array, w13_bias: Array | None, w2_bias: Array | None
) -> tuple[Array, Array, list[Array | None]]:
    """The weights, checked against each other, and their biases as vectors."""
    up, down = arrays.sliceable(w13, "w13"), arrays.sliceable(w2, "w2")
    first, second = tuple(up.shape), tuple(down.shape)
    if len(first) != 3 or first[1] % 2 or not 0 < first[0] <= MAX_EXPERTS:
        raise ValueError(
            f"w13 has shape {first}; wanted [E, 2I, H], with 1 to {MAX_EXPERTS} experts"
        )
    if second != (wanted := (first[0], first[2], first[1] // 2)):
        raise ValueError(f"w2 has shape {second}; wanted {wanted}, [E, H, I], to match w13")
    biases: list[Array | None] = []
    for name, given, shape in ("w13_bias", w13_bias, first[:2]), ("w2_bias", w2_bias, second[:2]):
        bias = None if given is None else arrays.sliceable(given, name)
        if bias is not None and bias.shape != shape:
            raise ValueError(f"{name} has shape {tuple(bias.shape)}; wanted {shape}")
        biases.append(None if bias is None else bias.reshape(-1))
    return up, down, biases
