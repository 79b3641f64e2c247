"""The text models of Qwen2-VL, Qwen2.5-VL and Qwen3-VL. For text, their rotary is the plain one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tecore.models.config import Config
from tecore.models.families import qwen2, qwen3, qwen3_moe
from tecore.models.families.llama import sizes
from tecore.models.families.mixtral import expert_count
from tecore.models.family import Gguf, family
from tecore.models.fields import MAX_WIDTH, Fields

if TYPE_CHECKING:
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol

_FOR_IMAGES = {"rope.dimension_sections": "", "n_deepstack_layers": ""}
_QWEN2: dict[str, Any] = qwen2.DEFAULTS | sizes(8192, 29568, 80, 64, 152064)
_QWEN2 |= {"num_key_value_heads": 8, "max_window_layers": 80}
_QWEN2 |= {"rms_norm_eps": 1e-5, "rope_theta": 1e6}
_QWEN3 = {"attention_bias": False, "rope_theta": 5e5, "max_position_embeddings": 128000}


def _rope(config: Config) -> Fields:
    rope = config.rope(ignored=["mrope_section", "mrope_interleaved"])
    is_old_name = rope.text(rope.first("rope_type", "type")) == "mrope"
    return Fields(rope.values | {"rope_type": "default"}, rope.path) if is_old_name else rope


@family("qwen2_vl", "qwen2_5_vl", defaults=_QWEN2)  # their published configs are flat
@family("qwen2_vl_text", defaults=_QWEN2, inside=["qwen2_vl"])
@family(
    "qwen2_5_vl_text", defaults=_QWEN2, gguf=Gguf("qwen2vl", _FOR_IMAGES), inside=["qwen2_5_vl"]
)
def qwen2_vl(model: Scope) -> Symbol:
    return qwen2.qwen2(model, _rope(model.config))


@family(
    "qwen3_vl_text",
    defaults=_QWEN3
    | sizes(4096, 22016, 32, 32, 151936)
    | {"num_key_value_heads": 32, "head_dim": 128},
    gguf=Gguf("qwen3vl", _FOR_IMAGES),
    inside=["qwen3_vl"],
)
def qwen3_vl(model: Scope) -> Symbol:
    rope, x = _rope(model.config), model.embed("model.embed_tokens")
    for layer in model.layers("model.layers"):
        x = x + qwen3.self_attention(layer, layer.rms_norm("input_layernorm", x), None, rope)
        x = x + layer.gated_mlp("mlp", layer.rms_norm("post_attention_layernorm", x))
    return model.head("lm_head", model.rms_norm("model.norm", x))


@family(
    "qwen3_vl_moe_text",
    defaults=_QWEN3
    | sizes(2048, 5632, 24, 16, 151936)
    | {"num_key_value_heads": 16, "moe_intermediate_size": 1408}
    | {"num_experts": 60, "num_experts_per_tok": 4, "tie_word_embeddings": True}
    | {"norm_topk_prob": True},  # transformers normalises whatever this says
    gguf=Gguf("qwen3vlmoe", _FOR_IMAGES, finish=qwen3_moe.expert_width_from_gguf),
    inside=["qwen3_vl_moe"],
)
def qwen3_vl_moe(model: Scope) -> Symbol:
    config = model.config
    rope, width = _rope(config), config.size("moe_intermediate_size", MAX_WIDTH)
    x = model.embed("model.embed_tokens")
    for layer in model.layers("model.layers"):
        x = x + qwen3.self_attention(layer, layer.rms_norm("input_layernorm", x), None, rope)
        h = layer.rms_norm("post_attention_layernorm", x)
        if qwen3_moe.has_experts(layer):
            logits = layer.router("mlp.gate", h, expert_count(config))
            choice = layer.route(logits, config.num_experts_per_tok)
            x = x + layer.experts("mlp.experts", h, choice, width, transposed=None)
        else:
            x = x + layer.gated_mlp("mlp", h)
    return model.head("lm_head", model.rms_norm("model.norm", x))
