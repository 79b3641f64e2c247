"""Names the parts of a model for which tecore has no kernel."""

from __future__ import annotations

from collections.abc import Iterator

from tecore.models.families import FAMILIES, Family
from tecore.models.fields import Fields
from tecore.models.shape import supports_head_dim

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_RECURRENT_FIELDS = ("linear_key_head_dim", "mamba_d_state", "ssm_state_size", "conv_L_cache")


def uncovered_parts(whole: Fields, text: Fields, model_type: str, head_dim: int) -> Iterator[str]:
    """Yield a sentence for each. `text` is the language model's part of the `whole` config."""
    family = FAMILIES.get(model_type, Family())
    if model_type not in FAMILIES:
        subject = f"The model type {model_type!r} is unknown" if model_type else "No model_type"
        yield f"{subject}: its layers are taken to be like Llama's."

    key = text.first("hidden_activation", "hidden_act", "activation_function")
    activation = text.text(key, family.activation)
    if activation not in ("silu", "swish"):
        label = "GELU" if "gelu" in activation else repr(activation)
        yield f"The MLP's {label} activation has no kernel; only SiLU has."

    # Some RMSNorm models reuse the field's name, so it decides only for unknown families.
    layer_norm_eps = text.first("layer_norm_eps", "layer_norm_epsilon") in text
    looks_like_layer_norm = layer_norm_eps and "rms_norm_eps" not in text
    if family.norm == "layer" or (model_type not in FAMILIES and looks_like_layer_norm):
        yield "LayerNorm has no kernel; only RMSNorm has."
    if family.norm == "rms+1":
        yield "The norms scale by 1 + weight: add 1 to their weights before calling RMSNorm."

    if text.values.get(text.first(*_EXPERT_COUNTS), 0) not in (0, 1):
        yield "Mixture-of-experts routing has no kernel; each expert can run as linear layers."
    if "kv_lora_rank" in text:
        yield "Multi-head latent attention (MLA) has no kernel."
    if text.first(*_RECURRENT_FIELDS) in text:
        yield "The linear-attention, convolution or state-space layers have no kernel."
    if not supports_head_dim(head_dim):
        yield f"Attention has no kernel for head size {head_dim}, only multiples of 8 up to 512."
    if whole.flag("is_encoder_decoder"):
        yield "The encoder is not covered."
    for tower in ("vision", "audio"):
        if f"{tower}_config" in whole:
            yield f"The {tower} tower is not covered; only the language model is."
