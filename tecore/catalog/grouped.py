"""Linear layers with grouped weights: weight = scale * level + offset, for each span along K."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tecore.catalog.matmul import check_features
from tecore.catalog.op import Op, Settings
from tecore.catalog.sample import Array, Preparation, Sample, blank, normal, some, zeros
from tecore.catalog.spec import Spec
from tecore.formats import decoding
from tecore.formats.format import Format
from tecore.formats.gguf_types import GGUF_TYPES
from tecore.formats.panels import Panels
from tecore.formats.weights import ALIASES, FORMATS, coded, searched, weight_format
from tecore.reference import grouped as reference
from tecore.reference.gguf_values import gguf_values

_POOL = 4096  # random blocks that a sample's weights are drawn from


def _random_blocks(form: Format, count: int) -> Array:
    """Blocks of a GGUF type with every code, and with scales of a plausible size."""
    rng = np.random.default_rng(1)
    blocks = rng.integers(0, 256, (16 * _POOL, form.file_bytes), np.uint8)
    with np.errstate(all="ignore"):
        remoteness = np.abs(np.log2(np.abs(decoding.file_floats(form, blocks))) + 12).max(axis=1)
    pool = blocks[np.argsort(remoteness)[:_POOL]]
    return pool[rng.integers(len(pool), size=count)]


@lru_cache(maxsize=1)
def _stored(form: Format, n: int, k: int) -> dict[str, Array]:
    """What the format's packer takes."""
    rng = np.random.default_rng(1)
    stored: dict[str, Array] = {}
    for field in form.stored_fields:
        shape = n, k // field.span if field.span else 1
        if field.dtype == "e7m5":
            values = rng.integers(53 << 9, 56 << 9, shape, np.uint16)
        elif field.dtype == "uint8":
            values = rng.integers(0, 1 << form.bits, shape, np.uint8)
        elif field is form.row_scale:
            values = normal(3, shape, field.dtype)
        else:
            values = normal(3 + len(stored), shape, field.dtype, 0.1 / (1 << form.bits))
        stored[field.name] = values.view(np.uint8)
    if form.unpack:
        return {"data": _random_blocks(form, n * k // form.block).reshape(n, -1), **stored}
    return {"codes": rng.integers(0, 1 << form.bits, (n, k), np.uint8), **stored}


def _weights(spec: Spec) -> tuple[Format, int, int, dict[str, Array], Preparation]:
    form = weight_format(spec.choice("weights"))
    n, k = spec["n"], -(-spec["k"] // form.block) * form.block
    check_features(n, k)
    stored = _stored(form, n, k)

    def room(layout: Mapping[str, Any]) -> dict[str, Array]:
        return {"panels": zeros((Panels.of(layout).nbytes(n, k),), np.uint8)}

    return form, n, k, stored, Preparation(packer_of(spec), room, stored, streamed=True)


def _decoded(form: Format, stored: Mapping[str, Array], rows: Array) -> tuple[Array, Array]:
    chosen = {name: array[rows] for name, array in stored.items()}
    if not form.unpack:
        return decoding.terms(form, *decoding.of_stored(form, chosen))
    weight = gguf_values(chosen["data"], form.name.removesuffix("_scaled"))
    if form.row_scale:
        weight *= chosen[form.row_scale.name].view(np.float32)
    return reference.terms_of(weight)


def _linear_sample(spec: Spec, tokens: int, biased: bool = False) -> Sample:
    form, n, k, stored, packing = _weights(spec)
    x, out = normal(0, (tokens, k), spec.dtype), blank((tokens, n), spec.dtype)
    bias = normal(2, (n,), "float32") if biased else None

    def verify(got: Array) -> None:
        rows, columns = some(tokens), some(n, 256)
        terms, added = _decoded(form, stored, columns), None if bias is None else bias[columns]
        quantised = form.activation_span, form.activation_bound
        expected = reference.grouped_linear(x[rows], *terms, added, *quantised)
        expected.check(got[np.ix_(rows, columns)])

    def public(tecore: Any, backend: str) -> Callable[[], Any]:
        return partial(tecore.GroupedLinear._from_stored(form, stored, k, bias), x, out=out)

    size = Panels(form, 1, 4).nbytes(n, k)
    work: dict[str, Any] = {"flops": 2 * tokens * n * k, "weight_bytes": size}
    work["matrix"] = lambda: np.add(*_decoded(form, stored, np.arange(n)))
    arguments, traffic = {"out": out, "input": x, "bias": bias}, size + x.nbytes + out.nbytes
    title = f"{tokens}x{k}x{n}"
    return Sample(title, arguments, ["out"], verify, public, [packing], traffic=traffic, **work)


def _rows_sample(spec: Spec, tokens: int) -> Sample:
    form, n, k, stored, packing = _weights(spec)
    indices = some(n, max(tokens, 2)).astype(np.int64)
    out = blank((len(indices), k), spec.dtype)

    def verify(got: Array) -> None:
        reference.rows(*_decoded(form, stored, indices), got.dtype).check(got)

    arguments = {"out": out, "indices": indices}
    return Sample(f"{len(indices)}x{k}", arguments, ["out"], verify, steps=[packing])


def _quantiser_sample(spec: Spec, tokens: int) -> Sample:
    form = weight_format(spec.choice("weights"))
    k = 3 * form.block
    weight = normal(0, (tokens, k), spec.dtype, 0.03)
    scales = blank((tokens, 2 * (k // (form.scale[0].span or k))), np.uint8)
    arguments = {"weight": weight, "codes": blank((tokens, k), np.uint8), "scales": scales}

    def verify(codes: Array, scales: Array) -> None:
        terms = _decoded(form, {"codes": codes, "scales": scales}, np.arange(tokens))
        reference.check_quantised(weight, np.add(*terms), form.bits, form.scale[0].span or k)

    return Sample(f"{tokens}x{k}", arguments, ["codes", "scales"], verify)


def packer_of(spec: Spec) -> Spec:
    return Spec("pack_grouped", "uint8", spec.sizes).varied(weights=spec.choice("weights"))


def _packed_room(spec: Spec, layout: Settings, lengths: Settings) -> Settings:
    form = weight_format(spec.choice("weights"))
    k = lengths["row_bytes"] // form.file_bytes * form.block if form.unpack else lengths["k"]
    return {"panels": Panels.of(layout).nbytes(lengths["n"], k)}


def quantiser_of(weights: str, dtype: str) -> Spec:
    return Spec("quantise_weights", dtype).varied(weights=weights)


def _helpers(spec: Spec) -> list[Spec]:
    packer = packer_of(spec)
    form = weight_format(spec.choice("weights"))
    quantiser = [quantiser_of(form.name, spec.dtype)] if is_searched(form) else []
    return [packer, packer.of_op("grouped_rows", spec.dtype), *quantiser]


def is_searched(form: Format) -> bool:
    """Whether tecore's quantiser makes it."""
    if form.bits not in (4, 8):
        return False
    span = form.scale[0].span
    return form in (searched(form.bits, span), coded(form.bits, span, "bfloat16", False))


_FIRST = [each.name for each in (*GGUF_TYPES, *ALIASES.values())]
_INTEGER = [name for name, form in FORMATS.items() if form.grouped and not name.startswith("fp8")]
_GROUPED = list(dict.fromkeys([*_FIRST, *_INTEGER]))
_packed = partial(
    Op,
    space="gemm.grouped_knobs:SPACE",
    sizes={"n": 0, "k": 0},
    variants={"weights": _GROUPED},
    record="grouped_matmul",
    arithmetic="int8",
)
OPS = [
    _packed("pack_grouped", "gemm.grouped_packing:pack", dtype="uint8", room=_packed_room),
    _packed(
        "grouped_linear",
        "gemm.driver:linear",
        options={"form": "linear", "bias": "float32"},
        helpers=_helpers,
        sample=_linear_sample,
        checks=[{"tokens": m, "n": 203, "k": 800, "biased": m > 1} for m in (1, 7, 13, 67)],
        group="grouped",
    ),
    _packed(
        "grouped_rows",
        "gemm.lookup:grouped_rows",
        helpers=lambda spec: [packer_of(spec)],
        sample=_rows_sample,
        checks=[{"tokens": 37, "n": 203, "k": 800}],
    ),
    Op(
        "quantise_weights",
        "gemm.quantiser:quantise",
        variants={"weights": [name for name in _GROUPED if is_searched(FORMATS[name])]},
        sample=_quantiser_sample,
        checks=[{"tokens": 131}],
    ),
]
