"""What a schedule is given, and the knobs that it declares."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tecore import catalog, intrinsics, ir
from tecore.catalog.spec import Config, Knob, Spec
from tecore.intrinsics import MicroKernel, VectorUnit
from tecore.ir.entry import Arguments, Operand, Parameter, entry
from tecore.targets import Target

__all__ = ["Context", "Knob", "Space", "micro_kernel_of", "register_conflict"]


@dataclass
class Context:
    """One kernel in the making. The schedule reads the first fields and fills in the rest."""

    spec: Spec
    target: Target
    config: Config
    module: ir.Module
    symbol: str
    live: Sequence[str] = ()  # the knobs that a trial takes with each call
    runs_on: Target | None = None  # if not `target`, which then only chooses a packer's layout
    parameters: Sequence[Parameter] = ()
    micro_kernel: str = ""
    layout: dict[str, int | str] = field(default_factory=dict)  # of the packed data that it uses
    _run_time: dict[str, ir.Expr] = field(default_factory=dict)

    @property
    def dtype(self) -> str:
        return self.spec.dtype

    @property
    def options(self) -> Mapping[str, Any]:
        """What the op's record tells a schedule that several ops share."""
        return catalog.all_ops()[self.spec.op].options

    @property
    def unit(self) -> VectorUnit:
        return intrinsics.vector_unit(self.runs_on or self.target)

    def knob(self, name: str) -> Any:
        """An int; if it is known only at run time, an expression, which exists inside `entry`."""
        return self._run_time[name] if name in self._run_time else int(self.config[name])

    def prefer(self, prefix: str, where: ir.Expr) -> None:
        """From here on, each knob gives way to any namesake with `prefix`, if `where` holds."""
        for name in self.config:
            if prefix + name in self.config:
                usual, preferred = (ir.index(self.knob(each)) for each in (name, prefix + name))
                self._run_time[name] = ir.select(where, preferred, usual)

    @contextmanager
    def entry(self, *parameters: Parameter) -> Iterator[Arguments]:
        knobs = [Operand("knobs", "int64", (len(self.live),))] if self.live else []
        self.parameters = [*parameters, *knobs]
        with entry(self.module, self.symbol, self.parameters) as call:
            self._run_time = {name: ir.let(call.knobs.data[i]) for i, name in enumerate(self.live)}
            yield call

    def choose_micro_kernel(self) -> MicroKernel:
        kernel = micro_kernel_of(self.spec.tuned, self.target, self.config)
        self.micro_kernel = kernel.name
        return kernel


@dataclass(frozen=True)
class Space:
    """The knobs of one family of kernels."""

    knobs: Callable[[Spec, Target], list[Knob]]
    # Why a config of legal values cannot be built, or "" if it can.
    conflict: Callable[[Spec, Target, Config], str] = lambda spec, target, config: ""

    def resolve(self, spec: Spec, target: Target, overrides: Config) -> dict[str, int | str]:
        """The defaults with `overrides` applied. Raises ValueError if that is not legal."""
        knobs = {knob.name: knob for knob in self.knobs(spec, target)}
        for name, value in overrides.items():
            if name not in knobs:
                raise ValueError(f"{spec.op} has no knob {name!r}")
            if type(value) not in (int, str) or value not in knobs[name].choices:
                raise ValueError(f"{name} is {value!r}; wanted one of {knobs[name].choices}")
        config = {name: overrides.get(name, knob.default) for name, knob in knobs.items()}
        if reason := self.conflict(spec, target, config):
            raise ValueError(reason)
        return config


def micro_kernel_of(spec: Spec, target: Target, config: Config) -> MicroKernel:
    kernels = intrinsics.micro_kernels(target, spec.dtype)
    return next(kernel for kernel in kernels if kernel.name == config["micro_kernel"])


def register_conflict(kernel: MicroKernel, rows: int, columns: int) -> str:
    if kernel.fits(rows, columns):
        return ""
    return f"a tile of {rows} x {columns} does not fit the registers of {kernel.name}"
