"""A process that compiles: it reads pickled calls from its parent, and answers each."""

from __future__ import annotations

import os
import pickle
import select
import signal
import sys
import traceback
from typing import Any

from tecore.compiler.request import CompileError

_IDLE_SECONDS = 30


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    no_module: Any = None
    sys.modules["torch"] = no_module  # tvm_ffi would spend seconds importing it
    while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0]:
        try:
            module, function, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            break
        try:
            answer = getattr(__import__(module, fromlist=["_"]), function)(*arguments)
        except CompileError as error:
            answer = error
        except Exception:
            answer = CompileError(f"the compiler failed:\n{traceback.format_exc()}")
        try:
            pickle.dump(answer, answers)
            answers.flush()
        except BrokenPipeError:
            break
    os._exit(0)
