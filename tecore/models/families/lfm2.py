"""LFM2: short convolutions between two gates, and attention in a few layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tecore.models.config import FULL
from tecore.models.families import hybrid
from tecore.models.families.llama import project_qkv, sizes
from tecore.models.family import Gguf, family
from tecore.models.fields import MAX_WIDTH

if TYPE_CHECKING:
    from tecore.models.checkpoints.gguf_config import GgufSettings
    from tecore.models.config import Config
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol

CONV = "conv"
MLP_PARTS = "w1", "w3", "w2"
DEFAULTS = {
    **sizes(2560, 12288, 32, 32, 65536),
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "rope_theta": 1e6,
    "norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "conv_bias": False,
    "conv_L_cache": 3,
}


def from_gguf(config: dict[str, Any], file: GgufSettings) -> None:
    attending = hybrid.attending_layers(config, file)
    config["layer_types"] = [FULL if each else CONV for each in attending]
    config["block_auto_adjust_ff_dim"] = False


GGUF = Gguf(
    "lfm2",
    fields={"shortconv.l_cache": "conv_L_cache", "attention.layer_norm_rms_epsilon": "norm_eps"},
    names={
        "model.embedding_norm": "token_embd_norm",
        "operator_norm": "attn_norm",
        "self_attn.out_proj": "attn_output",
        **{f"self_attn.{x}_layernorm": f"attn_{x}_norm" for x in "qk"},
        **{f"conv.{x}": f"shortconv.{x}" for x in ("conv", "in_proj", "out_proj")},
        **hybrid.within("feed_forward", {"w1": "ffn_gate", "w3": "ffn_up", "w2": "ffn_down"}),
    },
    finish=from_gguf,
)


def norm(scope: Scope, name: str, x: Symbol) -> Symbol:
    return scope.rms_norm(name, x, eps=scope.config.norm_eps)


def short_conv(layer: Scope, x: Symbol) -> Symbol:
    conv, config = layer.module("conv"), layer.config
    size, bias = config.hidden_size, config.conv_bias
    before, after, h = conv.linear("in_proj", x, 3 * size, bias=bias).split(size, size, size)
    h = conv.causal_conv("conv", h, config.conv_L_cache, bias=bias, gates=(before, after))
    return conv.linear("out_proj", h, size, bias=bias)


def _attention(layer: Scope, x: Symbol) -> Symbol:
    attention = layer.module("self_attn")
    q, k, v = project_qkv(attention, x)
    q, k = attention.rotary(norm(attention, "q_layernorm", q), norm(attention, "k_layernorm", k))
    return attention.linear("out_proj", attention.attention(q, k, v), x.shape)


def logits(model: Scope, mlp: Callable[[Scope, Symbol], Symbol]) -> Symbol:
    config, layers = model.config, model.layers("model.layers")
    indices = range(len(layers))
    attending = config.items("full_attn_idxs", int) if "full_attn_idxs" in config else indices
    usual = [FULL if index in attending else CONV for index in indices]
    kinds = hybrid.layer_kinds(config, (CONV, FULL), len(layers)) or usual
    x = model.embed("model.embed_tokens")
    for layer, kind in zip(layers, kinds, strict=True):
        mixer = short_conv if kind == CONV else _attention
        x = x + mixer(layer, norm(layer, "operator_norm", x))
        x = x + mlp(layer, norm(layer, "ffn_norm", x))
    return model.head("lm_head", norm(model, "model.embedding_norm", x))


def _mlp_width(config: Config) -> int:
    width = config.size(config.first("block_ff_dim", "intermediate_size"), MAX_WIDTH)
    if not config.block_auto_adjust_ff_dim:
        return width
    width = 2 * width // 3
    if config.block_ffn_dim_multiplier is None:
        return width
    multiple = config.size("block_multiple_of", MAX_WIDTH, 256)
    return -(-int(config.block_ffn_dim_multiplier * width) // multiple) * multiple


@family(
    "lfm2",
    defaults=DEFAULTS | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0},
    gguf=GGUF,
    inside=["lfm2_vl"],
)
def lfm2(model: Scope) -> Symbol:
    width = _mlp_width(model.config)
    return logits(
        model, lambda layer, x: layer.gated_mlp("feed_forward", x, width, parts=MLP_PARTS)
    )
