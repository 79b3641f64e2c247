"""Time a whole model with random weights, in 16, 8 and 4 bits, against this machine's limits."""

from __future__ import annotations

import argparse
import json

import tecore
from tecore.api.quantize import QUANTIZE
from tecore.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model", default="smollm2-135m", help="a preset, Hugging Face name, folder or config.json"
    )
    add(
        "--quantize",
        nargs="+",
        choices=("none", *QUANTIZE),
        help="the forms to time (default: none int8 int4)",
    )
    add("--threads", type=options.threads, metavar="N")
    add("--kernels", type=options.path, metavar="FILE", help="load this library first")
    add("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    from tecore.bench import whole

    if args.kernels:
        tecore.load(args.kernels)
    if args.threads:
        tecore.set_num_threads(args.threads)
    forms = [None if each == "none" else each for each in args.quantize or ()] or whole.FORMS
    speeds = whole.measure(args.model, forms)
    print(json.dumps(speeds, indent=2) if args.json else whole.table(speeds))
    return 0
