"""Generate text with `tecore.Decoder`, without torch.

    python examples/generate.py --prompt "What is the capital of France?" [--quantize int4]

It needs `pip install ".[models]"`, and always takes the likeliest token.
"""

from __future__ import annotations

import argparse
import time

import tecore


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate text with tecore.Decoder.")
    add = parser.add_argument
    default = "HuggingFaceTB/SmolLM2-135M-Instruct"
    add("--model", default=default, help="a hub name, a folder or a GGUF file")
    add("--tokenizer", help="a hub name, a folder or a GGUF file, if it is not --model")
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

    try:
        if args.kernels:
            tecore.load(args.kernels)
        tokenizer = tecore.Tokenizer(args.tokenizer or args.model)
        if tokenizer.chat_template:
            prompt = tokenizer.chat([{"role": "user", "content": args.prompt}])
        else:
            prompt = tokenizer.encode(args.prompt)
        decoder = tecore.Decoder(args.model, args.quantize)
        stream = decoder.generate(prompt, args.max_tokens, temperature=0, stop=tokenizer.end_tokens)
    except (ImportError, OSError, ValueError, tecore.LibraryError) as error:
        raise SystemExit(f"error: {error}") from None

    tokens, times = [], [time.perf_counter()]
    for token in stream:
        tokens.append(token)
        times.append(time.perf_counter())

    print(tokenizer.decode(tokens), end="\n\n")
    if tokens:
        print(f"prefill: {len(prompt)} tokens, {len(prompt) / (times[1] - times[0]):.1f} tokens/s")
    if (steps := len(tokens) - 1) > 0:
        print(f"decode: {steps} tokens, {steps / (times[-1] - times[1]):.1f} tokens/s")


if __name__ == "__main__":
    main()
