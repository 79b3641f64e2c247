"""A vocabulary from the files of a Hugging Face folder."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from tecore.models.fields import Fields
from tecore.models.sources import Source, read_json
from tecore.text.vocabulary import SPACE, Vocabulary, added_token, sentencepiece_decoder

MAX_TOKENIZER_BYTES = 256 << 20

# DeepSeek and others leave such markers of turns unflagged. Their GGUF files flag them.
_MARKER = re.compile(r"<[|｜].+[|｜]>")


def read_vocabulary(source: Source) -> Vocabulary:
    pipeline, settings = _pipeline(source), _settings(source, "tokenizer_config.json")
    roles = _roles(source, settings)
    added = {each["content"]: each for each in pipeline.get("added_tokens") or ()}
    added |= {each["content"]: each for each in _listed_tokens(settings)}
    known = pipeline["model"]["vocab"]
    for content in roles.values():
        if content not in added and content in known:
            added[content] = added_token(known[content], content, special=True)
    for content, token in added.items():
        if content in roles.values() or _MARKER.fullmatch(content):
            token["special"] = True
    pipeline["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])
    pipeline["truncation"] = pipeline["padding"] = None  # left over from training
    is_llamas = str(settings.get("tokenizer_class")).removesuffix("Fast") == "LlamaTokenizer"
    is_llamas = is_llamas and _settings(source, "config.json").get("model_type") != "phi3"
    if is_llamas and pipeline["model"].get("byte_fallback"):
        pipeline |= _llamas_spaces(settings)
    return Vocabulary(pipeline, _templates(source, settings), roles)


def end_tokens(source: Source) -> frozenset[int]:
    config, settings = _settings(source, "config.json"), _settings(source, "tokenizer_config.json")
    holders = _generation(source), Fields(config), Fields(config).section("text_config")
    holder = next((each for each in holders if "eos_token_id" in each), holders[0])
    found = set(holder.integers("eos_token_id"))
    # A model that was tuned for chat often names its new end token only here.
    if spelling := _roles(source, settings).get("eos_token"):
        tokens = _listed_tokens(settings)
        if not tokens and source.find("tokenizer.json"):
            tokens = _pipeline(source).get("added_tokens") or []
        found |= {each["id"] for each in tokens if each["content"] == spelling}
    return frozenset(found)


def suppressed_tokens(source: Source) -> list[int]:
    return _generation(source).integers("suppress_tokens")


def _generation(source: Source) -> Fields:
    return Fields(_settings(source, "generation_config.json"), "generation_config.json: ")


def _llamas_spaces(settings: dict[str, Any]) -> dict[str, Any]:
    """For Llama 2 and Mistral, transformers lets the settings say where a space is put in front."""
    prefixed = settings.get("add_prefix_space") is not False
    scheme = ("always" if settings.get("legacy") else "first") if prefixed else "never"
    spaces = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
    return {"normalizer": None, "pre_tokenizer": spaces, "decoder": sentencepiece_decoder(prefixed)}


def _settings(source: Source, name: str) -> dict[str, Any]:
    if not (path := source.find(name)):
        return {}
    return read_json(path) if name == "config.json" else _read_exactly(path)


def _pipeline(source: Source) -> dict[str, Any]:
    return _read_exactly(source.file("tokenizer.json"))


def _read_exactly(path: Path) -> dict[str, Any]:
    """Unlike in a config, a stray byte here would change a token or a template."""
    if path.stat().st_size > MAX_TOKENIZER_BYTES:
        raise ValueError(f"{path}: over the limit of {MAX_TOKENIZER_BYTES >> 20} MiB")
    try:
        return json.loads(path.read_bytes())
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{path}: not valid JSON: {error}") from None


def _listed_tokens(settings: dict[str, Any]) -> list[dict[str, Any]]:
    listed = settings.get("added_tokens_decoder") or {}
    return [added_token(int(token_id), **fields) for token_id, fields in listed.items()]


def _roles(source: Source, settings: dict[str, Any]) -> dict[str, str]:
    if "added_tokens_decoder" not in settings:  # an older folder
        settings = settings | _settings(source, "special_tokens_map.json")
    extra = settings.get("extra_special_tokens")
    named = settings | (extra if isinstance(extra, dict) else {})
    return {
        role: token["content"] if isinstance(token, dict) else token
        for role, token in named.items()
        if role.endswith("_token") and isinstance(token, str | dict)
    }


def _templates(source: Source, settings: dict[str, Any]) -> dict[str, str]:
    if path := source.find("chat_template.jinja"):
        try:
            return {"default": path.read_text("utf-8-sig")}
        except UnicodeDecodeError as error:
            raise ValueError(f"{path}: not UTF-8: {error}") from None
    given = settings.get("chat_template")
    given = given or _settings(source, "chat_template.json").get("chat_template")
    if isinstance(given, list):
        return {each["name"]: each["template"] for each in given}
    return {"default": given} if given else {}
