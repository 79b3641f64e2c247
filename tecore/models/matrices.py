"""A checkpoint's matrices before they are packed: how each is stored, and how to read it.

Reading is put off, so that a whole model is checked first, and then held one matrix at a time.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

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
    """One of GGUF's types."""

    kind: str

    @classmethod
    def of(cls, kind: str, tensor: str) -> Blocks:
        if kind not in (known := [each.name for each in GGUF_TYPES]):
            wanted = ", ".join([*known, "F32", "F16", "BF16"])
            raise ValueError(f"the tensor {tensor} has type {kind}; wanted one of {wanted}")
        return cls(kind)

    def format(self, k: int) -> str:
        return self.kind

    def layer(self, rows: Rows) -> Layer:
        return GroupedLinear.from_gguf(rows["data"], self.kind)


@dataclass(frozen=True)
class Codes:
    """Unsigned integers, with a scale and perhaps a zero point for each group."""

    bits: int
    group_size: int
    zero_points: bool
    scale_dtype: str = "float16"
    order: bytes | None = None  # the columns group by group, as int32

    def format(self, k: int) -> str:
        if self.group_size not in (*GROUP_SIZES, k):
            sizes = ", ".join(str(each) for each in GROUP_SIZES if each)
            raise ValueError(f"group_size is {self.group_size}; wanted {sizes} or a whole row")
        group = self.group_size if self.group_size in GROUP_SIZES else WHOLE_ROW
        return coded(self.bits, group, self.scale_dtype, self.zero_points).name

    def layer(self, rows: Rows) -> Layer:
        order = np.frombuffer(self.order, np.int32) if self.order else None
        codes = rows["codes"] if order is None else np.take(rows["codes"], order, axis=1)
        scales, zeros = rows["scales"], rows.get("zero_points")
        return GroupedLinear.from_codes(
            codes, scales, zeros, bits=self.bits, group_size=self.group_size, order=order
        )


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


Form = Floats | Blocks | Codes | Int8 | Packed


@dataclass(frozen=True)
class Matrix:
    name: str
    n: int
    k: int
    form: Form
    read: Callable[[], Rows]

    @property
    def format(self) -> str:
        return self.form.format(self.k)

    def quantiser(self) -> list[Spec]:
        """The kernel that quantises it while it is loaded, if one does."""
        form = self.form
        return quantiser_specs(form.quantize, form.dtype) if isinstance(form, Floats) else []

    def with_bias(self, read: Callable[[], np.ndarray]) -> Matrix:
        return replace(self, read=lambda: self.read() | {"bias": read().astype(np.float32)})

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
                f"{first.name} and {other.name} are stored in different types, scales or column "
                "orders, and a layer's experts must share one"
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


def by_expert(gate: Matrix, up: Matrix, count: int, alternate: bool) -> Matrix:
    """Each expert's gate and then its up, or their rows in turn."""
    rows = np.arange(2 * gate.n).reshape(2, count, -1)
    return stacked([gate, up]).reordered(
        rows.transpose((1, 2, 0) if alternate else (1, 0, 2)).ravel()
    )
