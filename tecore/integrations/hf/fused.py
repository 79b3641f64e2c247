"""Modules that run as one call: a linear layer with what follows it, and a mixture's experts."""

from __future__ import annotations

import copy
import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from tecore.api.experts import Experts
from tecore.api.layers import Layer
from tecore.api.rowwise import builtin
from tecore.integrations.hf.direct import has_hooks, why_not_direct
from tecore.integrations.hf.experts import BIASES, STACKS, gate_kind
from tecore.integrations.hf.overrides import STATE, Override
from tecore.integrations.hf.rows import activation_kind
from tecore.integrations.hf.verdicts import alike, twin_of, verdict
from tecore.integrations.hf.weight import PackedWeight, is_whole
from tecore.integrations.report import Note

_RESIDUAL_CHILDREN = "dense", "dropout", "LayerNorm"

_with_epilogue: weakref.WeakKeyDictionary[Layer, dict[Any, Any]] = weakref.WeakKeyDictionary()


def activation_after_linear(module: nn.Module) -> str | None:
    """Its kernel, if the module is a packed linear layer and then an activation, as BERT's
    intermediate layer is. Stand-ins for its children show whether it does more."""
    linear, activation = module.children()
    if not _is_packed_linear(linear) or not isinstance(activation.forward, Override):
        return None
    x, children = torch.linspace(-9, 9, 24).view(2, 3, 4), (nn.Softplus(), nn.Tanh())
    twin = twin_of(module, _modules=dict(zip(module._modules, children, strict=True)))
    matches = alike(twin.forward(x), functional.softplus(x).tanh(), 0)
    return activation_kind(activation) if matches else None


def activated_linear_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Otherwise each child runs alone, and says so if that is not on tecore."""
    is_usual = len(args) == 1 and not kwargs and not torch.compiler.is_compiling()
    if is_usual and (kernel := verdict(module, activation_after_linear).kernel):
        linear, activation = module.children()
        if layer := _direct(linear, activation, *args):
            return _product(layer, kernel, args[0], linear.bias)
    return type(module).forward(module, *args, **kwargs)


def _direct(linear: Any, absorbed: Any, x: Any, *others: Any) -> Layer | None:
    """Its layer, if one kernel may stand for both modules."""
    if torch.is_autocast_enabled("cpu") or torch.is_grad_enabled():
        return None
    if not _is_packed_linear(linear) or has_hooks(linear) or has_hooks(absorbed):
        return None
    store = linear.weight._store
    if why_not_direct(store.dtype, x, linear.bias, *others) or not (layer := store.settled()):
        return None
    return layer if x.shape[-1:] == (layer.in_features,) else None


def _product(layer: Layer, epilogue: str, x: Any, bias: Any, **operands: Any) -> torch.Tensor:
    """All the tensors have one dtype. Finding a fused kernel takes as long as a short product."""
    known, key = _with_epilogue.setdefault(layer, {}), (epilogue, x.dtype)
    if key not in known:
        twin = copy.copy(layer)
        twin._prepare(None, builtin(epilogue))
        known[key], _ = twin._product(layer._op(), layer._dtype_for(x), operands)
    result = layer._room(x)
    known[key](result, x, *layer._arguments(bias), *operands.values())
    return result


def _is_packed_linear(module: Any) -> bool:
    return type(module) is nn.Linear and is_whole(module.weight) and "forward" not in vars(module)


def residual_after_linear(module: nn.Module) -> str | None:
    """Its kernel, if the module norms a layer's result plus a residual, as BERT's outputs do."""
    if set(module._modules) != set(_RESIDUAL_CHILDREN) or type(module.dropout) is not nn.Dropout:
        return None
    x, residual = torch.linspace(-2, 2, 48).view(2, 2, 3, 4)
    stand_ins = nn.Softplus(), nn.Identity(), nn.Tanh()
    twin = twin_of(module, _modules=dict(zip(_RESIDUAL_CHILDREN, stand_ins, strict=True)))
    matches = alike(twin.forward(x, residual), (functional.softplus(x) + residual).tanh(), 0)
    return "add_residual" if matches and _is_packed_linear(module.dense) else None


def residual_linear_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    is_usual = len(args) == 2 and not kwargs and not torch.compiler.is_compiling()
    if is_usual and (kernel := verdict(module, residual_after_linear).kernel):
        linear, dropout, norm = map(module._modules.get, _RESIDUAL_CHILDREN)
        x, residual = args
        layer = None if dropout.training else _direct(linear, dropout, x, residual)
        if layer and residual.shape == (*x.shape[:-1], layer.out_features):
            return norm(_product(layer, kernel, x, linear.bias, residual=residual))
    return type(module).forward(module, *args, **kwargs)


def experts_of(module: nn.Module) -> Experts:
    """Over the module's own packed weights. Raises ValueError if they cannot stand for it."""
    stacks, biases = ([module._parameters.get(name) for name in each] for each in (STACKS, BIASES))
    layers = [each._store.settled() if isinstance(each, PackedWeight) else None for each in stacks]
    if None in layers:
        raise ValueError("its experts are not packed")
    act, reason = verdict(module, gate_kind)
    if act is None:
        raise ValueError(reason)
    vectors = [each.detach().flatten() for each in biases if each is not None]
    sources, copies, experts = vars(module)[STATE].get(Experts, ([], [], None))
    same = len(copies) == len(vectors) and all(map(torch.equal, copies, vectors))
    if sources != [act, *layers] or not same:
        pairs: Any = itertools.zip_longest(layers, vectors)
        up, down = (layer._fused(bias=vector) for layer, vector in pairs)
        experts = Experts.from_layers(up, down, stacks[0]._whole[0], act=act)
        vars(module)[STATE][Experts] = [act, *layers], [each.clone() for each in vectors], experts
    return experts


@dataclass(frozen=True)
class ExpertsForward:
    note: Note

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            try:
                return self._on_tecore(module, *args, **kwargs)
            except (TypeError, ValueError) as error:  # nothing has been written
                self.note(str(error))
        return type(module).forward(module, *args, **kwargs)

    @staticmethod
    def _on_tecore(module: nn.Module, x: Any, ids: Any, shares: Any) -> torch.Tensor:
        if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            raise ValueError("autograd or autocast is on")
        if any(map(has_hooks, module.children())):
            raise ValueError("its activation has hooks")
        if reason := why_not_direct(module.down_proj.dtype, x):
            raise ValueError(reason)
        return experts_of(module)(x, shares.float(), ids.int())
