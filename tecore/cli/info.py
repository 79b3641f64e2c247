"""Describe this machine as tecore sees it: CPU, micro-kernels, threads, versions and cache."""

from __future__ import annotations

import argparse
import json
import os
import platform
from typing import Any

import tecore
from tecore.api import dispatch
from tecore.catalog.spec import FLOAT_DTYPES, Spec
from tecore.cli import text
from tecore.compiler import link, survey
from tecore.runtime import cache, dnnl_library, threads, tune_logs
from tecore.runtime.library import lacking
from tecore.targets import Target
from tecore.targets.amx import as_run
from tecore.targets.cpu import cpu_name, host_arch, host_features, usable_cores

_PACKAGES = ("apache-tvm", "apache-tvm-ffi", "numpy", "ml_dtypes", "torch")
_PRODUCTS = {
    **{f"matmul {dtype}": Spec("linear", dtype) for dtype in FLOAT_DTYPES},
    "matmul int8": Spec("pack_weights", "int8"),
    **{f"attention {dtype}": Spec.of("attention", dtype, head_dim=128) for dtype in FLOAT_DTYPES},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    print(json.dumps(facts(), indent=2) if args.json else table(facts()))
    return 0


def facts() -> dict[str, Any]:
    target = dispatch.default_target()
    micro_kernels, compiler_problem = _micro_kernels(target)
    entries = cache.entries()
    return {
        "cpu": cpu_name(),
        "arch": host_arch(),
        "features": sorted(host_features()),
        "target": target.name,
        "target_problem": lacking(target) or None,
        "micro_kernels": micro_kernels,
        "compiler_problem": compiler_problem,
        "threads": tecore.get_num_threads(),
        "usable_cores": usable_cores(),
        "openmp": threads.openmp() is not None,
        "onednn": _onednn(),
        "jit": dispatch.jit_enabled(),
        "linker": _linker(),
        "tuning_log": str(tune_logs.user_log()),
        "versions": _versions(),
        "cache": {
            "folder": str(cache.root()),
            "files": len(entries),
            "bytes": sum(entries.values()),
        },
    }


def _micro_kernels(target: Target) -> tuple[dict[str, str], str | None]:
    """A broken TVM is when this command is most needed, so that is reported, not raised."""
    requests = [dispatch.request_for(spec, target) for spec in _PRODUCTS.values()]
    try:
        found = dict(zip(_PRODUCTS, survey.micro_kernels(requests), strict=True))
    except tecore.CompileError as error:
        return {}, str(error).strip().splitlines()[-1]
    config = {"amx": "avx512bf16" in target.features}
    return {name: as_run(kernel, config) for name, kernel in found.items()}, None


def _onednn() -> dict[str, Any]:
    try:
        found = dnnl_library.library()
    except tecore.OneDnnUnavailable as error:
        return {"version": None, "path": None, "problem": str(error)}
    return {"version": found.version, "path": os.path.normpath(found.path), "problem": None}


def _linker() -> str | None:
    try:
        return " ".join(link.find_linker(host_arch()))
    except link.LinkError:
        return None


def _versions() -> dict[str, str]:
    import importlib.metadata  # slow to import, and the other commands do without

    versions = {"tecore": tecore.__version__, "python": platform.python_version()}
    for name in _PACKAGES:
        for found in importlib.metadata.distributions(name=name):
            versions.setdefault(name, found.version)
    return versions


def table(facts: dict[str, Any]) -> str:
    onednn, stored, problem = facts["onednn"], facts["cache"], facts["target_problem"]
    pool = "OpenMP" if facts["openmp"] else "TVM's pool, as libgomp is missing"
    micro_kernels = text.table(list(facts["micro_kernels"].items())).splitlines()
    first, *others = micro_kernels or [f"unknown: {facts['compiler_problem']}"]
    held = f"{text.counted(stored['files'], 'file')}, {text.size(stored['bytes'])}"
    rows = [
        ("CPU", f"{facts['cpu']} ({', '.join([facts['arch'], *facts['features']])})"),
        ("target", facts["target"] + (f", which cannot run here: {problem}" if problem else "")),
        ("micro-kernels", first),
        *(("", line) for line in others),
        ("threads", f"{facts['threads']} on {pool}; usable cores: {facts['usable_cores']}"),
        ("oneDNN", onednn["problem"] or f"{onednn['version']} ({onednn['path']})"),
        ("JIT", "on" if facts["jit"] else "off (TECORE_DISABLE_JIT)"),
        ("linker", facts["linker"] or "none, so kernels are not cached and `build` cannot run"),
        ("versions", ", ".join(map(" ".join, facts["versions"].items()))),
        ("tuning log", facts["tuning_log"]),
        ("cache", f"{stored['folder']} ({held})"),
    ]
    return text.table(rows)
