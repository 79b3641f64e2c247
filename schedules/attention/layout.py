"""Moving rows into the order in which the products read a group of keys or values."""

from __future__ import annotations

from collections.abc import Iterable

from tvm import tirx

from tecore import ir
from tecore.formats.kv import GROUP
from tecore.ir import Expr, Pointer
from tecore.schedules.attention.paging import Pages

_LANE_BYTES = 16  # x86 shuffles are cheap within this many bytes


def _transposed(rows: list[Expr], unit: int) -> Expr:
    """The first `unit` elements of every row, then the next `unit` of each, and so on."""
    element = ir.element_of(rows[0])
    words = [ir.bits(row, f"uint{8 * unit * ir.ITEM_BYTES[element]}") for row in rows]
    while len(words) > 1:
        half = len(words) // 2
        words = [
            ir.let(ir.interleave(a, b)) for a, b in zip(words[:half], words[half:], strict=True)
        ]
    return ir.bits(words[0], element)


def _squares_transposed(vectors: list[Expr]) -> list[Expr]:
    """Each vector is squares' rows side by side, of as many words as there are vectors."""
    side, lanes = len(vectors), ir.lanes_of(vectors[0])

    def unpacked(a: Expr, b: Expr, first: int) -> Expr:
        starts = range(first, lanes, side)
        order = (at + n // 2 + n % 2 * lanes for at in starts for n in range(side))
        return ir.let(ir.pick([a, b], order))

    for _ in range(side.bit_length() - 1):
        pairs = zip(vectors[: side // 2], vectors[side // 2 :], strict=True)
        vectors = [unpacked(a, b, first) for a, b in pairs for first in (0, side // 2)]
    return vectors


def place_keys(pages: Pages, rows: Pointer, stride: int, group: Pointer) -> None:
    panel, depth = pages.key_panel, pages.key_depth
    word_bytes = depth * pages.item_bytes
    dims = max(min(_LANE_BYTES // pages.item_bytes, 8), depth)
    side = dims // depth
    # Two squares at a time, where they fill a register.
    tokens = min(2 * side if side * word_bytes == _LANE_BYTES else panel, panel)
    with ir.loop(0, GROUP, tokens) as token:
        source = (rows + token * stride).fixed()
        result = (group + (pages.key_group(token // panel * panel) + token % panel * depth)).fixed()
        with ir.loop(0, pages.key_dim, dims) as dim:
            loaded = [source.load(t * stride + dim, dims) for t in range(tokens)]
            words = [ir.bits(each, f"uint{8 * word_bytes}") for each in loaded]
            columns = _squares_transposed([ir.concat(words[t::side]) for t in range(side)])
            for step, column in enumerate(columns):
                stored = ir.bits(column, ir.storage_dtype(pages.dtype))
                result.store((dim + step * depth) * panel, stored)


def place_values(pages: Pages, rows: Pointer, stride: int, group: Pointer) -> None:
    depth = pages.value_depth
    for first, last, width in pages.value_panels():
        wide = max(width, 8)
        with ir.loop(first, last, wide) as dim, ir.loop(0, GROUP, depth) as token:
            loaded = [rows.load((token + t) * stride + dim, wide) for t in range(depth)]
            mixed = ir.let(_transposed(loaded, 1))
            for part in range(0, wide, width):
                panel = ir.pick(mixed, range(part * depth, (part + width) * depth))
                group.store((dim + part) * pages.value_span + token * width, panel)


def place_key(pages: Pages, row: Pointer, slab: Pointer, position: Expr) -> None:
    depth, column = pages.key_depth, ir.let(position % pages.key_panel)
    keys = (slab + (pages.key_group(position - column) + column * depth)).fixed()
    with ir.loop(0, pages.key_dim, 8) as dim:
        for part in range(0, 8, depth):
            keys.store((dim + part) * pages.key_panel, row.load(dim + part, depth))


def place_value(pages: Pages, row: Pointer, slab: Pointer, position: Expr) -> None:
    depth, token = pages.value_depth, ir.let(position % GROUP)
    values = (slab + pages.value_group(position - token)).fixed()
    for first, last, width in pages.value_panels():
        with ir.loop(first, last, width) as dim:
            at = dim * pages.value_span + token // depth * (depth * width) + token % depth
            values.scatter(at, row.load(dim, width), depth)


def is_kept(kept: Expr, tokens: Iterable[int]) -> Expr:
    """For each of `tokens`, whether its bit of `kept` is set."""
    bits = ir.concat([tirx.const(1 << token, "int32") for token in tokens])
    lanes = ir.lanes_of(bits)
    return ir.splat(kept.astype("int32"), lanes) & bits != ir.splat(0, lanes, "int32")


def copy_values(pages: Pages, source: Pointer, copy: Pointer, kept: Expr) -> None:
    """Copy a group of V, with zeros for the tokens whose bit of `kept` is clear."""
    depth = pages.value_depth
    for first, last, width in pages.value_panels():
        lanes = width * depth
        with ir.loop(0, GROUP, depth) as step:
            used = is_kept(ir.let(kept >> step), (lane % depth for lane in range(lanes)))
            with ir.loop(first, last, width) as dim:
                at = ir.let(dim * pages.value_span + step * width)
                zeros = ir.splat(0, lanes, ir.storage_dtype(pages.dtype))
                copy.store(at, ir.select(used, source.load(at, lanes), zeros))
