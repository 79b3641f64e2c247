"""A checkpoint's matrices before they are packed: how each is stored, and how to read it.

Reading is put off, so that a whole model is checked first, and then held one matrix at a time.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tecore.api.fp8 import Fp8Linear, fp8_format
from tecore.api.grouped import GroupedLinear
from tecore.api.layers import Layer, QuantLinear
from tecore.api.quantize import quantiser_specs, quantized_layer
from tecore.catalog.spec import Spec
from tecore.formats.format import WHOLE_ROW
from tecore.formats.gguf_types import GGUF_TYPES
from tecore.formats.weights import GROUP_SIZES, coded, weight_format

#: Arrays with an entry for each output: "bias", and those that a layer's constructor takes.
Rows = dict[str, np.ndarray]


# Each form gives the name of its weights' Format, and makes a layer.


@dataclass(frozen=True)
class Floats:
    dtype: str
    quantize: str | None = None

    def format(self, k: int) -> str:
        return weight_format(self.quantize or self.dtype).name

    def layer(self, rows: Rows) -> Layer:
        return quantized_layer(rows["weight"], self.quantize)


@dataclass(frozen=True)
class Blocks:
    """One of GGUF's types. If it is `scaled`, each row is multiplied by a float32 too."""

    kind: str
    scaled: bool = False

    @classmethod
    def of(cls, kind: str, tensor: str, scaled: bool) -> Blocks:
        if kind not in (known := [each.name for each in GGUF_TYPES]):
            wanted = ", ".join([*known, "F8_E4M3", "F32", "F16", "BF16"])
            raise ValueError(f"the tensor {tensor} has type {kind}; wanted one of {wanted}")
        return cls(kind, scaled)

    def format(self, k: int) -> str:
        return f"{self.kind}_scaled" if self.scaled else self.kind

    def layer(self, rows: Rows) -> Layer:
        return GroupedLinear.from_gguf(rows["data"], self.kind, row_scales=rows.get("row_scales"))


@dataclass(frozen=True)
class Codes:
    """Unsigned integers, with a scale for each group, and perhaps a zero point or an offset."""

    bits: int
    group_size: int
    zero_points: bool
    scale_dtype: str = "float16"
    order: bytes | None = None  # the columns group by group, as int32
    offsets: bool = False

    def _packed_group(self, k: int) -> int:
        """Where the last group is short, or the kernels lack the size, smaller groups repeat each
        scale."""
        if self.group_size >= k and k not in GROUP_SIZES:
            return WHOLE_ROW
        common = math.gcd(min(self.group_size, k), k)
        if sizes := [size for size in GROUP_SIZES if size and common % size == 0]:
            return max(sizes)
        raise ValueError(
            f"rows of {k} are in groups of {self.group_size}; wanted multiples of "
            f"{min(filter(None, GROUP_SIZES))} for both, or one group for the whole row"
        )

    def format(self, k: int) -> str:
        group = self._packed_group(k)
        return coded(self.bits, group, self.scale_dtype, self.zero_points, self.offsets).name

    def ordered(self, rows: Rows) -> Rows:
        """With the codes' columns group by group."""
        if self.order is None:
            return rows
        return rows | {"codes": np.take(rows["codes"], np.frombuffer(self.order, np.int32), axis=1)}

    def layer(self, rows: Rows) -> Layer:
        order = np.frombuffer(self.order, np.int32) if self.order else None
        codes = self.ordered(rows)["codes"]
        k = codes.shape[1]
        group = self._packed_group(k) or k
        groups = np.arange(0, k, group) // self.group_size
        names = rows.keys() & {"scales", "zero_points", "offsets"}
        fields: dict[str, Any] = {name: np.take(rows[name], groups, axis=1) for name in names}
        return GroupedLinear.from_codes(
            codes, **fields, bits=self.bits, group_size=group, order=order
        )


@dataclass(frozen=True)
class Fp8:
    """The bytes of e4m3 floats, with a float32 scale for each group of a row."""

    group_size: int

    @classmethod
    def of(cls, columns: int, k: int) -> Fp8:
        """For rows of `k` weights, of which `columns` in turn share a scale."""
        return cls(fp8_format(columns, k).block)

    def format(self, k: int) -> str:
        return fp8_format(self.group_size, k).name

    def layer(self, rows: Rows) -> Layer:
        return Fp8Linear(rows["weight"], rows["scales"], block=(1, self.group_size))


@dataclass(frozen=True)
class Int8:
    """W8A8. The fields say how its input is quantised."""

    symmetric: bool
    input_scale: float | None = None
    input_azp: int | None = None

    def format(self, k: int) -> str:
        return "int8"

    def layer(self, rows: Rows) -> Layer:
        return QuantLinear(rows["weight"], rows["weight_scale"], backend="te", **vars(self))


@dataclass(frozen=True)
class Packed:
    """A layer that exists already, with its bias."""

    existing: Any

    def format(self, k: int) -> str:
        return self.existing._weights.format.name

    def layer(self, rows: Rows) -> Layer:
        return self.existing


Form = Floats | Blocks | Codes | Fp8 | Int8 | Packed


@dataclass(frozen=True)
class Matrix:
    name: str
    n: int
    k: int
    form: Form
    read: Callable[[], Rows]
    # For stacked experts that each have their own order of columns: those in turn, as int32.
    column_orders: bytes | None = None

    @classmethod
    def of_floats(cls, name: str, weight: np.ndarray) -> Matrix:
        n, k = weight.shape
        return cls(name, n, k, Floats(str(weight.dtype)), {"weight": weight}.copy)

    @property
    def format(self) -> str:
        return self.form.format(self.k)

    def quantiser(self) -> list[Spec]:
        """The kernel that quantises it while it is loaded, if one does."""
        form = self.form
        return quantiser_specs(form.quantize, form.dtype) if isinstance(form, Floats) else []

    def with_bias(self, read: Callable[[], np.ndarray]) -> Matrix:
        return replace(self, read=lambda: self.read() | {"bias": read().astype(np.float32)})

    def with_weight(self, weight: np.ndarray) -> Matrix:
        """Floats in the place of its own weights, and the same bias."""

        def read() -> Rows:
            bias = {key: each for key, each in self.read().items() if key == "bias"}
            return {"weight": weight, **bias}

        return replace(self, form=Floats(str(weight.dtype)), read=read)

    def reordered(self, rows: np.ndarray) -> Matrix:
        """Those of its rows, in that order."""

        def read() -> Rows:
            return {key: each[rows] for key, each in self.read().items()}

        return replace(self, n=len(rows), read=read)

    def quantized(self, quantize: str | None) -> Matrix:
        if quantize is None:
            return self
        if not isinstance(self.form, Floats):
            raise ValueError(
                f"quantize is {quantize!r}, but {self.name} is quantised already; leave it out, "
                "or open the float model"
            )
        return replace(self, form=replace(self.form, quantize=quantize))


def stacked(matrices: Sequence[Matrix]) -> Matrix:
    """Matrices of one form as one, with the rows of each after those of the last."""
    first, total = matrices[0], sum(each.n for each in matrices)
    for other in matrices:
        if other.form != first.form:
            raise ValueError(
                f"{first.name} and {other.name} are stored in different types or groups, "
                "and a layer's experts must share one"
            )

    def read() -> Rows:
        whole: Rows = {}
        start = 0
        for matrix in matrices:
            for key, part in matrix.read().items():
                if key not in whole:  # zeros, since only some may have a bias
                    whole[key] = np.zeros((total, *part.shape[1:]), part.dtype)
                whole[key][start : start + matrix.n] = part
            start += matrix.n
        return whole

    return first if len(matrices) == 1 else replace(first, n=total, read=read)


def runs(matrices: Sequence[Matrix]) -> list[Matrix]:
    """Neighbours of one form, stacked."""
    return [stacked(list(run)) for _, run in itertools.groupby(matrices, lambda each: each.form)]


def stacked_experts(matrices: Sequence[Matrix], count: int) -> Matrix:
    """As `stacked`, for the matrices of `count` experts, of which each may order its columns."""
    orders = [getattr(each.form, "order", None) for each in matrices[:: len(matrices) // count]]
    if len(set(orders)) == 1:
        return stacked(matrices)
    plain = np.arange(matrices[0].k, dtype=np.int32).tobytes()
    whole = stacked([_in_group_order(each) for each in matrices])
    return replace(whole, column_orders=b"".join(order or plain for order in orders))


def _in_group_order(matrix: Matrix) -> Matrix:
    """With its columns group by group, for inputs that come in that order."""
    form = matrix.form
    if not isinstance(form, Codes):
        return matrix
    return replace(matrix, form=replace(form, order=None), read=lambda: form.ordered(matrix.read()))


def by_expert(gate: Matrix, up: Matrix, count: int, alternate: bool) -> list[Matrix]:
    """One matrix with each expert's gate and then its up, or their rows in turn. If they differ in
    type, they stay apart."""
    if gate.form != up.form:
        return [gate, up]
    rows = np.arange(2 * gate.n).reshape(2, count, -1)
    order = rows.transpose((1, 2, 0) if alternate else (1, 0, 2)).ravel()
    return [stacked([gate, up]).reordered(order)]


def in_turn(both: Matrix, count: int) -> Matrix:
    """From each expert's gate and then its up, to their rows in turn."""
    return both.reordered(np.arange(both.n).reshape(count, 2, -1).swapaxes(1, 2).ravel())
