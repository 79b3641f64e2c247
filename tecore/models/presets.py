"""The sizes of a few well-known models, for use without a download."""

from __future__ import annotations

from typing import Any

_COLUMNS = (
    "model_type",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
)
_ROWS = {
    "smollm2-135m": ("llama", 576, 1536, 30, 9, 3, 64, 49152),
    "llama-2-7b": ("llama", 4096, 11008, 32, 32, 32, 128, 32000),
    "llama-3-8b": ("llama", 4096, 14336, 32, 32, 8, 128, 128256),
    "mistral-7b": ("mistral", 4096, 14336, 32, 32, 8, 128, 32000),
    "qwen2.5-7b": ("qwen2", 3584, 18944, 28, 28, 4, 128, 152064),
    "phi-3-mini": ("phi3", 3072, 8192, 32, 32, 32, 96, 32064),
    "gemma-2-9b": ("gemma2", 3584, 14336, 42, 16, 8, 256, 256000),
}

_OTHER_FIELDS: dict[str, dict[str, Any]] = {"smollm2-135m": {"tie_word_embeddings": True}}

#: As config.json would give them. All are in bfloat16.
PRESET_CONFIGS: dict[str, dict[str, Any]] = {
    name: dict(zip(_COLUMNS, row, strict=True)) | _OTHER_FIELDS.get(name, {})
    for name, row in _ROWS.items()
}
PRESETS = tuple(PRESET_CONFIGS)
