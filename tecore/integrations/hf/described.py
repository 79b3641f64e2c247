"""Whether a transformers model is still the one that its config describes."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers.activations import ACT2FN

from tecore.integrations.hf.dependencies import Dependencies, is_config
from tecore.integrations.hf.store import DTYPES
from tecore.integrations.hf.verdicts import alike
from tecore.integrations.hf.watch import Watch, choices_of, shared_config

_NOT_IN_THE_LOGITS = "forward", "padding_idx", "vocab_size", "generation_config", "name_or_path"
# What a config means by each name, which anyone may rebind in ACT2FN.
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), functional.silu),
    "gelu": functional.gelu,
    **dict.fromkeys(
        ("gelu_new", "gelu_pytorch_tanh"), lambda x: functional.gelu(x, approximate="tanh")
    ),
    "relu2": lambda x: x.relu().square(),
}


def why_not_as_described(model: nn.Module, watch: Watch) -> str | None:
    """It is compared with a new model of that config, which has no weights."""
    with torch.device("meta"):
        new = type(model)(copy.deepcopy(model.config))
    if reason := _why_not_built_as_published(new):
        return reason
    present, described = (dict(each.named_modules(remove_duplicate=False)) for each in (model, new))
    for name in {**described, **present}:
        if type(present.get(name)) is not type(described.get(name)):
            return f"{name} is not as its config describes it"
        _fill_buffers(new, described[name])
        if attribute := _difference(present[name], described[name], watch):
            return f"{name or 'the model'}.{attribute} is not as its config describes it"
    return None


def _why_not_built_as_published(new: nn.Module) -> str | None:
    modules = list(new.modules())
    constructors = Dependencies(
        {type(each) for each in modules}, choices_of(modules), ("__init__",)
    )
    if constructors.patches:
        return f"{constructors.patches[0]} has been replaced"
    x = torch.linspace(-9, 9, 64, dtype=torch.float64)
    for name in filter(_ACTIVATIONS.get, map(str, vars(new.config).values())):
        if not alike(ACT2FN[name].forward(x.clone()), _ACTIVATIONS[name](x), 1e-6):
            return f"the activation {name!r} has been replaced"
    return None


def _computed_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """Those that follow from the config, and are not loaded with the weights."""
    return {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}


def _fill_buffers(new: nn.Module, module: nn.Module) -> None:
    """As transformers does when it loads a model."""
    if buffers := _computed_buffers(module):
        module._buffers |= {k: torch.empty_like(each, device="cpu") for k, each in buffers.items()}
        with torch.no_grad():
            new._init_weights(module)


def _difference(module: nn.Module, described: nn.Module, watch: Watch) -> str | None:
    """The name of an attribute or a buffer in which they differ."""
    for name, wanted in _computed_buffers(described).items():
        if not _is_rounding_of(module._buffers.get(name), wanted):
            return name
    found, wanted = watch.attributes(module), watch.attributes(described)
    for name in sorted({*found, *wanted}.difference(_NOT_IN_THE_LOGITS)):
        if _comparable(found.get(name)) != _comparable(wanted.get(name)):
            return name
    return None


def _comparable(value: Any) -> Any:
    return vars(shared_config(value)) if is_config(value) else repr(value)


def _is_rounding_of(found: Any, wanted: torch.Tensor) -> bool:
    """Converting a model rounds its buffers too."""
    if type(found) is not torch.Tensor or not found.is_cpu:
        return False
    return any(torch.equal(found.double(), wanted.to(each).to(found).double()) for each in DTYPES)
