"""Gemma 3: Gemma 2 with norms on Q and K, and angles of their own for windowed layers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tecore.models.config import FULL, WINDOWED, Config
from tecore.models.families import gemma2
from tecore.models.families.gemma import norm
from tecore.models.families.llama import project_qkv, sizes
from tecore.models.family import Gguf, family
from tecore.models.fields import MAX_COUNT, Fields

if TYPE_CHECKING:
    from tecore.models.checkpoints.gguf_config import GgufSettings
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol


_DEPTH_OF_1B, _STRETCHED_DEPTHS = 26, (34, 48, 62)


def _from_gguf(config: dict[str, Any], file: GgufSettings) -> None:
    gemma2.scale_from_gguf(config, 62)
    file.require("rope.scaling.attn_factor", 1)
    if not config.setdefault("sliding_window", None):
        config["layer_types"] = None
    if "rope.freq_base" in file:
        return
    # Ollama's own files. It knows the published models by their depth, and corrects them.
    config["rope_theta"] = file.number("rope.global.freq_base", 1e6)
    if config["num_hidden_layers"] == _DEPTH_OF_1B:
        config["final_logit_softcapping"] = None
    if config["num_hidden_layers"] in _STRETCHED_DEPTHS and "rope.scaling.factor" not in file:
        config["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}


def rope_by_kind(config: Config, is_windowed: bool, theta: float, local_theta: float) -> Fields:
    """transformers 4's rope_theta and rope_scaling are for the layers without a window."""
    by_type = config.section("rope_parameters")
    if by_type.values and FULL not in by_type and WINDOWED not in by_type:
        raise config.unsupported("rope_parameters", f"those given for {FULL} and {WINDOWED}")
    own = by_type.section(WINDOWED if is_windowed else FULL)
    if is_windowed:
        return own.over({"rope_theta": local_theta})
    scaling = config.section("rope_scaling")
    rope = scaling.over(own.values) if scaling.values else own
    return rope.over({"rope_theta": config.number("rope_theta", theta)})


_DEFAULTS = {
    **gemma2.DEFAULTS,
    **sizes(2304, 9216, 26, 8, 262208),
    "final_logit_softcapping": 0.0,
    "sliding_window_pattern": 6,
    "max_position_embeddings": 131072,
}
# Ollama's spelling, and llama.cpp's, which wins.
_LOCAL_BASE = dict.fromkeys(["rope.local.freq_base", "rope.freq_base_swa"], "rope_local_base_freq")


@family("gemma3", defaults=_DEFAULTS)
@family(
    "gemma3_text",
    defaults=_DEFAULTS,
    gguf=Gguf("gemma3", _LOCAL_BASE, gemma2.GGUF_NAMES, finish=_from_gguf),
    inside=["gemma3"],
)
def gemma3(model: Scope) -> Symbol:
    config, layers = model.config, model.layers("model.layers")
    scale, bias = config.number("query_pre_attn_scalar") ** -0.5, config.attention_bias
    period = config.size("sliding_window_pattern", MAX_COUNT, 6)
    windows = config.windows((index + 1) % period for index in range(len(layers)))
    x = model.embed("model.embed_tokens") * config.hidden_size**0.5
    for layer, window in zip(layers, windows, strict=True):
        attention = layer.module("self_attn")
        q, k, v = project_qkv(attention, norm(layer, "input_layernorm", x), bias)
        q, k = norm(attention, "q_norm", q), norm(attention, "k_norm", k)
        rope = rope_by_kind(config, bool(window), 1e6, config.number("rope_local_base_freq", 1e4))
        q, k = attention.rotary(q, k, rope=rope)
        h = attention.attention(q, k, v, scale=scale, window=window)
        h = attention.linear("o_proj", h, x.shape, bias=bias)
        x = gemma2.add_mlp(layer, x + norm(layer, "post_attention_layernorm", h))
    logits = model.head("lm_head", norm(model, "model.norm", x))
    return model.soft_cap(logits, config.final_logit_softcapping)
