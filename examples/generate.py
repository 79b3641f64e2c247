"""Generate text with `tecore.Decoder`, without torch.

    python examples/generate.py --prompt "What is the capital of France?" [--quantize int4]

It needs `pip install ".[examples]"`. It serves one request and always takes the likeliest
token: an example, not an engine.
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

import tecore


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


class Chat:
    """A model's tokenizer, chat template and stop tokens, from a folder or the Hub."""

    def __init__(self, name: str) -> None:
        folder = Path(name).expanduser()
        if not folder.is_dir():
            repository, _, revision = name.removeprefix("hf:").partition("@")
            wanted = ["*config.json", "tokenizer.json", "*.jinja"]
            folder = Path(
                snapshot_download(repository, revision=revision or None, allow_patterns=wanted)
            )

        def settings(file: str) -> dict[str, Any]:
            return read_json(folder / file) if (folder / file).exists() else {}

        tokenizer = Tokenizer.from_str(json.dumps(read_json(folder / "tokenizer.json")))
        # From version 1, `tokenizers` encodes only once compiled. transformers still needs 0.x.
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        own = settings("tokenizer_config.json")
        self.special = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in own.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        file = folder / "chat_template.jinja"
        self.template = file.read_text("utf-8-sig") if file.exists() else own.get("chat_template")
        if isinstance(self.template, list):
            self.template = {each["name"]: each["template"] for each in self.template}["default"]
        ends: list[Any] = [
            settings(x).get("eos_token_id") for x in ("config.json", "generation_config.json")
        ]
        ends.append(tokenizer.token_to_id(self.special.get("eos_token", "")))
        self.stop_tokens = set(np.hstack(ends).tolist())

    def encode(self, prompt: str) -> list[int]:
        """The prompt as a user's turn, or as it is for a model with no template."""
        if not self.template:
            return self.tokenizer.encode(prompt).ids
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        text = jinja.from_string(self.template).render(
            messages=[{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            strftime_now=datetime.now().strftime,
            tools=None,
            **self.special,
        )
        return self.tokenizer.encode(text, add_special_tokens=False).ids


def generate(decoder: tecore.Decoder, prompt: list[int], limit: int) -> Iterator[int]:
    sequence, tokens = decoder.sequence(), prompt
    for _ in range(limit):
        tokens = [int(decoder.extend([sequence], [tokens]).argmax())]
        yield tokens[0]


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate text with tecore.Decoder.")
    add = parser.add_argument
    default = "HuggingFaceTB/SmolLM2-135M-Instruct"
    add("--model", default=default, help="a hub name, a folder or a GGUF file")
    add("--tokenizer", help="a hub name or a folder, if it is not --model; GGUF needs it")
    add("--prompt", default="What is the capital of France?")
    add("--max-tokens", type=int, default=128, metavar="N")
    add("--quantize", choices=["int4", "int8-grouped", "int8"])
    add("--int8", dest="quantize", action="store_const", const="int8", help="--quantize int8")
    add("--kernels", metavar="FILE", help="a library from `tecore build --model`")
    args = parser.parse_args()
    if args.max_tokens < 1 or not args.prompt:
        parser.error("--max-tokens must be positive, and --prompt must not be empty")
    if any("\udc80" <= each <= "\udcff" for each in args.prompt):
        parser.error("--prompt has bytes that are not text in this locale; use UTF-8 for both")
    if args.model.lower().endswith(".gguf") and not args.tokenizer:
        parser.error("a GGUF file needs --tokenizer: the model that it was made from")

    try:
        if args.kernels:
            tecore.load(args.kernels)
        decoder = tecore.Decoder(args.model, args.quantize)
        chat = Chat(args.tokenizer or args.model)
        prompt = chat.encode(args.prompt)
    except TemplateError as error:
        raise SystemExit(f"error: the chat template: {error}") from None
    except (OSError, ValueError, tecore.LibraryError) as error:
        raise SystemExit(f"error: {error}") from None

    tokens, times = [], [time.perf_counter()]
    for token in generate(decoder, prompt, args.max_tokens):
        tokens.append(token)
        times.append(time.perf_counter())
        if token in chat.stop_tokens:
            break

    print(chat.tokenizer.decode(tokens), end="\n\n")
    print(f"prefill: {len(prompt)} tokens, {len(prompt) / (times[1] - times[0]):.1f} tokens/s")
    if steps := len(tokens) - 1:
        print(f"decode: {steps} tokens, {steps / (times[-1] - times[1]):.1f} tokens/s")


if __name__ == "__main__":
    main()
