"""A process that compiles: it reads pickled calls from its parent, and answers each."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import pickle
import select
import sys
import traceback
from typing import Any

from tecore.compiler.request import CompileError, compiler_digest

_IDLE_SECONDS = 30


def serve(parent_digest: str) -> None:
    with contextlib.suppress(OSError):
        os.dup2(2, 1)
    no_module: Any = None
    sys.modules["torch"] = no_module  # tvm_ffi would spend seconds importing it
    sys.modules["tvm.runtime.disco"] = no_module  # optional, and its import fails slowly
    gc.set_threshold(100_000)  # building TIR makes many objects and few cycles
    with contextlib.suppress(EOFError, ConnectionError), open(0, "wb", closefd=False) as answers:
        while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0]:
            pickle.dump(_answer(parent_digest, *pickle.load(sys.stdin.buffer)), answers)
            answers.flush()
    os._exit(0)


def _answer(parent_digest: str, module: str, function: str, arguments: tuple[Any, ...]) -> Any:
    if compiler_digest() != parent_digest:  # the new code would be cached under the old key
        return CompileError("tecore's files changed while this process was running; restart it")
    try:
        return getattr(importlib.import_module(module), function)(*arguments)
    except CompileError as error:
        return error
    except Exception:
        return CompileError(f"the compiler failed:\n{traceback.format_exc()}")
