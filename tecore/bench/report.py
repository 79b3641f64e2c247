"""Benchmark results as plain data, and that data as a table."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from tecore.bench.limits import Limits, arithmetic_of
from tecore.bench.runner import Measurement

Record = dict[str, Any]

_MARKS = {"absent": "-", "failed": "cannot", "wrong": "wrong"}


def record(result: Measurement, limits: Limits) -> Record:
    case, seconds, info = result.case, result.own.seconds, result.info
    row: Record = {"name": result.name, "op": case.spec.op, **dataclasses.asdict(result.own)}
    row |= {"arithmetic": case.arithmetic, "flops": result.flops, "bytes": result.nbytes}
    row |= {
        key: getattr(info, key, None) for key in ("target", "micro_kernel", "backend", "origin")
    }
    if seconds:
        computing = result.flops / limits.ops_per_second(*arithmetic_of(case))
        moving = result.nbytes / limits.memory_bytes_per_second
        row["limit"] = "compute" if computing > moving else "memory"
        row["share_of_limit"] = max(computing, moving) / seconds
    row["peers"] = {
        name: {**dataclasses.asdict(outcome), "ratio": result.ratio(name)}
        for name, outcome in result.peers.items()
    }
    return row


def heading(run: Record) -> str:
    return f"{run['model']} in {run['dtype']} on {run['cpu']}, {run['threads']} threads"


def table(run: Record) -> str:
    peers, rows = list(run["peers"]), run["results"]
    cells = [["", "µs", "speed", "of limit", *peers, "kernel"]]
    cells += [_cells(row, peers, bool(run["busy"])) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, middle, widths[1:]), kernel]).rstrip()
        for name, *middle, kernel in cells
    ]
    return "\n".join([heading(run), "", *lines, "", *_notes(run)])


def _cells(row: Record, peers: Sequence[str], busy: bool) -> list[str]:
    if row["status"] != "ok":
        return [row["name"], row["status"].upper(), "", "", *[""] * len(peers), row["detail"]]
    seconds = row["seconds"]
    if row["limit"] == "memory":
        speed = f"{row['bytes'] / seconds / 1e9:.1f} GB/s   "
    else:
        unit = "GOP/s  " if row["arithmetic"] == "int8" else "GFLOP/s"
        speed = f"{row['flops'] / seconds / 1e9:.1f} {unit}"
    ratios = [
        f"{outcome['ratio']:.2f}x" if outcome["ratio"] else _MARKS[outcome["status"]]
        for outcome in (row["peers"][name] for name in peers)
    ]
    kernel = "oneDNN" if row["backend"] == "onednn" else row["micro_kernel"] or row["target"] or ""
    share = "?" if busy else f"{row['share_of_limit']:.0%}"
    return [row["name"], f"{seconds * 1e6:.1f}", speed, share, *ratios, kernel]


def _notes(run: Record) -> Iterator[str]:
    limits, rows = run["limits"], run["results"]
    if run["busy"]:
        yield run["busy"]
    yield (
        f"Limits measured here: {limits['flops_per_second'] / 1e9:.0f} GFLOP/s, "
        f"{limits['int8_ops_per_second'] / 1e9:.0f} GOP/s in int8, "
        f"{limits['memory_bytes_per_second'] / 1e9:.0f} GB/s from memory. "
        "Data that stays in a cache can pass 100%."
    )
    if any(row["name"].endswith("cold") for row in rows):
        yield "Matmuls are M x K x N; cold ones read their weights from memory."
    if run["peers"]:
        yield "A ratio is the peer's time over tecore's; - means that it has no such op."
    else:
        yield "No peer was timed. vLLM, zentorch and PyTorch are, where they are installed."
    for name, version in run["peers"].items():
        outcomes = [row["peers"][name] for row in rows if name in row["peers"]]
        if ratios := [outcome["ratio"] for outcome in outcomes if outcome["ratio"]]:
            yield (
                f"{name} {version}: geometric mean {statistics.geometric_mean(ratios):.2f}x; "
                f"tecore is slower in {sum(ratio < 1 for ratio in ratios)} of {len(ratios)}."
            )
        for reason in dict.fromkeys(o["detail"] for o in outcomes if o["status"] == "failed"):
            yield f"  {name} cannot: {reason[:160]}"
    for name, reason in run["unusable_peers"].items():
        yield f"{name} is installed but did not load: {reason}"
