"""The `tecore` command. Each subcommand is a module with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from tecore._version import __version__
from tecore.models.families import OWN_FAMILIES
from tecore.text.terminal import printable

_COMMANDS = "chat info build pack inspect cache speed bench check show tune".split()

_TAKING_A_MODEL = "chat", "build", "pack", "speed", "bench", "tune"
_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tecore", description="CPU kernels for LLM inference, compiled by Apache TVM."
    )
    parser.add_argument("--version", action="version", version=f"tecore {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"tecore.cli.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        if name in _TAKING_A_MODEL:
            command.add_argument(
                "--family",
                action="append",
                default=[],
                metavar="FILE",
                help="a Python file or module that defines a `tecore.family`; may be repeated",
            )
        command.set_defaults(run=module.run)
    parsed = parser.parse_args(arguments)
    if own := getattr(parsed, "family", None):  # through the environment, for child processes too
        os.environ[OWN_FAMILIES] = os.pathsep.join([*own, os.environ.get(OWN_FAMILIES, "")])
    try:
        return parsed.run(parsed)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # as in `tecore show ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        print(f"tecore: error: {printable(str(error)) or type(error).__name__}", file=sys.stderr)
        return 1
