"""Granite 4: Mamba-2 or attention, then a shared MLP and perhaps experts, with multipliers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tecore.models.config import FULL
from tecore.models.families import hybrid
from tecore.models.families.hybrid import LINEAR
from tecore.models.families.llama import project_qkv, sizes
from tecore.models.family import Gguf, family
from tecore.models.fields import MAX_COUNT, MAX_WIDTH

if TYPE_CHECKING:
    from tecore.models.checkpoints.gguf_config import GgufSettings
    from tecore.models.config import Config
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol


def _from_gguf(config: dict[str, Any], file: GgufSettings) -> None:
    attending = hybrid.attending_layers(config, file)
    config["layer_types"] = [FULL if each else LINEAR for each in attending]
    config["mamba_d_head"] = hybrid.head_size(file)
    config["position_embedding_type"] = "rope" if file.flag("rope.scaling.finetuned", True) else ""
    config["mamba_conv_bias"] = any(name.endswith("ssm_conv1d.bias") for name in file.shapes)
    config["attention_bias"] = any(name.endswith("attn_output.bias") for name in file.shapes)
    config.setdefault("attention_multiplier", config["head_dim"] ** -0.5)
    config.setdefault("num_local_experts", 0)
    alone = 0 if config["num_local_experts"] else config.get("intermediate_size")
    config.setdefault("shared_intermediate_size", alone)


def _gguf(has_experts: bool) -> Gguf:
    """Without experts, the shared MLP is stored as a plain one."""
    mlp = {f"{x}_proj": f"ffn_{x}" + "_shexp" * has_experts for x in ("gate", "up", "down")}
    return Gguf(
        "granitehybrid",
        fields={
            "attention.scale": "attention_multiplier",
            "embedding_scale": "embedding_multiplier",
            "residual_scale": "residual_multiplier",
            "logit_scale": "logits_scaling",
            "expert_shared_feed_forward_length": "shared_intermediate_size",
            "ssm.conv_kernel": "mamba_d_conv",
            "ssm.state_size": "mamba_d_state",
            "ssm.group_count": "mamba_n_groups",
            "ssm.time_step_rank": "mamba_n_heads",
        },
        names={
            "block_sparse_moe.router.layer": "ffn_gate_inp",
            **hybrid.within("mamba", hybrid.GGUF_NAMES),
            **hybrid.within("shared_mlp", mlp),
        },
        permuted=True,
        finish=_from_gguf,
        when=lambda file: bool(file.get("expert_count")) == has_experts,
    )


def _mamba(config: Config) -> hybrid.Mamba2:
    heads = config.size("mamba_n_heads", MAX_COUNT)
    if config.get("mamba_d_head", "auto") == "auto":
        head_dim = config.mamba_expand * config.hidden_size // heads
    else:
        head_dim = config.size("mamba_d_head", MAX_WIDTH)
    shape = heads, head_dim, config.mamba_n_groups, config.mamba_d_state, config.mamba_d_conv
    biases = config.mamba_conv_bias, config.mamba_proj_bias
    return hybrid.Mamba2(*shape, *biases, config.hidden_act, config.rms_norm_eps)


def _attention(attention: Scope, x: Symbol) -> Symbol:
    config = attention.config
    q, k, v = project_qkv(attention, x, config.attention_bias)
    if config.text("position_embedding_type") == "rope":
        q, k = attention.rotary(q, k)
    h = attention.attention(q, k, v, scale=config.attention_multiplier)
    return attention.linear("o_proj", h, x.shape, bias=config.attention_bias)


def _mlps(layer: Scope, x: Symbol) -> list[Symbol]:
    config, moe, results = layer.config, layer.module("block_sparse_moe"), []
    if width := config.shared_intermediate_size:
        apart = layer.has("shared_mlp.gate_proj")
        parts = (
            ("gate_proj", "up_proj", "down_proj") if apart else ("input_linear", "output_linear")
        )
        results.append(layer.gated_mlp("shared_mlp", x, width, parts=parts))
    if count := config.num_local_experts:
        choice = moe.route(moe.router("router.layer", x, count), config.num_experts_per_tok)
        results.append(moe.experts("experts", x, choice, config.intermediate_size))
    return results


@family(
    "granitemoehybrid",
    defaults={
        **sizes(4096, 11008, 32, 32, 32000),
        **{f"{x}_multiplier": 1.0 for x in ("embedding", "residual", "attention")},
        "logits_scaling": 1.0,
        "attention_bias": False,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
        "mamba_proj_bias": False,
    },
    gguf=[_gguf(True), _gguf(False)],
    older_names={
        "router.layer": "router",
        "experts.gate_up_proj": "input_linear.weight",
        "experts.down_proj": "output_linear.weight",
    },
)
def granitemoehybrid(model: Scope) -> Symbol:
    config, layers = model.config, model.layers("model.layers")
    kinds = hybrid.layer_kinds(config, (LINEAR, FULL), len(layers)) or [LINEAR] * len(layers)
    x = model.embed("model.embed_tokens") * config.embedding_multiplier
    for layer, kind in zip(layers, kinds, strict=True):
        h = layer.rms_norm("input_layernorm", x)
        if kind == LINEAR:
            h = _mamba(config)(layer.module("mamba"), h)
        else:
            h = _attention(layer.module("self_attn"), h)
        x = x + h * config.residual_multiplier
        for h in _mlps(layer, layer.rms_norm("post_attention_layernorm", x)):
            x = x + h * config.residual_multiplier
    return model.head("lm_head", model.rms_norm("model.norm", x)) / config.number("logits_scaling")
