"""The attention kernel's outer level: checks, the queue of work items, and merging split keys.

In the fixed order, a row's keys are cut into tiles and segments at fixed positions. Each segment
starts a softmax of its own, and those are folded from first to last, by one thread or after many.
So a row's bits depend on its own request alone.
"""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from tecore import ir
from tecore.catalog import scoring
from tecore.catalog.elementary import LOG2_E
from tecore.catalog.scoring import ArrayForm, TracedScore
from tecore.formats.kv import GROUP
from tecore.intrinsics import amx
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Arguments, Operand, Scalar
from tecore.runtime.abi import PlanRequest
from tecore.schedules.attention import plan as plans
from tecore.schedules.attention.item import ItemSchedule, Range
from tecore.schedules.attention.item_rows import Item
from tecore.schedules.attention.key_tile import Groups
from tecore.schedules.attention.paging import Pages
from tecore.schedules.attention.plan import BatchEntry
from tecore.schedules.attention.results import Results, record_floats
from tecore.schedules.attention.scoring import ScoreFunction, parameters
from tecore.schedules.attention.softmax import Logits
from tecore.schedules.context import Context

_GRAIN = 1 << 16  # multiply-adds of QK worth a thread
_MERGE_GRAIN = 1 << 12  # floats of partial results worth a thread that is standing by
_MAX_PARTIAL_FLOATS = 1 << 28
_FIXED_TILE, _SEGMENT = 256, 512  # keys
_SEGMENT_GROUPS = _SEGMENT // GROUP
_MAX_SEGMENT_ROWS = 1 << 15  # of one request's partial results; more rows are parallel enough


class _Attention:
    def __init__(self, context: Context) -> None:
        self.context, self.pages = context, Pages(context)
        self.fixed = context.spec.choice("order") == "fixed"
        self.traced = TracedScore.in_spec(context.spec)
        self.partial_stride = record_floats(self.pages.value_dim)

    def build(self) -> None:
        dtype, rows = self.context.dtype, ("tokens", "heads")
        with self.context.entry(
            Operand("query", dtype, (*rows, self.pages.key_dim)),
            *self.pages.parameters(written=False),
            Operand("output", dtype, (*rows, self.pages.value_dim), written=True),
            Operand("plan", "int32", ("words",)),
            *plans.batch_parameters(),
            Scalar("scale", "float32"),
            Scalar("softcap", "float32"),
            Operand("alibi_slopes", "float32", ("heads",), optional=True),
            Operand("s_aux", "float32", ("heads",), optional=True),
            Operand("s_aux_bfloat16", "bfloat16", ("heads",), optional=True),
            *self.pages.scale_parameters(),
            *(parameters(self.traced) if self.traced else []),
        ) as call:
            self.call: Arguments = call
            items, partial_rows, work = self._check()
            logits = self._logits()
            self.results = Results(self.context, call, self.pages, logits.factor)
            tasks = ir.let(ir.clamp(work // _GRAIN, 1, tirx.min(items, call.threads)))
            partial_floats = partial_rows * self.partial_stride
            with ir.scratch(("int64", 1), ("float32", partial_floats)) as (counter, self.partials):
                counter[0] = 0
                with ir.team(tasks):
                    with ir.parallel(tasks):
                        for on_amx in ir.switch(amx.usable()) if self.pages.amx else [False]:
                            shape = self.pages, self.group, logits, _FIXED_TILE * self.fixed
                            schedule = ItemSchedule(self.context, call, *shape, on_amx)
                            self._work_through(schedule, counter, items)
                    with ir.when(partial_rows > 0):
                        self._merge_all(partial_rows, tasks)

    def _logits(self) -> Logits:
        call, scale = self.call, self.call.scale
        if self.pages.fp8:
            scale = ir.let(scale * (call.k_scale * self.pages.fp8.shortfall))
            call.require(tirx.abs(scale) < 1e38, "scale times k_scale overflows")
        slopes = ArrayForm("alibi_slopes", "float32", 1)
        functions = [
            (ir.let(call.softcap != 0.0), self._built_in(scoring.soft_cap)),
            (call.alibi_slopes.present, self._built_in(scoring.alibi, slopes)),
        ]
        if self.traced:
            functions.append((ir.as_expr(True), self._users_function(self.traced)))
        else:
            alone = tirx.Not(tirx.any(*(applies for applies, _ in functions)))
            functions.append((tirx.all(alone, scale <= 1e-20), self._built_in(scoring.unchanged)))
        adjusted = ir.let(tirx.any(*(applies for applies, _ in functions)))
        factor = ir.let(ir.select(adjusted, LOG2_E, scale * LOG2_E))
        return Logits(scale, functions, adjusted, factor)

    def _built_in(self, function: Callable[..., Expr], *forms: ArrayForm) -> ScoreFunction:
        """Its arguments are the kernel's own, and are checked as those."""
        traced = TracedScore.of(function, function.__name__, forms)
        given = {each.name: getattr(self.call, each.name) for each in traced.arguments}
        return ScoreFunction(self.context.unit, traced, given)

    def _users_function(self, traced: TracedScore) -> ScoreFunction:
        call, names = self.call, [each.name for each in traced.arguments]
        given = {name: getattr(call, scoring.parameter_name(name)) for name in names}
        function = ScoreFunction(self.context.unit, traced, given)
        function.check_lengths(call)
        with ir.loop(call["requests"]) as index:
            function.check_reads(call, BatchEntry.read(call, index))
        return function

    def _check(self) -> tuple[Expr, Expr, Expr]:
        """Returns the counts of items, of rows of partial results, and of multiply-adds."""
        call, plan = self.call, self.call.plan.data
        self.pages.check(call)
        self.group = plans.check_heads(
            call, ("query", "key_cache"), call["heads"], call["kv_heads"]
        )
        for name in "scale", "softcap":
            finite = tirx.abs(getattr(call, name)) < float("inf")
            call.require(finite, f"{name} is infinite or NaN; wanted a finite number")
        requests = call["requests"]
        stale = "plan was not made for this batch: its seq_lens, query_start_loc or heads differ"
        fits = ir.Cell(call["words"] >= plans.plan_length(requests))
        with ir.when(fits.get()):
            header = plans.header_of(self.context, requests, call["heads"], call["kv_heads"])
            fits.set(
                tirx.all(*(ir.index(plan[word]) == value for word, value in enumerate(header)))
            )

        items, partial_rows, work = ir.Cell(0), ir.Cell(0), ir.Cell(0)
        with plans.checked_requests(call, call["blocks"], self.pages.block_size) as (
            index,
            request,
        ):
            with ir.when(fits.get()):
                record = [ir.index(plans.record_of(plan, index)[word]) for word in PlanRequest]
                queries, keys, rows, splits = record
                same = tirx.all(queries == request.queries, keys == request.keys)
                fits.set(tirx.all(same, rows > 0, splits > 0, splits <= plans.MAX_SPLITS))
            with ir.when(tirx.all(fits.get(), request.queries > 0)):
                counts = self._counts(index, request)
                items.add(counts[0])
                partial_rows.add(counts[1])
                rows = tirx.min(request.queries * self.group, 1 << 12) + plans.KEY_COST
                work.add(tirx.min(rows * call["kv_heads"] * request.typical_keys(), 1 << 24))
        tokens, end = call["tokens"], ir.index(call.query_start_loc.data[requests])
        call.require(end == tokens, "query_start_loc ends at {}; query has {} tokens", end, tokens)
        bounded = partial_rows.get() <= _MAX_PARTIAL_FLOATS // self.partial_stride
        call.require(tirx.all(fits.get(), bounded), stale)
        return items.get(), partial_rows.get(), ir.let(work.get() * self.pages.key_dim)

    def _cut(self, index: Expr, request: BatchEntry) -> tuple[Expr, Expr]:
        """A request's rows in an item, and its splits."""
        call, record = self.call, plans.record_of(self.call.plan.data, index)
        rows = tirx.min(ir.index(record[PlanRequest.ITEM_ROWS]), self.context.knob("item_rows"))
        splits = ir.let(ir.index(record[PlanRequest.SPLITS]))
        if self.fixed:  # keys are split at every segment, or at none
            low, high = request.visible(0, request.queries - 1)
            segments = ir.let(ir.ceil_div(high, _SEGMENT) - low // _SEGMENT)
            room = _MAX_PARTIAL_FLOATS // self.partial_stride // call["requests"]
            affordable = tirx.min(room, _MAX_SEGMENT_ROWS) // call["heads"]
            split = tirx.all(splits > 1, segments * request.queries <= affordable)
            splits = ir.let(ir.select(split, tirx.max(segments, 1), 1))
        return ir.let(rows), splits

    def _counts(self, index: Expr, request: BatchEntry) -> tuple[Expr, Expr]:
        """A request's items, and its rows of partial results."""
        (item_rows, splits), rows = self._cut(index, request), request.queries * self.group
        parts = self.call["kv_heads"] * splits
        return ir.ceil_div(rows, item_rows) * parts, ir.select(splits > 1, rows * parts, 0)

    def _work_through(self, schedule: ItemSchedule, counter: Pointer, items: Expr) -> None:
        taken, index = ir.Cell(-1), ir.Cell(-1)
        first_item, next_item, first_partial, next_partial = (ir.Cell(0) for _ in range(4))

        def take() -> Expr:
            """The next item's number within the present request, or -1 if it is another's."""
            taken.set(ir.wrapper("tecore_take_next", "int64", counter.address))
            return ir.let(ir.select(taken.live < next_item.live, taken.live - first_item.live, -1))

        take()
        spare = self.context.knob("item_rows") * self.partial_stride if self.fixed else 0
        with schedule.workspace(spare) as self.folded, ir.repeat_while(taken.live < items):
            with ir.repeat_while(taken.live >= next_item.live):
                index.add(1)
                counts = self._counts(index.get(), BatchEntry.read(self.call, index.get()))
                first_item.set(next_item.live)
                first_partial.set(next_partial.live)
                next_item.add(counts[0])
                next_partial.add(counts[1])
            present = taken.get()
            number = ir.let(present - first_item.live)
            self._run_item(schedule, index.get(), number, first_partial.get(), take)
            with ir.when(taken.get() == present):
                take()

    def _run_item(
        self,
        schedule: ItemSchedule,
        index: Expr,
        number: Expr,
        first_partial: Expr,
        take: Callable[[], Expr],
    ) -> None:
        request = BatchEntry.read(self.call, index)
        item_rows, splits = self._cut(index, request)
        all_rows = ir.let(request.queries * self.group)
        blocks = ir.let(ir.ceil_div(all_rows, item_rows))
        # One head after another, so its keys stay cached; its last and longest rows come first.
        head, split = ir.let(number // (blocks * splits)), ir.let(number % splits)
        top = ir.let((blocks - 1 - number // splits % blocks) * item_rows)
        rows = ir.let(tirx.min(item_rows, all_rows - top))
        table = self.call.block_table.row(index)
        tokens = (top // self.group, (top + rows - 1) // self.group)
        first, last = schedule.groups_seen(*request.visible(*tokens))

        def groups_of(part: Expr) -> tuple[Expr, Expr]:
            """Those of one split. A segment may lie wholly out of these rows' sight."""
            if not self.fixed:
                start, stop = (first + (last - first) * (part + i) // splits for i in (0, 1))
            else:
                segment = ir.let(request.visible(0, 0)[0] // _SEGMENT + part)
                start = tirx.max(segment * _SEGMENT_GROUPS, first)
                stop = ir.select(splits == 1, last, tirx.min((segment + 1) * _SEGMENT_GROUPS, last))
            return ir.let(start), ir.let(stop)

        def next_item() -> Groups:
            following = take()
            start, stop = groups_of(following % splits)
            count = ir.select(following < 0, 0, stop - start)
            return Groups(following // (blocks * splits), start, count)

        def partial(row: Expr) -> Pointer:
            slot = first_partial + (head * all_rows + schedule.rows.item.top + row) * splits + split
            return (self.partials + slot * self.partial_stride).fixed()

        start, stop = groups_of(split)
        run = self._run_segments if self.fixed else self._run_range
        # All the rows together, and then each alone if they were tainted.
        alone, end = ir.Cell(-1), ir.Cell(0)
        with ir.repeat_while(alone.live < end.live):
            isolated = ir.let(alone.live >= 0)
            own = ir.let(top + tirx.max(alone.live, 0)), ir.let(ir.select(isolated, 1, rows))
            schedule.open(Item(request, table, head, *own, isolated))
            run(schedule, start, stop, splits == 1, partial, next_item)
            with ir.when(schedule.tainted.get(), rare=True):
                end.set(rows)
            alone.add(1)

    def _run_range(
        self,
        schedule: ItemSchedule,
        start: Expr,
        stop: Expr,
        whole: Expr,
        partial: Callable[[Expr], Pointer],
        next_item: Callable[[], Groups],
    ) -> None:
        """One softmax over the groups [start, stop), which may be the rows' `whole` keys."""

        def done(row: Expr) -> None:
            with ir.when(whole):
                self.results.finish(*schedule.rows.place(row), schedule.rows.state(row))
            with ir.otherwise():
                self.results.write(partial(row), schedule.rows.state(row))

        schedule.run(Range(start, stop, stop), next_item, done)

    def _run_segments(
        self,
        schedule: ItemSchedule,
        start: Expr,
        stop: Expr,
        whole: Expr,
        partial: Callable[[Expr], Pointer],
        next_item: Callable[[], Groups],
    ) -> None:
        """The same, folded from a softmax for each segment."""
        results, size = self.results, _SEGMENT_GROUPS
        begin = ir.let(start // size)
        end = ir.let(tirx.max(ir.ceil_div(stop, size), begin + 1))

        def done(row: Expr) -> None:
            folded = self.folded + row * self.partial_stride
            record = Pointer(
                ir.let(ir.select(whole, folded.address, partial(row).address)), "float32"
            )
            with ir.when(segment == begin):
                results.write(record, schedule.rows.state(row))
            with ir.otherwise():
                results.fold(record, schedule.rows.state(row))
            with ir.when(tirx.all(whole, segment == end - 1)):
                results.finish(*schedule.rows.place(row), results.read(record))

        with ir.loop(begin, end) as segment:
            low, high = tirx.max(segment * size, start), tirx.min((segment + 1) * size, stop)
            schedule.run(Range(ir.let(low), ir.let(high), stop), next_item, done)

    def _merge_all(self, partial_rows: Expr, most_tasks: Expr) -> None:
        call, results, stride = self.call, self.results, self.partial_stride
        floats = partial_rows * self.pages.value_dim
        tasks = ir.let(ir.clamp(floats // _MERGE_GRAIN, 1, most_tasks))
        with ir.parallel(tasks) as task:
            first_partial, turn = ir.Cell(0), ir.Cell(task)
            with ir.loop(call["requests"]) as index:
                request = BatchEntry.read(call, index)
                _, splits = self._cut(index, request)
                with ir.when(splits > 1):
                    rows = ir.let(request.queries * self.group)
                    count = ir.let(rows * call["kv_heads"])
                    with ir.loop(turn.get(), count, tasks) as row:
                        parts = self.partials + (first_partial.get() + row * splits) * stride
                        merged = parts.fixed()
                        with ir.loop(1, splits) as split:
                            results.fold(merged, results.read(merged + split * stride))
                        token = request.first_query + row % rows // self.group
                        head = row // rows * self.group + row % self.group
                        results.finish(token, head, results.read(merged))
                    first_partial.add(count * splits)
                    turn.set((turn.live - count) % tasks)


def attention(context: Context) -> None:
    _Attention(context).build()
