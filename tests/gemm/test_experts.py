"""Mixtures of experts and their routing, against float64."""

import pickle

import numpy as np
import pytest
from grouped_cases import random_tensor, values_of
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, F32, Arena, normal, seeds, sizes, threads

import tecore
from tecore.api import mixing
from tecore.api.vllm.moe import cpu_fused_moe, prepack_moe_weight
from tecore.reference import experts as reference


def weights_of(rng, count, hidden, width, dtype):
    shapes = (count, 2 * width, hidden), (count, hidden, width)
    matrices = [normal(rng, shape, dtype, shape[2] ** -0.5) for shape in shapes]
    return *matrices, *(normal(rng, shape[:2], dtype, 0.3) for shape in shapes)


def routing_of(rng, tokens, count, k):
    return rng.random((tokens, k), F32), rng.integers(count, size=(tokens, k), dtype=np.int32)


def assert_near(got, wanted, share):
    errors = np.linalg.norm(got.astype(np.float64) - wanted, axis=-1)
    assert (errors <= share * np.linalg.norm(wanted, axis=-1)).all(), errors.max()


@given(
    seeds, sizes(130), st.integers(1, 9), st.integers(1, 4), sizes(70), sizes(70), st.integers(1, 7)
)
def test_any_sizes_and_routing(seed, tokens, count, k, hidden, width, team):
    arena = Arena(seed)
    w13, w2, *biases = weights_of(arena.rng, count, hidden + 8, width, F32)
    x, out = arena.normal((tokens, hidden + 8), F32), arena.output((tokens, hidden + 8), F32)
    weights, ids = routing_of(arena.rng, tokens, count, k)
    with threads(team):
        tecore.Experts(w13, w2, *biases)(x, arena.input(weights), arena.input(ids), out=out)
    assert_near(out, reference.mixture(x, w13, w2, biases, weights, ids, "silu"), 1e-5)
    arena.verify()


def test_a_token_has_the_same_bits_in_any_batch_and_in_parts(rng, monkeypatch):
    experts, x = tecore.Experts(*weights_of(rng, 5, 72, 40, F32)), normal(rng, (300, 72), F32)
    weights, ids = routing_of(rng, 300, 5, 2)
    ids[:, 0] = 3  # one expert takes every token
    with threads(3):
        whole = experts(x, weights, ids)
    np.testing.assert_array_equal(experts(x[7:8], weights[7:8], ids[7:8]), whole[7:8])
    monkeypatch.setattr(mixing, "SCRATCH_BYTES", 50_000)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(experts))(x, weights, ids, out=x), whole
    )


def test_only_chosen_experts_are_read(rng):
    w13, w2, _, _ = weights_of(rng, 4, 24, 10, F32)
    w13[[0, 2]], w2[[0, 2]] = np.nan, np.nan
    x, ids = normal(rng, (3, 24), F32), np.array([[1, 3]] * 3, np.int32)
    wanted = reference.mixture(x, w13, w2, (None, None), np.ones((3, 2)), ids, "silu")
    assert_near(tecore.Experts(w13, w2)(x, None, ids), wanted, 1e-5)


def test_int8_weights(rng):
    w13, w2, *biases = weights_of(rng, 3, 64, 50, F32)
    x, routing = normal(rng, (40, 64), F32), routing_of(rng, 40, 3, 2)
    got = tecore.Experts(w13, w2, *biases, act="gelu_tanh", quantize="int8")(x, *routing)
    assert_near(got, reference.mixture(x, w13, w2, biases, *routing, "gelu_tanh"), 0.04)


def test_gguf_weights_of_two_types(rng):
    count, hidden, width = 3, 96, 64
    stored = [
        (random_tensor(rng, "MXFP4", count * 2 * width, hidden // 32), "MXFP4"),
        (random_tensor(rng, "Q4_0", count * hidden, width // 32), "Q4_0"),
    ]
    w13, w2 = (
        values_of(*each).reshape(count, -1, n)
        for each, n in zip(stored, (hidden, width), strict=True)
    )
    layers = [tecore.GroupedLinear.from_gguf(*each) for each in stored]
    experts = tecore.Experts.from_layers(*layers, count, act="swigluoai")
    assert experts.nbytes == sum(layer.nbytes for layer in layers)
    x, routing = normal(rng, (70, hidden), F32, 10), routing_of(rng, 70, count, 2)
    assert_near(
        experts(x, *routing),
        reference.mixture(x, w13, w2, (None, None), *routing, "swigluoai"),
        0.05,
    )


def test_squared_relu_has_no_gate(rng):
    w13, w2, b13, b2 = weights_of(rng, 3, 24, 11, F32)
    up, biases = w13[:, :11], (b13[:, :11], b2)
    x, routing = normal(rng, (40, 24), F32), routing_of(rng, 40, 3, 2)
    got = tecore.Experts(up, w2, *biases, act="relu2")(x, *routing)
    assert_near(got, reference.mixture(x, up, w2, biases, *routing, "relu2"), 1e-5)


def test_a_gate_of_another_kind_than_the_up(rng):
    w13, w2, _, _ = weights_of(rng, 3, 32, 11, F32)
    gate = random_tensor(rng, "MXFP4", 33, 1)
    w13[:, ::2] = values_of(gate, "MXFP4").reshape(3, 11, 32)
    up, down = (tecore.Linear(each.reshape(-1, each.shape[2])) for each in (w13[:, 1::2], w2))
    gate = tecore.GroupedLinear.from_gguf(gate, "MXFP4")
    experts = tecore.Experts.from_layers(up, down, 3, act="swigluoai", gate=gate)
    x, routing = normal(rng, (40, 32), F32, 5), routing_of(rng, 40, 3, 2)
    wanted = reference.mixture(x, w13, w2, (None, None), *routing, "swigluoai")
    assert_near(pickle.loads(pickle.dumps(experts))(x, *routing), wanted, 0.05)
    with pytest.raises(ValueError, match="wanted 32 -> 33, as up is"):
        tecore.Experts.from_layers(up, down, 3, gate=down)


def test_threads_share_one_tokens_sum(rng):
    results, weights = normal(rng, (8, 5003), F32), rng.random((1, 8), F32)
    outs = np.empty((2, 1, 5003), F32)
    for out, team in zip(outs, (1, 7), strict=True):
        with threads(team):
            mixing._COMBINE[out.dtype](out, results, weights, None)
    reference.combined(results, weights, F32).check(outs[1])
    np.testing.assert_array_equal(*outs)


@pytest.mark.parametrize("dtype", [BF16], ids=str)
@pytest.mark.parametrize(("tokens", "skip"), [(1, False), (77, False), (5, True), (0, False)])
def test_with_the_signatures_of_vllm(dtype, tokens, skip, rng):
    w13, w2, *biases = weights_of(rng, 3, 96, 160, dtype)
    packed = [np.empty_like(w13), np.empty_like(w2)]
    for weight, room in zip((w13, w2), packed, strict=True):
        prepack_moe_weight(weight, room, "vec")
    x, (weights, ids) = normal(rng, (tokens, 96), dtype), routing_of(rng, tokens, 3, 2)
    out = np.empty_like(x)
    cpu_fused_moe(out, x, *packed, *biases, weights, ids, skip, "gelu", "vec")
    used = np.ones_like(weights) if skip else weights
    assert_near(out, reference.mixture(x, w13, w2, biases, used, ids, "gelu"), 0.005)


def test_torch_tensors_whole_and_in_parts(rng, monkeypatch):
    torch = pytest.importorskip("torch")
    given = weights_of(rng, 3, 16, 8, F32)
    x, routing = normal(rng, (9, 16), F32), routing_of(rng, 9, 3, 2)
    wanted = tecore.Experts(*given)(x, *routing)
    experts = tecore.Experts(*(torch.nn.Parameter(torch.tensor(each)) for each in given))
    x, weights, ids = map(torch.tensor, (x, *routing))
    for scratch in mixing.SCRATCH_BYTES, 600:
        monkeypatch.setattr(mixing, "SCRATCH_BYTES", scratch)
        room = torch.zeros(10, 16)
        with pytest.raises(ValueError, match="out overlaps x"):
            experts(room[1:], weights, ids, out=room[:9])
        with pytest.raises(ValueError, match=r"topk_ids\[8, 0\] is 3"):
            experts(x, weights, ids.index_fill(0, torch.tensor(8), 3), out=room[:9])
        assert not room.any() and not room._version
        np.testing.assert_array_equal(experts(x, weights, ids, out=room[:9]), wanted)
        assert room._version  # so autograd knows that it changed


@pytest.mark.parametrize("scratch", [1 << 20, 300])
def test_bad_calls_write_nothing(scratch, rng, monkeypatch):
    monkeypatch.setattr(mixing, "SCRATCH_BYTES", scratch)
    w13, w2, _, _ = weights_of(rng, 3, 16, 8, F32)
    experts, x, out = tecore.Experts(w13, w2), np.ones((4, 16), F32), np.zeros((4, 16), F32)
    weights, ids = routing_of(rng, 4, 3, 2)
    for arguments, message in [
        ((x, weights, ids + 3), r"topk_ids\[0, 0\] is [345]; wanted 0 to 2"),
        ((x, weights, ids - 3), r"topk_ids\[0, 0\] is -"),
        ((x, weights, ids[:3]), "topk_ids has shape"),
        ((x, weights[:, :1], ids), "topk_weights has shape"),
        ((x, weights, ids.astype(np.int64)), "topk_ids has dtype int64"),
        ((x[:, :8], weights, ids), "x has shape"),
        ((out[::-1], weights, ids), "out overlaps x"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            experts(*arguments, out=out)
    with pytest.raises(ValueError, match="topk_ids holds 5"):
        experts._run(out, x, weights, ids * 0 + 5, np.empty((8, 16), F32), np.empty((8, 16), F32))
    assert not out.any()
    with pytest.raises(ValueError, match=r"w2 has shape \(3, 16, 4\); wanted \(3, 16, 8\)"):
        tecore.Experts(w13, w2[..., :4])
    with pytest.raises(ValueError, match="act is 'relu'"):
        tecore.Experts(w13, w2, act="relu")


@pytest.mark.parametrize("dtype", [BF16], ids=str)
@given(seeds, sizes(300), st.booleans(), st.booleans(), st.sampled_from([0, -120, 60]))
def test_routing(dtype, seed, count, sigmoid, renormalize, shift):
    rng = np.random.default_rng(seed)
    logits = (np.rint(normal(rng, (2, 9, count), F32, 8)) / 2 + shift).astype(dtype)  # many ties
    k, scoring = int(rng.integers(1, min(count, 9) + 1)), "sigmoid" if sigmoid else "softmax"
    reference.check_routing(
        logits, sigmoid, renormalize, *tecore.route(logits, k, scoring, renormalize)
    )


def test_routing_ranks_nan_last():
    logits = np.array([[np.nan, -np.inf, 1, np.nan, 1], [np.nan] * 5], BF16)
    assert tecore.route(logits, 4)[1].tolist() == [[2, 4, 1, 0], [0, 1, 2, 3]]
    with pytest.raises(ValueError, match="k is 6; wanted 1 to 5"):
        tecore.route(logits, 6)


@given(seeds, st.integers(1, 8), st.integers(2, 40), st.booleans(), st.booleans())
def test_routing_with_a_bias_groups_and_scales(seed, groups, size, sigmoid, renormalize):
    rng = np.random.default_rng(seed)
    count, top = groups * size, int(rng.integers(1, groups + 1))
    logits, k = normal(rng, (2, 5, count), F32, 2), int(rng.integers(1, top * size + 1))
    rule = {"groups": groups, "top_groups": top, "group_best": int(rng.integers(1, 3))}
    rule |= {"scale": 2.5, "eps": float(rng.choice([0, 0.01]))}
    rule |= {name: normal(rng, (count,), F32) for name in ("bias", "expert_scales")[: seed % 3]}
    found = tecore.route(logits, k, "sigmoid" if sigmoid else "softmax", renormalize, **rule)
    reference.check_routing_by_score(
        *found, logits=logits, sigmoid=sigmoid, renormalize=renormalize, **rule
    )


def test_routing_as_deepseek_v3_does(rng):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

    router = DeepseekV3TopkRouter(transformers.DeepseekV3Config(hidden_size=256))
    logits, bias = normal(rng, (50, 256), F32), normal(rng, (256,), F32, 0.2) - 1
    router.weight.data, router.e_score_correction_bias = torch.eye(256), torch.tensor(bias)
    _, weights, ids = (each.detach().numpy() for each in router(torch.tensor(logits)))
    rule = {"groups": 8, "top_groups": 4, "group_best": 2, "scale": 2.5}
    tables = np.zeros((2, 50, 256))
    np.put_along_axis(tables[0], ids, weights, 1)
    weights, ids = tecore.route(logits, 8, "sigmoid", bias=bias, **rule)
    np.put_along_axis(tables[1], ids, weights, 1)
    np.testing.assert_allclose(*tables, rtol=1e-5)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"groups": 5}, "groups is 5; wanted a divisor of the 12"),
        ({"groups": 0}, "groups is 0"),
        ({"groups": 6}, "top_groups is 1; wanted 2 to 6"),
        ({"groups": 2, "top_groups": 3}, "top_groups is 3; wanted 1 to 2"),
        ({"groups": 12, "top_groups": 3, "group_best": 2}, "group_best is 2; wanted 1 to 1"),
        ({"bias": np.zeros(11, F32)}, "bias has length 11"),
    ],
)
def test_bad_routing_rules_are_named(rule, message):
    with pytest.raises(ValueError, match=message):
        tecore.route(np.zeros((1, 12), F32), 3, **rule)
