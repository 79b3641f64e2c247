"""The one way in which tecore's calls enter torch's graphs: as opaque ops, with handles for the
objects that they run on."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch

_libraries = {name: torch.library.Library(name, "DEF") for name in ("tecore", "tecore_private")}
_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    namespace: str = "tecore_private",
    dispatch_key: str = "CPU",
) -> Any:
    """`torch.library.custom_op` would do this too, at several times the cost for each call."""
    library = _libraries[namespace]
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, kernel, dispatch_key)
    torch.library.register_fake(f"{namespace}::{name}", fake, lib=library)
    return getattr(getattr(torch.ops, namespace), name).default


def new_number(owner: Any) -> int:
    _owners[number := next(_numbers)] = owner
    return number


def new_handle(owner: Any) -> torch.Tensor:
    """A tensor is an input of a graph. A number is baked into it, and so would mean another object
    to a process that loads the graph from disk without tracing."""
    with torch.inference_mode(False):
        return torch.tensor(new_number(owner), device="cpu")


def owner_of(handle: torch.Tensor | int) -> Any:
    return _owners[int(handle)]


# For any owner with a `product(x, bias)`.
traced_product = define(
    "product(Tensor x, Tensor handle, int n, Tensor? bias=None) -> Tensor",
    lambda x, handle, n, bias=None: owner_of(handle).product(x, bias),
    lambda x, handle, n, bias=None: x.new_empty((*x.shape[:-1], n)),
)
