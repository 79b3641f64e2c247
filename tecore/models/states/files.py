"""Saved sequences.

A file is a `_PREFIX`, a JSON header, the arrays that it lists, and a SHA-256 of all that.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
import struct
from array import array
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tecore.models.states.store import Snapshot, Store
from tecore.runtime import outputs

MAGIC, VERSION = b"tecoreS\0", 1
_PREFIX = struct.Struct("<8sQQ")  # the magic, the version, and the header's bytes
_DIGEST_BYTES = 32
_KIND = outputs.Kind("a saved sequence", outputs.starting_with(MAGIC))


def write(path: str | os.PathLike[str], store: Store, snapshot: Snapshot) -> None:
    file = Path(os.path.expanduser(path))
    outputs.check(file, _KIND)
    arrays = {"tokens": np.array(snapshot.tokens, np.int32)}
    for nth, state in enumerate(snapshot.states):
        saved = store.turns.take(state.saved, snapshot.cached)
        arrays |= {f"{nth}.{name}": each for name, each in saved.items()}
    header = {
        "model": store.identity,
        "cached": snapshot.cached,
        "is_long": snapshot.is_long,
        "arrays": {name: [each.dtype.str, each.shape] for name, each in arrays.items()},
    }
    outputs.write(file, _KIND, _chunks(json.dumps(header).encode(), arrays))


def _chunks(header: bytes, arrays: Mapping[str, np.ndarray]) -> Iterator[Any]:
    digest = hashlib.sha256()
    contents = (np.ascontiguousarray(each).reshape(-1).data for each in arrays.values())
    chunks: list[Any] = [_PREFIX.pack(MAGIC, VERSION, len(header)), header, *contents]
    for chunk in chunks:
        digest.update(chunk)
        yield chunk
    yield digest.digest()


def read(path: str | os.PathLike[str], store: Store) -> Snapshot:
    """Raises ValueError unless the file is whole, and from the store's model."""
    file = Path(os.path.expanduser(path))
    header, content = _checked(file)
    try:
        # Another release may read other fields of the config, so only those of both count.
        if others := [k for k, v in header["model"].items() if store.identity.get(k, v) != v]:
            raise ValueError(f"it was saved from another model, with other {', '.join(others)}")
        arrays, offset = {}, 0
        for name, (dtype, shape) in header["arrays"].items():
            arrays[name] = np.frombuffer(content, dtype, math.prod(shape), offset).reshape(shape)
            offset += arrays[name].nbytes
        return store.turns.take(_restored, store, header, arrays)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{file} cannot be restored: {error}") from None


def _checked(file: Path) -> tuple[dict[str, Any], memoryview]:
    if file.exists() and not file.is_file():
        raise ValueError(f"{file} is not a regular file")
    with open(file, "rb") as stream:
        if stream.read(len(MAGIC)) != MAGIC:
            raise ValueError(f"{file} is not a saved sequence")
        stream.seek(0)
        data = memoryview(stream.read())
    _, version, header_bytes = _PREFIX.unpack(bytes(data[: _PREFIX.size]).ljust(_PREFIX.size))
    if version != VERSION and len(data) >= _PREFIX.size:
        raise ValueError(f"{file} is damaged, or of version {version}; this tecore reads {VERSION}")
    content = data[:-_DIGEST_BYTES]
    if hashlib.sha256(content).digest() != data[-_DIGEST_BYTES:]:
        raise ValueError(f"{file} is cut off or damaged")
    start = _PREFIX.size + header_bytes
    return json.loads(bytes(content[_PREFIX.size : start])), content[start:]


def _restored(store: Store, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Snapshot:
    tokens, cached = array("i", arrays["tokens"].tolist()), header["cached"]
    if not 0 <= cached <= len(tokens):
        raise ValueError(f"it claims {cached} of its {len(tokens)} tokens")
    states = []
    for nth, pool in enumerate(store.pools):
        own = {k.partition(".")[2]: v for k, v in arrays.items() if k.startswith(f"{nth}.")}
        states.append(pool.restored(own, cached))
    store.check_limit()
    return Snapshot(tokens, cached, tuple(states), bool(header["is_long"]))
