"""Gives a model packed weights and tecore's norms, activations and attention, or undoes that."""

from __future__ import annotations

import fnmatch
import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from tecore.api import dispatch, paged
from tecore.api.quantize import check_quantize
from tecore.integrations.hf.overrides import Override
from tecore.integrations.hf.store import DTYPES
from tecore.integrations.hf.surgery import Surgery, has_view, undo
from tecore.integrations.hf.weight import PackedWeight
from tecore.integrations.report import Report

Skip = str | type


def accelerate(
    model: nn.Module,
    quantize: str | None = None,
    *,
    kv_dtype: str = "auto",
    skip: Skip | Iterable[Skip] = (),
) -> Report:
    """Make a model run on tecore's kernels, in place. If this raises, the model is as it was.

    `quantize` is "int8", "int8-grouped" or "int4", for every linear layer but the output layer.
    `kv_dtype` is how its cache holds keys and values: "int8", "fp8", or any other of `KVCache`'s.
    `skip` leaves modules to torch, with all that they hold: by name, by a pattern with *, or by
    class. The result says what was swapped, and why anything else was left. `restore` undoes it.
    """
    _check_model(model)
    check_quantize(quantize)
    if any(map(_is_swapped, model.modules())):
        raise ValueError("model is already accelerated; call tecore.torch.restore on it first")
    if devices := {each.device.type for each in model.parameters()} - {"cpu"}:
        raise ValueError(f"model has parameters on the {min(devices)} device; wanted the CPU")
    dtype = next((each.dtype for each in model.parameters() if each.is_floating_point()), None)
    if dtype not in DTYPES:
        raise TypeError(f"model has dtype {dtype}; wanted bfloat16, float16 or float32")
    stored = paged.kv_format(kv_dtype, "float32").name
    kv_dtype = "auto" if kv_dtype == "auto" else stored
    surgery = Surgery(model, dtype, quantize, kv_dtype, _skipped(model, skip))
    dispatch.announce_compiles()
    with torch.inference_mode(False), torch.no_grad():
        report = surgery.run()
    logging.getLogger("tecore").info("%s", report)
    return report


def restore(model: nn.Module) -> None:
    """Give the model back to torch. Float weights are exact; quantised ones keep their error."""
    _check_model(model)
    undo(model)


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; wanted a torch.nn.Module")


def _is_swapped(module: nn.Module) -> bool:
    held = *module._parameters.values(), *vars(module).values()
    return has_view(module) or any(isinstance(each, PackedWeight | Override) for each in held)


def _skipped(model: nn.Module, skip: Skip | Iterable[Skip]) -> set[nn.Module]:
    named, found = list(model.named_modules(remove_duplicate=False)), set()
    for rule in [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else skip:
        if isinstance(rule, type):
            matches: list[Any] = [each for _, each in named if isinstance(each, rule)]
        elif isinstance(rule, str):
            patterns = rule, f"*.{rule}"
            matches = [m for n, m in named if any(fnmatch.fnmatchcase(n, p) for p in patterns)]
        else:
            raise TypeError(f"skip holds {rule!r:.60}; wanted modules' names or classes")
        if not matches:
            raise ValueError(f"skip holds {rule!r}, which matches no module of the model")
        found |= {inner for each in matches for inner in each.modules()}
    return found
