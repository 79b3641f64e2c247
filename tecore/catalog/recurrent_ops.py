"""The Op records of the two recurrences, and how their states and journals are laid out."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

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
from tecore.catalog.spec import MAX_HEAD_DIM, Spec
from tecore.reference import recurrent as reference
from tecore.reference.bounds import Expected, check_equal, wide

PANEL = 16  # columns of S that lie together
_EPSILON = 1e-6
_STEP_LIMITS = 0.1, 2.0


def check_dims(key_dim: int, value_dim: int) -> None:
    for name, size in ("key_dim", key_dim), ("value_dim", value_dim):
        if size % 8 or not 0 < size <= MAX_HEAD_DIM:
            raise ValueError(f"{name} is {size}; wanted a multiple of 8 up to {MAX_HEAD_DIM}")


def state_shape(heads: Any, key_dim: int, value_dim: int) -> tuple[Any, int, int, int]:
    """One slot. Element [head, panel, i, j] is S[i, 16 panel + j]; a last panel is zero-padded."""
    return heads, -(-value_dim // PANEL), key_dim, PANEL


def journal_shapes(
    heads: Any, key_heads: Any, key_dim: int, value_dim: int
) -> list[tuple[Any, ...]]:
    """A slot's parts, which lie end to end: each token's key, update and decay."""
    sizes = (key_heads, key_dim), (heads, value_dim), (heads, 1)
    return [(count, JOURNAL_TOKENS, size) for count, size in sizes]


def journal_parts(heads: Any, key_heads: Any, key_dim: int, value_dim: int) -> list[Any]:
    """How many floats each of those has."""
    return [a * b * c for a, b, c in journal_shapes(heads, key_heads, key_dim, value_dim)]


def matrices_of(states: Array, value_dim: int) -> Array:
    """States as [..., key_dim, value_dim]."""
    return np.concatenate(list(np.moveaxis(states, -3, 0)), axis=-1)[..., :value_dim]


class _Judge:
    """Follows a sample's requests in float64."""

    def __init__(self, spec: Spec, given: dict[str, Any]) -> None:
        self._spec, self._given = spec, given
        self._before = {
            name: given[name].copy() for name in ("states", "journals") if name in given
        }
        heads, key_heads = given["value"].shape[1], given["key"].shape[1]
        self._parts = journal_parts(heads, key_heads, spec["key_dim"], spec["value_dim"])
        self._heads = heads, key_heads
        tiled, grouped = np.arange(heads) % key_heads, np.arange(heads) // (heads // key_heads)
        self._key_head = tiled if given.get("tiled") else grouped

    def _entries(self, journal: Array, count: int) -> reference.Updates:
        heads, key_heads = self._heads
        keys, values, decays = (
            wide(part).reshape(size, JOURNAL_TOKENS, -1).swapaxes(0, 1)[:count]
            for part, size in zip(
                np.split(journal, np.cumsum(self._parts[:2])),
                (key_heads, heads, heads),
                strict=True,
            )
        )
        return reference.Updates(decays[..., 0], keys[:, self._key_head], values)

    def _run(self, state: Array, rows: slice) -> tuple[reference.Outputs, reference.Updates]:
        given = self._given
        query, key = (given[name][rows][:, self._key_head] for name in ("query", "key"))
        inputs = state, query, key, given["value"][rows], given["a"][rows]
        rates = given["rate"], given["bias"]
        if self._spec.op == "mamba2_scan":
            outputs, updates = reference.mamba2_scan(*inputs, *rates, given["skip"], _STEP_LIMITS)
        else:
            outputs, updates = reference.gated_delta_rule(*inputs, given["b"][rows], *rates)
        if "norm" in given:
            outputs = outputs.normed(given["norm"], _EPSILON)
        return outputs.gated(given["gate"][rows]) if "gate" in given else outputs, updates

    def _check_state(self, found: Array, wanted: Array, what: str) -> None:
        flat = wanted.reshape(len(wanted), -1)
        bound = reference.RECURRENCE_ERROR * np.linalg.norm(flat, axis=-1)
        Expected(flat, bound, flat.dtype, True).check(wide(found).reshape(flat.shape), what)

    def verify(self, out: Array, states: Array, journals: Any = None) -> None:
        before, value_dim = self._before, self._spec["value_dim"]
        found_states, written = matrices_of(states, value_dim), set()
        for rows, row in each_request(self._given):
            read_state, write_state, read_journal, write_journal, pending, folded = row
            first = wide(matrices_of(before["states"][read_state], value_dim))
            journal = before["journals"][read_journal] if pending else np.zeros(sum(self._parts))
            earlier = self._entries(journal, pending)
            outputs, later = self._run(earlier.applied(first), rows)
            outputs.expected(out.dtype).check(out[rows])
            updates = [np.concatenate(each) for each in zip(earlier, later, strict=True)]
            state = reference.Updates(*(each[:folded] for each in updates)).applied(first)
            if folded:
                self._check_state(found_states[write_state], state, "state")
                written.add(("states", write_state))
            if kept := len(updates[0]) - folded:
                found = self._entries(journals[write_journal], kept).applied(state)
                self._check_state(found, reference.Updates(*updates).applied(first), "journal")
                written.add(("journals", write_journal))
        for (name, pool), found in zip(before.items(), (states, journals), strict=False):
            others = [slot for slot in range(len(pool)) if (name, slot) not in written]
            check_equal(found[others], pool[others], f"other {name}")


def _sample(
    spec: Spec,
    tokens: int,
    value_heads: int = 32,
    key_heads: int = 0,
    requests: Sequence[Tokens] = (),
    whole: bool = False,  # with every optional argument
) -> Sample:
    is_timed = not requests
    title, requests = sample_requests(tokens, requests)
    key_dim, value_dim, is_delta = spec["key_dim"], spec["value_dim"], spec.op != "mamba2_scan"
    check_dims(key_dim, value_dim)
    heads, key_heads = value_heads, key_heads or (value_heads // 2 if is_delta else 1)
    given, states, journals = sample_table(requests)
    count = sum(each.new for each in requests)
    keys, values = (count, key_heads, key_dim), (count, heads, value_dim)
    shapes = {"query": keys, "key": keys, "value": values, "a": (count, heads)}
    shapes |= {"b": (count, heads)} if is_delta else {}
    shapes |= {"gate": values} if whole else {}
    given |= {name: normal(n, shapes[name], spec.dtype) for n, name in enumerate(shapes)}
    given["out"] = blank(values, spec.dtype)
    # From decays that a long prompt does not outlast to those that forget everything at once.
    given["rate"] = -np.geomspace(1e-4, 50, heads, dtype=np.float32)
    given["bias"] = normal(6, (heads,), np.float32)
    if is_delta:
        given |= {"epsilon": _EPSILON, "tiled": whole}
        given |= {"norm": normal(7, (value_dim,), np.float32)} if whole else {}
    else:
        given["skip"] = normal(7, (heads,), np.float32)
        given["min_step"], given["max_step"] = _STEP_LIMITS
    given["states"] = normal(8, (states, *state_shape(heads, key_dim, value_dim)), np.float32, 0.1)
    given["states"][:, :, -1, :, value_dim % PANEL or PANEL :] = 0
    if journals:
        parts = journal_parts(heads, key_heads, key_dim, value_dim)
        given["journals"] = normal(9, (journals, sum(parts)), np.float32, 0.1)
        given["journals"][:, -parts[2] :] = 1 - np.abs(given["journals"][:, -parts[2] :])

    # The first call writes the sample's own states. Others have theirs, so that all stay cold.
    pools = itertools.chain([given["states"]], map(copy, itertools.repeat(given["states"])))

    def public(tecore: Any, _: str) -> Callable[[], Any]:
        return partial(getattr(tecore, spec.op), **{**given, "states": next(pools)})

    state_bytes = len(requests) * given["states"][0].nbytes
    row_bytes = sum(given[name].nbytes for name in (*shapes, "out"))
    return Sample(
        f"{title} of {heads}x{key_dim}x{value_dim}",
        given,
        [name for name in ("out", "states", "journals") if name in given],
        _Judge(spec, given).verify,
        public,
        flops=2 * (3 if is_delta else 2) * count * heads * key_dim * value_dim,
        traffic=2 * state_bytes + row_bytes,
        weight_bytes=state_bytes * is_timed,  # a model reads them from memory, like weights
    )


def _sizes(spec: Spec, layout: Any, lengths: Any) -> dict[str, Any]:
    parts = journal_parts(
        lengths["heads"], lengths["key_heads"], spec["key_dim"], spec["value_dim"]
    )
    return {"journals": lengths["journal_slots"] * sum(parts)}


def _recurrence(name: str, value_dim: int) -> Op:
    return Op(
        name,
        f"recurrent.rules:{name}",
        "recurrent.products:SPACE",
        sizes={"key_dim": 128, "value_dim": value_dim},
        arithmetic="float32",
        record=name,
        room=_sizes,
        sample=_sample,
        checks=[
            {"tokens": 2, "value_heads": 2, "key_heads": 2, "requests": [Tokens(1, 0, 1)] * 2},
            {"tokens": 103, "value_heads": 6, "key_heads": 2, "requests": MIXED, "whole": True},
        ],
        group="recurrent",
        in_model=partial(uses, name),
    )


OPS = [_recurrence("gated_delta_rule", 128), _recurrence("mamba2_scan", 64)]
