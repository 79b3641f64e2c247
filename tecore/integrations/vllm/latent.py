"""vLLM's CPU backend for latent attention, with tecore's kernel for its decodes.

The cache keeps vLLM's own layout, so its writes and its prefills stay vLLM's.
"""

from __future__ import annotations

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backends.mla import cpu_mla

from tecore import ops


class Backend(cpu_mla.CPUMLABackend):
    @staticmethod
    def get_impl_cls() -> type:
        return Implementation


class Implementation(cpu_mla.CPUMLAImpl):
    why_not_tecore = None
    tecore_kernel = "latent attention, for decodes"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # vLLM's warm-up skips attention, and the first request should not wait for a compiler.
        dtype, one = get_current_vllm_config().model_config.dtype, torch.ones(1, dtype=torch.int32)
        query = torch.zeros(1, self.num_heads, self.head_size, dtype=dtype)
        self._decode(query, query.new_zeros(1, 16, self.head_size), (one - 1)[None], one)

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[torch.Tensor, None]:
        query, batch = torch.cat(q, -1) if isinstance(q, tuple) else q, attn_metadata.decode
        return self._decode(query, kv_c_and_k_pe_cache, batch.block_table, batch.seq_lens), None

    def _decode(self, query: torch.Tensor, cache: Any, table: Any, lengths: Any) -> torch.Tensor:
        out = query.new_empty(*query.shape[:2], self.kv_lora_rank)
        ops.mla_decode_kvcache(out, query, cache, self.scale, table.int(), lengths.int())
        return out
