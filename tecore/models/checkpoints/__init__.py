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
from tecore.models.checkpoints.hf_folder import INDEX, WEIGHTS, FolderCheckpoint
from tecore.models.sources import ADAPTER_CONFIG, Source, locate


@contextlib.contextmanager
def naming(source: Source) -> Iterator[None]:
    """Makes a ValueError say which model it is about."""
    try:
        yield
    except ValueError as error:
        if str(source) in str(error):
            raise
        named = ValueError(f"{source}: {error}")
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
    local = source.main and not source.repository
    if source.is_gguf or (local and (source.find(WEIGHTS) or source.find(INDEX))):
        return open_checkpoint(source)
    return DeclaredCheckpoint(source.config())
