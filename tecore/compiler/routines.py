"""Subroutines that every kernel's entry point calls, compiled once for a library."""

from __future__ import annotations

from tvm import tirx

from tecore import ir
from tecore.ir import views

_SHARED = views.describe, views.relate
_ADDRESSES = "first", "second", "third"  # the parameters of each


def define(module: ir.Module) -> None:
    for body in _SHARED:
        parameters = dict.fromkeys(_ADDRESSES, "int64")
        with module.exported(f"tecore_{body.__name__}", **parameters) as addresses:
            body(*addresses)


def borrow(module: ir.Module) -> None:
    """Make `ir.subroutine` call the library's copies."""
    for body in _SHARED:
        name, addresses = body.__name__, [tirx.Var(each, "int64") for each in _ADDRESSES]
        call = tirx.Evaluate(tirx.call_extern("int32", f"tecore_{name}", *addresses))
        module.subroutines[name] = module.add(name, addresses, call)
