"""A traced model as plain data: nodes, and the rows of numbers that pass between them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tecore.catalog.spec import Spec

if TYPE_CHECKING:
    from tecore.models.states.store import Store
    from tecore.models.step import Step


@dataclass(eq=False)
class Buffer:
    """One row for each token. One node writes it."""

    width: int
    dtype: str = "float32"

    @property
    def whole(self) -> Value:
        return Value(self, 0, self.width)


class Value(NamedTuple):
    """Some columns of a buffer."""

    buffer: Buffer
    start: int
    width: int

    @property
    def stop(self) -> int:
        return self.start + self.width

    @property
    def is_whole(self) -> bool:
        return self.width == self.buffer.width

    def columns(self, start: int, width: int) -> Value:
        return Value(self.buffer, self.start + start, width)

    def overlaps(self, other: Value) -> bool:
        return self.buffer is other.buffer and self.start < other.stop and other.start < self.stop

    def moved(self, places: Mapping[Buffer, Value]) -> Value:
        """The same columns, where `places` says that their buffer lies now."""
        place = places.get(self.buffer)
        return self if place is None else place.columns(self.start, self.width)


@dataclass(frozen=True)
class Options:
    """What a user chooses that changes a node's kernels, apart from its weights."""

    kv_dtype: str
    deterministic: bool = False


@dataclass(eq=False)
class Node(ABC):
    """One or a few kernel calls. Outputs that nothing reads are its scratch memory."""

    inputs: dict[str, Value]
    outputs: tuple[Buffer, ...]

    #: Whether a token's results depend on its own inputs alone, so that others may be left out.
    is_row_local: ClassVar[bool] = True

    @property
    def result(self) -> Value:
        return self.outputs[0].whole

    @property
    def depends_on(self) -> list[Buffer]:
        """The outputs of the nodes that must have run before it."""
        return [each.buffer for each in self.inputs.values()]

    @property
    def weights(self) -> Sequence[Any]:
        """The `Projection`s and `Mixture`s that must be packed before it is recorded."""
        return ()

    @property
    def reusable(self) -> str:
        """The name of an input that its first output may overwrite, or ""."""
        return ""

    def attach(self, store: Store, options: Options) -> None:  # noqa: B027
        """Join the pool that keeps its state, if it has any."""

    @abstractmethod
    def specs(self, options: Options) -> Iterable[Spec]:
        """Every kernel that packing or running it calls."""

    @abstractmethod
    def record(self, step: Step) -> None:
        """Add its calls to the step's program."""

    def follow(self, places: Mapping[Buffer, Value]) -> None:
        self.inputs = {name: value.moved(places) for name, value in self.inputs.items()}


def needed(nodes: Sequence[Node], results: Iterable[Value]) -> list[Node]:
    """The nodes on which `results` depend, in their order."""
    live, kept = {each.buffer for each in results}, []
    for node in reversed(nodes):
        if not live.isdisjoint(node.outputs):
            live.update(node.depends_on)
            kept.append(node)
    return kept[::-1]


def writers(nodes: Iterable[Node]) -> dict[Buffer, Node]:
    return {buffer: node for node in nodes for buffer in node.outputs}


def readers(nodes: Iterable[Node]) -> defaultdict[Buffer, list[Node]]:
    """A node is listed once for each input that lies in the buffer."""
    found = defaultdict(list)
    for node in nodes:
        for value in node.inputs.values():
            found[value.buffer].append(node)
    return found
