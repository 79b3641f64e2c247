"""The rotary embedding, and attention."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tecore.api.kv_cache import _ATTEND_OPTIONS, _checked_score
from tecore.api.quantize import GROUP_SIZE
from tecore.api.score import Score
from tecore.catalog.spec import Spec, check_head_dim
from tecore.models.config import MAX_LENGTH
from tecore.models.fields import Fields
from tecore.models.graph import Buffer
from tecore.models.matrices import Matrix, Packed
from tecore.models.nodes.attention import Attention, Rotation
from tecore.models.nodes.heads import HeadProduct, HeadProjection, each_transposed
from tecore.models.rotary import Rotary, read_rotary
from tecore.models.scope.base import ModuleCalls
from tecore.models.symbols import Symbol, finite_number, own_floats, symbolic, whole_number

Rope = Fields | Mapping[str, Any] | None


class AttentionCalls(ModuleCalls):
    def rotary(
        self,
        *values: Symbol,
        rope: Rope = None,
        partial: bool = False,
        interleaved: bool = False,
    ) -> Any:
        """Each value, with its heads turned by their token's position. One gives one.

        `rope` is transformers' rope_parameters, by default `config.rope()`. Its
        partial_rotary_factor is refused unless `partial`. Channels that turn together are half of
        the turned part apart, or if `interleaved` are neighbours.
        """
        turned = []
        for x in map(_in_heads, values):
            rotary, out = self._angles(rope, x.shape[-1], partial), (Buffer(x.value.width),)
            node = Rotation({"x": x.value}, out, x.heads, rotary, bool(interleaved))
            turned.append(self._add(node, x.shape))
        return turned[0] if len(turned) == 1 else turned

    def _angles(self, given: Rope, head_dim: int, partial: bool = False) -> Rotary:
        rope = self.config.rope() if given is None else given
        rope = rope if isinstance(rope, Fields) else Fields(rope)
        if not partial and rope.literal("partial_rotary_factor", 1) != 1:
            raise rope.unsupported("partial_rotary_factor")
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
        score: Score | None = None,
        **arguments: Any,
    ) -> Symbol:
        """Causal attention. Given an earlier layer's k, v and window, it reads that layer's cache.

        `scale` defaults to the head size to the power of -0.5. The heads of v may have another
        size, which is then the result's. `arguments` are the weights and numbers of `score`.
        """
        (heads, size), (kv_heads, _) = _in_heads(q, "q").shape, _in_heads(k, "k").shape
        value_heads, value_dim = _in_heads(v, "v").shape
        if k.shape != (value_heads, size) or heads % kv_heads:
            raise ValueError(
                f"q, k and v have the shapes {q.shape}, {k.shape} and {v.shape}; wanted one head "
                "size for q and k, as many heads of v as of k, and a multiple of those for q"
            )
        check_head_dim(size)
        check_head_dim(value_dim)
        settings: dict[str, Any] = {
            "scale": size**-0.5 if scale is None else finite_number(scale, "scale"),
            "softcap": finite_number(softcap or 0, "softcap"),
        }
        if score is not None or arguments:
            settings |= _scoring(score, arguments)
        for name, each in {"sinks": sinks, "alibi_slopes": alibi_slopes}.items():
            if each is not None:
                settings[name] = own_floats(each, name, heads)
        window = None if window is None else whole_number(window, "window", MAX_LENGTH)
        stored = "cache", k.value, v.value, k.shape, window
        source = self._trace.memo.get(stored)
        inputs = {"q": q.value} if source else {"q": q.value, "k": k.value, "v": v.value}
        out = (Buffer(heads * value_dim),)
        node = Attention(inputs, out, heads, kv_heads, size, value_dim, window, settings, source)
        self._trace.memo.setdefault(stored, node)
        return self._add(node, (heads, value_dim))

    def latent_attention(
        self,
        q: Symbol,
        latent: Symbol,
        norm: np.ndarray,
        value_dim: int,
        *,
        eps: float = 1e-6,
        scale: float | None = None,
        rope: Rope = None,
        interleaved: bool = False,
    ) -> Symbol:
        """DeepSeek's causal attention, which caches only `latent`, one row for each token.

        That row's first part gets an RMSNorm with the weight `norm`. From it, the module kv_b_proj
        gives each head the first part of a key, and a value. The row's rest ends every key. It is
        turned as by `rotary`, and so is the end of each head of q.
        """
        (heads, size), width = _in_heads(q, "q").shape, symbolic(latent, "latent").value.width
        norm = own_floats(norm)
        rank, turned = norm.size, width - norm.size
        if norm.ndim != 1 or not 0 < turned < size:
            raise ValueError(
                f"q, latent and norm have the shapes {q.shape}, {latent.shape} and {norm.shape}; "
                "wanted latent longer than norm, by less than a head of q"
            )
        check_head_dim(width)
        check_head_dim(rank)
        if (rotary := self._angles(rope, turned)).long_after:
            raise ValueError("Decoder does not handle latent attention with longrope")
        value_dim = whole_number(value_dim, "value_dim")
        keys, values = self._expansions(heads, rank, size - turned, value_dim)

        # K's expansion is folded into the queries and V's into the result, so heads share one key.
        queries = self._add(HeadProduct({"x": q.value}, (Buffer(heads * width),), keys, heads))
        inputs, out = {"q": queries.value, "latent": latent.value}, (Buffer(heads * rank),)
        settings = {"scale": size**-0.5 if scale is None else finite_number(scale, "scale")}
        writing = {"norm": norm, "epsilon": finite_number(eps, "eps"), "neox": not interleaved}
        node = Attention(inputs, out, heads, 1, width, rank, None, settings, None, rotary, writing)
        inputs, out = {"x": self._add(node).value}, (Buffer(heads * value_dim),)
        return self._add(HeadProduct(inputs, out, values, heads), (heads, value_dim))

    def _expansions(
        self, heads: int, rank: int, key_dim: int, value_dim: int
    ) -> tuple[HeadProjection, HeadProjection]:
        """From each head of q to the latent, and from the latent to each head's value."""

        def matrix(name: str, n: int, k: int) -> Matrix:
            return self._checkpoint.matrix(self._name(name), heads * n, k)

        def quantized(each: Matrix) -> Matrix:
            return each if each.k % GROUP_SIZE else each.quantized(self._trace.quantize)

        if self.has("k_b_proj"):  # GGUF's or MLX's, which is transposed already
            keys, values = matrix("k_b_proj", rank, key_dim), matrix("v_b_proj", value_dim, rank)
            reading: list[Spec] = []
        else:
            both = matrix("kv_b_proj", key_dim + value_dim, rank)
            if isinstance(both.form, Packed):
                raise ValueError("latent attention cannot split a kv_b_proj that is packed already")
            rows = np.arange(both.n).reshape(heads, -1)
            keys, reading = each_transposed(both.reordered(rows[:, :key_dim].ravel()), heads)
            values = both.reordered(rows[:, key_dim:].ravel())
        return (
            HeadProjection(quantized(keys), "k_b_proj", reading),
            HeadProjection(quantized(values), "v_b_proj"),
        )


def _scoring(score: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords of `KVCache.attend`, safe from later changes to the function or its arrays."""
    given = {name: _own_copy(each) for name, each in arguments.items() if each is not None}
    traced, _ = _checked_score(score, given, _ATTEND_OPTIONS).bind(given)
    return {"score": Score(score.name, traced.graph.arguments, lambda _: traced), **given}


def _own_copy(argument: Any) -> Any:
    array = np.array(argument, order="C")
    array = array.astype(np.float32) if array.dtype == np.float64 else array
    return array if array.ndim else array.item()


def _in_heads(x: Any, name: str = "x") -> Symbol:
    if len(symbolic(x, name).shape) != 2:
        raise ValueError(f"{name} has shape {x.shape}; wanted (heads, size), as `reshape` gives")
    return x
