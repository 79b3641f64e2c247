"""Arguments for a user's score function, and the function in float64, to check its kernel."""

from __future__ import annotations

from typing import Any

import numpy as np

from tecore.catalog import scoring
from tecore.catalog.evaluation import numpy_function
from tecore.catalog.graph import Node
from tecore.catalog.sample import Array, normal
from tecore.catalog.scoring import TracedScore
from tecore.reference.bounds import wide

REQUESTS = (1, 40), (35, 35), (5, 33)
_LENGTH = 96  # of each axis: enough for any distance between those requests' positions
_MAX_RANK = 3


class ScoreSample:
    """Raises LookupError if these arrays do not suit the function."""

    def __init__(self, traced: TracedScore) -> None:
        self._traced = traced
        self.given: dict[str, Any] = {each.name: each.default or 1.5 for each in traced.arguments}
        for seed, (name, dtype, rank) in enumerate(traced.forms):
            if rank > _MAX_RANK:
                raise LookupError(f"there is no sample of {rank} dimensions for {name}")
            values = normal(seed, (_LENGTH,) * rank, np.float32)
            is_float = scoring.SEEN_AS[dtype] == "float32"
            self.given[name] = (values if is_float else values > -0.5).astype(dtype)

    @property
    def kernel_arguments(self) -> dict[str, Any]:
        flags = {form.name for form in self._traced.forms if form.dtype == "bool"}
        return {
            scoring.parameter_name(name): value.view(np.uint8) if name in flags else value
            for name, value in self.given.items()
        }

    def require_within(self, heads: int) -> None:
        """Every read must lie in its array, wherever causal attention makes it."""
        head, query, key = np.ogrid[:heads, : REQUESTS[0][1], : REQUESTS[0][1]]
        values = self._values(np.zeros(1), head, query, key)
        for name, index, _, _, guard in self._traced.graph.reads:
            counts = (key <= query) & (True if guard is None else values[guard])
            if np.any(counts & ((values[index] < 0) | (values[index] >= _LENGTH))):
                raise LookupError(f"the function reads beyond a sample of {name}")

    def __call__(self, z: Array, head: int, query: Array, key: Array) -> Array:
        return np.broadcast_to(self._values(z, head, query, key)[self._traced.value], z.shape)

    def _values(self, z: Array, head: Any, query: Array, key: Array) -> list[Any]:
        named = {**self.given, scoring.HEAD: head, scoring.QUERY: query}

        def value(node: Node, inputs: list[Any]) -> Any:
            if node.kind == "constant":
                return np.array(float(node.text)).astype(node.dtype.replace("float32", "float64"))
            if node.kind == "load" and node.text != scoring.SCORE:
                found = named[node.text][tuple(np.clip(each, 0, _LENGTH - 1) for each in inputs)]
                return wide(found) if node.dtype == "float32" else found.astype(node.dtype)
            if node.kind == "to_integer":
                return np.asarray(inputs[0]).astype(node.dtype)
            if node.kind in ("load", "position"):
                return z if node.kind == "load" else key
            return numpy_function(node.kind)(*inputs) if inputs else named.get(node.text, _LENGTH)

        with np.errstate(all="ignore"):
            return self._traced.graph.fold(value)
