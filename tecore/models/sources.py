"""Finds and loads the config.json that a model's name stands for."""

from __future__ import annotations

import difflib
import json
import os
import re
from pathlib import Path
from typing import Any

from tecore.models.config import shape_from_config
from tecore.models.presets import PRESETS
from tecore.models.shape import ModelShape

MAX_CONFIG_BYTES = 16 << 20

_HUB_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_HUB_PREFIX = re.compile(r"hf:(//)?|https://huggingface\.co/")


def read_model(model: str | os.PathLike[str] | ModelShape) -> ModelShape:
    """Read a preset, a config.json, a folder that holds one, or a Hugging Face `org/name`.

    Raises FileNotFoundError for a missing path, and ValueError for any other bad model.
    """
    if isinstance(model, ModelShape):
        return model
    if not isinstance(model, (str, os.PathLike)):
        raise TypeError(f"a model is a name or a path, not {type(model).__name__}")
    text = os.fspath(model)
    if not text.strip():
        raise ValueError(f"the model's name is empty; the presets are {', '.join(PRESETS)}")
    path = Path(os.path.expanduser(text))
    config = path / "config.json" if os.path.isdir(path) else path
    if os.path.exists(config):
        where = Path(os.path.abspath(config))
        return _read_file(config, where.parent.name if where.stem == "config" else where.stem)
    if not isinstance(model, str):
        raise _not_found(config)

    # An output folder named after a preset holds no config.json, and must not hide the preset.
    name = text.strip()
    if preset := PRESETS.get(name.lower().replace("_", "-")):
        return preset
    if prefix := _HUB_PREFIX.match(name):
        return _read_from_hub(name[prefix.end() :].rstrip("/"))
    if os.path.isdir(path) or name.lower().endswith(".json"):
        raise _not_found(config)
    if "/" not in name and "\\" not in name:
        raise _unknown_name(name)
    if not _HUB_NAME.fullmatch(name):
        raise _not_found(config)
    if os.path.isdir(path.parent) or _respelled(path):
        raise _not_found(config, f" For the Hugging Face model of that name, write hf:{name}")
    return _read_from_hub(name)


def _read_file(path: Path, name: str) -> ModelShape:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
        return shape_from_config(name, _parse(data))
    except OSError as error:
        raise ValueError(f"{path}: cannot be read ({error.strerror})") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _parse(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_CONFIG_BYTES:
        raise ValueError(
            f"over the limit of {MAX_CONFIG_BYTES >> 20} MiB for a config.json; "
            "name the model's folder, not its weights"
        )
    # Every field that matters is ASCII, so a legacy encoding elsewhere can do no harm.
    text = data.decode(json.detect_encoding(data), errors="replace")
    try:
        config = json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        near = " ".join(text[max(0, error.pos - 30) : error.pos + 30].split())
        raise ValueError(f"not valid JSON at {place}, near {near!r}: {error.msg}") from None
    except RecursionError:
        raise ValueError("not a config.json: it is nested too deeply") from None
    if not isinstance(config, dict):
        raise ValueError(f"expected a JSON object, not a {type(config).__name__}")
    return config


def _read_from_hub(name: str) -> ModelShape:
    if not _HUB_NAME.fullmatch(name):
        raise ValueError(f"a Hugging Face name has the form org/name, unlike {name!r}")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ValueError(
            f"{name!r} is not a local path, and reading it from Hugging Face needs "
            "`pip install huggingface_hub`. A preset or a config.json needs nothing"
        ) from None
    try:
        path = hf_hub_download(name, "config.json")
    except Exception as error:  # its HTTP library, and so its exceptions, vary with its version
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ValueError(
            f"cannot get the config.json of {name!r} from Hugging Face: {reason}\n"
            "Check the name; a gated model needs `hf auth login`. "
            f"These presets need no download: {', '.join(PRESETS)}"
        ) from error
    return _read_file(Path(path), name)


def _unknown_name(name: str) -> ValueError:
    folders = [entry for entry in _entries(Path()) if os.path.exists(f"{entry}/config.json")]
    close = difflib.get_close_matches(name[:200].lower(), [*PRESETS, *folders], n=2)
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    return ValueError(
        f"unknown model {name[:200]!r}.{hint} Use a preset ({', '.join(PRESETS)}), "
        "a folder, a config.json, or a Hugging Face name of the form org/name"
    )


def _not_found(path: Path, advice: str = "") -> FileNotFoundError:
    close = _respelled(path)
    hint = f" Did you mean {close}?" if close else ""
    return FileNotFoundError(f"{path} does not exist.{hint}{advice}")


def _respelled(path: Path) -> Path | None:
    """An existing path whose every part is close to that of `path`."""
    found = Path()
    for part in path.parts:
        close = [part]
        if not os.path.exists(found / part):
            close = difflib.get_close_matches(part[:255], _entries(found), n=1, cutoff=0.8)
        if not close:
            return None
        found /= close[0]
    return found


def _entries(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
