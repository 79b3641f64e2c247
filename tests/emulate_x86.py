"""A pytest plugin that runs an x86 target's schedules on a CPU without its instructions.

qemu has no AVX-512. So the kernels are generated for TECORE_TARGET as usual, each instruction that
the host may lack is replaced by a model in `x86_models.ll`, and LLVM compiles them for the host.
That tests tiles, layouts and conversions, but not the instructions themselves.
"""

import importlib
import os
import re
import sys
from pathlib import Path

sys.modules["torch"] = None  # tvm_ffi would import it

from tecore import intrinsics  # noqa: E402
from tecore.compiler import pool  # noqa: E402
from tecore.runtime import cache  # noqa: E402
from tecore.targets import target  # noqa: E402

# They have the keys of real kernels, so they must not enter the same cache.
os.environ["TECORE_CACHE_DIR"] = str(cache.root() / "emulated")

_wrappers, _host = intrinsics.wrappers, target.host_target().llvm


def _modelled_wrappers(chosen):
    lines = _wrappers(chosen).replace("@llvm.x86.avx512", "@model").splitlines()
    kept = [line for line in lines if not (line.startswith("declare") and "@model" in line)]
    # Empty assembly holds a value in a register, and the host may have none so wide.
    held = r'call (<.*?>) asm (?:sideeffect )?"", "=v,0"\((.*?)\).*'
    text = re.sub(held, r"bitcast \2 to \1", "\n".join(kept))
    return text + "\n" + (Path(__file__).parent / "x86_models.ll").read_text()


intrinsics.wrappers = _modelled_wrappers
target.Target.llvm = property(lambda self: _host)
target.Target.missing_on_host = lambda self: []
pool.run = lambda module, name, *args: getattr(importlib.import_module(module), name)(*args)
