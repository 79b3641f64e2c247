"""How operands lie in memory for a micro-kernel, and the kernel that packs weights."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import te, tirx

from tecore import ir
from tecore.catalog import matmul
from tecore.catalog.spec import MAX_FEATURES, MAX_INT8_DEPTH
from tecore.formats.panels import BARE_MULTIPLE, HEADER_BYTES, Column, Panels
from tecore.formats.weights import FORMATS
from tecore.intrinsics import Instruction, MicroKernel
from tecore.ir import Expr, Pointer
from tecore.ir.entry import ANY_SHAPE, Arguments, Operand
from tecore.runtime.abi import ANY_ORDER_WORD
from tecore.schedules.context import Context
from tecore.schedules.rowwise.sweeps import RowSchedule

# The input that each column of grouped weights belongs to.
ORDER = Operand("order", "int32", ("ordered",), optional=True)


@dataclass(frozen=True, eq=False)
class PackedRow:
    """One row of A, which is laid out as [row block][step][row in block][k]."""

    start: Pointer
    rows: int
    depth: int

    @classmethod
    def at(cls, a: Pointer, instruction: Instruction, stride: Expr, row: Expr) -> PackedRow:
        """`stride` counts the elements of one row, so a block of rows takes several strides."""
        m, k = instruction.rows, instruction.depth
        return cls((a + (row // m * m * stride + row % m * k)).fixed(), m, k)

    @property
    def dtype(self) -> str:
        return self.start.dtype

    def store(self, start: Expr, value: Expr) -> None:
        lanes, k = ir.lanes_of(value), self.depth
        if self.rows == 1:
            self.start.store(start, value)
        elif lanes == 1:
            self.start.store(start // k * k * self.rows + start % k, value)
        else:
            value = ir.let(value)
            for first in range(0, lanes, k):
                self.start.store(
                    (start + first) * self.rows, ir.pick(value, range(first, first + k))
                )


def plain_panels(context: Context) -> tuple[MicroKernel, Panels]:
    kernel = context.choose_micro_kernel()
    instruction = kernel.instruction
    columns = context.knob("tile_columns")
    if context.spec.choice("bare"):
        columns = math.gcd(columns, BARE_MULTIPLE)
    panels = Panels(FORMATS[instruction.b_dtype], columns, instruction.depth)
    context.layout = panels.layout
    return kernel, panels


def _check_size(panels: Panels, call: Arguments, n: Expr, k: Expr) -> None:
    found, wanted = call.panels.count, panels.nbytes(n, k)
    call.require(found == wanted, "panels has {} bytes; wanted {}", found, wanted)


def read_header(panels: Panels, call: Arguments) -> tuple[Expr, Expr]:
    """N and K of the argument `panels`, which must have been packed for this kernel."""
    call.require(call.panels.count >= HEADER_BYTES, "panels does not hold packed weights")
    layout, n, k = (call.panels.data.view("int64")[word] for word in range(3))
    message = "panels was packed for layout {}, but this kernel reads layout {}; pack it again"
    call.require(layout == panels.identity, message, layout, panels.identity)
    sane = tirx.all(n >= 0, n <= MAX_FEATURES, k >= 0, k <= MAX_FEATURES)
    call.require(sane, "panels does not hold packed weights")
    _check_size(panels, call, n, k)
    return n, k


def open_panels(panels: Panels, call: Arguments) -> tuple[Expr, Expr, Pointer]:
    """N, K and the first panel."""
    return *read_header(panels, call), (call.panels.data + HEADER_BYTES).fixed()


def bare_operand(name: str, panels: Panels, written: bool = False) -> Operand:
    return Operand(name, panels.format.name, ("stacked", "depth"), written, dense_axes=2)


def open_bare(panels: Panels, call: Arguments) -> tuple[Expr, Expr, Pointer]:
    """The same for panels with no header or padding, which have the shape of their matrix."""
    n, k = call["stacked"], call["depth"]
    message = f"panels has N = {{}} and K = {{}}; wanted multiples of {BARE_MULTIPLE}"
    call.require(tirx.all(n % BARE_MULTIPLE == 0, k % BARE_MULTIPLE == 0), message, n, k)
    return n, k, call.panels.data.view("uint8").fixed()


def check_order(call: Arguments, k: Expr) -> None:
    """A routed kernel may be given one order for each expert."""
    with ir.when(call.order.present):
        count, worst = call.order.count, ir.Cell(tirx.const(0, "uint32"))
        fits = tirx.any(count == k, count == getattr(call, "experts", 1) * k)
        call.require(fits, "order has {} entries; wanted K, {}", count, k)
        with ir.loop(count) as at:
            worst.set(tirx.max(worst.live, call.order.data.view("uint32")[at]))
        call.require(ir.index(worst.get()) < tirx.max(k, 1), "order has an entry outside K")


def check_limits(call: Arguments, n: Expr, k: Expr, deepest: int = MAX_FEATURES) -> None:
    message = f"weight has N = {{}} and K = {{}}; the limits are {MAX_FEATURES} and {deepest}"
    call.require(tirx.all(n <= MAX_FEATURES, k <= deepest), message, n, k)


def write_header(panels: Panels, call: Arguments, n: Expr, k: Expr) -> None:
    _check_size(panels, call, n, k)
    call.panels.data.clear(HEADER_BYTES)
    for word, value in enumerate((panels.identity, n, k)):
        call.panels.data.view("int64")[word] = value


def may_cut_k(call: Arguments) -> Expr:
    return call.panels.data.view("int64")[ANY_ORDER_WORD] != 0


@contextmanager
def spread(parts: Expr, threads: Expr, worth_threads: Expr = True) -> Iterator[tuple[Expr, Expr]]:
    """In parallel, each thread's range of `parts`, which may be empty.

    However many there are, a part that lies some way through the weights goes to the thread that
    lies as far through the team. So it is read on the NUMA node that packed it.
    """
    tasks = ir.let(ir.select(tirx.all(parts > 1, worth_threads), threads, 1))
    with ir.parallel(tasks) as task:
        yield ir.part(parts, tasks, task)


@contextmanager
def each_panel(
    call: Arguments, panels: Panels, n: Expr, k: Expr, header: int = HEADER_BYTES
) -> Iterator[tuple[Pointer, Expr, Expr]]:
    """Each panel's memory, first column and count of columns. Threads take the shares that they
    will read, so each is the first to touch its own pages."""
    count = ir.let(ir.ceil_div(n, panels.columns))
    with spread(count, call.threads, n * k >= 1 << 17) as share:
        with ir.loop(*share) as nth:
            panel = call.panels.data.view("uint8") + (header + nth * panels.panel_bytes(k))
            first = ir.let(nth * panels.columns)
            yield panel.fixed(), first, ir.let(tirx.min(panels.columns, n - first))


def check_features(
    call: Arguments, names: tuple[str, str], found: tuple[Expr, Expr], wanted: tuple[Expr, Expr]
) -> None:
    for name, letter, length, expected in zip(names, "KN", found, wanted, strict=True):
        message = (
            f"{name} has length {{}} in its last dimension; wanted the weights' {letter}, {{}}"
        )
        call.require(length == expected, message, length, expected)


def pack_weights(context: Context) -> None:
    """Fill `panels`, and for int8 the per-column data, which the oneDNN kernels need alone."""
    dtype, (_, panels) = context.dtype, plain_panels(context)
    is_int8 = dtype == "int8"
    column_data = [
        Operand("columns", "float32", (4, "n"), written=True),
        Operand("weight_scale", "float32", (ANY_SHAPE, "scales")),
        Operand("bias", "float32", (ANY_SHAPE, "n"), optional=True),
    ]
    with context.entry(
        Operand("panels", "uint8", ("bytes",), written=True, optional=is_int8),
        Operand("weight", dtype, ("n", "k")),
        *(column_data if is_int8 else []),
    ) as call:
        n, k = call["n"], call["k"]
        check_limits(call, n, k, MAX_INT8_DEPTH if is_int8 else MAX_FEATURES)
        if is_int8:
            scales = call["scales"]
            message = "weight_scale has {} elements; wanted 1 or N, {}"
            call.require(tirx.any(scales == 1, scales == n), message, scales, n)
        with ir.when(call.panels.present):
            write_header(panels, call, n, k)
        with each_panel(call, panels, n, k) as (panel, first, width):
            with ir.when(call.panels.present):
                _pack_panel(call, panels, panel.view(dtype), first, width)
            if is_int8:
                with ir.loop(first, first + width) as column:
                    _describe_column(context, call, column)


def pack_bare(context: Context) -> None:
    _, panels = plain_panels(context)
    weight = Operand("weight", context.dtype, ("stacked", "depth"))
    with context.entry(bare_operand("panels", panels, written=True), weight) as call:
        n, k, _ = open_bare(panels, call)
        with each_panel(call, panels, n, k, header=0) as (panel, first, width):
            _pack_panel(call, panels, panel.view(context.dtype), first, width)


def _pack_panel(call: Arguments, panels: Panels, panel: Pointer, first: Expr, width: Expr) -> None:
    k, depth, columns = call.weight.length(1), panels.depth, panels.columns
    padded = ir.let(panels.padded(k))
    block = 8 * panels.block  # this much of the panel stays in L1 while it is filled
    with ir.loop(0, padded, block) as start:
        count = ir.let(tirx.min(block, k - start))
        with ir.when(tirx.any(width < columns, start + block > k)):
            (panel + start * columns).clear(tirx.min(block, padded - start) * columns)
        with ir.loop(width) as column:
            target = panel + (start * columns + column * depth)
            interleave(call.weight.row(first + column) + start, count, target, panels)


def interleave(source: Pointer, count: Expr, target: Pointer, panels: Panels) -> None:
    """Copy `count` weights of one column to their places among the other columns'."""
    depth, columns = panels.depth, panels.columns
    whole = ir.let(count // depth * depth)
    with ir.loop(0, whole, depth) as at:
        target.store(at * columns, source.load(at, depth))
    with ir.loop(whole, count) as at:
        target[whole * columns + at - whole] = source[at]


def _describe_column(context: Context, call: Arguments, column: Expr) -> None:
    schedule = RowSchedule(context.unit, call["k"])
    weights: te.Tensor = schedule.input(call.weight.row(column))
    (total,) = schedule.run(matmul.column_sum(weights))
    scale = call.weight_scale.data[ir.select(call["scales"] == 1, 0, column)]
    call.columns.row(int(Column.SCALE))[column] = scale
    call.columns.row(int(Column.SUM)).view("int32")[column] = total
    call.columns.row(int(Column.AZP_ADJ))[column] = scale * total
    call.columns.row(int(Column.BIAS))[column] = 0.0
    with ir.when(call.bias.present):
        call.columns.row(int(Column.BIAS))[column] = call.bias.data[column]
