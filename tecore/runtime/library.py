"""Opening a library of kernels."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from tecore.catalog.definition import ALONE, Stored, find_built_in
from tecore.catalog.graph import Graph
from tecore.catalog.spec import Spec
from tecore.runtime import host, tvm_libraries
from tecore.runtime import manifest as manifests
from tecore.runtime.abi import Host
from tecore.runtime.kernel import Entry, Kernel
from tecore.runtime.manifest import KernelRecord, LibraryError, Manifest
from tecore.runtime.rowwise import RowwiseOp
from tecore.targets import Target, host_target


class Library:
    """Kernels that are ready to call."""

    def __init__(
        self,
        path: Path | None,
        manifest: Manifest,
        support: host.Support,
        entry: Callable[[str], Entry],
    ) -> None:
        self.path, self._manifest, self._support, self._entry = path, manifest, support, entry

    @property
    def target(self) -> str:
        return self._manifest.target.name

    @property
    def specs(self) -> tuple[Spec, ...]:
        return tuple(record.spec for record in self._manifest.kernels)

    def __getitem__(self, name: str) -> RowwiseOp:
        """A row-wise op that this library holds. It needs neither TVM nor the op's source."""
        return _rowwise_op(self, name)

    def __repr__(self) -> str:
        return f"<tecore.Library {self.path}: {len(self.specs)} kernels for {self.target}>"

    def _kernel(self, record: KernelRecord, origin: str = "loaded") -> Kernel:
        entry = self._entry(record.symbol)
        return Kernel(record, self._manifest.target, origin, entry, self._support.python_call)


def _rowwise_op(library: Library, name: str) -> RowwiseOp:
    """The op of that name, run by this library's kernels and no others."""
    records = {record.spec.compiled: record for record in library._manifest.kernels}
    texts = dict.fromkeys(spec.definition(ALONE) for spec in records)
    graphs = [Graph.parse(text) for text in texts if text]
    built_in = {spec.op: find_built_in(spec.op) for spec in records}
    own = [graph for graph in graphs if graph.name == name]
    if len({graph.absent for graph in own}) < len(own):
        raise LibraryError(
            f"{library.path} holds several ops called {name!r}; build it again, and tell them "
            "apart with tecore.rowwise(name=...)"
        )
    if (definition := Stored(own) if own else built_in.get(name)) is None:
        held = sorted({*(graph.name for graph in graphs), *filter(built_in.get, built_in)})
        raise KeyError(f"{library.path} has no row-wise op {name!r}; it has {held}")

    def find(spec: Spec) -> Kernel:
        if spec not in records:
            raise LibraryError(
                f"{library.path} has no kernel of {name} for these dtypes ({spec.name}); it serves "
                "arrays that all have one of the dtypes that it was built for"
            )
        return library._kernel(records[spec])

    return RowwiseOp(definition, find, {})


def lacking(target: Target) -> str:
    """Why this machine cannot run code for `target`, or "" if it can."""
    missing = target.missing_on_host()
    if target.arch in missing:
        return (
            f"it is for the {target.arch} architecture, and this machine is {host_target().arch}"
            + (f" (it also needs {', '.join(sorted(target.features))})" if target.features else "")
        )
    return f"this CPU lacks {', '.join(missing)}" if missing else ""


def files_of(path: str | os.PathLike[str]) -> list[Path]:
    """The libraries in a folder, or else the path itself."""
    path = Path(os.path.expanduser(path))
    if not path.is_dir():
        return [path]
    if found := sorted(each for each in path.glob("*.so") if each.name[0] != "."):
        return found
    raise LibraryError(f"{path} is not a regular file, nor a folder that holds a library (*.so)")


def open_library(path: Path | None, data: bytes, *, in_place: bool = False) -> Library:
    """Load the library whose bytes are `data`, and which came from `path`.

    A private copy is run, unless `in_place` promises that the path will never hold other code.
    Given a path that it has seen, the dynamic loader returns the old code, and a file that is
    overwritten while it is mapped kills the process.
    """
    manifest = manifests.read(data, str(path))
    if reason := lacking(manifest.target):
        raise LibraryError(
            f"{path} was built for {manifest.target.name} and cannot run here: {reason}"
        )
    if manifest.needs_tvm:
        try:
            tvm_libraries.runtime()
        except ImportError as error:
            raise LibraryError(f"{path} is from tecore 0.1, so build it again; {error}") from None
    try:
        code = _dlopen(path, data, in_place)
    except OSError as error:
        raise LibraryError(f"{path} could not be loaded: {error}") from None

    def entry(symbol: str) -> Entry:
        try:
            return host.address_of(code[f"__tvm_ffi_{symbol}"]), 0
        except AttributeError:
            raise LibraryError(f"{path} is damaged: it has no function {symbol}") from None

    support = host.attach(entry("tecore_attach"))
    if manifest.needs_tvm:
        _lend_tvm_runtime(code, support)
    return Library(path, manifest, support, entry)


def _lend_tvm_runtime(code: ctypes.CDLL, support: host.Support) -> None:
    """Libraries of tecore 0.1 reach threads and memory through pointers that a loader fills in."""
    runtime = tvm_libraries.runtime()
    launch = support.launch
    if not host.word(Host.GOMP_PARALLEL):
        # Left to itself, TVM's pool uses half the CPUs and ignores affinity.
        os.environ.setdefault("TVM_BIND_THREADS", "0")
        os.environ.setdefault("TVM_NUM_THREADS", str(host.get_num_threads()))
        os.register_at_fork(after_in_child=host.keep_to_one_thread)
        launch = host.address_of(runtime.TVMBackendParallelLaunch)
    functions = {
        "TVMBackendAllocWorkspace": host.address_of(runtime.TVMBackendAllocWorkspace),
        "TVMBackendFreeWorkspace": host.address_of(runtime.TVMBackendFreeWorkspace),
        "TVMBackendParallelLaunch": launch,
    }
    for name, function in functions.items():
        if hasattr(code, f"__{name}"):
            ctypes.c_void_p.in_dll(code, f"__{name}").value = function


def _dlopen(path: Path | None, data: bytes, in_place: bool) -> ctypes.CDLL:
    if path is not None and in_place:
        with contextlib.suppress(OSError):  # a noexec mount, or the cache was cleared just now
            return ctypes.CDLL(str(path))
    return _dlopen_copy(path.name if path else "tecore", data)


@functools.cache
def _dlopen_copy(name: str, data: bytes) -> ctypes.CDLL:
    # A sandbox may lack /proc, or forbid running memory files.
    with contextlib.suppress(AttributeError, OSError):
        descriptor = os.memfd_create(name)  # stays open, so that its path stays unique
        with open(descriptor, "wb", closefd=False) as file:
            file.write(data)
        return ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    with tempfile.NamedTemporaryFile(prefix="tecore-", suffix=".so") as copy:
        copy.write(data)
        copy.flush()
        return ctypes.CDLL(copy.name)
