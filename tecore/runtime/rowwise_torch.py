"""Row-wise definitions under torch.compile, as one opaque op. Only a trace imports this."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import torch

from tecore.catalog.graph import Argument
from tecore.runtime import labels

Tensors = list[torch.Tensor]
RowwiseOp = Any  # its module imports this one

# A compiled graph may outlive every other reference to its op.
_forms: dict[str, tuple[RowwiseOp, tuple[str, ...]]] = {}
_library = torch.library.Library("tecore_rowwise", "DEF")
_library.define("run(str key, Tensor[] arrays, Scalar[] numbers) -> Tensor[]")
_library.define("no_gradient(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor")


def _run(key: str, arrays: Tensors, numbers: Sequence[float]) -> Tensors:
    op, absent = _forms[key]
    left = {True: iter(arrays), False: iter(numbers)}
    arguments = op._definition.arguments
    results = op(
        *(None if each.name in absent else next(left[each.is_array]) for each in arguments)
    )
    return list(results) if isinstance(results, tuple) else [results]


def _shapes(key: str, arrays: Tensors, _: Sequence[float]) -> Tensors:
    (op, absent), x = _forms[key], arrays[0]
    *rows, hidden = x.shape
    return [
        x.new_empty(rows, dtype=torch.float32) if length is None else x.new_empty((*rows, length))
        for length in op._definition.outline(absent).lengths(hidden)
    ]


def _refuse(*_: Any) -> None:
    raise RuntimeError("tecore's kernels have no gradient, and this backward pass goes through one")


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.arrays = [(each.shape, each.dtype) for each in inputs[1]]
    ctx.numbers = len(inputs[2])


def _backward(ctx: Any, gradients: Tensors) -> Any:
    """torch traces it ahead of time, so it must raise only when it runs."""
    refuse = torch.ops.tecore_rowwise.no_gradient
    source = next(each for each in gradients if each is not None)
    return None, [refuse(source, *each) for each in ctx.arrays], None if ctx.numbers else []


_library.impl("run", _run, "CPU")
_library.impl("no_gradient", _refuse, "CPU")
torch.library.register_fake("tecore_rowwise::run", _shapes, lib=_library)
torch.library.register_fake(
    "tecore_rowwise::no_gradient",
    lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype),
    lib=_library,
)
torch.library.register_autograd(
    "tecore_rowwise::run", _backward, setup_context=_remember, lib=_library
)


@torch.compiler.assume_constant_result
def _register(label: str, absent: tuple[str, ...]) -> tuple[str, bool]:
    """The key covers the definition, since torch keeps compiled graphs between processes."""
    op = labels.labelled(label)
    outline = op._definition.outline(absent)
    content = repr((absent, getattr(outline, "text", op.__name__)))
    key = f"{label}_{hashlib.sha256(content.encode()).hexdigest()[:16]}"
    _forms[key] = op, absent
    return key, outline.is_tuple


def call(label: str, arguments: Sequence[Argument], values: Sequence[Any], out: Any) -> Any:
    arrays, numbers, absent = [], [], []
    for argument, value in zip(arguments, values, strict=True):
        if not argument.is_array:
            numbers.append(value)
        elif value is None and argument.optional:
            absent.append(argument.name)
        else:
            arrays.append(value)
    key, is_tuple = _register(label, tuple(absent))
    results = torch.ops.tecore_rowwise.run(key, arrays, numbers)
    if out is None:
        return tuple(results) if is_tuple else results[0]
    for place, result in zip(out if is_tuple else [out], results, strict=True):
        if place.shape != result.shape or place.dtype != result.dtype:
            raise ValueError(
                f"out is {place.dtype}{place.shape}; wanted {result.dtype}{result.shape}"
            )
        place.copy_(result)
    return out
