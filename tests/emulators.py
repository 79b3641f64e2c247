"""Finds the tools with which tests run or model code for other CPUs."""

import os
import shutil
from pathlib import Path

import pytest

_ARM_PYTHON = Path(__file__).resolve().parent.parent / ".tools" / "arm64" / "python"

# tool -> (the command, where it comes from)
_TOOLS = {
    "qemu-aarch64": ("qemu-aarch64", "the package qemu-user"),
    "qemu-x86_64": ("qemu-x86_64", "the package qemu-user"),
    "aarch64-linux-gnu-gcc": ("aarch64-linux-gnu-gcc", "the package gcc-aarch64-linux-gnu"),
    # One version only: the scheduling models, and so the modelled figures, change between them.
    "llvm-mca": ("llvm-mca-19", "the package llvm-19"),
    "arm-python": (str(_ARM_PYTHON), "qemu-user and the arm64 package python3"),
}


def require(tool: str) -> str:
    """Return the tool's path. Without it the test is skipped, or fails if CI is set."""
    __tracebackhide__ = True
    command, source = _TOOLS[tool]
    if tool == "arm-python":
        require("qemu-aarch64")
    if path := shutil.which(command):
        return path
    message = f"{tool} is missing: it needs {source}, which tests/tools/obtain.sh installs"
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)
