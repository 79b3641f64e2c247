"""Check and time a model's kernels, beside vLLM, zentorch and PyTorch where installed."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator

import tecore
from tecore.bench import chart, checks, load, page, report, suite
from tecore.bench.peers import PEERS, find_peers, start_torch
from tecore.bench.runner import measure
from tecore.catalog.names import spec_named
from tecore.catalog.sample import MAX_DECODE_TOKENS
from tecore.cli import info, options
from tecore.models import read_model
from tecore.reference import FLOAT_DTYPES
from tecore.runtime import outputs
from tecore.runtime.progress import Progress
from tecore.targets.cpu import cpu_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    groups = ", ".join(suite.ALL_GROUPS)
    add("groups", nargs="*", type=_group, metavar="GROUP", help=f"any of {groups}")
    add(
        "--model", default="smollm2-135m", help="a preset, Hugging Face name, folder or config.json"
    )
    add("--op", action="extend", nargs="+", default=[], help="single ops, or module:name")
    add("--dtype", choices=FLOAT_DTYPES, help="default: the model's")
    add(
        "--tokens",
        nargs="+",
        type=options.size("tokens"),
        default=[1, 16, 512],
        metavar="N",
        help=f"tokens in a step; up to {MAX_DECODE_TOKENS} are a batch of decodes, "
        "more are a prefill (default: 1 16 512)",
    )
    add("--threads", type=options.threads, metavar="N", help="for tecore and its peers alike")
    add(
        "--kernels",
        type=options.path,
        metavar="FILE",
        help="load this library from `tecore build` first",
    )
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="default: all installed")
    add("--json", action="store_true", help="print JSON instead of a table")
    add(
        "--chart", type=options.output(chart.CHART), metavar="FILE.svg", help="also draw the ratios"
    )
    add(
        "--report",
        type=options.output(page.PAGE),
        metavar="FILE.md",
        help="also check every kernel and time the whole model, and write a page for a bug report",
    )


def run(args: argparse.Namespace) -> int:
    with _native_output_to_stderr():
        results = _measure_all(args)
    print(json.dumps(results, indent=2) if args.json else report.table(results))
    if args.chart:
        outputs.write(args.chart, chart.CHART, chart.svg(results).encode(errors="replace"))
    right = all(row["status"] == "ok" for row in results["results"])
    return 0 if (_write_report(args, results) if args.report else True) and right else 1


def _write_report(args: argparse.Namespace, results: report.Record) -> bool:
    """Returns whether every kernel was right. The page is most needed when something is broken."""
    specs = checks.every_op([results["dtype"]])
    findings = []
    with Progress("Checking", len(specs)) as progress:
        for spec in specs:
            findings.append(checks.check(spec))
            progress.advance(spec.op)
    sections = {
        "Machine": info.table(info.facts()),
        f"Checks: {checks.summary(findings)}": "\n".join(map(str, findings)),
        "Whole model": _whole_model(args),
        "Kernels": report.table(results),
    }
    outputs.write(args.report, page.PAGE, page.markdown(sections).encode(errors="replace"))
    print(f"Wrote {args.report}: {checks.summary(findings)}", file=sys.stderr)
    return checks.passed(findings)


def _whole_model(args: argparse.Namespace) -> str:
    try:
        from tecore.bench import whole

        return whole.table(whole.measure(args.model))
    except Exception as error:
        return f"Not timed: {error}"


def _measure_all(args: argparse.Namespace) -> report.Record:
    from tecore.bench import limits  # only a run needs it, not the help text

    model = read_model(args.model)
    dtype = args.dtype or model.dtype
    cases = suite.of_groups(
        model, args.groups or ([] if args.op else suite.GROUPS), dtype, args.tokens
    )
    cases += suite.of_ops(model, [spec_named(op, dtype) for op in args.op], args.tokens)
    if args.peers:
        start_torch()
    if args.kernels:
        tecore.load(args.kernels)
    if args.threads:
        tecore.set_num_threads(args.threads)
    threads = tecore.get_num_threads()

    rows, busy = [], load.busy_warning(threads)
    with Progress("Benchmarking", len(cases)) as progress:
        machine = limits.measure()
        peers, unusable = find_peers(args.peers, threads)
        for case in cases:
            rows.append(report.record(measure(case, peers), machine))
            progress.advance(rows[-1]["name"])
    return {
        "tecore": tecore.__version__,
        "cpu": cpu_name(),
        "threads": threads,
        "busy": busy or load.busy_warning(threads),
        "model": model.name,
        "dtype": dtype,
        "limits": {
            "flops_per_second": machine.ops_per_second(dtype),
            "int8_ops_per_second": machine.ops_per_second("int8"),
            "memory_bytes_per_second": machine.memory_bytes_per_second,
        },
        "peers": {peer.name: peer.version for peer in peers},
        "unusable_peers": unusable,
        "results": rows,
    }


@contextlib.contextmanager
def _native_output_to_stderr() -> Iterator[None]:
    """The peers' libraries log to standard output, which would break the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _group(text: str) -> str:
    # Before Python 3.12, `choices` refuses an empty list of positional arguments.
    if text not in suite.ALL_GROUPS:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(suite.ALL_GROUPS)}")
    return text
