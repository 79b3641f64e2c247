"""LLVM IR as a TVM module."""

from __future__ import annotations

import os
import threading
from typing import Any

import tvm


def load(text: str) -> Any:
    """TVM reads IR only from a path. A pipe has one, and works when no disk can be written."""
    source, sink = os.pipe()

    def feed() -> None:
        with open(sink, "w", encoding="utf-8") as pipe:
            pipe.write(text)

    threading.Thread(target=feed, daemon=True).start()
    try:
        return tvm.get_global_func("ffi.Module.load_from_file.ll")(f"/dev/fd/{source}", "ll")
    finally:
        os.close(source)
