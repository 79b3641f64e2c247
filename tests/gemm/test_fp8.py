"""Linear layers and experts with FP8 weights, against float64."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import assembly
import ml_dtypes
import numpy as np
import pytest
from emulators import require
from hypothesis import given
from hypothesis import strategies as st
from support import F32, Arena, normal, seeds, sizes, threads

import tecore
from tecore import reference
from tecore.cli import main
from tecore.reference import experts as mixtures

E4M3 = ml_dtypes.float8_e4m3fn
FINITE = np.array([code for code in range(256) if code % 128 != 127], np.uint8)
EVERYTHING = bool(os.environ.get("TECORE_TEST_ALL"))
everything = pytest.mark.skipif(not EVERYTHING, reason="set TECORE_TEST_ALL")


def random_weights(rng, n, k, block=(128, 128)):
    """Codes, scales and the float64 weights."""
    codes = rng.choice(FINITE, (n, k)).view(E4M3)
    scales = normal(rng, (-(-n // block[0]), -(-k // block[1])), F32, 1e-3)
    spread = scales.astype(float).repeat(block[0], 0).repeat(block[1], 1)[:n, :k]
    return codes, scales, codes.astype(float) * spread


def inputs(rng, *shape):
    """Exact in bfloat16, to which some instructions round them."""
    return normal(rng, shape, ml_dtypes.bfloat16).astype(F32)


@pytest.mark.parametrize("rows", [1, 3, 254])
def test_every_code_is_exact(rows):
    codes = np.stack([np.roll(FINITE, shift) for shift in range(40)])
    layer, values = tecore.Fp8Linear(codes, 3.0), codes.view(E4M3).astype(F32) * 3
    found = [layer(x) for x in np.eye(254, dtype=F32)[: 254 // rows * rows].reshape(-1, rows, 254)]
    np.testing.assert_array_equal(np.concatenate(found), values.T[: 254 // rows * rows])
    np.testing.assert_array_equal(layer.rows(np.arange(40)), values)


@given(seeds, sizes(40), sizes(300), sizes(1200), st.integers(1, 7))
def test_any_sizes(seed, m, n, k, team):
    arena = Arena(seed)
    codes, scales, weights = random_weights(arena.rng, n, k)
    x, bias = arena.input(inputs(arena.rng, m, k)), normal(arena.rng, (n,), F32)
    layer = tecore.Fp8Linear(codes, scales, bias, block=(128, 128))
    with threads(team):
        found = layer(x, out=arena.output((m, n), F32))
    reference.linear(x, weights, bias).check(found)
    np.testing.assert_array_equal(layer(x[-1:]), found[-1:])
    arena.verify()


def test_many_threads_share_a_narrow_matrix(rng):
    codes, scales, weights = random_weights(rng, 40, 20_000)
    layer, x = tecore.Fp8Linear(codes, scales, block=(128, 128)), inputs(rng, 7, 20_000)
    layer._weights.allow_any_order()
    with threads(16):
        for rows in x[:1], x:
            reference.linear(rows, weights).check(layer(rows))


def test_scales_for_rows_and_pickling(rng):
    codes, scales, weights = random_weights(rng, 37, 301, (1, 301))
    layer, x = tecore.Fp8Linear(codes, scales), inputs(rng, 5, 301)
    reference.linear(x, weights).check(layer(x))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(layer))(x), layer(x))
    np.testing.assert_array_equal(layer.__getstate__()["codes"].view(E4M3), codes)


def test_it_takes_three_percent_more_than_its_codes():
    assert tecore.Fp8Linear(np.zeros((256, 1024), np.uint8)).nbytes < 1.04 * 256 * 1024


def test_torch_weights(rng):
    torch = pytest.importorskip("torch")
    weight, x = torch.randn(9, 70).to(torch.float8_e4m3fn), inputs(rng, 2, 70)
    layer = tecore.Fp8Linear(weight, torch.tensor(0.5, dtype=torch.bfloat16))
    reference.linear(x, weight.double().numpy() / 2).check(layer(x))


@everything
def test_experts(rng):
    stored = random_weights(rng, 3 * 80, 200), random_weights(rng, 3 * 200, 40)
    layers = [tecore.Fp8Linear(codes, scales, block=(128, 128)) for codes, scales, _ in stored]
    w13, w2 = (weights.reshape(3, -1, weights.shape[1]) for *_, weights in stored)
    x, ids = inputs(rng, 11, 200), rng.integers(3, size=(11, 2), dtype=np.int32)
    wanted = mixtures.mixture(x, w13, w2, (None, None), np.ones((11, 2)), ids, "silu")
    found = tecore.Experts.from_layers(*layers, 3)(x, None, ids)
    assert np.linalg.norm(found - wanted) < 2**-8 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": np.full((4, 256), 0x7F, np.uint8)}, r"weight\[0, 0\] is nan"),
        ({"weight": np.eye(4, 256, 3, np.uint8) * 0xFF}, r"weight\[0, 3\] is nan"),
        ({"weight": np.zeros((4, 256), ml_dtypes.float8_e5m2)}, "dtype float8_e5m2"),
        ({"scales": [1, 1, np.inf, 1]}, r"scales\[2, 0\] is inf"),
        ({"scales": np.ones((1, 2), F32)}, r"shape \(1, 2\); wanted 1 or N, 4, or a `block`"),
        ({"scales": np.ones((2, 2), F32), "block": (128, 128)}, r"wanted \(1, 2\)"),
        ({"scales": np.ones((4, 16), F32), "block": (1, 16)}, "16 columns wide"),
        ({"block": (0, 128)}, "two positive sizes"),
    ],
)
def test_bad_weights_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tecore.Fp8Linear(**{"weight": np.zeros((4, 256), np.uint8)} | arguments)


@everything
@pytest.mark.parametrize("target", ["avx2", "avx512", "avx512-bf16", "neon", "neon-bf16-i8mm"])
def test_no_tile_stores_a_spill(target):
    """A constant of the widening may be read from the stack, which costs only a load."""
    lines = assembly.of("fp8_linear", "float32", target)
    names = [line[:-1] for line in lines if re.fullmatch(r"(gemm|stream)_\d+x\d+:", line)]
    assert names
    for name in names:
        loop = max(assembly.inner_loops(assembly.function(lines, name)), key=len)
        stores = [x for x in assembly.vector_spills(loop) if re.match(r"st|v\w+ %.mm\d+, ", x)]
        assert stores == [], name


@everything
@pytest.mark.parametrize("target", ["generic-x86", "avx512", "avx512-bf16"])
def test_other_x86_targets(target):
    tests = "-p", "emulate_x86", __file__, "-k", "every_code or any_sizes or pickling"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", *tests],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"TECORE_TARGET": target},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]


@everything
@pytest.mark.emulated
@pytest.mark.parametrize("target", ["neon", "neon-bf16-i8mm"])
def test_arm(target, tmp_path, capsys):
    require("aarch64-linux-gnu-gcc"), require("qemu-aarch64")
    path = tecore.build(tmp_path / "k.so", ops=["fp8_linear"], target=target, dtype="float32")
    assert main(["check", str(path)]) == 0
    assert ("neon-bfmmla" if "bf16" in target else "neon-fma") in capsys.readouterr().out
