"""OLMo 2 and 3: norms only after each branch, and over all of Q and of K. OLMo 3 adds windows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tecore.models.config import WINDOWED
from tecore.models.families.gemma3 import rope_by_kind
from tecore.models.families.llama import project_qkv, sizes
from tecore.models.family import Gguf, family
from tecore.models.fields import Fields

if TYPE_CHECKING:
    from tecore.models.checkpoints.gguf_config import GgufSettings
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol

_DEFAULTS = sizes(4096, 11008, 32, 32, 50304) | {"attention_bias": False, "rms_norm_eps": 1e-5}
_GGUF_NAMES = {"post_attention_layernorm": "post_attention_norm"}
_THETA = 5e5  # OLMo 3's


def _block(layer: Scope, x: Symbol, window: int | None, rope: Fields) -> Symbol:
    attention, bias = layer.module("self_attn"), layer.config.attention_bias
    q, k, v = project_qkv(attention, x, bias)
    q = attention.rms_norm("q_norm", q.reshape(-1)).reshape(*q.shape)
    k = attention.rms_norm("k_norm", k.reshape(-1)).reshape(*k.shape)
    q, k = attention.rotary(q, k, rope=rope)
    h = attention.linear("o_proj", attention.attention(q, k, v, window=window), x.shape, bias=bias)
    x = x + layer.rms_norm("post_attention_layernorm", h)
    return x + layer.rms_norm("post_feedforward_layernorm", layer.gated_mlp("mlp", x))


@family("olmo2", defaults=_DEFAULTS, gguf=Gguf("olmo2", names=_GGUF_NAMES))
def olmo2(model: Scope) -> Symbol:
    x = model.embed("model.embed_tokens")
    for layer in model.layers("model.layers"):
        x = _block(layer, x, None, model.config.rope())
    return model.head("lm_head", model.rms_norm("model.norm", x))


def _from_gguf(config: dict[str, Any], file: GgufSettings) -> None:
    theta = file.number("rope.freq_base_swa", config["rope_theta"])
    config["rope_parameters"] = {WINDOWED: {"rope_theta": theta}}


@family(
    "olmo3",
    defaults=_DEFAULTS | {"sliding_window": 4096},
    gguf=Gguf(
        "olmo2",
        names=_GGUF_NAMES,
        finish=_from_gguf,
        when=lambda file: file.get("attention.sliding_window"),
    ),
)
def olmo3(model: Scope) -> Symbol:
    config, layers = model.config, model.layers("model.layers")
    windows = config.windows((index + 1) % 4 for index in range(len(layers)))
    x = model.embed("model.embed_tokens")
    for layer, window in zip(layers, windows, strict=True):
        x = _block(layer, x, window, rope_by_kind(config, bool(window), _THETA, _THETA))
    return model.head("lm_head", model.rms_norm("model.norm", x))
