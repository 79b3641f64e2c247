"""Just enough of ELF64 to find a section, and to know that a file is whole, without loading it."""

from __future__ import annotations

import struct

MAGIC = b"\x7fELF"

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_NO_BITS = 8
MACHINES = {62: "x86_64", 183: "aarch64"}


def read(data: bytes) -> tuple[str, dict[str, slice]]:
    """The architecture, and where each section lies. Raises ValueError, saying what is wrong."""
    if not data or not MAGIC.startswith(data[:4]):
        raise ValueError("it is empty" if not data else "it is not a shared library")

    def within(start: int, size: int) -> slice:
        if start + size > len(data):
            raise ValueError(
                f"it is cut off (truncated) at {len(data)} of {start + size} or more bytes"
            )
        return slice(start, start + size)

    header = _HEADER.unpack(data[within(0, _HEADER.size)])
    identity, _, machine, _, _, segments_at, sections_at, _, _, _, segments, _, count, names = (
        header
    )
    if identity[4:6] != b"\x02\x01" or machine not in MACHINES:
        raise ValueError("it is a library for neither x86_64 nor aarch64")
    for segment in _SEGMENT.iter_unpack(data[within(segments_at, segments * _SEGMENT.size)]):
        within(segment[2], segment[5])
    table = list(_SECTION.iter_unpack(data[within(sections_at, count * _SECTION.size)]))
    spans = [within(row[4], 0 if row[1] == _NO_BITS else row[5]) for row in table]
    strings = data[spans[names]] if names < count else b""
    titles = [strings[row[0] : row[0] + 64].partition(b"\0")[0].decode("latin-1") for row in table]
    return MACHINES[machine], dict(zip(titles, spans, strict=True))
