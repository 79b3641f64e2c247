"""vLLM's CPU attention backend, with tecore's kernels for the layers that they can serve.

The order inside a cache block is tecore's own, so a layer's writes and reads change over together.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends import cpu_attn

from tecore import ops
from tecore.api.vllm.attention import KV_WORDS
from tecore.catalog.spec import check_block_size, check_head_dim
from tecore.integrations.vllm import logger


def _why_not_sizes(block_size: int, head_size: int = 8) -> str | None:
    try:
        check_block_size(block_size)
        check_head_dim(head_size)
    except ValueError as error:
        return str(error)
    return None


class Backend(cpu_attn.CPUAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return Implementation

    @staticmethod
    def get_builder_cls() -> type:
        return MetadataBuilder


class MetadataBuilder(cpu_attn.CPUAttentionMetadataBuilder):
    """Spares vLLM's planning where no layer would read it."""

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        # vLLM refuses fp8 on most CPUs, which matters only if its own kernels are to run.
        in_floats = copy.copy(vllm_config)
        in_floats.cache_config = copy.copy(vllm_config.cache_config)
        in_floats.cache_config.cache_dtype = "auto"
        super().__init__(kv_cache_spec, layer_names, in_floats, device)
        self.vllm_config, self.kv_cache_dtype = vllm_config, vllm_config.cache_config.cache_dtype
        layers = get_layers_from_vllm_config(self.vllm_config, Attention, self.layer_names)
        # vLLM may have enlarged the blocks since the layers were made.
        if reason := _why_not_sizes(block_size=self.block_size):
            for name, layer in layers.items():
                if isinstance(layer.impl, Implementation) and not layer.impl.why_not_tecore:
                    layer.impl.why_not_tecore = reason
                    logger.info("tecore left %s after all: %s", name, reason)
        self._all_tecore = bool(layers) and all(
            isinstance(layer.impl, Implementation) and not layer.impl.why_not_tecore
            for layer in layers.values()
        )
        if not self._all_tecore:
            cpu_attn._get_attn_isa(self.dtype, self.block_size, self.head_dim, self.kv_cache_dtype)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        batch = common_attn_metadata
        if not self._all_tecore:
            return super().build(common_prefix_len, batch, fast_build)
        for_each_request = isinstance(batch.causal, torch.Tensor)
        return cpu_attn.CPUAttentionMetadata(
            num_actual_tokens=batch.num_actual_tokens,
            max_query_len=batch.max_query_len,
            query_start_loc=batch.query_start_loc,
            max_seq_len=batch.max_seq_len,
            seq_lens=batch.seq_lens,
            block_table=batch.block_table_tensor,
            slot_mapping=batch.slot_mapping,
            scheduler_metadata=None,
            causal=False if for_each_request else batch.causal,
            dynamic_causal=batch.causal.int() if for_each_request else None,
        )


class Implementation(cpu_attn.CPUAttentionBackendImpl):
    sinks: torch.Tensor | None
    tecore_kernel = "paged attention"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = get_current_vllm_config()
        self.why_not_tecore = self._why_not(config)
        self._split_cache: Any = None, None, None
        if not self.why_not_tecore:
            self._compile_kernels(config.model_config.dtype)

    def _why_not(self, config: Any) -> str | None:
        if self.attn_type != AttentionType.DECODER:
            return "the plugin serves decoder attention only"
        if self.kv_cache_dtype not in KV_WORDS:
            return f"tecore has no {self.kv_cache_dtype} KV cache"
        if config.kv_transfer_config is not None:
            return "KV transfer needs vLLM's own cache layout"
        return _why_not_sizes(config.cache_config.block_size, self.head_size)

    def _compile_kernels(self, dtype: torch.dtype) -> None:
        """vLLM's warm-up skips attention, and the first request should not wait for a compiler."""
        nothing = torch.empty((0, 1, self.head_size), dtype=dtype)
        kind = self.kv_cache_dtype
        cache = torch.empty(
            (1, 1, 16, self.head_size), dtype=dtype if kind == "auto" else torch.uint8
        )
        slots, starts = torch.empty(0, dtype=torch.int64), torch.zeros(1, dtype=torch.int32)
        ops.cpu_attn_reshape_and_cache(
            nothing, nothing, cache, cache.clone(), slots, "auto", kv_cache_dtype=kind
        )
        ops.get_scheduler_metadata(
            0, 1, 1, self.head_size, starts[:0], dtype, starts, True, -1, "auto", True, None, kind
        )

    def _keys_and_values(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each head's share of a block holds its keys, then its values."""
        if self._split_cache[0] is not kv_cache:
            blocks, heads, block_size, _ = kv_cache.shape
            halves = kv_cache.view(blocks, heads, 2, block_size, self.head_size)
            self._split_cache = kv_cache, *halves.unbind(2)
        return self._split_cache[1:]

    def _storage(self, layer: Any) -> tuple[float, float, str]:
        return layer._k_scale_float, layer._v_scale_float, self.kv_cache_dtype

    def _plan(self, batch: Any, dtype: torch.dtype) -> torch.Tensor:
        """Kept on the step's metadata for the other layers of the same shape and window."""
        plans = vars(batch).setdefault("tecore_plans", {})
        sizes = self.num_heads, self.num_kv_heads, self.head_size
        key = sizes, self.sliding_window, self.kv_cache_dtype
        if key not in plans:
            plans[key] = ops.get_scheduler_metadata(
                *(len(batch.seq_lens), *sizes, batch.seq_lens, dtype, batch.query_start_loc),
                *(batch.causal, self.sliding_window, "auto", envs.VLLM_CPU_ATTN_SPLIT_KV),
                *(batch.dynamic_causal, self.kv_cache_dtype),
            )
        return plans[key]

    def do_kv_cache_update(
        self, layer: Any, key: Any, value: Any, kv_cache: Any, slot_mapping: Any
    ) -> None:
        if self.why_not_tecore:
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
            return
        keys, values = self._keys_and_values(kv_cache)
        ops.cpu_attn_reshape_and_cache(
            key, value, keys, values, slot_mapping, "auto", *self._storage(layer)
        )

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        batch, scales = attn_metadata, (output_scale, output_block_scale)
        # vLLM also answers its own warm-up, which has no batch, and refuses output scales.
        scaled = output_scale is not None or output_block_scale is not None
        if self.why_not_tecore or batch is None or scaled:
            return super().forward(layer, query, key, value, kv_cache, batch, output, *scales)
        if self.sinks is not None and self.sinks.dtype == torch.float16:
            self.sinks = self.sinks.float()
        result, tokens = output, batch.num_actual_tokens
        if tokens != query.shape[0]:
            query, result = query[:tokens], output[:tokens]
        ops.cpu_attention_with_kv_cache(
            *(query, *self._keys_and_values(kv_cache), result),
            *(batch.query_start_loc, batch.seq_lens, self.scale, batch.causal, self.alibi_slopes),
            *(self.sliding_window, batch.block_table, self.logits_soft_cap),
            *(self._plan(batch, query.dtype), self.sinks, batch.dynamic_causal),
            *self._storage(layer),
        )
        return output
