"""Reading tuning logs, and looking up configs in them.

A log is JSON Lines, one record for each search. It is only ever parsed: a config picks among the
values that a schedule declares, and the compiler refuses any other.
"""

from __future__ import annotations

import functools
import json
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tecore.catalog.spec import Config, Spec
from tecore.runtime.host import get_num_threads
from tecore.targets import Target, cpu

FORMAT_VERSION = 1
SHIPPED = Path(__file__).parent.parent / "tune_logs"

_NOTICES_A_FILE = 5
_KINDS = {int: "a whole number", str: "a string", dict: "an object"}


@dataclass(frozen=True)
class Record:
    spec: Spec
    target: str
    cpu: str
    threads: int
    config: Config | None  # None if the search ended before its result was confirmed
    source: str  # short, as it goes into exported libraries
    fields: dict[str, Any]  # the whole line, with the measurements that only the tuner reads


def user_log() -> Path:
    """Where `tecore tune` writes. It took time to measure, so it is data and not cache."""
    base = os.environ.get("XDG_DATA_HOME", "")
    folder = base if os.path.isabs(base) else os.path.expanduser("~/.local/share")
    return Path(folder, "tecore", "tuning.jsonl")


@functools.cache
def cpu_model() -> str:
    """This processor's stamp. Virtual machines give several generations one name."""
    info = cpu._cpuinfo()
    if "cpu family" not in info:  # an Arm name already stands for one implementer and part
        return cpu.cpu_name()
    return f"{cpu.cpu_name()} (family {info['cpu family']}, model {info.get('model', '?')})"


def lookup(spec: Spec, target: Target) -> list[tuple[Config, str]]:
    """The configs recorded for `spec.tuned`, best claim first, each with where it stands.

    The answer never changes within a process: kernels that share packed data must agree.
    """
    return list(_lookup(spec.tuned, target.name, _listed(), user_log()))


def user_records() -> list[Record]:
    """Those of TECORE_TUNE_LOGS and then of the user's log, each file's newest first."""
    return _user_records(_listed(), user_log())


@functools.cache
def shipped_records() -> list[Record]:
    return _newest_first(sorted(SHIPPED.glob("*.jsonl")), "tune_logs/")


def ranked(
    own: Iterable[Record], spec: Spec, target: str, model: str, threads: int
) -> list[Record]:
    """The records that apply to a machine, of the user's `own` and the shipped, best first."""

    wanted = spec.hinted(), target

    def unmet(record: Record) -> int:
        return len(set(spec.sizes) - set(record.spec.sizes))

    def best_first(records: Iterable[Record]) -> list[Record]:
        found = (r for r in records if (r.spec.hinted(), r.target) == wanted and r.config)
        return sorted(found, key=lambda r: (r.cpu != model, unmet(r), r.threads != threads))

    # How a few threads best share the work says little about many.
    alike = (r for r in shipped_records() if r.cpu == model and threads <= 4 * r.threads)
    return best_first(own) + best_first(r for r in alike if not unmet(r))


def _listed() -> str:
    return os.environ.get("TECORE_TUNE_LOGS", "")


@functools.cache
def _lookup(spec: Spec, target: str, listed: str, own: Path) -> list[tuple[Config, str]]:
    found: list[tuple[Config, str]] = []
    for record in ranked(_user_records(listed, own), spec, target, cpu_model(), get_num_threads()):
        if record.config and all(record.config != config for config, _ in found):
            found.append((record.config, record.source))
    return found


@functools.cache
def _user_records(listed: str, own: Path) -> list[Record]:
    paths: list[Path] = []
    for entry in filter(None, listed.split(os.pathsep)):
        path = Path(os.path.expanduser(entry)).absolute()
        paths += sorted(path.glob("*.jsonl")) if os.path.isdir(path) else [path]
    return _newest_first(dict.fromkeys([*paths, own] if os.path.exists(own) else paths))


def _newest_first(paths: Iterable[Path], prefix: str = "") -> list[Record]:
    return [record for path in paths for record in reversed(read(path, prefix))]


def read(path: Path, prefix: str = "") -> list[Record]:
    """A log's records in order. What cannot be read is skipped with a notice."""
    try:
        if path.exists() and not path.is_file():  # a pipe would never end
            raise OSError(0, "it is not a regular file")
        # Records are written in ASCII, so without its zeros, UTF-16 reads the same.
        text = path.read_bytes().decode("utf-8", "ignore").replace("\0", "")
    except OSError as error:
        _notice(f"the tuning log {path}: {error.strerror}")
        return []
    records, damaged = [], []
    for number, line in enumerate(text.splitlines(), 1):
        try:
            if line := line.replace("\ufeff", "").strip():  # joined files have marks inside
                records.append(parse(line, f"{prefix}{path.name}:{number}"))
        except ValueError as error:
            damaged.append(f"line {number} of {path}: {error}")
    for problem in damaged[:_NOTICES_A_FILE]:
        _notice(problem)
    if len(damaged) > _NOTICES_A_FILE:
        _notice(f"{len(damaged) - _NOTICES_A_FILE} more lines of {path}")
    return records


def parse(line: str, source: str) -> Record:
    try:
        fields = json.loads(line, parse_float=_number)
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON; wanted one record on each line") from None
    if (version := _field(fields, "version", int)) != FORMAT_VERSION:
        raise ValueError(f"its format is version {version}; this tecore reads {FORMAT_VERSION}")
    spec = _field(fields, "spec", dict)
    sizes = _field(spec, "sizes", dict)
    lengths = tuple(sorted((name, _field(sizes, name, int)) for name in sizes))
    variant = _field({"variant": {}, **spec}, "variant", dict)
    choices = {name: _field(variant, name, str) for name in variant}
    config = None if fields.get("config", "") is None else _field(fields, "config", dict)
    for knob, value in (config or {}).items():
        if type(value) not in (int, str):
            raise ValueError(f"the knob {knob!r:.40} is neither a whole number nor a string")
    return Record(
        Spec(
            _field(spec, "op", str),
            _field(spec, "dtype", str),
            lengths,
            tuple(sorted(choices.items())),
        ),
        _field(fields, "target", str),
        _field(fields, "cpu", str),
        _field(fields, "threads", int),
        config,
        source,
        fields,
    )


def _number(text: str) -> float:
    """Tools that rewrite JSON turn 4 into 4.0."""
    return int(value) if (value := float(text)).is_integer() else value


def _field(fields: Any, name: str, kind: type) -> Any:
    if not isinstance(fields, dict) or type(fields.get(name)) is not kind:
        raise ValueError(f"wanted an object whose {name!r:.40} is {_KINDS[kind]}")
    return fields[name]


def _notice(what: str) -> None:
    warnings.warn(f"tecore: skipped {what}", stacklevel=1)
