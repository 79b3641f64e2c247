"""From a spec to a callable kernel: a loaded library first, then the cache, then the compiler."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tecore.catalog.spec import FLOAT_DTYPES, Spec
from tecore.compiler import jobs, link
from tecore.compiler.request import Choice, Request
from tecore.runtime import arrays, cache, tune_logs
from tecore.runtime import manifest as manifests
from tecore.runtime.kernel import Kernel, KernelInfo
from tecore.runtime.library import Library, files_of, lacking, open_library
from tecore.runtime.manifest import KernelRecord, LibraryError
from tecore.runtime.progress import Progress, say
from tecore.targets import Target, host_target, parse_target

_lock = threading.RLock()
_loaded: list[Library] = []  # newest first
_built: dict[str, Library] = {}  # by request key
_jobs: dict[str, jobs.Job[bytes]] = {}  # that `compiling` started, by request key
_kernels: dict[tuple[Spec, Kernel | None], Kernel] = {}
_used: dict[KernelInfo, None] = {}
_announcing = threading.Event()
_memos: list[dict[Any, Any]] = [_kernels]


def _forget_other_threads() -> None:
    """A forked child cannot wait for a thread that it does not have."""
    global _lock  # noqa: PLW0603
    _lock = threading.RLock()
    _jobs.clear()


os.register_at_fork(after_in_child=_forget_other_threads)


def memo() -> dict[Any, Any]:
    """A dict for what depends on the choice of kernels. Loading a library empties it."""
    _memos.append({})
    return _memos[-1]


def default_target() -> Target:
    """TECORE_TARGET, or the host."""
    if not (chosen := os.environ.get("TECORE_TARGET", "").strip()):
        return host_target()
    try:
        return parse_target(chosen)
    except ValueError as error:
        raise ValueError(f"TECORE_TARGET: {error}") from None


def active_target() -> Target:
    """After `load`, kernels that the library lacks are compiled for its target too."""
    return _loaded[0]._manifest.target if _loaded else default_target()


def request_for(spec: Spec, target: Target) -> Request:
    choices = (Choice(*found) for found in tune_logs.lookup(spec, target))
    return Request(spec, target, tuple(choices))


def kernel(spec: Spec, like: Kernel | None = None) -> Kernel:
    """The kernel for `spec`. With `like`, one that shares that kernel's packed data."""
    if found := _kernels.get((spec, like)):
        return found
    with _lock:
        if (spec, like) not in _kernels:
            found = _from_loaded(spec, like) or from_request(_request(spec, like))
            if not _shares_layout(found.record, like):
                raise LibraryError(
                    f"the loaded library lacks {spec.name}, and this tecore compiles it for "
                    "another layout than the library's; build the library again"
                )
            _kernels[spec, like] = found
            _used[found.info] = None
        return _kernels[spec, like]


def _request(spec: Spec, like: Kernel | None) -> Request:
    if _loaded and lacking(active_target()):  # it was loaded for packing
        raise LibraryError(
            f"{_loaded[0].path} lacks {spec.name}; build it for this model and options"
        )
    if like is None:
        return request_for(spec, active_target())
    usual = request_for(spec, like.target)
    source = like.record.config_source
    sources = [*(choice.source for choice in usual.choices), "default"]
    if like.info.origin != "loaded" and source in sources:
        return usual
    return Request(spec, like.target, (Choice(like.record.config, source),))


def _shares_layout(record: KernelRecord, like: Kernel | None) -> bool:
    return like is None or not record.layout or record.layout == like.record.layout


def is_loaded(spec: Spec) -> bool:
    """Whether a loaded library holds that kernel."""
    return _from_loaded(spec, None) is not None


def _from_loaded(spec: Spec, like: Kernel | None) -> Kernel | None:
    def fitness(record: KernelRecord) -> tuple[bool, ...]:
        same_config = like is not None and record.config == like.record.config
        return same_config, record.spec == spec, record.config_source == "default"

    for library in _loaded:
        usable = [
            record
            for record in library._manifest.kernels
            if record.spec.compiled == spec.compiled and _shares_layout(record, like)
        ]
        if usable and (like is None or library._manifest.target == like.target):
            return library._kernel(max(usable, key=fitness))
    return None


def from_request(request: Request) -> Kernel:
    """A kernel from the cache or the compiler, whatever is loaded."""
    if reason := lacking(request.target):
        raise LibraryError(f"kernels for {request.target.name} cannot run here: {reason}")
    name, origin = _file_name(request), "cache"
    if (library := _built.get(request.key)) is None:
        if request.key not in _jobs and (data := cache.read(request.target, name)):
            library = open_library(cache.path_of(request.target, name), data, in_place=True)
        else:
            library, origin = _compile(request), "compiled"
        _built[request.key] = library
    record = dataclasses.replace(library._manifest.kernels[0], spec=request.spec)
    report_refusals(request, record)
    return library._kernel(record.credited(request.choices), origin)


def report_refusals(request: Request, record: KernelRecord) -> None:
    for choice, reason in zip(request.choices, record.refusals, strict=False):
        warnings.warn(f"tecore: skipped the config of {choice.source}: {reason}", stacklevel=1)


def announce_compiles() -> None:
    """From now on, say on standard error which kernel a call is waiting for."""
    _announcing.set()


def jit_enabled() -> bool:
    setting = os.environ.get("TECORE_DISABLE_JIT", "").strip().lower()
    return setting in ("", "0", "false", "no", "off")


@contextlib.contextmanager
def compiling(specs: Iterable[Spec], progress: bool = True) -> Iterator[None]:
    """Compile those that are neither loaded nor cached, on every core, while the block runs.

    In the block, `kernel` waits only for its own, and raises any error of its compiling. Leaving
    the block waits for the rest, and an exception cancels them.
    """
    from tecore.compiler import export

    target = active_target()
    held = {each.spec.compiled for library in _loaded for each in library._manifest.kernels}
    wanted = specs if jit_enabled() and not lacking(target) else ()
    requests = export.slowest_first(
        request_for(s, target) for s in wanted if s.compiled not in held
    )
    missing = [each for each in requests if not _is_built(each)]
    with Progress(f"compiling for {target}, once", len(missing), enabled=progress) as bar:

        def build(request: Request) -> bytes:
            library = _build(request)
            bar.advance()
            return library

        with jobs.running([functools.partial(build, each) for each in missing]) as started:
            _jobs.update(zip((each.key for each in missing), started, strict=True))
            yield


def _file_name(request: Request) -> str:
    return f"{request.file_stem}.so"


def _is_built(request: Request) -> bool:
    return request.key in _built or bool(cache.read(request.target, _file_name(request)))


def _build(request: Request) -> bytes:
    from tecore.compiler import export  # here, so that importing tecore stays quick

    return cache.fetch(request.target, _file_name(request), lambda: export.build_library([request]))


def _compile(request: Request) -> Library:
    if not jit_enabled():
        raise RuntimeError(
            f"TECORE_DISABLE_JIT is set, and the kernel {request.spec.name} for "
            f"{request.target.name} is neither loaded nor cached; add it with `tecore build`"
        )
    name, job = _file_name(request), _jobs.pop(request.key, None)
    if _announcing.is_set() and job is None:
        say(f"tecore: compiling {request.spec.compiled.name} for {request.target.name}, once")
    try:
        data = job.result() if job else _build(request)
        stored = cache.read(request.target, name) == data
        return open_library(cache.path_of(request.target, name), data, in_place=stored)
    except (link.LinkError, LibraryError, OSError) as error:
        cache.warn_once(str(error))
    from tecore.compiler import in_process

    return in_process.compile_library(request)


def load(*paths: str | os.PathLike[str]) -> Library:
    """Make the ops use a library from `build`. Of several, the best that this CPU can run is taken.

    A folder stands for the libraries in it.
    Layers and caches that exist already keep their kernels. Raises LibraryError if a file is
    damaged or foreign, or if none can run here.
    """
    if len(paths) == 1 and isinstance(paths[0], list | tuple):
        paths = tuple(paths[0])
    if not paths:
        raise TypeError("load needs the path of at least one library")
    contents = {file: manifests.read_file(file) for path in paths for file in files_of(path)}
    targets = {path: manifests.read(data, str(path)).target for path, data in contents.items()}
    runnable = [path for path, target in targets.items() if not lacking(target)]
    if not runnable:
        reasons = (
            f"{path} was built for {each.name}: {lacking(each)}" for path, each in targets.items()
        )
        raise LibraryError(f"cannot run here: {'; '.join(reasons)}")
    best = max(runnable, key=lambda path: targets[path].rank)
    with _lock:
        return use(open_library(best, contents[best]))


def use(library: Library) -> Library:
    """Make the ops look in `library` first."""
    with _lock:
        _loaded.insert(0, library)
        for each in _memos:
            each.clear()
    return library


def kernels() -> list[KernelInfo]:
    """The kernels that this process has used."""
    return list(_used)


def symbols_in_use() -> set[str]:
    """Of the kernels that were asked for since the last `load`."""
    return {each.record.symbol for each in _kernels.values()}


class ByDtype(dict[Any, Callable[..., None]]):
    """An op's callables, by the `dtype` attribute of the argument that decides."""

    def __init__(self, op: str, position: int, name: str, **names: str) -> None:
        super().__init__()
        self._op, self._position, self._name, self._names = op, position, name, names
        _memos.append(self)

    def __missing__(self, dtype: Any) -> Callable[..., None]:
        if (name := arrays.dtype_name(dtype)) not in FLOAT_DTYPES:
            return self._inspect_and_call
        self[dtype] = call = kernel(Spec(self._op, name)).caller(**self._names)
        return call

    def _inspect_and_call(self, *arguments: Any) -> None:
        dtype = arrays.dtype_of(arguments[self._position], self._name)
        self[arrays.float_dtype(dtype, self._name)](*arguments)
