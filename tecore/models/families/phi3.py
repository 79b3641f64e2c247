"""Phi-3 and Phi-4: Q, K and V in one matrix, gate and up in another, and partial rotary."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tecore.models.config import MAX_LENGTH, Config
from tecore.models.family import Gguf, family
from tecore.models.fields import Fields

if TYPE_CHECKING:
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol


def _rope(config: Config) -> Fields:
    rope = config.rope()
    is_old_name = rope.text(rope.first("rope_type", "type")) in ("su", "yarn")
    return Fields(rope.values | {"rope_type": "longrope"}, rope.path) if is_old_name else rope


@family(
    "phi3",
    defaults={"rms_norm_eps": 1e-5, "use_sliding_window": True}
    | dict.fromkeys(["max_position_embeddings", "original_max_position_embeddings"], 4096),
    gguf=Gguf("phi3"),
)
def phi3(model: Scope) -> Symbol:
    config = model.config
    heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
    widths = [count * config.head_dim for count in heads]
    window = config.count("sliding_window", MAX_LENGTH) or None
    x = model.embed("model.embed_tokens")
    for layer in model.layers("model.layers"):
        qkv = layer.linear("self_attn.qkv_proj", layer.rms_norm("input_layernorm", x), sum(widths))
        q, k, v = (each.reshape(-1, config.head_dim) for each in qkv.split(*widths))
        q, k = layer.rotary(q, k, rope=_rope(config), partial=True)
        x = x + layer.linear("self_attn.o_proj", layer.attention(q, k, v, window=window), x.shape)
        h = layer.rms_norm("post_attention_layernorm", x)
        x = x + layer.gated_mlp("mlp", h, parts=("gate_up_proj", "down_proj"))
    return model.head("lm_head", model.rms_norm("model.norm", x))
