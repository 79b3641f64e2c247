"""Turns the contents of a Hugging Face config.json into a ModelShape."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tecore.models.coverage import uncovered_parts
from tecore.models.families import FAMILIES, Family
from tecore.models.fields import Fields
from tecore.models.quantization import Activations, read_quantization
from tecore.models.shape import ModelShape

# Each is over ten times Llama 3.1 405B's, so only a damaged file reaches one.
MAX_WIDTH = 1 << 20
MAX_COUNT = 1 << 13
MAX_VOCAB = 1 << 24

_DTYPES = {
    **dict.fromkeys(["bfloat16", "bf16", "auto", ""], "bfloat16"),
    **dict.fromkeys(["float16", "fp16", "half"], "float16"),
    **dict.fromkeys(["float32", "fp32", "float"], "float32"),
}
_ACTIVATIONS = {
    "swish": "silu",
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_new", "gelu_fast"], "gelu_tanh"),
}
_QUANTIZATION = ("quantization_config", "compression_config")

_Linears = dict[str, tuple[int, int]]


def language_model(config: Mapping[str, Any]) -> tuple[Fields, Fields, str]:
    """The whole config, the language model's part of it, and its type."""
    whole = Fields(config)
    nested = whole.section(whole.first("text_config", "llm_config", "language_config"))
    text = nested if nested.values else whole
    model_type = text.text("model_type") or whole.text("model_type")
    family = FAMILIES.get(model_type, Family())
    if text is not whole:
        text = Fields(dict.fromkeys(text.nulls) | family.nested_sizes | text.values, text.path)
    return whole, text, model_type


def quantization_config(config: Mapping[str, Any]) -> Fields:
    whole, text, _ = language_model(config)
    holder = whole if whole.first(*_QUANTIZATION) in whole else text
    return holder.section(holder.first(*_QUANTIZATION))


def shape_from_config(name: str, config: Mapping[str, Any]) -> ModelShape:
    """Raises ValueError, naming the field, for a config that describes no model."""
    whole, text, model_type = language_model(config)
    family = FAMILIES.get(model_type, Family())
    hidden = text.size(text.first("hidden_size", "n_embd", "n_embed", "d_model"), MAX_WIDTH)
    heads = text.size(text.first("num_attention_heads", "n_head", "n_heads"), MAX_COUNT)
    layers = text.first("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    int8, other_schemes = read_quantization(quantization_config(config))
    activations = int8 or Activations()
    shape = ModelShape(
        name=name,
        dtype=_dtype(whole, text),
        hidden_size=hidden,
        intermediate_size=_intermediate_size(text, family, hidden),
        num_layers=text.size(layers, MAX_COUNT),
        num_heads=heads,
        head_dim=_head_dim(text, family, hidden, heads),
        num_kv_heads=_kv_heads(text, family, heads),
        vocab_size=text.size(text.first("vocab_size", "padded_vocab_size"), MAX_VOCAB),
        qk_norm=family.qk_norm or text.flag(text.first("use_qk_norm", "qk_norm")),
        gated_mlp=family.gated_mlp,
        int8=int8 is not None,
        int8_dynamic=activations.dynamic,
        int8_symmetric=activations.symmetric,
        activation=_activation(text, family, model_type),
        norm=_norm(text, family, model_type),
        latent="kv_lora_rank" in text,
    )
    shape = replace(shape, global_heads=_global_heads(text.over(family.defaults), shape))
    others = _other_attention(text, family, shape) | _other_mlps(text, shape)
    return replace(
        shape,
        other_linears=tuple(others.items()),
        uncovered=(*uncovered_parts(whole, text, model_type, shape), *other_schemes),
    )


def _activation(text: Fields, family: Family, model_type: str) -> str:
    if family.activation == "swigluoai":  # its config says "silu"
        return family.activation
    spellings = "hidden_activation", "hidden_act", "activation_function"
    key = activation_field(family) if family.runs else text.first(*spellings)
    name = text.text(key, family.activation)
    # The first Gemma's "gelu" meant the form with tanh.
    return "gelu_tanh" if (model_type, name) == ("gemma", "gelu") else _ACTIVATIONS.get(name, name)


def activation_field(family: Family) -> str:
    return "hidden_activation" if family.post_norms else "hidden_act"


def _norm(text: Fields, family: Family, model_type: str) -> str:
    # Some RMSNorm models reuse the field's name, so it decides only for unknown families.
    layer_norm_eps = text.first("layer_norm_eps", "layer_norm_epsilon") in text
    looks_like_layer_norm = layer_norm_eps and "rms_norm_eps" not in text
    return "layer" if looks_like_layer_norm and model_type not in FAMILIES else family.norm


def _intermediate_size(text: Fields, family: Family, hidden: int) -> int:
    # An expert is the unit that runs as a linear layer.
    spellings = "intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size"
    key = "moe_intermediate_size" if "moe_intermediate_size" in text else text.first(*spellings)
    ratio = text.number("expansion_ratio", family.mlp_ratio or 4 * ("n_embd" in text))
    return text.size(key, MAX_WIDTH, int(min(ratio * hidden, MAX_WIDTH)) or None)


def _head_dim(text: Fields, family: Family, hidden: int, heads: int) -> int:
    if "kv_lora_rank" in text:
        return sum(_latent_head(text)[:2])
    key = text.first("head_dim", "kv_channels")
    if key in text or family.head_dim:
        return text.size(key, MAX_COUNT, family.head_dim)
    if hidden % heads:
        raise ValueError(
            f"{text.path}hidden_size ({hidden}) is not a multiple of num_attention_heads "
            f"({heads}), and there is no head_dim"
        )
    return hidden // heads


def _latent_head(text: Fields) -> tuple[int, ...]:
    sizes = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    return tuple(text.count(key, MAX_COUNT, default) for key, default in sizes.items())


def _kv_heads(text: Fields, family: Family, heads: int) -> int:
    filled = text.over(family.defaults)
    attention = text.section("attn_config")  # MPT's
    one_for_all = filled.flag("multi_query") and not text.flag("new_decoder_architecture")
    if one_for_all or attention.text("attn_type") == "multiquery_attention":
        return 1
    key = text.first("num_key_value_heads", "num_kv_heads", "n_head_kv")
    if text.flag("multi_query_attention"):  # ChatGLM's
        key = "multi_query_group_num"
    if key not in text:
        # transformers cannot run a default that does not divide the heads, so it was not meant.
        default = attention.size("kv_n_heads", MAX_COUNT, filled.size(key, MAX_COUNT, heads))
        return heads if heads % default else default
    kv_heads = text.size(key, MAX_COUNT)
    if heads % kv_heads:
        raise text.wrong(key, f"a divisor of num_attention_heads ({heads})")
    return kv_heads


def _global_heads(text: Fields, shape: ModelShape) -> tuple[int, int] | None:
    """Gemma 4's layers without a window. transformers saves them layer by layer."""
    usual = shape.num_kv_heads, shape.head_dim
    by_layer = text.section("per_layer_config")
    if by_layer.values:
        own = by_layer.section(list(by_layer.values)[-1])
        keys = "num_key_value_heads", "head_dim"
    else:
        own, shared = text, text.flag("attention_k_eq_v")
        keys = "num_global_key_value_heads" if shared else "", "global_head_dim"
    found = own.size(keys[0], MAX_COUNT, usual[0]), own.size(keys[1], MAX_COUNT, usual[1])
    return None if found == usual else found


def _other_attention(text: Fields, family: Family, shape: ModelShape) -> _Linears:
    hidden, heads = shape.hidden_size, shape.num_heads
    if shape.latent:
        plain, rotated, value = _latent_head(text)
        query, latent = text.count("q_lora_rank", MAX_WIDTH), text.size("kv_lora_rank", MAX_WIDTH)
        return {
            **({"q_down": (query, hidden)} if query else {}),
            "q": (heads * shape.head_dim, query or hidden),
            "kv_down": (latent + rotated, hidden),
            "kv_up": (heads * (plain + value), latent),
            "o": (hidden, heads * value),
        }
    linears = {}
    if text.flag("attn_output_gate", family.query_gate):
        linears["qkv"] = 2 * (heads + shape.num_kv_heads) * shape.head_dim, hidden
    if shape.global_heads:
        kv_heads, size = shape.global_heads
        stored = kv_heads if text.flag("attention_k_eq_v") else 2 * kv_heads
        linears["global_qkv"] = (heads + stored) * size, hidden
        linears["global_o"] = hidden, heads * size
    return linears


def _other_mlps(text: Fields, shape: ModelShape) -> _Linears:
    """The MLPs that stand beside experts, or that are wider in some layers."""
    inner = shape.intermediate_size
    dense = ("first_k_dense_replace", "mlp_only_layers", "enable_moe_block")
    has_dense = any(map(text.literal, dense)) or text.literal("decoder_sparse_step", 1) != 1
    shared = inner * text.count("n_shared_experts", MAX_COUNT)
    widths = {
        "dense": text.count("intermediate_size", MAX_WIDTH) if has_dense else 0,
        "shared": text.count("shared_expert_intermediate_size", MAX_WIDTH, shared),
        "wide": 2 * inner * text.flag("use_double_wide_mlp"),
    }
    linears = {}
    for name, width in widths.items():
        if width not in (0, inner):
            linears[f"{name}_gate_up"] = 2 * width, shape.hidden_size
            linears[f"{name}_down"] = shape.hidden_size, width
    return linears


def _dtype(whole: Fields, text: Fields) -> str:
    # transformers loads the whole model in the outer dtype.
    for fields in (whole, text):
        key = fields.first("dtype", "torch_dtype")
        if key in fields:
            spelling = fields.text(key).removeprefix("torch.")
            if spelling not in _DTYPES:
                raise fields.wrong(key, "bfloat16, float16 or float32")
            return _DTYPES[spelling]
    return "bfloat16"
