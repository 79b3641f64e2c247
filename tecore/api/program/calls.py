"""A recorded call, and the arguments that change from run to run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tecore.runtime.arrays import NUMPY_DTYPES
from tecore.runtime.kernel import Kernel


class Varying:
    """The base of an array whose first length varies. NumPy leads every view of it back here."""

    def __init__(self, name: str, array: np.ndarray, moved: int = 0) -> None:
        self.name, self.array = name, array
        interface = array.view(f"V{array.itemsize}").__array_interface__
        address, read_only = interface["data"]
        self.__array_interface__ = {**interface, "data": (address + moved, read_only)}

    def view(self) -> np.ndarray:
        return np.asarray(self).view(self.array.dtype)

    @staticmethod
    def behind(value: Any) -> Varying | None:
        while isinstance(value, np.ndarray):
            value = value.base
        return value if isinstance(value, Varying) else None

    def rows_for_each(self, view: np.ndarray) -> int:
        """How many of the view's first axis go to one of the array's; 0 if that axis is lost."""
        if not view.ndim or len(view) % len(self.array):
            return 0
        ratio = len(view) // len(self.array)
        if len(self.array) == 1:  # then strides say nothing
            return ratio if view.ndim >= self.array.ndim else 0
        return ratio if view.strides[0] * ratio == self.array.strides[0] else 0


class Length(int):
    name: str


@dataclass
class Call:
    function: Callable[..., Any]
    values: tuple[Any, ...]
    keywords: dict[str, Any]
    kernel: Kernel | None  # None if only Python can make the call
    fetched: np.ndarray | None = None  # what to prefetch while waiting in earlier calls

    def arguments(self) -> list[tuple[dict[str, Any], Any]]:
        """Each of the kernel's parameters, with its value."""
        if self.kernel is None:
            return []
        return list(zip(self.kernel.record.parameters, self.values, strict=True))

    def largest_input(self) -> np.ndarray | None:
        arrays = [
            (each, value) for each, value in self.arguments() if isinstance(value, np.ndarray)
        ]
        inputs = [value for each, value in arrays if not each.get("written")]
        # An array of varying length is a buffer that an earlier call has only just written.
        fixed = (each for each in inputs if not Varying.behind(each))
        return max(fixed, key=lambda array: array.nbytes, default=None)

    def check(self) -> None:
        """What the kernel cannot see for itself."""
        for value in (*self.values, *self.keywords.values()):
            if (varying := Varying.behind(value)) and not varying.rows_for_each(value):
                raise ValueError(
                    f"a view of shape {value.shape} has lost the axis {varying.name}; "
                    "make it from the array that was given to `varying`"
                )
        for parameter, value in self.arguments():
            name, dtype = parameter["name"], parameter["dtype"]
            if "shape" not in parameter or value is None:
                continue
            if not isinstance(value, np.ndarray):
                raise TypeError(f"{name} is of type {type(value).__name__}; wanted a NumPy array")
            if value.dtype != NUMPY_DTYPES[dtype]:
                raise TypeError(f"{name} has dtype {value.dtype}; wanted {dtype}")
            if any(stride % value.itemsize for stride in value.strides):
                raise ValueError(f"{name} has strides {value.strides}; wanted whole elements")
            if parameter.get("written") and not value.flags.writeable:
                raise ValueError(f"{name} is read-only; wanted an array that can be written")
