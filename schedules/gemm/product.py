"""What the GEMM schedule asks of each kind of weights."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from tecore import ir
from tecore.formats.panels import Panels
from tecore.intrinsics import Instruction
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Arguments, Parameter
from tecore.schedules.rowwise.sweeps import Sink

DECODE_ROWS = 32  # up to here the weights' bandwidth matters as much as arithmetic


@dataclass(frozen=True, eq=False)
class Scratch:
    """A task's buffers, and how its weights lie."""

    rows: Pointer  # `height` packed rows of `row_bytes` each
    height: Expr
    row_bytes: Expr
    results: Pointer
    results_stride: Expr
    own: Sequence[Pointer]  # what the product's `buffers` asked for
    panel_bytes: Expr  # from one panel to the next, which is more than a section of K takes


class Product(ABC):
    """Packed rows times panels of weights, into a buffer of results."""

    panels: Panels
    instruction: Instruction
    result_dtype: str
    tile_rows: Expr  # final once `check` has run
    strip_columns: int  # `multiply` may write results up to a multiple of this
    streamed_rows = DECODE_ROWS  # the most whose time is set by reading the weights

    def parameters(self) -> list[Parameter]:
        return []

    def check(self, call: Arguments, k: Expr) -> None:  # noqa: B027
        """Refuse what is wrong with its own parameters."""

    def buffers(self, k: Expr) -> list[tuple[str, Expr]]:
        """The scratch memory that it needs of its own."""
        return []

    def begin(self, k: Expr, scratch: Scratch) -> None:
        """Start a task."""
        self.k, self.scratch = k, scratch

    @property
    def section_step(self) -> int:
        """K may be cut at multiples of this: whole steps of any tile, AMX's too."""
        return 2 * self.panels.block

    @property
    def has_sections(self) -> bool:
        """Scales that span a whole row lie at a panel's head, out of a later section's reach."""
        return self.panels.panel_bytes(0) == 0

    def section(self, start: Expr, stop: Expr) -> Product:
        """The product over those inputs alone. Its weights begin that far into each panel."""
        part, rows = copy.copy(self), (self.scratch.rows + self.bytes_before(start)).fixed()
        part.begin(ir.let(stop - start), replace(self.scratch, rows=rows))
        return part

    def bytes_before(self, k: Expr) -> Expr:
        """How far into the packed rows input `k` is, for a multiple of `section_step`."""
        return self.row_bytes(k) * self.instruction.rows

    @abstractmethod
    def row_bytes(self, k: Expr) -> Expr:
        """The size of a packed row."""

    @abstractmethod
    def packed_row(self, row: Expr) -> AbstractContextManager[Sink]:
        """Where the K values of one row are to be written."""

    @abstractmethod
    def multiply(self, rows: Expr, weights: Pointer, panels: Expr) -> None:
        """The first `rows` packed rows times `panels` panels."""
