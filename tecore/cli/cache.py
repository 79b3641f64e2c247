"""List or clear the cache of compiled kernels."""

from __future__ import annotations

import argparse

from tecore.cli import text
from tecore.runtime import cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=("list", "clear"),
        default="list",
        help="`clear` removes only files that tecore wrote (default: list)",
    )


def run(args: argparse.Namespace) -> int:
    entries = cache.entries()
    held = f"{text.counted(len(entries), 'file')}, {text.size(sum(entries.values()))}"
    if args.action == "clear":
        cache.clear()
        print(f"Removed {held}, from {cache.root()}")
        return 0
    if entries:
        rows = [(path.parent.name, path.name, text.size(size)) for path, size in entries.items()]
        print(text.table(rows))
    print(f"{held}, in {cache.root()}")
    return 0
