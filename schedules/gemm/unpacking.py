"""Reading grouped weights from their panels, into registers."""

from __future__ import annotations

import dataclasses
import functools
import operator
from dataclasses import dataclass

from tvm import tirx

from tecore import ir
from tecore.formats.format import CHUNK, Field, Format
from tecore.formats.panels import Panels, Plane
from tecore.intrinsics import VectorUnit
from tecore.intrinsics.portable import ROUNDER, cast, uint32
from tecore.ir import Expr, Pointer
from tecore.schedules.context import Context
from tecore.schedules.gemm.activations import Activations

E7M5_BIAS = 64 << 23  # added to a scale's 12 bits, shifted into place, it gives a float32
_QUAD = 4  # a grid's entry is a word: codes for four weights, and in its high nibbles four more
_INDICES_A_WORD = 4


def field_value(unit: VectorUnit, dtype: str, raw: Expr) -> Expr:
    """A field's stored bits as float32."""
    if dtype in ("float16", "bfloat16"):
        return unit.widen(raw, dtype)
    if dtype == "e4m3":  # as a float16 it is 256 times too small, denormal or not
        half = cast(raw, "uint16") << ir.splat(7, ir.lanes_of(raw), "uint16")
        return unit.widen(half, "float16") * ir.splat(128.0, ir.lanes_of(raw))
    if dtype not in ("e8m0", "e7m5"):
        return cast(raw, "float32")
    word = ir.let(cast(raw, "uint32"))
    if dtype == "e7m5":
        shifted = word >> uint32(4, word) << uint32(18, word)
        return ir.bits(shifted + uint32(E7M5_BIAS, word), "float32")
    normal = (word - uint32(1, word)) << uint32(23, word)
    denormal = (word + uint32(1, word)) << uint32(21, word)
    return ir.bits(ir.select(word < uint32(2, word), denormal, normal), "float32")


def embed_grid(context: Context, form: Format) -> None:
    """Give the kernel the format's grid, if it has one, as constant data."""
    if form.grid is None or "@tecore_grid" in context.module.wrappers:
        return
    entries = form.grid.entries()
    if entries.shape[1] > _QUAD:
        entries = entries[:, :_QUAD] | entries[:, _QUAD:] << 4
    data = "".join(f"\\{byte:02X}" for byte in entries.tobytes())
    context.module.wrappers += (
        f'\n@tecore_grid = private constant [{entries.size} x i8] c"{data}", align 64\n'
        "define i64 @tecore_grid_address() { ret i64 ptrtoint (ptr @tecore_grid to i64) }\n"
    )


@dataclass(frozen=True, eq=False)
class ChunkReader:
    """`width` columns of one chunk of a panel, from `column` on.

    `shift` is taken from each level, for an instruction that could not hold it otherwise.
    """

    unit: VectorUnit
    panels: Panels
    panel: Pointer  # of bytes
    chunk: Expr
    width: int
    column: Expr = 0
    shift: int = 0
    _kept: dict[tuple[str, int], Expr] = dataclasses.field(default_factory=dict)  # for later steps

    def codes(self, k: int) -> Expr:
        """Those that lie with weight `k`, as [column][the panels' depth] bytes."""
        depth = self.panels.depth
        k -= k % depth
        if self.panels.paired:
            firsts = range(k, k + depth, _QUAD)
            halves = [self.unit.move_bits(self._pairs(at & ~4), at & 4, 4, 0) for at in firsts]
            return ir.let(_side_by_side(halves))
        parts = [self._plane_bits(plane, k) for plane in self.panels.planes]
        if self.panels.format.grid:
            parts.append(_side_by_side([self._entries(at) for at in range(k, k + depth, _QUAD)]))
        return ir.let(functools.reduce(operator.or_, parts))

    def levels(self, codes: Expr) -> Expr:
        table = self.panels.format.levels
        return self.unit.look_up([*table, *[0] * (16 - len(table))], codes) if table else codes

    def operand(self, codes: Expr, k: int, depth: int) -> Expr:
        """The levels of `depth` of them from weight `k`, as the instruction takes them."""
        levels, held = self.levels(codes), self.panels.depth
        if depth < held:
            # By way of 16-bit words, so that LLVM picks and widens them with one shuffle.
            size = self.width * held
            chosen = (n // depth * held + k % held + n % depth for n in range(self.width * depth))
            lanes = (lane for each in chosen for lane in (each, size))
            words = ir.bits(ir.pick([levels, ir.splat(0, size, "uint8")], lanes), "uint16")
            levels = cast(words, "uint8")
        if self.shift:
            levels = levels ^ ir.splat(self.shift, ir.lanes_of(levels), "uint8")
        return ir.let(levels)

    def scale(self, k: int) -> Expr:
        inner = self.panels.format.scale[1:]
        return (
            ir.let(self.outer_scale(k) * self._product(inner, k)) if inner else self.outer_scale(k)
        )

    def outer_scale(self, k: int) -> Expr:
        """The scale without its small integer."""
        form = self.panels.format
        return ir.let(self._product(form.scale[:1], k) * ir.splat(form.factor, self.width))

    def multipliers(self, k: int, in_halves: bool) -> Expr:
        """The scale's small integer, as int32, or twice in each column's word, as int16."""
        inner = self.panels.format.scale[1:]
        words = cast(self._raw(inner[0], k), "int32") if inner else ir.splat(1, self.width, "int32")
        if in_halves:
            twice = ir.pick(ir.bits(words, "int16"), (n & -2 for n in range(2 * self.width)))
            words = ir.bits(twice, "int32")
        return ir.let(words)

    def outer_offset(self) -> Expr:
        """The offset without its small integer."""
        return self._product(self.panels.format.offset[:1], 0)

    def offset_codes(self, step: int) -> Expr:
        """One step of the offset's small integers, as [column][depth] bytes, in a block that begins
        with this chunk."""
        quads = self.panels.depth // _QUAD
        return ir.let(_side_by_side([self.offset_quad(step * quads + n) for n in range(quads)]))

    def offset_quad(self, nth: int) -> Expr:
        """Those of four spans, as [column][4] bytes."""
        field, width = self.panels.format.offset[1], self.width
        size = width * field.bits // 8  # of one span's
        raw = self._start_of(field, nth * _QUAD * field.span).load(0, _QUAD * size)
        lanes = (n % _QUAD * size + n // _QUAD * field.bits // 8 for n in range(_QUAD * width))
        codes = ir.pick(raw, lanes)
        if field.bits == 8:
            return codes
        shifts = ir.concat([tirx.const(column % 2 * 4, "uint32") for column in range(width)])
        return ir.bits(ir.bits(codes, "uint32") >> shifts & uint32(0x0F0F0F0F, shifts), "uint8")

    def offset(self, k: int, scale: Expr) -> Expr:
        """What is added to `scale` times an operand."""
        form = self.panels.format
        if isinstance(form.zero, Field):
            return ir.let(scale * (ir.splat(float(self.shift), self.width) - self.zero(k)))
        offset = self._product(form.offset, k)
        return (
            ir.let(offset + scale * ir.splat(float(self.shift), self.width))
            if self.shift
            else offset
        )

    def zero(self, k: int) -> Expr:
        """The zero points, as float32."""
        field = self.panels.format.zero
        if not isinstance(field, Field):
            return ir.splat(float(field), self.width)
        mask = ir.splat(15 if field.dtype == "e7m5" else 255, self.width, "int32")
        return cast(cast(self._raw(field, k), "int32") & mask, "float32")

    def stored_excess(self, k: int) -> Pointer | None:
        """Where the scales times minus the rounder are, if they were worked out beforehand."""
        return None

    def row_scale(self) -> Expr:
        assert self.panels.format.row_scale
        return self._raw(self.panels.format.row_scale, 0)

    def field(self, field: Field, k: int) -> Pointer:
        """The first column's value, for a field of whole bytes."""
        dtype = field.dtype if field.dtype in ir.ITEM_BYTES else f"uint{field.bits}"
        return (self._start_of(field, k) + self.column * field.nbytes).view(dtype)

    def bytes_of(self, plane: Plane, byte: int) -> Pointer:
        return self.panel + self.panels.codes_at(plane, self.chunk, byte, self.column)

    def _start_of(self, field: Field, k: int) -> Pointer:
        return self.panel + self.panels.field_at(field, self.chunk, k)

    def _raw(self, field: Field, k: int) -> Expr:
        """The stored bits, or for a field of four bits, the integers that they stand for."""
        if field.bits != 4:
            return self.field(field, k).load(0, self.width)
        start = self._start_of(field, k) + self.column // 2
        if self.width == 1:
            words, shifts = cast(start[0], "int32"), cast(ir.index(self.column % 2 * 4), "int32")
        else:
            lanes = range(self.width)
            words = ir.pick(start.view("int32").load(0, self.width // 8), (n // 8 for n in lanes))
            shifts = ir.concat([tirx.const(lane % 8 * 4, "int32") for lane in lanes])
        nibbles = ir.let(words >> shifts & ir.splat(15, self.width, "int32"))
        if field.dtype == "odd4":
            return nibbles + nibbles + ir.splat(1, self.width, "int32")
        return nibbles

    def _product(self, fields: tuple[Field, ...], k: int) -> Expr:
        values = (field_value(self.unit, each.dtype, self._raw(each, k)) for each in fields)
        return ir.let(functools.reduce(operator.mul, values))

    def _plane_bits(self, plane: Plane, k: int) -> Expr:
        piece, depth = self.panels.piece(plane), self.panels.depth
        return _side_by_side([self._piece(plane, at, piece) for at in range(k, k + depth, piece)])

    def _piece(self, plane: Plane, k: int, piece: int) -> Expr:
        byte, shift = plane.place(k)
        raw = self.bytes_of(plane, byte).load(0, self.width * piece)
        if plane.bits == 8:
            return raw
        return self.unit.move_bits(raw, shift, plane.bits, plane.low)

    def _pairs(self, k: int) -> Expr:
        """Up to four codes from `k` in the low nibbles, and those from `k` + 4 in the high ones."""
        if ("pairs", k) not in self._kept:
            parts = [self._entries(k)] if self.panels.format.grid else []
            for plane in self.panels.planes:
                byte, shift = plane.place(k)
                raw = self.bytes_of(plane, byte).load(0, self.width * self.panels.piece(plane))
                mask = 0x11 * ((1 << plane.bits) - 1 << plane.low)  # its bits, in both nibbles
                moved = self.unit.move_bits(raw, shift, 8 - max(shift, plane.low), plane.low)
                parts.append(moved & ir.splat(mask, ir.lanes_of(raw), "uint8"))
            self._kept["pairs", k] = ir.let(functools.reduce(operator.or_, parts))
        return self._kept["pairs", k]

    def _entries(self, k: int) -> Expr:
        """The bytes of the grid's entries that hold up to four codes from `k`, by column."""
        assert self.panels.format.grid
        index, count = self.panels.format.grid.index, min(self.panels.depth, _QUAD)
        if (key := ("entries", k // index.span)) not in self._kept:
            grid = Pointer(ir.wrapper("tecore_grid_address", "int64"), "uint32")
            words = ir.concat([grid[each] for each in self._indices(index, k)])
            self._kept[key] = ir.let(ir.bits(words, "uint8"))
        lanes = (n // count * _QUAD + k % _QUAD + n % count for n in range(self.width * count))
        return ir.pick(self._kept[key], lanes)

    def _indices(self, index: Field, k: int) -> list[Expr]:
        """As scalars. Cutting several from each word is faster than a load each, or a gather."""
        # Hidden from LLVM, which would keep the parts of this address in registers of their own.
        first = Pointer(ir.opaque(self._start_of(index, 0).address), "uint8")
        start, indices = first + k // index.span * (self.panels.columns * index.bits // 8), []
        for lane in range(0, self.width, _INDICES_A_WORD):
            bit = (self.column + lane) * index.bits
            word = ir.let((start + bit // 8).view("int64")[0] >> bit % 8)
            shifts = range(0, min(self.width, _INDICES_A_WORD) * index.bits, index.bits)
            indices += [self.unit.bit_field(word, shift, index.bits) for shift in shifts]
        return indices


class UnpackedReader(ChunkReader):
    """The same, from a buffer that `copy` has filled with what the tile takes."""

    @staticmethod
    def format_for(activations: Activations) -> Format:
        form = activations.format
        if activations.scales_integers:
            # Each field takes a word, whatever it holds.
            outer = Field("scale", "float32", form.activation_span)
            multipliers = Field("multipliers", "float32", form.span)
            outer_offset = Field("offset", "float32", form.activation_span)
            quads = Field("quads", "float32", _QUAD * form.span)
            offset = (outer_offset, quads) * form.has_offset
            return Format("unpacked", 8, (outer, multipliers), form.zero, offset)
        scale, excess = (Field(name, "float32", form.span) for name in ("scale", "excess"))
        offsets = (Field("offset", "float32", form.span),) * form.has_offset
        # Where a load is cheaper than a register's copy, and would need no shuffle.
        keeps_excess = not activations.unit.copies_freely and activations.instruction.rows == 1
        return Format("unpacked", 8, (scale,), excess if keeps_excess else 0, offsets)

    def copy(self, source: ChunkReader, activations: Activations) -> None:
        (plane,) = self.panels.planes
        for k in range(0, CHUNK, self.panels.depth):
            self.bytes_of(plane, k).store(0, source.operand(source.codes(k), k, self.panels.depth))
        if activations.scales_integers:
            self._copy_integers(source, activations.instruction.in_halves)
        else:
            self._copy_floats(source)

    def _copy_floats(self, source: ChunkReader) -> None:
        form = self.panels.format
        for k in range(0, CHUNK, form.span):
            values = [scale := source.scale(k)]
            if isinstance(form.zero, Field):
                values.append(scale * ir.splat(-ROUNDER, self.width))
            if form.offset:
                values.append(source.offset(k, scale))
            for field, value in zip(form.fields, values, strict=True):
                self.field(field, k).store(0, value)

    def _copy_integers(self, source: ChunkReader, in_halves: bool) -> None:
        form = self.panels.format
        outer, multipliers = form.scale
        for k in range(0, CHUNK, form.span):
            self.field(multipliers, k).view("int32").store(0, source.multipliers(k, in_halves))
        with ir.when(self.chunk % (outer.span // CHUNK) == 0):
            self.field(outer, 0).store(0, source.outer_scale(0))
            if form.offset:
                outer_offset, quads = form.offset
                self.field(outer_offset, 0).store(0, source.outer_offset())
                for nth, k in enumerate(range(0, outer.span, quads.span)):
                    self.field(quads, k).view("uint8").store(0, source.offset_quad(nth))

    def offset(self, k: int, scale: Expr) -> Expr:
        return self._product(self.panels.format.offset, k)

    def stored_excess(self, k: int) -> Pointer | None:
        zero = self.panels.format.zero
        return self.field(zero, k) if isinstance(zero, Field) else None

    def multipliers(self, k: int, in_halves: bool) -> Expr:
        return ir.bits(self._raw(self.panels.format.scale[1], k), "int32")

    def offset_quad(self, nth: int) -> Expr:
        quads = self.panels.format.offset[1]
        return ir.bits(self._raw(quads, nth * quads.span), "uint8")


def _side_by_side(parts: list[Expr]) -> Expr:
    """One vector of [column][depth] bytes, or two of [column][4] that make a depth of 8."""
    if len(parts) == 1:
        return parts[0]
    return ir.bits(ir.interleave(*(ir.bits(each, "uint32") for each in parts)), "uint8")


def step_order(panels: Panels, first: int, stop: int, depth: int) -> list[int]:
    """The steps of weights [first, stop) of a chunk, those that share their bytes together."""
    steps = range(first, stop, depth)
    if panels.paired:
        return sorted(steps, key=lambda k: k & ~4)
    if panels.format.grid:
        return list(steps)
    return sorted(steps, key=lambda k: panels.planes[0].place(k - k % panels.depth))
