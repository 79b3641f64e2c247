"""What tecore needs to know of a model."""

from __future__ import annotations

from dataclasses import dataclass


def supports_head_dim(head_dim: int) -> bool:
    """Whether attention can be compiled for this head size."""
    return head_dim % 8 == 0 and 0 < head_dim <= 512


@dataclass(frozen=True)
class ModelShape:
    """The sizes and number formats of a decoder-only transformer."""

    name: str
    dtype: str  # "bfloat16", "float16" or "float32"
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    qk_norm: bool = False  # an RMSNorm over each head of Q and K
    gated_mlp: bool = True
    int8: bool = False  # a W8A8 checkpoint; the next two describe its activations
    int8_dynamic: bool = True
    int8_symmetric: bool = True
    uncovered: tuple[str, ...] = ()  # a sentence for each part that tecore has no kernel for

    @property
    def attention_covered(self) -> bool:
        """Whether there is an attention kernel for this model's head size."""
        return supports_head_dim(self.head_dim)

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        """Each weight's (N, K), with Q, K and V fused, and gate and up too."""
        hidden, inner = self.hidden_size, self.intermediate_size
        return {
            "qkv": ((self.num_heads + 2 * self.num_kv_heads) * self.head_dim, hidden),
            "o": (hidden, self.num_heads * self.head_dim),
            "gate_up": (2 * inner if self.gated_mlp else inner, hidden),
            "down": (hidden, inner),
            "lm_head": (self.vocab_size, hidden),
        }
