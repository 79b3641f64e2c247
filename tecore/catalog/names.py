"""Ops as users name them: "rms_norm", a variant such as "attention/int8", or "module:name"."""

from __future__ import annotations

import os
import pkgutil
import sys
from typing import Any

from tecore.catalog import all_ops
from tecore.catalog.op import Op
from tecore.catalog.spec import Spec
from tecore.formats.weights import ALIASES

_LISTED = 13  # of the formats, these are the ones that users name


def offered() -> list[Op]:
    return [op for op in all_ops().values() if op.group]


def spec_named(name: Any, dtype: str, int8: bool = False, **sizes: int | None) -> Spec:
    return kernels_named(name, dtype, int8, **sizes)[0]


def kernels_named(name: Any, dtype: str, int8: bool = False, **sizes: int | None) -> list[Spec]:
    """The kernels behind an op, its own first. `name` may also be a user's op itself.

    `int8` asks for the W8A8 form, where there is one.
    """
    if not isinstance(name, str) or ":" in name:
        own = _imported(name) if isinstance(name, str) else name
        if hasattr(own, "attention_specs"):  # a score function
            usual = all_ops()["attention"].spec(dtype, **sizes)
            return own.attention_specs(dtype, usual["head_dim"])
        if not callable(getattr(own, "specs", None)):
            raise TypeError(f"{name!r} is not an op; wanted a name, or a @tecore.rowwise function")
        return own.specs(dtype)
    name, *choices = name.split("/")
    op = next((op for op in all_ops().values() if name in (op.name, *op.aliases)), None)
    if op is None:
        listed = ", ".join(each.name for each in offered())
        raise ValueError(f"there is no op called {name!r}; choose from {listed}, or module:name")
    op = all_ops()[op.int8_form] if int8 and op.int8_form else op
    roles = {choice: role for role, each in op.variants.items() for choice in each if choice}
    choices = [ALIASES[each].name if each in ALIASES else each for each in choices]
    for choice in set(choices) - set(roles):
        known = [*(alias for alias, form in ALIASES.items() if form.name in roles), *roles]
        listed = ", ".join(known[:_LISTED]) + ", and more" * (len(known) > _LISTED)
        raise ValueError(f"{name} has no variant {choice!r}; it has {listed or 'none'}")
    return with_helpers(op.spec(dtype, **sizes, **{roles[each]: each for each in choices}))


def with_helpers(spec: Spec) -> list[Spec]:
    return list(dict.fromkeys([spec, *all_ops()[spec.op].helpers(spec)]))


def _imported(name: str) -> Any:
    module, _, attribute = name.rpartition(":")
    folder, module = os.path.split(os.path.expanduser(module).removesuffix(".py"))
    sys.path.insert(0, os.path.abspath(folder))  # as `python -m` would look
    try:
        return pkgutil.resolve_name(f"{module}:{attribute}")
    except Exception as error:  # whatever the user's module raises
        raise ValueError(f"cannot import the op {name}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(os.path.abspath(folder))
