"""A kernel at given sizes, before any array is made."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from tecore.catalog import all_ops
from tecore.catalog.fused_samples import unfused, with_fused
from tecore.catalog.op import Op, Settings, Use, on_hidden
from tecore.catalog.sample import MAX_DECODE_TOKENS, Sample
from tecore.catalog.spec import MAX_FEATURES, MAX_HEAD_DIM, Spec

# A sample's largest sizes. They are past any model's, and keep a slip from filling the memory.
LIMITS = {
    "tokens": 1 << 14,
    "hidden": MAX_FEATURES,
    "n": MAX_FEATURES,
    "k": MAX_FEATURES,
    "heads": 1024,
    "kv_heads": 1024,
    "head_dim": MAX_HEAD_DIM,
}
MAX_WEIGHTS, MAX_ACTIVATIONS = 1 << 32, 1 << 30  # elements


@dataclass(frozen=True)
class Case:
    spec: Spec
    tokens: int
    settings: Settings
    label: str = field(default="", compare=False)
    guard: bool = False  # in tuning: not asked for, so it need not gain, but it must not lose

    def __post_init__(self) -> None:
        size = defaultdict(int, self.sizes)
        if (weights := size["n"] * size["k"]) > MAX_WEIGHTS:
            raise ValueError(f"N x K is {weights} weights; the limit is {MAX_WEIGHTS}")
        row = max(size["n"], size["k"], size["hidden"], size["heads"] * size["head_dim"])
        if self.tokens * row > MAX_ACTIVATIONS:
            raise ValueError(
                f"{self.name} has {self.tokens} tokens of {row} values; "
                f"the limit is {MAX_ACTIVATIONS} values in all"
            )

    @classmethod
    def of(cls, spec: Spec, tokens: int, label: str = "", **settings: Any) -> Case:
        """Settings that are the op's sizes go into the spec."""
        op = all_ops()[spec.op]
        sizes = {name: settings.pop(name) for name in op.sizes if name in settings}
        spec = replace(spec, sizes=tuple(sorted({**dict(spec.sizes), **sizes}.items())))
        return cls(spec, tokens, {k: v for k, v in settings.items() if k not in op.variants}, label)

    @property
    def op(self) -> Op:
        return all_ops()[self.spec.op]

    @property
    def name(self) -> str:
        return " ".join(filter(None, [self.spec.op, *dict(self.spec.variant).values(), self.label]))

    @property
    def peer_op(self) -> str:
        """What other libraries' kernels for the same work are listed under, if there can be any."""
        return "" if self.spec.variant else self.spec.op

    @property
    def sizes(self) -> dict[str, int]:
        given = {**dict(self.spec.sizes), **self.settings}
        return {name: given[name] for name in LIMITS if name in given}

    @property
    def regime(self) -> str:
        return "decode" if self.tokens <= MAX_DECODE_TOKENS else "prefill"

    @property
    def arithmetic(self) -> str:
        return self.op.arithmetic or self.spec.dtype

    def sample(self) -> Sample:
        """The same values every time."""
        if self.op.sample is None:
            raise ValueError(f"{self.spec.op} runs only as a part of another op")
        sample = self.op.sample(plain := unfused(self.spec), self.tokens, **self.settings)
        if plain == self.spec:
            return sample
        if sample.matrix is None:  # then what is fused in is the op's own affair
            return self.op.sample(self.spec, self.tokens, **self.settings)
        return with_fused(self.spec, sample)

    def small(self) -> Case:
        """For a kernel at hand: sizes that only chose its config become those of its checks."""
        loose = dict(self.spec.sizes).keys() - dict(self.spec.compiled.sizes).keys()
        sizes = {name: size for name, size in self.op.checks[0].items() if name in loose}
        return Case.of(self.spec, self.tokens, **{**self.settings, **sizes})


def checks_of(spec: Spec, hidden: int | None = None) -> list[Case]:
    """`hidden` replaces the length of a row-wise op's rows."""
    op, own = all_ops()[spec.op], dict(spec.hinted().sizes)
    own |= {"hidden": hidden} if hidden and "hidden" in op.settings else {}
    return [Case.of(spec.hinted(), **{**each, **own}) for each in op.checks] if op.sample else []


def model_uses(model: Any, int8: bool) -> list[tuple[Op, Use]]:
    ops = (op for op in all_ops().values() if int8 or not op.w8a8)
    return [(op, use) for op in ops for use in op.in_model(model)]


def uses_of(op: Op, model: Any) -> list[Use]:
    """An op that the model does not call takes the sizes of the first that has the same ones."""
    names = set(op.settings) & set(LIMITS)
    alike = (each for each in all_ops().values() if set(each.settings) & set(LIMITS) == names)
    found = (list(each.in_model(model)) for each in alike)
    uses = list(op.in_model(model)) or on_hidden(model) * (names == {"hidden"})
    uses = uses or next(filter(None, found), [Use({})])
    return [
        use._replace(settings={k: v for k, v in use.settings.items() if k in op.settings})
        for use in uses
    ]
