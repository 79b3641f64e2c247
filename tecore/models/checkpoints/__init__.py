"""Readers of checkpoints. Each gives a model's config, and its weights by transformers' names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tecore.models.checkpoints.base import Checkpoint
from tecore.models.checkpoints.declared import DeclaredCheckpoint
from tecore.models.checkpoints.gguf_file import GgufCheckpoint
from tecore.models.checkpoints.hf_folder import INDEX, WEIGHTS, FolderCheckpoint
from tecore.models.sources import Source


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


def open_checkpoint(source: Source) -> Checkpoint:
    if not source.main:
        raise ValueError(
            f"the preset {source} has no weights; name a folder, a file or hf:org/name"
        )
    return GgufCheckpoint(source) if source.is_gguf else FolderCheckpoint(source)


def describe_checkpoint(source: Source) -> Checkpoint:
    """As `open_checkpoint`, but from config.json alone unless the weights are at hand."""
    local = source.main and not source.repository
    if source.is_gguf or (local and (source.find(WEIGHTS) or source.find(INDEX))):
        return open_checkpoint(source)
    return DeclaredCheckpoint(source.config())
