"""The process that renders chat templates, which `rendering.py` starts. It imports no tecore.

Jinja's sandbox bounds neither time nor memory, so here the system bounds both. Each request on
standard input gets a text and an error on standard output, of which one is empty.
"""

from __future__ import annotations

import contextlib
import functools
import json
import marshal
import resource
import signal
import sys
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _Generation(Extension):
    """{% generation %} marks what training learns from, and prints its body."""

    tags = {"generation"}  # noqa: RUF012 - as Jinja declares it

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.lru_cache(8)
def _compiled(source: str) -> Template:
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    jinja.filters["tojson"] = _to_json
    jinja.globals["raise_exception"] = _raise_exception
    jinja.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return jinja.from_string(source)


@contextlib.contextmanager
def _limited(seconds: float, more_bytes: int) -> Iterator[None]:
    """Past that much CPU time the process ends, even inside one call of native code."""
    usual = soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    with open("/proc/self/statm", "rb") as sizes:
        most = int(sizes.read().split()[0]) * resource.getpagesize() + more_bytes
    if soft == resource.RLIM_INFINITY or most < soft:
        resource.setrlimit(resource.RLIMIT_AS, (most, hard))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, usual)


def _answer(
    source: str, variables: dict[str, Any], memory: int, length: int, seconds: float
) -> tuple[str, str]:
    try:
        with _limited(seconds, memory):
            text = _compiled(source).render(variables)
    except TemplateSyntaxError as error:
        return "", f"is invalid at line {error.lineno}: {error}"
    except MemoryError:
        return "", f"needs more than the limit of {memory >> 20:,} MiB of memory"
    except Exception as error:  # it is a program, and may fail in any way
        return "", f"failed: {str(error)[:2000] or type(error).__name__}"
    if len(text) > length:
        return "", f"writes more than the limit of {length:,} characters"
    return text, ""


if __name__ == "__main__":
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    with contextlib.suppress(EOFError, BrokenPipeError):  # its parent has gone
        while True:
            marshal.dump(_answer(*marshal.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.flush()
