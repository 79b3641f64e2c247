"""Search for faster kernel configs on this CPU or a remote one, and log the winners."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tecore.api.quantize import QUANTIZE
from tecore.catalog import all_ops
from tecore.catalog.case import uses_of
from tecore.catalog.names import offered, spec_named
from tecore.catalog.op import Use
from tecore.cli import options
from tecore.models import ModelShape, read_model
from tecore.runtime import arrays, outputs, threads, tune_logs
from tecore.runtime.progress import Progress, say
from tecore.targets import parse_target

if TYPE_CHECKING:
    from tecore.tuning.log import Outcome
    from tecore.tuning.machine import Address, Machine
    from tecore.tuning.tasks import Task, Workload
    from tecore.tuning.tuner import Tuner

_OPS = [op.name for op in offered() if op.space and op.sample]
_USUAL_BUDGET, _MAX_BUDGET = 120, 10**7
_SIZES = {
    "n": "a matmul's outputs",
    "k": "a matmul's inputs",
    "heads": "attention's query heads (default: 32)",
    "kv_heads": "attention's KV heads (default: 8, or all if that does not divide them)",
    "head_dim": "the head size (default: 128)",
    "hidden": "the row length of the other ops (default: 4096)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to tune").add_argument
    add("--model", help="a preset, Hugging Face name, folder or config.json")
    add(
        "--op",
        help=f"one of {', '.join(_OPS)}, or module:name; with --model, only that op of the model",
    )
    for name, meaning in _SIZES.items():
        add(_flag(name), type=options.size(name), metavar="N", help=meaning)
    add("--dtype", help="of the activations (default: the model's, or bfloat16)")
    add("--int8", action="store_true", help="tune the W8A8 kernels")
    add("--quantize", choices=QUANTIZE, help="tune Decoder's kernels for this form")
    add("--kv-dtype", default="auto", help="tune Decoder's attention over this kind of cache")
    add(
        "--tokens",
        nargs="+",
        type=options.size("tokens"),
        metavar="N",
        help="tokens in a step; up to 32 are decodes, more are a prefill (default: 1 16 48 512, "
        "and for a matmul also 2 4 5 8)",
    )
    add = parser.add_argument_group("where").add_argument
    add("--target", help="a target name or TVM string (default: the best that the CPU runs)")
    add(
        "--threads", type=options.threads, metavar="N", help="default: as many as kernels would use"
    )
    add("--rpc", type=_endpoint, metavar="HOST:PORT", help="measure on this TVM RPC server")
    add(
        "--tracker", type=_endpoint, metavar="HOST:PORT", help="measure on a server of this tracker"
    )
    add("--key", default="", help="the key that the servers were started with")
    add = parser.add_argument_group("the search").add_argument
    add("--budget", type=_seconds, metavar="SECONDS", help="in all (default: 120, unless --trials)")
    add(
        "--trials", type=options.up_to(10**6), metavar="N", help="at most this many for each kernel"
    )
    add("--seed", type=int, default=0, help="for the order of trials (default: 0)")
    add("--start", nargs="+", type=_knob, default=[], metavar="KNOB=VALUE", help="start from these")
    add = parser.add_argument_group("output").add_argument
    add(
        "--log",
        type=options.path,
        metavar="FILE",
        help="default: the user's log, which every later process reads",
    )
    add(
        "--report",
        type=_report_file,
        metavar="FILE.html",
        help="draw the log; alone, tune nothing",
    )


def run(args: argparse.Namespace) -> int:
    from tecore.tuning import log, report

    path = args.log or tune_logs.user_log()
    if args.report and args.report.resolve() == path.resolve():
        raise ValueError(f"the report would overwrite the log {path}")
    if not (args.model or args.op or args.report):
        raise ValueError("nothing to tune: give --model, or --op with its sizes")
    status = _tune(args, path) if args.model or args.op else 0
    if args.report:
        if not (outcomes := log.outcomes(tune_logs.read(path) if path.exists() else [])):
            raise ValueError(f"there is no search to draw in {path}; tune first, or give --log")
        outputs.write(args.report, report.REPORT, report.html(outcomes).encode(errors="replace"))
        print(f"Drew {args.report}")
    return status


def _tune(args: argparse.Namespace, path: Path) -> int:
    from tecore.tuning import log
    from tecore.tuning.machine import Machine
    from tecore.tuning.run import tune
    from tecore.tuning.tuner import Options, Tuner

    began, workloads, address = time.monotonic(), _workloads(args), _address(args)
    outputs.check(path, log.LOG)
    budget = args.budget or (math.inf if args.trials else _USUAL_BUDGET)
    wanted = Options(path, began + budget, args.trials, args.seed, dict(args.start))
    target = parse_target(args.target) if args.target else None
    count = args.threads and threads.checked(args.threads, "--threads")
    timed = budget < math.inf
    progress = Progress("Tuning", math.ceil(budget) if timed else args.trials * len(workloads))

    def advance(note: str, trials: int) -> None:
        steps = int(time.monotonic() - began) - progress.done if timed else trials
        progress.advance(note, min(steps, progress.total - progress.done))

    with Machine(address, target, count) as machine:
        tasks = [
            workload.task(machine.identity.threads, machine.identity.amx) for workload in workloads
        ]
        tuner = Tuner(machine, wanted, advance)
        before, busy = tuner.records(), _busy(machine, address)
        try:
            with progress, _stopping_gently(tuner):
                tune(tuner, tasks)
        finally:
            _print_summary(tuner.outcomes, tasks, path)
        if not busy:
            _busy(machine, address)
    if args.model and not (address or tuner.stopping):
        _compare_whole(args, tuner, before)
    return 128 + signal.SIGINT if tuner.stopping else int(tuner.failed)


def _busy(machine: Machine, address: Address | None) -> bool:
    from tecore.bench.load import busy_warning

    if warning := "" if address else busy_warning(machine.identity.threads):
        say(f"tecore: warning: {warning}")
    return bool(warning)


def _compare_whole(args: argparse.Namespace, tuner: Tuner, before: list[dict[str, Any]]) -> None:
    from tecore.tuning import contest

    if not any(outcome.changed for outcome in tuner.outcomes):
        print("No config changed, so the model's speed is as it was.")
        return
    after = [*before, *(outcome.to_json() for outcome in tuner.outcomes)]
    try:
        print(contest.compare(_decoder_arguments(args), tuner.machine.identity, before, after))
    except (RuntimeError, ValueError) as error:
        print(f"The whole model was not timed: {error}")


@contextlib.contextmanager
def _stopping_gently(tuner: Tuner) -> Iterator[None]:
    def stop(*_: object) -> None:
        if tuner.stopping:
            raise KeyboardInterrupt
        tuner.stopping = True
        os.write(2, b"\nConfirming the best so far. Press Ctrl-C again to leave that for later.\n")

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _print_summary(outcomes: list[Outcome], tasks: list[Task], path: Path) -> None:
    from tecore.tuning.table import table

    if not outcomes:
        return
    print(table(outcomes))
    done = {outcome.spec for outcome in outcomes}
    if missed := [task.label for task in tasks if task.record not in done]:
        print(f"Not reached; run again to go on: {', '.join(missed)}")
    advice = "" if path == tune_logs.user_log() else f". To use it, set TECORE_TUNE_LOGS={path}"
    print(f"Logged in {path}{advice}")
    sys.stdout.flush()


def _workloads(args: argparse.Namespace) -> list[Workload]:
    from tecore.tuning import tasks

    model = read_model(args.model) if args.model else None
    dtype = arrays.float_dtype(args.dtype or (model.dtype if model else "bfloat16"), "--dtype")
    sizes = {name: size for name in _SIZES if (size := getattr(args, name))}
    if (args.op or not model) and (args.quantize or args.kv_dtype != "auto"):
        raise ValueError(
            "--quantize and --kv-dtype go with --model alone; an op is named OP/FORMAT"
        )
    if model:
        _refuse_others(sizes, "--model", [])
        if not args.op:
            return _model_workloads(args, model, dtype)
    spec = spec_named(args.op, dtype, args.int8, **sizes)
    op = all_ops()[spec.op]
    if not (op.space and op.sample) or op.backend != "te":
        raise ValueError(
            f"there is no op to tune called {args.op!r}; choose from {', '.join(_OPS)}"
        )
    _refuse_others(sizes, op.name, op.settings)
    if not model and (missing := [name for name in op.sizes if name not in dict(spec.sizes)]):
        wanted = " and ".join(f"{_flag(name)} ({_SIZES.get(name, name)})" for name in missing)
        raise ValueError(f"{op.name} is tuned for a shape: give {wanted}")
    uses, layers = (uses_of(op, model), model.num_layers) if model else ([Use(sizes)], 1)
    workloads = [tasks.of_use(spec, use, args.tokens, layers) for use in uses]
    return tasks.one_for_each_record(workloads)


def _decoder_arguments(args: argparse.Namespace) -> tuple[str, str | None, str]:
    int8 = args.int8 and not read_model(args.model).int8
    return args.model, args.quantize or ("int8" if int8 else None), args.kv_dtype


def _model_workloads(args: argparse.Namespace, model: ModelShape, dtype: str) -> list[Workload]:
    """Decoder's kernels; and the single ops too, unless the weights are of a kind they lack."""
    from tecore.models.decoder import network_of, options_of, refusal
    from tecore.tuning import tasks

    source, quantize, kv_dtype = _decoder_arguments(args)
    if not args.quantize and args.kv_dtype == "auto" and refusal(source):
        workloads = []
    else:
        network = network_of(source, quantize)
        workloads = tasks.of_decoder(network, options_of(kv_dtype), args.tokens)
    if args.quantize or any(each.routing or each.record.choice("weights") for each in workloads):
        return workloads
    single = tasks.of_model(model, dtype, args.int8 or model.int8, args.tokens)
    return tasks.of_both(workloads, single)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _refuse_others(sizes: dict[str, int], subject: str, own: list[str]) -> None:
    for name in sizes:
        if name not in own:
            raise ValueError(f"{_flag(name)} does not apply to {subject}")


def _address(args: argparse.Namespace) -> Address | None:
    from tecore.tuning.machine import Address

    if args.rpc and args.tracker:
        raise ValueError("give --rpc or --tracker, not both")
    if args.tracker and not args.key:
        raise ValueError("--tracker needs the --key that its servers were started with")
    if not (endpoint := args.rpc or args.tracker):
        if args.key:
            raise ValueError("--key needs --tracker or --rpc")
        return None
    return Address(endpoint[0], endpoint[1], args.key, tracker=bool(args.tracker))


def _report_file(text: str) -> Path:
    from tecore.tuning import report

    return options.output(report.REPORT)(text)


def _endpoint(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 1 << 16:
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT")
    return host.strip("[]"), int(port)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= _MAX_BUDGET:
            return float(text)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a positive number of seconds up to {_MAX_BUDGET}"
    )


def _knob(text: str) -> tuple[str, int | str]:
    name, _, value = text.partition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError(f"{text!r} is not KNOB=VALUE")
    return name, int(value) if value.isdecimal() else value
