"""A program's calls as the runtime reads them: an `abi.Replay`, its steps, and their arguments."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tecore.api.program.calls import Call, Length, Varying
from tecore.runtime import abi, host
from tecore.runtime.abi import Host, Invocation, Replay, Runtime
from tecore.runtime.kernel import Kernel
from tecore.runtime.manifest import LibraryError

_RUN = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.c_int64)  # releases the GIL
_CPU = 1  # DLPack's device type, with device 0


class Patch(NamedTuple):
    word: int
    name: str
    factor: int  # the word is this times the length; or with 0, the address of the name's array


class Image:
    """Its words hold no address yet, so it can be stored as well as run."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.words = [0] * (len(Replay) + len(Invocation) * len(calls))
        self.links: list[int] = []  # the words that hold the index of another
        self.arrays: dict[int, np.ndarray] = {}  # by the word that is to hold the address
        self.kernels: dict[int, Kernel] = {}  # by the first word of the step
        self.patches: list[Patch] = []
        self._tensors: dict[Any, int] = {}
        self.words[Replay.STOP] = len(calls)
        self._link(Replay.STEPS, len(Replay))
        self._link(Replay.MESSAGE, self._append([0] * (abi.MESSAGE_BYTES // 8)))
        upcoming = None
        for number, call in reversed(list(enumerate(calls))):
            if call.kernel:
                self.kernels[at := len(Replay) + number * len(Invocation)] = call.kernel
                self._fill_step(at, call, upcoming)
            upcoming = upcoming if call.fetched is None else call.fetched

    def _append(self, words: list[int]) -> int:
        self.words += words
        return len(self.words) - len(words)

    def _link(self, word: int, target: int) -> None:
        self.words[word] = target
        self.links.append(word)

    def _fill_step(self, at: int, call: Call, upcoming: np.ndarray | None) -> None:
        values = self._append([abi.ANY_NONE, 0] * len(call.values) + [abi.ANY_INT, 1])
        self._link(at + Invocation.VALUES, values)
        self.words[at + Invocation.COUNT] = len(call.values) + 1
        if upcoming is not None:
            self.arrays[at + Invocation.FETCH] = upcoming
            self.words[at + Invocation.FETCH_BYTES] = upcoming.nbytes
        for position, (parameter, value) in enumerate(call.arguments()):
            self._set_argument(values + 2 * position, parameter, value)

    def _set_argument(self, at: int, parameter: dict[str, Any], value: Any) -> None:
        if "shape" in parameter:
            if value is not None:
                self.words[at] = abi.ANY_DLTENSOR
                self._link(at + 1, self._tensor(value, parameter["dtype"]))
        elif isinstance(value, Length):
            self.words[at] = abi.ANY_INT
            self.patches.append(Patch(at + 1, value.name, 1))
        elif parameter["dtype"] == "float32":
            self.words[at : at + 2] = abi.ANY_FLOAT, int(np.float64(value).view(np.int64))
        else:
            self.words[at : at + 2] = abi.ANY_INT, operator.index(value)

    def _tensor(self, array: np.ndarray, dtype: str) -> int:
        """A DLTensor. Layers share their buffers, so there are few to patch."""
        varying = Varying.behind(array)
        key = (varying, array.ctypes.data, dtype, array.shape, array.strides)
        if key not in self._tensors:
            described = array.ndim | abi.dlpack_word(dtype) << 32
            at = self._tensors[key] = self._append([0, _CPU, described, 0, 0, 0])
            self.arrays[at] = array
            self._link(at + 3, shape := self._append(list(array.shape)))
            self._link(at + 4, self._append([each // array.itemsize for each in array.strides]))
            if varying:
                self.patches.append(Patch(shape, varying.name, varying.rows_for_each(array)))
                self.patches.append(Patch(at, varying.name, 0))
        return self._tensors[key]


class Runner:
    """An image at its address in this process."""

    def __init__(self, image: Image, names: Sequence[str]) -> None:
        self._image, self._runtime = image, host.word(Host.RUNTIME)
        if image.kernels and not self._runtime:
            raise LibraryError("the loaded library is too old to run a program; build it again")
        if strangers := {each.name for each in image.patches} - set(names):
            raise ValueError(f"the length {strangers.pop()} belongs to another program")
        self._memory = memory = np.array(image.words, np.int64)
        self._address = memory.ctypes.data
        memory[image.links] = self._address + 8 * memory[image.links]
        memory[list(image.arrays)] = [each.ctypes.data for each in image.arrays.values()]
        for at, kernel in image.kernels.items():
            memory[at + Invocation.FUNCTION], memory[at + Invocation.HANDLE] = kernel._entry
        self._message = ctypes.c_char.from_address(int(memory[Replay.MESSAGE]))
        table = [
            (word, 2 * names.index(name) + (not factor), factor or 1, 0 if factor else memory[word])
            for word, name, factor in image.patches
        ]
        self._patches = tuple(np.array(table, np.int64).reshape(-1, 4).T.copy())
        self._extents: list[tuple[int, int]] = []
        if image.kernels:
            function = ctypes.c_int64.from_address(self._runtime + 8 * Runtime.RUN_PROGRAM)
            self._run = _RUN(function.value)

    def patch(self, extents: list[tuple[int, int]]) -> None:
        """For each name, its length and how many bytes its array has moved."""
        if extents != self._extents:
            words, indices, factors, addends = self._patches
            self._extents = []
            self._memory[words] = np.array(extents, np.int64).ravel()[indices] * factors + addends
            self._extents = extents

    def replay(self, start: int, stop: int) -> int:
        """Returns the first of those steps that was refused, or `stop`."""
        self._memory[Replay.NEXT], self._memory[Replay.STOP] = start, stop
        self._message.value = b"\0"
        if self._run(self._runtime, self._address):
            refusal = ctypes.string_at(ctypes.addressof(self._message)).decode()
            kind, _, reason = refusal.partition(": ")
            if kind in ("MemoryError", ""):  # it may have begun to write, so it must not run again
                raise MemoryError(reason or "the program could not get memory for its threads")
        return int(self._memory[Replay.NEXT])
