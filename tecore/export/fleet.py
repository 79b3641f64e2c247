"""`build`: a library for one target or for each of several, and their C headers."""

from __future__ import annotations

import os
import sys
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tecore.api import dispatch
from tecore.export import builds
from tecore.export.header import HEADER, header_of
from tecore.runtime import manifest, outputs
from tecore.runtime.library import files_of
from tecore.runtime.manifest import Manifest
from tecore.targets import Target, parse_target

_TargetName = str | Mapping[str, Any]
_SMMLA_ADVICE = (
    "int8 will use SDOT. Graviton 3 and 4 also have SMMLA, which does twice the multiply-adds in "
    "an instruction, and so speeds up prefill: add +i8mm, or use --target graviton3"
)


def build(
    output: str | os.PathLike[str],
    *,
    target: _TargetName | Sequence[_TargetName] | None = None,
    header: str | os.PathLike[str] | None = None,
    progress: bool = False,
    **contents: Any,
) -> Path:
    """Compile kernels into the shared library `output`, for `load`. A failure leaves it as it was.

    With a list of targets, `output` is a folder, which gets TARGET.so for each. `header` is a file
    to write for C and C++; with a list, NAME.h stands for NAME-TARGET.h.

    `contents` say what to compile. `model` is a preset, a Hugging Face name, a folder or a file;
    `ops` lists single ops, by name or as @tecore.rowwise functions. `dtype`, `head_dim` (for the op
    "attention"), and a Decoder's `quantize` and `kv_dtype` may be lists. `int8` adds the W8A8
    kernels. Every library serves every block size, so `block_size` is only checked.
    """
    output = Path(os.path.expanduser(output))
    is_fleet = isinstance(target, list | tuple)
    if isinstance(target, list | tuple):
        files = _fleet_files(output, target)
    else:
        files = {dispatch.default_target() if target is None else parse_target(target): output}  # type: ignore[arg-type]
    headers = {} if header is None else {t: _header_file(header, t, is_fleet) for t in files}
    if {each.resolve() for each in headers.values()} & {each.resolve() for each in files.values()}:
        raise ValueError(f"the header and the library are both {header}")
    if is_fleet:
        _build_all(files, progress, contents)
    else:
        builds.build(output, target=next(iter(files)).name, progress=progress, **contents)
    for each, file in files.items():
        built = manifest.read(file.read_bytes(), str(file))
        if headers:
            outputs.write(headers[each], HEADER, header_of(built).encode())
        if progress and _forgoes_smmla(built):
            print(_SMMLA_ADVICE, file=sys.stderr)
    if is_fleet and (others := set(files_of(output)) - set(files.values())):
        names = ", ".join(sorted(each.name for each in others))
        warnings.warn(f"tecore: {output} also holds {names}, which `load` may pick", stacklevel=2)
    return output


def _fleet_files(folder: Path, names: Iterable[_TargetName]) -> dict[Target, Path]:
    if not (targets := list(map(parse_target, names))):
        raise ValueError("nothing to build: the list of targets is empty")
    if folder.suffix == ".so" or (folder.exists() and not folder.is_dir()):
        raise NotADirectoryError(f"several targets need a folder as the output, not {folder}")
    return {each: folder / f"{each.name}.so" for each in targets}


def _build_all(files: Mapping[Target, Path], progress: bool, contents: Mapping[str, Any]) -> None:
    """None is replaced until all are built."""
    from tecore.compiler import link
    from tecore.compiler.request import require_compiler

    require_compiler()
    for target, file in files.items():
        outputs.check(file, builds.LIBRARY)
        link.find_linker(target.arch)
    with tempfile.TemporaryDirectory(prefix="tecore-") as name:
        staged = {
            file: builds.build(
                Path(name, file.name), target=each.name, progress=progress, **contents
            )
            for each, file in files.items()
        }
        for file, built in staged.items():
            outputs.write(file, builds.LIBRARY, built.read_bytes())


def _header_file(given: str | os.PathLike[str], target: Target, is_fleet: bool) -> Path:
    file = Path(os.path.expanduser(given))
    file = file.with_stem(f"{file.stem}-{target.name}") if is_fleet else file
    outputs.check(file, HEADER)
    return file


def _forgoes_smmla(built: Manifest) -> bool:
    features = built.target.features
    uses_sdot = any("sdot" in record.micro_kernel for record in built.kernels)
    return uses_sdot and "bf16" in features and "i8mm" not in features
