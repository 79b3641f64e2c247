"""Workloads that treat each token's row alone: norms, quantisation and the small ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

import tecore
from tecore import ops, reference
from tecore.bench.workloads.base import Call, Inputs, Workload
from tecore.bench.workloads.data import copy, itemsize, normal, sample, zeros
from tecore.reference.bounds import Array, Expected, wide

EPSILON = 1e-6


@dataclass(frozen=True)
class _Rows(Workload):
    tokens: int
    width: int

    @property
    def name(self) -> str:
        return f"{self.op} {self.tokens}x{self.width}"

    @property
    def _rows(self) -> Array:
        return sample(self.tokens)

    def _traffic(self, floats: int, int8s: int = 0) -> int:
        return self.tokens * self.width * (floats * itemsize(self.dtype) + int8s)

    def _normal(self, seed: int) -> Array:
        return normal(seed, (self.tokens, self.width), self.dtype)

    def _quantised(self, symmetric: bool) -> tuple[Array, Array, Array | None]:
        """Room for values, scales and zero points."""
        column = (self.tokens, 1)
        azp = None if symmetric else zeros(column, np.int32)
        return zeros((self.tokens, self.width), np.int8), zeros(column, np.float32), azp


@dataclass(frozen=True)
class Norm(_Rows):
    """Results: the output, then the residual if `fused`."""

    fused: bool = False

    @property
    def op(self) -> str:
        return "fused_add_rms_norm" if self.fused else "rms_norm"

    @property
    def nbytes(self) -> int:
        return self._traffic(4 if self.fused else 2)

    def inputs(self) -> Inputs:
        # Positive weights keep a norm that is repeated in place away from denormals.
        weight = copy(np.linspace(0.5, 1.5, self.width).astype(self.dtype))
        residual = {"residual": self._normal(1)} if self.fused else {}
        return {"x": self._normal(0), "weight": weight, **residual}

    def bind(self, inputs: Inputs) -> Call:
        x, weight = copy(inputs["x"]), inputs["weight"]
        if self.fused:
            residual = copy(inputs["residual"])
            run = partial(ops.fused_add_rms_norm, x, residual, weight, EPSILON)
            return Call(run, lambda _: [x, residual])
        out = zeros(x.shape, x.dtype)
        return Call(partial(ops.rms_norm, out, x, weight, EPSILON), lambda _: [out])

    def verify(self, inputs: Inputs, results: Sequence[Array]) -> None:
        self._expected(inputs).check(results[0][self._rows])
        self._verify_residual(inputs, results[-1])

    def compared(self, inputs: Inputs, results: Sequence[Array]) -> tuple[Array, Array]:
        return results[0][self._rows], self._expected(inputs).value

    def _expected(self, inputs: Inputs) -> Expected:
        x, weight = inputs["x"][self._rows], inputs["weight"]
        if not self.fused:
            return reference.rms_norm(x, weight, EPSILON)
        return reference.fused_add_rms_norm(x, inputs["residual"][self._rows], weight, EPSILON)[0]

    def _verify_residual(self, inputs: Inputs, residual: Array) -> None:
        if self.fused:
            rows = self._rows
            _, total = reference.fused_add_rms_norm(inputs["x"][rows], inputs["residual"][rows])
            reference.check_equal(residual[rows], total, "residual")


@dataclass(frozen=True)
class NormQuant(Norm):
    """Results: values, scales, zero points unless `symmetric`, then the residual if `fused`."""

    symmetric: bool = True

    @property
    def op(self) -> str:
        return f"{super().op}_quant"

    @property
    def nbytes(self) -> int:
        return self._traffic(3 if self.fused else 1, 1)

    def bind(self, inputs: Inputs) -> Call:
        out = tecore.Quantized(*self._quantised(self.symmetric), self.dtype)
        written = [array for array in out[:3] if array is not None]
        x, weight, symmetric = inputs["x"], inputs["weight"], self.symmetric
        if not self.fused:
            run = partial(tecore.rms_norm_quant, x, weight, EPSILON, symmetric=symmetric, out=out)
            return Call(run, lambda _: written)
        residual = copy(inputs["residual"])
        fused = partial(tecore.fused_add_rms_norm_quant, x, residual, weight, EPSILON)
        return Call(
            partial(fused, symmetric=symmetric, inplace=True, out=out),
            lambda _: [*written, residual],
        )

    def verify(self, inputs: Inputs, results: Sequence[Array]) -> None:
        quantised = _sampled(results, self._rows, self.symmetric)
        reference.check_norm_quant(self._expected(inputs).value, *quantised, self.symmetric)
        self._verify_residual(inputs, results[-1])

    def compared(self, inputs: Inputs, results: Sequence[Array]) -> tuple[Array, Array]:
        quantised = _sampled(results, self._rows, self.symmetric)
        return _dequantised(*quantised), self._expected(inputs).value


@dataclass(frozen=True)
class Quant(_Rows):
    """Results: values, then, unless `static`, scales and any zero points."""

    static: bool = False
    symmetric: bool = True

    @property
    def op(self) -> str:
        return "static_quant" if self.static else "dynamic_quant"

    @property
    def name(self) -> str:
        return super().name + ("" if self.symmetric else " azp")

    @property
    def nbytes(self) -> int:
        return self._traffic(1, 1)

    def inputs(self) -> Inputs:
        azp = {} if self.symmetric else {"azp": np.array([5], np.int32)}
        fixed = {"scale": np.array([0.03], np.float32), **azp} if self.static else {}
        return {"x": self._normal(0), **fixed}

    def bind(self, inputs: Inputs) -> Call:
        x, (out, scale, azp) = inputs["x"], self._quantised(self.symmetric)
        if self.static:
            run = partial(ops.static_scaled_int8_quant, out, x, inputs["scale"], inputs.get("azp"))
            return Call(run, lambda _: [out])
        written = [out, scale] if azp is None else [out, scale, azp]
        return Call(partial(ops.dynamic_scaled_int8_quant, out, x, scale, azp), lambda _: written)

    def verify(self, inputs: Inputs, results: Sequence[Array]) -> None:
        rows = self._rows
        x = inputs["x"][rows]
        if self.static:
            reference.static_quant(x, inputs["scale"], inputs.get("azp")).check(results[0][rows])
        else:
            quantised = _sampled(results, rows, self.symmetric)
            reference.dynamic_quant(x, self.symmetric).check(*quantised)

    def compared(self, inputs: Inputs, results: Sequence[Array]) -> tuple[Array, Array]:
        rows = self._rows
        x = inputs["x"][rows]
        if self.static:
            levels = reference.static_quant(x, inputs["scale"], inputs.get("azp"))
            return results[0][rows], wide(levels.values)
        return _dequantised(*_sampled(results, rows, self.symmetric)), wide(x)


def _sampled(
    results: Sequence[Array], rows: Array, symmetric: bool
) -> tuple[Array, Array, Array | None]:
    return results[0][rows], results[1][rows], None if symmetric else results[2][rows]


def _dequantised(values: Array, scale: Array, azp: Array | None) -> Array:
    return np.asarray((wide(values) - (0 if azp is None else azp)) * scale)


@dataclass(frozen=True)
class SiluAndMul(_Rows):
    """`width` is the output's."""

    @property
    def op(self) -> str:
        return "silu_and_mul"

    @property
    def nbytes(self) -> int:
        return self._traffic(3)

    def inputs(self) -> Inputs:
        return {"x": normal(0, (self.tokens, 2 * self.width), self.dtype, 2)}

    def bind(self, inputs: Inputs) -> Call:
        out = zeros((self.tokens, self.width), self.dtype)
        return Call(partial(ops.silu_and_mul, out, inputs["x"]), lambda _: [out])

    def verify(self, inputs: Inputs, results: Sequence[Array]) -> None:
        reference.silu_and_mul(inputs["x"][self._rows]).check(results[0][self._rows])

    def compared(self, inputs: Inputs, results: Sequence[Array]) -> tuple[Array, Array]:
        return results[0][self._rows], reference.silu_and_mul(inputs["x"][self._rows]).value


@dataclass(frozen=True)
class Rotary(_Rows):
    """Each row holds the query's heads, and from `query_width` on the key's."""

    query_width: int
    head_dim: int
    neox: bool = True

    @property
    def op(self) -> str:
        return "rotary_embedding"

    @property
    def nbytes(self) -> int:
        return self._traffic(2)

    def inputs(self) -> Inputs:
        angle = 3 * normal(1, (self.tokens, self.head_dim // 2), np.float32)
        table = copy(np.hstack([np.cos(angle), np.sin(angle)]).astype(self.dtype))
        return {"x": self._normal(0), "positions": np.arange(self.tokens), "table": table}

    def bind(self, inputs: Inputs) -> Call:
        x = copy(inputs["x"])
        query, key = x[:, : self.query_width], x[:, self.query_width :]
        arguments = inputs["positions"], query, key, self.head_dim, inputs["table"], self.neox
        return Call(partial(ops.rotary_embedding, *arguments), lambda _: [x])

    def verify(self, inputs: Inputs, results: Sequence[Array]) -> None:
        self._expected(inputs).check(results[0][self._rows])

    def compared(self, inputs: Inputs, results: Sequence[Array]) -> tuple[Array, Array]:
        return results[0][self._rows], self._expected(inputs).value

    def _expected(self, inputs: Inputs) -> Expected:
        positions, x = inputs["positions"][self._rows], inputs["x"][self._rows]
        return reference.rotary_embedding(positions, x, self.head_dim, inputs["table"], self.neox)
