"""Turns the contents of a Hugging Face config.json into a ModelShape."""

from __future__ import annotations

from collections.abc import Mapping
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
_QUANTIZATION = ("quantization_config", "compression_config")


def shape_from_config(name: str, config: Mapping[str, Any]) -> ModelShape:
    """Raises ValueError, naming the field, for a config that describes no model."""
    whole = Fields(config)
    nested = whole.first("text_config", "llm_config", "language_config")
    text = whole.section(nested) if whole.section(nested).values else whole
    model_type = text.text("model_type") or whole.text("model_type")
    family = FAMILIES.get(model_type, Family())
    if text is not whole:
        text = Fields(family.nested_sizes | text.values, text.path)

    hidden = text.size(text.first("hidden_size", "n_embd"), MAX_WIDTH)
    heads = text.size(text.first("num_attention_heads", "n_head"), MAX_COUNT)
    head_dim = _head_dim(text, family, hidden, heads)
    # An expert is the unit that runs as a linear layer.
    inner = text.first("moe_intermediate_size", "intermediate_size", "ffn_dim", "n_inner")
    inner = inner if inner in text else "intermediate_size"

    holder = whole if whole.first(*_QUANTIZATION) in whole else text
    int8, other_schemes = read_quantization(holder.section(holder.first(*_QUANTIZATION)))
    activations = int8 or Activations()
    return ModelShape(
        name=name,
        dtype=_dtype(whole, text),
        hidden_size=hidden,
        intermediate_size=text.size(inner, MAX_WIDTH, 4 * hidden if "n_embd" in text else None),
        num_layers=text.size(text.first("num_hidden_layers", "n_layer"), MAX_COUNT),
        num_heads=heads,
        num_kv_heads=_kv_heads(text, family, heads),
        head_dim=head_dim,
        vocab_size=text.size("vocab_size", MAX_VOCAB),
        qk_norm=family.qk_norm or text.flag(text.first("use_qk_norm", "qk_norm")),
        gated_mlp=family.gated_mlp,
        int8=int8 is not None,
        int8_dynamic=activations.dynamic,
        int8_symmetric=activations.symmetric,
        uncovered=(*uncovered_parts(whole, text, model_type, head_dim), *other_schemes),
    )


def _head_dim(text: Fields, family: Family, hidden: int, heads: int) -> int:
    if "head_dim" in text or family.head_dim:
        return text.size("head_dim", MAX_COUNT, family.head_dim)
    if hidden % heads:
        raise ValueError(
            f"{text.path}hidden_size ({hidden}) is not a multiple of num_attention_heads "
            f"({heads}), and there is no head_dim"
        )
    return hidden // heads


def _kv_heads(text: Fields, family: Family, heads: int) -> int:
    default = family.num_kv_heads or heads
    kv_heads = text.size("num_key_value_heads", MAX_COUNT, heads if heads % default else default)
    if heads % kv_heads:
        raise text.wrong("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    return kv_heads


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
