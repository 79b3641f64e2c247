"""Mixtures of experts."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from tecore.api.routing import route
from tecore.catalog.experts import ACTIVATIONS, GATES, MAX_EXPERTS
from tecore.models.checkpoints.base import ExpertLayout
from tecore.models.graph import Buffer, Value
from tecore.models.mixture import Mixture
from tecore.models.nodes.products import ExpertSum, Routing
from tecore.models.projections import Projection
from tecore.models.scope.base import ModuleCalls
from tecore.models.symbols import Symbol, own_floats, symbolic, whole_number


class Choice(NamedTuple):
    """Each token's experts, of `experts`."""

    weights: Symbol
    ids: Value
    experts: int


class ExpertCalls(ModuleCalls):
    def router(self, name: str, x: Symbol, count: int, *, bias: bool = False) -> Symbol:
        """A linear layer that `quantize` leaves alone: its errors change which experts run."""
        sizes = whole_number(count, "the count of experts", MAX_EXPERTS), symbolic(x).value.width
        matrix = self._checkpoint.matrix(self._name(name), *sizes, bool(bias))
        return self._adapted(name, x, self._product(Projection([matrix], ["router"]), x))

    def route(self, logits: Symbol, chosen: int, **settings: Any) -> Choice:
        """The `chosen` best experts. `settings` are the keywords of `tecore.route`."""
        count = symbolic(logits, "logits").value.width
        chosen = whole_number(chosen, "num_experts_per_tok", count)
        inspect.signature(route).bind(logits, chosen, out=None, **settings)
        for name in {"bias", "expert_scales"} & {k for k, v in settings.items() if v is not None}:
            settings[name] = own_floats(settings[name], name, count)
        outputs = Buffer(chosen), Buffer(chosen, "int32")
        weights = self._add(Routing({"logits": logits.value}, outputs, settings))
        return Choice(weights, outputs[1].whole, count)

    def experts(
        self,
        name: str,
        x: Symbol,
        choice: Choice,
        width: int,
        *,
        activation: str | None = None,
        bias: bool = False,
        transposed: bool | None = False,
        parts: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> Symbol:
        """The weighted sum of the chosen experts, each an MLP of `width`.

        They are stored as modules name.0, name.1 and so on, each with those `parts`; or stacked, as
        name.gate_up_proj (with no gate, name.up_proj) and name.down_proj, which are
        [experts, out, in] unless `transposed`. With None, each tensor's shape decides.
        """
        if not isinstance(choice, Choice):
            raise TypeError(f"choice is of type {type(choice).__name__}; wanted what `route` gives")
        act = activation or self.config.hidden_act
        act = act if act in ACTIVATIONS else self._activation(activation)
        if act not in ACTIVATIONS or len(parts) != 2 + (act in GATES):
            raise ValueError(
                f"Decoder does not handle experts of {len(parts)} parts with the activation "
                f"{act!r}; only three with {', '.join(GATES)}, or two with relu2"
            )
        hidden, chosen = symbolic(x).value.width, choice.ids.width
        sizes = choice.experts, whole_number(width, "width"), hidden
        layout = ExpertLayout(*sizes, tuple(parts), act == "swigluoai", bool(bias), transposed)
        stacks = self._checkpoint.experts(self._name(name), layout)
        matrices = [each.quantized(self._trace.quantize) for each in stacks]
        inputs = {"x": x.value, "weights": choice.weights.value, "ids": choice.ids}
        outputs = Buffer(hidden), Buffer(chosen * layout.up_rows), Buffer(chosen * hidden)
        mixture = Mixture(self._name(name), matrices, choice.experts, chosen, act)
        return self._add(ExpertSum(inputs, outputs, mixture))
