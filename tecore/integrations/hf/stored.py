"""The quantised weights of the checkpoint that a model came from.

On a CPU, transformers turns FP8 layers and all quantised experts into floats as it loads them.
These are the codes that it read, wherever the model still has exactly their values.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from tecore.api.layers import Layer
from tecore.integrations.hf.store import unpacked
from tecore.models.checkpoints.hf_folder import FolderCheckpoint
from tecore.models.matrices import Floats, Matrix
from tecore.models.nodes.products import ExpertSum
from tecore.models.sources import locate
from tecore.models.tracer import trace_model


class StoredWeights:
    def __init__(self, model: nn.Module) -> None:
        self._checkpoint = _quantised_checkpoint(model)

    def linear(self, name: str, module: nn.Module) -> Layer | None:
        """Without the module's bias."""
        if self._checkpoint is None or not isinstance(module, nn.Linear):
            return None
        try:
            n, k = module.weight.shape
            matrix = self._checkpoint.matrix(name, n, k, module.bias is not None)
            return _layer_of(matrix, module.weight)
        except ValueError:
            return None

    def experts(self, name: str, stacks: Sequence[torch.Tensor]) -> list[Layer] | None:
        """`stacks` are [experts, N, K]."""
        try:
            pairs = zip(self._mixtures.get(name, ()), stacks, strict=True)
            layers = [_layer_of(matrix, stack.flatten(0, 1)) for matrix, stack in pairs]
        except ValueError:
            return None
        return [each for each in layers if each] if all(layers) else None

    @functools.cached_property
    def _mixtures(self) -> dict[str, Sequence[Matrix]]:
        """Only a family knows how its experts are stored."""
        try:
            nodes = trace_model(self._checkpoint).nodes if self._checkpoint else []
        except ValueError:
            return {}
        return {x.mixture.name: x.mixture.matrices for x in nodes if isinstance(x, ExpertSum)}


def _quantised_checkpoint(model: nn.Module) -> FolderCheckpoint | None:
    """The one that it came from, if that is on this machine and tecore can read it."""
    if not getattr(model, "name_or_path", None):
        return None
    from transformers.utils import cached_file

    where = {"revision": getattr(model.config, "_commit_hash", None), "local_files_only": True}
    try:
        source = locate(Path(cached_file(model.name_or_path, "config.json", **where) or ""))
        return FolderCheckpoint(source) if source.config().get("quantization_config") else None
    except (OSError, ValueError):
        return None


def _layer_of(matrix: Matrix, weight: torch.Tensor) -> Layer | None:
    if isinstance(matrix.form, Floats):
        return None
    layer = matrix.form.layer(matrix.read())
    return layer if torch.equal(unpacked(layer, weight.dtype), weight) else None
