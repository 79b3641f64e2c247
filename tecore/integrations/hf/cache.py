"""A layer of a transformers cache that keeps keys and values in tecore's paged layout."""

from __future__ import annotations

from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin

from tecore import ops
from tecore.integrations.hf.pages import BLOCK_SIZE, Extension, Pages


class PagedLayer(CacheLayerMixin):
    """Only attention sees the mask, so `update` just hands the new tokens on, and attention stores
    those that are not padding."""

    is_sliding = False  # a window is applied when reading
    is_croppable = True
    supports_early_init = False

    def __init__(self, **_: Any) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.pages: Pages | None = None
        self.key_blocks: Any = None
        self.value_blocks: Any = None
        self.is_initialized = False

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """Room is made in `store`."""

    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        return NewTokens(self, key_states), NewTokens(self, value_states)

    def store(self, key: torch.Tensor, value: torch.Tensor, extension: Extension) -> None:
        """key and value are [tokens, heads, head_dim]."""
        if self.key_blocks is None or len(self.key_blocks) < extension.blocks:
            self.key_blocks = _grown(self.key_blocks, key, extension.blocks)
            self.value_blocks = _grown(self.value_blocks, value, extension.blocks)
        if extension.copies:
            with torch.inference_mode():  # the blocks may have been made in that mode
                for blocks in self.key_blocks, self.value_blocks:
                    blocks[extension.copies] = blocks[extension.sources]
        ops.cpu_attn_reshape_and_cache(
            key, value, self.key_blocks, self.value_blocks, extension.slots, "auto"
        )
        self.pages, self.is_initialized = extension.pages, True

    def get_seq_length(self) -> int:
        return self.pages.columns if self.pages else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop got {tokens_to_remove}; wanted minus the tokens to remove")
        if self.pages and tokens_to_remove:
            self.pages = self.pages.crop(max(self.pages.columns + int(tokens_to_remove), 0))

    def batch_select_indices(self, indices: Any) -> None:
        if self.pages:
            self.pages = self.pages.select(
                tuple(torch.arange(len(self.pages.kept))[indices].tolist())
            )

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.pages:
            self.batch_select_indices(torch.arange(len(self.pages.kept)).repeat_interleave(repeats))


class NewTokens:
    """What a `PagedLayer` gives attention in place of all keys or all values."""

    def __init__(self, layer: PagedLayer, states: torch.Tensor) -> None:
        self.layer, self.states = layer, states

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"cannot read `{name}` of keys and values in tecore's layout: this cache was filled by "
            "tecore's attention, and no other can use it"
        )


def _grown(blocks: torch.Tensor | None, like: torch.Tensor, wanted: int) -> torch.Tensor:
    """Doubling keeps copies rare, and the spare blocks take no memory until they are written."""
    _, heads, head_dim = like.shape
    grown = like.new_empty((2 * max(wanted, 1), heads, BLOCK_SIZE, head_dim))
    if blocks is not None:
        grown[: len(blocks)] = blocks
    return grown
