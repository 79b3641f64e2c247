"""A checkpoint's tensors by name, and the account of which have been asked for."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import ml_dtypes
import numpy as np

from tecore.models.file_kinds import DamagedError

FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
# By safetensors' name for each.
DTYPES = {
    name: np.dtype(dtype)
    for name, dtype in {
        **FLOATS,
        "F64": "float64",
        "F8_E4M3": ml_dtypes.float8_e4m3fn,
        "F8_E5M2": ml_dtypes.float8_e5m2,
        "F8_E8M0": ml_dtypes.float8_e8m0fnu,
        "BOOL": "bool",
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    }.items()
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class NamedTensors:
    """The arrays may be mapped from a file, so that only what is used is read."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays = dict(arrays)
        self.unused = set(arrays)

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def type_of(self, name: str) -> str:
        """Its type's name, or "" if it is absent."""
        if name not in self:
            return ""
        dtype = self._arrays[name].dtype
        return _NAMES.get(dtype) or str(dtype)

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._arrays[name].shape

    def claim(
        self, name: str, shape: Sequence[int] | None, types: Collection[str] = tuple(FLOATS)
    ) -> str:
        """Check a tensor, without reading it, and return its type."""
        if name not in self:
            raise missing(name)
        if (found := self.type_of(name)) not in types:
            raise ValueError(f"the tensor {name} has type {found}; wanted {' or '.join(types)}")
        if shape is not None:
            check_shape(name, self._arrays[name].shape, shape)
        self.unused.discard(name)
        return found

    def read(self, name: str) -> np.ndarray:
        """Read-only, and perhaps a view of the file: copy what must outlive the loading."""
        return np.require(self._arrays[name], requirements="A")  # a file may not align its tensors

    def flatten_stack(self, module: str) -> None:
        """MLX gives a module's tensors a first axis of experts or heads. Merge it with the rows."""
        if not self.type_of(f"{module}.weight") or len(self.shape_of(f"{module}.weight")) != 3:
            return
        for name in (f"{module}.{kind}" for kind in ("weight", "bias", "scales", "biases")):
            if (array := self._arrays.get(name)) is not None:
                self._arrays[name] = array.reshape(math.prod(array.shape[:2]), *array.shape[2:])

    def same(self, first: str, second: str, rows: int = 1024) -> bool:
        """Whether two matrices of one shape and type are equal, reading a few rows at a time."""
        a, b = self.read(first), self.read(second)
        parts = (slice(start, start + rows) for start in range(0, len(a), rows))
        return all(a[part].tobytes() == b[part].tobytes() for part in parts)


def check_shape(name: str, found: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(found) != tuple(wanted):
        raise DamagedError(
            f"the tensor {name} has shape {list(found)}; the model's sizes call for {list(wanted)}"
        )


def missing(name: str) -> ValueError:
    return DamagedError(f"the tensor {name} is missing")
