"""LoRA adapters, from PEFT's folders and from GGUF files."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tecore.models.checkpoints.gguf_names import GgufNames, unpermuted_rows
from tecore.models.checkpoints.gguf_reader import read_gguf
from tecore.models.checkpoints.safetensors_files import (
    is_of_another_part,
    plain_name,
    read_safetensors,
)
from tecore.models.config import Config
from tecore.models.family import Family
from tecore.models.fields import Fields
from tecore.models.quantization.scheme import matches
from tecore.models.sources import ADAPTER_CONFIG, Source
from tecore.models.tensors import DTYPES, FLOATS, NamedTensors, check_shape

WEIGHTS = "adapter_model.safetensors"
# PEFT's settings under which an adapter computes something else than B(Ax).
_VARIANTS = (
    "use_dora use_qalora use_bdlora lora_bias alora_invocation_tokens layer_replication "
    "target_parameters trainable_token_indices arrow_config kasa_config"
).split()
# The others, such as PiSSA, move a part of the base weights into the adapter.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# The modules whose rows and columns mean the same in both kinds of file.
_ALIKE_EVERYWHERE = re.compile(r".*((self_attn|mlp)\.[\w.]*(_proj|gate)|embed_tokens|lm_head|norm)")


class Factors(NamedTuple):
    """A module's weight [N, K] gains b @ a. Both are float32, and `b` holds the scaling."""

    a: np.ndarray  # [rank, K]
    b: np.ndarray  # [N, rank]


class Adapter(ABC):
    """Modules are named as transformers names them, and rows come in its order."""

    #: Whether it trained a copy of the embedding, which a tied head does not follow.
    unties_embedding = False

    def __init__(self, source: Source, tensors: NamedTensors, is_foreign: bool) -> None:
        """`is_foreign` says that only one of it and its model is a GGUF file."""
        self._source, self._tensors, self._is_foreign = source, tensors, is_foreign

    @abstractmethod
    def _factors(self, module: str, n: int, k: int, is_table: bool) -> Factors | None: ...

    def factors(self, module: str, n: int, k: int, is_table: bool = False) -> Factors | None:
        """An embedding table counts as a product with one-hot rows: K is its count of rows."""
        found = self._factors(module, n, k, is_table)
        if found and self._is_foreign and not _ALIKE_EVERYWHERE.fullmatch(module):
            raise ValueError(
                f"the adapter {self._source} changes {module}, whose channels GGUF may reorder; "
                "use an adapter and a model that are both GGUF, or both safetensors"
            )
        return found

    def replacement(self, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
        """A tensor that was trained whole, and takes the place of the model's."""
        return None

    def unused(self) -> Iterable[str]:
        names = (name for name in self._tensors.unused if not is_of_another_part(name))
        return [f"{name} of the adapter" for name in names]

    def _pair(self, names: tuple[str, str]) -> list[np.ndarray] | None:
        if not any(name in self._tensors for name in names):
            return None
        for name in names:
            self._tensors.claim(name, None)
        pair = [self._tensors.read(name).astype(np.float32) for name in names]
        for name, each in zip(names, pair, strict=True):
            if each.ndim != 2 or not each.size or not np.isfinite(each).all():
                raise ValueError(f"the adapter's tensor {name} is not a matrix of finite numbers")
        return pair


class PeftAdapter(Adapter):
    def __init__(self, source: Source, over_gguf: bool) -> None:
        config = Fields(source.config(), f"{ADAPTER_CONFIG}: ")
        if "peft_type" not in config:
            raise ValueError(f"{source} has no peft_type; wanted a LoRA adapter that PEFT wrote")
        if config.text("peft_type") != "lora":
            raise config.unsupported("peft_type", "LORA")
        for key in _VARIANTS:
            if config.literal(key):
                raise config.unsupported(key)
        if config.literal("init_lora_weights", True) not in _PLAIN_STARTS:
            raise config.unsupported("init_lora_weights", "those that leave the base weights alone")
        self._config = config
        stored = read_safetensors(source.file(WEIGHTS))
        names = (plain_name(name.removeprefix("base_model.model.")) for name in stored)
        tensors = NamedTensors(dict(zip(names, stored.values(), strict=True)))
        self.unties_embedding = any(x.endswith("embed_tokens.weight") for x in tensors.unused)
        super().__init__(source, tensors, over_gguf)

    def _setting(self, key: str, module: str, exceptions: str) -> float:
        patterns = self._config.section(exceptions)
        own = (each for each in patterns.values if matches(rf"(.*\.)?({each})$", module))
        pattern = next(own, None)
        return self._config.number(key, 8) if pattern is None else patterns.number(pattern)

    def _factors(self, module: str, n: int, k: int, is_table: bool) -> Factors | None:
        stem = f"{module}.lora_embedding_{{}}" if is_table else f"{module}.lora_{{}}.weight"
        names = stem.format("A"), stem.format("B")
        if (pair := self._pair(names)) is None:
            return None
        (a, b), rank = pair, int(self._setting("r", module, "rank_pattern"))
        check_shape(names[0], a.shape, (rank, k))
        check_shape(names[1], b.shape, (n, rank))
        alpha = self._setting("lora_alpha", module, "alpha_pattern")
        divisor = math.sqrt(rank) if self._config.flag("use_rslora") else rank
        return Factors(a, b * np.float32(alpha / divisor))

    def replacement(self, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
        module, _, kind = name.rpartition(".")
        if kind != "weight" or (self._is_foreign and not _ALIKE_EVERYWHERE.fullmatch(module)):
            return None
        for stored in name, f"{module}.base_layer.weight":
            if stored in self._tensors:
                self._tensors.claim(stored, shape)
                return self._tensors.read(stored)
        return None


class GgufAdapter(Adapter):
    def __init__(self, source: Source, family: Family, config: Config, over_gguf: bool) -> None:
        file = read_gguf(source.file())
        keys = "general.type", "general.architecture", "adapter.type", "adapter.lora.alpha"
        settings = Fields({key: file.metadata.get(key) for key in keys}, f"{source}: ")
        if (settings.text("general.type"), settings.text("adapter.type")) != ("adapter", "lora"):
            raise ValueError(f"{source} is not a LoRA adapter")
        if "adapter.alora.invocation_tokens" in file.metadata:
            raise ValueError(f"{source} is an activated LoRA, which Decoder does not handle")
        architecture = settings.text("general.architecture")
        if not (own := [each for each in family.gguf if each.architecture == architecture]):
            raise ValueError(f"{source} adapts {architecture!r}, not a {family.model_type} model")
        self._names, self._config = GgufNames(own[0]), config
        has_alpha = settings.literal("adapter.lora.alpha")  # without one, llama.cpp does not scale
        self._alpha = settings.number("adapter.lora.alpha") if has_alpha else None
        arrays = {}
        for name, tensor in file.tensors.items():
            if tensor.kind not in FLOATS:
                raise ValueError(
                    f"the adapter's tensor {name} has type {tensor.kind}; wanted F32, F16 or BF16"
                )
            arrays[name] = tensor.data.view(DTYPES[tensor.kind])
        super().__init__(source, NamedTensors(arrays), not over_gguf)

    def _factors(self, module: str, n: int, k: int, is_table: bool) -> Factors | None:
        stored = self._names.stored(module)
        names = f"{stored}.weight.lora_a", f"{stored}.weight.lora_b"
        if (pair := self._pair(names)) is None:
            return None
        a, b = pair
        rank = b.shape[1]
        check_shape(names[0], a.shape, (k, rank) if is_table else (rank, k))
        check_shape(names[1], b.shape, (n, rank))
        if self._names.is_permuted(module):
            b = b[unpermuted_rows(n, self._config.head_dim)]
        scaling = self._alpha / rank if self._alpha else 1
        return Factors(a.T if is_table else a, b * np.float32(scaling))
