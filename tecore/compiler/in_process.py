"""The last resort where no library can be linked or written: TVM's JIT, in this process."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from tecore.compiler import lowering
from tecore.compiler.export import manifest_of, record_of
from tecore.compiler.request import Request
from tecore.compiler.support import support_module
from tecore.runtime import host, tvm_libraries
from tecore.runtime.abi import Host
from tecore.runtime.kernel import Entry
from tecore.runtime.library import Library
from tecore.targets import Target

_alive: list[Any] = []  # the code lives as long as its module


def _entry(module: Any, symbol: str) -> Entry:
    function = module.get_function(symbol)
    _alive.append((module, function))
    return host.address_of(tvm_libraries.ffi().TVMFFIFunctionCall), function.__chandle__()


@functools.cache
def _support(target: Target) -> host.Support:
    return host.attach(_entry(support_module(target), "tecore_attach"))


def compile_library(request: Request) -> Library:
    context, described = lowering.schedule(request, linked=False)
    support = _support(request.target)
    register = tvm_libraries.ffi().TVMFFIEnvModRegisterContextSymbol
    # A module takes what is registered when its first function is looked up.
    register(b"tecore_runtime", ctypes.c_void_p(host.word(Host.RUNTIME)))
    register(b"__TVMBackendParallelLaunch", ctypes.c_void_p(support.launch))
    try:
        entry = _entry(lowering.generate_code(context.module, request.target), context.symbol)
    finally:
        register(b"__TVMBackendParallelLaunch", tvm_libraries.runtime().TVMBackendParallelLaunch)
    manifest = manifest_of(request.target, [record_of(request, described)])
    return Library(None, manifest, support, lambda symbol: entry)
