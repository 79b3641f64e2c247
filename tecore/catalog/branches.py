"""Refuses Python's `if`, `and`, `or` and `not` on the symbols of a function that is being traced.

TVM answers `if head == 0` by whether both sides are one object, so the trace would silently keep
one branch for every head.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from tecore.catalog.lazy import Expr, te, tirx

_error_for: ContextVar[Callable[[Expr], Exception] | None] = ContextVar("error_for", default=None)


@contextlib.contextmanager
def refusing_branches(error_for: Callable[[Expr], Exception]) -> Iterator[None]:
    """Within it, on this thread, the truth of an expression raises `error_for(expression)`."""
    _guard_tvm()
    before = _error_for.set(error_for)
    try:
        yield
    finally:
        _error_for.reset(before)


@functools.cache
def _guard_tvm() -> None:
    from tvm.ir.expr import ExprWithOp

    for kind in ExprWithOp, tirx.expr.EqualOp, tirx.expr.NotEqualOp, te.TensorSlice:
        kind.__bool__ = _guarded(kind.__bool__)


def _guarded(truth: Callable[[Expr], bool]) -> Callable[[Expr], bool]:
    def guarded(value: Expr) -> bool:
        error_for = _error_for.get()
        if error_for is None or _is_known(value):
            return truth(value)
        if sys._getframe(1).f_globals.get("__name__", "").startswith("tvm."):
            return truth(value)  # TVM's own code, such as TOPI's, means to compare objects
        raise error_for(value.asobject() if hasattr(value, "asobject") else value)

    return guarded


def _is_known(value: Expr) -> bool:
    """Whether it compares a symbol with None, or with itself as `x.shape[0] == y.shape[0]` does."""
    is_comparison = isinstance(value, tirx.expr.EqualOp | tirx.expr.NotEqualOp)
    return is_comparison and (value.b is None or value.a.same_as(value.b))
