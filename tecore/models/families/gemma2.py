"""Gemma 2: norms after each branch too, soft caps, and a window in every other layer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tecore.models.families import gemma
from tecore.models.families.gemma import norm
from tecore.models.families.llama import self_attention, sizes
from tecore.models.family import Gguf, family

if TYPE_CHECKING:
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol


DEFAULTS = gemma.DEFAULTS | {
    "num_key_value_heads": 4,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256.0,
    "sliding_window": 4096,
    "use_sliding_window": True,  # transformers keeps the window whatever this says
}
GGUF_NAMES = {"post_attention_layernorm": "post_attention_norm"}


def scale_from_gguf(config: dict[str, Any], depth_of_27b: int) -> None:
    """GGUF leaves out the scale of attention, which is unusual in the 27B models."""
    usual, by_width = config["head_dim"], config["hidden_size"] // config["num_attention_heads"]
    is_27b = config["num_hidden_layers"] == depth_of_27b
    config["query_pre_attn_scalar"] = by_width if is_27b else usual


def add_mlp(layer: Scope, x: Symbol) -> Symbol:
    h = layer.gated_mlp("mlp", norm(layer, "pre_feedforward_layernorm", x))
    return x + norm(layer, "post_feedforward_layernorm", h)


@family(
    "gemma2",
    defaults=DEFAULTS
    | sizes(2304, 9216, 26, 8, 256000)
    | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    gguf=Gguf("gemma2", names=GGUF_NAMES, finish=lambda config, _: scale_from_gguf(config, 46)),
)
def gemma2(model: Scope) -> Symbol:
    config, layers = model.config, model.layers("model.layers")
    scale, cap = config.number("query_pre_attn_scalar") ** -0.5, config.attn_logit_softcapping
    windows = config.windows(index % 2 == 0 for index in range(len(layers)))
    x = model.embed("model.embed_tokens") * config.hidden_size**0.5
    for layer, window in zip(layers, windows, strict=True):
        h = norm(layer, "input_layernorm", x)
        h = self_attention(layer, h, config.attention_bias, scale=scale, softcap=cap, window=window)
        x = add_mlp(layer, x + norm(layer, "post_attention_layernorm", h))
    logits = model.head("lm_head", norm(model, "model.norm", x))
    return model.soft_cap(logits, config.final_logit_softcapping)
