"""Qwen3.5: three layers of the gated delta rule to one of gated attention."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tecore.models.config import FULL
from tecore.models.families import hybrid
from tecore.models.families.hybrid import LINEAR
from tecore.models.families.llama import sizes
from tecore.models.family import Gguf, family
from tecore.models.fields import MAX_COUNT

if TYPE_CHECKING:
    from tecore.models.checkpoints.gguf_config import GgufSettings
    from tecore.models.config import Config
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol

DEFAULTS = {
    **sizes(4096, 12288, 32, 16, 248320),
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "attention_bias": False,
    "attn_output_gate": True,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "tiled_value_heads": False,  # GGUF's order, in which value head j reads key head j mod count
}


def from_gguf(config: dict[str, Any], file: GgufSettings) -> None:
    config["linear_value_head_dim"] = hybrid.head_size(file)
    if recurrent := file.items("attention.recurrent_layers", int)[: config["num_hidden_layers"]]:
        config["layer_types"] = [LINEAR if each else FULL for each in recurrent]
    config["tiled_value_heads"] = file.architecture != "qwen3next"


GGUF = Gguf(
    "qwen35",
    fields={
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
        "full_attention_interval": "full_attention_interval",
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
        "rope.dimension_sections": "",
    },
    names={
        "post_attention_layernorm": "post_attention_norm",
        **hybrid.within("linear_attn", hybrid.GGUF_NAMES),
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_qkvz": "ssm_in",
        "linear_attn.in_proj_ba": "ssm_ba",
    },
    finish=from_gguf,
    merged={
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    },
)


def delta_widths(config: Config) -> tuple[int, int]:
    """Of all the keys' heads, and of all the values'."""
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    return keys, config.linear_num_value_heads * config.linear_value_head_dim


def project_qkv_z(mixer: Scope, x: Symbol) -> list[Symbol]:
    keys, values = delta_widths(mixer.config)
    return [mixer.linear("in_proj_qkv", x, 2 * keys + values), mixer.linear("in_proj_z", x, values)]


def _project(mixer: Scope, x: Symbol) -> list[Symbol]:
    heads = mixer.config.linear_num_value_heads
    return [*project_qkv_z(mixer, x), *(mixer.linear(f"in_proj_{n}", x, heads) for n in "ba")]


def _delta_net(mixer: Scope, qkv: Symbol, z: Symbol, b: Symbol, a: Symbol) -> Symbol:
    config = mixer.config
    (keys, values), heads = delta_widths(config), config.linear_num_value_heads
    qkv = mixer.causal_conv(
        "conv1d", qkv, config.linear_conv_kernel_dim, activation=config.hidden_act
    )
    q, k, v = qkv.split(keys, keys, values)
    q, k = (each.reshape(config.linear_num_key_heads, -1) for each in (q, k))
    weights = mixer.decay_rates(heads), mixer.weight("dt_bias", heads)
    norm, tiled = mixer.weight("norm.weight", values // heads), config.tiled_value_heads
    v = v.reshape(heads, -1)
    return mixer.gated_delta_rule(q, k, v, a, b, *weights, norm=norm, gate=z, tiled=tiled)


def _norm(scope: Scope, name: str, x: Symbol) -> Symbol:
    return scope.rms_norm(name, x, plus_one=True)


def _gated_attention(attention: Scope, x: Symbol) -> Symbol:
    config, bias = attention.config, attention.config.attention_bias
    size, kv_heads = config.head_dim, config.num_key_value_heads
    both = attention.linear("q_proj", x, (config.num_attention_heads, 2 * size), bias=bias)
    q, gate = both.split(size, size)
    k, v = (attention.linear(f"{name}_proj", x, (kv_heads, size), bias=bias) for name in "kv")
    rope = config.rope(ignored=["mrope_section", "mrope_interleaved"])
    q, k = _norm(attention, "q_norm", q), _norm(attention, "k_norm", k)
    q, k = attention.rotary(q, k, rope=rope, partial=True)
    gated = attention.attention(q, k, v) * attention.activation(gate, "sigmoid")
    return attention.linear("o_proj", gated, x.shape, bias=bias)


def logits(
    model: Scope,
    mlp: Callable[[Scope, Symbol], Symbol],
    project: Callable[[Scope, Symbol], list[Symbol]] = _project,
) -> Symbol:
    """`project` gives the delta rule's qkv, z, b and a."""
    config, layers = model.config, model.layers("model.layers")
    period = config.size("full_attention_interval", MAX_COUNT, 4)
    usual = [LINEAR if (index + 1) % period else FULL for index in range(len(layers))]
    kinds = hybrid.layer_kinds(config, (LINEAR, FULL), len(layers)) or usual
    x = model.embed("model.embed_tokens")
    for layer, kind in zip(layers, kinds, strict=True):
        h = _norm(layer, "input_layernorm", x)
        if kind == LINEAR:
            mixer = layer.module("linear_attn")
            x = x + mixer.linear("out_proj", _delta_net(mixer, *project(mixer, h)), x.shape)
        else:
            x = x + _gated_attention(layer.module("self_attn"), h)
        x = x + mlp(layer, _norm(layer, "post_attention_layernorm", x))
    return model.head("lm_head", _norm(model, "model.norm", x))


@family("qwen3_5_text", defaults=DEFAULTS, gguf=GGUF, inside=["qwen3_5"])
def qwen3_5(model: Scope) -> Symbol:
    return logits(model, lambda layer, x: layer.gated_mlp("mlp", x))
