"""Just enough of ELF64 to find a section, and to know that a file is whole, without loading it."""

from __future__ import annotations

import struct
from typing import NamedTuple

MAGIC = b"\x7fELF"
MACHINES = {62: "x86_64", 183: "aarch64"}

# Only the fields that are used: the rest is skipped as padding.
_HEADER = struct.Struct("<4x2s12xH12xQQ8xH2xHH")
_SECTION = struct.Struct("<IIQ8xQQ24x")
_SEGMENT = struct.Struct("<8xQ16xQ16x")
_64_BIT_LITTLE_ENDIAN = b"\x02\x01"
_NO_BITS = 8
_ALLOCATED = 2
_LONGEST_NAME = 64


class Section(NamedTuple):
    span: slice  # of the file
    loaded: bool  # whether it becomes part of a process


def read(data: bytes) -> tuple[str, dict[str, Section]]:
    """The architecture, and the sections by name. Raises ValueError, saying what is wrong."""
    if not data or not MAGIC.startswith(data[:4]):
        raise ValueError("it is empty" if not data else "it is not a shared library")

    def within(start: int, size: int) -> slice:
        if start + size > len(data):
            raise ValueError(
                f"it is cut off (truncated) at {len(data)} of {start + size} or more bytes"
            )
        return slice(start, start + size)

    header = _HEADER.unpack(data[within(0, _HEADER.size)])
    encoding, machine, segments_at, sections_at, segment_count, count, names_index = header
    if encoding != _64_BIT_LITTLE_ENDIAN or machine not in MACHINES:
        raise ValueError("it is a library for neither x86_64 nor aarch64")
    for segment in _SEGMENT.iter_unpack(data[within(segments_at, segment_count * _SEGMENT.size)]):
        within(*segment)
    table = list(_SECTION.iter_unpack(data[within(sections_at, count * _SECTION.size)]))
    sections = [
        Section(within(start, 0 if kind == _NO_BITS else size), bool(flags & _ALLOCATED))
        for _, kind, flags, start, size in table
    ]
    strings = data[sections[names_index].span] if names_index < count else b""
    names = (strings[at : at + _LONGEST_NAME].partition(b"\0")[0] for at, *_ in table)
    return MACHINES[machine], {
        name.decode("latin-1"): section for name, section in zip(names, sections, strict=True)
    }
