"""What GGUF files call a family's tensors, and the order in which they hold their rows."""

from __future__ import annotations

import re

import numpy as np

from tecore.models.family import Gguf

_NAMES = {
    "model.embed_tokens": "token_embd",
    "lm_head": "output",
    "model.norm": "output_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "qkv")},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **{
        f"mlp.shared_expert{s}.{x}_proj": f"ffn_{x}_shexp"
        for s in ("", "s")
        for x in ("gate", "up", "down")
    },
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.gate": "ffn_gate_inp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_IN_LAYER = re.compile(r"[\w.]*?\.(\d+)\.(.+)")


class GgufNames:
    def __init__(self, gguf: Gguf) -> None:
        self._names, self._permuted = _NAMES | dict(gguf.names), gguf.permuted

    def place(self, name: str) -> tuple[str, str]:
        """Of a tensor or a module: the prefix of its layer, and GGUF's name for it there."""
        layer = _IN_LAYER.fullmatch(name)
        prefix, own = (f"blk.{layer[1]}.", layer[2]) if layer else ("", name)
        module, dot, kind = own.rpartition(".")
        return prefix, self._names.get(own) or f"{self._names.get(module, module)}{dot}{kind}"

    def stored(self, name: str) -> str:
        return "".join(self.place(name))

    def is_permuted(self, module: str) -> bool:
        """Whether the converter made neighbours of its channels that turn together."""
        return self._permuted and self.place(module)[1] in ("attn_q", "attn_k")


def unpermuted_rows(n: int, head_dim: int) -> np.ndarray:
    """The order that puts such channels half a head apart again."""
    return np.arange(n).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()
