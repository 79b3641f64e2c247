"""A linear layer in which each row has its own expert: the GEMM's blocks, over sorted rows.

The experts' weights are one matrix, stacked along N. Work is laid end to end as (expert, block of
its rows, panel) and cut into slices of equal cost, so it is even however the rows are routed.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from tecore import ir
from tecore.catalog.experts import MAX_EXPERTS
from tecore.catalog.fp8 import FORMAT_NAMES as FP8_NAMES
from tecore.ir import Expr, Pointer
from tecore.ir.entry import ANY_SHAPE, ROWS, Arguments, Operand, Scalar
from tecore.schedules.context import Context
from tecore.schedules.gemm import packing
from tecore.schedules.gemm.driver import Blocks, product_of
from tecore.schedules.gemm.forms import form_of
from tecore.schedules.gemm.fp8 import Fp8Product
from tecore.schedules.gemm.grouped import GroupedProduct
from tecore.schedules.gemm.product import DECODE_ROWS
from tecore.schedules.gemm.sharing import FETCH_COST, PACK_COST

_SLICES_PER_THREAD = 4  # in a prefill, where threads take them as they finish


class _Routed:
    def __init__(self, context: Context) -> None:
        is_fp8 = context.spec.choice("weights") in FP8_NAMES
        self.context, self.product = context, Fp8Product(context) if is_fp8 else product_of(context)
        self.form = form_of(context, self.product.instruction.a_offset)
        self.form.out_dtype = "float32"

    def build(self) -> None:
        form, product = self.form, self.product
        if bare := bool(self.context.spec.choice("bare")):
            stored = packing.bare_operand("panels", product.panels)
        else:
            stored = Operand("panels", "uint8", ("bytes",))
        _, *usual = form.parameters(
            stored,
            *product.parameters(),
            Operand("ids", "int32", (ANY_SHAPE, "pairs")),
            Scalar("experts", "int64"),
        )
        out = Operand("out", "float32", ("pairs", "width"), written=True)
        usual[0] = Operand("input", form.input_dtype, (ROWS, "k"))
        with self.context.entry(out, *usual) as call:
            self.call: Arguments = call
            self._check(*(packing.open_bare if bare else packing.open_panels)(product.panels, call))
            with ir.when(call.out.count == 0):
                ir.finish()
            arrays = ("int64", call["pairs"]), ("int64", call.experts + 2), ("int64", 1)
            with ir.scratch(*arrays) as (self.pairs, self.starts, counter):
                self._sort()
                self._share_out(counter)

    def _check(self, n: Expr, k: Expr, weights: Pointer) -> None:
        call, self.n, self.k, self.weights = self.call, n, k, weights
        experts, width, pairs, rows = call.experts, call["width"], call["pairs"], call["rows"]
        message = f"there are {{}} experts; wanted 1 to {MAX_EXPERTS}"
        call.require(tirx.all(experts > 0, experts <= MAX_EXPERTS), message, experts)
        found = call["k"], experts * width
        packing.check_features(call, ("input", "out"), found, (self.form.ratio * k, n))
        self.form.check_columns(call, n)
        self.share = ir.let(pairs // tirx.max(rows, 1))  # of the pairs, to each row of the input
        message = "ids has {} entries; wanted a multiple of the {} rows of input"
        call.require(self.share * rows == pairs, message, pairs, rows)
        with ir.loop(pairs) as pair:
            expert = ir.index(call.ids.data[pair])
            message = "ids holds {}; wanted an expert from 0 to {}"
            call.require(tirx.all(expert >= 0, expert < experts), message, expert, experts - 1)
        self.form.check(call)
        self.product.check(call, k)

    def _sort(self) -> None:
        """Afterwards expert e has pairs[starts[e]:starts[e + 1]], in their order."""
        call, starts = self.call, self.starts
        starts.clear(call.experts + 2)
        with ir.loop(call["pairs"]) as pair:
            at = ir.index(call.ids.data[pair]) + 2
            starts[at] = starts[at] + 1
        with ir.loop(call.experts) as expert:
            starts[expert + 2] = starts[expert + 2] + starts[expert + 1]
        with ir.loop(call["pairs"]) as pair:
            at = ir.index(call.ids.data[pair]) + 1
            self.pairs[starts[at]] = pair
            starts[at] = starts[at] + 1

    def _share_out(self, counter: Pointer) -> None:
        call, product, knob = self.call, self.product, self.context.knob
        pairs, width = call["pairs"], call["width"]
        work = tirx.min(pairs, 1 << 16) * (1 + FETCH_COST) * width * self.k
        tasks = ir.let(ir.clamp(work // knob("grain"), 1, call.threads))
        slices = ir.let(
            tasks * ir.select(tirx.all(tasks > 1, pairs > 8 * DECODE_ROWS), _SLICES_PER_THREAD, 1)
        )
        # The height at which packing a slice's rows costs as much as fetching its columns.
        area = (pairs * width // slices * FETCH_COST // PACK_COST).astype("float32")
        balanced = ir.index(ir.llvm("sqrt", "float32", area))
        most = tirx.min(tirx.max(balanced, DECODE_ROWS), knob("block_rows"))
        self.height = ir.let(ir.round_up(tirx.min(most, pairs), product.tile_rows))
        total = ir.Cell(0)
        with self._each_block() as (_, rows, panels):
            total.add(_cost(rows) * (panels[1] - panels[0]))
        cost, counter[0] = total.get(), tasks
        with ir.parallel(tasks) as task:
            blocks, taken = Blocks(self.context, product, self.k, self.height), ir.Cell(task)
            with blocks.workspace(self.form.spare_floats) as self.form.spare:
                with ir.repeat_while(taken.live < slices):
                    self._run_slice(blocks, *ir.part(cost, slices, taken.get()))
                    taken.set(ir.wrapper("tecore_take_next", "int64", counter.address))

    @contextmanager
    def _each_block(self) -> Iterator[tuple[Expr, tuple[Expr, Expr], tuple[Expr, Expr]]]:
        """Each chosen expert, a block of its sorted rows, and the panels that hold its columns."""
        columns, width = self.product.panels.columns, self.call["width"]
        with ir.loop(self.call.experts) as expert:
            first, count = (
                self.starts[expert],
                ir.let(self.starts[expert + 1] - self.starts[expert]),
            )
            with ir.when(count > 0):
                panels = expert * width // columns, ir.ceil_div((expert + 1) * width, columns)
                blocks = ir.let(ir.ceil_div(count, self.height))
                with ir.loop(blocks) as block:
                    top, bottom = ir.part(count, blocks, block)
                    rows = ir.let(first + top), ir.let(first + bottom)
                    yield expert, rows, (ir.let(panels[0]), ir.let(panels[1]))

    def _run_slice(self, blocks: Blocks, low: Expr, high: Expr) -> None:
        call, form, width, passed = self.call, self.form, self.call["width"], ir.Cell(0)
        counter = ir.stack("int64", 1)
        with self._each_block() as (expert, rows, panels):
            each, count, before = ir.let(_cost(rows)), ir.let(panels[1] - panels[0]), passed.get()
            passed.add(each * count)
            first, last = (
                ir.let(panels[0] + ir.clamp(ir.ceil_div(bound - before, each), 0, count))
                for bound in (low, high)
            )
            left = ir.let(expert * width)
            if isinstance(self.product, GroupedProduct):
                skipped = ir.select(call.order.count > self.k, expert * self.k, 0)
                self.product.order = (call.order.data + skipped).fixed()
            form.source = lambda slot: call.input.row(self.pairs[slot] // self.share)
            form.target = lambda slot: call.out.row(self.pairs[slot]) + (0 - left)

            def write(slot: Expr, acc: Pointer, start: Expr, length: Expr, state: Pointer) -> None:
                # The first and last panels may hold columns of the neighbouring experts.
                own = ir.let(tirx.max(start, left))
                length = ir.let(tirx.min(start + length, left + width) - own)
                form.epilogue(slot, acc + (own - start), own, length, state)

            with ir.when(first < last):
                counter[0] = 0
                blocks.run(self.weights, self.n, rows, (first, last), form.prologue, write, counter)


def _cost(rows: tuple[Expr, Expr]) -> Expr:
    """Of one panel."""
    return rows[1] - rows[0] + FETCH_COST


def linear(context: Context) -> None:
    _Routed(context).build()
