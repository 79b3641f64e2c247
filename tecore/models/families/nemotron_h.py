"""Nemotron-H: each layer is Mamba-2, attention without rotary, an ungated MLP, or experts."""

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

_PATTERN = {"M": LINEAR, "E": "moe", "*": FULL, "-": "mlp"}
_TELLING_TENSORS = {"ssm_in": LINEAR, "attn_output": FULL, "ffn_gate_inp": "moe"}
_GGUF_FIELDS = {
    "attention.layer_norm_rms_epsilon": "layer_norm_epsilon",
    "ssm.conv_kernel": "conv_kernel",
    "ssm.state_size": "ssm_state_size",
    "ssm.group_count": "n_groups",
    "ssm.time_step_rank": "mamba_num_heads",
    "expert_count": "n_routed_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
    "expert_weights_scale": "routed_scaling_factor",
    "moe_latent_size": "moe_latent_size",
    "expert_shared_count": "",
    "feed_forward_length": "",
}
_GGUF_NAMES = {
    "backbone.embeddings": "token_embd",
    "backbone.norm_f": "output_norm",
    "norm": "attn_norm",
    **hybrid.within("mixer", hybrid.GGUF_NAMES),
    **{f"mixer.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"mixer.{x}_proj": f"ffn_{x}" for x in ("up", "down")},
    **{f"mixer.shared_experts.{x}_proj": f"ffn_{x}_shexp" for x in ("up", "down")},
    "mixer.o_proj": "attn_output",
    "mixer.gate": "ffn_gate_inp",
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
}
_MLX_NAMES = {"switch_mlp.up_proj": "switch_mlp.fc1", "switch_mlp.down_proj": "switch_mlp.fc2"}


def _from_gguf(config: dict[str, Any], file: GgufSettings) -> None:
    """In a model with experts, only the tensors tell a plain MLP from Mamba-2."""
    hybrid.attending_layers(config, file)
    config["layers_block_type"] = kinds = []
    for index in range(config["num_hidden_layers"]):
        found = (v for k, v in _TELLING_TENSORS.items() if f"blk.{index}.{k}.weight" in file.shapes)
        kinds.append(next(found, "mlp"))
        if up := file.shapes.get(f"blk.{index}.ffn_up.weight"):
            config["intermediate_size"] = up[0]
    config["mamba_head_dim"] = hybrid.head_size(file)
    config["norm_topk_prob"] = file.flag("expert_weights_norm")
    config["use_conv_bias"] = any(name.endswith("ssm_conv1d.bias") for name in file.shapes)
    config["partial_rotary_factor"] = None  # nothing turns
    config.setdefault("layer_norm_epsilon", file.get("attention.layer_norm_epsilon", 1e-5))


def _kinds(config: Config) -> list[str]:
    if listed := hybrid.layer_kinds(config, _PATTERN.values()):
        return listed
    pattern = config.text("hybrid_override_pattern", "me*-").upper()
    if not set(pattern) <= set(_PATTERN):
        raise config.unsupported("hybrid_override_pattern", f"the letters {''.join(_PATTERN)}")
    return [_PATTERN[each] for each in pattern]


def _mamba(mixer: Scope, x: Symbol) -> Symbol:
    config = mixer.config
    return hybrid.Mamba2(
        heads=config.mamba_num_heads,
        head_dim=config.mamba_head_dim,
        groups=config.size(config.first("mamba_n_groups", "n_groups"), MAX_COUNT),
        state_dim=config.ssm_state_size,
        conv_width=config.size(config.first("mamba_d_conv", "conv_kernel"), MAX_COUNT),
        conv_bias=config.flag(config.first("mamba_conv_bias", "use_conv_bias")),
        bias=config.use_bias,
        activation=config.mamba_hidden_act,
        eps=config.layer_norm_epsilon,
    )(mixer, x)


def _attention(mixer: Scope, x: Symbol) -> Symbol:
    return mixer.linear("o_proj", mixer.attention(*project_qkv(mixer, x)), x.shape)


def _mlp(mixer: Scope, x: Symbol, width: int | None = None) -> Symbol:
    config = mixer.config
    h = mixer.linear("up_proj", x, width or config.intermediate_size, bias=config.mlp_bias)
    h = mixer.activation(h, config.mlp_hidden_act)
    return mixer.linear("down_proj", h, x.shape, bias=config.mlp_bias)


def _experts(mixer: Scope, x: Symbol) -> Symbol:
    """The routed experts may work in a narrower, latent space."""
    config = mixer.config
    count, latent = config.n_routed_experts, config.count("moe_latent_size", MAX_WIDTH)
    choice = mixer.route(
        mixer.router("gate", x, count),
        config.num_experts_per_tok,
        scoring="sigmoid",
        renormalize=config.norm_topk_prob,
        bias=mixer.weight("gate.e_score_correction_bias", count),
        groups=config.n_group,
        top_groups=config.topk_group,
        group_best=2,
        scale=config.routed_scaling_factor,
    )
    shared = _mlp(mixer.module("shared_experts"), x, config.moe_shared_expert_intermediate_size)
    h = mixer.linear("fc1_latent_proj", x, latent, bias=config.mlp_bias) if latent else x
    ungated: dict[str, Any] = {
        "activation": config.mlp_hidden_act,
        "parts": ("up_proj", "down_proj"),
    }
    h = mixer.experts("experts", h, choice, config.moe_intermediate_size, **ungated)
    return shared + (
        mixer.linear("fc2_latent_proj", h, x.shape, bias=config.mlp_bias) if latent else h
    )


_MIXERS = {LINEAR: _mamba, FULL: _attention, "mlp": _mlp, "moe": _experts}


@family(
    "nemotron_h",
    defaults={
        **sizes(4096, 21504, 4, 32, 131072),
        "num_key_value_heads": 8,
        "head_dim": 128,
        "layer_norm_epsilon": 1e-5,
        "mlp_hidden_act": "relu2",
        "mlp_bias": False,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "mamba_hidden_act": "silu",
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "use_bias": False,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    },
    gguf=[
        Gguf(name, _GGUF_FIELDS, _GGUF_NAMES, finish=_from_gguf)
        for name in ("nemotron_h", "nemotron_h_moe")
    ],
    older_names={"backbone.": "model."} | _MLX_NAMES,
    inside=["nemotron_h_omni", "NemotronH_Omni_Reasoning_V3"],  # and its class, named like no other
)
def nemotron_h(model: Scope) -> Symbol:
    config, kinds = model.config, _kinds(model.config)
    config.num_hidden_layers = len(kinds)  # transformers no longer saves it
    x = model.embed("backbone.embeddings")
    for layer, kind in zip(model.layers("backbone.layers"), kinds, strict=True):
        h = layer.rms_norm("norm", x, eps=config.layer_norm_epsilon)
        x = x + _MIXERS[kind](layer.module("mixer"), h)
    return model.head(
        "lm_head", model.rms_norm("backbone.norm_f", x, eps=config.layer_norm_epsilon)
    )
