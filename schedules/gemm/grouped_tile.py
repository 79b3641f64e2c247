"""The register tiles for grouped weights: the scheduled product, with its intrinsics' bodies."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tecore import ir
from tecore.catalog.grouped_product import Blocking
from tecore.formats.format import CHUNK
from tecore.formats.panels import Panels
from tecore.intrinsics import Instruction
from tecore.intrinsics.portable import ROUNDER, cast, multiply_add, pieces
from tecore.ir import Expr, Pointer
from tecore.schedules.gemm.activations import BASE, Activations
from tecore.schedules.gemm.grouped_schedule import Place, lowered_tile
from tecore.schedules.gemm.tile import Accumulators
from tecore.schedules.gemm.tile_shapes import TileShape
from tecore.schedules.gemm.unpacking import ChunkReader, step_order

Fetch = Callable[[], None]  # prefetches one line


class Operands(NamedTuple):
    """One chunk: of each block of rows, and of each panel."""

    rows: Sequence[Pointer]
    readers: Sequence[ChunkReader]


class Pressure(NamedTuple):
    """What a tile loads again, since it has no registers to keep it in."""

    scales: bool  # for each block of columns
    packed_bytes: bool  # for each step that takes some of their bits
    activations: bool  # none is loaded before the row above is done


class GroupedTile(ABC):
    """A tile that reads weights laid out as `panels`.

    Its totals and its partial sums stay in registers, unless it is given `memory` for both.
    """

    in_integers: bool

    def __init__(
        self,
        activations: Activations,
        instruction: Instruction,
        panels: Panels,
        shape: TileShape,
        memory: Pointer | None,
        pressure: Pressure,
    ) -> None:
        self._activations, self._shape, self._pressure = activations, shape, pressure
        self._instruction = instruction
        self._unit, self._format, self._panels = activations.unit, activations.format, panels
        self.totals = Accumulators(instruction, *shape, "float32", memory)
        self._in_memory = memory is not None
        later = None if memory is None else memory + 4 * shape.rows * shape.columns
        self._partial = Accumulators(instruction, *shape, "int32", later)
        self._size = Blocking(
            *(CHUNK // activations.run, activations.run // instruction.depth),
            *(shape.rows // instruction.rows, shape.columns // instruction.columns),
            *(instruction.rows, instruction.columns, instruction.depth),
            *(instruction.a_dtype, instruction.b_dtype),
        )
        # Starts stand for consecutive weights. Without them, a run may take any of its span's.
        together = activations.run if self.in_integers else self._format.span
        firsts = range(0, CHUNK, together)
        self._order = [
            k for at in firsts for k in step_order(panels, at, at + together, instruction.depth)
        ]

    def begin_block(self) -> None:  # noqa: B027
        """Before the chunks whose activations share a scale."""

    def end_block(self, first: Operands) -> None:  # noqa: B027
        """After them, given the first."""

    def add_chunk(self, operands: Operands, fetches: Sequence[Fetch]) -> None:
        """The `fetches` are spread over the steps, since a burst of them would stall the
        arithmetic behind it."""
        steps = len(self._order)
        cuts = [-(-len(fetches) * step // steps) for step in range(steps + 1)]
        self._fetches = (fetches[first:stop] for first, stop in itertools.pairwise(cuts))
        self._rows, self._readers = operands
        self._sums = Accumulators(self._instruction, *self._shape, "int32")
        self._codes: dict[ChunkReader, Expr] = {}
        self._levels: dict[int, Expr] = {}
        self._offsets: dict[int, Expr] = {}
        self._products: dict[tuple[int, int], Expr] = {}  # not yet added
        bodies = {
            "start": self._start,
            "unpack": self._unpack,
            "look_up": self._look_up,
            "scale": self._scale,
        }
        form, shift = self._panels.format, self._readers[0].shift
        tile = lowered_tile(form, shift, self._instruction, self._size, self.in_integers)
        ir.note_definition([tile.definition], tile.scheduled)
        for place in tile.places:
            bodies.get(place.intrinsic, self._multiply)(place)

    def _weight(self, place: Place) -> int:
        """The first of a step's weights, within the chunk."""
        return self._order[place.run * self._size.steps + place.step]

    def _reader(self, column: int) -> tuple[ChunkReader, int]:
        """Of a block of columns, and where in its panel the block begins."""
        panel, left = divmod(column * self._instruction.columns, self._readers[0].width)
        return self._readers[panel], left

    def _by_lane(self, of_panel: Expr, left: int) -> Expr:
        """From a value for each column of a panel, one for each lane of an accumulator."""
        m, n = self._size.rows, self._size.columns
        return ir.let(ir.pick(of_panel, (left + lane % n for lane in range(m * n))))

    def _constant(self, value: int) -> Expr:
        """An accumulator, or multipliers, with this in each place."""
        word = value * 0x10001 if self._instruction.in_halves else value
        return ir.splat(word, self._size.rows * self._size.columns, "int32")

    def _own_rows(self, operand: Expr) -> Expr:
        """A single row's instruction takes only the first of a block of packed rows."""
        return ir.pick(operand, range(self._size.rows * self._size.depth))

    def _start(self, place: Place) -> None:
        activations = self._activations
        if place.column == 0 and place.row == 0 and place.run and self._pressure.scales:
            self._unit.forget_memory()
        if self._starts_in_accumulator:
            if not self._unit.copies_freely:  # so each accumulator loads its own
                self._unit.forget_memory()
            start = activations.start(self._rows[place.row], place.run * activations.run)
        else:
            start = self._constant(0)
        self._sums[place.row, place.column] = start

    def _unpack(self, place: Place) -> None:
        """A whole panel's codes are unpacked with its first block of columns."""
        if place.column == 0:
            if self._pressure.packed_bytes:
                self._unit.forget_memory()
            for fetch in next(self._fetches):
                fetch()
        reader, left = self._reader(place.column)
        if left == 0:
            self._codes[reader] = reader.codes(self._weight(place))

    def _look_up(self, place: Place) -> None:
        reader, left = self._reader(place.column)
        if left == 0:
            size = self._size
            operand = reader.operand(self._codes[reader], self._weight(place), size.depth)
            for nth, part in enumerate(pieces(operand, size.columns * size.depth)):
                self._levels[place.column + nth] = ir.bits(part, size.b_dtype)

    def _multiply(self, place: Place) -> None:
        if self._pressure.activations and place.row and place.column == 0:
            self._unit.forget_memory()
        block = place.row, place.column
        a = self._own_rows(self._activations.step(self._rows[place.row], self._weight(place)))
        levels, add, pin = self._levels[place.column], self._instruction.add, self._unit.pin
        if add is None:
            self._sums[block] = pin(place.value(self._sums[block], a, levels))
            return
        # Two products and then their two additions share Zen 3's pipes better than in turn.
        self._products[block] = ir.let(pin(place.value(self._constant(0), a, levels)))
        if place.column % 2 or place.column == self._size.column_blocks - 1:
            for each, product in self._products.items():
                self._sums[each] = pin(add(self._sums[each], product))
            self._products.clear()

    @property
    @abstractmethod
    def _starts_in_accumulator(self) -> bool: ...

    @abstractmethod
    def _scale(self, place: Place) -> None: ...


class FloatScaledTile(GroupedTile):
    """Each span's sums are scaled as floats.

    They start from the bits of 1.5 * 2^23, so they end as floats without a conversion, and one
    fused multiply-add both takes that number off and applies the weights' scale, exactly. Sums of
    16 bits get that start when they are widened, and a span's runs are added up first.
    """

    in_integers = False

    @property
    def _starts_in_accumulator(self) -> bool:
        return not self._instruction.in_halves

    def _scale(self, place: Place) -> None:
        activations, form = self._activations, self._format
        first, within = divmod(place.run * activations.run, form.span)
        k, is_last = first * form.span, within + activations.run == form.span
        if self._instruction.in_halves and place.row == place.column == 0:
            self._widen(k, self._sums if is_last else self._partial, is_first=within == 0)
        if not is_last:
            return
        if place.row == 0:
            self._read_scales(place.column, k)
        reader, left = self._reader(place.column)
        if stored := reader.stored_excess(k):  # each row's multiply-add uses its own up
            self._unit.forget_memory()
            self._excess = stored.load(left, self._size.columns)
        block = place.row, place.column
        scaled = ir.bits(self._scaled(ir.bits(self._sums[block], "float32")), "int32")
        if not (self._in_memory and self._unit.copies_freely):
            self._sums[block] = scaled
            self._add_to_totals(place.row, [place.column], k)
            return
        # The weights' scales go column by column, and then the rows' own, so each is loaded once.
        self._sums[block], columns = self._unit.pin(scaled), range(self._size.column_blocks)
        if block == (len(self._rows) - 1, columns[-1]):
            for row in range(len(self._rows)):
                self._add_to_totals(row, columns, k)

    def _add_to_totals(self, row: int, columns: Sequence[int], k: int) -> None:
        activations, has_offset = self._activations, self._format.has_offset
        scale = activations.scale(self._rows[row])
        a_sum = activations.total(self._rows[row], k) if has_offset else None
        for column in columns:
            scaled = ir.bits(self._sums[row, column], "float32")
            total = multiply_add(scaled, scale, self.totals[row, column])
            if has_offset:
                total = multiply_add(self._offsets[column], a_sum, total)
            self.totals[row, column] = self._unit.pin(total)

    def _widen(self, k: int, into: Accumulators, is_first: bool) -> None:
        """All the sums at once, which frees the registers of their starts and of the ones."""
        widen, ones = self._instruction.add_scaled, self._constant(1)
        assert widen
        for block in itertools.product(range(len(self._rows)), range(self._size.column_blocks)):
            start = self._activations.start(self._rows[block[0]], k)
            before = start if is_first else self._partial[block]
            into[block] = self._unit.pin(widen(before, self._sums[block], ones))

    def _read_scales(self, column: int, k: int) -> None:
        reader, left = self._reader(column)
        if left == 0:
            scales = reader.scale(k)
            self._of_panel = scales, reader.offset(k, scales) if self._format.has_offset else scales
        if self._pressure.scales:  # or each row's scale would hold a register
            self._unit.forget_memory()
        self._factor, self._offsets[column] = (self._by_lane(v, left) for v in self._of_panel)
        self._excess = ir.let(self._factor * ir.splat(-ROUNDER, ir.lanes_of(self._factor)))

    def _scaled(self, biased: Expr) -> Expr:
        # The product of a scale and the rounder is exact if the scale has 22 bits or fewer.
        if self._unit.fuses and all(field.dtype != "float32" for field in self._format.scale):
            return multiply_add(biased, self._factor, self._excess)
        return (biased - ir.splat(ROUNDER, ir.lanes_of(biased))) * self._factor


class IntegerScaledTile(GroupedTile):
    """The weights' small integer scales are applied to the integer sums. So a whole block stays in
    integers, and only `end_block` works in floats."""

    in_integers = True

    @property
    def _starts_in_accumulator(self) -> bool:
        return self._activations.has_starts

    def begin_block(self) -> None:
        self._partial.clear()
        self._of_panels: dict[ChunkReader, Expr] = {}

    def _scale(self, place: Place) -> None:
        instruction, block = self._instruction, (place.row, place.column)
        assert instruction.add_scaled
        k, (reader, left) = place.run * self._activations.run, self._reader(place.column)
        if place.row == 0:
            if left == 0 and (k % self._format.span == 0 or self._pressure.packed_bytes):
                self._of_panels[reader] = reader.multipliers(k, instruction.in_halves)
            self._multipliers = self._by_lane(self._of_panels[reader], left)
        total = instruction.add_scaled(self._partial[block], self._sums[block], self._multipliers)
        self._partial[block] = self._unit.pin(total)

    def end_block(self, first: Operands) -> None:
        self._rows, self._readers = first
        activations, size = self._activations, self._size
        for column in range(size.column_blocks):
            reader, left = self._reader(column)
            if left == 0:
                self._unit.forget_memory()
                scales = reader.outer_scale(0)
                offsets = reader.outer_offset() if activations.digit_steps else scales
                codes = [reader.offset_codes(step) for step in range(activations.digit_steps)]
            scale, offset = (self._by_lane(each, left) for each in (scales, offsets))
            lanes = range(left * size.depth, (left + size.columns) * size.depth)
            steps = [ir.let(ir.bits(ir.pick(each, lanes), size.b_dtype)) for each in codes]
            for nth, row in enumerate(self._rows):
                scaled = cast(self._partial[nth, column], "float32") * scale
                if steps:
                    scaled = multiply_add(self._offset_product(row, steps), offset, scaled)
                total = multiply_add(scaled, activations.scale(row), self.totals[nth, column])
                self.totals[nth, column] = self._unit.pin(total)

    def _offset_product(self, row: Pointer, steps: Sequence[Expr]) -> Expr:
        """The offsets' small integers times the sums of their spans' activations, as float32.

        That is a short product of its own, which the instruction takes a digit at a time.
        """
        instruction = self._instruction
        assert instruction.add_scaled

        def product(digit: int, sums: Expr) -> Expr:
            for step, codes in enumerate(steps):
                a = self._own_rows(self._activations.digits(row, digit * len(steps) + step))
                sums = ir.let(instruction.implement(sums, a, codes))
            return sums

        zeros = self._constant(0)
        high = ir.let(instruction.add_scaled(zeros, product(0, zeros), self._constant(BASE)))
        if not instruction.in_halves:
            return cast(product(1, high), "float32")
        return cast(instruction.add_scaled(high, product(1, zeros), self._constant(1)), "float32")
