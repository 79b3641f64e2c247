"""What every scheme of quantisation offers, and what they share."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tecore.catalog.spec import MAX_FEATURES
from tecore.formats.weights import CODE_BITS
from tecore.models.fields import Fields
from tecore.models.matrices import Codes, Form, Matrix
from tecore.models.tensors import NamedTensors, check_shape

# Stored for engines that round inputs, keys and values to 8 or 4 bits. tecore keeps more of them.
_ROUNDING_SCALES = (
    "input_scale input_global_scale input_scale_ub activation_scale "
    "q_scale k_scale v_scale kv_scale q_zero_point k_zero_point v_zero_point"
).split()


class Activations(NamedTuple):
    """How a W8A8 layer quantises its input."""

    dynamic: bool = True
    symmetric: bool = True


class Scheme:
    """No quantisation."""

    def form(self, module: str, k: int) -> Form | None:
        """How the config says that a module is stored; None for floats."""
        return None

    def matrix(self, tensors: NamedTensors, module: str, n: int, k: int) -> Matrix | None:
        """The module's weights, unless they are stored as floats."""
        return None

    def activations(self) -> list[Activations]:
        """The ways in which its W8A8 layers quantise their input."""
        return []


def unpacked(words: np.ndarray, bits: int) -> np.ndarray:
    """The fields of each row's words, lowest first. A field may straddle two words."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets
    if bits == 4:
        spread = octets.astype(np.uint16)
        return ((spread | spread << 4) & 0x0F0F).view(np.uint8)
    runs = octets.reshape(*octets.shape[:-1], -1, bits)  # of eight fields
    fields = np.empty((*runs.shape[:-1], 8), np.uint8)
    for nth in range(8):
        byte, shift = divmod(nth * bits, 8)
        fields[..., nth] = runs[..., byte] >> shift
        if shift + bits > 8:
            fields[..., nth] |= runs[..., byte + 1] << 8 - shift
    fields &= (1 << bits) - 1
    return fields.reshape(*octets.shape[:-1], -1)


def word_count(fields: int, bits: int, word_bits: int = 32) -> int:
    return math.ceil(fields * bits / word_bits)


def read_bits(config: Fields, key: str, allowed: Sequence[int] = CODE_BITS) -> int:
    allowed = [each for each in allowed if each in CODE_BITS]
    if (bits := config.size(key, 64)) not in allowed:
        raise config.unsupported(key, " or ".join(map(str, allowed)))
    return bits


def read_group_size(config: Fields, default: int | None = 128) -> int:
    """0 stands for whole rows."""
    key = config.first("group_size", "q_group_size")
    return 0 if config.literal(key) == -1 else config.size(key, MAX_FEATURES, default)


def in_stored_order(form: Codes, tensors: NamedTensors, name: str, k: int) -> Codes:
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


def by_row(tensors: NamedTensors, name: str, n: int, groups: int) -> np.ndarray:
    """Scales or zero points as [n, groups]. One may serve the whole tensor."""
    stored = tensors.read(name)
    if stored.size != 1 or groups != 1:
        check_shape(name, (*stored.shape, 1) if stored.ndim == 1 else stored.shape, (n, groups))
    return np.broadcast_to(stored.reshape(-1, groups), (n, groups))


def finite(name: str, scales: np.ndarray) -> np.ndarray:
    """The same scales, unless one is infinite or NaN."""
    if not (good := np.isfinite(scales)).all():
        raise ValueError(f"the tensor {name} holds {scales[~good][0]}; wanted finite scales")
    return scales


def ignore_rounding_scales(tensors: NamedTensors, module: str) -> None:
    for holder in module, module.rpartition(".")[0]:
        tensors.unused -= {f"{holder}.{name}" for name in _ROUNDING_SCALES}


def spellings(module: str) -> tuple[str, ...]:
    """A config may name modules as they are inside a multimodal model."""
    return module, f"language_model.{module}", module.replace(".", ".language_model.", 1)


def matches(pattern: str, module: str) -> bool:
    """Whether a config's regular expression matches the start of a module's name."""
    try:
        return any(re.match(pattern, name) for name in spellings(module))
    except re.error as error:
        raise ValueError(f"the pattern {pattern!r} of the config is bad: {error}") from None


def usually_floats(module: str) -> bool:
    """Whether quantisers leave it alone unless told otherwise: an embedding, a head or a router."""
    return ".layers." not in module or module.endswith((".gate", ".router"))
