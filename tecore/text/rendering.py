"""Rendering a stranger's Jinja within limits of time, memory and length, in one worker process."""

from __future__ import annotations

import atexit
import contextlib
import marshal
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

# Each limit is for an empty chat, and grows with each byte of the caller's own text.
MAX_SECONDS, _SECONDS_PER_BYTE = 3.0, 2e-6  # of CPU time
MAX_BYTES, _BYTES_PER_BYTE = 256 << 20, 64
MAX_CHARACTERS, _CHARACTERS_PER_BYTE = 1 << 20, 8

_START = (
    "import sys; sys.path[:] = sys.argv[2:]; import runpy; "
    "runpy.run_path(sys.argv[1], run_name='__main__')"
)
_SCRIPT = str(Path(__file__).with_name("jinja_worker.py"))

_lock = threading.Lock()
_idle: list[subprocess.Popen[bytes]] = []  # the worker, between requests


def render(source: str, variables: dict[str, Any]) -> str:
    """`variables` hold only JSON's types. Raises ValueError if the template fails in any way."""
    size = len(marshal.dumps(variables, 2))  # this version writes a repeated string each time
    seconds = MAX_SECONDS + _SECONDS_PER_BYTE * size
    memory = MAX_BYTES + _BYTES_PER_BYTE * size
    length = MAX_CHARACTERS + _CHARACTERS_PER_BYTE * size
    with _lock:
        text, error = _ask((source, variables, memory, length), seconds)
    if error:
        raise ValueError(f"the chat template {error}")
    return text


def _ask(request: tuple[Any, ...], seconds: float) -> tuple[str, str]:
    if _idle and _idle[0].poll() is not None:
        _stop_idle()
    worker = _idle.pop() if _idle else _started()
    assert worker.stdin and worker.stdout
    try:
        marshal.dump((*request, seconds), worker.stdin)
        worker.stdin.flush()
        answer = marshal.load(worker.stdout)
    except (EOFError, BrokenPipeError):
        status = worker.wait()
        _stop(worker)
        if status == -signal.SIGPROF:
            return "", f"runs for more than the limit of {seconds:.1f} s"
        return "", f"failed: the process that renders it ended with status {status}"
    except BaseException:  # after an interrupt, its answer would go to the next request
        _stop(worker)
        raise
    _idle.append(worker)
    return answer


def _started() -> subprocess.Popen[bytes]:
    """In a session of its own, which a terminal's Ctrl-C does not reach."""
    command = [sys.executable, "-S", "-c", _START, _SCRIPT, *map(str, sys.path)]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    )


def _stop(worker: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), worker:
        worker.kill()


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _stop(_idle.pop())


def _leave_to_parent() -> None:
    """A forked child starts its own. To `Popen`, a worker that is no child of ours has ended."""
    global _lock  # noqa: PLW0603
    _lock = threading.Lock()
    _stop_idle()


os.register_at_fork(after_in_child=_leave_to_parent)
