"""Packing grouped weights into panels, from a GGUF file's blocks or from a byte for each code."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from tvm import tirx

from tecore import ir
from tecore.formats.format import CHUNK, WHOLE_ROW, Field, Format, Unpacked
from tecore.formats.panels import Panels
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Arguments, Operand
from tecore.schedules.context import Context
from tecore.schedules.gemm import packing
from tecore.schedules.gemm.grouped_knobs import grouped_panels

_EACH_BYTE = 0x01010101


def _read(start: Pointer, at: Expr, size: int = 1) -> Expr:
    return ir.let(
        ir.index(
            start.load(at, size) if size == 1 else ir.bits(start.load(at, size), f"uint{8 * size}")
        )
    )


def _write(start: Pointer, value: Expr, size: int) -> None:
    start.store(0, ir.bits(ir.index(value).astype(f"uint{8 * size}"), "uint8"))


def _write_field(start: Pointer, field: Field, column: Expr, value: Expr) -> None:
    """Where the columns share bytes, the panel must have been cleared."""
    if field.bits % 8 == 0:
        _write(start + column * field.nbytes, value, field.nbytes)
        return
    bit, size = column * field.bits, 1 if field.bits < 8 else 4
    place = start + (bit >> 3)
    _write(place, _read(place, 0, size) | value << (bit & 7), size)


class _Stored:
    """The packer's arguments: rows of codes or of a file's blocks, then the bytes of any fields."""

    def __init__(self, form: Format) -> None:
        self._format = form
        first = ("data", "row_bytes") if form.unpack else ("codes", "k")
        rest = ((each.name, f"{each.name}_bytes") for each in form.stored_fields)
        self.parameters = [Operand(name, "uint8", ("n", size)) for name, size in (first, *rest)]

    def check(self, call: Arguments) -> Expr:
        """Returns K."""
        self._call, form = call, self._format
        if form.unpack:
            size, found = form.file_bytes, call["row_bytes"]
            message = f"data has rows of {{}} bytes; wanted a multiple of the {size} of a block"
            call.require(found % size == 0, message, found)
        self._k = k = ir.let(found // size * form.block) if form.unpack else call["k"]
        for field, wanted in zip(form.stored_fields, form.stored_widths(k)[1:], strict=True):
            message = f"codes has K = {{}}; wanted a multiple of the group size, {field.span}"
            call.require(k % (field.span or 1) == 0, message, k)
            found = call[f"{field.name}_bytes"]
            message = f"{field.name} has rows of {{}} bytes; wanted {{}}"
            call.require(found == wanted, message, found, wanted)
        return k

    def block(self, row: Expr, block: Expr) -> Unpacked:
        form = self._format
        fields = {
            each.name: functools.partial(self._field, each, row, block)
            for each in form.stored_fields
        }
        if not form.unpack:
            return {**fields, "codes": functools.partial(_read, self._codes(row, block), size=4)}
        start = (self._call.data.row(row) + block * form.file_bytes).fixed()
        return {**fields, **form.unpack(functools.cache(functools.partial(_read, start)))}

    def _field(self, field: Field, row: Expr, block: Expr, nth: int) -> Expr:
        if field.span != WHOLE_ROW:
            nth = tirx.min(block * (self._format.block // field.span) + nth, self._last(field))
        return _read(getattr(self._call, field.name).row(row), nth * field.nbytes, field.nbytes)

    def _last(self, field: Field) -> Expr:
        return self._k // field.span - 1

    def _codes(self, row: Expr, block: Expr) -> Pointer:
        """A whole block of them, padded with zeros."""
        size = self._format.block
        source, left = self._call.codes.row(row) + block * size, ir.let(self._k - block * size)
        codes = ir.Cell(source.address)
        with ir.when(left < size, rare=True):
            padded = ir.stack("uint8", size)
            padded.clear(size)
            with ir.loop(left) as at:
                padded[at] = source[at]
            codes.set(padded.address)
        return Pointer(codes.get(), "uint8")


def _store_block(
    panels: Panels, panel: Pointer, block: Expr, column: Expr, unpacked: Unpacked
) -> None:
    # Only what spans a whole row is not a whole count of blocks from the first block.
    here = (panel + block * panels.block_bytes).fixed()
    for field in panels.format.fields:
        for nth, k in enumerate(range(0, panels.block, field.span or panels.block)):
            start = (here if field.span else panel) + panels.field_at(field, *divmod(k, CHUNK))
            _write_field(start, field, column, unpacked[field.name](nth))
    for chunk in range(panels.block // CHUNK if panels.planes else 0):
        _store_codes(panels, here, chunk, column, unpacked["codes"])


def _store_codes(
    panels: Panels, block: Pointer, chunk: int, column: Expr, codes: Callable[[int], Expr]
) -> None:
    words = {k: ir.let(codes(chunk * CHUNK + k)) for k in range(0, CHUNK, 4)}
    for plane in panels.planes:
        mask, piece = _EACH_BYTE * ((1 << plane.bits) - 1), min(panels.piece(plane), 4)
        for byte in range(0, 4 * plane.bits, 4):
            shifts = {k: plane.place(k)[1] for k in words if plane.place(k)[0] == byte}
            parts = ((words[k] >> plane.low & mask) << shift for k, shift in shifts.items())
            word = ir.let(functools.reduce(operator.or_, parts))
            for within in range(0, 4, piece):
                at = panels.codes_at(plane, chunk, byte + within, column)
                _write(block + at, word >> 8 * within, piece)


def pack(context: Context) -> None:
    _, panels = grouped_panels(context)
    source = _Stored(panels.format)
    shares_bytes = any(field.bits % 8 for field in panels.format.fields)
    room = Operand("panels", "uint8", ("bytes",), written=True)
    with context.entry(room, *source.parameters) as call:
        n, k = call["n"], source.check(call)
        packing.check_limits(call, n, k)
        packing.write_header(panels, call, n, k)
        with packing.each_panel(call, panels, n, k) as (panel, first, width):
            with ir.when(tirx.any(width < panels.columns, k == 0, ir.as_expr(shares_bytes))):
                panel.clear(panels.panel_bytes(k))
            with ir.loop(ir.ceil_div(k, panels.block)) as block, ir.loop(width) as column:
                _store_block(panels, panel, block, column, source.block(first + column, block))
