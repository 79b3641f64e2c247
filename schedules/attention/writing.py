"""The kernels that fill the KV cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tvm import tirx

from tecore import ir
from tecore.catalog import norms
from tecore.formats.kv import GROUP
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Arguments, Operand, Parameter, Scalar
from tecore.ir.views import View
from tecore.schedules.attention import layout, levels
from tecore.schedules.attention.encoding import Codec, convert_row
from tecore.schedules.attention.paging import Pages
from tecore.schedules.context import Context
from tecore.schedules.rowwise.rotary import rotate_head
from tecore.schedules.rowwise.sweeps import RowSchedule

_GRAIN = 8192  # elements worth a thread
_STEP_GRAIN = 1024  # or worth one that is standing by, as in a decoder's step
_COPY_STEP = 64  # bytes; every block is a multiple
_FLOAT16_OVERFLOW = 65520.0  # the least number that rounds to infinity

Rows = Callable[[Expr, Expr], Pointer]  # the row of a token and a head


def _head(view: View, token: Expr, head: Expr) -> Pointer:
    return (view.data + (token * view.stride(0) + head * view.stride(1))).fixed()


class _Share(NamedTuple):
    """One task's tokens, of which it takes one of some parts of the heads."""

    first: Expr
    last: Expr
    parts: Expr
    part: Expr

    def heads(self, count: Expr) -> tuple[Expr, Expr]:
        return ir.part(count, self.parts, self.part)


@contextmanager
def _shares(call: Arguments, most_tasks: Expr) -> Iterator[_Share]:
    """Tokens are shared out, and their heads too if they are fewer than the tasks."""
    tokens, most_tasks = call["tokens"], ir.let(ir.clamp(most_tasks, 1, call.threads))
    token_parts = ir.let(ir.clamp(tokens, 1, most_tasks))
    head_parts = ir.let(most_tasks // token_parts)
    # Long shares start on a group, so that whole groups stay whole.
    unit = ir.let(ir.select(tokens > 4 * GROUP * token_parts, GROUP, 1))
    with ir.parallel(token_parts * head_parts) as task:
        bounds = ir.part(tokens, token_parts, task // head_parts)
        first, last = (ir.let(tirx.min(ir.round_up(bound, unit), tokens)) for bound in bounds)
        yield _Share(first, last, head_parts, ir.let(task % head_parts))


class _Writer:
    """Stores runs of tokens: one token, or a whole group, which is transposed in registers.

    A latent cache needs no `values`. Without a slot_mapping, nothing is stored.
    """

    def __init__(
        self, context: Context, pages: Pages, call: Arguments, keys: Rows, values: Rows | None
    ) -> None:
        self._context, self._pages, self._call = context, pages, call
        self._codec, self._keys, self._values = Codec(context.unit, pages, call), keys, values
        pages.check(call)
        slots, capacity = call.slot_mapping.data, ir.let(call["blocks"] * pages.block_size)
        with ir.loop(call.slot_mapping.count) as token:
            message = "slot_mapping[{}] is {}; the cache has {} slots"
            call.require(slots[token] < capacity, message, token, slots[token], capacity)

    def check_range(self, most_tasks: Expr) -> None:
        """Refuse a finite number that a float16 cache would turn into infinity."""
        call, pages = self._call, self._pages
        if pages.rows.format.name != "float16" or self._context.dtype == "float16":
            return
        culprit = ir.stack("int64", 1)
        culprit[0] = -1
        with (
            ir.when(call.slot_mapping.present),
            _shares(call, most_tasks) as share,
            ir.loop(share.first, share.last) as token,
            ir.when(call.slot_mapping.data[token] >= 0),
            ir.loop(*share.heads(call["kv_heads"])) as head,
        ):
            for rows, dim in (self._keys, pages.key_dim), (self._values, pages.value_dim):
                if rows is not None:
                    with ir.when(self._overflows(rows(token, head), dim), rare=True):
                        culprit[0] = token
        message = (
            "token {} has a key or value beyond 65504, which overflows a float16 cache; "
            "use the format scaled16"
        )
        call.require(culprit[0] < 0, message, culprit[0])

    def _overflows(self, row: Pointer, dim: int) -> Expr:
        width = levels.width_for(self._context.unit, dim)
        zeros = ir.splat(0.0, width)
        largest = ir.Cell(zeros)
        with ir.loop(0, dim, width) as at:
            value = levels.load_floats(self._context.unit, row, at, width)
            size = ir.let(ir.llvm("fabs", ir.dtype_of(value), value))
            finite = ir.select(size < ir.splat(float("inf"), width), size, zeros)
            largest.set(tirx.max(largest.live, finite))
        return levels.reduced(tirx.max, [largest.get()]) >= _FLOAT16_OVERFLOW

    def store(self, share: _Share) -> None:
        call, pages = self._call, self._pages
        slots, cursor = call.slot_mapping.data, ir.Cell(share.first)
        with ir.when(call.slot_mapping.present), ir.repeat_while(cursor.live < share.last):
            token = cursor.get()
            slot, grouped = slots[token], ir.Cell(False)
            with ir.when(tirx.all(slot >= 0, slot % GROUP == 0, token + GROUP <= share.last)):
                grouped.set(True)
                with ir.loop(1, GROUP) as step:
                    grouped.set(tirx.all(grouped.live, slots[token + step] == slot + step))
            count = ir.let(ir.select(grouped.get(), GROUP, 1))
            block = ir.let(slot // pages.block_size)
            position = ir.let(slot - block * pages.block_size)
            with ir.when(slot >= 0), ir.loop(*share.heads(call["kv_heads"])) as head:
                keys = pages.slab(call.key_cache, block, head)
                if self._values is None:
                    with ir.loop(count) as nth:
                        stored = keys + (position + nth) * pages.rows.lengths[0]
                        self._codec.encode_latent(self._keys(token + nth, head), stored)
                else:
                    values = pages.slab(call.value_cache, block, head)
                    self._store_run(token, count, head, keys, values, position)
            cursor.add(count)

    def _store_run(
        self, token: Expr, count: Expr, head: Expr, keys: Pointer, values: Pointer, position: Expr
    ) -> None:
        pages = self._pages

        def encoded(rows: Rows, dim: int, slab: Pointer) -> Pointer:
            codes = ir.stack(pages.dtype, GROUP * dim)
            with ir.loop(count) as nth:
                places = (codes + nth * dim).fixed(), pages.scales(slab, dim) + (position + nth)
                self._codec.encode(rows(token + nth, head), dim, *places, is_key=slab is keys)
            return codes

        assert self._values is not None
        key_codes = encoded(self._keys, pages.key_dim, keys)
        value_codes = encoded(self._values, pages.value_dim, values)
        with ir.when(count == GROUP):
            group = (keys + pages.key_group(position)).fixed()
            layout.place_keys(pages, key_codes, pages.key_dim, group)
            group = (values + pages.value_group(position)).fixed()
            layout.place_values(pages, value_codes, pages.value_dim, group)
        with ir.otherwise():
            layout.place_key(pages, key_codes, keys, position)
            layout.place_value(pages, value_codes, values, position)


def cache_write(context: Context) -> None:
    pages, rows = Pages(context), ("tokens", "kv_heads")
    value = Operand("value", context.dtype, (*rows, pages.value_dim))
    with context.entry(
        Operand("key", context.dtype, (*rows, pages.key_dim)),
        *([] if pages.rows.latent else [value]),
        *pages.parameters(written=True),
        Operand("slot_mapping", "int64", ("tokens",)),
        *pages.scale_parameters(),
    ) as call:
        values = None if pages.rows.latent else partial(_head, call.value)
        writer = _Writer(context, pages, call, partial(_head, call.key), values)
        most_tasks = ir.let(call.key.count // _GRAIN)
        writer.check_range(most_tasks)
        with _shares(call, most_tasks) as share:
            writer.store(share)


def _rotary_parameters() -> list[Parameter]:
    return [
        Operand("positions", "int64", ("tokens",), optional=True),
        Operand("cos_sin", "float32", ("max_position", "rot_dim"), optional=True),
        Scalar("neox", "int64"),
    ]


@dataclass(frozen=True, eq=False)
class _Rotary:
    """The rotary embedding of a call. Without cos_sin it has no pairs to turn."""

    context: Context
    call: Arguments
    pairs: Expr

    @classmethod
    def checked(cls, context: Context, call: Arguments, most_dims: int) -> _Rotary:
        pairs = ir.Cell(0)
        with ir.when(call.cos_sin.present):
            limit, rot_dim = call.cos_sin.length(0), call.cos_sin.length(1)
            message = f"cos_sin has rot_dim {{}}; wanted an even number up to {most_dims}"
            call.require(tirx.all(rot_dim % 2 == 0, rot_dim <= most_dims), message, rot_dim)
            message = "positions must be an array, since cos_sin is one"
            call.require(call.positions.present, message, kind="TypeError")
            with ir.loop(call["tokens"]) as token:
                position = call.positions.data[token]
                message = "positions[{}] is {}; cos_sin holds positions 0 to {}"
                in_range = tirx.all(position >= 0, position < limit)
                call.require(in_range, message, token, position, limit - 1)
            pairs.set(rot_dim // 2)
        return cls(context, call, pairs.get())

    def turn(self, row: Pointer, token: Expr) -> None:
        """A row of float32, in place."""

        def turn_head(address: Expr, angles: Expr, pairs: Expr, neox: Expr) -> None:
            for is_neox in ir.switch(neox != 0):
                places = Pointer(address, "float32"), Pointer(angles, "float32")
                rotate_head(self.context.unit, *places, pairs, is_neox)

        call = self.call
        with ir.when(self.pairs > 0):
            angles = call.cos_sin.data + call.positions.data[token] * call.cos_sin.stride(0)
            ir.subroutine(turn_head, row.address, angles.address, self.pairs, call.neox)


def _normalise(
    context: Context, given: Pointer, row: Pointer, dim: int, weight: Pointer | None, epsilon: Expr
) -> None:
    schedule = RowSchedule(context.unit, dim, multiple=dim)
    x, weights = schedule.input(given), weight and schedule.input(weight, "weight")
    schedule.output(norms.normalised(x, norms.inverse_rms(x, epsilon), weights), row)
    schedule.run()


def _read_head(
    context: Context, given: Pointer, row: Pointer, dim: int, norm: View, epsilon: Expr
) -> None:
    """Copy into a row of float32, through an RMSNorm if that has a weight."""

    def read_head(source: Expr, result: Expr, weight: Expr, epsilon: Expr) -> None:
        places = Pointer(source, context.dtype), Pointer(result, "float32")
        with ir.when(weight != 0):
            _normalise(context, *places, dim, Pointer(weight, "float32"), epsilon)
        with ir.otherwise():
            convert_row(context.unit, *places, dim)

    ir.subroutine(read_head, given.address, row.address, norm.data.address, epsilon)


def qkv_write(context: Context) -> None:
    """All that lies between a decoder's QKV product and its attention."""
    (_write_latent if context.spec.choice("latent") else _write_heads)(context)


def _write_heads(context: Context) -> None:
    """Without a slot_mapping, qkv holds queries alone."""
    pages, spec = Pages(context), context.spec
    dim = pages.key_dim
    with context.entry(
        Operand("qkv", context.dtype, ("tokens", "heads", dim), written=True),
        *pages.parameters(written=True),
        Operand("slot_mapping", "int64", ("tokens",), optional=True),
        *_rotary_parameters(),
        Operand("query_norm", "float32", (dim,), optional=True),
        Operand("key_norm", "float32", (dim,), optional=True),
        Scalar("epsilon", "float32"),
        *pages.scale_parameters(),
    ) as call:
        kv_heads = ir.let(ir.select(call.slot_mapping.present, call["kv_heads"], 0))
        value_heads = 0 if spec.choice("value_source") == "keys" else kv_heads
        query_heads = ir.let(call["heads"] - kv_heads - value_heads)
        message = "qkv has {} heads; wanted those of q, then {} of k and {} of v"
        call.require(query_heads > 0, message, call["heads"], kv_heads, value_heads)
        rotary = _Rotary.checked(context, call, dim)

        def turned(token: Expr, head: Expr, norm: View) -> Pointer:
            row = ir.stack("float32", dim)
            _read_head(context, _head(call.qkv, token, head), row, dim, norm, call.epsilon)
            rotary.turn(row, token)
            return row

        def key(token: Expr, head: Expr) -> Pointer:
            return turned(token, query_heads + head, call.key_norm)

        def value(token: Expr, head: Expr) -> Pointer:
            given = _head(call.qkv, token, query_heads + value_heads + head)
            if not spec.choice("value_norm"):
                return given
            row = ir.stack("float32", dim)
            _normalise(context, given, row, dim, None, call.epsilon)
            return row

        writer = _Writer(context, pages, call, key, value)
        most_tasks = ir.let(call.qkv.count // _STEP_GRAIN)
        writer.check_range(most_tasks)
        with _shares(call, most_tasks) as share:
            with (
                ir.loop(share.first, share.last) as token,
                ir.loop(*share.heads(query_heads)) as head,
            ):
                query = turned(token, head, call.query_norm)
                convert_row(context.unit, query, _head(call.qkv, token, head), dim)
            writer.store(share)


def _write_latent(context: Context) -> None:
    """The value's channels are normalised. The others are rotated, in each query too."""
    pages, unit = Pages(context), context.unit
    cut, rest = pages.value_dim, pages.key_dim - pages.value_dim
    with context.entry(
        Operand("query", context.dtype, ("tokens", "heads", pages.key_dim), written=True),
        Operand("latent", context.dtype, ("tokens", "kv_heads", pages.key_dim)),
        *pages.parameters(written=True),
        Operand("slot_mapping", "int64", ("tokens",)),
        *_rotary_parameters(),
        Operand("norm", "float32", (cut,), optional=True),
        Scalar("epsilon", "float32"),
        *pages.scale_parameters(),
    ) as call:
        rotary = _Rotary.checked(context, call, rest)

        def read_rest(given: Pointer, row: Pointer, token: Expr) -> None:
            convert_row(unit, given + cut, row, rest)
            rotary.turn(row, token)

        def key(token: Expr, head: Expr) -> Pointer:
            given, row = _head(call.latent, token, head), ir.stack("float32", pages.key_dim)
            _read_head(context, given, row, cut, call.norm, call.epsilon)
            if rest:
                read_rest(given, row + cut, token)
            return row

        writer = _Writer(context, pages, call, key, None)
        elements = call["tokens"] * call["heads"] * rest + call.latent.count
        most_tasks = ir.let(elements // _STEP_GRAIN)
        writer.check_range(most_tasks)
        with _shares(call, most_tasks) as share:
            if rest:
                with (
                    ir.loop(share.first, share.last) as token,
                    ir.loop(*share.heads(call["heads"])) as head,
                ):
                    query, row = _head(call.query, token, head), ir.stack("float32", rest)
                    read_rest(query, row, token)
                    convert_row(unit, row, query + cut, rest)
            writer.store(share)


def cache_copy(context: Context) -> None:
    """Copy whole blocks, pair after pair. As plain bytes, so one kernel serves all formats."""
    value_bytes = "value_bytes" if context.spec.choice("sizes") == "unequal" else "bytes"
    sizes = {"key_cache": "bytes", "value_cache": value_bytes}
    with context.entry(
        *(Operand(name, "uint8", ("blocks", size), written=True) for name, size in sizes.items()),
        Operand("pairs", "int32", ("count", 2)),
    ) as call:
        blocks = call["blocks"]
        for name, size in sizes.items():
            message = f"{name} has {{}} bytes in a block; wanted a multiple of {_COPY_STEP}"
            call.require(call[size] % _COPY_STEP == 0, message, call[size])
        with ir.loop(call["count"]) as pair, ir.loop(2) as side:
            block = ir.let(ir.index(call.pairs.row(pair)[side]))
            message = "pairs[{}, {}] is {}; the cache has {} blocks"
            call.require(tirx.all(block >= 0, block < blocks), message, pair, side, block, blocks)
        with ir.loop(call["count"]) as pair:
            for cache in call.key_cache, call.value_cache:
                source, copy = (cache.row(ir.index(call.pairs.row(pair)[side])) for side in (0, 1))
                with ir.loop(0, cache.length(1), _COPY_STEP) as at:
                    copy.store(at, source.load(at, _COPY_STEP))
