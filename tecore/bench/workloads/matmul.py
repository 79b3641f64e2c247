"""The workload of a linear layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import tecore
from tecore import reference
from tecore.bench.workloads.base import Call, Inputs, Workload, in_turn
from tecore.bench.workloads.data import itemsize, normal, sample, zeros
from tecore.reference.bounds import Array, Expected

MAX_COPIES = 1024  # tiny weights would otherwise take longer to set up than to time


@dataclass(frozen=True)
class Matmul(Workload):
    m: int
    n: int
    k: int
    # "linear"; "quant_linear", which also quantises x; or "scaled_mm", which is given it in int8
    form: str = "linear"
    symmetric: bool = True
    bias: bool = False
    backend: Any = "auto"
    # Calls take turns on this many bytes of weights. In decoding, no layer's are still in a cache.
    cold_bytes: int = 0
    label: str = ""

    @property
    def op(self) -> str:
        return self.form

    @property
    def name(self) -> str:
        cold = "cold" if self.cold_bytes else ""
        return " ".join(filter(None, [self.op, self.label, f"{self.m}x{self.k}x{self.n}", cold]))

    @property
    def int8(self) -> bool:
        return self.form != "linear"

    @property
    def arithmetic(self) -> str:
        return "int8" if self.int8 else self.dtype

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def nbytes(self) -> int:
        size = itemsize(self.dtype)
        x_size = 1 if self.form == "scaled_mm" else size
        return self._weight_bytes + self.m * (self.k * x_size + self.n * size)

    @property
    def copies(self) -> int:
        return min(max(1, -(-self.cold_bytes // self._weight_bytes)), MAX_COPIES)

    @property
    def _weight_bytes(self) -> int:
        return self.n * self.k * (1 if self.int8 else itemsize(self.dtype))

    def inputs(self) -> Inputs:
        inputs = {"x": normal(0, (self.m, self.k), self.dtype)}
        if self.int8:
            inputs["weight"] = normal(1, (self.n, self.k), np.int8, 40)
            inputs["weight_scale"] = np.linspace(5e-4, 1e-3, self.n, dtype=np.float32)
        else:
            inputs["weight"] = normal(1, (self.n, self.k), self.dtype, 0.03)
        if self.bias:
            inputs["bias"] = normal(2, (self.n,), self.dtype)
        return inputs

    def bind(self, inputs: Inputs) -> Call:
        x: Any = inputs["x"]
        if self.form == "scaled_mm":
            formula = reference.dynamic_quant(x, self.symmetric)
            x = tecore.Quantized(formula.levels.values, formula.scale, formula.azp, self.dtype)
        layers = [self._layer(inputs) for _ in range(self.copies)]
        out = zeros((self.m, self.n), self.dtype)
        run = in_turn([partial(layer, x, out=out) for layer in layers])
        return Call(run, lambda _: [out], layers[0], self.copies)

    def verify(self, inputs: Inputs, results: Sequence[Array]) -> None:
        got, expected = self._sampled(inputs, results[0])
        expected.check(got)

    def compared(self, inputs: Inputs, results: Sequence[Array]) -> tuple[Array, Array]:
        got, expected = self._sampled(inputs, results[0])
        return got, expected.value

    def _layer(self, inputs: Inputs) -> Any:
        weight, bias = inputs["weight"], inputs.get("bias")
        if not self.int8:
            return tecore.Linear(weight, bias, self.backend)
        scale = inputs["weight_scale"]
        return tecore.QuantLinear(weight, scale, bias, self.backend, symmetric=self.symmetric)

    def _sampled(self, inputs: Inputs, out: Array) -> tuple[Array, Expected]:
        rows, columns = sample(self.m), sample(self.n, 256)
        x, weight = inputs["x"][rows], inputs["weight"][columns]
        bias = inputs["bias"][columns] if self.bias else None
        if self.int8:
            scale = inputs["weight_scale"][columns]
            expected = reference.quant_linear(x, weight, scale, bias, symmetric=self.symmetric)
        else:
            expected = reference.linear(x, weight, bias)
        return out[np.ix_(rows, columns)], expected
