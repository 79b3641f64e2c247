"""How a team's members wait for each other.

No two threads write one line: each member hears from a few below it in a tree, and then tells the
one above.
"""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from tecore import ir
from tecore.compiler.support import records, threads
from tecore.compiler.support.records import WRITERS_CPU, Member, Team, acquire, record, release
from tecore.ir import Expr, Pointer
from tecore.ir.memory import CACHE_LINE

SPINS, CROWDED_SPINS = 4096, 8  # pauses before a thread offers its CPU to another
# On a busy host, a virtual CPU that sleeps comes back late, and then the others fall asleep too.
_YIELDS, _SLEEP_MICROSECONDS = 65536, 50
_LOOK_EVERY = 32
_FAN_IN = 8
_FETCH_BYTES = 256 << 10  # half of the smallest L2
_FETCH_LINES = 8  # between two looks at the awaited word


def wait(me: Pointer, words: Pointer, word: int, until: Callable[[Expr], Expr]) -> Expr:
    """Fetch weights, then spin, then yield, then sleep. Returns the word."""
    seen, turns = ir.Cell(acquire(words, word)), ir.Cell(0)
    with ir.repeat_while(tirx.Not(until(seen.live))):
        at, spins = me[Member.FETCH_AT], me[Member.SPINS]
        with ir.when(at < me[Member.FETCH_STOP]):
            for line in range(_FETCH_LINES):
                Pointer(at, "uint8").prefetch(line * CACHE_LINE, locality=2)
            me[Member.FETCH_AT] = at + _FETCH_LINES * CACHE_LINE
        with ir.otherwise():
            turns.add(1)
            # A thread that needs this CPU cannot answer while this one spins.
            with ir.when(tirx.all(turns.get() <= spins, turns.get() % _LOOK_EVERY == 0)):
                shared = acquire(words, WRITERS_CPU) == threads.present_cpu()
                turns.set(ir.select(shared, spins + 1, turns.live))
            with ir.when(turns.get() <= spins):
                ir.wrapper("tecore_pause", "int32")
            with ir.otherwise():
                with ir.when(turns.get() <= spins + _YIELDS):
                    ir.wrapper("sched_yield", "int32")
                with ir.otherwise():
                    ir.wrapper("usleep", "int32", threads.int32(_SLEEP_MICROSECONDS))
        seen.set(acquire(words, word))
    return seen.get()


def signal(words: Pointer, word: int, value: Expr) -> None:
    """Write a word that others `wait` for."""
    release(words, WRITERS_CPU, threads.present_cpu())
    release(words, word, value)


def aim_fetch(me: Pointer, team: Pointer) -> None:
    """From now on, wait by fetching the start of this member's share of what the mailbox names."""
    start, size = acquire(team, Team.FETCH), acquire(team, Team.FETCH_BYTES)
    with ir.when(start != me[Member.FETCHING]):
        first, stop = ir.part(size, me[Member.SIZE], me[Member.INDEX])
        me[Member.FETCHING], me[Member.FETCH_AT] = start, start + first
        me[Member.FETCH_STOP] = start + tirx.min(stop, first + _FETCH_BYTES)


def report(me: Pointer, word: Member) -> None:
    """Set `word` to the present post, once all below who have a task have done so."""
    team, first = record(me[Member.TEAM]), ir.let(me[Member.INDEX] * _FAN_IN + 1)
    post, taking_part = team[Team.POST], tirx.min(team[Team.TASKS], me[Member.SIZE])
    with ir.loop(first, tirx.min(first + _FAN_IN, taking_part)) as below:
        wait(me, records.member_of(team, below), word, lambda seen: seen == post)
    signal(me, word, post)


def vote(me: Pointer) -> None:
    """Say that this member has its scratch, needs none, or has marked the stage as failed."""
    me[Member.OWES_VOTE] = 0
    report(me, Member.VOTED)


def await_votes(me: Pointer) -> None:
    team = record(me[Member.TEAM])
    post = team[Team.POST]
    wait(me, records.member_of(team, 0), Member.VOTED, lambda seen: seen == post)
