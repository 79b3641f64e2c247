"""The causal convolution. Each thread takes some channels, and walks every request's tokens."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from tecore import ir
from tecore.catalog import convolution as maths
from tecore.catalog import norms
from tecore.catalog.slots import JOURNAL_TOKENS
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Arguments, Operand, Scalar
from tecore.schedules.context import Context, Knob, Space
from tecore.schedules.recurrent import batch
from tecore.schedules.recurrent.batch import BatchEntry
from tecore.schedules.rowwise.sweeps import RowSchedule

_GRAIN = 1 << 10  # results worth a thread
_SHARE = 64  # threads take channels in multiples of this

# The channels that are walked together. Their weights and their last inputs should stay in L1.
SPACE = Space(
    lambda spec, target: [Knob("channels", (256, 512, 1024, 2048, 4096), 1024, live=True)]
)


@dataclass(frozen=True, eq=False)
class _Walk:
    """One request's inputs over some channels. Input 0 is the oldest that its state holds."""

    context: Context
    call: Arguments
    request: BatchEntry
    first: Expr  # channel
    channels: Expr
    ring: Pointer  # for the inputs that neither the new state nor the new journal keeps

    @property
    def _reach(self) -> int:
        return self.context.spec["width"] - 1

    def _stored(self, state: Expr, journal: Expr, index: Expr) -> Expr:
        """The address of a row of a state and its journal, laid end to end."""
        call, length = self.call, self.call["channels"]
        in_state = call.states.data + (state * call.states.stride(0) + index * length)
        in_journal = call.journals.data + (journal + (index - self._reach) * length)
        return ir.select(index < self._reach, in_state.address, in_journal.address) + 4 * self.first

    def run(self, journal_stride: Expr) -> None:
        request, reach, width = self.request, self._reach, self._reach + 1
        state = ir.let(ir.select(request.folded > 0, request.write_state, request.read_state))

        def place(index: Expr) -> Pointer:
            kept = self._stored(
                state, request.write_journal * journal_stride, index - request.folded
            )
            passing = self.ring + index % width * self.channels
            address = ir.select(index < request.folded, passing.address, kept)
            return Pointer(ir.let(address), "float32")

        # In place, a row moves only towards the start, so the oldest go first.
        needed = tirx.min(request.folded, request.pending)
        with ir.loop(needed, reach + request.pending) as index:
            address = self._stored(request.read_state, request.read_journal * journal_stride, index)
            source, target = Pointer(ir.let(address), "float32"), place(index)
            with ir.when(source.address != target.address):
                schedule = RowSchedule(self.context.unit, self.channels, compact=True)
                schedule.output(norms.converted(schedule.input(source), "float32"), target)
                schedule.run()
        with ir.loop(request.new) as token:
            inputs = [place(request.pending + token + each) for each in range(width)]
            self._convolve(ir.let(request.first_row + token), inputs)

    def _convolve(self, row: Expr, inputs: list[Pointer]) -> None:
        """The last of `inputs` is where this token's goes."""
        call, gated = self.call, bool(self.context.spec.choice("gates"))
        weights = [call.weight.row(each) + self.first for each in range(len(inputs))]
        names = "out", "x", *(["before", "after"] if gated else [])
        out, x, *gates = (getattr(call, name).row(row) + self.first for name in names)
        for biased in ir.switch(call.bias.present):
            for activated in ir.switch(call.silu != 0):
                schedule = RowSchedule(self.context.unit, self.channels, compact=True)
                before, after = map(schedule.input, gates) if gated else (None, None)
                newest = norms.weighted(schedule.input(x), before)
                schedule.output(newest, inputs[-1])
                y = maths.convolved(
                    [*map(schedule.input, inputs[:-1]), newest],
                    [schedule.input(each, "weight") for each in weights],
                    schedule.input(call.bias.data + self.first, "bias") if biased else None,
                )
                y = norms.weighted(maths.silu(y) if activated else y, after)
                schedule.output(norms.converted(y, out.dtype), out)
                schedule.run()


def causal_conv(context: Context) -> None:
    width, rows = context.spec["width"], ("tokens", "channels")
    maths.check_width(width)
    context.micro_kernel = f"{context.target.name}-vector"
    gates = ["before", "after"] if context.spec.choice("gates") else []
    with context.entry(
        Operand("out", context.dtype, rows, written=True),
        *(Operand(name, context.dtype, rows) for name in ("x", *gates)),
        Operand("weight", "float32", (width, "channels")),
        Operand("bias", "float32", ("channels",), optional=True),
        Scalar("silu", "int64"),
        *batch.parameters((width - 1, "channels"), (JOURNAL_TOKENS, "channels")),
    ) as call:
        batch.check(call)
        journal_stride = batch.journal_stride(call)
        channels, most = call["channels"], context.knob("channels")
        shares = ir.let(ir.ceil_div(channels, _SHARE))
        tasks = ir.clamp(call["tokens"] * channels // _GRAIN, 1, tirx.min(shares, call.threads))
        tasks = ir.let(tasks)
        with ir.parallel(tasks) as task, ir.scratch(("float32", width * most)) as (ring,):
            start, stop = (
                tirx.min(each * _SHARE, channels) for each in ir.part(shares, tasks, task)
            )
            with ir.loop(call["requests"]) as index, ir.loop(start, stop, most) as first:
                count = ir.let(tirx.min(most, stop - first))
                walk = _Walk(context, call, BatchEntry.read(call, index), first, count, ring)
                walk.run(journal_stride)
