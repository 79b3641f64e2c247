"""A model's sizes, from a preset, a config.json or the Hugging Face Hub."""

from tecore.models.presets import PRESETS
from tecore.models.shape import ModelShape
from tecore.models.sources import read_model

__all__ = ["PRESETS", "ModelShape", "read_model"]
