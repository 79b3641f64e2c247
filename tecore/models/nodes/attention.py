"""Nodes for the rotary embedding, and for attention over a paged cache."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from tecore.api import paged
from tecore.api.kv_cache import KVCache
from tecore.api.rowwise import builtin
from tecore.api.vllm.rows import rotary_embedding
from tecore.catalog.spec import Spec
from tecore.models.graph import Buffer, Node, Options
from tecore.models.nodes.rows import record_copy
from tecore.models.rotary import Rotary
from tecore.models.states.pages import BLOCK, FIRST_BLOCKS, PagedPool

if TYPE_CHECKING:
    from tecore.models.states.store import Store
    from tecore.models.step import Step


@dataclass(eq=False)
class Rotation(Node):
    """Each head turned by its token's angles. The fuser moves most of these into `Attention`."""

    heads: int
    rotary: Rotary
    interleaved: bool

    @property
    def reusable(self) -> str:
        return "x"

    def specs(self, options: Options) -> Iterable[Spec]:
        return [Spec("rotary_embedding", "float32"), *builtin("scale").specs("float32")]

    def record(self, step: Step) -> None:
        x, out = step.rows(self.inputs["x"]), step.rows(self.result)
        if x is not out:
            record_copy(step, x, out)
        size, angles = self.result.width // self.heads, step.angles(self.rotary)
        neox = not self.interleaved
        positions, _ = step.places()
        step.program.add(rotary_embedding, positions, out, None, size, angles, neox)


@dataclass(eq=False)
class Attention(Node):
    """It stores each token's key and value, and attends to those that are stored.

    Its inputs are q, k and v; or q alone, if it reads the cache of `source`; or q and latent. The
    fuser may put the first two forms side by side as qkv, and add a factor for each token's q.
    In the last two, q is overwritten.
    """

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    window: int | None
    settings: dict[str, Any]  # keywords of `KVCache.attend`
    source: Attention | None = None
    # What the write of qkv or latent also does: the turn, and keywords such as norms' weights.
    rotary: Rotary | None = None
    writing: dict[str, Any] = field(default_factory=dict)

    @property
    def is_row_local(self) -> bool:  # type: ignore[override]
        """A layer that stores nothing need not see the tokens whose results are unwanted."""
        return self.source is not None

    @property
    def depends_on(self) -> list[Buffer]:
        """Its source fills the cache, even if nothing reads that node's own result."""
        return [*super().depends_on, *(self.source.outputs if self.source else ())]

    @property
    def latent(self) -> bool:
        return "latent" in self.inputs

    def specs(self, options: Options) -> Iterable[Spec]:
        family = paged.specs(
            *("float32", self.head_dim, options.kv_dtype, options.deterministic),
            value_dim=self.value_dim,
            latent=self.latent,
            value_norm="value_norm" in self.writing,
            keys_as_values="keys_as_values" in self.writing,
        )
        if score := self.settings.get("score"):
            given = {k: v for k, v in self.settings.items() if k in score._arguments}
            traced, _ = score.bind(given)
            family += [traced.within(each) for each in family if each.op == "attention"]
        unused = "qkv_write" if "k" in self.inputs else "cache_write"
        hints = {"heads": self.heads, "kv_heads": self.kv_heads}
        scaling = builtin("scale_row").specs("float32") if "factor" in self.inputs else []
        return [*(each.hinted(**hints) for each in family if each.op != unused), *scaling]

    def attach(self, store: Store, options: Options) -> None:
        self.pool: PagedPool = store.pool(PagedPool, self.window)
        if self.source:
            self.index: int = self.source.index
            return
        sizes = FIRST_BLOCKS, self.kv_heads, self.head_dim, BLOCK
        keywords: dict[str, Any] = {"value_dim": self.value_dim, "latent": self.latent}
        keywords |= vars(options)
        cache = KVCache(*sizes, "float32", **keywords, _heads=self.heads)
        self.index = self.pool.add(cache)

    def record(self, step: Step) -> None:
        cache, feed = self.pool.caches[self.index], step.feed(self.pool)
        given = {name: step.rows(value) for name, value in self.inputs.items()}
        factor = given.pop("factor", None)
        queries = self._record_write(step, cache, feed.slots, given)
        if factor is not None:
            rows = queries.reshape(len(queries), -1)
            step.program.add(builtin("scale_row"), rows, factor, out=rows)
        out = step.rows(self.result).reshape(-1, self.heads, self.value_dim)
        plan = feed.plan(step, cache, self.heads)
        step.program.add(cache.attend, queries, plan, **self.settings, out=out)

    def _record_write(
        self, step: Step, cache: KVCache, slots: np.ndarray, rows: dict[str, np.ndarray]
    ) -> np.ndarray:
        """Returns the queries."""
        given = {
            name: x.reshape(len(x), -1, self.value_dim if name == "v" else self.head_dim)
            for name, x in rows.items()
        }
        positions, _ = step.places()
        angles = (positions, step.angles(self.rotary)) if self.rotary else ()
        add, writing = step.program.add, self.writing
        if self.latent:
            add(cache.write_latent, given["q"], given["latent"], slots, *angles, **writing)
        elif "k" in given:
            add(cache.write, given["k"], given["v"], slots)
        elif "qkv" in given and self.source:
            add(cache.rotate_queries, given["qkv"], *angles, **writing)
        elif "qkv" in given:
            add(cache.write_qkv, given["qkv"], slots, *angles, **writing)
        return given["q"] if "q" in given else given["qkv"][:, : self.heads]
