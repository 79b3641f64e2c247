"""Chat templates: Jinja from a model's files, rendered in a sandbox."""

from __future__ import annotations

import contextlib
import re
import secrets
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tecore.text import rendering

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


class ChatTemplate:
    """A template whose special tokens can be told from their spellings in a message.

    While it renders, each character of the caller's that could open a special token is disguised
    as digits. So none is spelled, even where the template joins or trims the caller's strings.
    """

    def __init__(self, source: str, special: Collection[str], roles: Mapping[str, str]) -> None:
        self._source, self._roles = source, dict(roles)
        self._special = re.compile(f"({_any_of(special)})")
        # The template must still find the ordinary tags that it looks for, such as </think>.
        tags = {tag for tag in _TAG.findall(source) if not self._special.search(tag)}
        unbracketed = [spelling for spelling in special if spelling[0] not in "<["]
        self._opener = re.compile(rf"(?s)(?={_any_of(unbracketed)}).|(?!{_any_of(tags)})[<\[]")
        self._key = f"9{secrets.randbelow(10**30):030}"

    def render(self, variables: Mapping[str, Any]) -> list[str]:
        """Texts and the spellings of special tokens by turns, with a text first and last."""
        disguised = {name: _plain(value, self._disguised) for name, value in variables.items()}
        variables = {name: _plain(value, str) for name, value in variables.items()}
        pieces = [self._revealed(piece) for piece in self._pieces(disguised)]
        if disguised != variables:
            # A few templates escape a "<" or look for one. They may, if that spells no token.
            with contextlib.suppress(ValueError):
                if (plain := self._pieces(variables))[1::2] == pieces[1::2]:
                    return plain
        return pieces

    def _pieces(self, variables: Mapping[str, Any]) -> list[str]:
        try:
            return self._special.split(rendering.render(self._source, {**self._roles, **variables}))
        except ValueError as error:
            raise ValueError(self._revealed(str(error))) from None

    def _disguised(self, text: str) -> str:
        return self._opener.sub(lambda found: f"{self._key}{ord(found[0]):07}", text)

    def _revealed(self, text: str) -> str:
        return re.sub(rf"{self._key}(\d{{7}})", lambda found: chr(int(found[1])), text)


def _plain(value: Any, convert: Callable[[str], str]) -> Any:
    """A copy in JSON's types, with each string converted."""
    if isinstance(value, str):
        return convert(str.__str__(value))
    if isinstance(value, Mapping):
        return {_plain(key, convert): _plain(item, convert) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, convert) for item in value]
    if value is None or type(value) in (bool, int, float):
        return value
    # The sandbox would let the template call such an object's methods.
    raise TypeError(f"a chat holds only what JSON can, not a {type(value).__name__}")


def _any_of(strings: Collection[str]) -> str:
    """A pattern for the longest of them."""
    return "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)"
