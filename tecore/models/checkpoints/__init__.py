"""Readers of checkpoints. Each gives a model's config, and its weights by transformers' names."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tecore.models.checkpoints.adapters import GgufAdapter, PeftAdapter
from tecore.models.checkpoints.base import Checkpoint
from tecore.models.checkpoints.declared import DeclaredCheckpoint
from tecore.models.checkpoints.gguf_file import GgufCheckpoint
from tecore.models.checkpoints.hf_folder import INDEX, WEIGHTS, FolderCheckpoint, dtype_on_hub
from tecore.models.file_kinds import LFS_POINTER, DamagedError, kind_of
from tecore.models.sources import ADAPTER_CONFIG, Source, locate


@contextlib.contextmanager
def naming(source: Source) -> Iterator[None]:
    """Makes a ValueError say which model it is about."""
    try:
        yield
    except ValueError as error:
        if str(source) in str(error):
            raise
        kind = DamagedError if isinstance(error, DamagedError) else ValueError
        named = kind(f"{source}: {error}")
        raise named.with_traceback(error.__traceback__) from error.__cause__


def open_checkpoint(source: Source, adapter: str | os.PathLike[str] | None = None) -> Checkpoint:
    """Without an `adapter`, one that lies in the model's folder is applied, as in transformers."""
    if not source.main:
        raise ValueError(
            f"the preset {source} has no weights; name a folder, a file or hf:org/name"
        )
    added = _own_adapter(source) if adapter is None else locate(adapter, ADAPTER_CONFIG)
    checkpoint = GgufCheckpoint(source) if source.is_gguf else FolderCheckpoint(source)
    if added and added.is_gguf:
        checkpoint.adapter = GgufAdapter(
            added, checkpoint.family, checkpoint.config, source.is_gguf
        )
    elif added:
        checkpoint.adapter = PeftAdapter(added, source.is_gguf)
    return checkpoint


def _own_adapter(source: Source) -> Source | None:
    if source.is_gguf or not source.find(ADAPTER_CONFIG):
        return None
    return replace(source, main=str(Path(source.main).with_name(ADAPTER_CONFIG)))


def describe_checkpoint(source: Source) -> Checkpoint:
    """As `open_checkpoint`, but from config.json alone unless the weights are at hand."""
    if source.is_gguf or _has_weights(source):
        return open_checkpoint(source)
    config = source.config()
    # A config may name no dtype, or another than that of its weights.
    if source.repository and (dtype := dtype_on_hub(source)):
        config["dtype"] = dtype
    return DeclaredCheckpoint(config)


def _has_weights(source: Source) -> bool:
    """A clone without Git LFS has none, and neither has a download of only the JSON files."""
    if source.repository or not source.main or not (source.find(WEIGHTS) or source.find(INDEX)):
        return False
    files = Path(source.main).parent.glob("*.safetensors")
    return any(kind_of(each) != LFS_POINTER for each in files)
