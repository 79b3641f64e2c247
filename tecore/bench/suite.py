"""The cases that one decoder layer of a model makes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from tecore.bench import attention
from tecore.catalog import all_ops
from tecore.catalog.case import Case, uses_of
from tecore.catalog.names import offered
from tecore.catalog.spec import Spec
from tecore.models import ModelShape, read_model

_ANY_MODEL = read_model("smollm2-135m")
GROUPS = sorted({"recurrent", *(op.group for op in offered() if list(op.in_model(_ANY_MODEL)))})
# The others have sizes of their own, and run only when they are named.
ALL_GROUPS = [*GROUPS, *attention.GROUPS]


def cold_bytes() -> int:
    """Enough weights to overflow all the last-level caches that this process may use."""
    caches = {}
    for cpu in os.sched_getaffinity(0):
        folder = Path(f"/sys/devices/system/cpu/cpu{cpu}/cache/index3")
        try:
            kibibytes = int((folder / "size").read_text().strip().removesuffix("K"))
            caches[(folder / "shared_cpu_list").read_text()] = kibibytes << 10
        except (OSError, ValueError):
            continue
    return min(max(3 * sum(caches.values()), 128 << 20), 1 << 30)


def of_ops(model: ModelShape, specs: Sequence[Spec], tokens: Sequence[int]) -> list[Case]:
    cases = (
        (use, Case.of(spec, count, use.label, **use.settings))
        for count in tokens
        for spec in specs
        for use in uses_of(all_ops()[spec.op], model)
    )
    # A prefill needs the logits of its last token only.
    return [case for use, case in cases if use.per_layer or case.regime == "decode"]


def of_groups(
    model: ModelShape, groups: Sequence[str], dtype: str, tokens: Sequence[int]
) -> list[Case]:
    cases = []
    for group in groups:
        if group in attention.GROUPS:
            cases += attention.GROUPS[group](dtype)
        ops = (op for op in offered() if op.group == group and list(op.in_model(model)))
        cases += of_ops(model, [op.spec(dtype) for op in ops], tokens)
    return cases
