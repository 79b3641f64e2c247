"""A decoder's step and its packed weights as one file, which c/decoder.h maps and runs.

The file is int64 words (these `Head` words, a program's image, then tables), and after them the
arrays that the step reads. Arrays of zeros, such as the KV cache, are left for the reader to make.
"""

from __future__ import annotations

import bisect
import ctypes
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum, auto
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tecore.api.program.image import Image
from tecore.models.decoder import Decoder
from tecore.models.states import recurrent
from tecore.models.states.pages import BLOCK, PagedPool, PageFeed
from tecore.models.step import MAX_TOKENS
from tecore.runtime import outputs
from tecore.runtime.abi import Invocation
from tecore.runtime.library import Library
from tecore.runtime.manifest import LibraryError

MAGIC = b"tecoreM\0"
VERSION = 2  # the checksum of version 1 left out the arrays
PACKED_MODEL = outputs.Kind("a model that tecore packed", outputs.starting_with(MAGIC))
CHECKSUM_BASE = 0x9E3779B97F4A7C15  # odd, so that no change within 32 bits goes unseen
LENGTHS = "tokens", "requests", "bounds", "wanted", "logits", "moves"  # as the reader has them
_LINE = 64
_CHUNK_BYTES = 1 << 18


class Head(IntEnum):
    MAGIC = 0
    VERSION = auto()
    CHECKSUM = auto()  # of all that follows it
    WORDS = auto()
    FILE_BYTES = auto()
    ZERO_BYTES = auto()
    VOCAB_SIZE = auto()
    CONTEXT = auto()
    MOST_TOKENS = auto()  # in one step
    POSITION_STRIDE = auto()
    # Addresses of the step's inputs.
    TOKENS = auto()
    POSITIONS = auto()
    SLOTS = auto()
    STARTS = auto()
    SEQ_LENS = auto()
    # Each table begins where its word says, and ends where the next begins.
    IN_FILE = auto()  # words that hold an offset into the file
    IN_ZEROS = auto()  # and into the zeros
    KERNELS = auto()  # (word, the offset of a symbol)
    PATCHES = auto()  # (word, index into LENGTHS, factor)
    IN_LOGITS = auto()  # (word, offset into the caller's logits)
    SYMBOLS = auto()
    # Version 1's words end here.
    MOVES = auto()  # the address of the pair of rows that brings the last token to the front
    # As POSITIONS and STARTS, for the one token whose logits are wanted.
    WANTED_POSITIONS = auto()
    WANTED_STARTS = auto()
    # Addresses for a model that keeps states, or 0.
    STATE_SLOTS = auto()  # the one request's row of that table
    CHECKPOINTS = auto()  # (length, slot) for each, and for one more
    HISTORY = auto()  # the sequence's tokens, of which going back may replay some
    # The rules of `states/recurrent.py`.
    LAG = auto()
    GAP = auto()
    REACH = auto()


@dataclass
class _Region:
    """Memory that some of the step's arrays share."""

    start: int
    stop: int
    is_zero: bool = False
    offset: int = 0

    def content(self) -> np.ndarray:
        memory = (ctypes.c_uint8 * (self.stop - self.start)).from_address(self.start)
        return np.ctypeslib.as_array(memory)


def _regions(arrays: Iterable[np.ndarray]) -> list[_Region]:
    regions: list[_Region] = []
    for start, stop in sorted(map(byte_bounds, arrays)):
        if regions and start < regions[-1].stop:
            regions[-1].stop = max(regions[-1].stop, stop)
        else:
            regions.append(_Region(start, stop))
    for region in regions:
        content = region.content()
        region.is_zero = not (content[:4096].any() or content.any())
    return regions


def _lines(size: int) -> int:
    """`size` bytes, rounded up to whole cache lines."""
    return -(-size // _LINE) * _LINE


def _place(regions: Iterable[_Region], at: int) -> int:
    """Give each an offset on a cache line. Returns where the last one's lines end."""
    for region in regions:
        region.offset = at
        at += _lines(region.stop - region.start)
    return at


def _split(content: np.ndarray) -> Iterator[np.ndarray]:
    """Bytes in chunks, the last of them filled with zeros to a whole cache line."""
    for at in range(0, len(content), _CHUNK_BYTES):
        chunk = content[at : at + _CHUNK_BYTES]
        yield np.pad(chunk, (0, -len(chunk) % _LINE)) if len(chunk) % _LINE else chunk


def _checksum(chunks: Iterable[np.ndarray]) -> int:
    """Their 32-bit words as the digits of one number, modulo 2^64, which is quick in C."""
    powers = np.full(_CHUNK_BYTES // 4 + 1, CHECKSUM_BASE, np.uint64)
    powers[0] = 1
    powers, total = powers.cumprod(), 0
    for chunk in chunks:
        digits = chunk.view(np.uint32)
        value = np.dot(digits[::-1].astype(np.uint64), powers[: len(digits)])
        total = (total * int(powers[len(digits)]) + int(value)) % (1 << 64)
    return total


def _chunks(
    image: Image, facts: dict[Head, int], inputs: dict[Head, np.ndarray]
) -> list[np.ndarray]:
    first = len(Head)
    words, arrays = [0] * first + image.words, {first + at: a for at, a in image.arrays.items()}
    logits = [first + at for at, name, factor in image.patches if name == "logits" and not factor]
    addresses = {at: arrays.pop(at).ctypes.data for at in logits}
    arrays.update({int(word): array for word, array in inputs.items()})
    regions = _regions(arrays.values())
    starts = [region.start for region in regions]
    homes = {at: regions[bisect.bisect(starts, a.ctypes.data) - 1] for at, a in arrays.items()}

    symbols = {first + at + Invocation.FUNCTION: k.record.symbol for at, k in image.kernels.items()}
    text = "".join(f"{symbol}\0" for symbol in dict.fromkeys(["", *symbols.values()])).encode()
    links = [first + at for at in image.links]
    tables: dict[Head, list[Any]] = {
        Head.IN_FILE: [*links, *(at for at, home in homes.items() if not home.is_zero)],
        Head.IN_ZEROS: [at for at, home in homes.items() if home.is_zero],
        Head.KERNELS: [
            (at, text.index(f"\0{name}\0".encode()) + 1) for at, name in symbols.items()
        ],
        Head.PATCHES: [(first + at, LENGTHS.index(n), f) for at, n, f in image.patches if f],
        Head.IN_LOGITS: [(at, each - min(addresses.values())) for at, each in addresses.items()],
        Head.SYMBOLS: np.frombuffer(text + bytes(-len(text) % 8), np.int64).tolist(),
    }
    for word, table in tables.items():
        words[word] = len(words)
        words += np.array(table, np.int64).ravel().tolist()

    stored = [region for region in regions if not region.is_zero]
    words[Head.WORDS], words[Head.FILE_BYTES] = len(words), _place(stored, _lines(8 * len(words)))
    words[Head.ZERO_BYTES] = _place((region for region in regions if region.is_zero), 0)
    for at in links:
        words[at] = 8 * (first + words[at])
    for at, home in homes.items():
        words[at] = home.offset + arrays[at].ctypes.data - home.start
    words[Head.MAGIC], words[Head.VERSION] = int.from_bytes(MAGIC, "little"), VERSION
    for word, value in facts.items():
        words[word] = value

    contents = np.array(words, np.int64).view(np.uint8), *(region.content() for region in stored)
    first_chunk, *others = (chunk for content in contents for chunk in _split(content))
    covered = first_chunk[8 * (Head.CHECKSUM + 1) :]
    first_chunk.view(np.uint64)[Head.CHECKSUM] = _checksum([covered, *others])
    return [first_chunk, *others]


def write(path: Path, decoder: Decoder, library: Library, context: int) -> None:
    """`decoder` must be unused, and made after `library` was loaded."""
    if decoder._network.head is None:
        raise ValueError("this checkpoint has no head, and so no logits to give")
    if 0 < (most := decoder._network.long_after) < context:
        raise ValueError(f"context is {context}; this model turns its keys anew after {most}")
    blocks = -(-context // BLOCK)
    for pool in decoder._store.pools:
        if isinstance(pool, PagedPool) and pool.capacity < blocks:
            pool.grow(blocks)
    step = decoder._new_step(context)
    # The one sequence lies in each pool's first blocks, in order, so one array has all its slots.
    feeds = [each for each in step.feeds.values() if isinstance(each, PageFeed)]
    slots = np.zeros(MAX_TOKENS, np.int64)
    for feed in feeds:
        feed.table[0] = np.arange(blocks)
    image = Image(step.program.calls)
    for at, array in image.arrays.items():
        if any(np.may_share_memory(array, feed.slots) for feed in feeds):
            image.arrays[at] = slots
    held = {record.symbol for record in library._manifest.kernels}
    for call in step.program.calls:
        if call.kernel is None or call.kernel.record.symbol not in held:
            name = call.kernel.record.spec.name if call.kernel else "a kernel without oneDNN"
            raise LibraryError(f"{library.path} lacks {name}; build it for this model and options")
    facts = {
        Head.VOCAB_SIZE: decoder.vocab_size,
        Head.CONTEXT: context,
        Head.MOST_TOKENS: MAX_TOKENS,
        Head.POSITION_STRIDE: step.variants,
        Head.LAG: recurrent.LAG,
        Head.GAP: recurrent.GAP,
        Head.REACH: recurrent.REACH,
    }
    inputs: dict[Head, np.ndarray] = {
        Head.TOKENS: step.tokens,
        Head.POSITIONS: step.positions,
        Head.SLOTS: slots,
        Head.STARTS: step.starts,
        Head.SEQ_LENS: step.lengths,
        Head.MOVES: step.moves,
        Head.WANTED_POSITIONS: step.wanted_positions,
        Head.WANTED_STARTS: step.wanted_starts,
    }
    for each in step.feeds.values():
        if isinstance(each, recurrent.SlotFeed):
            inputs[Head.STATE_SLOTS] = each.slots
            inputs[Head.CHECKPOINTS] = np.zeros((recurrent.MAX_CHECKPOINTS + 1, 2), np.int64)
            inputs[Head.HISTORY] = np.zeros(context, np.int32)
    outputs.write(path, PACKED_MODEL, _chunks(image, facts, inputs))
