"""Between a sample's NumPy arrays and the torch tensors that every peer takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tecore.bench.calls import Contender
from tecore.bench.peers import Work
from tecore.reference.bounds import FLOAT_DTYPES, Array

Tensor = Any


def tensor(array: Array) -> Tensor:
    """A copy in torch's own memory."""
    if array.dtype == FLOAT_DTYPES["bfloat16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).clone()
    return torch.from_numpy(array).clone()


def tensors(work: Work, *names: str) -> list[Tensor]:
    """Copies of the named arguments, with None for those that the sample lacks."""
    return [None if work[name] is None else tensor(work[name]) for name in names]


def array(source: Tensor) -> Array:
    if source.dtype == torch.bfloat16:
        return np.asarray(source.view(torch.int16).numpy().view(FLOAT_DTYPES["bfloat16"]))
    return np.asarray(source.numpy())


def writing(
    run: Callable[[], Any], *outputs: Tensor, owner: Any = None, period: int = 1
) -> Contender:
    """A call that writes `outputs`; a None among them is left out."""
    return Contender(
        run, lambda _: [array(out) for out in outputs if out is not None], owner, period
    )


def returning(run: Callable[[], Any], period: int = 1) -> Contender:
    """A call that returns a tensor, or a tuple of them."""
    return Contender(
        run, lambda y: [*map(array, y if isinstance(y, tuple) else [y])], period=period
    )


def unpaged(work: Work, attend: Callable[..., Tensor]) -> Contender:
    """`attend(query, key, value, causal)` on dense [requests, heads, tokens, D] tensors.

    This spares the peer the paging that tecore does.
    """
    requests, causal = len(work["seq_lens"]), work.case.regime == "prefill"
    query, key, value = (
        x.unflatten(0, (requests, -1)).transpose(1, 2).contiguous()
        for x in tensors(work, "query", "key", "value")
    )
    return Contender(
        lambda: attend(query, key, value, causal),
        lambda out: [array(out.transpose(1, 2).flatten(0, 1))],
    )
