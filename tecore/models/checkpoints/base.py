"""What every reader offers. Weights are asked for by the names that transformers gives them."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tecore.models.config import Config, family_of
from tecore.models.family import Family
from tecore.models.matrices import Matrix, Rows

_WORDS_IN_A_SUM = 512


@dataclass(frozen=True)
class ExpertLayout:
    """How a family says that one layer's experts are stored."""

    count: int
    inner: int
    hidden: int
    parts: tuple[str, ...]  # one expert's modules: its gate if it has one, up, and down
    alternates: bool  # whether the kernel wants the rows of gate and up in turn
    bias: bool
    transposed: bool

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.count, self.inner, self.hidden

    @property
    def up_rows(self) -> int:
        return (len(self.parts) - 1) * self.inner


class Checkpoint(ABC):
    """Asking for a matrix checks its presence and its shape, but reads nothing."""

    def __init__(self, config: Mapping[str, Any], family: Family | None = None) -> None:
        self.family = family or family_of(config)
        self.config = Config(config, self.family)
        self._digests: dict[str, str] = {}  # of what has been read, by name

    @abstractmethod
    def _matrix(self, module: str, n: int, k: int, bias: bool, transposed: bool) -> Matrix: ...

    @abstractmethod
    def _vector(self, name: str, shape: tuple[int, ...], plus_one: bool) -> np.ndarray: ...

    @abstractmethod
    def _experts(self, module: str, layout: ExpertLayout) -> tuple[Matrix, Matrix]: ...

    def matrix(
        self, module: str, n: int, k: int, bias: bool = False, transposed: bool = False
    ) -> Matrix:
        return self._watched(module, self._matrix(module, n, k, bias, transposed))

    def vector(self, name: str, shape: tuple[int, ...], plus_one: bool = False) -> np.ndarray:
        """A small tensor, in float32. With `plus_one`, 1 more than transformers' parameter."""
        values = self._vector(name, shape, plus_one)
        self._digests[name] = _digest(values)
        return values

    def experts(self, module: str, layout: ExpertLayout) -> tuple[Matrix, Matrix]:
        """Every expert's gate and up, and every expert's down, each stacked along their rows."""
        up, down = self._experts(module, layout)
        return self._watched(f"{module}.up", up), self._watched(f"{module}.down", down)

    def embedding(self, module: str, n: int, k: int, may_be_tied: bool) -> Matrix:
        return self.matrix(module, n, k)

    def head(
        self, module: str, n: int, k: int, bias: bool, tied_to: Matrix | None
    ) -> tuple[Matrix, bool]:
        """The head, and whether it serves as the embedding `tied_to` as well."""
        if tied_to is None:
            return self.matrix(module, n, k, bias), False
        offsets = self.vector(f"{module}.bias", (n,)) if bias else None
        return tied_to if offsets is None else tied_to.with_bias(offsets.copy), True

    def has(self, name: str) -> bool:
        """Whether that tensor or module is stored."""
        return False

    def ignore(self, name: str) -> None:  # noqa: B027
        """Count that tensor or module as used."""

    def unused(self) -> Iterable[str]:
        """The stored tensors that nobody has asked for, and that might change the maths."""
        return ()

    def fingerprint(self) -> str:
        """Of the weights that have been read, as they are stored."""
        return hashlib.sha256(repr(sorted(self._digests.items())).encode()).hexdigest()

    def _watched(self, name: str, matrix: Matrix) -> Matrix:
        digests = self._digests

        def read() -> Rows:
            rows = matrix.read()
            digests[name] = " ".join(_digest(rows[key]) for key in sorted(rows))
            return rows

        return replace(matrix, read=read)


def _digest(array: np.ndarray) -> str:
    """Summing first keeps pace with the memory, where hashing every byte would double a load."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    whole = len(data) - len(data) % (8 * _WORDS_IN_A_SUM)
    sums = data[:whole].view(np.uint64).reshape(-1, _WORDS_IN_A_SUM).sum(1)
    return hashlib.sha256(sums.tobytes() + data[whole:].tobytes()).hexdigest()


def check_shape(name: str, found: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(found) != tuple(wanted):
        raise ValueError(
            f"the tensor {name} has shape {list(found)}; the model's sizes call for {list(wanted)}"
        )


def missing(name: str) -> ValueError:
    return ValueError(f"the tensor {name} is missing")
