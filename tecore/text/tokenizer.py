"""A model's tokenizer and chat template."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import secrets
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from tecore.models.checkpoints import naming
from tecore.models.sources import Source, locate
from tecore.text import folder_vocabulary, gguf_vocabulary
from tecore.text.template import ChatTemplate
from tecore.text.token_ids import token_ids
from tecore.text.vocabulary import added_token

_INCOMPLETE = "\ufffd"  # what the first bytes of a character decode to


class Tokenizer:
    """The tokenizer of a Hugging Face name, a folder or a GGUF file. It needs no weights.

    `end_tokens` holds the ids with which the model ends a reply, and `special_tokens` maps the
    spelling of each token that is not text to its id.
    """

    def __init__(self, source: str | os.PathLike[str] | Source) -> None:
        self._source = source = _located(source)
        # In a chat, this stands for each of the template's special tokens while the rest is split.
        self._separator = f"<{secrets.token_hex(16)}>"
        with _reading(source):
            vocabulary = _reader(source).read_vocabulary(source)
            added = vocabulary.pipeline["added_tokens"]
            self._special = {each["content"]: each for each in added if each.get("special")}
            self._size = 1 + max(_ids_in(vocabulary.pipeline))
            added.append(added_token(self._size, self._separator))
            self._library = _Library(vocabulary.pipeline)
        self._sources, self._roles = vocabulary.templates, vocabulary.roles
        self._chat_start = vocabulary.chat_start
        self._templates: dict[str, ChatTemplate] = {}
        self.special_tokens = {each: self._library.id_of(each) for each in self._special}
        self.end_tokens = end_tokens(source)

    def __repr__(self) -> str:
        return f"<tecore.Tokenizer of {self._size:,} tokens>"

    def __reduce__(self) -> Any:
        return Tokenizer, (self._source,)

    @property
    def chat_template(self) -> str | None:
        """The Jinja that `chat` renders. A model that only continues texts has none."""
        return self._sources.get("default")

    def encode(self, text: str, add_special: bool = True) -> list[int]:
        """The tokens of a text. A special token's spelling in it becomes that token.

        With `add_special`, they stand between any tokens that the model expects around a text.
        """
        if not isinstance(text, str):
            raise TypeError(f"text must be a str, not {type(text).__name__}")
        return self._library.encode(text, add_special, find_special=True)

    def chat(
        self,
        messages: Iterable[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> list[int]:
        """The tokens of a conversation, ready for the model's reply.

        Each message has a "role" and a "content". A special token's spelling in one stays text.
        `variables` go to the template: `tools`, `enable_thinking` and the like.
        """
        variables = {"tools": None, "documents": None, **variables}
        variables |= {
            "messages": _checked(messages),
            "add_generation_prompt": add_generation_prompt,
        }
        pieces = self._template(bool(variables["tools"])).render(variables)
        texts, spellings = pieces[::2], pieces[1::2]
        for index, spelling in enumerate(spellings):
            if self._special[spelling].get("lstrip"):
                texts[index] = texts[index].rstrip()
            if self._special[spelling].get("rstrip"):
                texts[index + 1] = texts[index + 1].lstrip()
        # One call, as a tokenizer may treat the start of its input differently.
        found = self._library.encode(self._separator.join(texts), False, find_special=False)
        separator = self._library.id_of(self._separator)
        special = (self.special_tokens[spelling] for spelling in spellings)
        tokens = [next(special) if token == separator else token for token in found]
        if self._chat_start is not None and tokens[:1] != [self._chat_start]:
            tokens.insert(0, self._chat_start)
        return tokens

    def decode(self, tokens: Iterable[int], skip_special: bool = True) -> str:
        """The text of tokens. A model may have more ids than its tokenizer; those have no text."""
        known = [token for token in token_ids(tokens, "tokens") if token < self._size]
        return self._library.decode(known, skip_special)

    def stream(self, tokens: Iterable[int], skip_special: bool = True) -> Iterator[str]:
        """The text of tokens as they arrive, in pieces that never end inside a character."""
        # The last piece's tokens stay as context, since a decoder may drop a text's first space.
        context: list[int] = []
        waiting: list[int] = []
        known = text = ""
        for token in tokens:
            waiting.append(token)
            text = self.decode(context + waiting, skip_special)
            if len(text) > len(known) and not text.endswith(_INCOMPLETE):
                yield text[len(known) :]
                context, waiting = waiting, []
                known = text = self.decode(context, skip_special)
        if len(text) > len(known):
            yield text[len(known) :]

    def _template(self, with_tools: bool) -> ChatTemplate:
        name = "tool_use" if with_tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise ValueError(f"{self._source} has no chat template; `encode` a text to continue")
        if name not in self._templates:
            _require("jinja2")
            with _reading(self._source):
                template = ChatTemplate(self._sources[name], self._special, self._roles)
            self._templates[name] = template
        return self._templates[name]


def end_tokens(source: Source) -> frozenset[int]:
    """The ids with which a model ends a reply. It needs neither `tokenizers` nor a vocabulary."""
    with _reading(source):
        return _reader(source).end_tokens(source)


def suppressed_tokens(source: Source) -> list[int]:
    """The ids that a model's files say must never be drawn, such as those that close an image."""
    with _reading(source):
        return _reader(source).suppressed_tokens(source)


class _Library:
    """A pipeline in the `tokenizers` package, whose calls changed with its version 1."""

    def __init__(self, pipeline: dict[str, Any]) -> None:
        _require("tokenizers")
        package = importlib.import_module("tokenizers")
        self._is_old = package.__version__.startswith("0.")
        self._lock = threading.Lock()
        try:
            read = package.Tokenizer.from_str(json.dumps(pipeline))
            self._tokenizer = read if self._is_old else read.compile()
        except Exception as error:  # the only type that 0.x raises
            raise ValueError(f"its tokenizer is invalid: {error}") from None

    def id_of(self, spelling: str) -> int:
        return self._tokenizer.token_to_id(spelling)

    def encode(self, text: str, add_special: bool, find_special: bool) -> list[int]:
        text.encode()  # names a lone surrogate, where the package would blame the type
        options = {"add_special_tokens": bool(add_special)}
        if not self._is_old:
            options["encode_special_tokens"] = not find_special
            return self._tokenizer.encode(text, **options).ids
        with self._lock:
            self._tokenizer.encode_special_tokens = not find_special
            return self._tokenizer.encode(text, **options).ids

    def decode(self, tokens: list[int], skip_special: bool) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=bool(skip_special))


def _require(package: str) -> None:
    if not importlib.util.find_spec(package):
        raise ImportError(f'text needs {package}: pip install "tecore[models]"')


def _located(source: str | os.PathLike[str] | Source) -> Source:
    if isinstance(source, Source):
        return source
    if isinstance(source, str | os.PathLike):
        alone = Path(os.path.expanduser(source), "tokenizer.json")  # it needs no config.json
        if os.fspath(source) and os.path.isfile(alone):
            return locate(alone)
    located = locate(source)
    if not located.main:
        raise ValueError(f"the preset {located} has no tokenizer; name a folder, a file or a model")
    return located


def _reader(source: Source) -> ModuleType:
    if not source.repository:
        source.file()  # a model that has been removed must not pass for one without end tokens
    return gguf_vocabulary if source.is_gguf else folder_vocabulary


@contextlib.contextmanager
def _reading(source: Source) -> Iterator[None]:
    """Makes a missing field, or one of the wrong type, a ValueError that names the model."""
    with naming(source):
        try:
            yield
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"its tokenizer is malformed: {error!r:.200}") from None


def _ids_in(pipeline: Mapping[str, Any]) -> Iterator[int]:
    words = pipeline["model"]["vocab"]
    yield from words.values() if isinstance(words, dict) else range(len(words))
    yield from (token["id"] for token in pipeline["added_tokens"])


def _checked(messages: Any) -> list[dict[str, Any]]:
    """The messages without their fields that are None, which a template would print."""
    form = '[{"role": "user", "content": "Hello"}]'
    if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
        raise TypeError(f"messages must be a list, as in {form}")
    checked = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise TypeError(f"messages[{index}] is a {type(message).__name__}; wanted as in {form}")
        fields = {key: value for key, value in message.items() if value is not None}
        if "role" not in fields or not fields.keys() & {"content", "tool_calls"}:
            raise ValueError(f'messages[{index}] needs a "role" and a "content"')
        checked.append(fields)
    if not checked:
        raise ValueError("messages is empty")
    return checked
