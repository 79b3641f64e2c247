"""Talk to a model, or print its answer to --prompt or to standard input."""

from __future__ import annotations

import argparse
import contextlib
import io
import sys
import time
from collections.abc import Iterator
from typing import Any

import tecore
from tecore.api.quantize import QUANTIZE
from tecore.cli import options
from tecore.runtime.progress import say
from tecore.text.prefixes import common_length
from tecore.text.sampler import Sampler
from tecore.text.terminal import printable

MAX_INPUT_BYTES = 16 << 20
_SAMPLING = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a GGUF file, a folder, org/name, or org/name:Q4_K_M")
    add("--prompt", metavar="TEXT", help="answer this and exit")
    add("--system", metavar="TEXT", help="the system message")
    add("--max-tokens", type=options.up_to(1 << 30), default=8192, metavar="N", help="of a reply")
    add("--temperature", type=float, default=0.7, metavar="T", help="0 takes the likeliest token")
    add("--top-k", type=int, metavar="K")
    add("--top-p", type=float, metavar="P")
    add("--min-p", type=float, metavar="P")
    add("--repetition-penalty", type=float, metavar="R")
    add("--seed", type=int, metavar="N")
    add("--draft", metavar="SOURCE", help="a smaller model with the same tokenizer")
    add("--adapter", metavar="SOURCE", help="a LoRA adapter, from PEFT or GGUF")
    add("--quantize", choices=QUANTIZE, help="for a model that is stored as floats")
    add("--threads", type=options.threads, metavar="N")
    add("--kernels", type=options.path, metavar="FILE", help="load this library first")


def run(args: argparse.Namespace) -> int:
    Sampler(*(getattr(args, name) for name in _SAMPLING))  # a slip should not cost a loading
    prompt = args.prompt
    if prompt is None and not (sys.stdin and sys.stdin.isatty()):
        prompt = _piped()
    if prompt is not None and not prompt.strip():
        raise ValueError("the prompt is empty")
    for text in prompt, args.system:
        _check_text(text or "")
    if args.kernels:
        tecore.load(args.kernels)
    if args.threads:
        tecore.set_num_threads(args.threads)
    conversation = _Conversation(args)
    if prompt is None:
        _converse(conversation)
    else:
        conversation.answer(prompt)
    return 0


class _Conversation:
    def __init__(self, args: argparse.Namespace) -> None:
        self._tokenizer = tecore.Tokenizer(args.source)
        if not self._tokenizer.chat_template:
            if args.system:
                raise ValueError(f"{args.source} has no chat template, so it takes no --system")
            say("tecore: this model has no chat template, so it continues each text by itself")
        self._decoder = tecore.Decoder(args.source, args.quantize, adapter=args.adapter)
        self._sequence = self._decoder.sequence()
        self._messages = [{"role": "system", "content": args.system}] if args.system else []
        self._options: dict[str, Any] = {name: getattr(args, name) for name in _SAMPLING}
        self._options["max_tokens"] = args.max_tokens
        self._options["draft"] = tecore.Decoder(args.draft) if args.draft else True

    def answer(self, text: str) -> None:
        """Print the reply. What was printed before any interruption joins the conversation."""
        tokenizer, asked = self._tokenizer, {"role": "user", "content": text}
        if tokenizer.chat_template:
            prompt = tokenizer.chat([*self._messages, asked])
        else:
            prompt = tokenizer.encode(text)
        unread = max(1, len(prompt) - common_length(prompt, self._sequence.tokens))
        reply: list[int] = []
        times = [time.perf_counter()]

        def timed() -> Iterator[int]:
            for token in self._decoder.generate(prompt, sequence=self._sequence, **self._options):
                times.append(time.perf_counter())
                reply.append(token)
                yield token

        try:
            for piece in tokenizer.stream(timed(), skip_special=False):
                _write(piece)
        finally:
            _write("\n")
            if reply:
                self._messages += asked, {"role": "assistant", "content": self._answer_in(reply)}
                say(_speeds(unread, times))
        if len(reply) == self._options["max_tokens"]:
            say("tecore: the reply was cut off by --max-tokens")

    def _answer_in(self, reply: list[int]) -> str:
        """What follows the last special token. Before that is reasoning, which templates drop."""
        special = set(self._tokenizer.special_tokens.values())
        start = max((at + 1 for at, token in enumerate(reply) if token in special), default=0)
        return self._tokenizer.decode(reply[start:]) or self._tokenizer.decode(reply)


def _converse(conversation: _Conversation) -> None:
    with contextlib.suppress(ImportError):
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one message
    say("Ctrl-C stops a reply, and Ctrl-D ends the chat.")
    while True:
        try:
            if (text := _typed()).strip():
                _check_text(text)
                conversation.answer(text)
        except EOFError:
            say("")
            return
        except KeyboardInterrupt:
            say("")
        except (MemoryError, ValueError) as error:
            say(f"tecore: error: {printable(str(error)) or type(error).__name__}")


def _typed() -> str:
    if sys.stdout.isatty():
        return input("> ")
    print("> ", end="", file=sys.stderr, flush=True)  # standard output holds only the replies
    return input()


def _piped() -> str:
    data = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1) if sys.stdin else b""
    if len(data) > MAX_INPUT_BYTES:
        raise ValueError(f"standard input is over the limit of {MAX_INPUT_BYTES >> 20} MiB")
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read().rstrip("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"standard input is not UTF-8: {error}") from None


def _check_text(text: str) -> None:
    if any("\udc80" <= each <= "\udcff" for each in text):
        raise ValueError("the message has bytes that are not text in this locale; use UTF-8")


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "replace").decode(encoding), end="", flush=True)


def _speeds(unread: int, times: list[float]) -> str:
    """`times` holds the start, and then the arrival of each token."""
    line = f"[prompt: {unread} tokens, {unread / (times[1] - times[0]):.1f} tokens/s"
    if steps := len(times) - 2:
        line += f"; reply: {steps + 1} tokens, {steps / (times[-1] - times[1]):.1f} tokens/s"
    return f"{line}]"
