"""Where a layer that keeps a state finds each request's: the table that all such ops take.

A sequence's past is a state, and a journal of the tokens that came after it. Both are slots of a
pool. A call takes the journal's pending tokens and then its own. It folds the first few of them
into the state, and leaves the rest in the journal.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import IntEnum, auto
from typing import Any, NamedTuple

import numpy as np

from tecore.catalog.op import Use
from tecore.catalog.sample import MAX_DECODE_TOKENS, Array

JOURNAL_TOKENS = 32


class Column(IntEnum):
    """The int32 columns of `slots`, which has a row for each request."""

    READ_STATE = 0
    WRITE_STATE = auto()  # unused if nothing is folded
    READ_JOURNAL = auto()  # unused if nothing is pending
    WRITE_JOURNAL = auto()  # unused if everything is folded
    PENDING = auto()
    FOLDED = auto()


class Tokens(NamedTuple):
    """A sample's request."""

    new: int
    pending: int
    folded: int

    @property
    def kept(self) -> int:
        return self.pending + self.new - self.folded


# A decode, one that folds, a prompt, a prompt that follows a journal, a draft, and no tokens.
MIXED = tuple(
    Tokens(*each)
    for each in [(1, 17, 0), (1, 31, 16), (37, 0, 37), (45, 21, 48), (19, 13, 0), (0, 5, 2)]
)


def uses(op: str, model: Any) -> list[Use]:
    """How a `ModelShape` calls one of these ops."""
    return [Use(settings) for name, settings in model.stateful if name == op]


def sample_requests(tokens: int, requests: Sequence[Tokens]) -> tuple[str, Sequence[Tokens]]:
    """A title, and the requests. Unless they are given, they use no journal."""
    if requests:
        return f"mixed {tokens}", requests
    if tokens <= MAX_DECODE_TOKENS:
        return f"decode {tokens}", [Tokens(1, 0, 1)] * tokens
    return f"prefill {tokens}", [Tokens(tokens, 0, tokens)]


def sample_table(requests: Sequence[Tokens]) -> tuple[dict[str, Any], int, int]:
    """`starts` and `slots`, and how many states and journals they need. Slots are written in place,
    except by a request that folds some of its journal."""
    table, count = [], len(requests)
    for index, (_, pending, folded) in enumerate(requests):
        written = index + count * bool(pending and folded)
        table.append([index, written, index, written, pending, folded])
    starts = np.cumsum([0, *(each.new for each in requests)], dtype=np.int32)
    journaled = any(each.pending or each.kept for each in requests)
    slots = 2 * count + 1 if journaled else count  # with some that must be left alone
    return {"starts": starts, "slots": np.array(table, np.int32)}, slots, slots * journaled


def each_request(arguments: dict[str, Any]) -> Iterator[tuple[slice, Array]]:
    """A sample's rows for each request, and its row of the table."""
    starts = arguments["starts"]
    return zip(map(slice, starts, starts[1:]), arguments["slots"], strict=True)
