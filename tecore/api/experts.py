"""Mixtures of experts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tecore.api.layers import PICKLE_VERSION, Layer, check_version, layer_specs
from tecore.api.mixing import NAMES, Product, mix, stages
from tecore.api.paged import integer
from tecore.api.quantize import check_quantize, quantized_layer
from tecore.catalog.experts import ACTIVATIONS, ACTIVATIONS_OF_HALVES, GATES, MAX_EXPERTS
from tecore.catalog.spec import Spec
from tecore.runtime import arrays
from tecore.runtime.arrays import Array
from tecore.runtime.kernel import KernelInfo

Orders = Sequence[np.ndarray | None]  # for each layer: int32 [E·K], or None


def gate_of(act: str) -> str:
    if act not in GATES:
        raise ValueError(f"act is {act!r}; wanted one of {', '.join(GATES)}")
    return GATES[act]


def inner_ratio(act: str) -> int:
    """How many results of the first product make one input of the second: 2 if `act` is gated."""
    if act not in ACTIVATIONS:
        raise ValueError(f"act is {act!r}; wanted one of {', '.join(ACTIVATIONS)}")
    return 2 if act in GATES else 1


class Experts:
    """Each token's sum, over its experts e, of weight · (w2[e] · act(w13[e] · x + b13) + b2).

    `w13` is [E, 2I, H] and `w2` is [E, H, I]. The first I results of w13 are the gate, except with
    "swigluoai", where gate and up alternate. "relu2" has no gate, so its `w13` is [E, I, H].
    `quantize` is "int8", "int4" or "int8-grouped".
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
        check_quantize(quantize)
        up, down, biases = stacked(w13, w2, w13_bias, w2_bias, inner_ratio(act))
        layers = [
            quantized_layer(each.reshape(len(each) * each.shape[1], each.shape[2]), quantize, bias)
            for each, bias in zip((up, down), biases, strict=True)
        ]
        self._hold(layers, len(up), act)

    @classmethod
    def from_layers(
        cls, up: Layer, down: Layer, count: int, *, act: str = "silu", gate: Layer | None = None
    ) -> Experts:
        """From layers that hold `count` experts' rows one after another: [E·2I, H] and [E·H, I].

        They may be of any kind, such as `GroupedLinear.from_gguf` gives, and are not copied. A
        `gate` of another kind than `up` is given apart, and then each is [E·I, H].
        """
        layers = (
            {"up": up, "down": down} if gate is None else {"gate": gate, "up": up, "down": down}
        )
        for name, layer in layers.items():
            if not isinstance(layer, Layer) or layer._fusions:
                raise TypeError(f"{name} is {layer!r:.80}; wanted a tecore layer with no epilogue")
        if inner_ratio(act) == 1 and gate is not None:
            raise ValueError(f"act is {act!r}, which takes no gate")
        if not 0 < integer(count, "count") <= MAX_EXPERTS:
            raise ValueError(f"count is {count}; wanted 1 to {MAX_EXPERTS} experts")
        ratio = inner_ratio(act) if gate is None else 1
        found = up.out_features, down.out_features
        wanted = ratio * down.in_features, up.in_features
        if found != (count * wanted[0], count * wanted[1]):
            raise ValueError(
                f"up and down have {found[0]} and {found[1]} rows; wanted {count} times "
                f"{wanted[0]} ({'2I' if ratio == 2 else 'I'}) and {wanted[1]} (H)"
            )
        if gate is not None and (gate.out_features, gate.in_features) != (found[0], wanted[1]):
            raise ValueError(f"gate is {gate!r}; wanted {wanted[1]} -> {found[0]}, as up is")
        experts = cls.__new__(cls)
        experts._hold(list(layers.values()), int(count), act)
        return experts

    def _hold(self, layers: Sequence[Layer], count: int, act: str, orders: Orders = ()) -> None:
        """`layers` is up and down, or gate, up and down."""
        self._layers = [layer._fused() for layer in layers]
        self._up, self._down = self._layers[-2:]
        self._orders = list(orders) or [None] * len(layers)
        self.count, self.act = count, act
        self._found: dict[str, tuple[Product, Product]] = {}  # by the dtype of x

    def _order_columns(self, orders: Orders) -> None:
        """Give each expert of a grouped layer a column order of its own, as GPTQ's have."""
        self._hold(self._layers, self.count, self.act, orders)

    def __getstate__(self) -> dict[str, Any]:
        state = {"layers": tuple(self._layers), "count": self.count, "act": self.act}
        return {"version": PICKLE_VERSION, **state, "orders": self._orders}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        check_version(self, state)
        self._hold(state["layers"], state["count"], state["act"], state.get("orders", ()))

    @property
    def nbytes(self) -> int:
        orders = sum(order.nbytes for order in self._orders if order is not None)
        return sum(layer.nbytes for layer in self._layers) + orders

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
        sizes = self.count, self._up.in_features, inner_ratio(self.act) * self._down.in_features
        mix(result, x, topk_weights, topk_ids, self._products(dtype), sizes)
        return arrays.same_kind(x, result) if out is None else out

    def _products(self, dtype: str) -> tuple[Product, Product]:
        if dtype not in self._found:
            self._found[dtype] = self._find_products(dtype)
        return self._found[dtype]

    def _find_products(self, dtype: str) -> tuple[Product, Product]:
        def product(layer: Layer, spec: Spec, order: np.ndarray | None) -> Product:
            call, count = layer._weights.function(spec, **NAMES), self.count
            # A grouped layer's last argument is its order.
            fixed = layer._fixed if order is None else (*layer._fixed[:-1], order)
            return lambda out, rows, ids: call(out, rows, *fixed, ids, count)

        dtypes = [dtype] * (len(self._layers) - 1) + ["float32"]
        plain = [
            layer._weights.spec(layer._op(), each)
            for layer, each in zip(self._layers, dtypes, strict=True)
        ]
        *first, second = map(product, self._layers, _routed(plain, self.act), self._orders)
        return (first[0] if len(first) == 1 else _side_by_side(*first)), second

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
        """Plain kernel calls, for a Program, given room for each pair's float32 results: `inner`
        is [pairs, inner_ratio(act) · I], and `outer` is [pairs, H]."""
        stages(
            out, x, weights, ids, self._products(arrays.dtype_of(x, "x")), inner, outer, residual
        )


def _side_by_side(gate: Product, up: Product) -> Product:
    def both(out: Array, rows: Array, ids: Array) -> None:
        half = out.shape[1] // 2
        gate(out[:, :half], rows, ids)
        up(out[:, half:], rows, ids)

    return both


def _routed(plain: Sequence[Spec], act: str) -> list[Spec]:
    """The routed forms of the layers' products. The activation is the last one's prologue."""
    *first, second = (spec.of_op(f"routed_{spec.op}") for spec in plain)
    activations = ACTIVATIONS if len(first) == 1 else ACTIVATIONS_OF_HALVES
    return [*first, second.varied(prologue=activations[act])]


def expert_specs(
    up: str,
    down: str,
    dtype: str,
    up_shape: tuple[int, int],
    down_shape: tuple[int, int],
    act: str,
    gate: str = "",
) -> list[Spec]:
    """The kernels of plain routing, and of experts whose stacked weights have these formats and
    shapes. `gate` is the format of a gate that is held apart, with the shape of `up`."""
    inner_ratio(act)
    layers = [layer_specs(each, dtype, *up_shape) for each in (gate, up) if each]
    layers.append(layer_specs(down, "float32", *down_shape))
    products = _routed([specs[0] for specs in layers], act)
    packers = [spec for specs in layers for spec in specs[1:]]
    return [*products, *packers, Spec("route", dtype), Spec("combine_experts", dtype)]


def stacked(
    w13: Array, w2: Array, w13_bias: Array | None, w2_bias: Array | None, ratio: int = 2
) -> tuple[Array, Array, list[Array | None]]:
    """The weights, checked against each other, and their biases as vectors."""
    up, down = arrays.sliceable(w13, "w13"), arrays.sliceable(w2, "w2")
    first, second = tuple(up.shape), tuple(down.shape)
    if len(first) != 3 or first[1] % ratio or not 0 < first[0] <= MAX_EXPERTS:
        axes = "[E, 2I, H]" if ratio == 2 else "[E, I, H]"
        raise ValueError(f"w13 has shape {first}; wanted {axes}, with 1 to {MAX_EXPERTS} experts")
    if second != (wanted := (first[0], first[2], first[1] // ratio)):
        raise ValueError(f"w2 has shape {second}; wanted {wanted}, [E, H, I], to match w13")
    biases: list[Array | None] = []
    for name, given, shape in ("w13_bias", w13_bias, first[:2]), ("w2_bias", w2_bias, second[:2]):
        bias = None if given is None else arrays.sliceable(given, name)
        if bias is not None and bias.shape != shape:
            raise ValueError(f"{name} has shape {tuple(bias.shape)}; wanted {shape}")
        biases.append(None if bias is None else bias.reshape(-1))
    return up, down, biases
