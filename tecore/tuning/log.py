"""The outcome of one search, as a line of a tuning log."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import statistics
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from tecore._version import __version__
from tecore.catalog.spec import Config, Spec
from tecore.compiler.request import TVM_FFI_VERSION, TVM_VERSION
from tecore.runtime import outputs
from tecore.runtime.tune_logs import FORMAT_VERSION, Record

VERSIONS = {"tecore": __version__, "tvm": TVM_VERSION, "tvm_ffi": TVM_FFI_VERSION}
# A whole record, of any version, or the start of one that a crash cut off.
_RECORD = re.compile(
    rb'(\xef\xbb\xbf)?\s*\{(?=.*"version"\s*:)(?=.*"spec"\s*:\s*\{(\s*"(op|dtype)"|.{0,4}$))'
)


@dataclass(frozen=True)
class Trial:
    changes: Config  # from the default
    speedup: float = 0.0  # over the default; 0 if it failed
    accepted: bool = False  # it became the best so far
    error: str = ""


@dataclass(frozen=True)
class CaseTiming:
    """One case in the final contest."""

    tokens: int
    guard: bool
    flops: int
    bytes: int
    default_seconds: float
    tuned_seconds: float
    before_seconds: float  # with the config that was in use

    def scaled(self, factor: float) -> CaseTiming:
        times = self.default_seconds, self.tuned_seconds, self.before_seconds
        work = round(self.flops * factor), round(self.bytes * factor)
        return CaseTiming(
            self.tokens, self.guard, *work, *(float(f"{t * factor:.5g}") for t in times)
        )


@dataclass
class Outcome:
    spec: Spec
    target: str
    cpu: str
    threads: int
    label: str
    tokens: list[int]
    default: Config
    best: Config  # of the search, where the next one goes on
    config: Config | None = None  # what the final contest chose
    seconds: float = 0.0
    ops_per_second: float = 0.0
    bytes_per_second: float = 0.0
    results: list[CaseTiming] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    before: Config = field(default_factory=dict)  # how the config in use differed from the default
    scale: float = 1.0  # a wide matmul is timed on a part of its columns, and its results scaled

    @property
    def machine(self) -> tuple[str, str, int]:
        return self.cpu, self.target, self.threads

    @property
    def speedup(self) -> float:
        """Over the default."""
        return _mean(r.default_seconds / r.tuned_seconds for r in self.results if not r.guard)

    @property
    def gain(self) -> float:
        """Over the config that was in use."""
        return _mean(r.before_seconds / r.tuned_seconds for r in self.results if not r.guard)

    @property
    def changed(self) -> bool:
        return self.config is not None and self.config != {**self.default, **self.before}

    def share_of_peak(self, result: CaseTiming) -> tuple[float, str]:
        """Of whichever limit is nearer, and its name."""
        computing = result.flops / self.ops_per_second if result.flops else 0
        moving = result.bytes / self.bytes_per_second
        limit = "compute" if computing > moving else "memory"
        return max(computing, moving) / result.tuned_seconds, limit

    def to_json(self) -> dict[str, Any]:
        search = asdict(self)
        spec, variant = self.spec, {"variant": dict(self.spec.variant)} if self.spec.variant else {}
        search["spec"] = {"op": spec.op, "dtype": spec.dtype, "sizes": dict(spec.sizes), **variant}
        search["trials"] = [{k: v for k, v in each.items() if v} for each in search["trials"]]
        stamp = {name: search.pop(name) for name in ("spec", "target", "cpu", "threads", "config")}
        return {"version": FORMAT_VERSION, **stamp, "versions": VERSIONS, "search": search}

    @classmethod
    def from_record(cls, record: Record) -> Outcome:
        search = record.fields["search"]
        results = [
            CaseTiming(
                *(_typed(each["tokens"], int), bool(each["guard"])),
                *(_number(each["flops"], 0), _number(each["bytes"])),
                *(_number(each["default_seconds"]), _number(each["tuned_seconds"])),
                _number(each.get("before_seconds", each["default_seconds"])),
            )
            for each in search["results"]
        ]
        trials = [
            Trial(
                *(_config(each.get("changes", {})), _number(each.get("speedup", 0), 0)),
                *(bool(each.get("accepted")), _typed(each.get("error", ""), str)),
            )
            for each in search["trials"]
        ]
        return cls(
            *(record.spec, record.target, record.cpu, record.threads),
            _typed(search["label"], str),
            [_typed(count, int) for count in search["tokens"]],
            *(_config(search["default"]), _config(search["best"]), record.config),
            _number(search["seconds"], 0),
            _number(search["ops_per_second"], 1 if any(r.flops for r in results) else 0),
            _number(search["bytes_per_second"], 1 if results else 0),
            results,
            trials,
            _config(search.get("before", {})),
            _number(search.get("scale", 1.0)),
        )


def _mean(ratios: Iterable[float]) -> float:
    return statistics.geometric_mean(list(ratios) or [1])


def _typed(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise ValueError
    return value


def _number(value: Any, least: float = 1e-12) -> Any:
    if not least <= _typed(value, int, float) < 1e24:
        raise ValueError
    return value


def _config(value: Any) -> Config:
    return {name: _typed(each, int, str) for name, each in value.items()}


def outcomes(records: Iterable[Record]) -> list[Outcome]:
    """Of the records that say how they were found; one written by hand need not."""
    found = []
    for record in records:
        try:
            if "search" in record.fields:
                found.append(Outcome.from_record(record))
        except (AttributeError, KeyError, TypeError, ValueError):
            notice = f"tecore: skipped the damaged measurements of {record.source}"
            warnings.warn(notice, stacklevel=1)
    return found


def _is_log(file: BinaryIO) -> bool:
    """A log may have some damaged lines."""
    lines = [line for line in file.read(1 << 20).splitlines() if line.strip(b"\xef\xbb\xbf \t")]
    return 2 * sum(bool(_RECORD.match(line)) for line in lines) >= len(lines)


LOG = outputs.Kind("a tuning log in UTF-8", _is_log)


def append(path: Path, outcome: Outcome) -> None:
    line = json.dumps(outcome.to_json(), separators=(",", ":")).encode() + b"\n"
    path = outputs.check(path, LOG)
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
    with open(descriptor, "ab") as file:
        with contextlib.suppress(OSError):  # without locks, one appending write is still whole
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        size = os.fstat(descriptor).st_size
        torn = size and os.pread(descriptor, 1, size - 1) != b"\n"
        file.write(b"\n" + line if torn else line)
