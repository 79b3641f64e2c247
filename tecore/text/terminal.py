"""Writing text that came from a model or its files."""

from __future__ import annotations

# A terminal obeys these, so they are shown as escapes. A carriage return could hide a line.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_CONTROLS |= {ord("\n"): "\n", ord("\t"): "\t", ord("\r"): ""}


def printable(text: str) -> str:
    return text.translate(_CONTROLS)
