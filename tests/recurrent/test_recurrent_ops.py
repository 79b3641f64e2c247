"""The convolution and the two recurrences, against float64."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import F32, guarded_zeros, normal, seeds, threads

import tecore
from tecore.bench import calls
from tecore.catalog import all_ops
from tecore.catalog.recurrent_ops import journal_parts, matrices_of, state_shape
from tecore.catalog.slots import JOURNAL_TOKENS, MIXED, Column, Tokens
from tecore.reference import recurrent as reference

RULES = "gated_delta_rule", "mamba2_scan"
SIZES = {"key_dim": 24, "value_dim": 40}  # a short tile of rows, and half a panel
WIDER = [("float32", 8, 8), ("bfloat16", 256, 80), ("float16", 64, 512), ("float32", 128, 128)]


def sample_of(op, requests, dtype="float32", **settings):
    record = all_ops()[op]
    spec = record.spec(dtype, **{**SIZES, **settings})
    own = {name: value for name, value in settings.items() if name in record.settings}
    own = {name: value for name, value in own.items() if name not in record.sizes}
    return spec, record.sample(spec, 0, requests=requests, **own)


def check(op, requests, dtype="float32", **settings):
    spec, sample = sample_of(op, requests, dtype, **settings)
    for name, value in sample.arguments.items():
        if isinstance(value, np.ndarray) and value.size and name not in sample.outputs:
            sample.arguments[name] = guarded_zeros(value.shape, value.dtype.name)
            sample.arguments[name][...] = value
    sample.verify(*calls.bind(spec, sample, "te").results())


@st.composite
def requests(draw):
    new, pending = draw(st.integers(0, 70)), draw(st.integers(0, JOURNAL_TOKENS))
    least = max(0, new + pending - JOURNAL_TOKENS)
    return Tokens(new, pending, draw(st.just(least) | st.integers(least, new + pending)))


batches = st.lists(requests(), min_size=1, max_size=4)


@pytest.mark.parametrize("op", RULES)
@given(batch=batches, key_heads=st.integers(1, 3), group=st.integers(1, 3), whole=st.booleans())
def test_any_batch_of_a_recurrence(op, batch, key_heads, group, whole):
    check(op, batch, value_heads=key_heads * group, key_heads=key_heads, whole=whole)


@pytest.mark.parametrize(("width", "gates"), [(4, ""), (3, "gated")])
@given(batch=batches, hidden=st.integers(1, 2500))
def test_any_batch_of_a_convolution(width, gates, batch, hidden):
    check("causal_conv", batch, width=width, gates=gates, hidden=hidden)


@pytest.mark.skipif(not os.environ.get("TECORE_TEST_ALL"), reason="each size is a kernel")
@pytest.mark.parametrize("op", RULES)
@pytest.mark.parametrize(("kind", "key_dim", "value_dim"), WIDER)
def test_other_sizes_and_dtypes(op, kind, key_dim, value_dim):
    check(op, MIXED, kind, key_dim=key_dim, value_dim=value_dim, value_heads=4, whole=True)


def walk(op, rows, constants, cuts):
    """One sequence in pieces, with 16 tokens or more left in its journal. Returns the results."""
    tokens, heads, value_dim = rows["value"].shape
    key_dim = rows["key"].shape[-1]
    states = np.zeros((1, *state_shape(heads, key_dim, value_dim)), F32)
    journals = np.full((2, sum(journal_parts(heads, heads, key_dim, value_dim))), np.nan, F32)
    out, pending = np.empty_like(rows["value"]), 0
    for turn, piece in enumerate(map(slice, [0, *cuts], [*cuts, tokens])):
        new = piece.stop - piece.start
        folded = max(0, (pending + new) // 16 - 1) * 16
        table = np.array([[0, 0, turn % 2, 1 - turn % 2, pending, folded]], np.int32)
        batch = {"starts": np.array([0, new], np.int32), "slots": table, "journals": journals}
        pieces = {name: each[piece] for name, each in rows.items()}
        getattr(tecore, op)(out[piece], **pieces, **constants, states=states, **batch)
        pending += new - folded
    return out


@pytest.mark.parametrize("op", RULES)
def test_extreme_decays_over_2000_tokens_however_they_are_cut(op, rng):
    """The last two heads leap between forgetting everything and nothing, and repeat their keys."""
    tokens, heads = 2000, 6
    rows = {name: normal(rng, (tokens, heads, 24), F32) for name in ("query", "key")}
    rows["key"][:, -1] = rows["key"][0, -1]
    rows["value"] = normal(rng, (tokens, heads, 40), F32)
    rows["a"] = np.full((tokens, heads), np.log(np.e - 1), F32)  # a step of 1
    rows["a"][:, -2:] = rng.choice([-9.2, 50, 1e4], (tokens, 2), p=[0.9, 0.08, 0.02])
    constants = {"rate": -np.array([1e-4, 0.01, 5, 50, 1, 1], F32), "bias": np.zeros(heads, F32)}
    if op == "gated_delta_rule":
        rows["b"] = normal(rng, (tokens, heads), F32, 6)
    else:
        constants["skip"] = np.zeros(heads, F32)
    outputs, _ = getattr(reference, op)(np.zeros((heads, 24, 40)), **rows, **constants)
    for cuts in [], range(1, tokens), np.sort(rng.choice(tokens, 90, replace=False)):
        out = walk(op, rows, constants, cuts)
        outputs.expected(F32).check(out)
        errors = np.linalg.norm(out - outputs.rows, axis=(0, 2))
        assert (errors <= 1e-4 * np.linalg.norm(outputs.rows, axis=(0, 2))).all()


def test_the_reference_is_transformers(rng):
    torch = pytest.importorskip("torch")
    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    query, key, value = (normal(rng, (20, 2, 8), F32) for _ in range(3))
    a, b, rate = normal(rng, (20, 2), F32), normal(rng, (20, 2), F32), -np.array([0.1, 2], F32)
    given = (
        torch.tensor(each)[None] for each in (query, key, value, rate * np.logaddexp(0, a + 1))
    )
    strengths = torch.tensor(b)[None].sigmoid()
    out, _ = qwen.torch_recurrent_gated_delta_rule(*given, strengths, use_qk_l2norm_in_kernel=True)
    outputs, _ = reference.gated_delta_rule(np.zeros((2, 8, 8)), query, key, value, a, b, rate, 1)
    np.testing.assert_allclose(outputs.rows, out[0], atol=1e-6)


@pytest.mark.parametrize("op", [*RULES, "causal_conv"])
def test_a_request_has_the_same_bits_alone_and_on_any_threads(op):
    def results(count):
        spec, sample = sample_of(op, MIXED, value_heads=6, key_heads=2, hidden=1500)
        with threads(count):
            return calls.bind(spec, sample, "te").results()

    for one, many in zip(results(1), results(5), strict=True):
        assert one.tobytes() == many.tobytes()
    arguments = dict(sample_of(op, MIXED, value_heads=6, key_heads=2, hidden=1500)[1].arguments)
    start, stop = arguments["starts"][3:5]
    for name in {"out", "x", "query", "key", "value", "a", "b"} & arguments.keys():
        arguments[name] = arguments[name][start:stop]
    arguments |= {"starts": np.array([0, stop - start], np.int32), "slots": arguments["slots"][3:4]}
    getattr(tecore, op)(**arguments)
    assert arguments["out"].tobytes() == results(2)[0][start:stop].tobytes()


@pytest.mark.parametrize("op", RULES)
@given(seed=seeds)
def test_a_nan_reaches_no_earlier_token_and_no_other_request(op, seed):
    _, sample = sample_of(op, MIXED, value_heads=2, key_heads=2)
    arguments = sample.arguments
    row = np.random.default_rng(seed).integers(len(arguments["out"]))
    arguments[["key", "value", "a"][seed % 3]][row] = np.nan
    with threads(1):
        getattr(tecore, op)(**arguments)
    stop = arguments["starts"][np.searchsorted(arguments["starts"], row, "right")]
    spoilt = np.flatnonzero(np.isnan(arguments["out"]).any(axis=(1, 2)))
    assert list(spoilt) == list(range(row, stop))


@pytest.mark.parametrize("op", [RULES[0], "causal_conv"])
@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("starts", 0, 1, "starts runs from 1 to 103"),
        ("starts", 2, 0, "starts falls after request 1"),
        ("slots", (0, Column.READ_STATE), 13, r"slots\[0\] names slot 13; states has 13"),
        ("slots", (1, Column.WRITE_JOURNAL), -1, r"slots\[1\] names slot -1; journals has 13"),
        ("slots", (0, Column.PENDING), 33, "33 pending tokens; wanted 0 to 32"),
        ("slots", (2, Column.FOLDED), 4, "folds 4 tokens; wanted 5 to 37"),
        ("slots", (1, Column.WRITE_JOURNAL), 1, "must write another"),
        ("slots", (0, Column.READ_STATE), 2, "uses slot 2 of states, which request 2 writes"),
        ("slots", (4, Column.WRITE_JOURNAL), 0, "slot 0 of journals, which request 0 writes"),
    ],
)
def test_a_bad_request_is_refused_before_any_write(op, name, index, value, message):
    _, sample = sample_of(op, MIXED, value_heads=2, hidden=64)
    arguments = sample.arguments
    arguments[name][index] = value
    before = [arguments[each].tobytes() for each in sample.outputs]
    with pytest.raises(ValueError, match=message):
        getattr(tecore, op)(**arguments)
    assert before == [arguments[each].tobytes() for each in sample.outputs]


def test_bad_arrays_are_refused():
    arguments = sample_of(RULES[0], MIXED, value_heads=4, key_heads=2)[1].arguments
    three = np.zeros((103, 3, 24), F32)
    for changes, message in [
        ({"journals": None}, "journals has 0"),
        ({"journals": arguments["journals"][:, 1:]}, "floats a slot"),
        ({"query": three, "key": three}, "4 heads; wanted a multiple of key's 3"),
        ({"key": arguments["key"][..., 1:]}, "key_dim is 23; wanted a multiple of 8"),
    ]:
        with pytest.raises(ValueError, match=message):
            tecore.gated_delta_rule(**arguments | changes)


def test_the_layout_of_a_state():
    states = np.arange(2 * 8 * 16).reshape(state_shape(1, 8, 24))
    assert matrices_of(states, 24)[0, 3, 17] == states[0, 1, 3, 1]
