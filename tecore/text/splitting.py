"""How each `tokenizer.ggml.pre` cuts a text into words, before their bytes are merged."""

from __future__ import annotations

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is a token is taken without merging
    adds_first: bool = False  # unless the file says otherwise, a text opens with the first token


_ENDING = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _by_letters(number: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDING}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_DEEPSEEK_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_LEFT_OUT = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab6d"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001df96"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    r"\s?[[\p{Lu}\p{Ll}\p{Lt}" + f"\u0295]&&[^{_DEEPSEEK_LEFT_OUT}]]+",
    r"\s?" + "[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_ASIAN,
    r"\p{N}+",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, _DIGIT)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_FALCON = (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9][0-9][0-9]")
_SEED = rf"{_ENDING}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"
_LLAMA3 = (_by_letters(_THREE_DIGITS),)

_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo gigachat a.x-4.0 mellum exaone4 trillion granite-docling": Splitting(
        (_GPT2,)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitting(
        (_DIGIT, _GPT2)
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": Splitting(
        _LLAMA3, whole_words=True, adds_first=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Splitting(_LLAMA3),
    "glm4 glm5": Splitting(_LLAMA3, whole_words=True),
    "minicpm5": Splitting((_THREE_DIGITS, _by_letters(r"\p{N}+")), whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open megrez kormo f2llmv2": Splitting(
        (_by_letters(_DIGIT),)
    ),
    "qwen35": Splitting((_by_letters(_DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": Splitting((_by_case(_DIGIT),), whole_words=True, adds_first=True),
    "gpt-4o llama4 kanana2 minimax-m2": Splitting((_by_case(_THREE_DIGITS, f"{_ENDING}?"),)),
    "deepseek-llm": Splitting(_DEEPSEEK_LLM),
    "deepseek-coder": Splitting(_DEEPSEEK_CODER),
    "deepseek-v3 hunyuan-dense joyai-llm": Splitting(_DEEPSEEK_V3),
    "falcon": Splitting(_FALCON),
    "seed-coder": Splitting((_SEED,)),
}
SPLITTINGS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
