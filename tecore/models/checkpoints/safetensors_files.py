"""The tensors of one or more safetensors files, under the names of a plain language model.

The safetensors package gives NumPy no 8-bit floats, copies each tensor, and panics when memory
runs out. The format is a JSON header and then the bytes, so they are mapped here.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tecore.models.file_kinds import SAFETENSORS, DamagedError, mapped
from tecore.models.tensors import DTYPES, NamedTensors

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
# Where multimodal models keep the language model, in transformers 4 and 5.
_NESTED = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")

# Modules beside the text model: towers, what joins them to it, a draft head, and stored angles.
_OTHER_PARTS = {
    *("vision_tower", "vision_model", "visual", "audio_tower", "embed_vision", "embed_audio"),
    *("vision_embedder", "multi_modal_projector", "image_newline", "mtp", "rotary_emb"),
}


def plain_name(stored: str) -> str:
    return _NESTED.sub("", stored)


def is_of_another_part(name: str) -> bool:
    """Whether a tensor lies outside the text model, which therefore leaves it unread."""
    return not _OTHER_PARTS.isdisjoint(name.split("."))


class Tensors(NamedTensors):
    def __init__(self, paths: Iterable[Path]) -> None:
        arrays: dict[str, np.ndarray] = {}
        for path in paths:
            for stored, array in read_safetensors(path).items():
                if (name := plain_name(stored)) in arrays:
                    raise ValueError(f"the tensor {stored} is stored twice, again in {path.name}")
                arrays[name] = array
        super().__init__(arrays)


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """Read-only arrays that are mapped from the file."""
    file = np.frombuffer(mapped(path, SAFETENSORS), np.uint8)
    try:
        return _arrays(file)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        reason = error if type(error) is ValueError else "its header is not valid"
        raise DamagedError(f"{path.name} is cut off or damaged: {reason}") from None


def _arrays(file: np.ndarray) -> dict[str, np.ndarray]:
    header_bytes = int.from_bytes(file[:8], "little")
    if header_bytes > min(MAX_HEADER_BYTES, len(file) - 8):
        raise ValueError(f"its header claims {header_bytes:,} bytes")
    entries = json.loads(file[8 : 8 + header_bytes].tobytes())
    entries.pop("__metadata__", None)
    data, arrays, position = file[8 + header_bytes :], {}, 0
    for name, entry in sorted(entries.items(), key=lambda pair: pair[1]["data_offsets"]):
        (start, stop), shape = entry["data_offsets"], entry["shape"]
        if start != position or not start <= stop <= len(data):
            raise ValueError(f"the tensor {name} lies outside its place in the file")
        position = stop
        dtype = DTYPES.get(entry["dtype"])
        if dtype is None:  # of no use, but a model need not use every tensor
            arrays[name] = np.empty(0, [(entry["dtype"], "u1")])
            continue
        sized = all(type(size) is int and size >= 0 for size in shape)
        if not sized or math.prod(shape) * dtype.itemsize != stop - start:
            raise ValueError(f"the shape of the tensor {name} does not fit its bytes")
        arrays[name] = data[start:stop].view(dtype).reshape(shape)
    if position != len(data):
        raise ValueError(f"{len(data) - position:,} bytes follow its last tensor")
    return arrays
