"""Arrays in awkward places, and other helpers that the op tests share. It never imports torch."""

import contextlib
import ctypes
import math
import mmap

import numpy as np
import pytest
from hypothesis import note
from hypothesis import strategies as st

import tecore
from tecore import ops, reference
from tecore.runtime.arrays import NUMPY_DTYPES

F32, BF16, F16 = (reference.FLOAT_DTYPES[name] for name in ("float32", "bfloat16", "float16"))
each_dtype = pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)

seeds = st.integers(0, 2**32 - 1)
leading_shapes = st.lists(st.integers(1, 5), min_size=1, max_size=3).map(tuple)

POISON = 0xFF  # in every byte, this is NaN in all three float types
DIRECT_LAYOUTS = ("dense", "shifted", "padded")  # the last stride is 1
LAYOUTS = (*DIRECT_LAYOUTS, "stepped", "backwards", "mirrored", "transposed", "odd address")

_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def sizes(limit):
    """Sizes up to `limit`, with many next to a power of two, where tiles and blocks end."""
    edges = [n + d for n in (2**i for i in range(2, 16)) for d in (-1, 0, 1) if n + d <= limit]
    return st.integers(1, limit) | st.sampled_from(edges)


def normal(rng, shape, dtype, spread=1.0):
    return (rng.standard_normal(shape, np.float32) * np.float32(spread)).astype(dtype)


def int8s(rng, shape):
    return rng.integers(-128, 128, shape, np.int8)


def poisoned(shape, dtype):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = POISON
    return array


def every_pattern(dtype):
    """All 65536 values of a 16-bit float type."""
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def rope_table(positions, rot_dim, dtype):
    angle = np.outer(np.arange(positions), 10000.0 ** -np.linspace(0, 1, rot_dim // 2, False))
    return np.concatenate([np.cos(angle), np.sin(angle)], axis=1).astype(dtype)


@contextlib.contextmanager
def threads(count):
    before = tecore.get_num_threads()
    tecore.set_num_threads(count)
    try:
        yield
    finally:
        tecore.set_num_threads(before)


def guarded_bytes(size):
    """Poisoned pages that hold at least `size` bytes, between two pages that fault on any use."""
    page = mmap.PAGESIZE
    inner = max(1, -(-size // page)) * page
    whole = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for offset in (0, page + inner):
        if _mprotect(whole.ctypes.data + offset, page, 0):
            raise OSError(ctypes.get_errno(), "mprotect failed")
    usable = whole[page : page + inner]
    usable[:] = POISON
    return usable


def guarded_zeros(shape, dtype, weights=False):
    """As `arrays.aligned_zeros`, but less than a cache line before a page that faults."""
    dtype = NUMPY_DTYPES[dtype]
    size = math.prod(shape) * dtype.itemsize
    memory = guarded_bytes(size)
    array = memory[(len(memory) - size) // 64 * 64 :][:size]
    array[:] = 0
    return array.view(dtype).reshape(shape)


class Arena:
    """Places each array against an unreadable page, in a random layout with NaN in its gaps.

    A stray access then faults, brings NaN into the result, or is found by `verify`.
    """

    def __init__(self, seed=0, layouts=LAYOUTS):
        self.rng = np.random.default_rng(seed)
        self.layouts = layouts
        self._placed = []

    def input(self, values, layout=None):
        """A read-only copy of `values`, which must stay as it is. None passes through."""
        if values is None:
            return None
        view = self._place(np.asarray(values), layout, written=False)
        view.flags.writeable = False
        return view

    def inout(self, values, layout=None):
        return self._place(np.asarray(values), layout, written=True)

    def output(self, shape, dtype, layout=None):
        return self.inout(poisoned(shape, dtype), layout)

    def normal(self, shape, dtype, spread=1.0):
        return self.input(normal(self.rng, shape, dtype, spread))

    def verify(self):
        """Assert that nothing changed but the elements of the outputs."""
        for memory, before, view, written in self._placed:
            result = view.copy()
            if written is not None:
                view[...] = written
            assert np.array_equal(memory, before), f"stray write at {view.dtype}{list(view.shape)}"
            if written is not None:
                view[...] = result

    def _place(self, values, layout, written):
        layout = layout or self._pick_layout()
        item = values.itemsize
        strides = self._strides(values.shape, layout)
        reach = [max(n - 1, 0) * s * item for n, s in zip(values.shape, strides, strict=True)]
        span = sum(map(abs, reach)) + item
        gap = {"shifted": int(self.rng.integers(1, 16)) * item, "odd address": 1}.get(layout, 0)
        memory = guarded_bytes(span + gap)
        lowest = gap if self.rng.random() < 0.3 else len(memory) - span - gap
        first = lowest - sum(r for r in reach if r < 0)
        view = np.ndarray(values.shape, values.dtype, memory, first, [s * item for s in strides])
        view[...] = values
        self._placed.append((memory, memory.copy(), view, values.copy() if written else None))
        with contextlib.suppress(Exception):  # outside a property there is nowhere to note it
            note(f"{values.dtype}{list(values.shape)}: {layout}, strides {strides}")
        return view

    def _pick_layout(self):
        # Favour the layouts that reach a kernel without a copy.
        weights = np.array([5.0 if name in DIRECT_LAYOUTS else 1.0 for name in self.layouts])
        return str(self.rng.choice(self.layouts, p=weights / weights.sum()))

    def _strides(self, shape, layout):
        axes = range(len(shape)) if layout == "transposed" else reversed(range(len(shape)))
        strides, step = [0] * len(shape), 2 if layout == "stepped" else 1
        for axis in axes:
            strides[axis] = step
            step *= max(shape[axis], 1)
            if layout == "padded":  # on every axis, so that no two of them collapse into one
                step += int(self.rng.integers(1, 20))
        if layout in ("backwards", "mirrored"):
            strides[0 if layout == "backwards" else -1] *= -1
        return strides


class PagedBatch:
    """Requests of (queries, keys) in a paged cache, with NaN wherever attention must not look.

    Pages are shuffled, unused table entries are junk, and the first `shared` blocks of all the
    requests that are long enough are the same blocks. With a window, NaN lies behind it.
    """

    def __init__(self, arena, requests, heads, dim, dtype, block=16, *, shared=0, window=None):
        rng = arena.rng
        self.arena, self.dtype, self.window = arena, dtype, window
        self.heads, self.kv_heads, self.dim = *heads, dim
        self.starts = np.cumsum([0, *(queries for queries, _ in requests)]).astype(np.int32)
        self.lengths = np.array([keys for _, keys in requests], np.int32)
        self.query = normal(rng, (self.starts[-1], self.heads, dim), dtype)

        counts = -(-self.lengths // block)
        blocks = int(counts.sum()) + shared + 1
        free = iter(rng.permutation(blocks))
        common = [next(free) for _ in range(shared)]
        junk = np.array([-1, blocks, 2**31 - 1, -(2**31), 0], np.int32)
        self.table = rng.choice(junk, (len(requests), counts.max(initial=0) + 1))
        self.slots, visible = [], np.zeros(blocks * block, bool)
        for row, (queries, keys), count in zip(self.table, requests, counts, strict=True):
            prefix = common if keys >= shared * block else []
            row[:count] = prefix + [next(free) for _ in range(count - len(prefix))]
            position = np.arange(keys)
            self.slots.append(row[position // block].astype(np.int64) * block + position % block)
            oldest = 0 if window is None else max(0, keys - queries - window + 1)
            # Whole blocks behind the window are an engine's to free, so they may hold anything.
            visible[self.slots[-1][oldest // block * block :]] = True
            row[: oldest // block] = rng.choice(junk, oldest // block)

        self.key, self.value = normal(rng, (2, blocks * block, self.kv_heads, dim), dtype)
        self.written = rng.permutation(np.flatnonzero(visible))
        self.cache_shape = (blocks, self.kv_heads, block, dim)

    def caches(self, fill=np.nan):
        """Key and value caches written through `tecore.ops`, apart or as halves of one array."""
        arena = self.arena
        blocks, kv_heads, block, dim = self.cache_shape
        layout = str(arena.rng.choice(["dense", "shifted"]))
        if arena.rng.random() < 0.5:
            empty = np.full(self.cache_shape, fill, self.dtype)
            caches = arena.inout(empty, layout), arena.inout(empty, layout)
        else:
            both = arena.inout(np.full((blocks, kv_heads, 2, block, dim), fill, self.dtype), layout)
            caches = both[:, :, 0], both[:, :, 1]
        key, value, slots = map(arena.input, self.tokens())
        ops.cpu_attn_reshape_and_cache(key, value, *caches, slots, "auto")
        return caches

    def tokens(self):
        """The keys, values and slots to write."""
        return self.key[self.written], self.value[self.written], self.written

    def plan(self, causal=True, split=True):
        each = None if isinstance(causal, bool) else np.array(causal, np.int32)
        return ops.get_scheduler_metadata(
            len(self.lengths), self.heads, self.kv_heads, self.dim, self.arena.input(self.lengths),
            self.dtype, self.arena.input(self.starts), causal is True, self.window or -1, "auto",
            split, self.arena.input(each),
        )  # fmt: skip

    def attend(self, caches, plan, *, causal=True, scale=None, softcap=0.0, **per_head):
        """Run `tecore.ops`; `causal` is one flag, or a list of one for each request."""
        put = self.arena.input
        each = None if isinstance(causal, bool) else np.array(causal, np.int32)
        out = self.arena.output(self.query.shape, self.dtype)
        ops.cpu_attention_with_kv_cache(
            put(self.query), *caches, out, put(self.starts), put(self.lengths),
            self.dim**-0.5 if scale is None else scale, causal is True,
            put(per_head.get("alibi_slopes")), self.window or -1, put(self.table), softcap, plan,
            put(per_head.get("sinks")), put(each),
        )  # fmt: skip
        return out

    def check(self, out, *, causal=True, **features):
        assert out.shape == self.query.shape
        for i, slots in enumerate(self.slots):
            rows = slice(self.starts[i], self.starts[i + 1])
            reference.attention(
                self.query[rows], self.key[slots], self.value[slots], window=self.window,
                causal=causal if isinstance(causal, bool) else bool(causal[i]), **features,
            ).check(out[rows], f"request {i}")  # fmt: skip

    def run(self, *, split=True, **features):
        """Write, plan, attend and check."""
        plan = self.plan(features.get("causal", True), split)
        out = self.attend(self.caches(), plan, **features)
        self.check(out, **features)
        self.arena.verify()
        return out
