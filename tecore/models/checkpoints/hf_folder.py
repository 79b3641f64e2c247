"""A Hugging Face checkpoint: config.json, and safetensors files that may be sharded."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tecore.models.checkpoints.base import Checkpoint, ExpertLayout
from tecore.models.checkpoints.safetensors_files import FLOATS, Tensors
from tecore.models.checkpoints.schemes import Mxfp4, read_scheme
from tecore.models.config import quantization_config
from tecore.models.fields import MAX_COUNT, Fields
from tecore.models.matrices import Floats, Matrix, Rows, stacked
from tecore.models.sources import Source, read_json

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
# Modules beside the text model: towers, what joins them to it, a draft head, and stored angles.
_OTHER_PARTS = {
    *("vision_tower", "vision_model", "visual", "audio_tower", "embed_vision", "embed_audio"),
    *("vision_embedder", "multi_modal_projector", "mtp", "rotary_emb"),
}


class FolderCheckpoint(Checkpoint):
    def __init__(self, source: Source) -> None:
        config = source.config()
        super().__init__(config)
        quantization, dtype = quantization_config(config), self.config.dtype
        self._scheme = read_scheme(quantization, dtype)  # refuse before any download
        self._tensors = Tensors(_weight_files(source))
        if not quantization.values and any(x.endswith(".qweight") for x in self._tensors.unused):
            self._scheme = read_scheme(_separate_quantization(source), dtype)
        self._present = {each for name in self._tensors.unused for each in _with_parents(name)}
        self._roots = {"lm_head"}  # the first parts of the names that belong to the text model

    def _stored(self, name: str) -> str:
        """How this checkpoint spells a tensor or a module; as given, if it has none."""
        older = name
        for new, old in self.family.older_names.items():
            older = older.replace(new, old)
        once = (name.replace(new, old) for new, old in self.family.older_names.items())
        # A checkpoint of the bare model, with no head, has no prefix.
        for each in (x for full in (name, older, *once) for x in (full, full.partition(".")[2])):
            if each in self._present:
                self._roots.add(each.partition(".")[0])
                return each
        return name

    def has(self, name: str) -> bool:
        return self._stored(name) in self._present

    def ignore(self, name: str) -> None:
        stored, unused = self._stored(name), self._tensors.unused
        unused -= {each for each in unused if f"{each}.".startswith(f"{stored}.")}

    def unused(self) -> Iterable[str]:
        layers = self.config.num_hidden_layers
        drafts = range(layers, layers + self.config.count("num_nextn_predict_layers", MAX_COUNT))
        return [
            name
            for name in self._tensors.unused
            if (name.partition(".")[0] in self._roots or not self.family.is_built_in)
            and _OTHER_PARTS.isdisjoint(name.split("."))
            and not any(f".layers.{index}." in name for index in drafts)
        ]

    def _vector(self, name: str, shape: tuple[int, ...], plus_one: bool) -> np.ndarray:
        self._tensors.claim(stored := self._stored(name), shape)
        return self._tensors.read(stored).astype(np.float32) + np.float32(plus_one)

    def embedding(self, module: str, n: int, k: int, may_be_tied: bool) -> Matrix:
        tied = may_be_tied and self.config.tie_word_embeddings
        only_head = tied and self.has("lm_head") and not self.has(module)
        return self.matrix("lm_head" if only_head else module, n, k)

    def head(
        self, module: str, n: int, k: int, bias: bool, tied_to: Matrix | None
    ) -> tuple[Matrix, bool]:
        stored = self._stored(module)
        if tied_to is None or not any(map(self._tensors.__contains__, _weights_of(stored))):
            return super().head(module, n, k, bias, tied_to)
        # Stored twice. As in transformers, they are one unless they differ.
        head = self.matrix(module, n, k, bias)
        same = isinstance(head.form, Floats) and head.form == tied_to.form
        same = same and self._tensors.same(f"{head.name}.weight", f"{tied_to.name}.weight")
        return head, same or head.name == tied_to.name

    def _matrix(self, module: str, n: int, k: int, bias: bool, transposed: bool) -> Matrix:
        tensors, module = self._tensors, self._stored(module)
        weight, offsets = f"{module}.weight", f"{module}.bias"

        def read() -> Rows:
            stored = tensors.read(weight)
            return {"weight": np.ascontiguousarray(stored.T) if transposed else stored}

        matrix = self._scheme.matrix(tensors, module, n, k)
        if matrix is None:
            form = Floats(FLOATS[tensors.claim(weight, (k, n) if transposed else (n, k))])
            matrix = Matrix(module, n, k, form, read)
        if not bias and offsets not in tensors:
            return matrix
        tensors.claim(offsets, (n,))
        if bias:
            return matrix.with_bias(lambda: tensors.read(offsets))
        if tensors.read(offsets).any():  # GPTQ's writers store zeros where there is none
            raise ValueError(
                f"the tensor {offsets} is stored, but the config gives that layer no bias"
            )
        return matrix

    def _experts(self, module: str, layout: ExpertLayout) -> tuple[Matrix, Matrix]:
        count, inner, hidden = layout.sizes
        *first, last = layout.parts
        if not self.has(f"{module}.0"):
            up = "gate_up_proj" if first[1:] else "up_proj"
            return (
                self._all_experts(f"{module}.{up}", layout, layout.up_rows, hidden),
                self._all_experts(f"{module}.down_proj", layout, hidden, inner),
            )

        def each(parts: Iterable[str], n: int, k: int) -> Matrix:
            modules = (f"{module}.{e}.{part}" for e in range(count) for part in parts)
            return stacked([self._matrix(name, n, k, layout.bias, False) for name in modules])

        both = each(first, inner, hidden)
        if layout.alternates:
            both = both.reordered(np.arange(both.n).reshape(count, 2, -1).swapaxes(1, 2).ravel())
        return both, each([last], hidden, inner)

    def _all_experts(self, name: str, layout: ExpertLayout, n: int, k: int) -> Matrix:
        """One tensor for them all. MXFP4's is never transposed."""
        tensors, name, count = self._tensors, self._stored(name), layout.count

        def read() -> Rows:
            weight = tensors.read(name)
            return {
                "weight": (weight.swapaxes(1, 2) if layout.transposed else weight).reshape(-1, k)
            }

        if isinstance(self._scheme, Mxfp4) and name not in tensors:
            matrix = self._scheme.stacked(tensors, name, count, n, k)
        else:
            shape = (count, k, n) if layout.transposed else (count, n, k)
            matrix = Matrix(name, count * n, k, Floats(FLOATS[tensors.claim(name, shape)]), read)
        if not layout.bias:
            return matrix
        tensors.claim(f"{name}_bias", (count, n))
        return matrix.with_bias(lambda: tensors.read(f"{name}_bias").ravel())


def _with_parents(name: str) -> Iterable[str]:
    return itertools.accumulate(name.split("."), "{}.{}".format)


def _weights_of(module: str) -> Iterable[str]:
    return (f"{module}.{each}" for each in ("weight", "qweight", "weight_packed"))


def _separate_quantization(source: Source) -> Fields:
    """The first GPTQ and AWQ checkpoints keep their settings in a file of their own."""
    for name, method in ("quantize_config.json", "gptq"), ("quant_config.json", "awq"):
        if path := source.find(name):
            return Fields({"quant_method": method} | read_json(path), f"{name}: ")
    raise ValueError("its weights are quantised, but it has no quantization_config")


def _weight_files(source: Source) -> list[Path]:
    if single := source.find(WEIGHTS):
        return [single]
    if index := source.find(INDEX):
        names = Fields(read_json(index), f"{INDEX}: ").section("weight_map").values.values()
        if not names or not all(isinstance(x, str) and x == Path(x).name != "" for x in names):
            raise ValueError(f"{INDEX}: weight_map must name files that lie beside it")
        return [source.file(name) for name in sorted(set(names))]
    if source.repository:
        return [source.file(WEIGHTS)]  # which fails, with the Hub's reason
    found = list(Path(source.main).parent.glob("*.safetensors"))
    if len(found) != 1:  # GPTQ's writers name the file after their settings
        raise FileNotFoundError(f"{source}: there is no {WEIGHTS} or {INDEX} with it")
    return found
