"""Recorded calls give what the same calls give one by one."""

import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import F32, Arena, seeds, sizes, threads

import tecore
from tecore.api.program import Program

MOST, WIDTH = 40, 512


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def norm(x):
    x = x.astype(np.float64)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


@pytest.mark.parametrize("backend", ["te", "onednn"])
def test_lengths_and_arrays_change_from_run_to_run(backend):
    weight, source = normal(WIDTH, WIDTH, seed=1), normal(MOST, WIDTH)
    try:
        layer = tecore.Linear(weight, backend=backend)
    except tecore.OneDnnUnavailable:
        pytest.skip("no oneDNN for this architecture")
    program, middle = Program(), np.zeros((MOST, 2 * WIDTH), np.float32)
    x, wide = program.varying("tokens", source), program.varying("tokens", middle)
    out = program.varying("out", np.zeros((MOST, WIDTH), np.float32))
    program.add(layer, x, out=wide[:, WIDTH:])
    program.add(tecore.rms_norm, x.reshape(MOST * 4, -1), out=x.reshape(MOST * 4, -1))
    program.add(tecore.rms_norm, program.varying("wanted", middle)[:, WIDTH:], out=out)
    program.add(layer, program.varying("wanted", middle)[:, WIDTH:], out=out, prefetch=True)
    assert not middle.any()
    for tokens, wanted in (MOST, MOST), (1, 1), (17, 3), (5, 0), (0, 0):
        source[:], middle[:] = (drawn := normal(MOST, WIDTH, seed=tokens)), 0
        fresh = np.zeros((wanted, WIDTH), np.float32)
        program.run(tokens=tokens, wanted=wanted, out=fresh)
        expected = drawn[:wanted].astype(np.float64) @ weight.T @ weight.T
        np.testing.assert_allclose(fresh, expected, atol=0.01)
        quarters = norm(drawn[:tokens].reshape(-1, WIDTH // 4)).reshape(-1, WIDTH)
        np.testing.assert_allclose(source[:tokens], quarters, rtol=1e-5)
        np.testing.assert_array_equal(source[tokens:], drawn[tokens:])
        assert not (middle[tokens:].any() or out.any())


@given(seeds, sizes(40), sizes(600), st.integers(1, 6), st.integers(1, 9))
def test_any_chain_gives_the_bits_of_its_calls(seed, most, width, calls, count):
    arena, program = Arena(seed), Program()
    layer = tecore.Linear(normal(width, width, seed=seed) / F32.type(width**0.5), backend="te")
    buffers = [arena.inout(normal(most, width, seed=nth)) for nth in range(3)]
    buffers = [each if each.flags.aligned else each.copy() for each in buffers]
    views, copies = [program.varying("rows", x) for x in buffers], [x.copy() for x in buffers]
    chain = [
        ((layer, tecore.rms_norm)[arena.rng.integers(2)], *arena.rng.permutation(3)[:2])
        for _ in range(calls)
    ]
    for function, source, result in chain:
        program.add(function, views[source], out=views[result], prefetch=function is layer)
    for rows in arena.rng.integers(0, most + 1, 3):
        with threads(count):
            program.run(rows=rows)
        for function, source, result in chain:
            function(copies[source][:rows], out=copies[result][:rows])
        np.testing.assert_array_equal(buffers, copies)
    arena.verify()


def test_a_refusal_is_the_usual_error_and_stops_the_run():
    program, source, outs = Program(), normal(8, 64), np.zeros((3, 8, 64), np.float32)
    x = program.varying("tokens", source)
    for name, out in zip(("tokens", "other", "tokens"), outs, strict=True):
        program.add(tecore.rms_norm, x, out=program.varying(name, out))
    with pytest.raises(ValueError, match=r"out has length 5 in dimension 0; wanted 4"):
        program.run(tokens=4, other=5)
    assert outs[0].any()
    assert not outs[1:].any()
    program.run(tokens=8, other=8)
    np.testing.assert_allclose(outs[2], norm(source), rtol=1e-5)


def test_a_layout_that_needs_a_copy_gets_one():
    program, source, outs = Program(), normal(8, 128), np.zeros((2, 8, 64), np.float32)
    first, second = (program.varying("tokens", out) for out in outs)
    program.add(tecore.rms_norm, program.varying("tokens", source)[:, ::2], out=first)
    program.add(tecore.rms_norm, first, out=second)
    program.run(tokens=3)
    np.testing.assert_allclose(outs[1, :3], norm(source[:3, ::2]), rtol=1e-5)
    assert not outs[:, 3:].any()


def test_what_cannot_be_replayed_is_refused():
    program = Program()
    x, frozen = program.varying("tokens", normal(8, 64)), normal(8, 64)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="called no kernel"):
        program.add(np.negative, x)
    with pytest.raises(ValueError, match="lost the axis tokens"):
        program.add(tecore.rms_norm, x[:3])
    with pytest.raises(ValueError, match="read-only"):
        program.add(tecore.rms_norm, x, out=frozen)
    with pytest.raises(TypeError, match="has dtype float64"):
        program.add(tecore.rms_norm, x, np.ones(64), out=x)
    program.add(tecore.rms_norm, x, out=x)
    with pytest.raises(ValueError, match="tokens is 9; wanted 0 to 8"):
        program.run(tokens=9)
    with pytest.raises(TypeError, match=r"wanted \['tokens'\]"):
        program.run()
    for unlike in frozen, normal(8, 32), normal(8, 128)[:, :64]:
        with pytest.raises(ValueError, match="laid out like"):
            program.run(tokens=unlike)


def test_other_threads_run_their_calls_while_one_records():
    x, results = normal(4, 64), []

    def record():
        other = threading.Thread(target=lambda: results.append(tecore.rms_norm(x)))
        other.start()
        other.join()
        tecore.rms_norm(x, out=x)

    Program().add(record)
    np.testing.assert_array_equal(x, normal(4, 64))
    np.testing.assert_allclose(results[0], norm(x), rtol=1e-5)
