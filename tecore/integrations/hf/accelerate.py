"""Swaps a model's norms, linears and attention for tecore's, one module at a time."""

from __future__ import annotations

import logging
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import tecore
from tecore.integrations.hf import modules
from tecore.integrations.hf.norms import plain_rms_norm_eps
from tecore.integrations.packed_rows import PackedRows
from tecore.integrations.report import Report

_DTYPES = torch.bfloat16, torch.float16, torch.float32


def accelerate(model: nn.Module, quantize: str | None = None) -> Report:
    """Make a Hugging Face model run on tecore's kernels, in place, for inference.

    With `quantize="int8"`, every linear layer but the output layer gets int8 weights and
    activations. The result says what was swapped, and why anything else was left. The packed
    weights are the only copy, so the model can no longer be saved, copied, converted or trained.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; wanted a torch.nn.Module")
    if quantize not in (None, "int8"):
        raise ValueError(f'quantize is {quantize!r}; wanted None or "int8"')
    if any(isinstance(each, modules.PackedLinear | modules.RMSNorm) for each in model.modules()):
        raise ValueError("model is already accelerated")
    if devices := {each.device.type for each in model.parameters()} - {"cpu"}:
        raise ValueError(f"model has parameters on the {min(devices)} device; wanted the CPU")
    dtype = next((each.dtype for each in model.parameters() if each.is_floating_point()), None)
    if dtype not in _DTYPES:
        raise TypeError(f"model has dtype {dtype}; wanted bfloat16, float16 or float32")
    report = _Surgery(model, dtype, quantize == "int8").run()
    logging.getLogger("tecore").info("%s", report)
    return report


class _Surgery:
    """Holds names, not modules, so that each original weight is freed as soon as it is packed."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, int8: bool) -> None:
        self.model, self.dtype, self.int8, self.report = model, dtype, int8, Report()
        head = getattr(model, "get_output_embeddings", lambda: None)()
        self.head_names = [name for name, each in model.named_modules() if each is head]
        owners: dict[int, list[str]] = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            owners[id(parameter)].append(name.rpartition(".")[0])
        self.sharers = {
            name: [other for other in owners[id(parameter)] if other != name.rpartition(".")[0]]
            for name, parameter in model.named_parameters(remove_duplicate=False)
        }

    def run(self) -> Report:
        attentions = []
        for name in [name for name, _ in self.model.named_modules() if name]:
            module = self.model.get_submodule(name)
            kind, is_leaf = type(module).__name__, next(module.children(), None) is None
            if name in self.report.swapped:
                continue
            if isinstance(module, nn.Linear):
                self._try(self._swap_linear, name)
            elif "Norm" in kind and is_leaf:
                self._try(self._swap_norm, name)
            elif kind.endswith("Attention"):
                attentions.append(name)
            elif next(module.parameters(recurse=False), None) is not None:
                self.report.left[name] = f"tecore has no kernel for {kind}"
        self._swap_attention(attentions)
        self._guard_conversion()
        # A checkpoint is mapped into memory whole for as long as any one tensor points into it.
        for parameter in self.model.parameters():
            if type(parameter) is nn.Parameter:
                parameter.data = parameter.data.clone()
        return self.report

    def _try(self, swap: Callable[[str, Any], str | None], name: str) -> None:
        module = self.model.get_submodule(name)
        if reason := self._customised(module) or swap(name, module):
            self.report.left[name] = reason

    def _customised(self, module: nn.Module) -> str | None:
        if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
            return "it has hooks or a forward of its own, which a swap would drop"
        for parameter in module.parameters():
            if type(parameter) is not nn.Parameter or parameter.dtype != self.dtype:
                return f"its weights are not plain {self.dtype} parameters"
        return None

    def _put(self, name: str, module: nn.Module, description: str) -> None:
        module.train(self.model.get_submodule(name).training)
        self.model.set_submodule(name, module)
        self.report.left.pop(name, None)
        self.report.swapped[name] = description

    def _swap_norm(self, name: str, norm: nn.Module) -> str | None:
        if (eps := plain_rms_norm_eps(norm)) is None:
            return f"{type(norm).__name__} does not compute x / rms(x) * weight"
        self._put(name, modules.RMSNorm(norm.weight, eps), "rms_norm")
        return None

    def _swap_linear(self, name: str, linear: nn.Linear) -> str | None:
        if type(linear) is not nn.Linear:
            return f"{type(linear).__name__} may differ from torch.nn.Linear"
        layer: tecore.Linear | tecore.QuantLinear
        if sharers := self.sharers[f"{name}.weight"]:
            if not all(self._is_plain_embedding(each) for each in sharers):
                return f"{sharers[0]} shares its weight, so a packed copy would be a second one"
            # oneDNN's layouts are opaque.
            layer = tecore.Linear(linear.weight, linear.bias, backend="te")
            if (rows := PackedRows.of(layer, linear.weight)) is None:
                return f"{sharers[0]} shares its weight, and cannot read it once packed"
            for each in sharers:
                embedding = modules.PackedEmbedding(self.model.get_submodule(each), rows)
                self._put(each, embedding, f"reads the packed weight of {name}")
        elif self.int8 and name not in self.head_names:
            # Activations after SiLU are lopsided, so a zero point buys accuracy.
            layer = tecore.QuantLinear(linear.weight, bias=linear.bias, symmetric=False)
        else:
            layer = tecore.Linear(linear.weight, linear.bias)
        packed = modules.PackedLinear(layer, self.dtype)
        self._put(name, packed, packed.product.describe())
        return None

    def _is_plain_embedding(self, name: str) -> bool:
        module = self.model.get_submodule(name)
        plain = type(module) is nn.Embedding and module.max_norm is None
        return plain and not self._customised(module)

    def _swap_attention(self, names: list[str]) -> None:
        """All layers or none, because they share masks and a cache."""
        config = getattr(self.model, "config", None)
        if not names or not hasattr(config, "_attn_implementation"):
            self.report.left.update(dict.fromkeys(names, "this is not a transformers model"))
            return
        try:
            from tecore.integrations.hf import attention
        except ImportError as error:
            reason = f"this version of transformers is not supported: {error}"
            self.report.left.update(dict.fromkeys(names, reason))
            return
        found = [self.model.get_submodule(name) for name in names]
        if reasons := [why for each in found if (why := attention.why_not(each, config))]:
            self.report.left.update(dict.fromkeys(names, reasons[0]))
            return
        attention.install(self.model, found[0])
        self.report.swapped.update(dict.fromkeys(names, "paged attention"))

    def _guard_conversion(self) -> None:
        """The packed modules refuse too, but by then those before them would be converted."""
        if any(isinstance(each, modules.PackedLinear) for each in self.model.modules()):
            model, dtype = weakref.ref(self.model), self.dtype  # no cycle, so `del` frees it

            def guarded(fn: Any, *args: Any, **kwargs: Any) -> Any:
                modules.refuse_conversion(fn, dtype)
                alive: Any = model()
                return type(alive)._apply(alive, fn, *args, **kwargs)

            self.model._apply = guarded
