"""Typed access to a JSON object, with errors that name the field."""

from __future__ import annotations

import contextlib
import difflib
import math
import reprlib
from collections.abc import Mapping
from typing import Any

# Each is over ten times Llama 3.1 405B's, so only a damaged file reaches one.
MAX_WIDTH = 1 << 20
MAX_COUNT = 1 << 13
MAX_VOCAB = 1 << 24

_FLAGS = {"true": True, "false": False}


class Fields:
    """One object of a config.json. A null counts as an absent field, except in `over`."""

    def __init__(self, values: Mapping[str, Any], path: str = "") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.nulls = values.keys() - self.values.keys()
        self.path = path
        self.read: set[str] = set()  # the keys that have been asked for

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return self.values.get(key, default)

    def over(self, defaults: Mapping[str, Any]) -> Fields:
        """With defaults for the fields that are left out. One that is null stays so."""
        return Fields({**defaults, **dict.fromkeys(self.nulls), **self.values}, self.path)

    def literal(self, key: str, default: Any = None) -> Any:
        """A value of any kind. A number or a flag that is written as text counts as itself."""
        value = self.get(key, default)
        if isinstance(value, str):
            with contextlib.suppress(ValueError):
                return float(value)
            return _FLAGS.get(value.strip().lower(), value)
        return value

    def first(self, *keys: str) -> str:
        """The first of several spellings that is present, else the usual one."""
        return next((key for key in keys if key in self), keys[0])

    def wrong(self, key: str, wanted: str) -> ValueError:
        found = reprlib.repr(self.values[key])
        return ValueError(f"{self.path}{key} must be {wanted}, not {found}")

    def missing(self, key: str) -> ValueError:
        close = difflib.get_close_matches(key, map(str, self.values), n=1, cutoff=0.85)
        hint = f" (is {close[0]!r} a misspelling of it?)" if close else ""
        return ValueError(f"{self.path}{key} is missing{hint}")

    def size(self, key: str, limit: int, default: int | None = None) -> int:
        if key not in self:
            if default is not None:
                return default
            raise self.missing(key)
        value = self.get(key)
        # Converters write 4096 as 4096.0 or "4096"; neither is ambiguous.
        if isinstance(value, str) and value.strip().isdecimal() and len(value) < 32:
            value = int(value)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= limit:
            raise self.wrong(key, f"a whole number from 1 to {limit:,}")
        return value

    def count(self, key: str, limit: int, default: int = 0) -> int:
        """A size that may be 0."""
        return 0 if self.literal(key, default) == 0 else self.size(key, limit, default)

    def number(self, key: str, default: float | None = None) -> float:
        """A positive, finite number."""
        if key not in self:
            if default is None:
                raise self.missing(key)
            return default
        if (value := self.real(key, "a positive number")) <= 0:
            raise self.wrong(key, "a positive number")
        return value

    def real(self, key: str, wanted: str = "a number") -> float:
        """A finite number."""
        try:
            value = float(self.get(key))
        except (TypeError, ValueError, OverflowError):
            value = math.nan
        if isinstance(self.values[key], bool) or not math.isfinite(value):
            raise self.wrong(key, wanted)
        return value

    def items(self, key: str, kind: type | tuple[type, ...], length: int = 0) -> list[Any]:
        """A list of values of one kind, and of `length` if that is given; empty if it is absent."""
        value = self.get(key, [])
        if not isinstance(value, list | tuple) or not all(isinstance(x, kind) for x in value):
            raise self.wrong(key, "a list of strings" if kind is str else "a list of numbers")
        if key in self and length and len(value) != length:
            raise self.wrong(key, f"a list of {length} entries")
        return list(value)

    def integers(self, key: str) -> list[int]:
        """One whole number or a list of them, however each is written; none if it is absent."""
        value = self.get(key, [])
        listed = value if isinstance(value, list) else [value]
        numbers = [Fields({key: each}).literal(key) for each in listed]
        if not all(type(each) in (int, float) and each % 1 == 0 for each in numbers):
            raise self.wrong(key, "a whole number, or a list of them")
        return list(map(int, numbers))

    def unsupported(self, key: str, supported: str = "") -> ValueError:
        found = reprlib.repr(self.values[key])
        only = f"; only {supported}" if supported else ""
        return ValueError(f"Decoder does not handle {self.path}{key} = {found}{only}")

    def text(self, key: str, default: str = "") -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.wrong(key, "a string")
        return value.strip().lower() or default

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if isinstance(value, str):
            value = _FLAGS.get(value.strip().lower())
        if value not in (True, False):
            raise self.wrong(key, "true or false")
        return bool(value)

    def section(self, key: str) -> Fields:
        """A nested object; an empty one if it is absent."""
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            raise self.wrong(key, "an object")
        return Fields(value, f"{self.path}{key}.")
