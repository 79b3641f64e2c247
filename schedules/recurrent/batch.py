"""The requests of a call: their rows and slots, and the checks of those."""

from __future__ import annotations

from typing import NamedTuple

from tvm import tirx

from tecore import ir
from tecore.catalog.slots import JOURNAL_TOKENS, Column
from tecore.ir import Expr
from tecore.ir.entry import Arguments, Operand


def parameters(state: tuple[str | int, ...], journal: tuple[str | int, ...]) -> list[Operand]:
    """The two pools, given the shape of a slot of each, and then the requests."""
    return [
        Operand("states", "float32", ("state_slots", *state), written=True, dense_axes=len(state)),
        Operand(
            "journals",
            "float32",
            ("journal_slots", *journal),
            written=True,
            optional=True,
            dense_axes=len(journal),
        ),
        Operand("starts", "int32", ("bounds",)),
        Operand("slots", "int32", ("requests", len(Column))),
    ]


class BatchEntry(NamedTuple):
    """One request. Its tokens are counted from the journal's first."""

    first_row: Expr
    new: Expr
    read_state: Expr
    write_state: Expr
    read_journal: Expr
    write_journal: Expr
    pending: Expr
    folded: Expr

    @classmethod
    def read(cls, call: Arguments, index: Expr) -> BatchEntry:
        start, stop = (ir.let(ir.index(call.starts.data[index + each])) for each in (0, 1))
        row = call.slots.row(index)
        return cls(start, ir.let(stop - start), *(ir.let(ir.index(row[each])) for each in Column))

    @property
    def total(self) -> Expr:
        return self.pending + self.new

    @property
    def kept(self) -> Expr:
        return self.total - self.folded

    def uses(self, pool: str) -> tuple[tuple[Expr, Expr], tuple[Expr, Expr]]:
        """The slot that it reads and the one that it writes, each with whether it does."""
        if pool == "states":
            return (self.read_state, ir.as_expr(True)), (self.write_state, self.folded > 0)
        return (self.read_journal, self.pending > 0), (self.write_journal, self.kept > 0)


def check(call: Arguments) -> None:
    requests, bounds, tokens = call["requests"], call["bounds"], call["tokens"]
    message = "starts has length {}; wanted one more than the {} requests"
    call.require(bounds == requests + 1, message, bounds, requests)
    first, last = (ir.index(call.starts.data[each]) for each in (0, requests))
    message = "starts runs from {} to {}; wanted from 0 to the {} tokens"
    call.require(tirx.all(first == 0, last == tokens), message, first, last, tokens)
    with ir.loop(requests) as index:
        _check_counts(call, index, BatchEntry.read(call, index))
    journals = ir.Cell(0)
    with ir.when(call.journals.present):
        journals.set(call.journals.length(0))
    _check_slots(call, "states", call["state_slots"])
    _check_slots(call, "journals", journals.get())


def _check_counts(call: Arguments, index: Expr, request: BatchEntry) -> None:
    call.require(request.new >= 0, "starts falls after request {}", index)
    pending, folded = request.pending, request.folded
    message = f"slots[{{}}] has {{}} pending tokens; wanted 0 to {JOURNAL_TOKENS}"
    call.require(tirx.all(pending >= 0, pending <= JOURNAL_TOKENS), message, index, pending)
    least = ir.let(tirx.max(request.total - JOURNAL_TOKENS, 0))
    message = "slots[{}] folds {} tokens; wanted {} to {}"
    fits = tirx.all(folded >= least, folded <= request.total)
    call.require(fits, message, index, folded, least, request.total)
    moves = tirx.all(pending > 0, folded > 0, request.kept > 0)
    apart = tirx.any(tirx.Not(moves), request.read_journal != request.write_journal)
    call.require(apart, "slots[{}] folds some of its journal, so it must write another", index)


def _check_slots(call: Arguments, pool: str, count: Expr) -> None:
    """Each slot exists, and one that a request writes is no other's."""
    with ir.scratch(("int64", count)) as (writers,):  # a request's index plus 1, or 0
        writers.clear(count)
        for writing in True, False:
            with ir.loop(call["requests"]) as index:
                slot, is_used = BatchEntry.read(call, index).uses(pool)[writing]
                with ir.when(is_used):
                    message = f"slots[{{}}] names slot {{}}; {pool} has {{}}"
                    call.require(tirx.all(slot >= 0, slot < count), message, index, slot, count)
                    writer = writers[slot] - 1
                    message = f"slots[{{}}] uses slot {{}} of {pool}, which request {{}} writes"
                    is_own = tirx.any(writer < 0, writer == index)
                    call.require(is_own, message, index, slot, writer)
                    if writing:
                        writers[slot] = index + 1


def journal_stride(call: Arguments) -> Expr:
    """The floats from one journal to the next, or 0 if there are none."""
    stride = ir.Cell(0)
    with ir.when(call.journals.present):
        stride.set(call.journals.stride(0))
    return stride.get()
