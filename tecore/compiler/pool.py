"""Runs the compiler in worker processes.

The serving process then never holds TVM's memory, cannot be aborted by LLVM, and can compile on
several cores. A worker leaves when it has been idle for a while, or when its parent does.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from typing import Any

from tecore.compiler.request import CompileError, compiler_digest, require_compiler

# The parent decides what Ctrl-C means.
_START = """\
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = sys.argv[2:]
from tecore.compiler.worker import serve
serve(sys.argv[1])
"""


class _Worker:
    def __init__(self) -> None:
        require_compiler()
        command = [sys.executable, "-c", _START, compiler_digest(), *map(os.path.abspath, sys.path)]
        # Answers come back on its standard input, where nothing that it prints can mix with them.
        self.channel, theirs = socket.socketpair()
        with theirs:
            for end in self.channel, theirs:
                end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
            self.process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL
            )
        _running.add(self.process)

    def call(self, request: bytes) -> Any:
        self.channel.sendall(request)
        with self.channel.makefile("rb") as answers:
            return pickle.load(answers)

    def stop(self) -> int:
        _running.discard(self.process)
        self.process.kill()
        self.channel.close()
        return self.process.wait()


_idle: list[_Worker] = []
_running: set[subprocess.Popen[bytes]] = set()  # of the idle workers and the busy ones


def run(module: str, function: str, *arguments: Any) -> Any:
    """Call a function of the compiler. Safe from several threads, each of which gets a worker."""
    request = pickle.dumps((module, function, arguments))
    while True:
        try:
            worker, fresh = _idle.pop(), False
        except IndexError:
            worker, fresh = _Worker(), True
        try:
            answer = worker.call(request)
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            status = worker.stop()
            if fresh or status == -signal.SIGTERM:
                raise CompileError(f"the compiler's process ended with status {status}") from None
            continue  # it had timed out
        except BaseException:
            worker.stop()
            raise
        _idle.append(worker)
        if isinstance(answer, CompileError):
            raise answer
        return answer


def stop_workers() -> None:
    with contextlib.suppress(IndexError):
        while True:
            _idle.pop().stop()


@atexit.register
def _end_workers() -> None:
    """After Ctrl-C, some may still be compiling for a background thread."""
    stop_workers()
    for process in list(_running):
        process.terminate()


def _disown_workers() -> None:
    """A forked child starts workers of its own."""
    while _idle:
        _idle.pop().channel.close()
    while _running:
        _running.pop().poll()  # not our child, so it counts as ended


os.register_at_fork(after_in_child=_disown_workers)
