"""Builds a shared library for a set of requests, compiling whatever the cache lacks."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tecore._version import __version__
from tecore.catalog import all_ops
from tecore.compiler import jobs, link, pool
from tecore.compiler.request import TVM_FFI_VERSION, TVM_VERSION, Request, digest, require_compiler
from tecore.runtime import cache
from tecore.runtime.manifest import KernelRecord, Manifest
from tecore.runtime.progress import Progress
from tecore.targets import Target

Compiled = tuple[dict[str, Any], bytes]  # what the compiler says of some code, and the code


def _cached(target: Target, stem: str, compile_it: Callable[[], Compiled]) -> Compiled:
    def make() -> bytes:
        described, code = compile_it()
        return json.dumps(described).encode() + b"\n" + code

    described, _, code = cache.fetch(target, f"{stem}.obj", make).partition(b"\n")
    return json.loads(described), code


def _kernel_object(request: Request) -> Compiled:
    def compile_it() -> Compiled:
        return pool.run("tecore.compiler.lowering", "compile_kernel", request)

    return compile_it() if request.trial else _cached(request.target, request.file_stem, compile_it)


def _support_object(target: Target) -> bytes:
    def compile_it() -> Compiled:
        return pool.run("tecore.compiler.support", "compile_support", target)

    return _cached(target, f"support-{digest(target.name)}", compile_it)[1]


def record_of(request: Request, described: dict[str, Any]) -> KernelRecord:
    fields = {**described, "refusals": tuple(described["refusals"])}
    return KernelRecord(spec=request.spec, **fields).credited(request.choices)


def manifest_of(target: Target, records: Sequence[KernelRecord], model: str = "") -> Manifest:
    versions = {"tecore": __version__, "tvm": TVM_VERSION, "tvm_ffi": TVM_FFI_VERSION}
    return Manifest(target, tuple(records), versions, model)


def slowest_first(requests: Iterable[Request]) -> list[Request]:
    """Without repeats, and in the order that keeps every core busy to the end."""

    def rank(request: Request) -> tuple[bool, bool]:
        op = all_ops().get(request.spec.op)
        return request.spec.op != "attention", not (op and op.group)  # the others are helpers

    return sorted({request.key: request for request in requests}.values(), key=rank)


def _compile_all(requests: Sequence[Request], progress: bool) -> dict[str, Compiled]:
    """By each request's key, on several cores. The requests must share one target."""
    distinct = slowest_first(requests)
    with Progress(f"compiling for {distinct[0].target}", len(distinct), enabled=progress) as bar:

        def one(request: Request) -> Compiled:
            compiled = _kernel_object(request)
            bar.advance(request.spec.compiled.name)
            return compiled

        # A kernel's first call may come after the main thread has ended, when no thread can start.
        if len(distinct) == 1:
            return {distinct[0].key: one(distinct[0])}
        with jobs.running([functools.partial(one, each) for each in distinct]) as started:
            return {each.key: job.result() for each, job in zip(distinct, started, strict=True)}


def build_library(requests: Sequence[Request], model: str = "", progress: bool = False) -> bytes:
    target = requests[0].target
    require_compiler()
    link.find_linker(target.arch)  # fail before the slow part
    link.check_room()
    compiled = _compile_all(requests, progress)
    records = [record_of(request, compiled[request.key][0]) for request in requests]
    in_order = (compiled[request.key] for request in requests)
    objects = {described["symbol"]: code for described, code in in_order}
    return link.link(
        [_support_object(target), *objects.values()], manifest_of(target, records, model)
    )
