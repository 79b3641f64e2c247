"""Position biases, and masks that are more than padding, causality and a window, as a score."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from tecore.api.score import score
from tecore.catalog.lazy import te


@score
def masked_and_biased(
    z: Any, head: Any, query: Any, key: Any, first: Any, allowed: Any = None, bias: Any = None
) -> Any:
    """`first` holds the position of the first query."""
    at = head, query - first[0], key
    z = z if bias is None else z + bias[at]
    return z if allowed is None else te.if_then_else(allowed[at], z, -math.inf)


class Terms(NamedTuple):
    """Each broadcasts to [rows, heads, queries, keys]."""

    allowed: torch.Tensor | None = None
    bias: torch.Tensor | None = None

    @property
    def differ_by_row(self) -> bool:
        return any(each is not None and len(each) > 1 for each in self)

    def plus(self, bias: torch.Tensor | None) -> Terms:
        if bias is None or self.bias is None:
            return Terms(self.allowed, self.bias if bias is None else bias)
        return Terms(self.allowed, self.bias + bias)

    def arguments(self, row: int, shape: tuple[int, int, int], first: int) -> dict[str, Any]:
        """Of `KVCache.attend`, for one row's [heads, queries, keys]."""
        held = {name: x[row % len(x)] for name, x in self._asdict().items() if x is not None}
        dense = {name: x if x.stride(-1) == 1 else x.contiguous() for name, x in held.items()}
        arrays = {name: each.expand(shape) for name, each in dense.items()}
        start = torch.tensor([first], dtype=torch.int32, device="cpu")
        return {"score": masked_and_biased, "first": start, **arrays}


def terms_of(mask: torch.Tensor) -> Terms:
    """A mask is boolean, or is added to the scores."""
    if mask.dtype == torch.bool:
        return Terms(mask)
    allowed = ~(mask <= torch.finfo(mask.dtype).min)
    return Terms(allowed, mask if (allowed & (mask != 0)).any() else None)
