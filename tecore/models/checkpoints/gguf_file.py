"""A GGUF file, which may be split into several."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from tecore.models.checkpoints.base import Checkpoint, ExpertLayout
from tecore.models.checkpoints.gguf_config import GgufSettings, config_from_gguf, family_in
from tecore.models.checkpoints.gguf_names import GgufNames, unpermuted_rows
from tecore.models.checkpoints.gguf_reader import GgufTensor, Metadata, read_gguf
from tecore.models.fields import Fields
from tecore.models.matrices import Blocks, Floats, Form, Fp8, Matrix, by_expert, in_turn
from tecore.models.quantization.scheme import finite
from tecore.models.sources import Source
from tecore.models.tensors import FLOATS, check_shape, missing
from tecore.runtime.arrays import NUMPY_DTYPES

_MERGED = {"attn_qkv": ("attn_q", "attn_k", "attn_v")}
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_TOWERS = "v.", "a.", "mm."  # vision, audio, and what joins them to the text model
_NOT_MODELS = {
    "adapter": "an adapter; give it as `adapter`, beside its model",
    "imatrix": "an importance matrix, which a quantiser reads",
    "mmproj": "the projector of a multimodal model",
}


class GgufCheckpoint(Checkpoint):
    def __init__(self, source: Source) -> None:
        parts = [read_gguf(path) for path in gguf_parts(source)]
        metadata = parts[0].metadata
        count = Fields({"split.count": metadata.get("split.count")}).count("split.count", 99_999)
        if (count or 1) != len(parts):
            raise ValueError(
                f"it is one of {count} parts, whose names must end like -00001-of-{count:05}.gguf"
            )
        self._tensors = {name: each for part in parts for name, each in part.tensors.items()}
        _check_is_model(metadata, bool(self._tensors))
        self._unused = set(self._tensors)
        self._rows_taken: dict[str, int] = {}  # of merged matrices
        shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
        file = GgufSettings(metadata, shapes, lambda name: self._floats(name).ravel().tolist())
        family, self._gguf = family_in(file)
        self._names = GgufNames(self._gguf)
        super().__init__(config_from_gguf(file, family, self._gguf), family)

    def has(self, name: str) -> bool:
        return any(f"{self._names.stored(name)}{x}" in self._tensors for x in ("", ".weight"))

    def ignore(self, name: str) -> None:
        self._unused -= {f"{self._names.stored(name)}{x}" for x in ("", ".weight", ".bias")}

    def _left_over(self) -> Iterable[str]:
        others = *_TOWERS, *(f"blk.{index}." for index in self._draft_layers())
        return [name for name in self._unused if not name.startswith(others)]

    def _matrix(self, module: str, n: int, k: int, bias: bool, transposed: bool) -> Matrix:
        prefix, own = self._names.place(module)
        matrix = self._part_of_merged(prefix, own, n, k) or self._stack(prefix + own, (n, k))
        if bias and f"{matrix.name}.bias" not in self._tensors:
            raise missing(f"{matrix.name}.bias")
        if self._names.is_permuted(module):
            return matrix.reordered(unpermuted_rows(n, self.config.head_dim))
        return matrix

    def _part_of_merged(self, prefix: str, own: str, n: int, k: int) -> Matrix | None:
        """A family must ask for the parts in their order."""
        if f"{prefix}{own}.weight" in self._tensors:
            return None
        for whole, parts in (_MERGED | dict(self._gguf.merged)).items():
            if own in parts and (tensor := self._tensors.get(f"{prefix}{whole}.weight")):
                start = 0 if own == parts[0] else self._rows_taken.get(prefix + whole, 0)
                stop = self._rows_taken[prefix + whole] = start + n
                total = stop if own == parts[-1] else max(stop, tensor.shape[0])
                return self._stack(prefix + whole, (total, k)).reordered(np.arange(start, stop))
        return None

    def _vector(self, name: str, shape: tuple[int, ...], plus_one: bool) -> np.ndarray:
        """The converter has added the 1 already, and may have dropped axes of length 1."""
        values = self._floats(stored := self._names.stored(name))
        if np.squeeze(values).shape != tuple(each for each in shape if each != 1):
            check_shape(stored, values.shape, shape)
        return values.reshape(shape)

    def _experts(self, module: str, layout: ExpertLayout) -> Sequence[Matrix]:
        prefix, count, inner, hidden = self._names.place(module)[0], *layout.sizes

        def stack(role: str, n: int, k: int) -> Matrix:
            return self._stack(f"{prefix}ffn_{role}_exps", (count, n, k))

        if layout.up_rows == inner:
            first = [stack("up", inner, hidden)]
        elif f"{prefix}ffn_gate_up_exps.weight" in self._tensors:
            both = stack("gate_up", 2 * inner, hidden)
            first = [in_turn(both, count) if layout.alternates else both]
        else:
            gate, up = stack("gate", inner, hidden), stack("up", inner, hidden)
            first = by_expert(gate, up, count, layout.alternates)
        return [*first, stack("down", hidden, inner)]

    def _claim(self, name: str) -> GgufTensor:
        if name not in self._tensors:
            raise missing(name)
        self._unused.discard(name)
        return self._tensors[name]

    def _floats(self, name: str) -> np.ndarray:
        tensor = self._claim(name)
        if tensor.kind not in FLOATS:
            raise ValueError(f"the tensor {name} has type {tensor.kind}; wanted F32, F16 or BF16")
        return tensor.data.view(NUMPY_DTYPES[FLOATS[tensor.kind]]).astype(np.float32)

    def _stack(self, module: str, shape: tuple[int, ...]) -> Matrix:
        tensor = self._claim(name := f"{module}.weight")
        # The converter stores one row as a vector, and some matrices head by head.
        if not tensor.shape or (math.prod(tensor.shape[:-1]), tensor.shape[-1]) != shape:
            check_shape(name, tensor.shape, shape)
        data = tensor.data.reshape(-1, tensor.data.shape[-1])
        scales = None if tensor.kind in FLOATS else self._row_scales(module, shape[:-1])
        matrix = _matrix_of(module, tensor.kind, data, shape[-1], scales)
        if f"{module}.bias" not in self._tensors:
            return matrix
        bias = self._floats(f"{module}.bias")
        check_shape(f"{module}.bias", bias.shape, shape[:-1])
        return matrix.with_bias(bias.ravel)

    def _row_scales(self, module: str, shape: tuple[int, ...]) -> np.ndarray | None:
        """From the one scale that a quantised tensor, or each expert, may have.

        A family that has read that tensor applies it itself.
        """
        self._unused.discard(f"{module}.input_scale")  # for engines that round inputs
        if (name := f"{module}.scale") not in self._unused:
            return None
        scales = finite(name, self._floats(name))
        check_shape(name, scales.shape, shape[:-1] or (1,))
        return scales.repeat(shape[-1])


def _matrix_of(
    module: str, kind: str, data: np.ndarray, k: int, scales: np.ndarray | None
) -> Matrix:
    form: Form
    if kind in FLOATS:
        form, rows = Floats(FLOATS[kind]), {"weight": data.view(NUMPY_DTYPES[FLOATS[kind]])}
    elif kind == "F8_E4M3":
        form = Fp8.of(k, k)
        factors = np.ones(len(data), np.float32) if scales is None else scales
        shape = len(data), math.ceil(k / form.group_size)
        rows = {"weight": data, "scales": np.broadcast_to(factors[:, None], shape)}
    else:
        form = Blocks.of(kind, f"{module}.weight", scaled=scales is not None)
        rows = {"data": data} if scales is None else {"data": data, "row_scales": scales}
    return Matrix(module, len(data), k, form, rows.copy)


def _check_is_model(metadata: Metadata, has_tensors: bool) -> None:
    kind = (
        "mmproj" if metadata.get("general.architecture") == "clip" else metadata.get("general.type")
    )
    if isinstance(kind, str) and kind in _NOT_MODELS:
        raise ValueError(f"it is not a language model, but {_NOT_MODELS[kind]}")
    if not has_tensors:
        raise ValueError("it is not a model: it holds no tensors, and may be a vocabulary alone")


def gguf_parts(source: Source) -> Iterator[Path]:
    """The files of a model in their order, whichever of them `source` names."""
    if split := _SPLIT.fullmatch(Path(source.main).name):
        stem, count, suffix = split.groups()
        for index in range(max(1, int(count))):
            yield source.file(f"{stem}-{index + 1:05}-of-{count}{suffix}")
    else:
        yield source.file()
