"""What a model_type says that its config.json does not: transformers keeps it in code."""

from __future__ import annotations

from dataclasses import dataclass, field

SIZE_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "vocab_size",
)


@dataclass(frozen=True)
class Family:
    activation: str = "silu"
    norm: str = "rms"  # or "rms+1", which scales by 1 + weight, or "layer"
    qk_norm: bool = False
    gated_mlp: bool = True
    head_dim: int | None = None  # when it is not hidden_size / num_attention_heads
    num_kv_heads: int | None = None  # when it is not num_attention_heads
    # A nested text_config is often saved without the sizes that equal these defaults.
    nested_sizes: dict[str, int] = field(default_factory=dict)


def _sizes(*sizes: int) -> dict[str, int]:
    return dict(zip(SIZE_FIELDS, sizes, strict=True))


_GELU = "gelu_pytorch_tanh"
_CLASSIC = Family("gelu", "layer", gated_mlp=False)

FAMILIES = {
    "llama": Family(nested_sizes=_sizes(4096, 11008, 32, 32, 32000)),
    "mistral": Family(num_kv_heads=8, nested_sizes=_sizes(4096, 14336, 32, 32, 32000)),
    "mixtral": Family(num_kv_heads=8),
    "qwen2": Family(nested_sizes=_sizes(4096, 22016, 32, 32, 151936)),
    "qwen3": Family(qk_norm=True, head_dim=128),
    "qwen3_vl_text": Family(qk_norm=True, head_dim=128),
    "qwen3_next": Family(norm="rms+1", qk_norm=True, head_dim=256),
    "qwen3_5_text": Family(norm="rms+1", qk_norm=True, head_dim=256),
    "qwen3_5_moe_text": Family(norm="rms+1", qk_norm=True, head_dim=256),
    "gemma": Family(_GELU, "rms+1", head_dim=256, nested_sizes=_sizes(3072, 24576, 28, 16, 256000)),
    "gemma2": Family(
        _GELU, "rms+1", head_dim=256, num_kv_heads=4, nested_sizes=_sizes(2304, 9216, 26, 8, 256000)
    ),
    "gemma3_text": Family(
        _GELU,
        "rms+1",
        qk_norm=True,
        head_dim=256,
        num_kv_heads=4,
        nested_sizes=_sizes(2304, 9216, 26, 8, 262208),
    ),
    "opt": Family("relu", "layer", gated_mlp=False),
    "phimoe": Family(norm="layer"),
    **dict.fromkeys(["phi", "gpt2", "gpt_neox", "gptj", "starcoder2"], _CLASSIC),
    **dict.fromkeys(["qwen3_moe", "qwen3_vl_moe_text", "exaone4"], Family(qk_norm=True)),
    **dict.fromkeys(
        "phi3 qwen2_moe qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text ministral smollm3 "
        "granite olmo2 deepseek_v2 deepseek_v3".split(),
        Family(),
    ),
}
FAMILIES["gemma3"] = FAMILIES["gemma3_text"]
