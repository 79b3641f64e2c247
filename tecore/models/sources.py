"""Finds the files that a model's name stands for."""

from __future__ import annotations

import contextlib
import difflib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tecore.models.file_kinds import GGUF, SAFETENSORS, kind_of
from tecore.models.presets import PRESET_CONFIGS, PRESETS

MAX_JSON_BYTES = 16 << 20
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"

_PART = r"\w[\w.-]{0,95}"
_HUB_NAME = re.compile(
    rf"(?P<repository>{_PART}(/{_PART})?)"
    rf"((?P<file>(/{_PART})*/{_PART}\.gguf)|:(?P<tag>{_PART}))?"
    r"(@(?P<revision>\w[\w./-]{0,199}))?",
    re.ASCII,
)
_HUB_PREFIX = re.compile(r"hf:(//)?|https://huggingface\.co/")
# What lies beside a model in a repository of GGUF files: projectors, drafts and statistics.
_NOT_THE_MODEL = re.compile(r"mmproj|imatrix|(mtp|dflash|eagle3|dspark)-")
_LATER_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")


@dataclass(frozen=True)
class Source:
    """A preset, a local file, or a file in a Hugging Face repository."""

    name: str
    main: str = ""  # the config.json or the GGUF file; a preset has none
    repository: str = ""
    revision: str | None = None

    def __str__(self) -> str:
        return self.main if self.main and not self.repository else self.name

    @property
    def is_gguf(self) -> bool:
        """A local file is known by its first bytes. The suffix makes a damaged one's error apt."""
        kind = kind_of(self.main) if self.main and not self.repository else ""
        return kind == GGUF or self.main.lower().endswith(".gguf")

    def config(self) -> dict[str, Any]:
        return read_json(self.file()) if self.main else PRESET_CONFIGS[self.name]

    def file(self, name: str = "") -> Path:
        """The main file, or the one of that name beside it. It is downloaded if need be."""
        path = Path(self.main).with_name(name) if name else Path(self.main)
        if self.repository:
            return self._download(path.as_posix())
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        return path

    def find(self, name: str) -> Path | None:
        """As `file`, for one that a model need not have."""
        try:
            return self.file(name)
        except FileNotFoundError:
            return None
        except ValueError as error:
            # Offline, or behind a mirror, the Hub's client cannot tell absent from unreachable.
            if "EntryNotFound" in type(error.__cause__).__name__:
                return None
            raise

    def _download(self, name: str) -> Path:
        with asking_the_hub(self.name, f"the {name}") as hub:
            return Path(hub.hf_hub_download(self.repository, name, revision=self.revision))


@contextlib.contextmanager
def asking_the_hub(model: str, wanted: str) -> Iterator[Any]:
    """Yields the Hub's client, and turns its errors into ValueError."""
    try:
        import huggingface_hub
    except ImportError:
        raise ValueError(
            f"{model!r} is not a local path, and reading it from Hugging Face needs "
            "`pip install huggingface_hub`. A preset or a config.json needs nothing"
        ) from None
    try:
        yield huggingface_hub
    except Exception as error:  # its HTTP library, and so its exceptions, vary with its version
        causes = (" ".join(str(each).split()) for each in (error.__cause__, error) if each)
        raise ValueError(
            f"cannot get {wanted} of {model!r} from Hugging Face: "
            f"{' '.join(dict.fromkeys(causes)) or type(error).__name__}\n"
            "Check the name; a gated model needs `hf auth login`. "
            f"These presets need no download: {', '.join(PRESETS)}"
        ) from error


def locate(model: str | os.PathLike[str], config: str = CONFIG) -> Source:
    """Raises FileNotFoundError for a missing path, and ValueError for any other bad name.

    `config` is the file that stands for a folder or a repository.
    """
    if not isinstance(model, (str, os.PathLike)):
        raise TypeError(f"a model is a name or a path, not {type(model).__name__}")
    text = os.fspath(model)
    if not text.strip():
        raise ValueError(f"the model's name is empty; the presets are {', '.join(PRESETS)}")
    path = Path(os.path.expanduser(text))
    main = path / config if os.path.isdir(path) else path
    if (kind := kind_of(main)) == SAFETENSORS:
        raise ValueError(f"{main} is {kind}: name the model's folder, not its weights")
    if kind not in ("", "empty", GGUF):
        raise ValueError(f"{main} is not a model that tecore reads: it is {kind}")
    if os.path.exists(main):
        where = Path(os.path.abspath(main))
        return Source(where.parent.name if where.stem == "config" else where.stem, str(main))
    if os.path.exists(path / ADAPTER_CONFIG):
        raise _not_found(
            main, " That folder holds an adapter: give it as `adapter`, beside its model"
        )
    if not isinstance(model, str):
        raise _not_found(main)

    # An output folder named after a preset holds no config.json, and must not hide the preset.
    name = text.strip()
    if (preset := name.lower().replace("_", "-")) in PRESETS and config == CONFIG:
        return Source(preset)
    if prefix := _HUB_PREFIX.match(name):
        return _on_hub(name[prefix.end() :].rstrip("/"), config)
    if os.path.isdir(path) or name.lower().endswith((".json", ".gguf")):
        raise _not_found(main)
    if "/" not in name and "\\" not in name:
        raise _unknown_name(name)
    if not _HUB_NAME.fullmatch(name):
        raise _not_found(main)
    if os.path.isdir(path.parent) or _respelled(path):
        raise _not_found(main, f" For the Hugging Face model of that name, write hf:{name}")
    return _on_hub(name, config)


class _Lenient(bytes):
    """Every field that matters is ASCII, so a stray byte elsewhere can do no harm."""

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return super().decode(encoding, "replace")


def read_json(path: Path) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_JSON_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{path}: cannot be read ({error.strerror})") from error
    if len(data) > MAX_JSON_BYTES:
        raise ValueError(
            f"{path}: over the limit of {MAX_JSON_BYTES >> 20} MiB for a JSON file; "
            "name the model's folder, not its weights"
        )
    try:
        value = json.loads(_Lenient(data))
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        near = " ".join(error.doc[max(0, error.pos - 30) : error.pos + 30].split())
        raise ValueError(f"{path}: not valid JSON at {place}, near {near!r}: {error.msg}") from None
    except RecursionError:
        raise ValueError(f"{path}: not a config.json: it is nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path}: expected a JSON object, not a {type(value).__name__}")
    return value


def _on_hub(name: str, config: str) -> Source:
    if not (parts := _HUB_NAME.fullmatch(name)):
        raise ValueError(
            f"a Hugging Face name has the form org/name[/file.gguf or :Q4_K_M][@revision], "
            f"unlike {name!r}"
        )
    source = Source(
        name, (parts["file"] or f"/{config}")[1:], *parts.group("repository", "revision")
    )
    return replace(source, main=_tagged(source, parts["tag"])) if parts["tag"] else source


def _tagged(source: Source, tag: str) -> str:
    """As llama.cpp chooses: the first GGUF model whose path has the tag as a whole word."""
    files = [name for name in sorted(_files_on_hub(source)) if name.endswith(".gguf")]
    models = [
        name
        for name in files
        if not (_NOT_THE_MODEL.search(Path(name).name) or _LATER_PART.search(name))
    ]
    word = re.compile(rf"(^|[-./]){re.escape(tag)}[.-]", re.IGNORECASE)
    if found := next(filter(word.search, models), None):
        return found
    listed = ", ".join(map(repr, models[:40])) or "none"
    raise ValueError(f"{source.repository} has no GGUF file of type {tag}; it has {listed}")


def _files_on_hub(source: Source) -> list[str]:
    """A repository's files; without a network, those that were downloaded before."""
    try:
        with asking_the_hub(source.name, "the list of files") as hub:
            names = hub.list_repo_files(source.repository, revision=source.revision)
    except ValueError as error:
        if not (error.__cause__ and (names := _downloaded_files(source))):
            raise
    return [name for name in names if not name.startswith("/") and ".." not in name.split("/")]


def _downloaded_files(source: Source) -> list[str]:
    from huggingface_hub import CacheNotFound, scan_cache_dir

    try:
        repositories = scan_cache_dir().repos
    except CacheNotFound:
        return []
    return [
        file.file_path.relative_to(revision.snapshot_path).as_posix()
        for repository in repositories
        if (repository.repo_type, repository.repo_id) == ("model", source.repository)
        for revision in repository.revisions
        if (source.revision or "main") in (*revision.refs, revision.commit_hash)
        for file in revision.files
    ]


def _unknown_name(name: str) -> ValueError:
    folders = [entry for entry in _entries(Path()) if os.path.exists(f"{entry}/config.json")]
    close = difflib.get_close_matches(name[:200].lower(), [*PRESETS, *folders], n=2)
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    return ValueError(
        f"unknown model {name[:200]!r}.{hint} Use a preset ({', '.join(PRESETS)}), "
        "a folder, a config.json, a GGUF file, or a Hugging Face name: org/name or hf:name"
    )


def _not_found(path: Path, advice: str = "") -> FileNotFoundError:
    files = sorted(name for name in _entries(path.parent) if name.endswith(".gguf"))
    if files and path.name == CONFIG:
        advice += f" To open a GGUF file, name it: {', '.join(files[:8])}"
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
