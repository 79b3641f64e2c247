"""Scalar and vector expressions. Indices, sizes and addresses are all int64."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tvm
from tvm import tirx

Expr = Any  # a TIR expression, or a Python number where one is accepted

ITEM_BYTES = {
    **dict.fromkeys(("int8", "uint8"), 1),
    **dict.fromkeys(("int16", "uint16", "bfloat16", "float16"), 2),
    **dict.fromkeys(("int32", "uint32", "float32"), 4),
    **dict.fromkeys(("int64", "uint64", "float64"), 8),
}


def storage_dtype(dtype: str) -> str:
    """16-bit floats travel as raw bits: TVM's own bfloat16 casts lose NaNs and skip roundings."""
    return "uint16" if dtype in ("bfloat16", "float16") else dtype


def as_expr(value: Expr) -> Expr:
    if isinstance(value, bool):
        return tirx.const(value, "bool")
    if isinstance(value, int):
        return tirx.IntImm("int64", int(value))
    if isinstance(value, float):
        return tirx.FloatImm("float32", value)
    return value.asobject() if hasattr(value, "asobject") else value


def index(value: Expr) -> Expr:
    return as_expr(value).astype("int64")


def dtype_of(value: Expr) -> str:
    return str(as_expr(value).ty.dtype)


def lanes_of(value: Expr) -> int:
    return int(dtype_of(value).partition("x")[2] or 1)


def element_of(value: Expr) -> str:
    return dtype_of(value).partition("x")[0]


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"{element}x{lanes}"


def splat(value: Expr, lanes: int, element: str | None = None) -> Expr:
    """Broadcast a scalar; a vector passes through. `element` types a Python number."""
    value = tirx.const(value, element) if element else as_expr(value)
    return value if lanes_of(value) == lanes else tirx.Broadcast(value, lanes)


def bits(value: Expr, element: str) -> Expr:
    """The same bits as a vector of another element type."""
    size = ITEM_BYTES[element_of(value)] * lanes_of(value)
    return tirx.reinterpret(vector_of(element, size // ITEM_BYTES[element]), value)


def pick(vectors: Expr | Sequence[Expr], lanes: Iterable[int]) -> Expr:
    """Chosen lanes of one vector, or of several laid end to end."""
    parts = list(vectors) if isinstance(vectors, list | tuple) else [vectors]
    chosen = list(lanes)
    if len(parts) == 1 and chosen == list(range(lanes_of(parts[0]))):
        return parts[0]
    if len(parts) == 1 and lanes_of(parts[0]) == 1:
        return splat(parts[0], len(chosen))
    # TVM refuses a shuffle that is longer than its sources.
    return tirx.Shuffle(parts * ceil_div(len(chosen), sum(map(lanes_of, parts))), chosen)


def concat(vectors: Sequence[Expr]) -> Expr:
    return pick(list(vectors), range(sum(map(lanes_of, vectors))))


def interleave(even: Expr, odd: Expr) -> Expr:
    lanes = lanes_of(even)
    return pick([even, odd], (lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)))


def select(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    return tirx.Select(as_expr(condition), as_expr(if_true), as_expr(if_false))


def clamp(value: Expr, low: Expr, high: Expr) -> Expr:
    """`low` wins where it exceeds `high`."""
    return tirx.max(tirx.min(as_expr(value), as_expr(high)), as_expr(low))


def ceil_div(value: Expr, divisor: Expr) -> Expr:
    return (value + (divisor - 1)) // divisor


def round_up(value: Expr, multiple: Expr) -> Expr:
    return ceil_div(value, multiple) * multiple


def llvm(name: str, dtype: str, *arguments: Expr) -> Expr:
    """A pure LLVM intrinsic. One that the target lacks aborts the compiling process."""
    return tirx.call_llvm_pure_intrin(dtype, f"llvm.{name}", *arguments)


def text(string: str) -> Expr:
    """A constant C string."""
    return tvm.ir.StringImm(string)
