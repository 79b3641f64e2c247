"""One row of floats to the codes of the cache's format, and a latent cache's rows back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tecore import ir
from tecore.catalog import norms
from tecore.intrinsics import VectorUnit
from tecore.intrinsics.portable import cast
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Arguments
from tecore.schedules.attention import levels, scaled
from tecore.schedules.attention.paging import Pages
from tecore.schedules.rowwise.sweeps import RowSchedule, Sink, Source


@dataclass(frozen=True, eq=False)
class Through:
    """A place whose vectors pass through a function on their way."""

    place: Pointer
    function: Callable[[Expr], Expr]
    dtype: str = "float32"

    def load(self, start: Expr, lanes: int) -> Expr:
        return ir.let(self.function(self.place.load(start, lanes)))

    def store(self, start: Expr, value: Expr) -> None:
        self.place.store(start, self.function(value))


def convert_row(unit: VectorUnit, source: Source, result: Sink, dim: int) -> None:
    schedule = RowSchedule(unit, dim, multiple=dim)
    row = schedule.input(source)
    if source.dtype != result.dtype:
        row = norms.weighted(row, None)
    schedule.output(norms.converted(row, result.dtype), result)
    schedule.run()


@dataclass(frozen=True, eq=False)
class Codec:
    unit: VectorUnit
    pages: Pages
    call: Arguments

    def encode(self, row: Pointer, dim: int, codes: Pointer, scale: Pointer, is_key: bool) -> None:
        """Only a format with its own scales writes to `scale`."""
        unit, pages, width = self.unit, self.pages, levels.width_for(self.unit, dim)
        if pages.rows.format.integer:
            vectors, scale[0] = levels.quantised(unit, row, dim, 127)
            offset = ir.splat(pages.key_offset * is_key, width, "int32")
            levels.store(codes, [cast(vector + offset, "int8") for vector in vectors])
        elif pages.rows.format.widens:
            scale[0] = scaled.encode(unit, row, dim, codes)
        elif pages.fp8:
            divisor = ir.splat(pages.cache_scale(self.call, is_key), width)
            with ir.loop(0, dim, width) as at:
                value = ir.let(levels.load_floats(unit, row, at, width) / divisor)
                codes.store(at, pages.fp8.narrow(value))
        else:
            convert_row(unit, row, codes, dim)

    def _latent_parts(self, stored: Pointer) -> Iterator[tuple[range, Pointer, Pointer]]:
        """The channels, the codes and the scale of each."""
        for part in self.pages.rows.key_parts:
            yield part, stored.fixed(), (stored + len(part)).view("float32")
            stored += self.pages.rows.format.row_length(len(part))

    def encode_latent(self, row: Pointer, stored: Pointer) -> None:
        for part, codes, scale in self._latent_parts(stored):
            self.encode(row + part.start, len(part), codes, scale, is_key=True)

    def decode_latent(self, stored: Pointer, row: Pointer) -> None:
        """Rows of levels stay rotated, and fp8 stays short, as `Pages.operand` leaves it."""
        for part, codes, scale in self._latent_parts(stored):
            for source in self._decodings(codes, scale):
                convert_row(self.unit, source, row + part.start, len(part))

    def _decodings(self, codes: Pointer, scale_at: Pointer) -> Iterator[Through]:
        """Each in the branch where it applies."""
        pages = self.pages
        if not pages.rows.format.own_scales:
            yield Through(codes, pages.widened)
            return
        scale = scale_at[0]

        def plain(stored: Expr) -> Expr:
            return pages.widened(stored) * ir.splat(scale, ir.lanes_of(stored))

        def wide(stored: Expr) -> Expr:
            return scaled.decoded(stored, scale)

        widens = pages.rows.format.widens
        for is_plain in ir.switch(scaled.widening(scale) == 0) if widens else [True]:
            yield Through(codes, plain if is_plain else wide)
