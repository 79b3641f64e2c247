"""What a model's files say about its tokens, whichever form they have."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

SPACE = "\u2581"  # as SentencePiece spells it


@dataclass(frozen=True)
class Vocabulary:
    pipeline: dict[str, Any]  # as in a tokenizer.json
    templates: Mapping[str, str]  # for chat, by name; the usual one is "default"
    roles: Mapping[str, str]  # the spellings that templates know as bos_token and so on
    chat_start: int | None = None  # a token that opens a chat even if its template leaves it out


def added_token(token_id: int, content: str, **flags: bool) -> dict[str, Any]:
    """An entry of a pipeline's `added_tokens`, which are found in a text before it is split."""
    unset = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    return {"id": token_id, "content": content, **unset, **flags}


def replacing(old: str, new: str) -> dict[str, Any]:
    """A step of a normalizer or a decoder."""
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def sentencepiece_decoder(prefixed: bool) -> dict[str, Any]:
    """`prefixed` tells whether encoding puts a space in front of a text."""
    steps = [replacing(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if prefixed:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}
