"""GroupedLinear against the `gguf` package and float64."""

import hashlib
import os
import pickle
import zlib

import ml_dtypes
import numpy as np
import pytest
import tvm
from grouped_cases import KINDS, block_of, check_product, random_tensor, values_of
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, F16, F32, Arena, normal, seeds, sizes, threads
from tvm import te, tirx

import tecore
from tecore import GroupedLinear
from tecore.catalog.grouped_product import Blocking, grouped_product
from tecore.formats.gguf_types import GGUF_TYPES
from tecore.formats.weights import coded
from tecore.reference.grouped import grouped_linear

each_kind = pytest.mark.parametrize("kind", KINDS)
# Between them, these take every path through the product. Each costs seconds to compile.
_UNLIKE = "Q4_0 Q5_1 Q8_0 IQ4_NL MXFP4 NVFP4 Q2_K Q3_K Q4_K Q6_K IQ1_M IQ2_XS IQ3_S".split()
each_product = pytest.mark.parametrize(
    "kind", KINDS if os.environ.get("TECORE_TEST_ALL") else _UNLIKE
)


@each_kind
def test_weights_are_exactly_as_stored(kind, rng):
    data = random_tensor(rng, kind, 83, 2560 // block_of(kind)[0])
    layer = pickle.loads(pickle.dumps(GroupedLinear.from_gguf(data, kind)))
    weight = values_of(data, kind)
    np.testing.assert_allclose(layer.rows(np.arange(83)), weight, rtol=2**-22, atol=1e-44)


@each_product
def test_gguf_types(kind, rng):
    blocks = 1280 // block_of(kind)[0] + 1  # more than one block along K
    data, bias = random_tensor(rng, kind, 83, blocks), normal(rng, 83, F32)
    layer, weight = GroupedLinear.from_gguf(data, kind, bias), values_of(data, kind)
    x = normal(rng, (53, weight.shape[1]), F32)
    whole = layer(x)
    check_product(whole, x, weight, bias, kind)
    # Every shape of tile, unpacking in registers or beforehand, gives a row the same bits.
    for rows in *range(1, 14), 26, 41:
        np.testing.assert_array_equal(layer(x[:rows]), whole[:rows])
    np.testing.assert_allclose(layer.rows([82, 5]), weight[[82, 5]], rtol=2**-22, atol=1e-44)
    assert zlib.crc32(stored_rows(kind)) == STORED_ROWS[kind]


# What pickles of version 1 hold, on every target.
STORED_ROWS = {
    "Q4_0": 0xEC83DC60,
    "Q4_1": 0xFE5F98C4,
    "Q5_0": 0x85D30312,
    "Q5_1": 0x5689DA68,
    "Q8_0": 0xEAD74355,
    "Q1_0": 0xDE8E17ED,
    "Q2_0": 0x6BEE46F8,
    "IQ4_NL": 0x6A18DB9A,
    "MXFP4": 0x158F28A1,
    "NVFP4": 0x61067E45,
    "Q2_K": 0x2CABA5EE,
    "Q3_K": 0x06E076FF,
    "Q4_K": 0x1ED7257F,
    "Q5_K": 0xAFB7B105,
    "Q6_K": 0x2BCAF310,
    "TQ1_0": 0x7A75E0F8,
    "TQ2_0": 0x85E515A7,
    "IQ1_S": 0x0EA5A699,
    "IQ1_M": 0x3F58DE86,
    "IQ2_XXS": 0xFFEC359F,
    "IQ2_XS": 0x34F93395,
    "IQ2_S": 0xED572993,
    "IQ3_XXS": 0x974F834B,
    "IQ3_S": 0xCE04A7A1,
    "IQ4_XS": 0x42AD99D1,
}


def stored_rows(kind):
    noise = hashlib.shake_128(kind.encode()).digest(6 * block_of(kind)[1])
    data = np.frombuffer(noise, np.uint8).reshape(3, -1) & 0xBB  # so that every scale is finite
    return GroupedLinear.from_gguf(data, kind).__getstate__()["rows"].tobytes()


@each_kind
def test_the_stored_rows_do_not_change(kind):
    assert zlib.crc32(stored_rows(kind)) == STORED_ROWS[kind]


@each_product
@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
def test_extreme_codes_do_not_saturate(kind, fill, rng):
    data = random_tensor(rng, kind, 16, 2, fill)
    weight = values_of(data, kind)
    x = np.ones((40, weight.shape[1]), F32)
    x[1::2] = -1  # which become -127, and the others 127
    x[2:4, np.arange(x.shape[1]) % 16 >= 12] = 0  # the most that IQ2 takes at 127 steps
    for rows in x[:4], x:
        check_product(GroupedLinear.from_gguf(data, kind)(rows), rows, weight, kind=kind)


@each_kind
def test_weights_take_little_more_than_their_file(kind, rng):
    data = random_tensor(rng, kind, 64, 1024 // block_of(kind)[0])
    allowed = 1.09 if kind.startswith(("IQ1", "IQ2", "IQ3")) else 1.04
    assert GroupedLinear.from_gguf(data, kind).nbytes <= allowed * data.nbytes


@pytest.mark.parametrize("form", GGUF_TYPES, ids=lambda form: form.name)
def test_a_scale_that_is_not_finite_is_refused(form, rng):
    data = random_tensor(rng, form.name, 5, 3)
    data[4, form.file_bytes : 2 * form.file_bytes] = 0xFF
    with pytest.raises(ValueError, match="scale of nan in row 4, block 1"):
        GroupedLinear.from_gguf(data, form.name)


def test_row_scales(rng):
    data, scales = random_tensor(rng, "NVFP4", 37, 21), normal(rng, 37, F32)
    layer = GroupedLinear.from_gguf(data, "NVFP4", bias := normal(rng, 37, F32), row_scales=scales)
    weight = values_of(data, "NVFP4") * scales[:, None]
    for rows in 2, 45:
        x = normal(rng, (rows, weight.shape[1]), F32)
        check_product(layer(x), x, weight, bias)
    np.testing.assert_allclose(layer.rows(np.arange(37)), weight, rtol=2**-22)


def test_codes_with_offsets(rng):
    codes, (scales, offsets) = rng.integers(0, 8, (21, 192)), normal(rng, (2, 21, 3), BF16)
    layer = GroupedLinear.from_codes(codes, scales, offsets=offsets, bits=3, group_size=64)
    scale, offset = (each.astype(np.float64).repeat(64, 1) for each in (scales, offsets))
    for rows in 3, 45:
        x = normal(rng, (rows, 192), F32)
        grouped_linear(x, codes * scale, offset).check(layer(x))
    np.testing.assert_allclose(layer.rows(np.arange(21)), codes * scale + offset, rtol=2**-23)


@pytest.mark.parametrize(("kind", "dtype"), [("Q4_0", F32), ("Q4_0", BF16), ("Q6_K", F16)], ids=str)
@given(seeds, sizes(70), sizes(150), st.integers(1, 3), st.integers(1, 5))
def test_any_shape_and_layout(kind, dtype, seed, m, n, blocks, count):
    arena = Arena(seed)
    data = random_tensor(arena.rng, kind, n, blocks)
    weight = values_of(data, kind)
    x, out = arena.normal((m, weight.shape[1]), dtype), arena.output((m, n), dtype)
    with threads(count):
        GroupedLinear.from_gguf(arena.input(data), kind)(x, out=out)
    check_product(out, x, weight, kind=kind)
    arena.verify()


@pytest.mark.large
def test_many_blocks_on_several_threads(rng):
    data = random_tensor(rng, "Q4_0", 2500, 140)
    layer, weight = GroupedLinear.from_gguf(data, "Q4_0"), values_of(data, "Q4_0")
    x = normal(rng, (601, weight.shape[1]), F32)
    with threads(3):
        whole = layer(x)
    check_product(whole[::40], x[::40], weight)
    for rows in 1, 12:
        np.testing.assert_array_equal(layer(x[:rows]), whole[:rows])


@pytest.mark.parametrize(
    ("bits", "group", "k", "scale_dtype", "has_zeros"),
    [(4, 128, 384, F16, True), (8, None, 77, F32, True), (8, 32, 96, BF16, False)],
    ids=str,
)
def test_from_codes(bits, group, k, scale_dtype, has_zeros, rng):
    n, size = 21, group or k
    codes = rng.integers(0, 2**bits, (n, k))
    scales = normal(rng, (n, k // size), scale_dtype, 0.01)
    zeros = rng.integers(0, 2**bits, scales.shape) if has_zeros else None
    centred = codes - (zeros.repeat(size, 1) if has_zeros else 2 ** (bits - 1))
    weight, order = centred * scales.astype(np.float64).repeat(size, 1), rng.permutation(k)
    for given_order, columns in (None, np.arange(k)), (order, order):
        layer = GroupedLinear.from_codes(
            codes, scales, zeros, bits=bits, group_size=group, order=given_order
        )
        for x in normal(rng, (3, k), F32), normal(rng, (45, k), F32):
            check_product(layer(x), x[:, columns], weight)
        np.testing.assert_allclose(layer.rows([[4, 20]])[0][:, columns], weight[[4, 20]], 2**-23)
    found = layer._codes()
    np.testing.assert_array_equal(found[0], codes)
    np.testing.assert_array_equal(found[1], scales.astype(F32))
    np.testing.assert_array_equal(found[2], zeros)


@pytest.mark.parametrize(
    ("bits", "group", "allowed"), [(4, 32, 0.079), (4, None, 0.11), (8, 32, 0.005)]
)
def test_the_quantiser(bits, group, allowed, rng):
    # Q4_0 and Q8_0 leave 0.086 and 0.0054 of normally distributed weights.
    weight = normal(rng, (48, 512), F32) * np.logspace(-12, 12, 48, dtype=F32)[:, None]
    weight[5], weight[6, :64] = 0, weight[6, 0]
    layer = GroupedLinear(weight, bits=bits, group_size=group)
    restored = layer.rows(np.arange(48)).astype(np.float64)
    errors = np.linalg.norm(restored - weight, axis=1) / (
        np.linalg.norm(weight.astype(float), axis=1) + 1e-99
    )
    assert not restored[5].any()
    assert np.delete(errors, 5).mean() < allowed
    assert layer.nbytes - 64 <= weight.size * (bits + 0.5) / 8
    x = normal(rng, (2, 512), F32)
    check_product(layer(x), x, restored)


def test_the_kernel_computes_its_te_definition(rng):
    """Here it is built as it stands, with no schedule and no intrinsic."""
    codes, scale = rng.integers(0, 64, (5, 32), np.uint8), normal(rng, (5, 2), F32)
    a, a_scale = rng.integers(-127, 128, (3, 32), np.int8), 2.0 ** rng.integers(-3, 3, (3, 1))
    a[:, 0] = 127  # so that it is quantised exactly
    size = Blocking(2, 1, 1, 1, 3, 5, 16, "int8", "uint8")
    tensors = grouped_product(coded(6, 16, "float32", False), 0, size, in_integers=False)

    def by_run(array):
        return array.reshape(len(array), 2, -1).swapaxes(0, 1)

    given = {
        "a": by_run(a),
        "plane0": by_run(codes << 4 | 5),
        "shift0": np.full(32, 4),
        "plane1": by_run(codes >> 4 | 8),
        "shift1": np.zeros(32),
        "scale": scale.T,
        "offset": -32 * scale.T,
        "a_sum": by_run(a).sum(-1),
        "a_scale": a_scale,
        "totals": np.zeros(15),
    }
    arguments = [
        tvm.runtime.tensor(given[t.name].astype(str(t.dtype)).reshape([*map(int, t.shape)]).copy())
        for t in tensors
    ]
    tirx.build(te.create_prim_func(tensors), "llvm")(*arguments)
    wanted = arguments[-1].numpy().reshape(3, 5)
    found = GroupedLinear.from_codes(codes, scale, bits=6, group_size=16)((a * a_scale).astype(F32))
    np.testing.assert_allclose(found, wanted, atol=1e-5 * np.abs(wanted).max())


def test_float8_from_a_file_is_an_fp8_layer(rng):
    data, scales = rng.integers(0, 127, (5, 128), np.uint8), normal(rng, 5, F32)
    layer = GroupedLinear.from_gguf(data, "F8_E4M3", row_scales=scales)
    weight = data.view(ml_dtypes.float8_e4m3fn).astype(np.float64) * scales[:, None]
    np.testing.assert_allclose(layer.rows(np.arange(5)), weight, rtol=2**-22)


def test_a_nan_or_infinity_stays_in_its_row(rng):
    data = random_tensor(rng, "Q4_0", 16, 2)
    layer, x = GroupedLinear.from_gguf(data, "Q4_0"), normal(rng, (4, 64), F32)
    clean = layer(x)
    x[0, 40], x[1, 3], x[2] = np.nan, np.inf, 0
    found = layer(x)
    assert not np.isfinite(found[:2]).any()
    assert not found[2].any()
    np.testing.assert_array_equal(found[3], clean[3])


def test_empty_shapes():
    for m, n, blocks in (0, 5, 1), (3, 0, 1), (3, 5, 0), (40, 5, 0):
        layer = GroupedLinear.from_gguf(
            np.zeros((n, 18 * blocks), np.uint8), "Q4_0", np.ones(n, F32)
        )
        np.testing.assert_array_equal(layer(np.ones((m, 32 * blocks), F32)), np.ones((m, n)))


BYTES, CODES, SCALES = (
    np.zeros((4, 36), np.uint8),
    np.zeros((4, 64), np.uint8),
    np.ones((4, 2), F16),
)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: GroupedLinear.from_gguf(BYTES[:, 1:], "Q4_0"), ValueError, "35 bytes.* 18"),
        (lambda: GroupedLinear.from_gguf(BYTES, "Q8_K"), ValueError, "'Q8_K' is not supported"),
        (lambda: GroupedLinear.from_gguf(BYTES.view(F16), "Q4_0"), TypeError, "wanted uint8"),
        (
            lambda: GroupedLinear.from_gguf(BYTES, "Q4_0", row_scales=SCALES),
            ValueError,
            "row_scales has shape",
        ),
        (
            lambda: GroupedLinear.from_gguf(BYTES, "Q4_0", row_scales=SCALES[:, 0] * np.inf),
            ValueError,
            r"row_scales\[0\] is inf",
        ),
        (
            lambda: GroupedLinear.from_codes(CODES, SCALES, offsets=SCALES * np.nan),
            ValueError,
            "offsets.* is nan",
        ),
        (
            lambda: GroupedLinear.from_codes(CODES, SCALES, CODES[:, :2], offsets=SCALES),
            ValueError,
            "at most one",
        ),
        (lambda: GroupedLinear(np.ones((4, 48), F32)), ValueError, "K is 48.*group size, 32"),
        (
            lambda: GroupedLinear(np.ones((4, 96), F32), group_size=48),
            ValueError,
            "group_size is 48",
        ),
        (lambda: GroupedLinear(np.ones((4, 32), F32), bits=3), ValueError, "bits is 3"),
        (
            lambda: GroupedLinear(np.full((4, 32), np.nan, BF16)),
            ValueError,
            r"weight\[0, 0\] is nan",
        ),
        (lambda: GroupedLinear(np.full((4, 32), -1e30, F32)), ValueError, "finite numbers below"),
        (lambda: GroupedLinear.from_codes(CODES + 16, SCALES), ValueError, "codes holds 16"),
        (lambda: GroupedLinear.from_codes(CODES, SCALES[:, :1]), ValueError, "scales has shape"),
        (lambda: GroupedLinear.from_codes(CODES, SCALES * np.inf), ValueError, "scales.* is inf"),
        (
            lambda: GroupedLinear.from_codes(CODES, SCALES, order=[0] * 64),
            ValueError,
            "permutation",
        ),
        (lambda: GroupedLinear.from_gguf(BYTES, "Q4_0")(np.ones(32, F32)), ValueError, "K, 64"),
        (
            lambda: GroupedLinear.from_gguf(BYTES, "Q4_0").rows([4]),
            ValueError,
            "is 4; wanted 0 to 3",
        ),
        (lambda: GroupedLinear.from_gguf(BYTES, "Q4_0").rows([-1]), ValueError, "is -1"),
        (lambda: tecore.QuantLinear(np.full((2, 8), np.nan, F32)), ValueError, "weight.* is nan"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
