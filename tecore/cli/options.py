"""Types of option that the commands share."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from pathlib import Path

from tecore.catalog.case import LIMITS
from tecore.runtime import outputs


def up_to(limit: int) -> Callable[[str], int]:
    def size(text: str) -> int:
        if not text.isdecimal() or len(text) > 20 or not 1 <= int(text) <= limit:
            message = f"{text!r:.40} is not a positive whole number up to {limit}"
            raise argparse.ArgumentTypeError(message)
        return int(text)

    return size


def size(name: str) -> Callable[[str], int]:
    return up_to(LIMITS[name])


def threads(text: str) -> int:
    return up_to(1 << 20)(text)  # the runtime has the real limit


def path(text: str) -> Path:
    """A shell leaves the ~ of --output=~/k.so as it is."""
    return Path(os.path.expanduser(text))


def output(kind: outputs.Kind) -> Callable[[str], Path]:
    """A file to write, checked now so that a slip does not cost a whole run."""

    def checked(text: str) -> Path:
        try:
            outputs.check(text, kind)
        except (OSError, ValueError) as error:
            raise argparse.ArgumentTypeError(f"{error!s:.400}") from None
        return path(text)

    return checked
