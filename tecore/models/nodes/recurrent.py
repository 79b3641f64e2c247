"""Nodes that keep a state: the causal convolution, and the two recurrences."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from tecore.api import recurrent
from tecore.catalog import all_ops
from tecore.catalog.recurrent_ops import journal_shapes, state_shape
from tecore.catalog.slots import JOURNAL_TOKENS
from tecore.catalog.spec import Spec
from tecore.models.graph import Node, Options
from tecore.models.states.recurrent import RecurrentPool

if TYPE_CHECKING:
    from tecore.models.states.store import Store
    from tecore.models.step import Step


@dataclass(eq=False)
class Stateful(Node):
    """Its inputs and `settings` are named as its op's arguments."""

    settings: dict[str, Any]

    is_row_local: ClassVar[bool] = False

    @property
    @abstractmethod
    def use(self) -> tuple[str, dict[str, Any]]:
        """Its op's name in the catalog, and its sizes and variant there."""

    def specs(self, options: Options) -> Iterable[Spec]:
        op, settings = self.use
        return [all_ops()[op].spec("float32", **settings)]

    def _join(self, store: Store, state: tuple[int, ...], journal: list[tuple[int, ...]]) -> None:
        self.pool: RecurrentPool = store.pool(RecurrentPool)
        self.index = self.pool.add(state, journal)

    def _arguments(self, step: Step) -> dict[str, Any]:
        values = {"out": self.result, **self.inputs}
        return {
            **{name: step.rows(value) for name, value in values.items()},
            **self.settings,
            "states": self.pool.states.layers[self.index],
            "journals": self.pool.journals.layers[self.index],
            "starts": step.starts,
            "slots": step.feed(self.pool).slots,
        }


@dataclass(eq=False)
class Convolution(Stateful):
    """A depthwise convolution over each sequence's last tokens."""

    @property
    def use(self) -> tuple[str, dict[str, Any]]:
        width, channels = self.settings["weight"].shape
        gates = "gated" if "before" in self.inputs else ""
        return "causal_conv", {"width": width, "hidden": channels, "gates": gates}

    def attach(self, store: Store, options: Options) -> None:
        width, channels = self.settings["weight"].shape
        self._join(store, (width - 1, channels), [(1, JOURNAL_TOKENS, channels)])

    def record(self, step: Step) -> None:
        arguments = self._arguments(step)
        arguments["journals"] = arguments["journals"].reshape(-1, JOURNAL_TOKENS, self.result.width)
        step.program.add(partial(recurrent.causal_conv, **arguments))


@dataclass(eq=False)
class Recurrence(Stateful):
    """The gated delta rule, or Mamba-2's scan."""

    op: str
    keys: tuple[int, ...]  # their heads, and each one's size
    values: tuple[int, ...]

    @property
    def use(self) -> tuple[str, dict[str, Any]]:
        names = "key_heads", "key_dim", "value_heads", "value_dim"
        return self.op, dict(zip(names, (*self.keys, *self.values), strict=True))

    def attach(self, store: Store, options: Options) -> None:
        (key_heads, key_dim), (heads, value_dim) = self.keys, self.values
        journal = journal_shapes(heads, key_heads, key_dim, value_dim)
        self._join(store, state_shape(heads, key_dim, value_dim), journal)

    def record(self, step: Step) -> None:
        arguments = self._arguments(step)
        for names, shape in ({"query", "key"}, self.keys), ({"out", "value", "gate"}, self.values):
            for name in names & arguments.keys():
                arguments[name] = arguments[name].reshape(-1, *shape)
        step.program.add(partial(getattr(recurrent, self.op), **arguments))
