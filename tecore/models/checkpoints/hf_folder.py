"""A Hugging Face checkpoint: config.json, and safetensors files that may be sharded."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from tecore.models.checkpoints.base import Checkpoint, ExpertLayout
from tecore.models.checkpoints.safetensors_files import (
    Tensors,
    is_of_another_part,
    read_safetensors,
)
from tecore.models.config import quantization_config
from tecore.models.fields import Fields
from tecore.models.matrices import Floats, Matrix, Rows, by_expert, in_turn, stacked_experts
from tecore.models.quantization import Fp8Scheme, Mxfp4, read_scheme
from tecore.models.sources import Source, asking_the_hub, read_json
from tecore.models.tensors import DTYPES, FLOATS

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_CONVOLUTIONS = ".conv1d.weight", ".conv.weight"


class FolderCheckpoint(Checkpoint):
    def __init__(self, source: Source) -> None:
        config = source.config()
        super().__init__(config)
        quantization, dtype = quantization_config(config), self.config.dtype
        self._scheme = read_scheme(quantization, dtype)  # refuse before any download
        self._tensors = Tensors(_weight_files(source))
        if not quantization.values:
            self._scheme = read_scheme(_older_quantization(source, self._tensors.unused), dtype)
        self._present = {each for name in self._tensors.unused for each in _with_parents(name)}
        # As mlx-lm tells: by convolutions of [channels, taps, 1], where torch has the taps last.
        own = (name for name in self._tensors.unused if not is_of_another_part(name))
        shapes = [self._tensors.shape_of(name) for name in own if name.endswith(_CONVOLUTIONS)]
        self._is_mlx_hybrid = any(each[2:] == (1,) and each[1] > 1 for each in shapes)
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

    def _left_over(self) -> Iterable[str]:
        drafts = self._draft_layers()
        return [
            name
            for name in self._tensors.unused
            if (name.partition(".")[0] in self._roots or not self.family.is_built_in)
            and not is_of_another_part(name)
            and not any(f".layers.{index}." in name for index in drafts)
        ]

    def _vector(self, name: str, shape: tuple[int, ...], plus_one: bool) -> np.ndarray:
        stored, wanted = self._stored(name), shape
        if self._is_mlx_hybrid:
            plus_one = False  # its converter has added the 1
            wanted = (shape[0], shape[-1], 1) if stored.endswith(_CONVOLUTIONS) else shape
        self._tensors.claim(stored, wanted)
        return self._tensors.read(stored).reshape(shape).astype(np.float32) + np.float32(plus_one)

    def embedding(self, module: str, n: int, k: int, may_be_tied: bool) -> Matrix:
        tied = may_be_tied and self.config.tie_word_embeddings
        only_head = tied and self.has("lm_head") and not self.has(module)
        return self.matrix("lm_head" if only_head else module, n, k)

    def _tied_head(self, module: str, bias: bool, table: Matrix) -> tuple[Matrix, bool]:
        if not any(map(self._tensors.__contains__, _weights_of(self._stored(module)))):
            return super()._tied_head(module, bias, table)
        # Stored twice. As in transformers, they are one unless they differ.
        head = self.matrix(module, table.n, table.k, bias)
        same = isinstance(head.form, Floats) and head.form == table.form
        same = same and self._tensors.same(f"{head.name}.weight", f"{table.name}.weight")
        return head, same or head.name == table.name

    def _matrix(self, module: str, n: int, k: int, bias: bool, transposed: bool) -> Matrix:
        tensors, module = self._tensors, self._stored(module)
        weight, offsets = f"{module}.weight", f"{module}.bias"
        tensors.flatten_stack(module)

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

    def _experts(self, module: str, layout: ExpertLayout) -> Sequence[Matrix]:
        count, inner, hidden = layout.sizes
        *first, last = layout.parts
        if self.has(f"{module}.0"):
            ups = [self._each_expert(module, part, layout, inner, hidden) for part in first]
            downs = self._each_expert(module, last, layout, hidden, inner)
            return [*_gates_and_ups(ups, layout), stacked_experts(downs, count)]
        # MLX stacks each part by itself.
        for holder in module, f"{module}.switch_glu", f"{module.rpartition('.')[0]}.switch_mlp":
            if self.has(f"{holder}.up_proj.weight"):
                return self._stacked_parts(holder, layout)
        name = "gate_up_proj" if first[1:] else "up_proj"
        return [
            self._all_experts(f"{module}.{name}", layout, layout.up_rows, hidden),
            self._all_experts(f"{module}.down_proj", layout, hidden, inner),
        ]

    def _each_expert(
        self, module: str, part: str, layout: ExpertLayout, n: int, k: int
    ) -> list[Matrix]:
        names = (f"{module}.{expert}.{part}" for expert in range(layout.count))
        return [self._matrix(name, n, k, layout.bias, False) for name in names]

    def _stacked_parts(self, holder: str, layout: ExpertLayout) -> list[Matrix]:
        count, inner, hidden = layout.sizes

        def part(role: str, n: int, k: int) -> Matrix:
            return self._matrix(f"{holder}.{role}_proj", count * n, k, layout.bias, False)

        up, down = part("up", inner, hidden), part("down", hidden, inner)
        if layout.up_rows == inner:
            return [up, down]
        return [*by_expert(part("gate", inner, hidden), up, count, layout.alternates), down]

    def _all_experts(self, name: str, layout: ExpertLayout, n: int, k: int) -> Matrix:
        """One tensor for them all. MXFP4's is never transposed."""
        tensors, name, count = self._tensors, self._stored(name), layout.count
        transposed = layout.transposed
        if transposed is None:
            transposed = name in tensors and tensors.shape_of(name) != (count, n, k)

        def read() -> Rows:
            weight = tensors.read(name)
            return {"weight": (weight.swapaxes(1, 2) if transposed else weight).reshape(-1, k)}

        if isinstance(self._scheme, Mxfp4) and name not in tensors:
            matrix = self._scheme.stacked(tensors, name, count, n, k)
        elif isinstance(self._scheme, Fp8Scheme) and tensors.type_of(name) == "F8_E4M3":
            matrix = self._scheme.stacked(tensors, name, (count, n, k), transposed)
        else:
            shape = (count, k, n) if transposed else (count, n, k)
            matrix = Matrix(name, count * n, k, Floats(FLOATS[tensors.claim(name, shape)]), read)
        if not layout.bias:
            return matrix
        tensors.claim(f"{name}_bias", (count, n))
        return matrix.with_bias(lambda: tensors.read(f"{name}_bias").ravel())


def _gates_and_ups(parts: Sequence[Sequence[Matrix]], layout: ExpertLayout) -> list[Matrix]:
    """`parts` has each expert's gate, if it has one, and each one's up. They make one matrix,
    unless an expert's two differ in type or in the order of their columns."""
    experts = list(zip(*parts, strict=True))
    if any(each[0].form != each[-1].form for each in experts):
        return [stacked_experts(part, layout.count) for part in parts]
    both = stacked_experts([matrix for each in experts for matrix in each], layout.count)
    return [in_turn(both, layout.count) if layout.alternates else both]


def _with_parents(name: str) -> Iterable[str]:
    return itertools.accumulate(name.split("."), "{}.{}".format)


def _weights_of(module: str) -> Iterable[str]:
    return (f"{module}.{each}" for each in ("weight", "qweight", "weight_packed"))


def _older_quantization(source: Source, tensors: Iterable[str]) -> Fields:
    """The settings of the first GPTQ, AWQ, ModelOpt and MLX checkpoints, which lie elsewhere."""
    kinds = {name.rpartition(".")[2] for name in tensors}
    if "qweight" in kinds:
        for name, method in ("quantize_config.json", "gptq"), ("quant_config.json", "awq"):
            if path := source.find(name):
                return Fields({"quant_method": method} | read_json(path), f"{name}: ")
        raise ValueError("its weights are quantised, but it has no quantization_config")
    if "weight_scale" in kinds and (path := source.find(name := "hf_quant_config.json")):
        return Fields({"quant_method": "modelopt"} | read_json(path), f"{name}: ")
    return Fields(source.config() if "scales" in kinds else {}).section("quantization")


def _shards(index: Path) -> Counter[str]:
    """Each file's count of tensors."""
    names = Fields(read_json(index), f"{INDEX}: ").section("weight_map").values.values()
    if not names or not all(isinstance(x, str) and x == Path(x).name != "" for x in names):
        raise ValueError(f"{INDEX}: weight_map must name files that lie beside it")
    return Counter(names)


@functools.cache
def dtype_on_hub(source: Source) -> str | None:
    """The float type of most of a repository's weights, from one file's header, if it has one."""
    try:
        index = source.find(INDEX)
        name = _shards(index).most_common(1)[0][0] if index else WEIGHTS
        place = {"repo_id": source.repository, "filename": name, "revision": source.revision}
        with asking_the_hub(source.name, f"the header of {name}") as hub:
            if isinstance(path := hub.try_to_load_from_cache(**place), str):
                arrays = read_safetensors(Path(path)).values()
                counts = {x: sum(a.size for a in arrays if a.dtype == DTYPES[x]) for x in FLOATS}
            else:
                counts = hub.parse_safetensors_file_metadata(**place).parameter_count
    except ValueError:  # it may hold no safetensors, or be out of reach
        return None
    stored = [kind for kind in FLOATS if counts.get(kind)]
    return FLOATS[max(stored, key=counts.__getitem__)] if stored else None


def _weight_files(source: Source) -> list[Path]:
    if single := source.find(WEIGHTS):
        return [single]
    if index := source.find(INDEX):
        return [source.file(name) for name in sorted(_shards(index))]
    if source.repository:
        return [source.file(WEIGHTS)]  # which fails, with the Hub's reason
    found = list(Path(source.main).parent.glob("*.safetensors"))
    if len(found) != 1:  # GPTQ's writers name the file after their settings
        raise FileNotFoundError(f"{source}: there is no {WEIGHTS} or {INDEX} with it")
    return found
