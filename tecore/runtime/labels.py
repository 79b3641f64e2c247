"""Names for objects, since torch.compile can keep a string in its graph, but not an object."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

_by_label: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def new_label(thing: Any, name: str) -> str:
    label = f"{name}_{next(_numbers)}"
    _by_label[label] = thing
    return label


def labelled(label: str) -> Any:
    return _by_label[label]
