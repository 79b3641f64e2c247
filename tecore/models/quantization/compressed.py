"""Checkpoints of the compressed-tensors library, which llm-compressor writes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from tecore.models.fields import Fields
from tecore.models.matrices import Blocks, Codes, Form, Fp8, Int8, Matrix, Rows
from tecore.models.quantization.scheme import (
    Activations,
    Scheme,
    by_row,
    finite,
    ignore_rounding_scales,
    in_stored_order,
    matches,
    read_bits,
    read_group_size,
    spellings,
    unpacked,
    word_count,
)
from tecore.models.quantization.small_floats import (
    Block,
    fp8_matrix,
    mxfp4_matrix,
    nvfp4_form,
    nvfp4_matrix,
    read_block,
    tensor_scale,
)
from tecore.models.tensors import FLOATS, NamedTensors


@dataclass(frozen=True)
class _SmallFloats:
    kind: str  # "FP8", "NVFP4" or "MXFP4"
    block: Block | None = None  # of FP8 scales, unless they are for rows or the tensor


_Group = Codes | Int8 | _SmallFloats


class CompressedTensors(Scheme):
    def __init__(self, config: Fields, dtype: str) -> None:
        sparse = config.section("sparsity_config")
        if sparse.text("format", "dense") != "dense":
            raise sparse.unsupported("format", "dense")
        if config.literal("transform_config"):
            raise config.unsupported("transform_config")
        by_name = config.section("config_groups")
        self._ignored = config.items("ignore", str)
        self._groups: list[_Group] = []
        self._targets: dict[str, _Group] = {}
        for group in map(by_name.section, by_name.values):
            self._groups.append(_read_group(group, dtype))
            self._targets |= dict.fromkeys(group.items("targets", str), self._groups[-1])

    def activations(self) -> list[Activations]:
        w8a8 = (each for each in self._groups if isinstance(each, Int8))
        return list(dict.fromkeys(Activations(x.input_scale is None, x.symmetric) for x in w8a8))

    def _group_of(self, module: str, k: int) -> _Group | None:
        kind = "Embedding" if module.endswith("embed_tokens") else "Linear"

        def is_for_it(target: str) -> bool:
            if target.startswith("re:"):
                return matches(target[3:], module)
            return target == kind or target in spellings(module)

        # As compressed-tensors chooses: by name, then by pattern, then by class.
        found = sorted(
            filter(is_for_it, self._targets), key=lambda each: (each == kind, "re:" in each, each)
        )
        if not found or any(map(is_for_it, self._ignored)):
            return None
        group = self._targets[found[0]]
        if isinstance(group, Codes):
            return replace(group, group_size=min(group.group_size or k, k))
        return group

    def form(self, module: str, k: int) -> Form | None:
        group = self._group_of(module, k)
        if not isinstance(group, _SmallFloats):
            return group
        if group.kind == "FP8":
            return Fp8.of(group.block[1] if group.block else k, k)
        return nvfp4_form(k) if group.kind == "NVFP4" else Blocks("MXFP4")

    def matrix(self, tensors: NamedTensors, module: str, n: int, k: int) -> Matrix | None:
        group, scale = self._group_of(module, k), f"{module}.weight_scale"
        ignore_rounding_scales(tensors, module)
        if group is None or scale not in tensors:
            return None
        if isinstance(group, Codes):
            return _codes(tensors, module, n, k, group)
        if isinstance(group, Int8):
            return _int8(tensors, module, n, k, group)
        tensors.unused -= {f"{module}.weight_zero_point", f"{module}.input_zero_point"}
        if group.kind == "FP8":
            return fp8_matrix(tensors, module, n, k, scale, group.block)
        names = f"{module}.weight_packed", scale
        if group.kind == "MXFP4":
            return mxfp4_matrix(tensors, module, n, k, names)
        factor = tensor_scale(tensors, f"{module}.weight_global_scale", inverted=True)
        return nvfp4_matrix(tensors, module, n, k, names, factor)


def _read_group(group: Fields, dtype: str) -> _Group:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if group.literal("output_activations"):
        raise group.unsupported("output_activations")
    if weights.text("type", "int") == "float":
        return _read_small_floats(weights)
    for part in weights, inputs:
        if part.text("type", "int") != "int":
            raise part.unsupported("type", "int, or float for both weights and inputs")
    grouped = weights.literal("group_size", -1) != -1
    strategy = weights.text("strategy", "group" if grouped else "channel")
    symmetric = weights.flag("symmetric", True)
    bits = read_bits(weights.over({"num_bits": 8}), "num_bits", (4, 8))
    if not inputs.values:
        if strategy not in ("tensor", "channel", "group"):
            raise weights.unsupported("strategy", "tensor, channel and group")
        size = read_group_size(weights, None) if strategy == "group" else 0
        return Codes(bits, size, not symmetric, dtype)

    if bits != 8 or strategy == "group" or not symmetric:
        raise group.unsupported("input_activations", "beside symmetric int8 weights, not grouped")
    if strategy not in ("tensor", "channel"):
        raise weights.unsupported("strategy", "tensor and channel")
    read_bits(inputs.over({"num_bits": 8}), "num_bits", (8,))
    dynamic = inputs.flag("dynamic")
    # Stored scales must be one number, which `_int8` checks.
    if dynamic and inputs.text("strategy", "token") != "token":
        raise inputs.unsupported("strategy", "token, for dynamic scales")
    return Int8(inputs.flag("symmetric", True), None if dynamic else 1.0)


def _read_small_floats(weights: Fields) -> _SmallFloats:
    if not weights.flag("symmetric", True):
        raise weights.unsupported("symmetric", "symmetric floats")
    if read_bits(weights.over({"num_bits": 8}), "num_bits", (4, 8)) == 4:
        kinds = {16: "NVFP4", 32: "MXFP4"}
        if (size := read_group_size(weights, None)) not in kinds:
            raise weights.unsupported("group_size", "16 and 32 for 4-bit floats")
        return _SmallFloats(kinds[size])
    size = read_group_size(weights, 0)
    return _SmallFloats("FP8", (1, size) if size else read_block(weights, "block_structure"))


def _codes(tensors: NamedTensors, module: str, n: int, k: int, form: Codes) -> Matrix:
    form = in_stored_order(form, tensors, f"{module}.weight_g_idx", k)
    bits, groups = form.bits, math.ceil(k / form.group_size)
    packed, scale, zeros = (f"{module}.weight_{x}" for x in ("packed", "scale", "zero_point"))
    if packed in tensors:
        tensors.claim(packed, (n, word_count(k, bits)), ("I32",))
    else:
        tensors.claim(f"{module}.weight", (n, k), ("I8",))
    form = replace(form, scale_dtype=FLOATS[tensors.claim(scale, None)])
    tensors.unused.discard(f"{module}.weight_shape")
    if not form.zero_points:
        tensors.unused.discard(zeros)
    packed_zeros = form.zero_points and tensors.claim(zeros, None, ("I8", "I32")) == "I32"
    if packed_zeros:
        tensors.claim(zeros, (word_count(n, bits), groups), ("I32",))

    def unsigned(signed: np.ndarray) -> np.ndarray:
        return signed.astype(np.uint8) + np.uint8(1 << bits - 1)

    def read() -> Rows:
        rows = {"scales": finite(scale, by_row(tensors, scale, n, groups))}
        if packed in tensors:
            rows["codes"] = unpacked(tensors.read(packed), bits)[:, :k]
        else:
            rows["codes"] = unsigned(tensors.read(f"{module}.weight"))
        if packed_zeros:
            rows["zero_points"] = unpacked(tensors.read(zeros).T, bits)[:, :n].T
        elif form.zero_points:
            rows["zero_points"] = unsigned(by_row(tensors, zeros, n, groups))
        return rows

    return Matrix(module, n, k, form, read)


def _int8(tensors: NamedTensors, module: str, n: int, k: int, form: Int8) -> Matrix:
    def one(name: str, *types: tuple[str, ...]) -> float:
        tensors.claim(f"{module}.{name}", None, *types)
        return by_row(tensors, f"{module}.{name}", 1, 1).item()

    tensors.claim(f"{module}.weight", (n, k), ("I8",))
    tensors.claim(scale := f"{module}.weight_scale", None)
    if form.input_scale is not None:
        zero = None if form.symmetric else int(one("input_zero_point", ("I8", "I32")))
        form = Int8(form.symmetric, one("input_scale"), zero)
    tensors.unused -= {f"{module}.weight_zero_point", f"{module}.input_zero_point"}

    def read() -> Rows:
        scales = finite(scale, by_row(tensors, scale, n, 1))[:, 0].astype(np.float32)
        return {"weight": tensors.read(f"{module}.weight"), "weight_scale": scales}

    return Matrix(module, n, k, form, read)
