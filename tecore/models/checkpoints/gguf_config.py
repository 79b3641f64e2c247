"""Turns a GGUF file's metadata into the config.json that says the same."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tecore.models.config import FULL, WINDOWED
from tecore.models.families import all_families
from tecore.models.family import Family, Gguf
from tecore.models.fields import MAX_COUNT, MAX_WIDTH, Fields
from tecore.models.rotary import yarn_gain

_FIELDS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.causal": "is_causal",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "nextn_predict_layers": "num_nextn_predict_layers",
}
_YARN = {
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
# The converter fills yarn_attn_factor from two fields that mean different things, and llama.cpp
# does not read it.
_HARMLESS = (
    *("vocab_size", "rope.scaling.finetuned", "rope.scaling.yarn_attn_factor", "pooling_type"),
    *("tensor_data_layout", "vision.", "audio.", "mm.", *_YARN),
)
_HARMLESS_AT_ONE = "expert_group_count", "expert_group_used_count", "rope.scaling.yarn_ext_factor"
# These may hold one value for each layer, even if all are the same.
_BY_LAYER = (
    *("attention.head_count", "attention.head_count_kv", "feed_forward_length"),
    *("expert_used_count", "expert_feed_forward_length"),
)
# Outside the architecture's own keys, llama.cpp reads only these for a model's maths.
_OTHER_MATHS = "prism.", "xielu."


class GgufSettings(Fields):
    """The architecture's keys, without its name. `shapes` and `read` give the file's tensors."""

    def __init__(
        self,
        metadata: Mapping[str, Any],
        shapes: Mapping[str, tuple[int, ...]],
        read: Callable[[str], list[float]],
    ) -> None:
        name = {"general.architecture": metadata.get("general.architecture")}
        self.architecture = Fields(name).text("general.architecture")
        prefix = f"{self.architecture}."
        own = {key[len(prefix) :]: metadata[key] for key in metadata if key.startswith(prefix)}
        for key in _BY_LAYER:
            if isinstance(each := own.get(key), list) and len(set(each)) == 1 and each[0]:
                own[key] = each[0]
        super().__init__(own, prefix)
        self.shapes, self.tensor = shapes, read
        for key in metadata:
            if key.startswith(_OTHER_MATHS):
                raise Fields({key: metadata[key]}).unsupported(key)

    def require(self, key: str, value: Any) -> None:
        """Refuse the key if it holds anything else."""
        if self.get(key, value) != value:
            raise self.unsupported(key, str(value))


def family_in(file: GgufSettings) -> tuple[Family, Gguf]:
    known = [(family, gguf) for family in all_families().values() for gguf in family.gguf]
    own = [pair for pair in known if pair[1].architecture == file.architecture]
    # A user's family comes before ours, and one with a condition before one without.
    for family, gguf in sorted(own, key=lambda pair: (pair[0].is_built_in, not pair[1].when)):
        if gguf.when is None or gguf.when(file):
            return family, gguf
    names = ", ".join(sorted({gguf.architecture for _, gguf in known}))
    raise ValueError(
        f"Decoder does not run the GGUF architecture {file.architecture!r}; it runs {names}"
    )


def config_from_gguf(file: GgufSettings, family: Family, gguf: Gguf) -> dict[str, Any]:
    """Raises ValueError for a key that nothing reads, unless it is known to change nothing."""
    if "token_embd.weight" not in file.shapes:
        raise ValueError("the tensor token_embd.weight is missing")
    hidden = file.size("embedding_length", MAX_WIDTH)
    heads = file.size("attention.head_count", MAX_COUNT)
    head_dim = file.size("attention.key_length", MAX_COUNT, hidden // heads)
    blocks = file.size("block_count", MAX_COUNT)
    layers = blocks - file.count("nextn_predict_layers", blocks - 1)  # a draft head's are counted
    fields = {**_FIELDS, **gguf.fields}
    given = {field: file.get(key) for key, field in fields.items() if key in file}
    config = {
        "model_type": family.model_type,
        "vocab_size": file.shapes["token_embd.weight"][0],
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": 0,
        "head_dim": head_dim,
        "num_key_value_heads": heads,
        "rope_theta": 1e4,
        "tie_word_embeddings": "output.weight" not in file.shapes,
        "partial_rotary_factor": _rotated_share(file, head_dim),
        "rope_parameters": None,
        "original_max_position_embeddings": None,
        "rope_scaling": _scaling(file, file.size("rope.dimension_count", head_dim, head_dim) // 2),
        **{field: value for field, value in given.items() if field},
    }
    if (pattern := file.get("attention.sliding_window_pattern")) is not None:
        if not isinstance(pattern, list):
            period = file.count("attention.sliding_window_pattern", MAX_COUNT)
            pattern = [not period or (index + 1) % period for index in range(layers)]
        config["layer_types"] = [WINDOWED if each else FULL for each in pattern[:layers]]
    if gguf.finish:
        gguf.finish(config, file)
    restating = {"attention.value_length": head_dim, "rope.freq_base_swa": config["rope_theta"]}
    restating |= dict.fromkeys(_HARMLESS_AT_ONE, 1)
    for key, value in file.values.items():
        is_known = key in file.read or key.startswith(_HARMLESS) or value == restating.get(key)
        if value and not is_known:
            raise file.unsupported(key)
    return config


def _rotated_share(file: Fields, head_dim: int) -> float:
    width = file.size("rope.dimension_count", head_dim, head_dim)
    return 1.0 if width == head_dim else (width + 0.5) / head_dim  # it is rounded down again


def _scaling(file: GgufSettings, pairs: int) -> dict[str, Any]:
    """As llama.cpp has it: the newer spelling of the factor wins, and attn_factor always counts."""
    kind, key = file.text("rope.scaling.type", "linear"), "rope.scaling.factor"
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise file.unsupported("rope.scaling.type", "linear, yarn and longrope")
    file.read |= {key, "rope.scale_linear"}
    key = file.first(key, "rope.scale_linear")
    factor = file.number(key) if file.literal(key) and kind != "none" else 1.0
    gain = file.number("rope.scaling.attn_factor", 1.0)
    given = {field: file.get(name) for name, field in _YARN.items() if name in file}
    # Llama 3's scaling comes as one factor for each frequency, and LongRoPE's as two.
    stems = (
        ["freqs"] * 2 if "rope_freqs.weight" in file.shapes else ["factors_short", "factors_long"]
    )
    has_factors = f"rope_{stems[1]}.weight" in file.shapes
    if kind == "yarn" and factor != 1:
        if has_factors:
            raise file.unsupported(key)
        gain *= yarn_gain(factor)
        return given | {"rope_type": "yarn", "factor": factor, "attention_factor": gain}
    if kind == "longrope" and not has_factors:
        raise file.unsupported("rope.scaling.type", "longrope with its factors")
    if not has_factors and gain == 1:
        return {"rope_type": "linear", "factor": factor}
    lists = (file.tensor(f"rope_{x}.weight") if has_factors else [1.0] * pairs for x in stems)
    short, long = ([factor * each for each in factors] for factors in lists)
    trained = {key: value for key, value in given.items() if key.startswith("original")}
    factors = {"short_factor": short, "long_factor": long, "attention_factor": gain}
    return trained | factors | {"rope_type": "longrope"}
