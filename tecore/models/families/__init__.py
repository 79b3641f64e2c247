"""One file a family. Importing it registers the family's function."""

from __future__ import annotations

import functools
import importlib
import os
import pkgutil
import runpy
from collections.abc import Mapping

from tecore.models.family import REGISTERED, Family

OWN_FAMILIES = "TECORE_FAMILIES"  # files or modules, joined as in PATH


def all_families() -> Mapping[str, Family]:
    """By model type."""
    _import_built_in()
    for name in filter(None, os.environ.get(OWN_FAMILIES, "").split(os.pathsep)):
        _import_own(name)
    return REGISTERED


@functools.cache
def _import_built_in() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")


@functools.cache
def _import_own(name: str) -> object:
    try:
        if name.endswith(".py") or os.path.isfile(name):
            return runpy.run_path(os.path.expanduser(name))
        return importlib.import_module(name)
    except Exception as error:  # whatever the user's module raises
        raise ImportError(
            f"cannot import the family {name}: {type(error).__name__}: {error}"
        ) from error
