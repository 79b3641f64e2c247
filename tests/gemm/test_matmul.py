"""Linear, QuantLinear and the handlers, on each backend that this machine has."""

import contextlib
import functools
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    DIRECT_LAYOUTS,
    F16,
    F32,
    Arena,
    each_dtype,
    int8s,
    leading_shapes,
    normal,
    seeds,
    sizes,
    threads,
)

import tecore
from tecore import ops, reference

each_backend = pytest.mark.parametrize("backend", ["te", "onednn"])
flags = st.booleans()

# (M, N, K). Register tiles are up to 8 rows by 64 columns, and K goes in steps of up to 8.
PARTIAL_TILES = [
    *((m, 67, 19) for m in range(1, 18)),
    *((1 + n % 9, n, 5) for n in range(1, 67)),
    *((1 + k % 9, 17, k) for k in range(1, 36)),
    *((1, n, 37) for n in (63, 64, 65, 127, 129, 257)),
]
# Cache blocks are 256 to 2048 along K, and up to about 250 rows.
PARTIAL_BLOCKS = [
    *((m, 19, k + d) for k in (256, 512, 1024, 2048) for m, d in ((1, 1), (5, -1), (9, 0), (9, 3))),
    *((m, 35, 21) for m in (31, 33, 95, 97, 121, 129, 193, 241, 257, 515)),
    (259, 19 if platform.machine() == "aarch64" else 70, 2051),  # over a panel; Arm's are narrow
]


@functools.cache
def onednn_has(dtype):
    """Whether a handler, which uses oneDNN wherever it can, does so for these weights."""
    weight = np.ones((16, 16), dtype)
    if dtype == np.int8:
        handler = ops.create_onednn_scaled_mm_handler(weight, np.ones(1, F32), F32, True, False, 1)
    else:
        handler = ops.create_onednn_mm_handler(weight, 1)
    with released(handler):
        return ops.handler_info(handler).backend == "onednn"


def need(backend, dtype):
    if backend == "onednn" and not onednn_has(dtype):
        pytest.skip(f"oneDNN has no usable {np.dtype(dtype)} matmul here")


@contextlib.contextmanager
def released(handler):
    try:
        yield handler
    finally:
        ops.release_dnnl_matmul_handler(handler)


def scales(rng, count):
    return rng.uniform(0.002, 0.02, count).astype(F32)


def run_linear(arena, leading, n, k, dtype, backend, biased=True):
    x, weight = arena.normal((*leading, k), dtype), arena.normal((n, k), dtype)
    bias = arena.normal(n, dtype) if biased else None
    layer = tecore.Linear(weight, bias, backend)
    out = arena.output((*leading, n), dtype)
    assert layer(x, out=out) is out
    reference.linear(x, weight, bias).check(out, f"{leading} x {k} x {n}")
    arena.verify()
    return layer


def run_quant_linear(arena, leading, n, k, dtype, backend, channels=True, bias_dtype=F32, **form):
    x, weight = arena.normal((*leading, k), dtype), arena.input(int8s(arena.rng, (n, k)))
    scale = arena.input(scales(arena.rng, n if channels else 1))
    bias = None if bias_dtype is None else arena.normal(n, bias_dtype)
    layer = tecore.QuantLinear(weight, scale, bias, backend, **form)
    out = arena.output((*leading, n), dtype)
    assert layer(x, out=out) is out
    reference.quant_linear(x, weight, scale, bias, **form).check(out, f"{leading} x {k} x {n}")
    arena.verify()
    return layer


@each_dtype
@pytest.mark.parametrize("backend", ["te", "onednn", "auto"])
def test_linear(dtype, backend):
    need(backend, dtype)

    @given(seeds, leading_shapes, sizes(140), sizes(140), flags)
    def holds(seed, leading, n, k, biased):
        layer = run_linear(Arena(seed), leading, n, k, dtype, backend, biased)
        assert (layer.out_features, layer.in_features) == (n, k)
        assert backend in ("auto", layer.info.backend)

    holds()


@each_dtype
@each_backend
def test_quant_linear(dtype, backend):
    need(backend, np.int8)
    forms = [
        {},
        {"symmetric": False},
        {"input_scale": 0.02},
        {"input_scale": 0.03, "input_azp": -21, "symmetric": False},
    ]
    bias_dtypes = st.sampled_from([None, F32, BF16, F16])

    @given(seeds, leading_shapes, sizes(140), sizes(140), flags, bias_dtypes)
    def holds(seed, leading, n, k, channels, bias_dtype):
        form = forms[seed % 4]
        layer = run_quant_linear(
            Arena(seed), leading, n, k, dtype, backend, channels, bias_dtype, **form
        )
        assert (layer.out_features, layer.in_features, layer.info.backend) == (n, k, backend)

    holds()


@each_backend
@pytest.mark.parametrize("dtype", [F32, BF16, F16, np.dtype(np.int8)], ids=str)
def test_every_partial_tile_and_block(dtype, backend):
    need(backend, dtype)
    for i, (m, n, k) in enumerate([*PARTIAL_TILES, *PARTIAL_BLOCKS, (0, 16, 128)]):
        arena = Arena(i, DIRECT_LAYOUTS)
        if dtype == np.int8:
            run_quant_linear(arena, (m,), n, k, BF16, backend, symmetric=i % 2 == 0)
        else:
            run_linear(arena, (m,), n, k, dtype, backend)


@each_dtype
@each_backend
def test_quant_linear_takes_quantised_input(dtype, backend, rng):
    need(backend, np.int8)
    x, weight, scale = normal(rng, (2, 5, 45), dtype), int8s(rng, (37, 45)), scales(rng, 37)
    bias = normal(rng, 37, dtype)
    for q in (
        tecore.dynamic_scaled_int8_quant(x),
        tecore.dynamic_scaled_int8_quant(x, symmetric=False),
        tecore.static_scaled_int8_quant(x, 0.02),
        tecore.static_scaled_int8_quant(x, 0.02, 9),
        tecore.rms_norm_quant(x),
    ):
        layer = tecore.QuantLinear(weight, scale, bias, backend, symmetric=q.azp is None)
        reference.scaled_mm(*q[:3], weight, scale, bias, dtype).check(layer(q))


@each_dtype
@pytest.mark.parametrize("per_channel", [True, False])
def test_quant_linear_quantises_float_weights(dtype, per_channel, rng):
    # Weights that lie exactly on the levels of the scales that should be found.
    levels = rng.integers(-127, 128, (21, 50), np.int8)
    levels[:, 3] = -127
    levels[7] = 0
    scale = (2.0 ** rng.integers(-12, -2, 21 if per_channel else 1)).astype(F32)
    weight, x = (levels * scale[:, None]).astype(dtype), normal(rng, (6, 50), dtype)
    layer = tecore.QuantLinear(weight, per_channel=per_channel)
    reference.quant_linear(x, levels, scale).check(layer(x))


@each_dtype
@given(seeds, st.integers(0, 20), sizes(100), sizes(100), flags, flags)
def test_float_handler(dtype, seed, m, n, k, biased, boxed):
    arena = Arena(seed)
    a, weight = arena.normal((m, k), dtype), normal(arena.rng, (n, k), dtype)
    bias, c = arena.normal(n, dtype) if biased else None, arena.output((m, n), dtype)
    with released(ops.create_onednn_mm_handler(arena.input(weight).T, 4)) as handler:
        assert isinstance(handler, int)
        ops.onednn_mm(c, a, bias, np.int64([handler]) if boxed else handler)
    reference.linear(a, weight, bias).check(c)
    arena.verify()


@each_dtype
@pytest.mark.parametrize("dynamic", [True, False], ids=["dynamic", "static"])
@given(seeds, st.integers(0, 20), sizes(100), sizes(100), flags, flags, flags)
def test_scaled_handler(dtype, dynamic, seed, m, n, k, use_azp, channels, biased):
    arena = Arena(seed)
    rng, put, per_row = arena.rng, arena.input, (m, 1) if dynamic else (1,)
    a, weight, sb = int8s(rng, (m, k)), int8s(rng, (n, k)), scales(rng, n if channels else 1)
    sa, azp = scales(rng, per_row), rng.integers(-300, 300, per_row, np.int32) if use_azp else None
    azp_adj = (sb * weight.sum(axis=1)).astype(F32) if use_azp and dynamic else None
    bias, c = arena.normal(n, dtype) if biased else None, arena.output((m, n), dtype)
    output_type = dtype.name if seed % 2 else dtype
    with released(
        ops.create_onednn_scaled_mm_handler(
            put(weight).T, put(sb), output_type, dynamic, use_azp, 4
        )
    ) as handler:
        ops.onednn_scaled_mm(c, put(a), put(sa), put(azp), put(azp_adj), bias, handler)
    reference.scaled_mm(a, sa, azp, weight, sb, bias, dtype).check(c)
    arena.verify()


def test_dynamic_handler_uses_the_callers_azp_adj():
    c, zeros, one = np.empty((1, 3), F32), np.zeros((3, 8), np.int8), np.ones(1, F32)
    with released(ops.create_onednn_scaled_mm_handler(zeros.T, one, F32, True, True, 1)) as handler:
        sa, azp, azp_adj = np.float32([[0.5]]), np.int32([[4]]), np.float32([1, 2, -3])
        ops.onednn_scaled_mm(c, zeros[:1], sa, azp, azp_adj, None, handler)
    assert c.tolist() == [[-2, -4, 6]]


def accumulators(a, weight, backend):
    one = np.ones(1, F32)
    if backend != "handler":
        layer = tecore.QuantLinear(weight, one, backend=backend)
        return layer(tecore.Quantized(a, np.ones((len(a), 1), F32), None, "float32"))
    c = np.empty((len(a), len(weight)), F32)
    with released(ops.create_onednn_scaled_mm_handler(weight.T, one, F32, False, False, 1)) as h:
        ops.onednn_scaled_mm(c, a, one, None, None, None, h)
    return c


@pytest.mark.parametrize("backend", ["te", "onednn", "handler"])
@pytest.mark.parametrize("m", [1, 9])
def test_int8_accumulators_are_exact(backend, m, rng):
    need(backend, np.int8)
    # Instructions that add pairs of products in 16 bits saturate on these.
    for left, right, total in (127, 127, 1032256), (-128, -128, 1048576), (127, -128, -1040384):
        a, weight = np.full((m, 64), left, np.int8), np.full((33, 64), right, np.int8)
        assert (accumulators(a, weight, backend) == total).all()

    extremes = np.int8([-128, -127, -1, 0, 1, 126, 127])
    a, weight = rng.choice(extremes, (m, 1001)), rng.choice(extremes, (33, 1001))
    exact = a.astype(np.int64) @ weight.T.astype(np.int64)
    reference.check_equal(accumulators(a, weight, backend), exact.astype(F32))

    # The sum passes 2^24 and returns, so a float32 accumulator would lose its low bits.
    a = np.full((m, 6003), 127, np.int8)
    weight = np.tile(np.r_[[127] * 3001, 1, [-127] * 3001].astype(np.int8), (3, 1))
    assert (accumulators(a, weight, backend) == 127).all()


@each_dtype
@pytest.mark.parametrize("symmetric", [True, False])
def test_degenerate_rows_through_quantisation_and_matmul(dtype, symmetric, rng):
    x = np.array([np.zeros(13), np.full(13, 0.01), -1 - rng.random(13)]).astype(dtype)
    weight, sb, bias = int8s(rng, (9, 13)), scales(rng, 9), normal(rng, 9, dtype)
    q = tecore.dynamic_scaled_int8_quant(x, symmetric=symmetric)
    azp_adj = None if symmetric else (sb * weight.sum(axis=1)).astype(F32)
    c = np.empty((3, 9), dtype)
    with released(
        ops.create_onednn_scaled_mm_handler(weight.T, sb, dtype, True, not symmetric, 1)
    ) as handler:
        ops.onednn_scaled_mm(c, q.values, q.scale, q.azp, azp_adj, bias, handler)
    for result in c, tecore.QuantLinear(weight, sb, bias, symmetric=symmetric)(x):
        reference.quant_linear(x, weight, sb, bias, symmetric=symmetric).check(result)
        reference.check_equal(result[0], bias, "the zero row")


@each_dtype
@each_backend
def test_nan_stays_in_its_row_and_column(dtype, backend, rng):
    need(backend, dtype)
    x, weight = normal(rng, (7, 21), dtype), normal(rng, (19, 21), dtype)
    # At the start of a row, these are what a K tail that overruns the row before would read.
    x[3, 0] = weight[5, 0] = np.nan
    x[5, 20] = np.inf
    reference.linear(x, weight).check(tecore.Linear(weight, backend=backend)(x))


def test_weights_are_copied_and_any_m_follows_any_other(rng):
    weight, levels = normal(rng, (20, 30), F32), int8s(rng, (20, 30))
    sb, bias = scales(rng, 20), normal(rng, 20, F32)
    lent = [array.copy() for array in (weight, levels, sb)]
    layer, quant_layer = tecore.Linear(lent[0], bias), tecore.QuantLinear(lent[1], lent[2], bias)
    with (
        released(ops.create_onednn_mm_handler(lent[0].T, 2)) as plain,
        released(
            ops.create_onednn_scaled_mm_handler(lent[1].T, lent[2], F32, True, False, 2)
        ) as q8,
    ):
        for array in lent:
            array[...] = 0
        for m in (1, 5, 40, 2, 5, 1, 40):  # more sizes than a handler keeps primitives for
            x, c = normal(rng, (m, 30), F32), np.empty((m, 20), F32)
            reference.linear(x, weight, bias).check(layer(x))
            reference.quant_linear(x, levels, sb, bias).check(quant_layer(x))
            ops.onednn_mm(c, x, None, plain)
            reference.linear(x, weight).check(c)
            q = tecore.dynamic_scaled_int8_quant(x)
            ops.onednn_scaled_mm(c, q.values, q.scale, None, None, None, q8)
            reference.quant_linear(x, levels, sb).check(c)
    reference.linear(x[0], weight, bias).check(layer(x[0]))


@pytest.mark.parametrize("count", [1, 3, 16])
def test_work_shared_between_threads(count):
    with threads(count):
        for m, n, k in (1, 1100, 260), (70, 150, 130), (300, 9, 200):
            run_linear(Arena(m, DIRECT_LAYOUTS), (m,), n, k, BF16, "te")
            run_quant_linear(Arena(m, DIRECT_LAYOUTS), (m,), n, k, BF16, "te")


@pytest.mark.large
@each_backend
@pytest.mark.parametrize("dtype", [F32, BF16, F16, np.dtype(np.int8)], ids=str)
def test_large(dtype, backend):
    need(backend, dtype)
    for m, n, k in (1, 4099, 1024), (17, 260, 14336), (530, 1030, 600):
        if dtype == np.int8:
            run_quant_linear(Arena(m, DIRECT_LAYOUTS), (m,), n, k, BF16, backend, symmetric=False)
        else:
            run_linear(Arena(m, DIRECT_LAYOUTS), (m,), n, k, dtype, backend)


@pytest.mark.large
@pytest.mark.parametrize("backend", ["te", "auto"])
def test_a_layer_holds_one_copy_of_its_weights(backend):
    weight, levels = np.zeros((4096, 4096), BF16), np.zeros((4096, 4096), np.int8)
    assert 1 <= tecore.Linear(weight, backend=backend).nbytes / weight.nbytes <= 1.1
    layer = tecore.QuantLinear(levels, np.ones(4096, F32), backend=backend)
    assert 1 <= layer.nbytes / levels.nbytes <= 1.1


WITHOUT_ONEDNN_KERNELS = """
import numpy as np
from tecore import ops, reference

rng = np.random.default_rng(0)
for name in "bfloat16", "float16":
    a, weight = rng.standard_normal((2, 21, 70)).astype(reference.FLOAT_DTYPES[name])
    handler, c = ops.create_onednn_mm_handler(weight.T, 1), np.empty((21, 21), a.dtype)
    ops.onednn_mm(c, a, None, handler)
    reference.linear(a, weight).check(c)
    info = ops.handler_info(handler)
    assert info.backend == "te" and info.reason, info

a, one, c = np.full((4, 64), 127, np.int8), np.ones(1, np.float32), np.empty((4, 4), np.float32)
handler = ops.create_onednn_scaled_mm_handler(a.T, one, "float32", False, False, 1)
ops.onednn_scaled_mm(c, a, one, None, None, None, handler)
assert (c == 1032256).all(), c
"""


@pytest.mark.large  # a second interpreter, which an emulated one cannot start
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the limit names an x86 ISA")
def test_te_steps_in_when_onednn_is_held_to_avx2():
    environment = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", WITHOUT_ONEDNN_KERNELS], env=environment, check=True)
