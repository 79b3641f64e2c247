"""Reading models' configs and checkpoints, and running them."""

from __future__ import annotations

import os

from tecore.models.checkpoints import GgufCheckpoint, naming
from tecore.models.presets import PRESETS
from tecore.models.shape import ModelShape, shape_from_checkpoint, shape_from_config
from tecore.models.sources import locate

__all__ = ["PRESETS", "ModelShape", "read_model"]


def read_model(model: str | os.PathLike[str] | ModelShape) -> ModelShape:
    """The sizes of a preset, a config.json, a folder with one, a GGUF file or a Hugging Face name.

    Raises FileNotFoundError for a missing path, and ValueError for any other bad model.
    """
    if isinstance(model, ModelShape):
        return model
    source = locate(model)
    with naming(source):
        if source.is_gguf:
            return shape_from_checkpoint(source.name, GgufCheckpoint(source))
        return shape_from_config(source.name, source.config())
