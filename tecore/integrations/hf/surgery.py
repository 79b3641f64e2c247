"""The changes that `accelerate` makes to a model, and their undoing."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import sys
from typing import Any

import torch
from torch import nn

from tecore.api.layers import Layer
from tecore.api.quantize import GROUP_SIZE
from tecore.integrations.hf import compressed, experts, fused, rows, state
from tecore.integrations.hf.overrides import override, remove_overrides
from tecore.integrations.hf.owners import (
    Owner,
    assign,
    is_conv1d,
    matmul_weights,
    multiplies,
    owners_in,
    parameter_of,
)
from tecore.integrations.hf.store import DTYPES, Recipe, Store
from tecore.integrations.hf.stored import StoredWeights
from tecore.integrations.hf.verdicts import examine
from tecore.integrations.hf.watch import Watch
from tecore.integrations.hf.weight import PackedWeight, packed_parameter
from tecore.integrations.report import Note, Report
from tecore.integrations.traceable import describe

STEP = "forward"  # the report's name for a causal language model's whole step
_FLOAT = "so any cache of its stays in float"
_FUSIONS = (
    ("Intermediate", fused.activation_after_linear, fused.activated_linear_forward, "activation"),
    ("Output", fused.residual_after_linear, fused.residual_linear_forward, "residual"),
)


class Surgery:
    def __init__(
        self,
        model: nn.Module,
        dtype: torch.dtype,
        quantize: str | None,
        kv_dtype: str,
        skipped: set[nn.Module],
    ) -> None:
        self.model, self.dtype, self.quantize, self.skipped = model, dtype, quantize, skipped
        self.kv_dtype, self.report = kv_dtype, Report()
        self.stores_keys = False
        self.head = getattr(model, "get_output_embeddings", lambda: None)()
        self.is_transformers = hasattr(type(model), "save_pretrained") and hasattr(model, "config")
        self.stored = StoredWeights(model)
        self.decodes = False
        self.rollback = contextlib.ExitStack()

    def run(self) -> Report:
        model, report = self.model, self.report
        with self.rollback:
            self.rollback.push(lambda failure, *_: undo(model) if failure else None)
            if not self._take_compressed():
                self._check_kv_dtype()
                return dataclasses.replace(report, share=0.0)
            step_reason = self._why_no_step()
            self.decodes = step_reason is None
            for name, module in model.named_modules():
                self._pack_experts(name, module)
            for owners in owners_in(model):
                self._pack(owners)
            for name, module in model.named_modules():
                self._swap(name, module)
            for name, module in model.named_modules():
                self._fuse(name, module)
            if "load_state_dict" not in vars(model):
                override(model, "load_state_dict", state.load_state_dict)
            if self.is_transformers and "save_pretrained" not in vars(model):
                override(model, "save_pretrained", compressed.save_pretrained)
            # A checkpoint is mapped into memory whole for as long as any one tensor points into it.
            for parameter in model.parameters():
                if type(parameter) is nn.Parameter and not parameter.is_inference():
                    parameter.data = parameter.data.clone()
            if step_reason := self._install_step() if self.decodes else step_reason:
                report.left[STEP] = f"it runs module by module: {step_reason}"
            self._check_kv_dtype()
        sizes = [(parameter_of(each), matmul_weights(each)) for each in owners_in(model)]
        packed = sum(size for each, size in sizes if isinstance(each, PackedWeight))
        return dataclasses.replace(report, share=packed / max(sum(size for _, size in sizes), 1))

    def _note(self, name: str) -> Note:
        return Note(self.report.fallbacks, name)

    def _check_kv_dtype(self) -> None:
        if self.kv_dtype != "auto" and not self.stores_keys:
            left = [f"{name}: {why}" for name, why in self.report.left.items() if _FLOAT in why]
            raise ValueError(
                f"kv_dtype is {self.kv_dtype!r}, but tecore runs none of this model's attention"
                + "".join(f" ({each})" for each in left[:1])
            )

    def _why_no_step(self) -> str | None:
        """An empty reason if there is no step to speak of."""
        if not (self.is_transformers and type(self.model).__name__.endswith("ForCausalLM")):
            return ""
        if self.skipped or "forward" in vars(self.model):
            return "some of it is skipped, or it has a forward of its own"
        try:
            from tecore.integrations.hf import live
        except ImportError as error:
            return f"this version of transformers is not supported: {error}"
        return live.why_no_decoder(self.model, Watch(list(self.model.modules())))

    def _install_step(self) -> str | None:
        from tecore.integrations.hf.decoding import DecoderForward
        from tecore.integrations.hf.generating import generate

        forward = DecoderForward(self._note(STEP), self.kv_dtype)
        if isinstance(reason := forward.decoder(self.model), str) and not forward.is_built:
            return reason
        override(self.model, "forward", forward)
        if "generate" not in vars(self.model):
            override(self.model, "generate", generate)
        self.report.swapped[STEP] = "Decoder's step, as one native call"
        self.stores_keys = True
        return None

    def _take_compressed(self) -> bool:
        """False if the model must stay as it is, since its first pass rebuilds every module."""
        loaded = {name: m for name, m in self.model.named_modules() if compressed.is_loaded(m)}
        if not loaded:
            return True
        whole = self.skipped.isdisjoint(loaded.values())
        layers = compressed.read_layers(self.model) if whole else "a quantised layer is skipped"
        if isinstance(layers, str):
            self.report.left.update(dict.fromkeys(loaded, layers))
            return False
        changed = self.model.config, *self.model.modules()
        self.rollback.enter_context(state.attributes_restored_on_failure(*changed))
        compressed.remove_offloading(self.model)
        for name, module in loaded.items():
            store = Store(layers[module], self.dtype, Recipe(backend="te"), self._note(name))
            compressed.make_plain(module, packed_parameter(store, False))
            self.report.swapped[name] = describe(layers[module])
        compressed.forget_quantiser(self.model)
        return True

    def _pack_experts(self, name: str, module: nn.Module) -> None:
        if module in self.skipped or "forward" in vars(module) or not experts.has_stacks(module):
            return
        act, reason = examine(module, experts.gate_kind)
        if act is None:
            self.report.left[name] = reason
            return
        held, note = module._parameters, self._note(name)
        if any(type(x) is not nn.Parameter or x.dtype != self.dtype for x in held.values()):
            return
        stored = self.stored.experts(name, experts.by_rows(module))
        count, *sizes = module.down_proj.shape
        quantize = self.quantize if not stored and self._can_quantize(*sizes) else None
        recipe = Recipe(quantize, "te", experts.is_transposed(module), count)
        try:
            layers = stored or [recipe.pack(held[key].detach()) for key in experts.STACKS]
        except ValueError as error:
            self.report.left[name] = str(error)
            return
        if quantize:
            self.rollback.enter_context(state.attributes_restored_on_failure(module))
        for key, layer in zip(experts.STACKS, layers, strict=True):
            store = Store(layer, self.dtype, recipe, note)
            held[key] = packed_parameter(store, held[key].requires_grad)
        override(module, "forward", fused.ExpertsForward(note))
        self.report.swapped[name] = f"{act} experts, {describe(layers[0])}"

    def _can_quantize(self, *depths: int) -> bool:
        return self.quantize == "int8" or not any(each % GROUP_SIZE for each in depths)

    def _pack(self, owners: list[Owner]) -> None:
        weight, users = parameter_of(owners), [each for each in owners if multiplies(*each[1:])]
        # Decoder reads its embedding from a layer, whether or not the output layer shares it.
        looked_up = [each for each in owners if isinstance(each[1], nn.Embedding)]
        if isinstance(weight, PackedWeight) or not (users or (looked_up and self.decodes)):
            return
        name, module, _ = (users or looked_up)[0]
        recipe = Recipe(
            None if looked_up else self._quantize_for(users, weight),
            "te" if looked_up or self.decodes else "auto",  # oneDNN's layouts are opaque
            is_conv1d(module),
        )
        outcome = self._packed(owners, weight, recipe, self._note(name))
        if isinstance(outcome, str):
            self.report.left.update(
                {each[0]: self.report.left.get(each[0], outcome) for each in owners}
            )
            return
        packed, layer = outcome
        if recipe.quantize:  # float weights come back exactly, so they need not be kept
            self.rollback.push(lambda failure, *_: assign(owners, weight) if failure else None)
        assign(owners, packed)
        shared = f"reads the packed weight of {name}" if users else "packed rows"
        self.report.swapped.update({each[0]: shared for each in looked_up})
        self.report.swapped.update({each[0]: describe(layer) for each in users})

    def _quantize_for(self, users: list[Owner], weight: torch.Tensor) -> str | None:
        name, module, _ = users[0]
        if any(each[1] is self.head for each in users) or type(module).__name__.endswith("Router"):
            return None
        depth = weight.shape[0 if is_conv1d(module) else -1]
        is_router = name.rpartition(".")[2] in ("gate", "router") and self.quantize != "int8"
        return self.quantize if self._can_quantize(depth) and not is_router else None

    def _packed(
        self, owners: list[Owner], weight: Any, recipe: Recipe, note: Note
    ) -> tuple[torch.Tensor, Layer] | str:
        for name, module, _ in owners:
            if module in self.skipped:
                return "it is skipped" if len(owners) == 1 else f"{name} is skipped"
            if not isinstance(module._parameters, dict):
                return f"{type(module._parameters).__name__} manages its weight"
            if getattr(module, "max_norm", None) is not None:
                return f"{type(module).__name__} changes its weight as it runs"
        if type(weight) is not nn.Parameter or weight.dtype not in DTYPES or weight.ndim != 2:
            return "its weight is not a plain matrix of 16- or 32-bit floats"
        if not weight.numel() or weight._backward_hooks:
            return "its weight is empty, or has hooks"
        try:
            layer = self.stored.linear(*owners[0][:2]) or recipe.pack(weight.detach())
        except ValueError as error:
            return str(error)
        store = Store(layer, weight.dtype, recipe, note)
        packed = packed_parameter(store, weight.requires_grad)
        vars(packed).update(vars(weight) | vars(packed))
        for _, module, _ in owners:
            tried = isinstance(module, nn.Linear) or type(module).__name__.endswith("Router")
            # The whole step needs every matrix packed, and knows what each module does with it.
            if tried and not self.decodes and not _uses_the_product(module, packed):
                return f"{type(module).__name__} does more with its weight than multiply by it"
        return packed, layer

    def _swap(self, name: str, module: nn.Module) -> None:
        report, kind = self.report, type(module).__name__
        if name in report.left or (name in report.swapped and "Attention" not in kind):
            return
        is_leaf, is_norm = next(module.children(), None) is None, "Norm" in kind
        is_row_op = is_leaf and (is_norm or "gelu" in kind.lower())
        has_weights = any(each is not None for each in module._parameters.values())
        if self.is_transformers and ("Attention" in kind or hasattr(module, "is_causal")):
            self._swap_attention(name, module)
        elif not (is_row_op or has_weights) or name in report.swapped:
            return
        elif module in self.skipped:
            report.left[name] = "it is skipped"
        elif not is_row_op:
            report.left[name] = f"tecore has no kernel for {kind}"
        elif _is_global(module):
            report.left[name] = "transformers shares it between all models"
        elif "forward" in vars(module):
            report.left[name] = "it has a forward of its own"
        elif (found := examine(module, rows.row_kernel)).kernel:
            override(module, "forward", rows.RowForward(self._note(name)))
            report.swapped[name] = found.kernel
        else:
            report.left[name] = found.reason

    def _fuse(self, name: str, module: nn.Module) -> None:
        for suffix, trial, forward, absorbed in _FUSIONS:
            is_candidate = type(module).__name__.endswith(suffix) and "forward" not in vars(module)
            if is_candidate and examine(module, trial).kernel:
                override(module, "forward", forward)
                self.report.swapped[name] = f"one kernel for its layer and its {absorbed}"

    def _swap_attention(self, name: str, module: nn.Module) -> None:
        try:
            from tecore.integrations.hf import attention
        except ImportError as error:
            self._leave_attention(name, f"this version of transformers is not supported: {error}")
            return
        if not attention.is_attention(module):
            if not any("Attention" in type(each).__name__ for each in module.children()):
                self._leave_attention(name, f"{type(module).__name__} computes attention itself")
        elif module in self.skipped:
            self._leave_attention(name, "it is skipped")
        elif "forward" in vars(module):
            self._leave_attention(name, "it has a forward of its own")
        elif reason := attention.swap(module, self._note(name), self.kv_dtype):
            self._leave_attention(name, reason)
        else:
            cache = f", with any cache in {self.kv_dtype}" * (self.kv_dtype != "auto")
            self.report.swapped[name], self.stores_keys = f"paged attention{cache}", True

    def _leave_attention(self, name: str, reason: str) -> None:
        self.report.left[name] = reason if self.kv_dtype == "auto" else f"{reason}, {_FLOAT}"


def _uses_the_product(module: nn.Module, packed: Any) -> bool:
    """Tries a subclass's or a router's forward, on a copy of all but its weight."""
    if type(module).forward is nn.Linear.forward:
        return True
    trial = copy.deepcopy(packed)
    try:
        twin = copy.deepcopy(module, {id(module.weight): trial})
        with torch.random.fork_rng(devices=[]):
            type(module).forward(twin, torch.zeros(1, 2, packed.shape[1], dtype=packed.dtype))
    except Exception:  # it takes other arguments, so nothing is known
        return False
    return not trial._store.was_unpacked


def _is_global(module: nn.Module) -> bool:
    activations = sys.modules.get("transformers.activations")
    return activations is not None and any(each is module for each in vars(activations).values())


def undo(model: nn.Module) -> None:
    for owners in owners_in(model):
        if isinstance(weight := parameter_of(owners), PackedWeight):
            with torch.inference_mode(False):
                assign(owners, nn.Parameter(weight.unpacked(), weight.requires_grad))
    for module in model.modules():
        remove_overrides(module)
        if has_view(module):
            module.config = module.config.shared


def has_view(module: nn.Module) -> bool:
    attention = sys.modules.get("tecore.integrations.hf.attention")
    return attention is not None and isinstance(vars(module).get("config"), attention.ConfigView)
