"""Properties of quantised weights, experts and routing, on any sizes and beside guard pages."""

import os
import pickle

import numpy as np
import pytest
from grouped_cases import KINDS, check_product, random_tensor, values_of
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, F16, F32, Arena, normal, seeds, sizes, threads

import tecore
from tecore.reference import experts as reference
from tecore.reference.grouped import grouped_linear

teams = st.sampled_from([1, 2, 3, 9])
each_kind = pytest.mark.parametrize("kind", KINDS if os.environ.get("TECORE_STRESS") else ["Q4_K"])


@each_kind
@given(seeds, sizes(50), sizes(90), st.integers(1, 20), teams)
def test_gguf_in_sections_and_from_a_pickle(kind, seed, m, n, blocks, count):
    arena = Arena(seed)
    data = random_tensor(arena.rng, kind, n, blocks)
    weight, picked = values_of(data, kind), arena.rng.integers(n, size=3)
    x, out = arena.normal((m, weight.shape[1]), F32), arena.output((m, n), F32)
    with threads(count):
        layer = pickle.loads(pickle.dumps(tecore.GroupedLinear.from_gguf(arena.input(data), kind)))
        layer._weights.allow_any_order()
        layer(x, out=out)
        rows = layer.rows(arena.input(picked), out=arena.output((3, weight.shape[1]), F32))
    check_product(out, x, weight, kind=kind)
    np.testing.assert_allclose(rows, weight[picked], rtol=2**-22, atol=1e-44)
    arena.verify()


@pytest.mark.parametrize(("bits", "group", "scale_dtype"), [(4, 128, F16), (8, None, F32)], ids=str)
@given(seeds, sizes(50), sizes(90), sizes(1500), st.booleans(), teams)
def test_codes_in_any_order(bits, group, scale_dtype, seed, m, n, k, reordered, count):
    arena = Arena(seed)
    rng, k = arena.rng, -(-k // group) * group if group else k
    codes, size = rng.integers(0, 2**bits, (n, k), np.uint8), group or k
    scales = normal(rng, (n, k // size), scale_dtype, 0.01)
    zeros = rng.integers(0, 2**bits, scales.shape)
    weight = (codes - zeros.repeat(size, 1)) * scales.astype(np.float64).repeat(size, 1)
    order = rng.permutation(k) if reordered else None
    x, out = arena.normal((m, k), F32), arena.output((m, n), F32)
    with threads(count):
        parts = map(arena.input, (codes, scales, zeros))
        layer = tecore.GroupedLinear.from_codes(*parts, bits=bits, group_size=group, order=order)
        layer = pickle.loads(pickle.dumps(layer))
        layer._weights.allow_any_order()
        layer(x, out=out)
    # Codes and zero points are summed apart, so each sum may be as large as the range allows.
    reach = 2**bits * np.abs(scales.astype(np.float64)).repeat(size, 1)
    grouped_linear(x[:, order] if reordered else x, weight + reach, -reach, None).check(out)
    arena.verify()


@pytest.mark.parametrize("kinds", [("MXFP4", "Q4_0"), ("int8", "int8")], ids="-".join)
@given(seeds, sizes(140), st.integers(1, 6), st.integers(1, 3), sizes(4), sizes(4), teams)
def test_quantised_experts_give_each_token_what_it_gets_alone(
    kinds, seed, tokens, count, k, hidden, width, team
):
    """Alone, a token is held to float64 in test_experts.py."""
    arena = Arena(seed)
    rng, odd = arena.rng, (kinds[0] == "int8") * (seed % 32)
    hidden, width = 32 * hidden - odd, 32 * width - odd

    def layer(kind, n, depth):
        if kind == "int8":
            return tecore.QuantLinear(normal(rng, (n, depth), F32), backend="te")
        return tecore.GroupedLinear.from_gguf(random_tensor(rng, kind, n, depth // 32), kind)

    layers = layer(kinds[0], count * 2 * width, hidden), layer(kinds[1], count * hidden, width)
    act = "gelu_tanh" if kinds[0] == "int8" else "swigluoai"
    experts, x = (
        tecore.Experts.from_layers(*layers, count, act=act),
        normal(rng, (tokens, hidden), F32),
    )
    weights, ids = (
        rng.random((tokens, k), F32),
        rng.integers(count, size=(tokens, k), dtype=np.int32),
    )
    with threads(team):
        out = experts(*map(arena.input, (x, weights, ids)), out=arena.output(x.shape, F32))
    arena.verify()
    assert np.isfinite(out).all()
    for at in rng.integers(tokens, size=4):
        row = slice(at, at + 1)
        np.testing.assert_array_equal(experts(x[row], weights[row], ids[row]), out[row])


@given(seeds, sizes(200), sizes(300), st.booleans(), st.booleans(), teams)
def test_routing_in_any_layout(seed, tokens, count, sigmoid, renormalize, team):
    arena = Arena(seed)
    logits, k = arena.normal((tokens, count), BF16, 6), int(arena.rng.integers(count)) % 40 + 1
    out = arena.output((tokens, k), F32), arena.output((tokens, k), np.int32)
    with threads(team):
        tecore.route(logits, k, "sigmoid" if sigmoid else "softmax", renormalize, out=out)
    reference.check_routing(logits, sigmoid, renormalize, *out)
    arena.verify()
