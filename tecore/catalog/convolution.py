"""The depthwise causal convolution, for one token.

A state is the `width` - 1 inputs before the journal's, and a journal holds one input a token.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tecore.catalog.elementary import f32
from tecore.catalog.functions import sigmoid
from tecore.catalog.lazy import Expr, te
from tecore.catalog.op import Op
from tecore.catalog.sample import Array, Sample, blank, copy, normal
from tecore.catalog.slots import (
    JOURNAL_TOKENS,
    MIXED,
    Tokens,
    each_request,
    sample_requests,
    sample_table,
    uses,
)
from tecore.catalog.spec import Spec
from tecore.reference import recurrent as reference
from tecore.reference.bounds import check_equal

MAX_WIDTH = 16


def convolved(
    inputs: Sequence[te.Tensor], weights: Sequence[te.Tensor], bias: te.Tensor | None
) -> te.Tensor:
    """`inputs` are the last tokens' rows, oldest first."""

    def channel(j: Expr) -> Expr:
        total = f32(0.0) if bias is None else bias[j]
        for row, weight in zip(inputs, weights, strict=True):
            total = row[j] * weight[j] + total
        return total

    return te.compute(inputs[0].shape, channel, "convolved")


def silu(x: te.Tensor) -> te.Tensor:
    return te.compute(x.shape, lambda j: f32(x[j]) * sigmoid(f32(x[j])), "silu")


def check_width(width: int) -> None:
    if not 2 <= width <= MAX_WIDTH:
        raise ValueError(f"the convolution's width is {width}; wanted 2 to {MAX_WIDTH}")


def _sample(spec: Spec, tokens: int, hidden: int = 4096, requests: Sequence[Tokens] = ()) -> Sample:
    """With gates it is LFM2's convolution, and without them Mamba-2's."""
    title, requests = sample_requests(tokens, requests)
    width, gated = spec["width"], bool(spec.choice("gates"))
    check_width(width)
    given, states, journals = sample_table(requests)
    shape = sum(each.new for each in requests), hidden
    x, before, after = (normal(seed, shape, spec.dtype) for seed in range(3))
    weight, bias = normal(3, (width, hidden), np.float32), normal(4, (hidden,), np.float32)
    pools = {"states": normal(5, (states, width - 1, hidden), np.float32)}
    if journals:
        pools["journals"] = normal(6, (journals, JOURNAL_TOKENS, hidden), np.float32)
    given |= {"out": blank(shape, spec.dtype), "x": x, "weight": weight}
    given |= {"before": before, "after": after} if gated else {"bias": bias}
    given |= {"silu": not gated, **{name: copy(pool) for name, pool in pools.items()}}

    def verify(out: Array, *got: Array) -> None:
        wanted = {name: pool.copy() for name, pool in pools.items()}
        for rows, row in each_request(given):
            read_state, write_state, read_journal, write_journal, pending, folded = row
            new = x[rows].astype(np.float32) * (before[rows].astype(np.float32) if gated else 1)
            earlier = pools["journals"][read_journal, :pending] if pending else new[:0]
            inputs = np.concatenate([pools["states"][read_state], earlier, new])
            if len(new):
                options = given.get("bias"), not gated, after[rows] if gated else None
                expected = reference.causal_conv(inputs[pending:], weight, *options, spec.dtype)
                expected.check(out[rows])
            if folded:
                wanted["states"][write_state] = inputs[folded : folded + width - 1]
            if len(kept := inputs[folded + width - 1 :]):
                wanted["journals"][write_journal, : len(kept)] = kept
        for (name, pool), found in zip(wanted.items(), got, strict=True):
            check_equal(found, pool, name)

    def public(tecore: Any, _: str) -> Callable[[], Any]:
        return partial(tecore.causal_conv, **given)

    return Sample(f"{title}x{hidden}", given, ["out", *pools], verify, public)


OPS = [
    Op(
        "causal_conv",
        "recurrent.convolution:causal_conv",
        "recurrent.convolution:SPACE",
        sizes={"width": 4},
        variants={"gates": ("", "gated")},
        sample=_sample,
        checks=[{"tokens": 1, "hidden": 77}, {"tokens": 103, "hidden": 1500, "requests": MIXED}],
        group="recurrent",
        in_model=partial(uses, "causal_conv"),
    )
]
