"""Drop-in replacements for vLLM's CPU ops: the same names, and the same arguments in order."""

from tecore.api.vllm.attention import (
    cpu_attention_with_kv_cache,
    cpu_attn_reshape_and_cache,
    get_scheduler_metadata,
    mla_decode_kvcache,
)
from tecore.api.vllm.handlers import (
    create_onednn_mm_handler,
    create_onednn_scaled_mm_handler,
    handler_info,
    onednn_mm,
    onednn_scaled_mm,
    release_dnnl_matmul_handler,
)
from tecore.api.vllm.moe import cpu_fused_moe, prepack_moe_weight
from tecore.api.vllm.rows import (
    dynamic_scaled_int8_quant,
    fused_add_rms_norm,
    gelu_and_mul,
    gelu_fast,
    gelu_new,
    gelu_quick,
    gelu_tanh,
    gelu_tanh_and_mul,
    rms_norm,
    rotary_embedding,
    silu_and_mul,
    static_scaled_int8_quant,
)

__all__ = [
    "cpu_attention_with_kv_cache",
    "cpu_attn_reshape_and_cache",
    "cpu_fused_moe",
    "create_onednn_mm_handler",
    "create_onednn_scaled_mm_handler",
    "dynamic_scaled_int8_quant",
    "fused_add_rms_norm",
    "gelu_and_mul",
    "gelu_fast",
    "gelu_new",
    "gelu_quick",
    "gelu_tanh",
    "gelu_tanh_and_mul",
    "get_scheduler_metadata",
    "handler_info",
    "mla_decode_kvcache",
    "onednn_mm",
    "onednn_scaled_mm",
    "prepack_moe_weight",
    "release_dnnl_matmul_handler",
    "rms_norm",
    "rotary_embedding",
    "silu_and_mul",
    "static_scaled_int8_quant",
]
