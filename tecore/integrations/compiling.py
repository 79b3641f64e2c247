"""Layers under torch.compile: each call, with its epilogue, becomes one opaque op of the graph.

Dynamo is told to trace the function here in place of `__call__`, so eager calls pay nothing.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch

from tecore.api.layers import Layer, QuantLinear
from tecore.integrations.custom_ops import define, new_number, owner_of
from tecore.runtime.torch_tensors import NO_GRADIENT

_numbers: weakref.WeakKeyDictionary[Layer, int] = weakref.WeakKeyDictionary()


def _run(number: int, arrays: Any, scalars: Any, names: str, n: int) -> torch.Tensor:
    """`names` are those of the arrays after x, then those of the scalars."""
    x, *rest = (each.detach() for each in arrays)
    return owner_of(number)(x, **dict(zip(names.split(), [*rest, *scalars], strict=True)))


def _refuse(*_: Any) -> None:
    raise RuntimeError(f"{NO_GRADIENT}, and this backward pass goes through one")


_call = define(
    "layer(int number, Tensor[] arrays, Scalar[] scalars, str names, int n) -> Tensor",
    _run,
    lambda number, arrays, scalars, names, n: arrays[0].new_empty(*arrays[0].shape[:-1], n),
)
# An op, so that it raises when the backward pass runs and not when that is traced.
_no_gradient = define(
    "no_gradient(Tensor gradient, Tensor like) -> Tensor",
    _refuse,
    lambda gradient, like: torch.empty_like(like),
)


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[1])
    ctx.no_scalars = None if inputs[2] else []  # torch takes an empty list for one of tensors


def _backward(ctx: Any, gradient: torch.Tensor) -> Any:
    refusals = [_no_gradient(gradient, each) for each in ctx.saved_tensors]
    return None, refusals, ctx.no_scalars, None, None


torch.library.register_autograd(_call, _backward, setup_context=_remember)


@torch.compiler.assume_constant_result
def _number_of(layer: Layer) -> int:
    if layer not in _numbers:
        _numbers[layer] = new_number(layer)
    return _numbers[layer]


def _traced(self: Layer, /, x: Any, out: Any = None, **operands: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return _eagerly(self, x, out, operands)
    given = {name: each for name, each in operands.items() if each is not None}
    arrays = {name: each for name, each in given.items() if isinstance(each, torch.Tensor)}
    scalars = {name: float(each) for name, each in given.items() if name not in arrays}
    names, n = " ".join([*arrays, *scalars]), self.out_features
    result = _call(_number_of(self), [x, *arrays.values()], list(scalars.values()), names, n)
    if out is None:
        return result
    if out.shape != result.shape or out.dtype != result.dtype:
        raise ValueError("out has another shape or dtype than the result")
    return out.copy_(result)


@torch.compiler.disable
def _eagerly(layer: Any, x: Any, out: Any, operands: Mapping[str, Any]) -> Any:
    return layer(x, out, **operands)


for _kind in Layer, QuantLinear:
    vars(_kind.__call__)["_torchdynamo_inline"] = _traced
