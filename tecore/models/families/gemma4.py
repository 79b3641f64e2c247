"""Gemma 4: heads that differ by layer, shared caches, inputs for each layer, and experts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tecore.models.config import FULL, WINDOWED, Config
from tecore.models.families import gemma
from tecore.models.families.llama import sizes
from tecore.models.family import Gguf, family
from tecore.models.fields import MAX_COUNT, MAX_VOCAB, MAX_WIDTH, Fields

if TYPE_CHECKING:
    from tecore.models.checkpoints.gguf_config import GgufSettings
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol

_ROPE = {
    WINDOWED: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_BY_LAYER = "head_dim", "num_key_value_heads"


def _key_shape(config: Config, index: int, is_full: bool) -> tuple[int, int]:
    """Newer configs list what differs in each layer; older ones, what does in full layers."""
    own = Fields({})
    if "per_layer_config" in {*config.values, *config.nulls}:
        layers = config.section("per_layer_config")
        keys = (key for key in layers.values if str(key).isdecimal() and int(key) == index)
        own = layers.section(next(keys, ""))
        for unknown in sorted(own.values.keys() - set(_BY_LAYER)):
            raise own.unsupported(unknown)
    elif is_full:
        heads = config.get("num_global_key_value_heads") if config.attention_k_eq_v else None
        given = {"head_dim": config.get("global_head_dim", 512), "num_key_value_heads": heads}
        own = Fields(given, f"{config.path}global ")
    heads = own.size("num_key_value_heads", MAX_COUNT, config.num_key_value_heads)
    return heads, own.size("head_dim", MAX_COUNT, config.head_dim)


def _attention(
    attention: Scope, x: Symbol, window: int | None, cached: dict[int | None, tuple[Symbol, Symbol]]
) -> Symbol:
    """`cached` has the last keys and values of each kind of layer, which the last layers read."""
    config, index, bias = attention.config, attention.index or 0, attention.config.attention_bias
    shape = _key_shape(config, index, not window)
    by_kind = config.section("rope_parameters") if "rope_parameters" in config else Fields(_ROPE)
    rope = by_kind.section(WINDOWED if window else FULL)

    def turned(name: str, heads: Symbol) -> Symbol:
        is_proportional = rope.text("rope_type") == "proportional"
        return attention.rotary(attention.rms_norm(name, heads), rope=rope, partial=is_proportional)

    q = attention.linear("q_proj", x, (config.num_attention_heads, shape[1]), bias=bias)
    if _reads_a_cache(attention):
        attention.ignore("k_proj", "v_proj", "k_norm")
        if window not in cached:
            raise config.wrong("num_kv_shared_layers", "small enough to leave a layer of each kind")
    else:
        k = attention.linear("k_proj", x, shape, bias=bias)
        is_k = config.attention_k_eq_v and not window
        v = k if is_k else attention.linear("v_proj", x, shape, bias=bias)
        cached[window] = turned("k_norm", k), attention.rms_norm(None, v)
    h = attention.attention(turned("q_norm", q), *cached[window], scale=1.0, window=window)
    return attention.linear("o_proj", h, x.shape, bias=bias)


def _reads_a_cache(layer: Scope) -> bool:
    count = layer.config.num_hidden_layers
    return (layer.index or 0) >= count - layer.config.count("num_kv_shared_layers", count)


def _mlp(layer: Scope, x: Symbol) -> Symbol:
    config = layer.config
    is_wide = config.use_double_wide_mlp and _reads_a_cache(layer)
    h = layer.rms_norm("pre_feedforward_layernorm", x)
    h = layer.gated_mlp("mlp", h, config.intermediate_size * (2 if is_wide else 1))
    if not config.enable_moe_block:
        return h
    count, width = config.size("num_experts", MAX_COUNT), config.hidden_size
    factors = layer.weight("router.scale", width) * width**-0.5
    scales = layer.weight("router.per_expert_scale", count)
    logits = layer.router("router.proj", layer.rms_norm(factors, x), count)
    choice = layer.route(logits, config.size("top_k_experts", count), expert_scales=scales)
    routed = layer.rms_norm("pre_feedforward_layernorm_2", x)
    routed = layer.experts(
        "experts", routed, choice, config.size("moe_intermediate_size", MAX_WIDTH)
    )
    h = layer.rms_norm("post_feedforward_layernorm_1", h)
    return h + layer.rms_norm("post_feedforward_layernorm_2", routed)


def _layer_inputs(model: Scope, x: Symbol) -> list[Symbol]:
    """For each layer, an embedding of its own mixed with a projection of the common one."""
    config, count = model.config, model.config.num_hidden_layers
    if not (width := config.count("hidden_size_per_layer_input", MAX_WIDTH)):
        return []
    rows = config.size("vocab_size_per_layer_input", MAX_VOCAB)
    own = model.embed("model.embed_tokens_per_layer", count * width, rows) * width**0.5
    common = model.linear("model.per_layer_model_projection", x, (count, width))
    common = model.rms_norm("model.per_layer_projection_norm", common * config.hidden_size**-0.5)
    return ((common + own) * 0.5**0.5).reshape(-1).split(*[width] * count)


def _from_gguf(config: dict[str, Any], file: GgufSettings) -> None:
    count = config["num_hidden_layers"]
    if not isinstance(file.get("attention.sliding_window_pattern"), list):
        raise file.missing("attention.sliding_window_pattern")

    def by_layer(key: str, usual: Any = None) -> list[int]:
        value = file.get(key, usual)
        return file.items(key, int, count) if isinstance(value, list) else [value] * count

    head_dims = {
        FULL: config["head_dim"],
        WINDOWED: file.size("attention.key_length_swa", MAX_COUNT),
    }
    file.require("attention.value_length_swa", head_dims[WINDOWED])
    file.require("rope.dimension_count_swa", head_dims[WINDOWED])
    file.require("rope.scaling.attn_factor", 1)
    kinds, heads = (
        config["layer_types"],
        by_layer("attention.head_count_kv", config["num_attention_heads"]),
    )
    config["num_key_value_heads"] = heads[0]
    config["per_layer_config"] = {
        index: dict(zip(_BY_LAYER, (head_dims[kind], each), strict=True))
        for index, (kind, each) in enumerate(zip(kinds, heads, strict=False))
    }
    widths = by_layer("feed_forward_length")
    config.update(intermediate_size=widths[0], use_double_wide_mlp=widths[-1] != widths[0])
    full = {key: config[key] for key in ("rope_theta", "partial_rotary_factor")}
    local = {"rope_theta": file.number("rope.freq_base_swa", 1e4)}
    config["rope_parameters"] = {FULL: full | config.pop("rope_scaling"), WINDOWED: local}
    first_full = f"blk.{kinds.index(FULL) if FULL in kinds else count - 1}"
    config["attention_k_eq_v"] = not any(
        f"{first_full}.attn_{x}.weight" in file.shapes for x in ("v", "qkv")
    )
    config["enable_moe_block"] = "blk.0.ffn_gate_inp.weight" in file.shapes
    config["hidden_size_per_layer_input"] = file.get("embedding_length_per_layer_input")
    config["vocab_size_per_layer_input"] = file.shapes.get("per_layer_token_embd.weight", [1])[0]


_GGUF = Gguf(
    "gemma4",
    fields={
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "expert_count": "num_experts",
        "expert_used_count": "top_k_experts",
    },
    names={
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
        "post_attention_layernorm": "post_attention_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale.weight",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        **{f"post_feedforward_layernorm_{x}": f"post_ffw_norm_{x}" for x in (1, 2)},
    },
    finish=_from_gguf,
)
_DEFAULTS = {
    **sizes(2304, 9216, 30, 8, 262144),
    **gemma.DEFAULTS,
    **dict.fromkeys(["attention_k_eq_v", "enable_moe_block", "use_double_wide_mlp"], False),
    "num_key_value_heads": 4,
    "num_experts": None,  # which counts only with enable_moe_block
    "hidden_activation": "gelu_pytorch_tanh",
    "final_logit_softcapping": 0.0,
    "use_sliding_window": True,
}


@family(
    "gemma4_unified_text",
    defaults=_DEFAULTS | {"sliding_window": 1024, "max_position_embeddings": 262144},
    inside=["gemma4_unified"],
)
@family(
    "gemma4_text",
    defaults=_DEFAULTS
    | {"sliding_window": 512, "max_position_embeddings": 131072}
    | {"vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256},
    gguf=_GGUF,
    inside=["gemma4"],
)
def gemma4(model: Scope) -> Symbol:
    config, layers = model.config, model.layers("model.layers")
    if config.literal("use_bidirectional_attention", False) not in (False, "vision"):
        raise config.unsupported("use_bidirectional_attention", "vision")
    # The last layer never has a window, whatever layer_types says.
    windows = [*config.windows((index + 1) % 6 for index in range(len(layers)))[:-1], None]
    x = model.embed("model.embed_tokens") * config.hidden_size**0.5
    inputs, cached = _layer_inputs(model, x), dict[Any, Any]()
    for index, (layer, window) in enumerate(zip(layers, windows, strict=True)):
        h = _attention(
            layer.module("self_attn"), layer.rms_norm("input_layernorm", x), window, cached
        )
        x = x + layer.rms_norm("post_attention_layernorm", h)
        x = x + layer.rms_norm("post_feedforward_layernorm", _mlp(layer, x))
        if inputs:
            gate = layer.activation(layer.linear("per_layer_input_gate", x, inputs[index].shape))
            h = layer.linear("per_layer_projection", gate * inputs[index], x.shape)
            x = x + layer.rms_norm("post_per_layer_input_norm", h)
        x = x * layer.weight("layer_scalar", 1)
    logits = model.head("lm_head", model.rms_norm("model.norm", x))
    return model.soft_cap(logits, config.final_logit_softcapping)
