"""The checkpoint that a config describes, for when only sizes and formats matter."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tecore.models.checkpoints.base import Checkpoint, ExpertLayout
from tecore.models.config import quantization_config
from tecore.models.family import Family
from tecore.models.matrices import Floats, Matrix, Rows
from tecore.models.quantization import Scheme, read_scheme
from tecore.runtime.arrays import NUMPY_DTYPES

_POOL = (1 << 20) - 3  # a prime, so that rows do not repeat


@functools.lru_cache(1)
def _random_weights(dtype: str) -> np.ndarray:
    normal = np.random.default_rng(0).standard_normal(_POOL, np.float32)
    return (normal / 50).astype(NUMPY_DTYPES[dtype])


class DeclaredCheckpoint(Checkpoint):
    """Its float weights are random; quantised ones cannot be read.

    With `sizes_only`, it takes every weight to be a float, whatever the config says.
    """

    def __init__(
        self, config: Mapping[str, Any], family: Family | None = None, sizes_only: bool = False
    ) -> None:
        super().__init__(config, family)
        self._dtype = self.config.dtype
        quantization = quantization_config(config)
        self._scheme = Scheme() if sizes_only else read_scheme(quantization, self._dtype)

    def _matrix(self, module: str, n: int, k: int, bias: bool, transposed: bool) -> Matrix:
        def read() -> Rows:
            return {"weight": np.resize(_random_weights(self._dtype), (n, k))}

        return Matrix(module, n, k, self._scheme.form(module, k) or Floats(self._dtype), read)

    def _vector(self, name: str, shape: tuple[int, ...], plus_one: bool) -> np.ndarray:
        return np.full(shape, 0.75, np.float32)  # not 1, which the fuser may leave out

    def _experts(self, module: str, layout: ExpertLayout) -> tuple[Matrix, Matrix]:
        return (
            self._matrix(module, layout.count * layout.up_rows, layout.hidden, False, False),
            self._matrix(module, layout.count * layout.hidden, layout.inner, False, False),
        )
