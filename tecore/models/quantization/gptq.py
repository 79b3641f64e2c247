"""GPTQ and AWQ checkpoints, as GPTQModel, AutoGPTQ and AutoAWQ write them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tecore.models.fields import Fields
from tecore.models.matrices import Codes, Form, Matrix, Rows
from tecore.models.quantization.scheme import (
    Scheme,
    finite,
    in_stored_order,
    matches,
    read_bits,
    read_group_size,
    unpacked,
    usually_floats,
    word_count,
)
from tecore.models.tensors import FLOATS, NamedTensors

_WORD_TYPES = ("I32", "I16", "I8", "I64")  # GPTQModel's `pack_dtype`
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's eight columns


class _PackedIntegers(Scheme):
    """The fields that the two share. `dynamic` maps patterns of modules to other settings, or
    leaves them in floats if the pattern starts with "-:". The first pattern that matches wins."""

    def __init__(self, config: Fields, allowed_bits: Sequence[int], layouts: Sequence[str]) -> None:
        # A rotation or an EoRA adapter is applied while the model runs.
        for key in "is_marlin_format", "adapter", "rotation":
            if config.literal(key):
                raise config.unsupported(key)
        if config.text("backend") == "llm-awq":
            raise config.unsupported("backend")
        self._layout = _layout(config, layouts)
        self._head = config.flag("lm_head")
        bits = read_bits(config, config.first("bits", "w_bit", "wbits"), allowed_bits)
        self._usual = Codes(bits, read_group_size(config), True)
        self._exceptions: list[tuple[str, Codes | None]] = []
        dynamic = config.section("dynamic")
        for pattern in dynamic.values:
            if pattern.startswith("-:"):
                self._exceptions.append((pattern[2:], None))
                continue
            own = dynamic.section(pattern)
            for key in "adapter", "rotation":
                if own.literal(key):
                    raise own.unsupported(key)
            own = own.over({"bits": bits, "group_size": self._usual.group_size or -1})
            form = Codes(read_bits(own, "bits", allowed_bits), read_group_size(own), True)
            self._exceptions.append((pattern.removeprefix("+:"), form))

    def form(self, module: str, k: int) -> Form | None:
        if usually_floats(module) and not (self._head and module == "lm_head"):
            return None
        return self._codes(module, k)

    def _codes(self, module: str, k: int) -> Codes | None:
        found = (form for pattern, form in self._exceptions if matches(pattern, module))
        form = next(found, self._usual)
        return form and replace(form, group_size=min(form.group_size or k, k))

    def _stored_form(self, tensors: NamedTensors, module: str, n: int, k: int) -> Codes:
        """Of a module that has a `qweight`. Its scales are claimed."""
        if (form := self._codes(module, k)) is None:
            raise ValueError(f"the tensor {module}.qweight is stored, but `dynamic` leaves it out")
        scale_type = tensors.claim(f"{module}.scales", (math.ceil(k / form.group_size), n))
        return replace(form, scale_dtype=FLOATS[scale_type])


def _layout(config: Fields, allowed: Sequence[str]) -> str:
    """Its makers spell this field in three ways, and do not agree on which one wins."""
    names = ["checkpoint_format", "format", *["version"] * ("gemm" in allowed)]
    keys = [key for key in names if key in config]
    for key in keys:
        if config.text(key) not in allowed:
            raise config.unsupported(key, " and ".join(allowed))
        if config.text(key) != config.text(keys[0]):
            raise ValueError(f"{config.path}{keys[0]} and {key} disagree")
    return config.text(keys[0]) if keys else allowed[0]


def _scales(tensors: NamedTensors, module: str) -> np.ndarray:
    return finite(f"{module}.scales", tensors.read(f"{module}.scales")).T


class Gptq(_PackedIntegers):
    def __init__(self, config: Fields) -> None:
        super().__init__(config, (2, 3, 4, 8), ("gptq", "gptq_v2"))

    def matrix(self, tensors: NamedTensors, module: str, n: int, k: int) -> Matrix | None:
        if f"{module}.qweight" not in tensors:
            return None
        form = self._stored_form(tensors, module, n, k)
        form, bits = in_stored_order(form, tensors, f"{module}.g_idx", k), form.bits
        word = tensors.claim(f"{module}.qweight", None, _WORD_TYPES if bits != 3 else ("I32",))
        groups, word_bits = math.ceil(k / form.group_size), int(word[1:])
        tensors.claim(f"{module}.qweight", (word_count(k, bits, word_bits), n), (word,))
        tensors.claim(f"{module}.qzeros", (groups, word_count(n, bits, word_bits)), (word,))

        def read() -> Rows:
            words = tensors.read(f"{module}.qzeros")
            zeros = _zeros_of_v1(words, bits) if self._layout == "gptq" else unpacked(words, bits)
            return {
                "codes": unpacked(tensors.read(f"{module}.qweight").T, bits)[:, :k],
                "scales": _scales(tensors, module),
                "zero_points": zeros[:, :n].T,
            }

        return Matrix(module, n, k, form, read)


def _zeros_of_v1(words: np.ndarray, bits: int) -> np.ndarray:
    """Version 1 stores each zero point less 1. GPTQModel subtracts from whole words, so a 0 borrows
    from its neighbour; only 3-bit fields, which straddle words, are taken one by one."""
    if bits == 3:
        return unpacked(words, bits) + 1 & 7
    unsigned = words.view(f"u{words.itemsize}")
    ones = np.iinfo(unsigned.dtype).max // ((1 << bits) - 1)
    return unpacked(unsigned + unsigned.dtype.type(ones), bits)


class Awq(_PackedIntegers):
    """With `zero_point: false`, GPTQModel still stores zero points, which are all 8."""

    def __init__(self, config: Fields) -> None:
        super().__init__(config, (4,), ("gemm",))

    def matrix(self, tensors: NamedTensors, module: str, n: int, k: int) -> Matrix | None:
        if f"{module}.qweight" not in tensors:
            return None
        form = self._stored_form(tensors, module, n, k)
        tensors.claim(f"{module}.qweight", (k, word_count(n, 4)), ("I32",))
        groups = math.ceil(k / form.group_size)
        tensors.claim(f"{module}.qzeros", (groups, word_count(n, 4)), ("I32",))

        def rows_of(name: str) -> np.ndarray:
            nibbles = unpacked(tensors.read(f"{module}.{name}"), 4)
            return nibbles.T[np.arange(n) // 8 * 8 + np.resize(_AWQ_ORDER, n)]

        def read() -> Rows:
            scales = _scales(tensors, module)
            return {"codes": rows_of("qweight"), "scales": scales, "zero_points": rows_of("qzeros")}

        return Matrix(module, n, k, form, read)
