"""Between a workload's NumPy arrays and the torch tensors that every peer takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tecore.bench.workloads import Attention, Call, Inputs
from tecore.reference.bounds import FLOAT_DTYPES, Array

Tensor = Any


def tensor(array: Array) -> Tensor:
    """A copy in torch's own memory."""
    if array.dtype == FLOAT_DTYPES["bfloat16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).clone()
    return torch.from_numpy(array).clone()


def tensors(inputs: Inputs, *names: str) -> list[Tensor]:
    """Copies of the named inputs, with None for those that the workload lacks."""
    return [tensor(inputs[name]) if name in inputs else None for name in names]


def array(source: Tensor) -> Array:
    if source.dtype == torch.bfloat16:
        return np.asarray(source.view(torch.int16).numpy().view(FLOAT_DTYPES["bfloat16"]))
    return np.asarray(source.numpy())


def writing(run: Callable[[], Any], *outputs: Tensor, owner: Any = None, period: int = 1) -> Call:
    """A call that writes `outputs`; a None among them is left out."""
    return Call(run, lambda _: [array(out) for out in outputs if out is not None], owner, period)


def returning(run: Callable[[], Any], period: int = 1) -> Call:
    """A call that returns a tensor, or a tuple of them."""
    return Call(run, lambda y: [*map(array, y if isinstance(y, tuple) else [y])], period=period)


def unpaged(work: Attention, inputs: Inputs, attend: Callable[..., Tensor]) -> Call:
    """`attend(query, key, value, causal)` on dense [requests, heads, tokens, D] tensors.

    This spares the peer the paging that tecore does.
    """
    queries, keys = work.requests[0]
    alike = len(set(work.requests)) == 1 and queries in (1, keys)
    if not alike or work.window or work.softcap or work.biased:
        raise NotImplementedError("its attention takes only plain batches of equal requests")
    query, key, value = (
        x.unflatten(0, (len(work.requests), -1)).transpose(1, 2).contiguous()
        for x in tensors(inputs, "query", "key", "value")
    )
    return Call(
        lambda: attend(query, key, value, queries > 1),
        lambda out: [array(out.transpose(1, 2).flatten(0, 1))],
    )
