"""A tensor whose values are packed. Products and lookups run on tecore, and all else on torch.

Modules keep their classes, hooks and ties, and code that reads or writes `weight` still works.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from tecore.integrations.custom_ops import define, owner_of, traced_product
from tecore.integrations.hf.direct import why_not_direct
from tecore.integrations.hf.store import Store

aten = torch.ops.aten
Geometry = tuple[tuple[int, ...], tuple[int, ...], int]  # shape, strides and offset


class PackedWeight(torch.Tensor):
    """A view of a store's values, as if those were one contiguous tensor of shape `_whole`."""

    _store: Store  # absent while a graph is traced
    _handle: torch.Tensor
    _whole: tuple[int, ...]
    _transposed: bool
    _side: int  # 1 if this view is the matrix [N, K], -1 if it is [K, N], and 0 otherwise

    @staticmethod
    def __new__(cls: Any, geometry: Geometry, dtype: torch.dtype, **fields: Any) -> Any:
        shape, strides, offset = geometry
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, shape, strides=strides, storage_offset=offset, dtype=dtype, device="cpu"
        )
        vars(tensor).update(fields)
        whole, tensor._side = tensor._whole, 0
        if len(whole) == 2:
            stored = whole, (whole[1], 1), 0
            side = (geometry == stored) - (geometry == (whole[::-1], (1, whole[1]), 0) != stored)
            tensor._side = -side if tensor._transposed else side
        return tensor

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def _geometry(self) -> Geometry:
        with torch._C.DisableTorchFunctionSubclass():
            return tuple(self.shape), self.stride(), self.storage_offset()

    def _view(self, geometry: Geometry, kind: type | None = None) -> PackedWeight:
        names = "_store", "_handle", "_whole", "_transposed"
        fields = {name: value for name, value in vars(self).items() if name in names}
        with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(self.is_inference()):
            return (kind or type(self))(geometry, self.dtype, **fields)

    def _of(self, values: torch.Tensor) -> torch.Tensor:
        shape, strides, offset = self._geometry()
        return values.as_strided(shape, strides, values.storage_offset() + offset)

    def unpacked(self) -> torch.Tensor:
        """A plain tensor of the same values, which must not be written."""
        return self._of(self._store.values())

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            handler = _FUNCTIONS.get(function)
            if handler and (result := handler(*args, **kwargs)) is not NotImplemented:
                return result
            result = function(*args, **kwargs)
            if function in _CONVERSIONS and result is args[0] and not torch.is_grad_enabled():
                return _untraceable(result)
            return result

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            handler = _OPS.get(op)
            if handler and (result := handler(*args, **kwargs)) is not NotImplemented:
                return result
            if op.is_view and op is not aten.view.dtype:
                return _viewed(op, *args, **kwargs)
            return _unpacked_call(op, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return _rebuilt(copy.deepcopy(self._store, memo), *self._description())

    def __reduce_ex__(self, protocol: Any) -> Any:
        if isinstance(self, nn.Parameter):
            return _rebuilt, (self._store, *self._description())
        # As in a state dict, which must open without tecore.
        return self._of(self._store.exposed()).__reduce_ex__(protocol)

    def _description(self) -> tuple[Any, ...]:
        return self._whole, self._geometry(), isinstance(self, nn.Parameter), self.requires_grad

    def __repr__(self, **_: Any) -> str:
        return f"PackedWeight({self.unpacked() if '_store' in vars(self) else self.shape})"


class TraceableWeight(PackedWeight):
    """To torch.compile it is just its handle."""

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_handle"], (self._whole, self._transposed, self._geometry(), self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, *_: Any) -> TraceableWeight:
        whole, transposed, geometry, dtype = context
        fields = {"_whole": whole, "_transposed": transposed, **inner}
        if type(handle := inner["_handle"]) is torch.Tensor:
            fields["_store"] = owner_of(handle)
        return TraceableWeight(geometry, dtype, **fields)

    def _stable_hash_for_caching(self) -> str:
        return repr((self.__tensor_flatten__(), self.requires_grad))


def _wrapped(store: Store, whole: tuple[int, ...], geometry: Geometry | None = None) -> Any:
    geometry = geometry or (whole, torch.empty(whole, device="meta").stride(), 0)
    fields = {"_store": store, "_handle": store.handle, "_transposed": store.recipe.transposed}
    with torch.inference_mode(False):
        return TraceableWeight(geometry, store.dtype, _whole=whole, **fields)


def _rebuilt(
    store: Store, whole: Any, geometry: Geometry | None, is_parameter: bool, requires_grad: bool
) -> torch.Tensor:
    tensor = _wrapped(store, whole, geometry)
    tensor._is_param = is_parameter
    return tensor.requires_grad_(requires_grad)


def packed_parameter(store: Store, requires_grad: bool) -> torch.Tensor:
    return _rebuilt(store, store.shape, None, True, requires_grad)


def is_whole(tensor: Any) -> bool:
    """Whether it is a packed matrix as that was stored."""
    return isinstance(tensor, PackedWeight) and tensor._side == (-1 if tensor._transposed else 1)


# What a traced graph calls.

_traced_rows = define(
    "packed_rows(Tensor ids, Tensor handle, int k, ScalarType dtype) -> Tensor",
    lambda ids, handle, *_: _rows(owner_of(handle), ids),
    lambda ids, handle, k, dtype: ids.new_empty((*ids.shape, k), dtype=dtype),
)
_traced_values = define(
    "packed_values(Tensor handle, int[] shape, ScalarType dtype) -> Tensor",
    lambda handle, *_: owner_of(handle).read("a compiled graph").clone(),
    lambda handle, shape, dtype: handle.new_empty(shape, dtype=dtype),
)


def _is_traced(weight: PackedWeight) -> bool:
    return "_store" not in vars(weight)


def _rows(store: Store, ids: torch.Tensor) -> torch.Tensor:
    if (layer := store.settled()) is None:
        return nn.functional.embedding(ids, store.values())
    try:
        return layer.rows(ids.reshape(-1), dtype=store.dtype).view(*ids.shape, layer.in_features)
    except ValueError as error:  # as torch has it
        raise IndexError(f"a token id is out of range: {error}") from None


# Calls that are caught above torch's dispatcher, which saves tens of microseconds. If autograd or a
# tracer must see one, it comes back below the dispatcher as mm, addmm or embedding.


def _fits(x: Any, weight: Any, side: int, bias: Any) -> bool:
    if not isinstance(weight, PackedWeight) or weight._side != side:
        return False
    if not isinstance(x, torch.Tensor) or isinstance(x, PackedWeight) or x.is_nested or not x.ndim:
        return False
    n, k = weight.shape[::side]
    return x.shape[-1] == k and (bias is None or getattr(bias, "shape", None) == (n,))


def _product(x: Any, weight: Any, side: int, bias: Any = None) -> Any:
    if not _fits(x, weight, side, bias) or _is_traced(weight):
        return NotImplemented
    dtype, wanted = weight.dtype, None
    if torch.is_autocast_enabled("cpu") and x.is_floating_point() and x.dtype != torch.float64:
        x, wanted = x.to(dtype), torch.get_autocast_dtype("cpu")
    if (weight.requires_grad and torch.is_grad_enabled()) or why_not_direct(dtype, x, bias):
        return NotImplemented
    result = weight._store.product(x, bias)
    return result.to(wanted) if wanted else result


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    return _product(input, weight, 1, bias)


def _addmm(*operands: Any, **options: Any) -> Any:
    if options or len(operands) != 3 or operands[1].ndim != 2:
        return NotImplemented
    return _product(operands[1], operands[2], -1, operands[0])


def _matmul(*operands: Any, **options: Any) -> Any:
    if options or len(operands) != 2:
        return NotImplemented
    left, right = operands
    if isinstance(right, PackedWeight) or getattr(right, "ndim", 0) < 2:
        return _product(left, right, -1)
    result = _product(right.mT, left, 1)
    return result if result is NotImplemented else result.mT.contiguous()


def _set_data(weight: Any, values: Any) -> Any:
    """`weight.data = values`, which is how torch converts a module and transformers resizes one."""
    if not (isinstance(weight, PackedWeight) and isinstance(values, torch.Tensor)):
        weight.data = values.unpacked().clone()
        return None
    if not isinstance(values, PackedWeight):
        if not values.is_cpu:
            return NotImplemented
        store = Store.holding(values, weight._store.recipe, weight._store.note)
        values = _wrapped(store, tuple(values.shape))
    Store.changes += 1
    weight.data = values
    weight.__dict__.update({k: v for k, v in vars(values).items() if k != "_is_param"})
    return None


def _untraceable(weight: PackedWeight) -> PackedWeight:
    """Module.to would swap a parameter for a traceable result, and fail if a graph refers to it."""
    return weight._view(weight._geometry(), PackedWeight)


def _on_values(function: Any, written: bool) -> Callable[..., Any]:
    """For what reaches a tensor's memory without an op."""

    def call(weight: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_traced(weight):
            return NotImplemented
        values = weight._of(weight._store.exposed()) if written else weight.unpacked()
        result = function(values, *args, **kwargs)
        if function in (torch.Tensor.numpy, torch.Tensor.__array__):
            result.flags.writeable = False  # a write would be lost
        return result

    return call


_T = torch.Tensor
_CONVERSIONS = {_T.to, _T.cpu, _T.type, _T.float, _T.half, _T.bfloat16, _T.double}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    nn.functional.linear: _linear,
    torch.addmm: _addmm,
    **dict.fromkeys((torch.matmul, _T.matmul, _T.__matmul__), _matmul),
    _T.data.__set__: _set_data,
    torch._has_compatible_shallow_copy_type: lambda old, new: new.is_cpu and not new.is_sparse,
    _T.share_memory_: _untraceable,
    **{each: _on_values(each, True) for each in (_T.data_ptr, _T.untyped_storage, _T.storage)},
    **{each: _on_values(each, False) for each in (_T.numpy, _T.__array__, _T.tolist)},
    _T.__dlpack__: _on_values(_T.__dlpack__, True),
}


def _mm(x: Any, weight: Any, bias: Any = None) -> Any:
    if not _fits(x, weight, -1, bias) or not x.is_cpu or x.layout != torch.strided:
        return NotImplemented
    if any(each.dtype != weight.dtype for each in (x, bias) if each is not None):
        return NotImplemented
    if _is_traced(weight):
        return traced_product(x, weight._handle, weight.shape[1], bias)
    return weight._store.product(x.detach(), None if bias is None else bias.detach())


def _embedding(weight: Any, ids: torch.Tensor, *_: Any, **__: Any) -> Any:
    whole = is_whole(weight) and weight._side == 1
    if not whole or not ids.is_cpu or ids.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    if _is_traced(weight):
        return _traced_rows(ids, weight._handle, weight.shape[1], weight.dtype)
    return _rows(weight._store, ids)


def _is_all(tensor: Any) -> bool:
    """Whether it is a packed matrix, or a stack of them, as that was stored."""
    if not isinstance(tensor, PackedWeight):
        return False
    return tensor.shape == tensor._whole and tensor.is_contiguous()


def _copy(target: Any, source: Any, *_: Any) -> Any:
    """Between packed matrices of one kind nothing is unpacked, so nothing is quantised twice."""
    if not (_is_all(target) and _is_all(source)):
        return NotImplemented
    kinds = [(each.shape, each.dtype, each._store.recipe) for each in (target, source)]
    if kinds[0] != kinds[1] or (layer := source._store.settled()) is None:
        return NotImplemented
    target._store.adopt(layer)
    return target


_OPS: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _mm,
    aten.addmm.default: lambda bias, x, w, **scaled: NotImplemented if scaled else _mm(x, w, bias),
    aten.embedding.default: _embedding,
    aten.copy_.default: _copy,
}


def _viewed(op: Any, weight: PackedWeight, *args: Any, **kwargs: Any) -> Any:
    with _disable_current_modes():
        views = op(weight._of(torch.empty(weight._whole, device="meta")), *args, **kwargs)
    return tree_map_only(
        torch.Tensor,
        lambda view: weight._view((tuple(view.shape), view.stride(), view.storage_offset())),
        views,
    )


def _unpacked_call(op: Any, args: Any, kwargs: Any) -> Any:
    if torch.Tag.inplace_view in op.tags and isinstance(args[0], PackedWeight):
        raise RuntimeError(f"{op} cannot reshape a packed weight; call tecore.torch.restore first")
    wrappers: dict[int, Any] = {}

    def unpacked(value: Any, parameter: Any) -> Any:
        def one(weight: PackedWeight) -> torch.Tensor:
            if _is_traced(weight):
                if parameter.alias_info:
                    raise RuntimeError(f"{op} cannot write a packed weight in a compiled graph")
                return weight._of(_traced_values(weight._handle, weight._whole, weight.dtype))
            store = weight._store
            plain = weight._of(store.exposed() if parameter.alias_info else store.read(op))
            wrappers[id(plain)] = weight, plain
            return plain

        return tree_map_only(PackedWeight, one, value)

    parameters = {each.name: each for each in op._schema.arguments}
    result = op(
        *map(unpacked, args, parameters.values()),
        **{name: unpacked(value, parameters[name]) for name, value in kwargs.items()},
    )
    return tree_map_only(torch.Tensor, lambda each: wrappers.get(id(each), [each])[0], result)
