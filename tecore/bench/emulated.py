"""Running a library for the other architecture under qemu, with no Python for that side.

A small program maps a file at a fixed address and calls one kernel on the arguments that it finds
there. This process lays them out, and reads the results back.
"""

from __future__ import annotations

import shutil
import struct
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tecore.bench import calls
from tecore.catalog.case import Case
from tecore.catalog.spec import Spec
from tecore.compiler import link
from tecore.runtime import abi
from tecore.runtime.manifest import KernelRecord, Manifest

_BASE = 1 << 37  # free in any process, also where addresses have 39 bits
_THREADS = 2
_RESULT, _MESSAGE, _VALUES = 0, 64, 1024  # offsets in the file
_CALLER = f"""
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int argc, char **argv) {{  /* library, function, file, count of arguments */
    void *library = dlopen(argv[1], RTLD_LAZY);
    int (*function)(void *, void *, int, void *) = library ? dlsym(library, argv[2]) : 0;
    if (!function) return fputs(dlerror(), stderr), 2;
    int file = open(argv[3], O_RDWR);
    char *data = mmap((void *){_BASE}, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_FIXED, file, 0);
    if (data == MAP_FAILED) return perror("mmap"), 2;
    if (!function(0, data + {_VALUES}, atoi(argv[4]), data + {_RESULT})) return 0;
    return fputs(data + {_MESSAGE}, stderr), 1;
}}
"""


class Emulator:
    """`used` holds the functions that it has called."""

    def __init__(self, library: Path, manifest: Manifest) -> None:
        self._library, self._manifest, arch = library.resolve(), manifest, manifest.target.arch
        self.used: set[str] = set()
        if not (qemu := shutil.which(f"qemu-{arch}") or shutil.which(f"qemu-{arch}-static")):
            raise RuntimeError(
                f"{library} is for {arch}. To check it here, install qemu-{arch} (on Debian and "
                "Ubuntu, the package qemu-user); or run `tecore check` on such a machine"
            )
        compiler = link.find_linker(arch)
        self._folder = tempfile.TemporaryDirectory(prefix="tecore-")
        self._caller = Path(self._folder.name, "caller")
        _run([*compiler, "-x", "c", "-", "-o", self._caller, "-ldl"], _CALLER)
        root = Path(_run([*compiler, "-print-file-name=libc.so.6"]).strip()).resolve().parents[1]
        self._qemu = [qemu, "-cpu", "max", "-L", root]

    def __enter__(self) -> Emulator:
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def run(self, case: Case) -> str:
        if case.op.backend != "te":
            raise LookupError("oneDNN is not run under qemu")
        main = self._kernel(case.spec)
        sample = case.small().sample()
        if sample.weight_bytes and not sample.steps:
            raise LookupError("its weights are not packed by a kernel")
        calls.on_kernel(sample, main, self._kernel)()
        sample.verify(*(sample.arguments[name] for name in sample.outputs))
        return ", ".join(filter(None, [main.record.micro_kernel, "emulated"]))

    def _kernel(self, spec: Spec, like: _Kernel | None = None) -> _Kernel:
        alike = [
            record
            for record in self._manifest.kernels
            if record.spec.compiled == spec.compiled
            and (like is None or record.layout in ({}, like.record.layout))
        ]
        if not alike:
            raise LookupError(f"the library lacks {spec.name}, which it needs")
        wanted = like.record.config if like else None
        best = max(alike, key=lambda record: (record.config == wanted, record.spec == spec))
        return _Kernel(best, self._call)

    def _call(self, record: KernelRecord, values: tuple[Any, ...]) -> None:
        image, places = _image(record, values)
        file = Path(self._folder.name, "arguments")
        file.write_bytes(image)
        function, count = f"__tvm_ffi_{record.symbol}", str(len(values) + 1)
        _run([*self._qemu, self._caller, self._library, function, file, count])
        after = file.read_bytes()
        for parameter, array in zip(record.parameters, values, strict=True):
            if parameter.get("written") and array is not None:
                result = np.frombuffer(after, array.dtype, array.size, places[id(array)])
                array[...] = result.reshape(array.shape)
        self.used.add(record.symbol)


@dataclass(frozen=True)
class _Kernel:
    record: KernelRecord
    call: Callable[[KernelRecord, tuple[Any, ...]], None]

    def caller(self) -> Callable[..., None]:
        return lambda *values: self.call(self.record, values)


def _image(record: KernelRecord, values: tuple[Any, ...]) -> tuple[bytearray, dict[int, int]]:
    """The call as tvm-ffi takes it, and where each array lies."""
    image = bytearray(_VALUES + 16 * (len(values) + 1))
    places: dict[int, int] = {}

    def add(data: bytes) -> int:
        image.extend(bytes(-len(image) % 64) + data)
        return len(image) - len(data)

    struct.pack_into("iiq", image, _RESULT, abi.ANY_MESSAGE_BUFFER, 0, _BASE + _MESSAGE)
    parameters = [*record.parameters, {"dtype": "int64"}]
    given: list[Any] = [*values, _THREADS]
    for index, (parameter, value) in enumerate(zip(parameters, given, strict=True)):
        if value is None:
            packed = struct.pack("iiq", abi.ANY_NONE, 0, 0)
        elif "shape" in parameter:
            if id(value) not in places:  # an op that works in place stays in place
                places[id(value)] = add(value.tobytes())
            strides = [int(np.prod(value.shape[axis + 1 :])) for axis in range(value.ndim)]
            axes = [
                _BASE + add(np.array(each, np.int64).tobytes()) for each in (value.shape, strides)
            ]
            dtype = abi.DLPACK_TYPES[parameter["dtype"]]
            fields = _BASE + places[id(value)], 1, 0, value.ndim, *dtype, 1, *axes, 0
            tensor = add(struct.pack("QiiiBBHQQQ", *fields))
            packed = struct.pack("iiq", abi.ANY_DLTENSOR, 0, _BASE + tensor)
        elif parameter["dtype"] == "float32":
            packed = struct.pack("iid", abi.ANY_FLOAT, 0, value)
        else:
            packed = struct.pack("iiq", abi.ANY_INT, 0, value)
        image[_VALUES + 16 * index : _VALUES + 16 * (index + 1)] = packed
    return image, places


def _run(command: list[Any], text: str = "") -> str:
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if done.returncode:
        reason = done.stderr.strip() or f"{command[0]} ended with status {done.returncode}"
        if "tvm" in reason.lower() and ("shared object" in reason or "undefined symbol" in reason):
            raise LookupError("it needs TVM's runtime for that architecture; build it again")
        raise RuntimeError(reason)
    return done.stdout
