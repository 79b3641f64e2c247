"""Callable objects that cost no more to call than a function."""

from __future__ import annotations

import ctypes
import functools
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type[functools.partial[Any]])

_BASETYPE, _HAVE_VECTORCALL = 1 << 10, 1 << 11  # flags of a type
_NO_SLOTS = (ctypes.c_int64 * 2)()
_borrowed: list[Any] = []  # a type points at its name without owning it


class _TypeSpec(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("basicsize", ctypes.c_int),
        ("itemsize", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.c_void_p),
    )


_new_type = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object)(
    ("PyType_FromSpecWithBases", ctypes.pythonapi)
)


def with_vectorcall(kind: Class) -> Class:
    """Decorates a subclass of `partial`, so that it is called as `partial` itself is.

    Python does this unasked from 3.12. Before that it packs each call's arguments into a tuple and
    a dict, which takes a third as long as a row's norm.
    """
    if kind.__flags__ & _HAVE_VECTORCALL:
        return kind
    name = f"{kind.__module__}.{kind.__name__}".encode()
    spec = _TypeSpec(name, 0, 0, _BASETYPE | _HAVE_VECTORCALL, ctypes.addressof(_NO_SLOTS))
    _borrowed.append(spec)
    subclass = _new_type(ctypes.addressof(spec), (kind,))
    subclass.__doc__ = kind.__doc__
    return subclass
