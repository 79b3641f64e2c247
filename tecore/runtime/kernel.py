"""A kernel as a Python callable.

The callable is a builtin function whose body is the library's bridge. The kernel checks its own
arguments. Python runs only when a call is refused: to mend it with a copy, or to explain why.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tecore.runtime import abi, host, layouts, recording, torch_tensors
from tecore.runtime.abi import Kind
from tecore.runtime.arrays import NUMPY_DTYPES, as_numpy
from tecore.runtime.manifest import KernelRecord
from tecore.targets import Target
from tecore.targets.amx import as_run

Entry = tuple[int, int]  # a tvm-ffi function's address, and the handle that it takes

_FASTCALL = 0x80
_ERRORS = {"TypeError": TypeError, "RuntimeError": RuntimeError, "MemoryError": MemoryError}
_OVERLAP_EFFORT = 100_000

_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
_borrowed: list[Any] = []  # builtins point at these without owning them


@dataclass(frozen=True)
class KernelInfo:
    """Which code runs a kernel, and why."""

    op: str
    dtype: str
    target: str
    micro_kernel: str  # the instruction that multiplies, or oneDNN's name for its kernel
    backend: str  # "te" or "onednn"
    reason: str  # why that backend
    origin: str  # "loaded" from a library, found in the "cache", or "compiled" just now
    config_source: str  # "default", or a tuning log and its line


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Kernel:
    def __init__(
        self, record: KernelRecord, target: Target, origin: str, entry: Entry, bridge: int
    ) -> None:
        """`bridge` is the address of its library's entry point for Python."""
        layouts.check_numpy()
        self.record, self.target = record, target
        backend = "onednn" if record.spec.op.startswith("onednn") else "te"
        micro_kernel = as_run(record.micro_kernel, record.config)
        self.info = KernelInfo(
            *(record.spec.op, record.spec.dtype, self.target.name, micro_kernel),
            *(backend, "", origin, record.config_source),
        )
        self._entry = entry
        self._definition = _MethodDefinition(record.symbol.encode(), bridge, _FASTCALL, None)
        self._attempt = self._builtin(None)
        self._callers: dict[tuple[tuple[str, str], ...], Callable[..., None]] = {}

    def caller(self, **names: str) -> Callable[..., None]:
        """The kernel as a function. Its errors call each parameter by the name given here."""
        key = tuple(names.items())
        if key not in self._callers:
            self._callers[key] = recording.recordable(
                self, self._builtin, lambda *values: self._recover(values, names)
            )
        return self._callers[key]

    @functools.cached_property
    def attempt(self) -> Callable[..., str | None]:
        """The kernel as a function that mends nothing. It returns a string if it did not run."""
        return recording.refused_while_recording(self._builtin(None))

    def _builtin(self, recover: Callable[..., None] | None) -> Callable[..., Any]:
        kinds = [_kind(parameter) for parameter in self.record.parameters]
        words = [*self._entry, id(recover) if recover else 0, len(kinds), *kinds]
        _borrowed.append((self._definition, recover))
        return _new_builtin(ctypes.addressof(self._definition), np.array(words, np.int64), None)

    def _recover(self, values: tuple[Any, ...], names: Mapping[str, str]) -> None:
        if any(map(torch_tensors.is_torch, values)):
            _meet_torch()
        parameters = {each["name"]: each for each in self.record.parameters}
        given = dict(zip(parameters, values, strict=True))
        model = ""  # the first input that has the kernel's dtype, which is how it was chosen
        for name in sorted(given, key=lambda name: bool(parameters[name].get("written"))):
            shared = (
                "shape" in parameters[name] and parameters[name]["dtype"] == self.record.spec.dtype
            )
            given[name] = _checked(
                parameters[name], names.get(name, name), given[name], model * shared
            )
            model = model or names.get(name, name) * shared
        passed = {name: _addressable(value) for name, value in given.items()}
        while refusal := self._refusal(passed):
            kind, _, message = refusal.partition(": ")
            culprit = message.partition(" ")[0]
            if (
                kind not in (abi.NEEDS_COPY, abi.MAY_OVERLAP)
                or passed[culprit] is not given[culprit]
            ):
                raise _ERRORS.get(kind, ValueError)(_explained(message, given, names))
            _refuse_overlaps(parameters, given, names)
            passed[culprit] = given[culprit].copy()
        for name, parameter in parameters.items():
            if parameter.get("written") and passed[name] is not given[name]:
                given[name][...] = passed[name]
        pairs = zip(parameters.values(), values, strict=True)
        torch_tensors.note_written([value for each, value in pairs if each.get("written")], values)

    def _refusal(self, passed: Mapping[str, Any]) -> str | None:
        refusal = self._attempt(*passed.values())
        return "RuntimeError: the kernel could not run" if refusal == "" else refusal


_torch_records: list[np.ndarray | None] = []  # empty until a probe has seen real tensors


def _meet_torch() -> None:
    """Let bridges read plain tensors themselves."""
    if _torch_records:
        return
    try:
        _torch_records.append(record := layouts.torch_record(sys.modules["torch"]))
    except layouts.Tracing:
        return
    if record is not None:
        host.lend(abi.Host.TORCH, record.ctypes.data)


def _kind(parameter: Mapping[str, Any]) -> Kind:
    if "shape" in parameter:
        return Kind.WRITTEN if parameter.get("written") else Kind.READ
    return Kind.FLOAT if parameter["dtype"] == "float32" else Kind.INT


def _checked(parameter: Mapping[str, Any], name: str, value: Any, model: str) -> Any:
    """The argument as a NumPy view or a plain number."""
    kind = _kind(parameter)
    if kind in (Kind.FLOAT, Kind.INT):
        return _number(kind, name, value)
    if value is None and parameter.get("optional"):
        return None
    array = as_numpy(value, name, kind == Kind.WRITTEN)
    if array.dtype != NUMPY_DTYPES[parameter["dtype"]]:
        why = f", as {model} has" if model else ""
        raise TypeError(f"{name} has dtype {array.dtype}; wanted {parameter['dtype']}{why}")
    if kind == Kind.WRITTEN and not array.flags.writeable:
        raise ValueError(f"{name} is read-only; wanted an array that can be written")
    return array


def _number(kind: Kind, name: str, value: Any) -> float:
    wanted = "a number" if kind == Kind.FLOAT else "an integer"
    try:
        if isinstance(value, str | bytes):
            raise TypeError
        if kind == Kind.FLOAT:
            return float(value)
        number = int(value) if isinstance(value, np.bool_) else operator.index(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise TypeError(f"{name} is {value!r:.60}; wanted {wanted}") from None
    if abs(number) >= 1 << 63:
        raise ValueError(f"{name} has {number.bit_length()} bits; wanted an integer that fits 64")
    return number


def _addressable(value: Any) -> Any:
    """DLPack counts strides in elements, which a field of a record array defeats."""
    if isinstance(value, np.ndarray) and any(step % value.itemsize for step in value.strides):
        return value.copy()
    return value


def _refuse_overlaps(
    parameters: Mapping[str, Any], given: Mapping[str, Any], names: Mapping[str, str]
) -> None:
    """The kernel's own test is quick but cautious, and it cannot see past a copy."""
    arrays = [name for name, value in given.items() if isinstance(value, np.ndarray)]
    for output, other in itertools.permutations(arrays, 2):
        a, b = given[output], given[other]
        allowed = other == parameters[output].get("may_be") or output == parameters[other].get(
            "may_be"
        )
        same = (a.ctypes.data, a.shape, a.strides) == (b.ctypes.data, b.shape, b.strides)
        if parameters[output].get("written") and not (allowed and same) and _share_memory(a, b):
            first, second = (names.get(name, name) for name in (output, other))
            raise ValueError(f"{first} overlaps {second} in memory; wanted separate arrays")


def _share_memory(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _explained(message: str, given: Mapping[str, Any], names: Mapping[str, str]) -> str:
    shapes = {
        names.get(word, word): given[word].shape
        for word in re.findall(r"\w+", message)
        if isinstance(given.get(word), np.ndarray)
    }
    renamed = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), message)
    listed = ", ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
    return f"{renamed} ({listed})" if listed else renamed
