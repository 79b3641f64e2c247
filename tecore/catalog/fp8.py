"""Linear layers whose weights are 8-bit floats (e4m3), with a float32 scale for each group."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import ml_dtypes
import numpy as np

from tecore import reference
from tecore.catalog.matmul import check_features
from tecore.catalog.op import Op, Settings
from tecore.catalog.sample import Array, Preparation, Sample, blank, normal, some, zeros
from tecore.catalog.spec import Spec
from tecore.formats.panels import Panels
from tecore.formats.weights import FP8, weight_format
from tecore.reference.bounds import F32_EPS, rounded_once, wide

E4M3 = ml_dtypes.float8_e4m3fn
FORMAT_NAMES = [FP8[group].name for group in sorted(FP8, reverse=True)]


class SwappedPanels(Panels):
    """AVX2's, of 16 columns. In each two steps, the first's last 8 codes and the second's first 8
    change places."""

    @property
    def layout(self) -> dict[str, int | str]:
        return {**super().layout, "swapped": 1}


def packer_of(spec: Spec) -> Spec:
    return Spec("pack_fp8", "uint8", spec.sizes).varied(weights=spec.choice("weights"))


@lru_cache(maxsize=1)  # a model's may take a gigabyte, and serve every token count
def _stored(n: int, k: int, group: int) -> tuple[Array, Array]:
    check_features(n, k)
    codes = normal(1, (n, k), E4M3, 30).view(np.uint8)
    return codes, np.abs(normal(3, (n, -(-k // group)), "float32", 1e-3))


def _weights(spec: Spec) -> tuple[Preparation, Callable[[Array], Array]]:
    """The step that packs random weights, and a function from rows to their float64 values."""
    n, k, group = spec["n"], spec["k"], weight_format(spec.choice("weights")).block
    codes, scales = _stored(n, k, group)

    def room(layout: Settings) -> dict[str, Array]:
        return {"panels": zeros((Panels.of(layout).nbytes(n, k),), np.uint8)}

    def values(rows: Array) -> Array:
        return wide(codes[rows].view(E4M3)) * wide(scales[rows]).repeat(group, axis=1)[:, :k]

    return Preparation(
        packer_of(spec), room, {"codes": codes, "scales": scales}, streamed=True
    ), values


def _linear_sample(spec: Spec, tokens: int, biased: bool = False) -> Sample:
    (n, k), (packing, values) = (spec["n"], spec["k"]), _weights(spec)
    # An instruction for 16-bit floats rounds x to bfloat16, so the sample's x is exact in that.
    x = normal(0, (tokens, k), "bfloat16").astype(spec.dtype)
    out, bias = blank((tokens, n), spec.dtype), normal(2, (n,), "float32") if biased else None
    codes, scales = packing.given["codes"], packing.given["scales"]

    def verify(got: Array) -> None:
        rows, columns = some(tokens), some(n, 256)
        added = None if bias is None else bias[columns]
        reference.linear(x[rows], values(columns), added).check(got[np.ix_(rows, columns)])

    def public(tecore: Any, backend: str) -> Callable[[], Any]:
        block = 1, weight_format(spec.choice("weights")).block
        return partial(tecore.Fp8Linear(codes, scales, bias, block=block), x, out=out)

    size = codes.nbytes + scales.nbytes
    work: dict[str, Any] = {"flops": 2 * tokens * n * k, "weight_bytes": size}
    work |= {"traffic": size + x.nbytes + out.nbytes, "matrix": lambda: values(np.arange(n))}
    arguments = {"out": out, "input": x, "bias": bias}
    return Sample(f"{tokens}x{k}x{n}", arguments, ["out"], verify, public, [packing], **work)


def _rows_sample(spec: Spec, tokens: int) -> Sample:
    packing, values = _weights(spec)
    indices = some(spec["n"], max(tokens, 2)).astype(np.int64)
    arguments = {"out": blank((len(indices), spec["k"]), spec.dtype), "indices": indices}

    def verify(got: Array) -> None:
        exact = values(indices)
        rounded_once(exact, F32_EPS * np.abs(exact), got.dtype).check(got)

    return Sample(f"{len(indices)}x{spec['k']}", arguments, ["out"], verify, steps=[packing])


def _packed_room(spec: Spec, layout: Settings, lengths: Settings) -> Settings:
    return {"panels": Panels.of(layout).nbytes(lengths["n"], lengths["k"])}


_fp8 = partial(
    Op,
    space="gemm.fp8:SPACE",
    sizes={"n": 0, "k": 0},
    variants={"weights": FORMAT_NAMES},
    record="fp8_matmul",
    arithmetic="bfloat16",
)
OPS = [
    _fp8("pack_fp8", "gemm.fp8:pack", dtype="uint8", room=_packed_room),
    _fp8(
        "fp8_linear",
        "gemm.fp8:linear",
        options={"form": "linear", "bias": "float32"},
        helpers=lambda spec: [packer_of(spec), packer_of(spec).of_op("fp8_rows", spec.dtype)],
        sample=_linear_sample,
        checks=[{"tokens": m, "n": 203, "k": 701, "biased": m > 1} for m in (1, 3, 7, 67)],
        group="fp8",
    ),
    _fp8(
        "fp8_rows",
        "gemm.fp8:rows",
        helpers=lambda spec: [packer_of(spec)],
        sample=_rows_sample,
        checks=[{"tokens": 37, "n": 203, "k": 701}],
    ),
]
