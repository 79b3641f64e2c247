"""`@tecore.rowwise`, as its users meet it."""

import copy
import functools
import math
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import BF16, F16, F32, Arena, normal
from tvm import te

import tecore
from tecore import reference
from tecore.catalog import evaluation
from tecore.reference.bounds import F32_EPS, F32_TINY, Expected, rounded_once, wide
from tecore.runtime.library import open_library

PAGE = Path(__file__).parents[2] / "docs" / "own-op.md"


def each(x, element, length=None):
    return te.compute(x.shape if length is None else (length,), element)


def total(x, term, reducer=te.sum):
    k = te.reduce_axis((0, x.shape[0]), "k")
    return te.compute((), lambda: reducer(term(k), axis=k))()


@tecore.rowwise
def softmax(x, mask=None, scale: float = 1.0):
    """Returns the probabilities, and the logarithm of their denominator."""
    z = each(x, lambda j: x[j] * scale if mask is None else x[j] * scale + mask[j])
    peak = total(z, lambda k: z[k], te.max)
    weights = each(z, lambda j: te.exp(z[j] - peak))
    denominator = total(weights, lambda k: weights[k])
    return each(x, lambda j: weights[j] / denominator), te.log(denominator) + peak


def check_softmax(results, z):
    logs = np.logaddexp.reduce(z, -1)
    p = np.exp(z - logs[..., None])
    rounded_once(p, 5e-6 * p, results[0].dtype).check(np.asarray(results[0]))
    np.testing.assert_allclose(results[1], logs, 1e-6, 1e-6)
    assert results[1].dtype == F32


def test_the_manuals_examples_run(tmp_path):
    """The last one has a process of its own, which has no TVM and no source."""
    *defining, serving = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    check = """
assert np.allclose(y, 30 * np.tanh(x / 30) * weight, rtol=1e-5)
assert "tvm" not in sys.modules
try:
    library["other"]
except KeyError as error:
    assert "capped" in str(error)
else:
    raise AssertionError
"""
    for code in "\n".join(defining), serving + check:
        start = "import sys; sys.modules['torch'] = None\n"  # tvm would spend seconds importing it
        subprocess.run([sys.executable, "-c", start + code], cwd=tmp_path, check=True)


def test_results_keywords_and_optional_arrays():
    arena = Arena(3)
    x, mask = arena.normal((2, 3, 77), F32, 2), arena.normal((1, 77), F16)
    check_softmax(softmax(x), wide(x))
    check_softmax(softmax(scale=0.5, x=x[0, 0]), wide(x[0, 0]) / 2)
    out = arena.output(x.shape, F32), arena.output((2, 3), F32)
    assert softmax(x, mask, out=out) is out
    check_softmax(out, wide(x) + wide(mask))
    assert [part.shape for part in softmax(x[:0])] == [(0, 3, 77), (0, 3)]
    assert softmax(x[..., :0])[1].tolist() == [[-math.inf] * 3] * 2
    arena.verify()


def test_a_library_serves_every_form_by_name(tmp_path, rng):
    path = tecore.build(tmp_path / "mine.so", ops=[softmax, "gelu"], dtype="float32")
    library = open_library(path, path.read_bytes())  # `load` would affect later tests
    x = normal(rng, (3, 77), F32)
    check_softmax(library["softmax"](x), wide(x))
    check_softmax(library["softmax"](x, x[0], scale=2), 2 * wide(x) + wide(x[0]))
    reference.check_equal(library["gelu"](x), tecore.gelu(x))
    with pytest.raises(tecore.LibraryError, match="no kernel of softmax for these dtypes"):
        library["softmax"](x.astype(BF16))


def test_a_product_is_not_fused_into_its_distance_from_the_maximum(rng):
    x = normal(rng, (50, 77), F32, 1e12)
    assert np.array_equal(softmax(x, scale=1.7)[0], np.eye(77)[x.argmax(-1)])


def test_nan_reaches_an_extreme_and_stays_in_its_row(rng):
    x = normal(rng, (3, 77), F32)
    x[1, 40] = np.nan
    assert np.isnan(softmax(x)[1]).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: softmax(), TypeError, "needs the argument 'x'"),
        (lambda x: softmax(x, gain=2), TypeError, "softmax.* argument 'gain'"),
        (lambda x: softmax(x, None, mask=x), TypeError, "multiple values for argument 'mask'"),
        (lambda x: softmax(x, None, 1, 2), TypeError, "3 positional arguments but 4"),
        (lambda x: softmax(x, scale="2"), TypeError, "scale is '2'; wanted a number"),
        (lambda x: softmax(x.astype(float)), TypeError, "x has dtype float64"),
        (lambda x: softmax([1.0]), TypeError, "x is of type list"),
        (lambda x: softmax(x, x[:, :5].astype(F16)), ValueError, "mask has length 5 in its last"),
        (lambda x: softmax(x, x[:2].astype(F16)), ValueError, "mask has length 2 in dimension 0"),
        (lambda x: softmax(x, out=x), TypeError, "out must be a tuple of 2"),
        (lambda x: softmax(x, out=(x, x[:, 0].copy())), ValueError, "overlaps x"),
    ],
)
def test_bad_calls_are_refused(call, error, message):
    x = np.ones((3, 8), F32)
    with pytest.raises(error, match=message):
        call(x)
    assert (x == 1).all()


def test_reads_outside_a_row_are_refused_before_anything_is_written(rng):
    @tecore.rowwise
    def turned(x, weight):
        half = x.shape[0] // 2
        pairs = each(x, lambda j: x[2 * j + 1], half)
        k = te.reduce_axis((0, half))
        offset = te.compute((), lambda: te.sum(weight[k], axis=k))() + x[5]
        return each(x, lambda j: te.if_then_else(j < half, x[j + half], pairs[j - half]) + offset)

    x, weight, out = normal(rng, (3, 70), F32), normal(rng, 35, F32), np.zeros((3, 69), F32)
    wanted = np.hstack([x[:, 35:], x[:, 1::2]]) + weight.sum() + x[:, 5:6]
    np.testing.assert_allclose(turned(x, weight), wanted, atol=1e-5)
    for width, message in (69, "at index 34; its length is 34"), (4, "reads x at index 5"):
        with pytest.raises(ValueError, match=message):
            turned(x[:, :width], x[0, :width], out=out[:, :width])
    with pytest.raises(ValueError, match="weight has length 36"):
        turned(x, x[0, :36])
    with pytest.raises(ValueError, match="out overlaps x"):
        turned(x, weight, out=x)
    assert not out.any()


def running_sum(x):
    k = te.reduce_axis((0, x.shape[0]), "k")
    return each(x, lambda j: te.sum(x[k], axis=k, where=k <= j))


def long_chain(x):
    return functools.reduce(lambda y, _: each(y, lambda j: y[j] * y[j]), range(300), x)


PRODUCT = te.comm_reducer(lambda a, b: a * b, lambda dtype: te.const(1, dtype))
FROM_ZERO = te.comm_reducer(lambda a, b: te.max(a, b), lambda dtype: te.const(0, dtype))  # noqa: PLW0108


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: each(x, lambda j: te.sin(x[j] * 2.0)), r"`sin\(\(x\[j\] \* 2.0\)\)`"),
        (lambda x: each(x, lambda j: x[x[j].astype("int32")]), r"`int32\(x\[j\]\)`"),
        (lambda x: each(x, lambda j: x[te.if_then_else(x[j] > 0, 0, 1)]), "depend on data"),
        (lambda x: each(x, lambda j: x[j].astype("float16")), r"`float16\(x\[j\]\)`"),
        (lambda x: each(x, lambda j: x[j] > 0), "must be float32"),
        (lambda x: each(x, lambda j: x[j] * te.var("free", "float32")), "`free`"),
        (lambda x: each(x, lambda j: te.placeholder((9,), name="w")[j]), "`w`"),
        (lambda x: each(x, lambda j: x[x.shape[0] // (j + 1)]), r"`j \+ 1`"),
        (lambda x: te.compute((2, 2), lambda i, j: x[i + j], "square"), "`square`.*not a matrix"),
        (lambda x: total(x, lambda k: x[k], PRODUCT), "te.sum, te.max and te.min"),
        (lambda x: total(x, lambda k: x[k], FROM_ZERO), "te.sum, te.max and te.min"),
        (lambda x: x[:4], "Python slice"),
        (lambda x: None, "returns NoneType"),
        (running_sum, "`j`.*one value for the row"),
        (long_chain, "too large"),
    ],
)
def test_what_cannot_be_compiled_is_named(function, message):
    with pytest.raises(tecore.CompileError, match=message):
        tecore.rowwise(function)(np.ones(8, F32))


@pytest.mark.parametrize(
    "function", [lambda: 0, lambda *rows: 0, lambda x, out: 0, lambda x, mode="a": 0, "text"]
)
def test_unusable_signatures_are_refused(function):
    with pytest.raises(TypeError):
        tecore.rowwise(function)


def test_another_constant_never_runs_a_stale_kernel():
    factor, x = 2.0, np.arange(5, dtype=F32)
    op = tecore.rowwise(lambda x: each(x, lambda j: x[j] * factor))
    twice = op.spec("float32")
    assert op(x).tolist() == [0, 2, 4, 6, 8]
    saved = pickle.loads(pickle.dumps(op))
    factor = 3.0
    assert op(x).tolist() == [0, 3, 6, 9, 12]
    assert saved(x).tolist() == [0, 2, 4, 6, 8]
    assert tecore.rowwise(lambda x: each(x, lambda j: x[j] * 2.0)).spec("float32") == twice
    assert copy.deepcopy(tecore.gelu) is tecore.gelu


def test_exact_ties_round_to_even():
    op = tecore.rowwise(lambda x, y: each(x, lambda j: te.max(x[j] + y[j], 0.0)))
    x, y = normal(np.random.default_rng(0), (2, 9, 333), BF16)
    x[0, 0] = np.nan
    reference.check_equal(op(x, y), np.maximum(x.astype(F32) + y.astype(F32), 0).astype(BF16))


def test_the_functions_over_all_of_float32(rng):
    exact = {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "round": np.rint}
    close = {name: getattr(np, name) for name in ("exp", "log", "log2", "log10", "tanh")}
    close |= {"erf": np.vectorize(math.erf), "sigmoid": evaluation.sigmoid}

    @tecore.rowwise
    def functions(x):
        def apply(name):
            return each(x, lambda j: getattr(te, name)(x[j]))

        return [apply(name) for name in exact | close]

    special = [0, -0.0, 0.5, 1, -1, 1.5, 2.5, -2.5, 88.72, 88.73, np.inf, -np.inf, np.nan, 1e-42]
    patterns = rng.integers(0, 2**32, 40000, np.uint32).view(F32)
    x = np.concatenate([np.array(special, F32), patterns, normal(rng, 40000, F32, 3)])
    results = dict(zip(exact | close, functions(x), strict=True))
    with np.errstate(all="ignore"):
        for name, function in exact.items():
            reference.check_equal(results[name], function(x), name)
        for name, function in close.items():
            value = function(wide(x))
            slack = 8 + (name == "sigmoid") * np.clip(-wide(x), 0, 90)
            bound = slack * F32_EPS * np.abs(value) + 2 * F32_TINY
            Expected(value, bound, F32).check(results[name], name)


def test_power_follows_c():
    op = tecore.rowwise(lambda x, y: each(x, lambda j: te.power(x[j], y[j])))
    values = np.array([0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 7.3, np.inf, -np.inf, np.nan], F32)
    x, y = np.meshgrid(values, values)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(op(x, y), np.power(wide(x), wide(y)), 4e-6)


@pytest.mark.large
def test_under_torch_compile():
    import torch

    def step(x, scale):
        p, logs = softmax(x + 1, scale=scale)
        return p * 2, logs

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for shape, scale in ((3, 40), 0.5), ((5, 77), 2.0), ((7, 9), 3.0):
        x = torch.randn(shape)
        for got, wanted in zip(compiled(x, scale), step(x, scale), strict=True):
            assert torch.equal(got, wanted)
    result = compiled(x.requires_grad_(), 1.0)[0]
    with pytest.raises(RuntimeError, match="no gradient"):
        result.sum().backward()
