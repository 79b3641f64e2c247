"""Weights of 8-bit and 4-bit floats: FP8, NVFP4 and MXFP4, under each maker's names."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Callable

import numpy as np

from tecore.catalog.spec import MAX_FEATURES
from tecore.models.fields import Fields
from tecore.models.matrices import Blocks, Codes, Form, Fp8, Matrix, Rows, stacked
from tecore.models.quantization.scheme import (
    Scheme,
    by_row,
    finite,
    ignore_rounding_scales,
    spellings,
    unpacked,
    usually_floats,
)
from tecore.models.tensors import DTYPES, FLOATS, NamedTensors, check_shape

Block = tuple[int, int]  # the rows and columns that share a scale

_E8M0 = ("F8_E8M0", "U8")  # a power of two; writers without that type store its bits
_NVFP4_BLOCK = 64  # GGUF's, of four scales
_E2M1_DOUBLED = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])


def fp8_matrix(
    tensors: NamedTensors, module: str, n: int, k: int, scale: str, block: Block | None
) -> Matrix:
    """`scale` names the tensor of scales: one in all, one for each row, or one for each `block`."""
    stored = tensors.claim(f"{module}.weight", None, ("F8_E4M3", "U32"))  # MLX packs four in a word
    tensors.claim(f"{module}.weight", (n, k // DTYPES[stored].itemsize), (stored,))
    is_e8m0 = tensors.claim(scale, None, (*FLOATS, *_E8M0)) in _E8M0
    given = tensors.read(scale)
    shape = tuple(size for size in given.shape if size != 1)
    blocks = () if block is None else (math.ceil(n / block[0]), math.ceil(k / block[1]))
    if block is None or shape != tuple(size for size in blocks if size != 1):
        if shape not in ((), (n,)):
            tensors.claim(scale, blocks or (n, 1), (*FLOATS, *_E8M0))  # which says what is wrong
        block, blocks = (1 if shape else n, k), (given.size, 1)
    rows, columns = block

    def read() -> Rows:
        scales = given.view(DTYPES["F8_E8M0"]) if is_e8m0 else given
        scales = finite(scale, scales.astype(np.float32)).reshape(blocks)
        starts = np.arange(0, k, form.group_size)
        return {
            "weight": tensors.read(f"{module}.weight").view(np.uint8),
            "scales": scales[np.arange(n)[:, None] // rows, starts // columns],
        }

    form = Fp8.of(columns, k)
    return Matrix(module, n, k, form, read)


def _fp4_codes(tensors: NamedTensors, name: str, n: int, k: int) -> Callable[[], np.ndarray]:
    """Claims E2M1 values that lie two to a byte, the first in the low bits."""
    stored = tensors.claim(name, None, ("U8", "U32"))
    tensors.claim(name, (n, math.ceil(k / 2 / DTYPES[stored].itemsize)), (stored,))
    return lambda: unpacked(tensors.read(name), 4)


def _halves_in_bytes(codes: np.ndarray, group: int) -> np.ndarray:
    """As GGUF holds them: a group's first half in the low bits, and its second in the high."""
    groups = codes.reshape(len(codes), -1, group)
    return groups[..., : group // 2] | groups[..., group // 2 :] << 4


def _check_depth(name: str, k: int, group: int) -> None:
    if k % group:
        raise ValueError(f"the tensor {name} has rows of {k}; wanted a multiple of {group}")


def nvfp4_form(k: int) -> Form:
    """Rows that GGUF's blocks do not fit are held as integers: twice an E2M1 value is one."""
    return Codes(5, 16, False, "float32") if k % _NVFP4_BLOCK else Blocks("NVFP4", scaled=True)


def nvfp4_matrix(
    tensors: NamedTensors, module: str, n: int, k: int, names: tuple[str, str], factor: float
) -> Matrix:
    """`names` is the codes' and the E4M3 scales'. `factor` multiplies the whole tensor."""
    _check_depth(names[0], k, 16)
    codes, form = _fp4_codes(tensors, names[0], n, k), nvfp4_form(k)
    tensors.claim(names[1], (n, k // 16), ("F8_E4M3", "U8"))

    def read() -> Rows:
        bits = tensors.read(names[1]).view(np.uint8)
        scales = bits.view(DTYPES["F8_E4M3"])
        if bits.max(initial=0) >= 0x7F:
            found = scales[bits >= 0x7F][0]
            raise ValueError(f"the tensor {names[1]} holds {found}; wanted finite, positive scales")
        if isinstance(form, Codes):
            levels = (_E2M1_DOUBLED + 16).astype(np.uint8)
            halved = scales.astype(np.float32) * np.float32(factor / 2)
            return {"codes": levels[codes()], "scales": halved}
        parts = bits.reshape(n, -1, 4), _halves_in_bytes(codes(), 16).reshape(n, -1, 32)
        data = np.concatenate(parts, axis=2).reshape(n, -1)
        return {"data": data, "row_scales": np.full(n, factor, np.float32)}

    return Matrix(module, n, k, form, read)


def tensor_scale(tensors: NamedTensors, name: str, inverted: bool = False) -> float:
    """NVFP4's one float32 scale, as a factor. An `inverted` one is stored as a divisor."""
    tensors.claim(name, None)
    stored = np.float32(by_row(tensors, name, 1, 1).item())
    with np.errstate(all="ignore"):
        factor = 1 / stored if inverted else stored
    if not np.isfinite([stored, factor]).all():
        raise ValueError(f"the tensor {name} holds {stored}, which gives no finite scale")
    return float(factor)


def mxfp4_matrix(
    tensors: NamedTensors, module: str, n: int, k: int, names: tuple[str, str]
) -> Matrix:
    """`names` is the codes' and the scales'. A block becomes GGUF's block of the same values."""
    _check_depth(names[0], k, 32)
    codes = _fp4_codes(tensors, names[0], n, k)
    tensors.claim(names[1], (n, k // 32), _E8M0)

    def read() -> Rows:
        bits = tensors.read(names[1]).view(np.uint8)
        if bits.max(initial=0) == 0xFF:
            raise ValueError(f"the tensor {names[1]} holds nan; wanted finite scales")
        parts = bits[..., None], _halves_in_bytes(codes(), 32)
        return {"data": np.concatenate(parts, axis=2).reshape(n, -1)}

    return Matrix(module, n, k, Blocks("MXFP4"), read)


def read_block(config: Fields, key: str) -> Block | None:
    if not (sizes := config.items(key, int, 2)):
        return None
    if not all(0 < size <= MAX_FEATURES for size in sizes):
        raise config.wrong(key, "two positive sizes")
    return sizes[0], sizes[1]


def _is_listed(patterns: list[str], module: str) -> bool:
    """Whether a list of modules to leave in floats has it: as a part of its name, or a wildcard."""
    return any(
        f".{pattern}." in f".{name}." or fnmatch.fnmatchcase(name, pattern)
        for pattern in patterns
        for name in spellings(module)
    )


class Mxfp4(Scheme):
    """gpt-oss's experts."""

    def form(self, module: str, k: int) -> Form | None:
        return Blocks("MXFP4") if module.endswith(".experts") else None

    def stacked(self, tensors: NamedTensors, name: str, count: int, n: int, k: int) -> Matrix:
        names = f"{name}_blocks", f"{name}_scales"
        tensors.claim(names[0], (count, n, k // 32, 16), ("U8",))
        tensors.claim(names[1], (count, n, k // 32), ("U8",))
        rows = NamedTensors({each: tensors.read(each).reshape(count * n, -1) for each in names})
        return mxfp4_matrix(rows, name, count * n, k, names)


class Fp8Scheme(Scheme):
    """transformers' "fp8" and "fbgemm_fp8". `weight_scale_inv` multiplies, despite its name."""

    def __init__(self, config: Fields) -> None:
        for key, allowed in ("fmt", "e4m3"), ("expert_dtype", "fp8"):
            if config.text(key, allowed) != allowed:
                raise config.unsupported(key, allowed)
        usual = (128, 128) if "weight_block_size" not in config.nulls else None
        self._block = read_block(config, "weight_block_size") or usual
        self._floats = config.items(config.first("modules_to_not_convert", "ignored_layers"), str)

    def form(self, module: str, k: int) -> Form | None:
        if usually_floats(module) or _is_listed(self._floats, module):
            return None
        return Fp8.of(self._block[1] if self._block else k, k)

    def matrix(self, tensors: NamedTensors, module: str, n: int, k: int) -> Matrix | None:
        ignore_rounding_scales(tensors, module)
        if tensors.type_of(f"{module}.weight") != "F8_E4M3":
            return None
        scale = f"{module}.weight_scale"
        scale = scale if scale in tensors else f"{scale}_inv"
        return fp8_matrix(tensors, module, n, k, scale, self._block)

    def stacked(
        self, tensors: NamedTensors, name: str, shape: tuple[int, int, int], transposed: bool
    ) -> Matrix:
        """All experts in one tensor of `shape`, or with its last two axes swapped."""
        (count, n, k), scale = shape, f"{name}_scale_inv"
        tensors.claim(name, (count, k, n) if transposed else shape, ("F8_E4M3",))
        tensors.claim(scale, None, (*FLOATS, *_E8M0))
        tensors.unused.discard(f"{name}_activation_scale")
        check_shape(scale, tensors.shape_of(scale)[:1], (count,))

        def expert(index: int) -> Matrix:
            own = {f"{name}.weight": tensors.read(name)[index], scale: tensors.read(scale)[index]}
            views = NamedTensors({key: each.T if transposed else each for key, each in own.items()})
            return fp8_matrix(views, name, n, k, scale, self._block)

        return stacked([expert(index) for index in range(count)])


class ModelOpt(Scheme):
    """NVIDIA's. Each module's tensors say how it is stored, so a model may mix FP8 and NVFP4."""

    _ALGORITHMS = "nvfp4 w4a16_nvfp4 fp8 fp8_per_channel_per_token fp8_pb_wo mixed_precision"

    def __init__(self, config: Fields) -> None:
        if "quantization" in config:  # as hf_quant_config.json has it
            config = config.section("quantization")
        if "quant_algo" not in config:
            raise ValueError(f"{config.path}quant_algo is missing")
        self._algorithm = config.text("quant_algo")
        if self._algorithm not in self._ALGORITHMS.split():
            raise config.unsupported("quant_algo", self._ALGORITHMS.upper().replace(" ", ", "))
        self._floats = config.items(config.first("ignore", "exclude_modules"), str)
        self._layers = config.section("quantized_layers")

    def form(self, module: str, k: int) -> Form | None:
        algorithm = self._algorithm
        if algorithm == "mixed_precision":
            algorithm = self._layers.section(self._layers.first(*spellings(module))).text(
                "quant_algo"
            )
        if not algorithm or usually_floats(module) or _is_listed(self._floats, module):
            return None
        return nvfp4_form(k) if "nvfp4" in algorithm else Fp8.of(k, k)

    def matrix(self, tensors: NamedTensors, module: str, n: int, k: int) -> Matrix | None:
        ignore_rounding_scales(tensors, module)
        weight, scale = f"{module}.weight", f"{module}.weight_scale"
        if tensors.type_of(weight) == "F8_E4M3":
            return fp8_matrix(tensors, module, n, k, scale, (128, 128))
        if tensors.type_of(weight) != "U8":
            return None
        factor = tensor_scale(tensors, f"{module}.weight_scale_2")
        return nvfp4_matrix(tensors, module, n, k, (weight, scale), factor)
