"""Nodes for the rotary embedding, and for attention over a paged cache."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from tecore.api import paged
from tecore.api.kv_cache import KVCache
from tecore.api.rowwise import builtin
from tecore.api.vllm.rows import rotary_embedding
from tecore.catalog.spec import Spec
from tecore.models.graph import Node, Options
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
        step.program.add(rotary_embedding, step.positions, out, None, size, angles, neox)


@dataclass(eq=False)
class Attention(Node):
    """It stores each token's key and value, and attends to those that are stored.

    Its inputs are q, k and v; or q alone, if it reads the cache of `source`; or, once the fuser has
    given it a `rotation`, the three side by side as qkv.
    """

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    settings: dict[str, Any]  # keywords of `KVCache.attend`
    source: Attention | None = None
    rotation: Rotation | None = None
    norms: dict[str, Any] = field(default_factory=dict)  # keywords of `KVCache.write_qkv`

    is_row_local: ClassVar[bool] = False

    def specs(self, options: Options) -> Iterable[Spec]:
        unused = "cache_write" if self.rotation else "qkv_write"
        family = paged.specs("float32", self.head_dim, options.kv_dtype, options.deterministic)
        hints = {"heads": self.heads, "kv_heads": self.kv_heads}
        return [each.hinted(**hints) for each in family if each.op != unused]

    def attach(self, store: Store, options: Options) -> None:
        self.pool: PagedPool = store.pool(PagedPool, self.window)
        if self.source:
            self.index: int = self.source.index
            return
        sizes = FIRST_BLOCKS, self.kv_heads, self.head_dim, BLOCK
        cache = KVCache(*sizes, "float32", **vars(options), _heads=self.heads)
        self.index = self.pool.add(cache)

    def record(self, step: Step) -> None:
        cache, feed = self.pool.caches[self.index], step.feed(self.pool)
        given = {name: step.rows(value) for name, value in self.inputs.items()}
        given = {name: x.reshape(len(x), -1, self.head_dim) for name, x in given.items()}
        if self.rotation:
            where = feed.slots, step.positions, step.angles(self.rotation.rotary)
            neox = not self.rotation.interleaved
            step.program.add(cache.write_qkv, given["qkv"], *where, neox=neox, **self.norms)
            given["q"] = given["qkv"][:, : self.heads]
        elif not self.source:
            step.program.add(cache.write, given["k"], given["v"], feed.slots)
        out = step.rows(self.result).reshape(given["q"].shape)
        plan = feed.plan(step, cache, self.heads)
        step.program.add(cache.attend, given["q"], plan, **self.settings, out=out)
