"""A vocabulary from a GGUF file's metadata, which gives the tokens that llama.cpp gives."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from tecore.models.checkpoints.gguf_file import gguf_parts
from tecore.models.checkpoints.gguf_reader import read_gguf
from tecore.models.fields import Fields
from tecore.models.sources import Source
from tecore.text.splitting import SPLITTINGS, Splitting
from tecore.text.vocabulary import SPACE, Vocabulary, added_token, replacing, sentencepiece_decoder

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# A file names one end token, or a few. The others that its model uses are known by their spelling.
_END_SPELLINGS = frozenset(
    "<|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|end|> <|return|> <|call|> <|endoftext|> "
    "<|end_of_text|> <end_of_turn> <eos> <turn|> <|tool_response> <｜end▁of▁sentence｜>".split()
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


class _Tokens:
    """The `tokenizer.ggml.*` keys."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.model = self.required("model")
        listed = enumerate(self.required("tokens"))
        self.spellings: list[str] = [spelling or f"[EMPTY_{token}]" for token, spelling in listed]

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        return {spelling: token for token, spelling in enumerate(self.spellings)}

    @functools.cached_property
    def kinds(self) -> list[int]:
        kinds = self.get("token_type") or [_NORMAL] * len(self.spellings)
        for spelling in _END_SPELLINGS & self.ids.keys():
            kinds[self.ids[spelling]] = _CONTROL
        return kinds

    def get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)

    def required(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise ValueError(f"it has no tokenizer.ggml.{key}")
        return value

    def named(self, role: str) -> int | None:
        usual = _SENTENCEPIECE_IDS.get(role) if self.model == "llama" else None
        token = self.get(f"{role}_token_id", usual)
        return token if token is not None and 0 <= token < len(self.spellings) else None

    def ordinary(self) -> set[str]:
        """The spellings that merging may make."""
        pairs = zip(self.spellings, self.kinds, strict=True)
        return {spelling for spelling, kind in pairs if kind not in (_UNKNOWN, _CONTROL)}


def read_vocabulary(source: Source) -> Vocabulary:
    metadata = _metadata(source)
    tokens = _Tokens(metadata)
    if len(tokens.ids) < len(tokens.spellings):
        raise ValueError("tokenizer.ggml.tokens holds a token twice")
    if tokens.model == "gpt2":
        splitting = _splitting(tokens.get("pre"))
        pipeline = _byte_level(tokens, splitting)
        adds_first = tokens.get("add_bos_token", splitting.adds_first)
    elif tokens.model == "llama":
        pipeline = _sentencepiece(tokens, _scored_merges(tokens), tokens.get("add_space_prefix", 1))
        adds_first = tokens.get("add_bos_token", True)
    elif tokens.model == "gemma4":
        pipeline = _sentencepiece(tokens, _listed_merges(tokens), prefixed=False)
        adds_first = True  # the first files said otherwise, wrongly
    else:
        raise ValueError(
            f"tokenizer.ggml.model is {tokens.model!r:.60}; wanted 'gpt2', 'llama' or 'gemma4'"
        )
    first = tokens.named("bos") if adds_first else None
    last = tokens.named("eos") if tokens.get("add_eos_token") else None
    pipeline["post_processor"] = _between(first, last, tokens)
    pipeline["added_tokens"] = _added_tokens(tokens, metadata.get("general.name", ""))
    roles = {
        f"{name}_token": tokens.spellings[token]
        for role, name in _ROLES.items()
        if (token := tokens.named(role)) is not None
    }
    prefix = "tokenizer.chat_template"
    templates = {
        key[len(prefix) + 1 :] or "default": metadata[key]
        for key in metadata
        if key == prefix or key.startswith(f"{prefix}.")
    }
    return Vocabulary({"version": "1.0", **pipeline}, templates, roles, first)


def end_tokens(source: Source) -> frozenset[int]:
    metadata = _metadata(source)
    if "tokenizer.ggml.tokens" not in metadata:
        return frozenset()
    tokens = _Tokens(metadata)
    spellings = _END_SPELLINGS.intersection(tokens.spellings)
    if "<|return|>" in spellings:  # in gpt-oss, a reply goes on after the <|end|> of its reasoning
        spellings -= {"<|end|>"}
    found = {tokens.named(role) for role in ("eos", "eot", "eom")}
    found |= {tokens.spellings.index(spelling) for spelling in spellings}
    found |= set(tokens.get("eos_token_ids", ()))  # as Ollama lists them
    return frozenset(token for token in found if token is not None)


def suppressed_tokens(source: Source) -> list[int]:
    key = "tokenizer.ggml.suppress_tokens"
    return Fields({key: _metadata(source).get(key)}).integers(key)


def _metadata(source: Source) -> Mapping[str, Any]:
    """Of a split model, only the first part has it."""
    return read_gguf(next(gguf_parts(source))).metadata


def _splitting(name: str | None) -> Splitting:
    if name not in SPLITTINGS:
        raise ValueError(
            f"tokenizer.ggml.pre is {name!r:.60}, so tecore does not know how it splits words. "
            f"Use the tokenizer of the model that it was made from. Known: {', '.join(SPLITTINGS)}"
        )
    return SPLITTINGS[name]


def _byte_level(tokens: _Tokens, splitting: Splitting) -> dict[str, Any]:
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    model = {"type": "BPE", "vocab": tokens.ids, "merges": _listed_merges(tokens)}
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTES]},
        "model": {**model, "ignore_merges": splitting.whole_words},
        "decoder": _BYTES,
    }


def _sentencepiece(tokens: _Tokens, merges: list[Any], prefixed: bool) -> dict[str, Any]:
    normalizers = [replacing(" ", SPACE)]
    if prefixed:
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
    model = {"type": "BPE", "vocab": tokens.ids, "merges": merges, "byte_fallback": True}
    if (unknown := tokens.named("unknown")) is not None:
        model["unk_token"] = tokens.spellings[unknown]
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": model,
        "decoder": sentencepiece_decoder(prefixed),
    }


def _listed_merges(tokens: _Tokens) -> list[str]:
    known = tokens.ordinary()
    return [merge for merge in tokens.required("merges") if merge.replace(" ", "") in known]


def _scored_merges(tokens: _Tokens) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that make a token, the best-scored token first."""
    known, scores = tokens.ordinary(), tokens.required("scores")
    return [
        (word[:cut], word[cut:])
        for word in sorted(known, key=lambda word: (-scores[tokens.ids[word]], tokens.ids[word]))
        for cut in range(len(word) - 1, 0, -1)
        if word[:cut] in known and word[cut:] in known
    ]


def _added_tokens(tokens: _Tokens, model_name: str) -> list[dict[str, Any]]:
    # GGUF has no place to say that Phi-3's markers swallow the white space after them.
    is_phi3 = "phi3" in model_name.lower().replace("phi-", "phi")
    return [
        added_token(
            token,
            spelling,
            special=kind != _USER_DEFINED,
            rstrip=is_phi3 and spelling not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, (spelling, kind) in enumerate(zip(tokens.spellings, tokens.kinds, strict=True))
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]


def _between(first: int | None, last: int | None, tokens: _Tokens) -> dict[str, Any]:
    """The post-processor that puts a text between those tokens."""
    ends = {name: id_ for name, id_ in (("first", first), ("last", last)) if id_ is not None}
    before, after = (
        [{"SpecialToken": {"id": name, "type_id": 0}}] if name in ends else []
        for name in ("first", "last")
    )
    text, other = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [*before, text, *after],
        "pair": [text, other],
        "special_tokens": {
            name: {"id": name, "ids": [token], "tokens": [tokens.spellings[token]]}
            for name, token in ends.items()
        },
    }
