"""Which micro-kernels the compiler would choose, found without compiling anything."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence

from tecore.compiler import pool
from tecore.compiler.request import Request, digest
from tecore.runtime import cache


def micro_kernels(requests: Sequence[Request]) -> list[str]:
    """One for each request, which must share a target. Asking TVM takes seconds, so it is kept."""

    def ask() -> bytes:
        return json.dumps([pool.run(__name__, "choose", each) for each in requests]).encode()

    name = f"micro_kernels-{digest(*(request.key for request in requests))}.json"
    return json.loads(cache.fetch(requests[0].target, name, ask))


def choose(request: Request) -> str:
    """Runs in a worker."""
    from tecore.schedules import space_of

    spec, target = request.spec.compiled.tuned, request.target
    space = space_of(request.spec)
    for choice in request.choices:
        with contextlib.suppress(ValueError):
            return str(space.resolve(spec, target, choice.config)["micro_kernel"])
    return str(space.resolve(spec, target, {})["micro_kernel"])
