"""Pack a model for a library, as one file that C runs through the library's header."""

from __future__ import annotations

import argparse

from tecore.cli import options, text
from tecore.export import foreign, packed_model

_MAX_CONTEXT = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("library", type=options.path, help="from `tecore build --model`, for any target")
    add("model", help="a Hugging Face name, a folder of safetensors or a GGUF file")
    add("--quantize", metavar="Q", help="int4, int8-grouped or int8, for a float model")
    add("--kv-dtype", default="auto", metavar="D", help="default: auto")
    add(
        "--context",
        type=options.up_to(_MAX_CONTEXT),
        default=4096,
        metavar="N",
        help="the most tokens in a sequence (default: 4096)",
    )
    file = options.output(packed_model.PACKED_MODEL)
    add("-o", "--output", type=file, required=True, metavar="FILE")


def run(args: argparse.Namespace) -> int:
    from tecore.models.decoder import Decoder

    library = foreign.load_for_packing(args.library)
    decoder = Decoder(args.model, args.quantize, args.kv_dtype)
    packed_model.write(args.output, decoder, library, args.context)
    size = text.size(args.output.stat().st_size)
    print(f"Wrote {args.output}: {size} for {library.target}, up to {args.context:,} tokens")
    return 0
