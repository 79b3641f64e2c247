"""Running kernels on their ops' small, awkward cases, to show that they are right here."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import tecore
from tecore.api import dispatch
from tecore.bench import calls
from tecore.bench.runner import failure
from tecore.catalog import all_ops
from tecore.catalog.case import Case, checks_of
from tecore.catalog.spec import Spec
from tecore.runtime.manifest import KernelRecord

UNCHECKED = "not checked"
_NO_SAMPLE = "no sample runs it"


class Finding(NamedTuple):
    spec: Spec
    status: str  # "ok", "wrong", "failed" or UNCHECKED
    detail: str

    def __str__(self) -> str:
        spec = self.spec
        settings = (f"{name}={value}" for name, value in (*spec.sizes, *spec.variant))
        label = " ".join([spec.op, spec.dtype, *settings])
        if self.status == "ok":
            return f"{'ok':7}{label:43} {self.detail}".rstrip()
        return f"{self.status.upper():6} {label}: {self.detail}"


def run_here(case: Case) -> str:
    """Raises MismatchError, or says which code ran."""
    sample = case.small().sample()
    if sample.public:  # which finds its kernel by the sizes
        sample = case.sample()
    call = calls.bind(case.spec, sample, case.op.backend)
    sample.verify(*call.results())
    info = calls.info_of(case.spec, call)
    return ", ".join(filter(None, [info.micro_kernel, info.origin]))


def check(spec: Spec, run: Callable[[Case], str] = run_here, hidden: int | None = None) -> Finding:
    detail = ""
    try:
        for case in checks_of(spec, hidden):
            detail = run(case)
    except Exception as error:  # one broken kernel must not hide the state of the others
        outcome = failure(error)
        if type(error) in (tecore.OneDnnUnavailable, LookupError, ModuleNotFoundError):
            return Finding(spec, UNCHECKED, outcome.detail)
        return Finding(spec, outcome.status, outcome.detail)
    return Finding(spec, "ok", detail)


def of_library(
    records: Sequence[KernelRecord],
    run: Callable[[Case], str] = run_here,
    used: Callable[[], set[str]] = dispatch.symbols_in_use,
    hidden: int | None = None,
) -> Iterator[Finding]:
    """Every function of a library is checked, alone or in an op that it serves, or else named."""
    left = {record.symbol: record.spec for record in reversed(records)}
    for symbol, spec in reversed(list(left.items())):
        if spec.op in all_ops() and all_ops()[spec.op].sample:
            finding = check(spec, run, hidden)
            if finding.status != "ok" or symbol in used():
                del left[symbol]
                yield finding
    for symbol, spec in reversed(left.items()):
        if spec.op not in all_ops():
            yield Finding(spec, UNCHECKED, "this tecore does not know the op")
        elif symbol not in used():
            yield Finding(spec, UNCHECKED, all_ops()[spec.op].options.get("unchecked", _NO_SAMPLE))


def summary(findings: Sequence[Finding]) -> str:
    statuses = [finding.status for finding in findings]
    unchecked = statuses.count(UNCHECKED)
    rest = f"; {unchecked} more {'was' if unchecked == 1 else 'were'} not checked" * bool(unchecked)
    return f"{statuses.count('ok')} of {len(statuses) - unchecked} are right{rest}"


def passed(findings: Sequence[Finding]) -> bool:
    return {finding.status for finding in findings} - {UNCHECKED} == {"ok"}


def every_op(dtypes: Sequence[str]) -> list[Spec]:
    ops = [op for op in all_ops().values() if op.sample and (op.group or op.record)]
    return list(dict.fromkeys(op.spec(dtype) for dtype in dtypes for op in ops))
