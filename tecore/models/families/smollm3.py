"""SmolLM3: Llama in which every fourth layer has no rotary embedding."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tecore.models.families.llama import self_attention, sizes
from tecore.models.family import Gguf, family
from tecore.models.fields import MAX_COUNT

if TYPE_CHECKING:
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol


@family(
    "smollm3",
    defaults=sizes(2048, 11008, 36, 16, 128256)
    | dict.fromkeys(["attention_bias", "mlp_bias", "use_sliding_window"], False)
    | {"num_key_value_heads": 4, "tie_word_embeddings": True}
    | {"rope_theta": 2e6, "max_position_embeddings": 32768},
    gguf=Gguf("smollm3", {"attention.rope_pattern": "no_rope_layers"}, permuted=True),
)
def smollm3(model: Scope) -> Symbol:
    config, layers = model.config, model.layers("model.layers")
    period = config.size("no_rope_layer_interval", MAX_COUNT, 4)
    usual = [(index + 1) % period for index in range(len(layers))]
    turning = config.items("no_rope_layers", int) or usual  # despite its name, 1 means rotary
    if len(turning) < len(layers):
        raise config.wrong("no_rope_layers", f"a list of {len(layers)} entries")
    windows = config.windows(config.use_sliding_window and not each for each in turning)
    x = model.embed("model.embed_tokens")
    for layer, turns, window in zip(layers, turning, windows, strict=False):
        h = layer.rms_norm("input_layernorm", x)
        x = x + self_attention(layer, h, config.attention_bias, bool(turns), window=window)
        h = layer.rms_norm("post_attention_layernorm", x)
        x = x + layer.gated_mlp("mlp", h, bias=config.mlp_bias)
    return model.head("lm_head", model.rms_norm("model.norm", x))
