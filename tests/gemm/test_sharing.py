"""Many threads share a product by rows, by columns and, where that is allowed, by sections of K."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import BF16, F32, Arena, normal, seeds, threads

import tecore

LAYERS = {
    "float32": lambda weight, bias: tecore.Linear(weight, bias, backend="te"),
    "bfloat16": lambda weight, _: tecore.Linear(weight.astype(BF16), backend="te"),
    "int8": lambda weight, bias: tecore.QuantLinear(weight, bias=bias, backend="te"),
    "int4": lambda weight, bias: tecore.GroupedLinear(weight, bias, bits=4),
}


@pytest.mark.parametrize("kind", LAYERS)
@given(
    seed=seeds,
    rows=st.integers(1, 4) | st.integers(1, 70),
    n=st.integers(1, 200),
    chunks=st.integers(1, 200),
    count=st.sampled_from([8, 11, 24]),
)
@example(seed=0, rows=1, n=100, chunks=199, count=24)
@example(seed=0, rows=32, n=3, chunks=2200, count=8)  # more than one block of rows
@example(seed=0, rows=19, n=70, chunks=101, count=24)
def test_any_grid_gives_the_sums_of_one_thread(kind, seed, rows, n, chunks, count):
    """Other tests hold one thread's sums to float64. Only float32's rounding may differ here."""
    arena = Arena(seed)
    k = 32 * chunks - (kind != "int4") * (seed % 32)
    weight = normal(arena.rng, (n, k), F32)
    layer = LAYERS[kind](weight, normal(arena.rng, n, F32))._fused()
    x = arena.normal((rows, k), F32)
    with threads(1):
        alone = layer(x)
    with threads(count):
        np.testing.assert_array_equal(layer(x), alone)
        layer._weights.allow_any_order()
        shared = layer(x, out=arena.output((rows, n), F32))
        np.testing.assert_array_equal(layer(x), shared)
    arena.verify()
    size = np.abs(x) @ np.abs(weight).T + 1
    assert (np.abs(shared - alone) <= 2.0**-20 * size * (kind != "int8")).all()
    if seed == 0 and (rows, n) == (1, 100) and kind != "int8":
        assert (shared != alone).any(), "K was not cut"
