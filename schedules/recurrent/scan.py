"""What the two recurrences share: a head's walk over one request's tokens, a chunk at a time.

The window holds the tokens that S lacks. A chunk joins it from the journal or from the call's
rows. A new chunk's queries meet S and the window's keys in one product, after which each token
needs only the updates before it. Then the chunk is folded into S, or goes to the journal.
So a decode passes over S once, and a prefill does nearly all its work in whole register tiles.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tvm import te, tirx

from tecore import ir
from tecore.catalog import convolution, norms
from tecore.catalog import recurrence as maths
from tecore.catalog.recurrent_ops import check_dims, journal_parts, state_shape
from tecore.catalog.slots import JOURNAL_TOKENS
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Arguments, Operand, Parameter
from tecore.ir.memory import CACHE_LINE
from tecore.ir.views import View
from tecore.schedules.context import Context
from tecore.schedules.recurrent import batch
from tecore.schedules.recurrent.batch import BatchEntry
from tecore.schedules.recurrent.products import Products
from tecore.schedules.rowwise.sweeps import RowSchedule

CHUNK = 16  # tokens. The work within a chunk grows with its square
_GRAIN = 1 << 14  # elements of S, times tokens, worth a thread


class Entries(NamedTuple):
    """One head's tokens, in a journal or in the window."""

    keys: Pointer
    updates: Pointer
    decays: Pointer
    strides: tuple[int, int]  # from one token's key to the next, and from its update

    def at(self, token: Expr) -> Entries:
        """Those from this token on."""
        places = zip(self[:3], (*self.strides, 1), strict=True)
        keys, updates, decays = ((start + token * stride).fixed() for start, stride in places)
        return Entries(keys, updates, decays, self.strides)


class Item(NamedTuple):
    """One head of one request."""

    request: BatchEntry
    head: Expr
    key_head: Expr
    writes_keys: Expr  # to the journal, for all the heads that share them


class Token(NamedTuple):
    """A new token, once its chunk has met S."""

    row: Expr  # of the call
    place: Expr  # in the window
    factor: Expr  # of its value: its strength, or its step
    value: Pointer
    key_products: Pointer  # with S and then with the window's keys, if the rule reads by its keys


class Scan(ABC):
    """A rule says how a token's inputs become its key, its update and its result."""

    reads_by_keys = False

    def __init__(self, context: Context) -> None:
        self.context = context
        self.key_dim, self.value_dim = context.spec["key_dim"], context.spec["value_dim"]
        check_dims(self.key_dim, self.value_dim)
        self.products = Products(context)

    @abstractmethod
    def parameters(self) -> list[Parameter]:
        """Those that follow the shared ones."""

    @abstractmethod
    def gates(
        self, schedule: RowSchedule, steps: te.Tensor, rows: Expr, count: Expr
    ) -> Sequence[te.Tensor]:
        """For `count` tokens from the row `rows`: their time steps, and their values' factors."""

    @abstractmethod
    def prepared(self, row: te.Tensor, is_query: bool) -> te.Tensor:
        """A query or a key as it meets S, in float32."""

    @abstractmethod
    def update(self, token: Token, target: Pointer) -> None: ...

    @abstractmethod
    def finish(self, token: Token, read: Pointer) -> None:
        """Write the token's result, given S^T q."""

    def key_head_of(self, head: Expr) -> tuple[Expr, Expr]:
        """The key head that a head reads, and whether it is the first to."""
        return head // self.group, head % self.group == 0

    def build(self) -> None:
        dtype = self.context.dtype
        keys, values = ("tokens", "key_heads", self.key_dim), ("tokens", "heads", self.value_dim)
        with self.context.entry(
            Operand("out", dtype, values, written=True),
            Operand("query", dtype, keys),
            Operand("key", dtype, keys),
            Operand("value", dtype, values),
            Operand("a", dtype, ("tokens", "heads")),
            Operand("rate", "float32", ("heads",)),
            Operand("bias", "float32", ("heads",)),
            Operand("gate", dtype, values, optional=True),
            *batch.parameters(state_shape("heads", self.key_dim, self.value_dim), ("floats",)),
            *self.parameters(),
        ) as call:
            self.call: Arguments = call
            self._check()
            items = ir.let(call["requests"] * call["heads"])
            work = (call["tokens"] + call["requests"]) * call["heads"] * self._state_floats
            tasks = ir.let(ir.clamp(work // _GRAIN, 1, tirx.min(items, call.threads)))
            wanted = self._scratch()
            with (
                ir.parallel(tasks) as task,
                ir.scratch(*(("float32", size) for size in wanted.values())) as arrays,
            ):
                self.memory = dict(zip(wanted, arrays, strict=True))
                # Spare lanes are computed too. They should hold no denormal, and padding zeros.
                for name in "rows", "updates", "steps", "factors", "remaining", "results":
                    self.memory[name].clear(wanted[name])
                rows, updates, decays = (self.memory[x] for x in ("rows", "updates", "decays"))
                self.window = Entries(rows, updates, decays, (self.key_dim, self.products.columns))
                with ir.loop(task, items, tasks) as number:
                    following = ir.select(number + tasks < items, number + tasks, number)
                    self._walk(self._item(number), self._item(ir.let(following)))

    @property
    def _state_floats(self) -> int:
        return self.key_dim * self.products.columns

    def _scratch(self) -> dict[str, int]:
        lanes = max(CHUNK, self.context.unit.chunk)
        return {
            "rows": (JOURNAL_TOKENS + CHUNK) * self.key_dim,  # keys, then the chunk's queries
            "keys": self.key_dim * JOURNAL_TOKENS,
            "updates": JOURNAL_TOKENS * self.products.columns,
            "results": 2 * CHUNK * self.products.result_stride,
            "decays": JOURNAL_TOKENS + lanes,
            "remaining": JOURNAL_TOKENS,
            "coefficients": JOURNAL_TOKENS,
            "steps": lanes,
            "factors": lanes,
        }

    def _check(self) -> None:
        call = self.call
        heads, key_heads = call["heads"], call["key_heads"]
        self.group = ir.let(heads // tirx.max(key_heads, 1))
        message = "value has {} heads; wanted a multiple of key's {}"
        call.require(self.group * key_heads == heads, message, heads, key_heads)
        self._journal_parts = journal_parts(heads, key_heads, self.key_dim, self.value_dim)
        with ir.when(call.journals.present):
            found, wanted = call.journals.length(1), sum(self._journal_parts)
            call.require(found == wanted, "journals has {} floats a slot; wanted {}", found, wanted)
        batch.check(call)
        self._journal_stride = batch.journal_stride(call)

    def _item(self, number: Expr) -> Item:
        heads = self.call["heads"]
        head = ir.let(number % heads)
        request = BatchEntry.read(self.call, number // heads)
        return Item(request, head, *map(ir.let, self.key_head_of(head)))

    def _state(self, item: Item, slot: Expr) -> Pointer:
        states = self.call.states
        return (states.data + (slot * states.stride(0) + item.head * self._state_floats)).fixed()

    def _journal(self, item: Item, slot: Expr) -> Entries:
        keys, updates, _ = self._journal_parts
        start = self.call.journals.data + slot * self._journal_stride
        return Entries(
            (start + item.key_head * (JOURNAL_TOKENS * self.key_dim)).fixed(),
            (start + (keys + item.head * (JOURNAL_TOKENS * self.value_dim))).fixed(),
            (start + (keys + updates + item.head * JOURNAL_TOKENS)).fixed(),
            (self.key_dim, self.value_dim),
        )

    def _walk(self, item: Item, following: Item) -> None:
        """Meanwhile, what the `following` item starts from is fetched."""
        self.item, request = item, item.request
        pending, folded, total = request.pending, request.folded, ir.let(request.total)
        slot, done = ir.Cell(request.read_state), ir.Cell(0)
        self.shrink = ir.Cell(1.0)
        next_state = self._state(following, following.request.read_state).address
        self._fetch_row(following, following.request.first_row)
        with ir.repeat_while(done.live < total):
            start = done.get()
            is_new, is_folded = ir.let(start >= pending), ir.let(start < folded)
            stop = tirx.min(start + CHUNK, ir.select(is_new, total, pending))
            stop = ir.let(ir.select(is_folded, tirx.min(stop, folded), stop))
            count, held = ir.let(stop - start), ir.let(tirx.max(start - folded, 0))
            state, rows = self._state(item, slot.get()), ir.let(request.first_row + start - pending)
            # A fold would leave memory idle. Without one, the hardware's prefetcher does better.
            upcoming = ir.let(ir.select(tirx.all(is_folded, stop == total), next_state, 0))
            with ir.when(is_new):
                self._load_rows(rows, held, count)
            with ir.otherwise(), ir.loop(count) as nth:
                journal = self._journal(item, request.read_journal)
                self._copy(journal.at(start + nth), self.window.at(held + nth))
                self._advance(ir.let(held + nth))
            self.products.transpose(self.window.keys, held, held + count, self.memory["keys"])
            with ir.when(is_new):
                self._run_chunk(state, rows, held, count, upcoming)
            with ir.when(is_folded):
                slot.set(request.write_state)
                self._fold(state, count, self._state(item, request.write_state), upcoming)
            moves = request.read_journal != request.write_journal
            with ir.when(tirx.all(tirx.Not(is_folded), tirx.any(is_new, moves))):
                journal = self._journal(item, request.write_journal)
                with ir.loop(held, held + count) as place:
                    self._copy(self.window.at(place), journal.at(place), item.writes_keys)
            done.set(stop)

    def schedule(self, length: int) -> RowSchedule:
        return RowSchedule(self.context.unit, length, multiple=length)

    def compute(
        self, length: int, target: Pointer, function: Callable[..., te.Tensor], *sources: Pointer
    ) -> None:
        """target = function(*sources), on rows of this length."""
        schedule = self.schedule(length)
        schedule.output(function(*map(schedule.input, sources)), target)
        schedule.run()

    def of_head(self, view: View, row: Expr, head: Expr) -> Pointer:
        return (view.data + (row * view.stride(0) + head * view.stride(1))).fixed()

    def gathered(self, view: View, rows: Expr, count: Expr, target: Pointer) -> Pointer:
        """This head's number for each of `count` rows, laid side by side at `target`."""
        side_by_side = target.view(view.dtype).fixed()
        target.clear(max(CHUNK, self.context.unit.chunk))
        with ir.loop(count) as nth:
            side_by_side[nth] = view.data[(rows + nth) * view.stride(0) + self.item.head]
        return side_by_side

    def _copy(self, source: Entries, target: Entries, with_key: Expr = True) -> None:
        """One token."""
        same = partial(norms.converted, dtype="float32")
        with ir.when(with_key):
            self.compute(self.key_dim, target.keys, same, source.keys)
        self.compute(self.value_dim, target.updates, same, source.updates)
        target.decays[0] = source.decays[0]

    def _load_rows(self, rows: Expr, held: Expr, count: Expr) -> None:
        """Put a new chunk's decays and keys into the window, and its queries after those."""
        call, memory = self.call, self.memory
        schedule = self.schedule(max(CHUNK, self.context.unit.chunk))
        a = schedule.input(self.gathered(call.a, rows, count, memory["steps"]), "a")
        steps = maths.time_steps(a, call.bias.data[self.item.head])
        steps, factors = self.gates(schedule, steps, rows, count)
        schedule.output(
            maths.decays(steps, call.rate.data[self.item.head]), (self.window.decays + held).fixed()
        )
        schedule.output(factors, memory["factors"])
        schedule.run()
        with ir.loop(count) as nth:
            schedule = self.schedule(self.key_dim)
            for is_query, view in enumerate((call.key, call.query)):
                given = schedule.input(
                    self.of_head(view, rows + nth, self.item.key_head), view.name
                )
                target = self.window.keys + (held + is_query * count + nth) * self.key_dim
                schedule.output(self.prepared(given, bool(is_query)), target.fixed())
            schedule.run()

    def _advance(self, place: Expr) -> None:
        """Decay S and the updates before this place in the window."""
        schedule, remaining = self.schedule(JOURNAL_TOKENS), self.memory["remaining"]
        earlier = schedule.input(remaining, "remaining")
        later, shrink = maths.decayed(earlier, self.shrink.get(), self.window.decays[place], place)
        schedule.output(later, remaining)
        self.shrink.set(*schedule.run(shrink))

    def add_window(self, row: Pointer, products: Pointer, factor: Expr, tokens: Expr) -> None:
        """Add what the first `tokens` updates bring to `factor` S^T x, given x's `products`."""
        memory, scores = self.memory, products + self.products.columns
        self.compute(
            JOURNAL_TOKENS,
            memory["coefficients"],
            lambda x, remaining: maths.coefficients(x, remaining, factor),
            scores,
            memory["remaining"],
        )
        self.products.add(row, memory["coefficients"], self.window.updates, tokens)

    def _run_chunk(
        self, state: Pointer, rows: Expr, held: Expr, count: Expr, upcoming: Expr
    ) -> None:
        products, results, end = self.products, self.memory["results"], ir.let(held + count)
        key_rows = count if self.reads_by_keys else 0
        first = (self.window.keys + (end - key_rows) * self.key_dim).fixed()
        keys = self.memory["keys"]
        products.read(first, ir.let(key_rows + count), state, keys, end, results, upcoming)
        with ir.loop(count) as nth:
            row, place = ir.let(rows + nth), ir.let(held + nth)
            self._fetch_row(self.item, row + CHUNK)
            self._advance(place)
            value = self.of_head(self.call.value, row, self.item.head)
            by_key = (results + nth * products.result_stride).fixed()
            token = Token(row, place, self.memory["factors"][nth], value, by_key)
            self.update(token, (self.window.updates + place * products.columns).fixed())
            read, shrink = (by_key + key_rows * products.result_stride).fixed(), self.shrink.get()
            self.compute(products.columns, read, lambda x: maths.scaled(x, shrink), read)
            self.add_window(read, read, 1.0, place + 1)
            self.finish(token, read)

    def _fetch_row(self, item: Item, row: Expr) -> None:
        """A head's rows lie too far apart for the hardware's prefetcher."""
        call = self.call
        with ir.when(row < item.request.first_row + item.request.new):
            for view in call.query, call.key:
                _fetch(self.of_head(view, row, item.key_head), self.key_dim)
            for view in call.value, call.out:
                _fetch(self.of_head(view, row, item.head), self.value_dim)
            with ir.when(call.gate.present):
                _fetch(self.of_head(call.gate, row, item.head), self.value_dim)

    def write(self, token: Token, result: Callable[[RowSchedule], te.Tensor]) -> None:
        """Write a token's result, after its gate if there is one."""
        call = self.call
        out = self.of_head(call.out, token.row, self.item.head)
        for gated in ir.switch(call.gate.present):
            schedule = self.schedule(self.value_dim)
            y = result(schedule)
            if gated:
                gate = schedule.input(self.of_head(call.gate, token.row, self.item.head), "gate")
                y = norms.weighted(y, convolution.silu(gate))
            schedule.output(norms.converted(y, out.dtype), out)
            schedule.run()

    def _fold(self, source: Pointer, count: Expr, target: Pointer, upcoming: Expr) -> None:
        """Bring the whole window into S, which leaves it empty."""
        updates, columns = self.window.updates, self.products.columns
        with ir.loop(count) as place:
            update, share = (updates + place * columns).fixed(), self.memory["remaining"][place]
            self.compute(columns, update, lambda x: maths.scaled(x, share), update)
        keys, shrink = self.memory["keys"], self.shrink.get()
        self.products.fold(source, shrink, keys, updates, count, target, upcoming)
        self.shrink.set(1.0)


def _fetch(row: Pointer, length: int) -> None:
    for line in range(0, length, CACHE_LINE // ir.ITEM_BYTES[row.dtype]):
        row.prefetch(line, locality=2)
