"""A GGUF file, which may be split into several."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tecore.models.checkpoints.base import Checkpoint, ExpertLayout, check_shape, missing
from tecore.models.checkpoints.gguf_config import GgufSettings, config_from_gguf, family_in
from tecore.models.checkpoints.gguf_reader import GgufTensor, read_gguf
from tecore.models.checkpoints.safetensors_files import FLOATS
from tecore.models.fields import Fields
from tecore.models.matrices import Blocks, Floats, Matrix, Rows, by_expert
from tecore.models.sources import Source
from tecore.runtime.arrays import NUMPY_DTYPES

_NAMES = {
    "model.embed_tokens": "token_embd",
    "lm_head": "output",
    "model.norm": "output_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "qkv")},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **{
        f"mlp.shared_expert{s}.{x}_proj": f"ffn_{x}_shexp"
        for s in ("", "s")
        for x in ("gate", "up", "down")
    },
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.gate": "ffn_gate_inp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_MERGED = {"attn_qkv": ("attn_q", "attn_k", "attn_v")}
_IN_LAYER = re.compile(r"[\w.]*?\.(\d+)\.(.+)")
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_TOWERS = "v.", "a.", "mm."  # vision, audio, and what joins them to the text model


class GgufCheckpoint(Checkpoint):
    def __init__(self, source: Source) -> None:
        parts = [read_gguf(path) for path in _files(source)]
        metadata = parts[0].metadata
        count = Fields({"split.count": metadata.get("split.count")}).count("split.count", 99_999)
        if (count or 1) != len(parts):
            raise ValueError(
                f"it is one of {count} parts, whose names must end like -00001-of-{count:05}.gguf"
            )
        self._tensors = {name: each for part in parts for name, each in part.tensors.items()}
        self._unused = set(self._tensors)
        self._rows_taken: dict[str, int] = {}  # of merged matrices
        shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
        file = GgufSettings(metadata, shapes, lambda name: self._floats(name).ravel().tolist())
        family, self._gguf = family_in(file)
        self._names = _NAMES | dict(self._gguf.names)
        super().__init__(config_from_gguf(file, family, self._gguf), family)

    def _place(self, name: str) -> tuple[str, str]:
        """The prefix of its layer, and GGUF's name for it there."""
        layer = _IN_LAYER.fullmatch(name)
        prefix, own = (f"blk.{layer[1]}.", layer[2]) if layer else ("", name)
        module, dot, kind = own.rpartition(".")
        return prefix, self._names.get(own) or f"{self._names.get(module, module)}{dot}{kind}"

    def has(self, name: str) -> bool:
        return any(f"{''.join(self._place(name))}{x}" in self._tensors for x in ("", ".weight"))

    def ignore(self, name: str) -> None:
        self._unused -= {f"{''.join(self._place(name))}{x}" for x in ("", ".weight", ".bias")}

    def unused(self) -> Iterable[str]:
        layers = self.config.num_hidden_layers
        drafts = range(layers, layers + self.config.count("num_nextn_predict_layers", 1 << 13))
        others = *_TOWERS, *(f"blk.{index}." for index in drafts)
        return [name for name in self._unused if not name.startswith(others)]

    def _matrix(self, module: str, n: int, k: int, bias: bool, transposed: bool) -> Matrix:
        prefix, own = self._place(module)
        matrix = self._part_of_merged(prefix, own, n, k) or self._stack(prefix + own, (n, k))
        if bias and f"{matrix.name}.bias" not in self._tensors:
            raise missing(f"{matrix.name}.bias")
        if not self._gguf.permuted or own not in ("attn_q", "attn_k"):
            return matrix
        # The converter makes neighbours of the channels that turn together, half a head apart.
        rows = np.arange(n).reshape(-1, self.config.head_dim // 2, 2)
        return matrix.reordered(rows.swapaxes(1, 2).ravel())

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
        values = self._floats(stored := "".join(self._place(name)))
        if np.squeeze(values).shape != tuple(each for each in shape if each != 1):
            check_shape(stored, values.shape, shape)
        return values.reshape(shape)

    def _experts(self, module: str, layout: ExpertLayout) -> tuple[Matrix, Matrix]:
        prefix, count, inner, hidden = self._place(module)[0], *layout.sizes

        def stack(role: str, n: int, k: int) -> Matrix:
            return self._stack(f"{prefix}ffn_{role}_exps", (count, n, k))

        if layout.up_rows == inner:
            both = stack("up", inner, hidden)
        elif f"{prefix}ffn_gate_up_exps.weight" in self._tensors:
            both = stack("gate_up", 2 * inner, hidden)
            if layout.alternates:
                rows = np.arange(both.n).reshape(count, 2, -1)
                both = both.reordered(rows.swapaxes(1, 2).ravel())
        else:
            gate, up = stack("gate", inner, hidden), stack("up", inner, hidden)
            both = by_expert(gate, up, count, layout.alternates)
        return both, stack("down", hidden, inner)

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
        if (1, *tensor.shape) != shape:  # the converter stores one row as a vector
            check_shape(name, tensor.shape, shape)
        data = tensor.data.reshape(-1, tensor.data.shape[-1])
        form = (
            Floats(FLOATS[tensor.kind]) if tensor.kind in FLOATS else Blocks.of(tensor.kind, name)
        )

        def read() -> Rows:
            if isinstance(form, Floats):
                return {"weight": data.view(NUMPY_DTYPES[form.dtype])}
            return {"data": data}

        matrix = Matrix(module, len(data), shape[-1], form, read)
        if f"{module}.bias" not in self._tensors:
            return matrix
        bias = self._floats(f"{module}.bias")
        check_shape(f"{module}.bias", bias.shape, shape[:-1])
        return matrix.with_bias(bias.ravel)


def _files(source: Source) -> Iterator[Path]:
    if split := _SPLIT.fullmatch(Path(source.main).name):
        stem, count, suffix = split.groups()
        for index in range(max(1, int(count))):
            yield source.file(f"{stem}-{index + 1:05}-of-{count}{suffix}")
    else:
        yield source.file()
