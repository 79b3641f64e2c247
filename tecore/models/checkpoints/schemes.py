"""The ways in which safetensors checkpoints are quantised: compressed-tensors, GPTQ, AWQ, MXFP4."""

from __future__ import annotations

import math
import re
from dataclasses import replace

import numpy as np

from tecore.models.checkpoints.base import check_shape
from tecore.models.checkpoints.safetensors_files import FLOATS, Tensors
from tecore.models.fields import MAX_WIDTH, Fields
from tecore.models.matrices import Blocks, Codes, Form, Int8, Matrix, Rows

_WORDS = ("I32",)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's eight columns


class Scheme:
    """No quantisation."""

    def form(self, module: str, k: int) -> Form | None:
        """How the config says that a module is stored; None for floats."""
        return None

    def matrix(self, tensors: Tensors, module: str, n: int, k: int) -> Matrix | None:
        """The module's weights, unless they are stored as floats."""
        return None


def read_scheme(config: Fields, dtype: str) -> Scheme:
    """`dtype` is the model's own."""
    if not config.values:
        return Scheme()
    match config.text("quant_method").replace("_", "-"):
        case "compressed-tensors":
            return CompressedTensors(config, dtype)
        case "gptq":
            return Gptq(config)
        case "awq":
            return Awq(config)
        case "mxfp4":
            return Mxfp4()
        case "" if "quant_method" not in config:
            raise ValueError(f"{config.path}quant_method is missing")
    raise config.unsupported("quant_method", "compressed-tensors, gptq, awq and mxfp4")


def _unpacked(words: np.ndarray, bits: int) -> np.ndarray:
    """The fields of each row's words, lowest first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets
    spread = octets.astype(np.uint16)
    return ((spread | spread << 4) & 0x0F0F).view(np.uint8)


def _words(count: int, bits: int) -> int:
    return math.ceil(count * bits / 32)


def _bits(config: Fields, key: str, allowed: tuple[int, ...]) -> int:
    if (bits := config.size(key, 64)) not in allowed:
        raise config.unsupported(key, " or ".join(map(str, allowed)))
    return bits


def _group_size(config: Fields, default: int | None = 128) -> int:
    """0 stands for whole rows."""
    key = config.first("group_size", "q_group_size")
    return 0 if config.literal(key) == -1 else config.size(key, MAX_WIDTH, default)


def _in_stored_order(form: Codes, tensors: Tensors, name: str, k: int) -> Codes:
    """`name` gives the group of each column. For the plain order it may be absent or blank."""
    if name not in tensors:
        return form
    tensors.claim(name, (k,), ("I32", "I64"))
    groups, plain = tensors.read(name), np.arange(k) // form.group_size
    if np.array_equal(groups, plain) or not groups.any() or (groups == -1).all():
        return form
    order = np.argsort(groups, kind="stable")
    if not np.array_equal(groups[order], plain):
        raise ValueError(f"the tensor {name} does not put {form.group_size} columns in each group")
    return replace(form, order=order.astype(np.int32).tobytes())


def _with_scales(form: Codes, tensors: Tensors, name: str, shape: tuple[int, int] | None) -> Codes:
    return replace(form, scale_dtype=FLOATS[tensors.claim(name, shape)])


def _outside_layers(module: str) -> bool:
    return ".layers." not in module or module.endswith((".gate", ".router"))


class Gptq(Scheme):
    def __init__(self, config: Fields) -> None:
        self._bits, self._group = _bits(config, "bits", (4, 8)), _group_size(config)
        key = config.first("checkpoint_format", "format")
        if config.text(key, "gptq") not in ("gptq", "gptq_v2"):
            raise config.unsupported(key, "gptq and gptq_v2")
        for other in "dynamic", "is_marlin_format", "adapter", "rotation":
            if config.literal(other):
                raise config.unsupported(other)
        self._zeros_less = int(config.text(key, "gptq") == "gptq")

    def _codes(self, k: int) -> Codes:
        return Codes(self._bits, min(self._group or k, k), True)

    def form(self, module: str, k: int) -> Form | None:
        return None if _outside_layers(module) else self._codes(k)

    def matrix(self, tensors: Tensors, module: str, n: int, k: int) -> Matrix | None:
        if f"{module}.qweight" not in tensors:
            return None
        form, bits = _in_stored_order(self._codes(k), tensors, f"{module}.g_idx", k), self._bits
        groups = math.ceil(k / form.group_size)
        tensors.claim(f"{module}.qweight", (_words(k, bits), n), _WORDS)
        tensors.claim(f"{module}.qzeros", (groups, _words(n, bits)), _WORDS)
        form = _with_scales(form, tensors, f"{module}.scales", (groups, n))

        def read() -> Rows:
            zeros = _unpacked(tensors.read(f"{module}.qzeros"), bits)[:, :n].T
            return {
                "codes": _unpacked(tensors.read(f"{module}.qweight").T, bits)[:, :k],
                "scales": tensors.read(f"{module}.scales").T,
                "zero_points": (zeros + self._zeros_less) & (1 << bits) - 1,
            }

        return Matrix(module, n, k, form, read)


class Awq(Scheme):
    def __init__(self, config: Fields) -> None:
        _bits(config, config.first("bits", "w_bit"), (4,))
        for key in "version", "format":
            if config.text(key, "gemm") != "gemm":
                raise config.unsupported(key, "gemm")
        if not config.flag("zero_point", True):
            raise config.unsupported("zero_point")
        self._group = _group_size(config)

    def form(self, module: str, k: int) -> Form | None:
        return None if _outside_layers(module) else Codes(4, self._group or k, True)

    def matrix(self, tensors: Tensors, module: str, n: int, k: int) -> Matrix | None:
        if f"{module}.qweight" not in tensors:
            return None
        form = Codes(4, self._group or k, True)
        groups = math.ceil(k / form.group_size)
        tensors.claim(f"{module}.qweight", (k, _words(n, 4)), _WORDS)
        tensors.claim(f"{module}.qzeros", (groups, _words(n, 4)), _WORDS)
        form = _with_scales(form, tensors, f"{module}.scales", (groups, n))

        def by_row(name: str) -> np.ndarray:
            nibbles = _unpacked(tensors.read(f"{module}.{name}"), 4)
            return nibbles.T[np.arange(n) // 8 * 8 + np.resize(_AWQ_ORDER, n)]

        def read() -> Rows:
            scales = tensors.read(f"{module}.scales").T
            return {"codes": by_row("qweight"), "scales": scales, "zero_points": by_row("qzeros")}

        return Matrix(module, n, k, form, read)


class Mxfp4(Scheme):
    """gpt-oss's experts. A block's 32 values become GGUF's block of the same values."""

    def form(self, module: str, k: int) -> Form | None:
        return Blocks("MXFP4") if module.endswith(".experts") else None

    def stacked(self, tensors: Tensors, name: str, count: int, n: int, k: int) -> Matrix:
        tensors.claim(f"{name}_blocks", (count, n, k // 32, 16), ("U8",))
        tensors.claim(f"{name}_scales", (count, n, k // 32), ("U8",))

        def read() -> Rows:
            blocks = np.empty((count, n, k // 32, 17), np.uint8)
            blocks[..., 0] = tensors.read(f"{name}_scales")
            for expert, pairs in zip(blocks, tensors.read(f"{name}_blocks"), strict=True):
                codes = _unpacked(pairs, 4)
                expert[..., 1:] = codes[..., :16] | codes[..., 16:] << 4
            return {"data": blocks.reshape(count * n, -1)}

        return Matrix(name, count * n, k, Blocks("MXFP4"), read)


class CompressedTensors(Scheme):
    def __init__(self, config: Fields, dtype: str) -> None:
        sparse = config.section("sparsity_config")
        if sparse.text("format", "dense") != "dense":
            raise sparse.unsupported("format", "dense")
        for key in "kv_cache_scheme", "transform_config":
            if config.literal(key):
                raise config.unsupported(key)
        groups = config.section("config_groups")
        self._ignored = config.items("ignore", str)
        self._targets: dict[str, Codes | Int8] = {}
        for group in map(groups.section, groups.values):
            self._targets |= dict.fromkeys(group.items("targets", str), _group_form(group, dtype))

    def form(self, module: str, k: int) -> Form | None:
        kind = "Embedding" if module.endswith("embed_tokens") else "Linear"
        # The config may name modules as they are inside a multimodal model.
        names = module, f"language_model.{module}", module.replace(".", ".language_model.", 1)

        def matches(target: str) -> bool:
            if not target.startswith("re:"):
                return target == kind or target in names
            try:
                return any(re.match(target[3:], name) for name in names)
            except re.error as error:
                raise ValueError(f"the pattern {target!r} of the config is bad: {error}") from None

        # As compressed-tensors chooses: by name, then by pattern, then by class.
        found = sorted(
            filter(matches, self._targets), key=lambda each: (each == kind, "re:" in each, each)
        )
        if not found or any(map(matches, self._ignored)):
            return None
        form = self._targets[found[0]]
        return replace(form, group_size=form.group_size or k) if isinstance(form, Codes) else form

    def matrix(self, tensors: Tensors, module: str, n: int, k: int) -> Matrix | None:
        form = self.form(module, k)
        if form is None or f"{module}.weight_scale" not in tensors:
            return None
        if isinstance(form, Codes):
            return _compressed_codes(tensors, module, n, k, form)
        assert isinstance(form, Int8)
        return _compressed_int8(tensors, module, n, k, form)


def _group_form(group: Fields, dtype: str) -> Codes | Int8:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if group.literal("output_activations"):
        raise group.unsupported("output_activations")
    for part in weights, inputs:
        if part.text("type", "int") != "int":
            raise part.unsupported("type", "int")
    grouped = weights.literal("group_size", -1) != -1
    strategy = weights.text("strategy", "group" if grouped else "channel")
    symmetric = weights.flag("symmetric", True)
    if not inputs.values:
        if strategy not in ("tensor", "channel", "group"):
            raise weights.unsupported("strategy", "tensor, channel and group")
        size = _group_size(weights, None) if strategy == "group" else 0
        return Codes(_bits(weights, "num_bits", (4, 8)), size, not symmetric, dtype)

    if _bits(weights, "num_bits", (4, 8)) != 8 or strategy == "group" or not symmetric:
        raise group.unsupported("input_activations", "beside symmetric int8 weights, not grouped")
    if strategy not in ("tensor", "channel"):
        raise weights.unsupported("strategy", "tensor and channel")
    _bits(inputs, "num_bits", (8,))
    dynamic = inputs.flag("dynamic")
    finest = "token" if dynamic else "tensor"
    if inputs.text("strategy", finest) != finest:
        raise inputs.unsupported("strategy", "token if dynamic, and tensor if not")
    return Int8(inputs.flag("symmetric", True), None if dynamic else 1.0)


def _by_row(tensors: Tensors, name: str, n: int, groups: int) -> np.ndarray:
    """Scales or zero points, of which one may serve the whole tensor."""
    stored = tensors.read(name)
    if stored.size != 1 or groups != 1:
        check_shape(name, (*stored.shape, 1) if stored.ndim == 1 else stored.shape, (n, groups))
    return np.broadcast_to(stored.reshape(-1, groups), (n, groups))


def _compressed_codes(tensors: Tensors, module: str, n: int, k: int, form: Codes) -> Matrix:
    form = _in_stored_order(form, tensors, f"{module}.weight_g_idx", k)
    bits, groups = form.bits, math.ceil(k / form.group_size)
    packed, zeros = f"{module}.weight_packed", f"{module}.weight_zero_point"
    if packed in tensors:
        tensors.claim(packed, (n, _words(k, bits)), _WORDS)
    else:
        tensors.claim(f"{module}.weight", (n, k), ("I8",))
    form = _with_scales(form, tensors, f"{module}.weight_scale", None)
    tensors.unused.discard(f"{module}.weight_shape")
    if not form.zero_points:
        tensors.unused.discard(zeros)
    packed_zeros = form.zero_points and tensors.claim(zeros, None, ("I8", "I32")) == "I32"
    if packed_zeros:
        tensors.claim(zeros, (_words(n, bits), groups), _WORDS)

    def unsigned(signed: np.ndarray) -> np.ndarray:
        return signed.astype(np.uint8) + np.uint8(1 << bits - 1)

    def read() -> Rows:
        rows = {"scales": _by_row(tensors, f"{module}.weight_scale", n, groups)}
        if packed in tensors:
            rows["codes"] = _unpacked(tensors.read(packed), bits)[:, :k]
        else:
            rows["codes"] = unsigned(tensors.read(f"{module}.weight"))
        if packed_zeros:
            rows["zero_points"] = _unpacked(tensors.read(zeros).T, bits)[:, :n].T
        elif form.zero_points:
            rows["zero_points"] = unsigned(_by_row(tensors, zeros, n, groups))
        return rows

    return Matrix(module, n, k, form, read)


def _compressed_int8(tensors: Tensors, module: str, n: int, k: int, form: Int8) -> Matrix:
    def one(name: str, *types: tuple[str, ...]) -> float:
        tensors.claim(f"{module}.{name}", None, *types)
        return _by_row(tensors, f"{module}.{name}", 1, 1).item()

    tensors.claim(f"{module}.weight", (n, k), ("I8",))
    tensors.claim(f"{module}.weight_scale", None)
    if form.input_scale is not None:
        zero = None if form.symmetric else int(one("input_zero_point", ("I8", "I32")))
        form = Int8(form.symmetric, one("input_scale"), zero)
    tensors.unused -= {f"{module}.weight_zero_point", f"{module}.input_zero_point"}

    def read() -> Rows:
        scale = _by_row(tensors, f"{module}.weight_scale", n, 1)[:, 0].astype(np.float32)
        return {"weight": tensors.read(f"{module}.weight"), "weight_scale": scale}

    return Matrix(module, n, k, form, read)
