"""DeepSeek V2 and V3, and GLM-4.7-Flash: latent attention, and shared and routed experts."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tecore.models.config import Config
from tecore.models.families.llama import sizes
from tecore.models.family import Gguf, family
from tecore.models.fields import MAX_COUNT, MAX_WIDTH
from tecore.models.rotary import yarn_gain

if TYPE_CHECKING:
    from tecore.models.checkpoints.gguf_config import GgufSettings
    from tecore.models.scope import Scope
    from tecore.models.scope.experts import Choice
    from tecore.models.symbols import Symbol

    Router = Callable[[Scope, Symbol], Choice]

_NORM_EPS = 1e-6  # of the two norms within attention, whatever rms_norm_eps is
_SOFTMAX, _SIGMOID = 1, 2  # GGUF's expert_gating_func
_GGUF_NAMES = {
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
    **{f"self_attn.{x}_layernorm": f"attn_{x}_norm" for x in ("q_a", "kv_a")},
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
}
_MLX_NAMES = {"k_b_proj": "embed_q", "v_b_proj": "unembed_out"}
_LATENT = {"kv_lora_rank": 512, "q_lora_rank": 1536, "attention_bias": False}
_LATENT |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
EXPERT_DEFAULTS = {"n_shared_experts": 1, "n_group": 1, "topk_group": 1, "norm_topk_prob": True}
EXPERT_DEFAULTS |= {"num_experts_per_tok": 8, "num_nextn_predict_layers": 1}


def _attention(attention: Scope, x: Symbol, interleaved: bool) -> Symbol:
    config, bias = attention.config, attention.config.attention_bias
    rank, plain, turned, value_dim = (
        config.size(key, MAX_COUNT)
        for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    )
    shape = config.num_attention_heads, plain + turned
    if config.q_lora_rank:
        q = attention.linear("q_a_proj", x, config.q_lora_rank, bias=bias)
        q = attention.linear(
            "q_b_proj", attention.rms_norm("q_a_layernorm", q, eps=_NORM_EPS), shape
        )
    else:
        q = attention.linear("q_proj", x, shape)
    latent = attention.linear("kv_a_proj_with_mqa", x, rank + turned, bias=bias)
    norm = attention.weight("kv_a_layernorm.weight", rank)
    scale = (plain + turned) ** -0.5 * _softmax_gain(config) ** 2
    h = attention.latent_attention(
        q, latent, norm, value_dim, eps=_NORM_EPS, scale=scale, interleaved=interleaved
    )
    return attention.linear("o_proj", h, x.shape, bias=bias)


def _softmax_gain(config: Config) -> float:
    rope = config.rope()
    if not rope.literal("mscale_all_dim"):
        return 1.0
    return yarn_gain(rope.number("factor"), rope.number("mscale_all_dim"))


def _router_logits(mlp: Scope, x: Symbol) -> Symbol:
    key = mlp.config.first("num_local_experts", "num_experts", "n_routed_experts")
    return mlp.router("gate", x, mlp.config.size(key, MAX_COUNT))


def _groups(config: Config) -> dict[str, int]:
    count = config.size("n_group", MAX_COUNT)
    return {"groups": count, "top_groups": config.size("topk_group", count)}


def _softmax_choice(mlp: Scope, x: Symbol) -> Choice:
    config, method = mlp.config, mlp.config.text("topk_method", "greedy")
    if method not in ("greedy", "group_limited_greedy"):
        raise config.unsupported("topk_method", "greedy and group_limited_greedy")
    return mlp.route(
        _router_logits(mlp, x),
        config.num_experts_per_tok,
        renormalize=config.flag("expert_weights_norm"),  # GGUF's; transformers never does
        scale=config.number("routed_scaling_factor"),
        **({} if method == "greedy" else _groups(config)),
    )


def sigmoid_choice(mlp: Scope, x: Symbol) -> Choice:
    """The bias chooses, but does not weigh."""
    config, logits = mlp.config, _router_logits(mlp, x)
    return mlp.route(
        logits,
        config.num_experts_per_tok,
        scoring="sigmoid",
        renormalize=config.norm_topk_prob,
        bias=mlp.weight("gate.e_score_correction_bias", *logits.shape),
        **_groups(config),
        group_best=2,
        scale=config.number("routed_scaling_factor"),
        eps=1e-20,
    )


def add_mlp(layer: Scope, x: Symbol, router: Router | None, bias: bool = False) -> Symbol:
    """Experts if there is a `router`, or else a plain MLP."""
    config, mlp = layer.config, layer.module("mlp")
    h = layer.rms_norm("post_attention_layernorm", x)
    if router is None:
        return x + layer.gated_mlp("mlp", h, bias=bias)
    width = config.size("moe_intermediate_size", MAX_WIDTH)
    if config.n_shared_experts:
        x = x + mlp.gated_mlp("shared_experts", h, width * config.n_shared_experts, bias=bias)
    else:
        mlp.ignore("shared_experts")  # transformers saves empty ones
    return x + mlp.experts("experts", h, router(mlp, h), width)


def routers(config: Config, router: Router) -> list[Router | None]:
    """Each layer's. The first layers have none."""
    dense = config.count("first_k_dense_replace", MAX_COUNT)
    return [None if index < dense else router for index in range(config.num_hidden_layers)]


def _logits(
    model: Scope, by_layer: list[Router | None], interleaved: bool, mlp_bias: bool = False
) -> Symbol:
    x = model.embed("model.embed_tokens")
    for layer, router in zip(model.layers("model.layers"), by_layer, strict=True):
        h = layer.rms_norm("input_layernorm", x)
        x = x + _attention(layer.module("self_attn"), h, interleaved)
        x = add_mlp(layer, x, router, mlp_bias)
    return model.head("lm_head", model.rms_norm("model.norm", x))


def experts_from_gguf(config: dict[str, Any], file: GgufSettings, gating: int = _SIGMOID) -> None:
    if file.get("expert_gating_func", 0) not in (0, gating):
        raise file.unsupported("expert_gating_func")
    config["first_k_dense_replace"] = file.get("leading_dense_block_count", 0)
    config["n_shared_experts"] = file.get("expert_shared_count", 0)
    config["n_group"] = file.get("expert_group_count") or 1
    config["topk_group"] = file.get("expert_group_used_count") or 1
    config["routed_scaling_factor"] = file.get("expert_weights_scale") or 1.0
    config["norm_topk_prob"] = file.flag("expert_weights_norm")


def _is_sigmoid(file: GgufSettings) -> bool:
    """The converter names the function only if the config does. Only the sigmoid has a bias."""
    if gating := file.get("expert_gating_func"):
        return gating == _SIGMOID
    return any(name.endswith("exp_probs_b.bias") for name in file.shapes)


def _from_gguf(config: dict[str, Any], file: GgufSettings) -> None:
    experts_from_gguf(config, file, _SIGMOID if _is_sigmoid(file) else _SOFTMAX)
    config["topk_method"] = "group_limited_greedy"
    config["expert_weights_norm"] = config["norm_topk_prob"]
    # Newer files give the latent row's sizes under the plain keys.
    key_dim, value_dim = (
        file.size(
            f"attention.{x}_length_mla", MAX_COUNT, file.size(f"attention.{x}_length", MAX_COUNT)
        )
        for x in ("key", "value")
    )
    turned = file.size("rope.dimension_count", key_dim - 1)
    config.update(qk_nope_head_dim=key_dim - turned, qk_rope_head_dim=turned, v_head_dim=value_dim)
    config["kv_lora_rank"] = file.size("attention.kv_lora_rank", MAX_COUNT)
    config["q_lora_rank"] = file.get("attention.q_lora_rank")
    config["partial_rotary_factor"] = None
    file.require("rope.scaling.attn_factor", 1)
    rope, key = config["rope_scaling"], "rope.scaling.yarn_log_multiplier"
    if file.get(key) and rope["rope_type"] == "yarn":
        rope.update(attention_factor=1.0, mscale_all_dim=10 * file.number(key))


@family(
    "deepseek_v2",
    defaults=_LATENT
    | {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": None}
    | {"moe_intermediate_size": 1407, "routed_scaling_factor": 1.0}
    | {"mlp_bias": False, "norm_topk_prob": False},
    gguf=Gguf("deepseek2", names=_GGUF_NAMES, finish=_from_gguf),
)
def deepseek_v2(model: Scope) -> Symbol:
    config = model.config
    return _logits(model, routers(config, _softmax_choice), True, config.mlp_bias)


@family(
    "deepseek_v3",
    defaults=_LATENT
    | EXPERT_DEFAULTS
    | sizes(7168, 18432, 61, 128, 129280)
    | {"n_routed_experts": 256, "n_group": 8, "topk_group": 4, "first_k_dense_replace": 3}
    | {"moe_intermediate_size": 2048, "routed_scaling_factor": 2.5}
    | {"rope_interleave": True, "max_position_embeddings": 4096},
    gguf=Gguf("deepseek2", names=_GGUF_NAMES, finish=_from_gguf, when=_is_sigmoid),
    older_names=_MLX_NAMES,
)
def deepseek_v3(model: Scope) -> Symbol:
    return _logits(model, routers(model.config, sigmoid_choice), model.config.rope_interleave)


@family(
    "glm4_moe_lite",
    defaults=_LATENT
    | EXPERT_DEFAULTS
    | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
    | {"n_routed_experts": 64, "num_experts_per_tok": 4}
    | {"moe_intermediate_size": 1536, "routed_scaling_factor": 1.8}
    | {"rope_interleave": True, "max_position_embeddings": 202752, "rms_norm_eps": 1e-5},
    older_names=_MLX_NAMES,
)
def glm4_moe_lite(model: Scope) -> Symbol:
    config, count = model.config, model.config.num_hidden_layers
    kinds = config.items("mlp_layer_types", str, count) or ["dense", *["sparse"] * (count - 1)]
    if set(kinds) - {"dense", "sparse"}:
        raise config.unsupported("mlp_layer_types", "dense and sparse")
    by_layer = [sigmoid_choice if each == "sparse" else None for each in kinds]
    return _logits(model, list(by_layer), config.rope_interleave)
