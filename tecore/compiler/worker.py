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
import types
from typing import Any

from tecore.compiler.request import CompileError, compiler_digest

_IDLE_SECONDS = 30


def serve(parent_digest: str) -> None:
    with contextlib.suppress(OSError):
        os.dup2(2, 1)
    trim_imports()
    gc.set_threshold(100_000)  # building TIR makes many objects and few cycles
    with contextlib.suppress(EOFError, ConnectionError), open(0, "wb", closefd=False) as answers:
        while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0]:
            pickle.dump(_answer(parent_digest, *pickle.load(sys.stdin.buffer)), answers)
            answers.flush()
    os._exit(0)


def trim_imports() -> None:
    """Keep TVM from importing what no CPU kernel needs, which takes most of its start."""
    os.environ["TVM_DEVICE_BACKEND_AUTOLOAD"] = "0"
    absent: Any = None
    sys.modules.update(dict.fromkeys(("torch", "tvm.runtime.disco"), absent))
    sys.modules["tvm.relax"] = types.ModuleType("tvm.relax")  # whose absence TVM would not forgive


def _answer(parent_digest: str, module: str, function: str, arguments: tuple[Any, ...]) -> Any:
    if compiler_digest() != parent_digest:  # the new code would be cached under the old key
        return CompileError("tecore's files changed while this process was running; restart it")
    try:
        return getattr(importlib.import_module(module), function)(*arguments)
    except CompileError as error:
        return error
    except Exception:
        return CompileError(f"the compiler failed:\n{traceback.format_exc()}")
