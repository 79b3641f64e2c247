"""The rotary embedding, and attention."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tecore.catalog.spec import check_head_dim
from tecore.models.config import MAX_LENGTH
from tecore.models.fields import Fields
from tecore.models.graph import Buffer
from tecore.models.nodes.attention import Attention, Rotation
from tecore.models.rotary import Rotary, read_rotary
from tecore.models.scope.base import ModuleCalls
from tecore.models.symbols import Symbol, finite_number, symbolic, whole_number


class AttentionCalls(ModuleCalls):
    def rotary(
        self,
        *values: Symbol,
        rope: Fields | Mapping[str, Any] | None = None,
        partial: bool = False,
        interleaved: bool = False,
    ) -> Any:
        """Each value, with its heads turned by their token's position. One gives one.

        `rope` is transformers' rope_parameters, by default `config.rope()`. Its
        partial_rotary_factor is refused unless `partial`. Channels that turn together are half of
        the turned part apart, or if `interleaved` are neighbours.
        """
        fields = self.config.rope() if rope is None else rope
        fields = fields if isinstance(fields, Fields) else Fields(fields)
        if not partial and fields.literal("partial_rotary_factor", 1) != 1:
            raise fields.unsupported("partial_rotary_factor")
        turned = []
        for x in map(_in_heads, values):
            rotary, out = self._angles(fields, x.shape[-1]), (Buffer(x.value.width),)
            node = Rotation({"x": x.value}, out, x.heads, rotary, bool(interleaved))
            turned.append(self._add(node, x.shape))
        return turned[0] if len(turned) == 1 else turned

    def _angles(self, rope: Fields, head_dim: int) -> Rotary:
        memo, key = self._trace.memo, ("rotary", repr(rope.values), head_dim)
        if key not in memo:
            context = self.config.number("max_position_embeddings", 2048)
            memo[key] = read_rotary(rope, head_dim, context)
        return memo[key]

    def attention(
        self,
        q: Symbol,
        k: Symbol,
        v: Symbol,
        *,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        sinks: np.ndarray | None = None,
        alibi_slopes: np.ndarray | None = None,
    ) -> Symbol:
        """Causal attention. Given an earlier layer's k, v and window, it reads that layer's cache.

        `scale` defaults to the head size to the power of -0.5.
        """
        (heads, size), (kv_heads, _) = _in_heads(q, "q").shape, _in_heads(k, "k").shape
        if not k.shape == _in_heads(v, "v").shape == (kv_heads, size) or heads % kv_heads:
            raise ValueError(
                f"q, k and v have the shapes {q.shape}, {k.shape} and {v.shape}; wanted one head "
                "size, and for q a multiple of the heads of the others"
            )
        check_head_dim(size)
        settings: dict[str, Any] = {
            "scale": size**-0.5 if scale is None else finite_number(scale, "scale"),
            "softcap": finite_number(softcap or 0, "softcap"),
        }
        for name, each in {"sinks": sinks, "alibi_slopes": alibi_slopes}.items():
            if each is not None:
                settings[name] = np.ascontiguousarray(each, np.float32)
                if settings[name].shape != (heads,):
                    raise ValueError(f"{name} has shape {np.shape(each)}; wanted ({heads},)")
        window = None if window is None else whole_number(window, "window", MAX_LENGTH)
        stored = "cache", k.value, v.value, k.shape, window
        source = self._trace.memo.get(stored)
        inputs = {"q": q.value} if source else {"q": q.value, "k": k.value, "v": v.value}
        out = (Buffer(q.value.width),)
        node = Attention(inputs, out, heads, kv_heads, size, window, settings, source)
        self._trace.memo.setdefault(stored, node)
        return self._add(node, q.shape)


def _in_heads(x: Any, name: str = "x") -> Symbol:
    if len(symbolic(x, name).shape) != 2:
        raise ValueError(f"{name} has shape {x.shape}; wanted (heads, size), as `reshape` gives")
    return x
