"""Modules and their weights: embeddings, linear layers, norms and activations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from tecore.api.quantize import for_head
from tecore.models.config import Config
from tecore.models.graph import Buffer, Node
from tecore.models.matrices import Matrix
from tecore.models.nodes.products import Embedding, Product
from tecore.models.nodes.rows import Copy, Positions, position_values
from tecore.models.projections import Projection
from tecore.models.symbols import Shape, Symbol, finite_number, shape_of, symbolic, whole_number
from tecore.models.trace import Trace

Self = TypeVar("Self", bound="ModuleCalls")

#: transformers' names, and the catalog's.
ACTIVATIONS = {
    **{name: name for name in ("silu", "gelu", "gelu_tanh", "relu", "sigmoid")},
    "relu2": "squared_relu",
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_new", "gelu_fast"], "gelu_tanh"),
    "swish": "silu",
    "quick_gelu": "gelu_quick",
}


class ModuleCalls:
    def __init__(self, trace: Trace, prefix: str = "", index: int | None = None) -> None:
        self._trace, self._checkpoint, self._prefix = trace, trace.checkpoint, prefix
        self.index = index  # of the layer that it is, or is in

    @property
    def config(self) -> Config:
        return self._trace.config

    def _name(self, name: str) -> str:
        if not isinstance(name, str):
            raise TypeError(f"got {name!r:.60} where the name of a module or a tensor is wanted")
        return f"{self._prefix}.{name}".strip(".")

    def _add(self, node: Node, shape: Shape | None = None) -> Symbol:
        self._trace.add(node, self.index)
        return Symbol(self._trace, node.result, shape)

    def module(self: Self, name: str) -> Self:
        return type(self)(self._trace, self._name(name), self.index)

    def layers(self: Self, name: str) -> list[Self]:
        """The modules name.0, name.1 and so on, one for each of `num_hidden_layers`."""
        indices = range(self.config.num_hidden_layers)
        return [type(self)(self._trace, self._name(f"{name}.{i}"), i) for i in indices]

    def has(self, name: str) -> bool:
        """Whether the checkpoint stores that tensor or module. A bare config has none."""
        return self._checkpoint.has(self._name(name))

    def ignore(self, *names: str) -> None:
        """Let the checkpoint hold these tensors or modules, though the model does not use them."""
        for name in names:
            self._checkpoint.ignore(self._name(name))

    def weight(self, name: str, *shape: int) -> np.ndarray:
        """A small tensor, as a float32 NumPy array."""
        sizes = tuple(whole_number(each, "a length") for each in shape)
        return self._checkpoint.vector(self._name(name), sizes)

    def embed(self, name: str, width: int | None = None, rows: int | None = None) -> Symbol:
        """Each token's row of a table, of `vocab_size` by `hidden_size` unless those are given."""
        return self._lookup(name, rows or self.config.vocab_size, width, by_position=False)

    def embed_positions(self, name: str, rows: int, width: int | None = None) -> Symbol:
        """Each position's row of a table. A longer sequence is refused."""
        return self._lookup(name, rows, width, by_position=True)

    def _lookup(self, name: str, rows: int, width: int | None, by_position: bool) -> Symbol:
        sizes = whole_number(rows, "rows"), whole_number(width or self.config.hidden_size, "width")
        is_first = not by_position and "embedding" not in self._trace.memo
        matrix = self._checkpoint.embedding(self._name(name), *sizes, is_first)
        node = Embedding({}, (Buffer(sizes[1]),), self._at_an_end(matrix, name), by_position)
        if is_first:
            self._trace.memo["embedding"] = node, matrix
        row = self._add(node)
        if factors := self._checkpoint.low_rank(self._name(name), *sizes[::-1], is_table=True):
            a, b = (Projection([each], [f"{name}.lora"]) for each in factors)
            narrow = self._add(Embedding({}, (Buffer(a.shape[1]),), a, by_position))
            return row + self._product(b, narrow)
        return row

    def _at_an_end(self, matrix: Matrix, name: str) -> Projection:
        return Projection([matrix.quantized(for_head(self._trace.quantize))], [name])

    def positions(self, function: Callable[[np.ndarray], np.ndarray] | None = None) -> Symbol:
        """Each token's position in its sequence, as a value of width 1.

        `function` maps a NumPy array of positions to the numbers to give in their place.
        """
        function = function or np.asarray
        context = self.config.number("max_position_embeddings", 2048)
        probed = np.geomspace(1, context, 64).astype(np.int64) - 1
        probe = position_values(function, probed)
        if (key := ("positions", function, probe.tobytes())) not in self._trace.memo:
            self._trace.memo[key] = self._add(Positions({}, (Buffer(1),), function, probed, probe))
        return self._trace.memo[key]

    def linear(
        self,
        name: str,
        x: Symbol,
        shape: int | Sequence[int],
        *,
        bias: bool = False,
        transposed: bool = False,
    ) -> Symbol:
        """x, as one flat row, times a module's weight. `shape` is a width, or (heads, size).

        The weight is stored as [out, in], or if `transposed` as [in, out].
        """
        sizes = shape_of(shape, "the shape")
        n, k = math.prod(sizes), symbolic(x).value.width
        matrix = self._checkpoint.matrix(self._name(name), n, k, bool(bias), transposed)
        y = self._product(Projection([matrix.quantized(self._trace.quantize)], [name]), x, sizes)
        return self._adapted(name, x, y)

    def _adapted(self, name: str, x: Symbol, y: Symbol) -> Symbol:
        """y + B(Ax), if an adapter has those factors for the module that made y from x."""
        factors = self._checkpoint.low_rank(self._name(name), y.value.width, x.value.width)
        if factors is None:
            return y
        a, b = (Projection([each], [f"{name}.lora"]) for each in factors)
        return y + self._product(b, self._product(a, x))

    def _product(self, projection: Projection, x: Symbol, shape: Shape | None = None) -> Symbol:
        return self._add(Product({"x": x.value}, (Buffer(projection.shape[0]),), projection), shape)

    def head(self, name: str, x: Symbol, *, bias: bool = False) -> Symbol:
        """The logits. With `tie_word_embeddings`, its weight is the first embedding's."""
        trace, sizes = self._trace, (self.config.vocab_size, symbolic(x).value.width)
        embedding, table = trace.memo.get("embedding", (None, None))
        if not (self.config.tie_word_embeddings and table and (table.n, table.k) == sizes):
            table = None
        if not (table or self.config.has_head or self.has(name)):
            return x
        matrix, is_tied = self._checkpoint.head(self._name(name), *sizes, bool(bias), table)
        projection = self._at_an_end(matrix, "lm_head")
        if is_tied:
            embedding.projection = projection
        logits = self._product(projection, x)
        trace.head = trace.nodes[-1]
        return self._adapted(name, x, logits)

    def rms_norm(
        self,
        weight: str | np.ndarray | None,
        x: Symbol,
        *,
        eps: float | None = None,
        plus_one: bool = False,
    ) -> Symbol:
        """Over the last axis. `weight` is a module's name, an array, or None for no weight.

        With `plus_one`, a module's factors are 1 + its weight. `eps` defaults to `rms_norm_eps`.
        """
        size = symbolic(x).shape[-1:]
        if isinstance(weight, str):
            weight = self._checkpoint.vector(self._name(f"{weight}.weight"), size, plus_one)
        self._trace.memo.setdefault("norm", "rms+1" if plus_one else "rms")
        factors = np.ones(size, np.float32) if weight is None else weight
        return x.apply("plain_rms_norm", factors, self.config.rms_norm_eps if eps is None else eps)

    def layer_norm(self, name: str, x: Symbol, eps: float, *, bias: bool = True) -> Symbol:
        """Over the last axis."""
        size = symbolic(x).shape[-1]
        self._trace.memo.setdefault("norm", "layer")
        offsets = self.weight(f"{name}.bias", size) if bias else None
        return x.apply("layer_norm", self.weight(f"{name}.weight", size), offsets, eps)

    def activation(self, x: Symbol, name: str | None = None) -> Symbol:
        """One that transformers names, by default `hidden_act`."""
        return symbolic(x).elementwise(self._activation(name))

    def _activation(self, name: str | None) -> str:
        if (found := ACTIVATIONS.get(name or self.config.hidden_act)) is None:
            what = (
                f"the activation {name!r}" if name else f"hidden_act = {self.config.hidden_act!r}"
            )
            raise ValueError(f"Decoder does not handle {what}; only {', '.join(ACTIVATIONS)}")
        return found

    def soft_cap(self, x: Symbol, cap: float | None) -> Symbol:
        """cap * tanh(x / cap), or x itself for a cap of None or 0."""
        return symbolic(x).elementwise("soft_cap", cap=finite_number(cap, "cap")) if cap else x

    def gated_mlp(
        self,
        name: str,
        x: Symbol,
        width: int | None = None,
        *,
        activation: str | None = None,
        bias: bool = False,
        parts: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> Symbol:
        """down(activation(gate(x)) * up(x)), by default of `intermediate_size`.

        If there are two `parts`, the first holds the gate's rows and then those of up.
        """
        mlp, (*first, last) = self.module(name), parts
        width = whole_number(width or self.config.intermediate_size, "width")
        if len(first) == 1:
            gate, up = mlp.linear(first[0], x, 2 * width, bias=bias).split(width, width)
        else:
            gate, up = (mlp.linear(each, x, width, bias=bias) for each in first)
        return mlp.linear(last, self.activation(gate, activation) * up, x.shape, bias=bias)

    def concat(self, *values: Any) -> Symbol:
        """Along the last axis."""
        first, *_ = parts = [symbolic(each) for each in values]
        if any(each.shape[:-1] != first.shape[:-1] for each in parts):
            raise ValueError(f"cannot join the shapes {[each.shape for each in parts]}")
        shape = *first.shape[:-1], sum(each.shape[-1] for each in parts)
        return self._add(Copy.of([each.value for each in parts], heads=first.heads), shape)
