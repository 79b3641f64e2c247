"""What every reader offers. Weights are asked for by the names that transformers gives them."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tecore.models.checkpoints.adapters import Adapter
from tecore.models.config import Config, family_of
from tecore.models.family import Family
from tecore.models.fields import MAX_COUNT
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
    transposed: bool | None  # None leaves it to each tensor's shape

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.count, self.inner, self.hidden

    @property
    def up_rows(self) -> int:
        return (len(self.parts) - 1) * self.inner


class Checkpoint(ABC):
    """Asking for a matrix checks its presence and its shape, but reads nothing."""

    adapter: Adapter | None = None

    def __init__(self, config: Mapping[str, Any], family: Family | None = None) -> None:
        self.family = family or family_of(config)
        self.config = Config(config, self.family)
        self._digests: dict[str, str] = {}  # of what has been read, by name

    @abstractmethod
    def _matrix(self, module: str, n: int, k: int, bias: bool, transposed: bool) -> Matrix: ...

    @abstractmethod
    def _vector(self, name: str, shape: tuple[int, ...], plus_one: bool) -> np.ndarray: ...

    @abstractmethod
    def _experts(self, module: str, layout: ExpertLayout) -> Sequence[Matrix]: ...

    def matrix(
        self, module: str, n: int, k: int, bias: bool = False, transposed: bool = False
    ) -> Matrix:
        matrix = self._matrix(module, n, k, bias, transposed)
        weight = self._replacement(f"{module}.weight", (k, n) if transposed else (n, k))
        if weight is not None:
            matrix = matrix.with_weight(weight.T if transposed else weight)
        return self._watched(module, matrix)

    def vector(self, name: str, shape: tuple[int, ...], plus_one: bool = False) -> np.ndarray:
        """A small tensor, in float32. With `plus_one`, 1 more than transformers' parameter."""
        values = self._vector(name, shape, plus_one)
        if (trained := self._replacement(name, shape)) is not None:
            values = trained.astype(np.float32) + np.float32(plus_one)
        self._digests[name] = _digest(values)
        return values

    def experts(self, module: str, layout: ExpertLayout) -> list[Matrix]:
        """Every expert's gate and up, and every expert's down, each stacked along their rows. Gates
        that are stored otherwise than the ups come first, as a matrix of their own."""
        stacks = enumerate(self._experts(module, layout))
        return [self._watched(f"{module}.{nth}", each) for nth, each in stacks]

    def low_rank(
        self, module: str, n: int, k: int, is_table: bool = False
    ) -> tuple[Matrix, Matrix] | None:
        """A and B, if the adapter adds B(Ax) to a module's result. A table's A is a table too."""
        if not self.adapter or (found := self.adapter.factors(module, n, k, is_table)) is None:
            return None
        a = Matrix.of_floats(f"{module}.lora_A", found.a.T if is_table else found.a)
        b = Matrix.of_floats(f"{module}.lora_B", found.b)
        return self._watched(a.name, a), self._watched(b.name, b)

    def _replacement(self, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
        return self.adapter.replacement(name, shape) if self.adapter else None

    def embedding(self, module: str, n: int, k: int, may_be_tied: bool) -> Matrix:
        return self.matrix(module, n, k)

    def head(
        self, module: str, n: int, k: int, bias: bool, tied_to: Matrix | None
    ) -> tuple[Matrix, bool]:
        """The head, and whether it serves as the embedding `tied_to` as well."""
        if tied_to is None:
            return self.matrix(module, n, k, bias), False
        head, is_tied = self._tied_head(module, bias, tied_to)
        if (weight := self._replacement(f"{module}.weight", (n, k))) is not None:
            return self._watched(module, head.with_weight(weight)), False
        if self.adapter and self.adapter.unties_embedding:
            raise ValueError(f"the adapter replaces the embedding, but not the {module} tied to it")
        return head, is_tied

    def _tied_head(self, module: str, bias: bool, table: Matrix) -> tuple[Matrix, bool]:
        offsets = self.vector(f"{module}.bias", (table.n,)) if bias else None
        return table if offsets is None else table.with_bias(offsets.copy), True

    def has(self, name: str) -> bool:
        """Whether that tensor or module is stored."""
        return False

    def ignore(self, name: str) -> None:  # noqa: B027
        """Count that tensor or module as used."""

    def unused(self) -> Iterable[str]:
        """The stored tensors that nobody has asked for, and that might change the maths."""
        return [*self._left_over(), *(self.adapter.unused() if self.adapter else ())]

    def _left_over(self) -> Iterable[str]:
        return ()

    def _draft_layers(self) -> range:
        """The indices of a draft head's layers, which follow the model's own."""
        first = self.config.num_hidden_layers
        return range(first, first + self.config.count("num_nextn_predict_layers", MAX_COUNT))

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
