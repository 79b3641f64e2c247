"""`torch.ops.tecore`: every function of `tecore.ops`, and every row-wise op that the catalog
defines. Schemas follow from signatures, so a new op needs nothing here."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from typing import Any

import torch

from tecore import catalog, ops
from tecore.api.rowwise import builtin
from tecore.catalog.definition import find_built_in
from tecore.integrations.custom_ops import define
from tecore.runtime.abi import PlanHeader, PlanRequest
from tecore.runtime.torch_tensors import NO_GRADIENT

_OUTPUTS = ("out", "output", "c", "packed_weight")
_ALSO_WRITTEN = {
    "fused_add_rms_norm": ("input", "residual"),
    "dynamic_scaled_int8_quant": ("scale", "azp"),
    "rotary_embedding": ("query", "key"),
    "cpu_attn_reshape_and_cache": ("key_cache", "value_cache"),
}
_BY_ANNOTATION = {"Array": "Tensor", "Array | None": "Tensor?", "None": "()"}
_BY_NAME = {"dtype": "ScalarType", "output_type": "ScalarType", "num_req": "SymInt"}


def _manages_handlers(name: str) -> bool:
    """These change the process's table of handlers, which a graph cannot express."""
    return name.endswith("_handler")


def _argument(kind: str, name: str, default: Any = inspect.Parameter.empty) -> str:
    if default is inspect.Parameter.empty:
        return f"{kind} {name}"
    return f"{kind} {name}={json.dumps(default) if isinstance(default, str) else default}"


def _schema_of(name: str) -> str:
    signature, arguments = inspect.signature(getattr(ops, name)), []
    kinds = {**_BY_NAME, "handler": "int" if _manages_handlers(name) else "Tensor"}
    for position, each in enumerate(signature.parameters.values()):
        kind = kinds.get(each.name) or _BY_ANNOTATION.get(each.annotation, each.annotation)
        if each.name in (*_OUTPUTS, *_ALSO_WRITTEN.get(name, ())):
            kind = kind.replace("Tensor", f"Tensor(a{position}!)")
        arguments.append(_argument(kind, each.name, each.default))
    result = _BY_ANNOTATION.get(signature.return_annotation, signature.return_annotation)
    return f"{name}({', '.join(arguments)}) -> {result}"


def _refuse_gradient(name: str, arguments: tuple[Any, ...]) -> None:
    if any(getattr(argument, "requires_grad", False) for argument in arguments):
        raise RuntimeError(
            f"an argument of torch.ops.tecore.{name} requires grad, but {NO_GRADIENT}. "
            "Call it under torch.no_grad() or torch.inference_mode()"
        )


def _define(schema: str, function: Callable[..., Any]) -> None:
    name = schema.partition("(")[0]

    def kernel(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            _refuse_gradient(name, arguments)
        return function(*arguments)

    def fake(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            _refuse_gradient(name, arguments)
        if schema.endswith("()"):
            return None
        seq_lens = arguments[4]  # the plan is the only result that is returned
        return seq_lens.new_empty(len(PlanHeader) + seq_lens.shape[0] * len(PlanRequest))

    define(schema, kernel, fake, "tecore")


def _define_handler_op(name: str) -> None:
    def fake(*_: Any) -> None:
        raise RuntimeError(f"torch.ops.tecore.{name} cannot be traced; call it outside the graph")

    define(_schema_of(name), getattr(ops, name), fake, "tecore", "CompositeExplicitAutograd")


def _define_rowwise(name: str) -> None:
    """In the form of vLLM's activations: `out`, and then the definition's arguments."""
    op, arguments = builtin(name), ["Tensor(a!) out"]
    for each in op._definition.arguments:
        kind = "float" if not each.is_array else "Tensor?" if each.optional else "Tensor"
        arguments.append(_argument(kind, each.name, *[each.default] * each.optional))

    def function(out: torch.Tensor, *given: Any) -> None:
        op(*given, out=out)

    _define(f"{name}({', '.join(arguments)}) -> ()", function)


for _name in ops.__all__:
    if _manages_handlers(_name):
        _define_handler_op(_name)
    elif _name != "handler_info":
        _define(_schema_of(_name), getattr(ops, _name))
for _name in catalog.all_ops():
    if _name not in ops.__all__ and find_built_in(_name):
        _define_rowwise(_name)
