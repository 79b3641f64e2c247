"""Building one library with every kernel that a model, or a list of ops, needs."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from tecore.api import dispatch
from tecore.api.paged import integer, kv_format
from tecore.catalog import all_ops
from tecore.catalog.case import model_uses
from tecore.catalog.names import kernels_named, offered, with_helpers
from tecore.catalog.probes import probes
from tecore.catalog.spec import Spec, check_block_size
from tecore.runtime import arrays, elf, manifest, outputs
from tecore.runtime import progress as messages
from tecore.targets import Target, host_target, parse_target

if TYPE_CHECKING:
    from tecore.models import ModelShape

OP_NAMES = tuple(op.name for op in offered())


def _is_library(file: BinaryIO) -> bool:
    start = file.read(len(elf.MAGIC))
    try:
        return start == elf.MAGIC and manifest.SECTION in elf.read(start + file.read())[1]
    except ValueError:
        return False


LIBRARY = outputs.Kind("a library that tecore built", _is_library, 0o777)


def model_specs(model: ModelShape, dtype: str, int8: bool) -> list[Spec]:
    # With these, `tecore bench --kernels` measures the machine's limits without a compiler.
    specs = probes(dtype)
    for op, use in model_uses(model, int8):
        sized = op.spec(dtype, **use.settings).hinted(**use.settings)
        # The entry without a matmul's sizes serves other shapes.
        specs += [*with_helpers(sized.compiled), *with_helpers(sized)]
    return specs


def _decoder_specs(
    source: Any, forms: Sequence[str | None], kv_dtypes: Sequence[str]
) -> list[Spec]:
    from tecore.models.decoder import decoder_specs

    pairs = itertools.product(forms, kv_dtypes)
    return [spec for form, kv_dtype in pairs for spec in decoder_specs(source, form, kv_dtype)]


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def build(
    output: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] | None = None,
    ops: Any = None,
    target: str | Mapping[str, Any] | None = None,
    dtype: Any = None,
    int8: bool = False,
    head_dim: int | Sequence[int] = 128,
    block_size: int | None = None,
    progress: bool = False,
    quantize: str | Sequence[str] | None = None,
    kv_dtype: str | Sequence[str] | None = None,
) -> Path:
    """Compile kernels into the shared library `output`, for `load`. A failure leaves it as it was.

    `model` is a preset, a Hugging Face name, a folder or a config.json; `ops` lists single ops, by
    name or as @tecore.rowwise functions.
    `dtype` and `head_dim` (for the op "attention") may be lists. `int8` adds the W8A8 kernels.
    A model's library also runs `Decoder`, and with each `quantize` and `kv_dtype` that is given.
    Every library serves every block size, so `block_size` is only checked.
    """
    from tecore.models import read_model
    from tecore.models.decoder import refusal

    def say(line: str) -> None:
        if progress:
            messages.say(line)

    if model is None and not ops:
        raise ValueError("nothing to build: give a model, or ops")
    if quantize and model is None:
        raise ValueError(
            "quantize needs a model; a format of its own is an op: grouped_linear/Q4_K"
        )
    if block_size is not None:
        check_block_size(integer(block_size, "block_size"))
    chosen = dispatch.default_target() if target is None else parse_target(target)
    shape = None if model is None else read_model(model)
    names = _listed(ops or [])
    head_dims = [integer(each, "head_dim") for each in _listed(head_dim)]
    usual = shape.dtype if shape else "bfloat16"
    specs: list[Spec] = []
    for name in (arrays.float_dtype(each, "dtype") for each in _listed(dtype or usual)):
        if shape:
            specs += model_specs(shape, name, int8 or shape.int8)
        for op, w8a8, size in itertools.product(names, sorted({False, bool(int8)}), head_dims):
            specs += kernels_named(op, name, w8a8, head_dim=size)
    if kv_dtypes := _listed(kv_dtype or []):
        for spec in [spec for spec in specs if "kv" in all_ops()[spec.op].variants]:
            for kv in (kv_format(each, spec.dtype).name for each in kv_dtypes):
                specs += with_helpers(spec.varied(kv=kv)) if kv != spec.dtype else []
    if model is not None and shape:
        # What was asked for by name must be built. The rest is, where Decoder runs it.
        specs += _decoder_specs(model, _listed(quantize or []), ["auto", *kv_dtypes])
        if reason := refusal(model):
            say(f"not covered: Decoder cannot run it, so it gets single ops only: {reason}")
        else:
            specs += _decoder_specs(model, [None], ["auto", *kv_dtypes])
            with contextlib.suppress(ValueError):  # its weights may be quantised already
                specs += _decoder_specs(model, ["int8"] if int8 else [], ["auto", *kv_dtypes])
    for part in shape.uncovered if shape else ():
        say(f"not covered: {part}")
    if chosen.arch != host_target().arch:
        say(f"cross-compiling for {chosen.arch} ({chosen.name}) on this {host_target().arch} host")
    return export(
        Path(os.path.expanduser(output)), specs, chosen, shape.name if shape else "", progress
    )


def export(
    output: Path, specs: Iterable[Spec], target: Target, model: str = "", progress: bool = False
) -> Path:
    from tecore.compiler.export import build_library

    outputs.check(output, LIBRARY)  # fail before the slow part
    requests = [dispatch.request_for(spec, target) for spec in dict.fromkeys(specs)]
    if not requests:
        raise ValueError("nothing to build: no kernel was asked for")
    library = build_library(requests, model, progress)
    for request, record in zip(requests, manifest.read(library, str(output)).kernels, strict=True):
        dispatch.report_refusals(request, record)
    outputs.write(output, LIBRARY, library)
    return output
