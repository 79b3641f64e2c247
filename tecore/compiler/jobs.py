"""Work that threads do in the background, one for each core.

Unlike an executor's, these threads hold up neither Ctrl-C nor the end of the process, and the job
that somebody waits for goes first.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NoReturn, TypeVar

from tecore.targets.cpu import usable_cores

Value = TypeVar("Value")
_MAX_THREADS = 8  # each needs a compiler's process, which takes a second to start


class Job(Generic[Value]):
    def __init__(self, work: Callable[[], Value], queue: collections.deque[Job[Value]]) -> None:
        self._outcome, self._queue = work, queue
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def result(self) -> Value:
        """Wait for it. If it was cancelled, it runs now."""
        self._queue.appendleft(self)
        self.wait()
        return self._outcome()

    def wait(self) -> None:
        with self._unfinished:
            pass

    def _run(self, cancelled: bool) -> None:
        try:
            if not cancelled:
                value = self._outcome()
                self._outcome = lambda: value
        except Exception as error:
            self._outcome = functools.partial(_raise, error)
        finally:
            self._unfinished.release()


def _raise(error: Exception) -> NoReturn:
    raise error


@contextlib.contextmanager
def running(works: Sequence[Callable[[], Value]]) -> Iterator[list[Job[Value]]]:
    """Start them in order. Leaving the block waits for all, and an exception cancels the rest."""
    queue: collections.deque[Job[Value]] = collections.deque()
    jobs = [Job(work, queue) for work in works]
    queue.extend(jobs)
    unclaimed, cancelled = dict.fromkeys(jobs, True), False

    def serve() -> None:
        with contextlib.suppress(IndexError):
            while job := queue.popleft():
                if unclaimed.pop(job, False):  # one step, so two threads cannot both win
                    job._run(cancelled)

    try:
        for _ in range(min(len(jobs), usable_cores(), _MAX_THREADS)):
            threading.Thread(target=serve, name="tecore-compile", daemon=True).start()
        yield jobs
        for job in jobs:
            job.wait()
    finally:
        cancelled = True
