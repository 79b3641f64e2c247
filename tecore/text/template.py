"""Chat templates: Jinja from a model's files, rendered in a sandbox."""

from __future__ import annotations

import contextlib
import json
import re
import secrets
from collections.abc import Callable, Collection, Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


class _Generation(Extension):
    """{% generation %} marks what training learns from, and prints its body."""

    tags = {"generation"}  # noqa: RUF012 - as Jinja declares it

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


_JINJA = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
)
_JINJA.filters["tojson"] = _to_json
_JINJA.globals["raise_exception"] = _raise_exception
_JINJA.globals["strftime_now"] = lambda form: datetime.now().strftime(form)


class ChatTemplate:
    """A template whose special tokens can be told from their spellings in a message.

    While it renders, each character of the caller's that could open a special token is disguised
    as digits. So none is spelled, even where the template joins or trims the caller's strings.
    """

    def __init__(self, source: str, special: Collection[str], roles: Mapping[str, str]) -> None:
        self._template = _JINJA.from_string(source, dict(roles))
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
            return self._special.split(self._template.render(variables))
        except Exception as error:  # it is a program, and may fail in any way
            cause = self._revealed(str(error)) or type(error).__name__
            raise ValueError(f"the chat template failed: {cause}") from None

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
