"""Imports run one way, in the order that docs/architecture.md lists the package's parts."""

import ast
from pathlib import Path

import tecore

PACKAGE = Path(tecore.__file__).parent
LEVELS = [
    "_version targets",
    "reference",
    "formats",
    "catalog",
    "runtime",
    "ir",
    "intrinsics",
    "schedules",
    "compiler",
    "api",
    "models text",
    "export",
    "bfmmla ops",
    "__init__",
    "bench integrations",
    "torch tuning",
    "cli",
    "__main__",
]
LEVEL = {part: level for level, parts in enumerate(LEVELS) for part in parts.split()}


def imported(path):
    """The dotted names that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def files_of(part):
    folder = PACKAGE / part
    return sorted(folder.rglob("*.py")) if folder.is_dir() else [folder.with_suffix(".py")]


def test_every_part_has_a_level():
    parts = {path.stem for path in PACKAGE.iterdir() if path.suffix == ".py" or path.is_dir()}
    assert parts - {"__pycache__", "tune_logs"} == set(LEVEL)


def test_no_part_imports_a_later_one():
    def level_of(name):
        return LEVEL.get([*name.split("."), ""][1], LEVEL["__init__"])

    upwards = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for part, level in LEVEL.items()
        for path in files_of(part)
        for name in imported(path)
        if name.split(".")[0] == "tecore" and level_of(name) > level
    ]
    assert upwards == []


def test_the_runtime_never_imports_tvm():
    packages = {name.split(".")[0] for path in files_of("runtime") for name in imported(path)}
    assert "tvm" not in packages
