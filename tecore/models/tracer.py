"""Runs a family's function on symbolic values."""

from __future__ import annotations

import traceback
from pathlib import Path

from tecore.models.checkpoints.base import Checkpoint
from tecore.models.scope import Scope
from tecore.models.symbols import Symbol
from tecore.models.trace import Trace

_PACKAGE = str(Path(__file__).parents[1])


def trace_model(checkpoint: Checkpoint, quantize: str | None = None) -> Trace:
    """Raises ValueError, naming the field or the tensor, unless all of the model is accounted for.

    A mistake in a user's family also names its file and line.
    """
    family, trace = checkpoint.family, Trace(checkpoint, checkpoint.config, quantize)
    try:
        returned = family.function(Scope(trace))
    except Exception as error:
        if not family.is_built_in:
            _blame_user(error)
        raise
    headless = trace.head is None and not trace.config.has_head
    if not isinstance(returned, Symbol) or returned.trace is not trace:
        found = type(returned).__name__
        raise TypeError(f"the family {family.model_type} returns {found}; wanted the logits")
    if not headless and (trace.head is None or returned.shape != (trace.config.vocab_size,)):
        raise ValueError(f"the family {family.model_type} must return what `head` gives")
    trace.result = returned.value
    trace.config.refuse_unread()
    if unused := sorted(checkpoint.unused()):
        more = f" and {len(unused) - 1} more" if unused[1:] else ""
        raise ValueError(
            f"the model that its config describes has no use for the tensor {unused[0]}{more}"
        )
    return trace


def _blame_user(error: Exception) -> None:
    """Begin its message with the last line that ran outside tecore, since commands show no more."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if not each.filename.startswith(_PACKAGE)]
    lines = [each for each in own if each.filename == own[0].filename]
    if lines and len(error.args) == 1:
        error.args = (f"{lines[-1].filename}, line {lines[-1].lineno}: {error}",)
