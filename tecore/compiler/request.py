"""What is asked of the compiler, and the key that names the answer."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import json
from dataclasses import dataclass
from pathlib import Path

from tecore._version import __version__
from tecore.catalog.spec import Config, Spec
from tecore.targets import Target

TVM_VERSION = "0.27.0.post1"
TVM_FFI_VERSION = "0.1.14.post1"
IN_TURN = "tecore_in_turn"  # see trials.export_in_turn

_PACKAGE = Path(__file__).parent.parent
_SOURCE_FOLDERS = ("catalog", "compiler", "formats", "intrinsics", "ir", "schedules")
_SOURCE_FILES = (
    "runtime/abi.py",
    "runtime/elf.py",
    "runtime/layouts.py",
    "runtime/manifest.py",
    "targets/amx.py",
    "targets/target.py",
)


class CompileError(RuntimeError):
    """A kernel could not be compiled or linked."""


def require_compiler() -> None:
    """An install with --no-deps runs built libraries, and nothing more."""
    if not all(map(importlib.util.find_spec, ("tvm", "tvm_ffi"))):
        raise CompileError(
            "this needs the compiler, which is not installed. Run: pip install "
            f"apache-tvm=={TVM_VERSION} apache-tvm-ffi=={TVM_FFI_VERSION} tqdm"
        )


@dataclass(frozen=True)
class Choice:
    """Knobs that replace the defaults, and where they came from."""

    config: Config
    source: str


@dataclass(frozen=True)
class Request:
    """The first legal one of `choices` is used; with none, the defaults are."""

    spec: Spec
    target: Target
    choices: tuple[Choice, ...] = ()
    # The tuner's kernels are not cached: "fixed", or "live" to take live knobs with each call.
    trial: str = ""
    layouts_of: Target | None = None  # for a packer: the target that will read what it packs

    @property
    def key(self) -> str:
        configs = [dict(choice.config) for choice in self.choices]
        targets = str(self.target), str(self.layouts_of)
        return digest(self.spec.compiled.name, targets, configs, self.trial)

    @property
    def file_stem(self) -> str:
        return f"{self.spec.compiled.name}-{self.key}"


def digest(*parts: object) -> str:
    """A name for something built from `parts` by exactly this compiler."""
    described = json.dumps([compiler_digest(), *parts], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:24]


def source_files() -> list[Path]:
    """All of tecore that shapes a binary."""
    found = (path for folder in _SOURCE_FOLDERS for path in (_PACKAGE / folder).rglob("*"))
    # An editor's lock files, such as `.#matmul.py`, are not source and cannot be read.
    sources = (path for path in found if path.suffix in (".py", ".ll") and path.name[0] != ".")
    return sorted([*sources, *(_PACKAGE / name for name in _SOURCE_FILES)])


@functools.cache
def compiler_digest() -> str:
    total = hashlib.sha256(f"{__version__} {TVM_VERSION} {TVM_FFI_VERSION}".encode())
    for path in source_files():
        total.update(path.name.encode() + path.read_bytes())
    return total.hexdigest()
