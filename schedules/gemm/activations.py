"""Rows of activations for grouped weights: int8, with a scale for each `Format.activation_span`.

They lie as [slice of K][block of an instruction's rows][chunk][codes, then words], so a tile finds
all its rows at fixed distances. The codes are [step][row][depth]. The words are [word][row]: the
chunk's scale; what each of its integer sums starts from; and for weights with an offset, the sum of
each span. Where a block of chunks is scaled in integers, those sums are written as two digits of
int8, which the last words of its first chunks hold, step after step.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from tecore import ir
from tecore.formats.format import CHUNK, Format
from tecore.intrinsics import Instruction, VectorUnit
from tecore.intrinsics.portable import ROUNDER, cast, multiply_add, pieces, uint32
from tecore.ir import Expr, Pointer

ROUNDER_BITS = 0x4B400000  # adding an integer below 2^22 to these bits adds it to the float
SLICE = 16  # chunks
BASE = 128  # of the two digits of a span's sum
_BOUNDED = 16  # activations, each half of which keeps to `Format.activation_bound`
_SMALLEST_SCALE = 2.0**-126  # its reciprocal is still finite


def centre_of(form: Format) -> int:
    """The zero point that 16-bit sums can leave out as they go, and so hold more products."""
    return form.zero if form.activation_span > CHUNK and isinstance(form.zero, int) else 0


@dataclass(frozen=True)
class Activations:
    unit: VectorUnit
    instruction: Instruction
    format: Format

    @property
    def shift(self) -> int:
        """What is taken from each level, where the instruction could not hold it otherwise."""
        signed = self.instruction.b_dtype == "int8"
        return 128 if signed and self.format.largest_level > 127 else 0

    @property
    def scales_integers(self) -> bool:
        """Whether the weights' small integer scales are applied to the integer sums."""
        if self.format.activation_span == CHUNK or self.instruction.add_scaled is None:
            return False
        return 127 * self._reach * self.format.span <= self.instruction.scalable

    @property
    def _reach(self) -> int:
        """The largest magnitude of a level, once the sums' start has taken its centre off."""
        centre = centre_of(self.format)
        return max(centre, self.format.largest_level - centre)

    @property
    def digit_steps(self) -> int:
        """The steps of the instruction that take one digit of each sum in a block."""
        if not (self.scales_integers and self.format.has_offset):
            return 0
        return self.format.activation_span // self.format.span // self.instruction.depth

    @property
    def run(self) -> int:
        """The consecutive weights whose products one accumulator can hold."""
        most = self.instruction.exact_depth(self._reach)
        if self.format.activation_bound:
            most = max(most, _BOUNDED)
        return min(1 << most.bit_length() - 1, self.format.span)

    @property
    def has_starts(self) -> bool:
        """Even zeros are loaded, where clearing a register would take a pipe."""
        return not self.scales_integers or self.format.zero != 0 or not self.unit.copies_freely

    @property
    def chunk_bytes(self) -> int:
        """For one row."""
        return self._code_bytes + 4 * self._copies * self._word_count

    @property
    def slice_bytes(self) -> int:
        """For one row."""
        return SLICE * self.chunk_bytes

    def chunk_at(self, chunk: Expr, slice_stride: Expr) -> Expr:
        """A chunk's distance from the first of its block of rows."""
        within = (chunk & SLICE - 1) * (self.instruction.rows * self.chunk_bytes)
        return (chunk >> SLICE.bit_length() - 1) * slice_stride + within

    @property
    def _part(self) -> int:
        """The activations that each start or sum stands for."""
        return self.run if self.scales_integers and self.has_starts else self.format.span

    @property
    def _starts_in_halves(self) -> bool:
        return self.scales_integers and self.has_starts and self.instruction.in_halves

    @property
    def _parts(self) -> int:
        return CHUNK // self._part

    @property
    def _word_count(self) -> int:
        totals = 1 if self.digit_steps else self._parts * self.format.has_offset
        return 1 + self._parts * self.has_starts + totals

    @property
    def _copies(self) -> int:
        """Of each word: a register full, where a broadcast would cost more than a load."""
        return 1 if self.unit.copies_freely else self.unit.lanes // self.instruction.rows

    @property
    def _code_bytes(self) -> int:
        return CHUNK * ir.ITEM_BYTES[self.instruction.a_dtype]

    def step(self, chunk: Pointer, k: int) -> Expr:
        """The instruction's operand at weight `k`, which is loaded where it is used."""
        codes, size = chunk.view(self.instruction.a_dtype), self._load_lanes
        load, within = divmod(k // self.instruction.depth, self.instruction.a_lanes)
        return self._operand(codes + load * size, within)

    def digits(self, first: Pointer, step: int) -> Expr:
        """The same for a block's sums, given its first chunk: their high digits, then the low."""
        load, within = divmod(step, self.instruction.a_lanes)
        return self._operand(self._digits(first, load), within)

    @property
    def _load_lanes(self) -> int:
        """An instruction that can pick a lane shares one load among several steps."""
        return self.instruction.a_lanes * self.instruction.rows * self.instruction.depth

    def _operand(self, start: Pointer, within: int) -> Expr:
        lanes = self.instruction.rows * self.instruction.depth
        loaded = tirx.BufferLoad(start.declare(), start.lanes(0, self._load_lanes))
        return ir.pick(loaded, range(within * lanes, (within + 1) * lanes))

    def scale(self, chunk: Pointer) -> Expr:
        return self._spread(self._words(chunk, 0, "float32"))

    def start(self, chunk: Pointer, k: int) -> Expr:
        """What the integer sums start from at weight `k`: minus the zero point's share, and the
        rounder too if they are to be read as floats."""
        return self._spread(self._words(chunk, 1 + k // self._part, "int32"))

    def total(self, chunk: Pointer, k: int) -> Expr:
        """The sum of a span's activations, for weights with an offset."""
        word = 1 + self._parts * self.has_starts + k // self._part
        return self._spread(self._words(chunk, word, "float32"))

    def _digits(self, first: Pointer, load: int) -> Pointer:
        chunk = first + load * self.instruction.rows * self.chunk_bytes
        return self._words(chunk, self._word_count - 1, "int8")

    def _words(self, chunk: Pointer, word: int, dtype: str) -> Pointer:
        before = self._code_bytes + 4 * self._copies * word
        return (chunk + self.instruction.rows * before).view(dtype)

    def _spread(self, words: Pointer) -> Expr:
        m, n = self.instruction.rows, self.instruction.columns
        count = m * self._copies
        return ir.pick(words.load(0, count), (lane % count for lane in range(m * n)))

    def quantise(
        self, values: Pointer, chunks: Expr, block: Pointer, slice_stride: Expr, row: Expr
    ) -> None:
        """Pack float32 `values`, which fill whole slices, as `row` of a block.

        It takes a chunk for each lane at a time, so that one tree of shuffles reduces them all.
        """
        lanes, stride = self._lanes, self.instruction.rows * self.chunk_bytes
        parts, count = self._parts, self._word_count - bool(self.digit_steps)
        inverses, words = ir.stack("float32", lanes), ir.stack("int32", count * lanes)
        partial = ir.stack("uint32", parts * lanes * lanes)

        def reduced(combine: Callable[[Expr, Expr], Expr], part: int) -> Expr:
            starts = range(part * lanes * lanes, (part + 1) * lanes * lanes, lanes)
            return _across(combine, [partial.load(start, lanes) for start in starts])

        with ir.loop(0, chunks, lanes) as first:
            source = (values + first * CHUNK).fixed()
            packed = (block + self.chunk_at(first, slice_stride)).fixed()
            with ir.loop(ir.opaque(lanes)) as nth:
                # Compared as integers, magnitudes keep their order, and a NaN wins.
                raw = source.view("uint32").load(nth * CHUNK, CHUNK)
                magnitudes = pieces(ir.let(raw & uint32(0x7FFFFFFF, raw)), lanes)
                partial.store(nth * lanes, _folded(tirx.Max, magnitudes))
            peaks = reduced(tirx.Max, 0)
            if self.format.activation_span > CHUNK:
                peaks = _across(tirx.Max, [peaks] * lanes)
            scale = _scale(peaks, 127)
            if bound := self.format.activation_bound:
                exceeds = self._heaviest(source, ir.let(ir.splat(1.0, lanes) / scale)) > bound
                scale = ir.let(ir.select(exceeds, _scale(peaks, bound // (_BOUNDED // 2)), scale))
            inverses.store(0, ir.splat(1.0, lanes) / scale)
            words.store(0, ir.bits(scale, "int32"))
            with ir.loop(ir.opaque(lanes)) as nth:
                where = source + nth * CHUNK, inverses[nth], packed + nth * stride, row
                for part, sums in enumerate(self._store_codes(*where)):
                    partial.store((part * lanes + nth) * lanes, sums)
            totals = [ir.let(ir.bits(reduced(tirx.Add, part), "int32")) for part in range(parts)]
            for part, total in enumerate(totals):
                for nth, word in enumerate(self._part_words(total, scale)):
                    words.store((1 + nth * parts + part) * lanes, word)
            if self.digit_steps:
                self._store_digits(totals, packed, row)
            for nth, word in itertools.product(range(lanes), range(count)):
                copies = ir.splat(words[word * lanes + nth], self._copies)
                room = self._words(packed + nth * stride, word, "int32")
                room.store(row * self._copies, copies)
                if self.instruction.rows > 1:  # a single row's tile reads the last row's lanes too
                    room.store((self.instruction.rows - 1) * self._copies, copies)

    @property
    def _lanes(self) -> int:
        """The chunks that are quantised at once: those that share a scale, or a register's."""
        shared = self.format.activation_span // CHUNK
        return shared if shared > 1 else self.unit.lanes

    def _heaviest(self, source: Pointer, inverse: Expr) -> Expr:
        """The most that eight codes' magnitudes add up to, among those that share a scale."""
        lanes = self._lanes
        most = ir.Cell(ir.splat(0, lanes, "uint32"))
        with ir.loop(0, ir.opaque(self.format.activation_span), _BOUNDED) as at:
            magnitudes = pieces(tirx.abs(source.load(at, _BOUNDED)), lanes)
            rounded = [multiply_add(m, inverse, ir.splat(ROUNDER, lanes)) for m in magnitudes]
            sums = _folded(tirx.Add, rounded)
            for other in 4, 1:
                sums = ir.let(sums + ir.pick(sums, (lane ^ other for lane in range(lanes))))
            most.set(tirx.Max(most.live, sums))
        both = tirx.Max(ir.pick(most.get(), [0]), ir.pick(most.get(), [2]))
        return ir.index(both) - _BOUNDED // 2 * ROUNDER_BITS % 2**32

    def _store_codes(self, source: Pointer, inverse: Expr, chunk: Pointer, row: Expr) -> list[Expr]:
        """Returns a vector of partial sums for each part of the chunk."""
        m, depth, dtype = self.instruction.rows, self.instruction.depth, self.instruction.a_dtype
        factors = source.load(0, CHUNK), ir.splat(inverse, CHUNK), ir.splat(ROUNDER, CHUNK)
        rounded = ir.let(ir.bits(multiply_add(*factors), "uint32"))
        codes, room = ir.let(cast(rounded, dtype)), chunk.view(dtype)
        for nth, piece in enumerate(pieces(codes, CHUNK if m == 1 else depth)):
            room.store((nth * m + row) * depth, piece)
        lanes = self._lanes
        excess = ir.splat(self._part // lanes * ROUNDER_BITS % 2**32, lanes, "uint32")
        sums = [_folded(tirx.Add, pieces(p, lanes)) - excess for p in pieces(rounded, self._part)]
        if self._starts_in_halves:
            # As in the accumulator, the last two of each four go to the upper half.
            shifts = ir.concat([tirx.const(lane % 4 // 2 * 16, "uint32") for lane in range(lanes)])
            return [each << shifts for each in sums]
        return sums

    def _part_words(self, sums: Expr, scale: Expr) -> list[Expr]:
        """The start and the total, as far as the weights need them."""
        lanes, form = self._lanes, self.format
        rounder = ir.splat(0 if self.scales_integers else ROUNDER_BITS, lanes, "int32")
        if self.digit_steps:
            return [rounder] * self.has_starts
        if form.has_offset:
            return [rounder, ir.bits(cast(sums, "float32") * scale, "int32")]
        if not self.has_starts:
            return []
        assert isinstance(form.zero, int)
        share = ir.let(ir.splat(self.shift - form.zero, lanes, "int32") * sums)
        if not self._starts_in_halves:
            return [rounder + share]
        # A negative lower half has borrowed from the upper one.
        return [share + (share & ir.splat(0x8000, lanes, "int32")) * ir.splat(2, lanes, "int32")]

    def _store_digits(self, totals: Sequence[Expr], first: Pointer, row: Expr) -> None:
        """`totals` has a vector for each part of a chunk, with a lane for each chunk."""
        parts, depth, count = len(totals), self.instruction.depth, len(totals) * self._lanes
        sums = ir.let(ir.pick(totals, (n % parts * self._lanes + n // parts for n in range(count))))
        base = ir.splat(BASE, count, "int32")
        high = ir.let((sums + ir.splat(BASE // 2, count, "int32")) // base)
        digits = ir.let(cast(ir.concat([high, sums - high * base]), "int8"))
        for step, piece in enumerate(pieces(digits, depth)):
            load, within = divmod(step, self.instruction.a_lanes)
            self._digits(first, load).store((within * self.instruction.rows + row) * depth, piece)


def _scale(peaks: Expr, steps: int) -> Expr:
    lanes = ir.lanes_of(peaks)
    step = ir.bits(peaks, "float32") * ir.splat(1 / steps, lanes)
    return ir.let(tirx.Max(ir.splat(_SMALLEST_SCALE, lanes), step))  # a NaN stays


def _folded(combine: Callable[[Expr, Expr], Expr], vectors: Sequence[Expr]) -> Expr:
    total = ir.bits(vectors[0], "uint32")
    for each in vectors[1:]:
        total = ir.let(combine(total, ir.bits(each, "uint32")))
    return total


def _across(combine: Callable[[Expr, Expr], Expr], vectors: Sequence[Expr]) -> Expr:
    """Lane i of the result combines all the lanes of vector i."""
    lanes = len(vectors)
    while (half := len(vectors) // 2) > 0:
        kept = [lane + lanes * bool(lane & half) for lane in range(lanes)]
        crossed = [(lane ^ half) + lanes * bool(lane & half) for lane in range(lanes)]
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [ir.let(combine(ir.pick(pair, kept), ir.pick(pair, crossed))) for pair in pairs]
    return vectors[0]
