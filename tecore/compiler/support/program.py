"""Replays recorded kernel calls on one standing team."""

from __future__ import annotations

from tecore import ir
from tecore.compiler.support import records, threads
from tecore.compiler.support.records import Member, Private, Team, record
from tecore.ir import Pointer
from tecore.runtime import abi
from tecore.runtime.abi import Invocation, Launch, Replay, Runtime


def _run_steps(team: Pointer, replay: Pointer, count: ir.Expr) -> None:
    result = ir.stack("int64", 2)
    with ir.loop(replay[Replay.NEXT], replay[Replay.STOP]) as number:
        step = (record(replay[Replay.STEPS]) + number * len(Invocation)).fixed()
        values, arguments = record(step[Invocation.VALUES]), step[Invocation.COUNT]
        values[2 * arguments - 1] = count
        team[Team.NEXT_FETCH], team[Team.NEXT_FETCH_BYTES] = (
            step[Invocation.FETCH],
            step[Invocation.FETCH_BYTES],
        )
        result[0], result[1] = abi.ANY_MESSAGE_BUFFER, replay[Replay.MESSAGE]
        function, handle = step[Invocation.FUNCTION], step[Invocation.HANDLE]
        status = ir.invoke(function, handle, values.address, arguments, result.address)
        with ir.when(threads.int32(status) != 0, rare=True):
            ir.fail()
        replay[Replay.NEXT] = number + 1


def define(module: ir.Module) -> None:
    with records.function(module, Private.RUN_STEPS, "task", "group", "closure") as (_, _, closure):
        words = record(closure)
        _run_steps(record(words[0]), record(words[1]), words[2])

    with records.function(module, Runtime.RUN_PROGRAM, "runtime", "replay") as (address, replay):
        runtime = record(address)
        me, count = threads.current_member(runtime), threads.count(runtime)
        team, words = record(me[Member.TEAM]), ir.stack("int64", 3)
        words[0], words[1], words[2] = team.address, replay, count
        me[Member.ANNOUNCED_TASKS], me[Member.ANNOUNCED_KIND] = count, int(Launch.TEAM)
        team[Team.REPLAYING] = 1
        body = runtime[Private.RUN_STEPS]
        status = ir.invoke(runtime[Runtime.LAUNCH], address, body, words.address)
        team[Team.REPLAYING], team[Team.NEXT_FETCH], team[Team.NEXT_FETCH_BYTES] = 0, 0, 0
        with ir.when(threads.int32(status) != 0):
            ir.fail()
