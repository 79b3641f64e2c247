"""Nodes that work on one row at a time: row-wise ops, and copies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tecore.api import dispatch
from tecore.api.layers import Linear, layer_specs
from tecore.api.rowwise import RowwiseOp, builtin
from tecore.catalog.definition import BuiltIn
from tecore.catalog.spec import Spec
from tecore.models.graph import Buffer, Node, Options, Value

if TYPE_CHECKING:
    from tecore.models.step import Step

COPY_SPEC = Spec("cache_copy", "uint8")
_ADDING = "add_residual", "add_scaled", "add_rms_norm"


@dataclass(eq=False)
class Rowwise(Node):
    """A row-wise op. With `heads`, each token has that many rows, side by side."""

    op: RowwiseOp
    constants: dict[str, Any] = field(default_factory=dict)  # weights and numbers, by argument
    heads: int = 1

    @classmethod
    def of(cls, name: str, width: int, heads: int = 1, /, **arguments: Any) -> Rowwise:
        """A call of one of the catalog's ops, whose result has `width` columns."""
        inputs = {key: each for key, each in arguments.items() if isinstance(each, Value)}
        constants = {key: each for key, each in arguments.items() if key not in inputs}
        return cls(inputs, (Buffer(width),), builtin(name), constants, heads)

    @property
    def built_in(self) -> str:
        """Its op's name in the catalog, or "" for a user's op."""
        return self.op.__name__ if isinstance(self.op._definition, BuiltIn) else ""

    @property
    def first(self) -> str:
        return self.op._names[0]

    @property
    def parameters(self) -> Sequence[str]:
        """The names of its op's arguments after the first, given or not."""
        return self.op._names[1:]

    @property
    def reusable(self) -> str:
        return "residual" if self.built_in in _ADDING else ""

    @property
    def _dtypes(self) -> list[str]:
        given = {*self.inputs, *self.constants} - {self.first}
        return ["float32" * (name in given) for name in self.op._definition.arrays]

    @property
    def absent(self) -> list[str]:
        """The optional arrays that it is not given."""
        return self.op._absent(self._dtypes)

    def fused_spec(self, spec: Spec, role: str) -> Spec:
        return self.op._definition.within(spec, role, self._dtypes)

    def specs(self, options: Options) -> Iterable[Spec]:
        return [self.op._definition.spec("float32", self._dtypes)]

    def record(self, step: Step) -> None:
        arguments = {name: step.rows(value, self.heads) for name, value in self.inputs.items()}
        for name, constant in self.constants.items():
            arguments[name] = step.for_each_row(constant) if np.ndim(constant) > 1 else constant
        places = tuple(step.rows(each.whole, self.heads) for each in self.outputs)
        is_tuple = self.op._definition.outline(self.absent).is_tuple
        values = self.op._bind((), arguments)
        step.program.add(self.op, *values, out=places if is_tuple else places[0])


@dataclass(eq=False)
class Copy(Node):
    """Its inputs side by side; with `heads`, within each head. `columns` takes a part of each."""

    heads: int = 1
    columns: tuple[int | None, int | None] = None, None
    is_overwritten: bool = False  # whether its reader writes over the first input's columns

    @classmethod
    def of(cls, values: Iterable[Value], **options: Any) -> Copy:
        inputs = {str(nth): each for nth, each in enumerate(values)}
        return cls(inputs, (Buffer(sum(each.width for each in inputs.values())),), **options)

    def specs(self, options: Options) -> Iterable[Spec]:
        return builtin("scale").specs("float32")

    def record(self, step: Step) -> None:
        out, start = step.rows(self.result, self.heads), 0
        for value in self.inputs.values():
            part = step.rows(value, self.heads)[..., slice(*self.columns)]
            stop = start + part.shape[-1]
            record_copy(step, part, out[..., start:stop])
            start = stop


def record_copy(step: Step, source: np.ndarray, out: np.ndarray) -> None:
    step.program.add(builtin("scale"), source, 1.0, out=out)


@dataclass(eq=False)
class WantedRows(Node):
    """Moves the rows of the tokens whose results the caller wants to the front of their buffer."""

    @property
    def reusable(self) -> str:
        return "x"

    def specs(self, options: Options) -> Iterable[Spec]:
        return [COPY_SPEC]

    def record(self, step: Step) -> None:
        # The kernel that copies a cache's blocks takes two arrays, so it gets each row in halves.
        halves = np.hsplit(step.memory[self.outputs[0]].view(np.uint8), 2)
        step.program.add(dispatch.kernel(COPY_SPEC).caller(), *halves, step.moves)


@dataclass(eq=False)
class Positions(Node):
    """Each token's position in its sequence, or what `function` makes of it, as a float.

    The function is called again for each longer table. `probe` has what it first gave for `probed`.
    """

    function: Callable[[np.ndarray], np.ndarray]
    probed: np.ndarray
    probe: np.ndarray

    is_row_local: ClassVar[bool] = False

    def specs(self, options: Options) -> Iterable[Spec]:
        return layer_specs("float32", "float32", 1, 1, rows=True)[1:]

    def record(self, step: Step) -> None:
        if position_values(self.function, self.probed).tobytes() != self.probe.tobytes():
            raise ValueError(
                "a variable that the function of `positions` reads has changed since that call; "
                "bind it, as in `lambda at, scale=scale: at * scale`"
            )
        numbers = position_values(self.function, np.arange(step.length))
        table = Linear(numbers.repeat(step.variants)[:, None], backend="te")
        step.program.add(table.rows, step.positions, out=step.rows(self.result))


def position_values(function: Callable[[np.ndarray], np.ndarray], at: np.ndarray) -> np.ndarray:
    numbers = np.asarray(function(at.astype(np.float64)), np.float32)
    if numbers.shape != at.shape:
        raise ValueError(
            f"the function gives the shape {numbers.shape}; wanted a number for each position"
        )
    return numbers
