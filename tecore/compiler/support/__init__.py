"""The code that every library carries besides its kernels: a runtime, and the bridge to Python."""

from __future__ import annotations

import string
from pathlib import Path
from typing import Any

from tecore.compiler import bridge, llvm_text, routines
from tecore.compiler.lowering import generate_code, new_module, object_code
from tecore.compiler.support import program, records, scratch, team, threads
from tecore.compiler.support.records import Private
from tecore.runtime.abi import Host, Runtime
from tecore.targets import Target

_PAUSE = """
define i32 @tecore_pause() {{
  call void asm sideeffect "{}", "~{{memory}}"() nounwind
  ret i32 0
}}
"""
_PAUSES = {"x86_64": "pause", "aarch64": "isb"}  # Arm's own `yield` takes no time


def support_module(target: Target) -> Any:
    """TIR and launcher.ll as one LLVM module.

    They are joined as text because IR that TVM imports can be inlined, but has no address.
    """
    module = new_module(target)
    module.wrappers += _PAUSE.format(_PAUSES[target.arch])
    for part in bridge, routines, threads, scratch, team, program:
        part.define(module)
    generated = generate_code(module, target).inspect_source("ll")
    # TVM marks every function for export, even a private one, which LLVM refuses to read back.
    hidden = generated.replace("define dllexport", "define hidden").replace(" dllexport", "")
    return llvm_text.load(hidden + _launcher())


def _launcher() -> str:
    words = ["null"] * (max(Private) + 1)
    for word in (*Runtime, *records.CALLBACKS):
        words[word] = f"@{records.symbol(word)}"
    words[Private.HOST], words[Private.LEAVE_CPU] = "@own_host", "@tecore_leave_cpu"
    return string.Template((Path(__file__).parent / "launcher.ll").read_text()).substitute(
        RUNTIME=", ".join(f"ptr {word}" for word in words),
        RUNTIME_WORDS=len(words),
        HOST_WORDS=threads.QUOTA + 1,
        QUOTA=threads.QUOTA,
        LAUNCH=int(Runtime.LAUNCH),
        HOST=int(Private.HOST),
        SHARED=int(Host.RUNTIME),
    )


def compile_support(target: Target) -> tuple[dict[str, Any], bytes]:
    return {}, object_code(support_module(target))
