"""A language model's config.json, as its family reads it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from tecore.models.families import all_families
from tecore.models.family import Family
from tecore.models.fields import MAX_COUNT, MAX_VOCAB, MAX_WIDTH, Fields

MAX_LENGTH = (1 << 30) - 1
WINDOWED, FULL = "sliding_attention", "full_attention"

# A family's defaults for these count only in a nested config, which transformers saves sparsely.
_SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads vocab_size".split()
_DTYPES = {
    **dict.fromkeys(["bfloat16", "bf16", "auto", ""], "bfloat16"),
    **dict.fromkeys(["float16", "fp16", "half"], "float16"),
    **dict.fromkeys(["float32", "fp32", "float"], "float32"),
}
_QUANTIZATION = "quantization_config", "compression_config"

#: Fields that change the maths in some family, with the values that change nothing. Any other value
#: is refused, unless the family reads the field or has a default for it.
OPTIONS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        "attention_bias mlp_bias sliding_window use_sliding_window sliding_window_pattern "
        "query_pre_attn_scalar attn_logit_softcapping final_logit_softcapping norm_topk_prob "
        "use_bidirectional_attention is_encoder_decoder add_cross_attention per_layer_config "
        "rope_interleaved no_rope_layers alibi clip_qkv use_qk_norm qk_norm attn_output_gate "
        "dual_chunk_attention_config attention_chunk_size attention_multiplier scale_depth "
        "kv_lora_rank shared_expert_intermediate_size n_shared_experts lm_head_bias swiglu_limit "
        "num_kv_shared_layers attention_k_eq_v use_parallel_residual".split(),
        (False, [], {}),
    ),
    **dict.fromkeys(
        "partial_rotary_factor embedding_multiplier residual_multiplier logits_scaling "
        "logit_scale scale_emb is_causal".split(),
        (1,),
    ),
    **dict.fromkeys(["num_local_experts", "num_experts", "n_routed_experts"], (0, 1)),
}


class MissingFieldError(ValueError, AttributeError):
    """An AttributeError too, so that `getattr(config, name, default)` works."""


def language_model(config: Mapping[str, Any]) -> tuple[Fields, Fields, str]:
    """The whole config, the language model's part of it, and its type."""
    whole = Fields(config)
    nested = whole.section(whole.first("text_config", "llm_config", "language_config"))
    text = nested if nested.values else whole
    return whole, text, text.text("model_type") or whole.text("model_type")


def quantization_config(config: Mapping[str, Any]) -> Fields:
    whole, text, _ = language_model(config)
    holder = whole if whole.first(*_QUANTIZATION) in whole else text
    return holder.section(holder.first(*_QUANTIZATION))


def family_of(config: Mapping[str, Any]) -> Family:
    """Raises ValueError, naming the type, unless it is a language model that has a family."""
    (whole, text, model_type), families = language_model(config), all_families()
    if (found := families.get(model_type)) is None:
        raise ValueError(
            f"Decoder does not run the model type {model_type!r}; it runs "
            f"{', '.join(sorted(families))}, and those of your own `tecore.family`"
        )
    if text is not whole and whole.text("model_type") not in ("", model_type, *found.inside):
        raise whole.unsupported("model_type")
    heads, endings = (
        whole.items("architectures", str),
        ("CausalLM", "ConditionalGeneration", "Model"),
    )
    if heads and not any(x.endswith(endings) or x in found.inside for x in heads):
        raise whole.unsupported("architectures", "causal language models")
    return found


def has_own_family(config: Mapping[str, Any]) -> bool:
    """Whether a user has registered a family for it."""
    found = all_families().get(language_model(config)[2])
    return found is not None and not found.is_built_in


class Config(Fields):
    """The language model's fields over its family's defaults. Each is an attribute.

    A field that has a default must be of that default's kind. A null is None, or False for a flag.
    """

    def __init__(self, config: Mapping[str, Any], family: Family) -> None:
        self._whole, self._given, _ = language_model(config)
        is_nested = self._given is not self._whole
        self._defaults = {k: v for k, v in family.defaults.items() if is_nested or k not in _SIZES}
        filled = self._given.over(self._defaults)
        super().__init__(dict.fromkeys(filled.nulls) | filled.values, filled.path)

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):
            raise AttributeError(key)
        default = self._defaults.get(key)
        if isinstance(default, bool):
            return self.flag(key)
        if key in self.nulls:
            return None
        if key not in self:
            raise MissingFieldError(str(self.missing(key)))
        value = self.literal(key)
        if isinstance(default, int):
            return self.count(key, MAX_LENGTH)
        if isinstance(default, float):
            return self.real(key)
        if default is not None and isinstance(value, str) != isinstance(default, str):
            raise self.wrong(key, f"like {default!r}")
        is_count = isinstance(value, float) and value.is_integer() and abs(value) < MAX_LENGTH
        return int(value) if is_count else value

    def fields_read(self) -> dict[str, Any]:
        return {key: self.values.get(key) for key in sorted({"model_type", *self.read})}

    def refuse_unread(self) -> None:
        """Once the family has run: refuse what it ignored, if that changes the maths elsewhere."""
        ignored = self._given.values.keys() - self.read - self._defaults.keys()
        # Llamas that were made from Qwen's configs carry its window, switched off.
        if self.literal("use_sliding_window") is False:
            ignored -= {"sliding_window"}
        for key, harmless in OPTIONS.items():
            if key in ignored and self.literal(key) not in harmless:
                raise self.unsupported(key)
        if "layer_types" in ignored and set(self.items("layer_types", str)) - {FULL}:
            raise self.unsupported("layer_types", FULL)

    # The fields that every family has, under each of their spellings.

    @cached_property
    def hidden_size(self) -> int:
        return self.size(self.first("hidden_size", "n_embd", "n_embed", "d_model"), MAX_WIDTH)

    @cached_property
    def intermediate_size(self) -> int:
        spellings = "intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size"
        ratio = self.number("expansion_ratio", 4 * ("n_embd" in self))
        usual = int(min(ratio * self.hidden_size, MAX_WIDTH)) or None
        return self.size(self.first(*spellings), MAX_WIDTH, usual)

    @cached_property
    def num_hidden_layers(self) -> int:
        spellings = "num_hidden_layers", "n_layer", "n_layers", "num_layers"
        return self.size(self.first(*spellings), MAX_COUNT)

    @cached_property
    def num_attention_heads(self) -> int:
        return self.size(self.first("num_attention_heads", "n_head", "n_heads"), MAX_COUNT)

    @cached_property
    def num_key_value_heads(self) -> int:
        heads, attention = self.num_attention_heads, self.section("attn_config")  # MPT's
        one_for_all = self.flag("multi_query") and not self.flag("new_decoder_architecture")
        if one_for_all or attention.text("attn_type") == "multiquery_attention":
            return 1
        key = self._given.first("num_key_value_heads", "num_kv_heads", "n_head_kv")
        if self.flag("multi_query_attention"):  # ChatGLM's
            key = "multi_query_group_num"
        count = self.size(key, MAX_COUNT, attention.size("kv_n_heads", MAX_COUNT, heads))
        if heads % count and key in self._given:
            raise self.wrong(key, f"a divisor of num_attention_heads ({heads})")
        # transformers cannot run a default that does not divide the heads, so it was not meant.
        return heads if heads % count else count

    @cached_property
    def head_dim(self) -> int:
        key, usual = self.first("head_dim", "kv_channels"), self._defaults.get("head_dim")
        if key in self or usual:
            return self.size(key, MAX_COUNT, usual)
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"{self.path}hidden_size ({self.hidden_size}) is not a multiple of "
                f"num_attention_heads ({self.num_attention_heads}), and there is no head_dim"
            )
        return self.hidden_size // self.num_attention_heads

    @cached_property
    def vocab_size(self) -> int:
        return self.size(self.first("vocab_size", "padded_vocab_size"), MAX_VOCAB)

    @cached_property
    def rms_norm_eps(self) -> float:
        return self.number("rms_norm_eps", self._defaults.get("rms_norm_eps", 1e-6))

    @cached_property
    def hidden_act(self) -> str:
        """Gemma's configs hold two spellings, of which transformers reads one."""
        spellings = "hidden_activation", "hidden_act", "activation_function"
        key = next((each for each in spellings if each in self._defaults), self.first(*spellings))
        return self.text(key, self._defaults.get(key, "silu"))

    @cached_property
    def tie_word_embeddings(self) -> bool:
        return self._whole.flag("tie_word_embeddings", self.flag("tie_word_embeddings"))

    @cached_property
    def dtype(self) -> str:
        for fields in self._whole, self:  # transformers loads the whole model in the outer dtype
            if (key := fields.first("dtype", "torch_dtype")) in fields:
                if (spelling := fields.text(key).removeprefix("torch.")) not in _DTYPES:
                    raise fields.wrong(key, "bfloat16, float16 or float32")
                return _DTYPES[spelling]
        return "bfloat16"

    @cached_property
    def has_head(self) -> bool:
        """False for a checkpoint of the bare model, such as one that gives embeddings."""
        names = self._whole.items("architectures", str)
        return not names or not all(x.endswith("Model") and "LMHead" not in x for x in names)

    def windows(self, usual: Iterable[Any], window: int | None = None) -> list[int | None]:
        """Each layer's window, or None. `usual` says which have one, unless `layer_types` does.

        `window` takes the place of `sliding_window`; 0 means that there is none.
        """
        size = (self.count("sliding_window", MAX_LENGTH) if window is None else window) or None
        kinds = self.items("layer_types", str, self.num_hidden_layers)
        if set(kinds) - {WINDOWED, FULL} or (WINDOWED in kinds and size is None):
            raise self.unsupported("layer_types", f"{FULL}, and {WINDOWED} with a sliding_window")
        return [size if each else None for each in [x == WINDOWED for x in kinds] or usual]

    def rope(self, layer_type: str = FULL, ignored: Iterable[str] = ()) -> Fields:
        """transformers 5's rope_parameters, also from 4's rope_theta and rope_scaling."""
        own, scaling = self.section("rope_parameters"), self.section("rope_scaling")
        if FULL in own or WINDOWED in own:
            own = own.section(layer_type)
        rope = scaling if scaling.values else own
        values = {
            "rope_theta": self.number("rope_theta", self._defaults.get("rope_theta", 1e4)),
            "partial_rotary_factor": self.values.get("partial_rotary_factor"),
            **{key: value for key, value in rope.values.items() if key not in ignored},
        }
        self.read.add("partial_rotary_factor")
        if trained := self.values.get("original_max_position_embeddings"):
            values["original_max_position_embeddings"] = trained
        return Fields(values, rope.path)
