"""The Op record: all that the rest of tecore knows about a kernel."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tecore.catalog.sample import Sample
from tecore.catalog.spec import Spec

Settings = Mapping[str, Any]  # keywords for an op's `sample`

# One row with a vector tail, and enough rows for several threads.
ROW_CHECKS: tuple[Settings, ...] = ({"tokens": 1, "hidden": 77}, {"tokens": 131, "hidden": 1000})


class Use(NamedTuple):
    """One way in which a model calls an op."""

    settings: Settings  # the spec's sizes, and keywords for `sample`
    label: str = ""
    per_layer: float = 1  # calls; 0 for the output layer, which runs once, on last tokens, in float


@dataclass(frozen=True)
class Op:
    """Code that needs TVM is named as "module:attribute" under `tecore.schedules`."""

    name: str
    schedule: str  # builds the kernel, given a Context
    space: str = ""  # its knobs
    options: Mapping[str, Any] = field(default_factory=dict)  # for a schedule that ops share

    # Which kernels there are.
    dtype: str = ""  # if there is only one
    sizes: Mapping[str, int] = field(default_factory=dict)  # with defaults; 0 if it may be absent
    variants: Mapping[str, Sequence[str]] = field(default_factory=dict)  # each default first
    helpers: Callable[[Spec], Iterable[Spec]] = lambda spec: ()  # a library holds these beside it
    backend: str = "te"
    arithmetic: str = ""  # the type in which it multiplies, unless that is its dtype
    record: str = ""  # kernels that share packed data name one tuning record
    # For a kernel that fills packed data: each such array's count of elements, given the layout and
    # its named lengths. The C header passes symbols for those, so it may use only + - * and //.
    room: Callable[[Spec, Settings, Settings], Settings] = lambda spec, layout, lengths: {}

    # How to run one. `sample(spec, tokens, **settings)`; `tune` has flags for some settings.
    sample: Callable[..., Sample] | None = None
    checks: Sequence[Settings] = ROW_CHECKS  # small and awkward; a spec's own sizes come first

    # Where users meet it.
    group: str = ""  # of `bench`. Commands offer the ops that have one
    aliases: Sequence[str] = ()
    in_model: Callable[[Any], Iterable[Use]] = lambda model: ()  # given a ModelShape
    w8a8: bool = False  # whether only W8A8 models call it
    int8_form: str = ""  # the op that takes its place in them

    def spec(self, dtype: str, **settings: Any) -> Spec:
        """Of `settings`, those that are the op's sizes or variants are taken."""
        given = {name: size for name, size in settings.items() if size is not None}
        sizes = {name: given.get(name, usual) for name, usual in self.sizes.items()}
        variant = {name: settings.get(name, each[0]) for name, each in self.variants.items()}
        kept = {name: size for name, size in sizes.items() if size or self.sizes[name]}
        return Spec.of(self.name, self.dtype or dtype, **kept).varied(**variant)

    def tuned(self, spec: Spec) -> Spec:
        """A shared record depends on the operands' formats, and not on what is fused in."""
        if not self.record:
            return spec
        formats = tuple(pair for pair in spec.variant if pair[0] in self.variants)
        return Spec(self.record, self.arithmetic or spec.dtype, spec.sizes, formats)

    @property
    def settings(self) -> list[str]:
        """The names of its sizes, and of its sample's keywords."""
        keywords = list(inspect.signature(self.sample).parameters)[2:] if self.sample else []
        return [*self.sizes, *keywords]


def either(name: str, checks: Sequence[Settings] = ROW_CHECKS) -> list[Settings]:
    """Each of `checks` with a flag off, and on."""
    return [{**each, name: flag} for each in checks for flag in (False, True)]


def on_hidden(model: Any) -> list[Use]:
    return [Use({"hidden": model.hidden_size})]
