"""Runs the compiler in worker processes.

The serving process then never holds TVM's memory, cannot be aborted by LLVM, and can compile on
several cores. A worker leaves when it has been idle for a while, or when its parent does.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
from typing import Any

from tecore.compiler.request import CompileError

_START = "import sys; sys.path[:] = sys.argv[1:]; from tecore.compiler.worker import serve; serve()"
_idle: list[subprocess.Popen[bytes]] = []


def run(module: str, function: str, *arguments: Any) -> Any:
    """Call a function of the compiler. Safe from several threads, each of which gets a worker."""
    while True:
        try:
            worker, fresh = _idle.pop(), False
        except IndexError:
            command = [sys.executable, "-c", _START, *map(os.path.abspath, sys.path)]
            pipe = subprocess.PIPE
            worker, fresh = subprocess.Popen(command, stdin=pipe, stdout=pipe), True
        assert worker.stdin is not None
        assert worker.stdout is not None
        try:
            pickle.dump((module, function, arguments), worker.stdin)
            worker.stdin.flush()
            answer = pickle.load(worker.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = _stop(worker)
            if fresh:
                raise CompileError(f"the compiler's process ended with status {status}") from None
            continue  # it had timed out
        except BaseException:
            _stop(worker)
            raise
        _idle.append(worker)
        if isinstance(answer, CompileError):
            raise answer
        return answer


def _stop(worker: subprocess.Popen[bytes]) -> int:
    worker.kill()
    with contextlib.suppress(OSError), worker:
        pass
    return worker.wait()


@atexit.register
def stop_workers() -> None:
    while _idle:
        _stop(_idle.pop())


os.register_at_fork(after_in_child=_idle.clear)
