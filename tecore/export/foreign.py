"""A library that this CPU cannot run, loaded so that a model can be packed for it.

Its kernels can be recorded, which needs only their manifest. Those that must really run, such as
the packers, are compiled again for this CPU, with the library's layouts.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from tecore.api import dispatch
from tecore.compiler.request import Choice, Request
from tecore.runtime import host, manifest, recording
from tecore.runtime.kernel import Kernel
from tecore.runtime.library import Library, files_of, lacking
from tecore.runtime.manifest import KernelRecord, LibraryError
from tecore.targets import Target, host_target


class _ForeignKernel(Kernel):
    def __init__(self, record: KernelRecord, target: Target) -> None:
        super().__init__(record, target, "loaded", (0, 0), 0)

    def caller(self, **names: str) -> Callable[..., None]:
        def call(*values: Any) -> None:
            if not recording.noted(self, call, values):
                self._on_host.caller(**names)(*values)

        return call

    @functools.cached_property
    def attempt(self) -> Callable[..., str | None]:
        return lambda *_: "it is for another CPU"  # so the call goes on to `caller`

    @functools.cached_property
    def _on_host(self) -> Kernel:
        record = self.record
        request = Request(record.spec, host_target())
        if record.layout:
            choices = (Choice(record.config, record.config_source),)
            request = Request(record.spec, host_target(), choices, layouts_of=self.target)
        kernel = dispatch.from_request(request)
        if kernel.record.layout != record.layout:
            raise LibraryError(
                f"this tecore compiles {record.spec.name} for another layout than the library's; "
                "build the library again"
            )
        return kernel


class _ForeignLibrary(Library):
    def _kernel(self, record: KernelRecord, origin: str = "loaded") -> Kernel:
        return _ForeignKernel(record, self._manifest.target)


def load_for_packing(path: str | os.PathLike[str]) -> Library:
    """As `load`, but a file may be for any target. Then no model can run in this process."""
    file, *others = files_of(path)
    built = manifest.read(manifest.read_file(file), str(file))
    if others or not lacking(built.target):
        return dispatch.load(path)
    return dispatch.use(_ForeignLibrary(file, built, host.Support(0, 0), lambda _: (0, 0)))
