"""From logits to a token, or to the log-probability of a given one.

A token is drawn by a race: each has an exponential waiting time, a hash of the seed, the position
and its id, and the least time over weight wins. So two models with like logits draw like tokens.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from tecore.catalog.elementary import LOG2_E, at_most, decay, f32, polynomial
from tecore.catalog.functions import log
from tecore.catalog.lazy import Expr, te, tirx
from tecore.catalog.op import Op
from tecore.catalog.sample import Sample, blank, normal
from tecore.catalog.spec import Spec
from tecore.reference import sampling as reference

NO_TOKEN = -1  # drawn from logits with a NaN, or with no finite largest one
SAMPLE, LOG_PROBS = SPECS = Spec("sample", "float32"), Spec("log_probs", "float32")


def peak(values: te.Tensor) -> te.Tensor:
    k = te.reduce_axis((0, values.shape[0]), "k")
    return te.compute((), lambda: te.max(values[k], axis=k), "peak")


def least_finite(values: te.Tensor, peak: Expr) -> te.Tensor:
    k = te.reduce_axis((0, values.shape[0]), "k")
    finite = tirx.Select(values[k] > f32(-np.inf), values[k], peak)
    return te.compute((), lambda: te.min(finite, axis=k), "least")


def weights(logits: te.Tensor, peak: Expr, factor: Expr, cutoff: Expr) -> te.Tensor:
    """Softmax's numerators for the logits from `cutoff` up. `factor` is log2(e) / temperature."""

    def weight(j: Expr) -> Expr:
        softmax = decay(logits[j] - peak, factor, "float16")  # good to 3e-6, which no draw can tell
        return tirx.Select(logits[j] < cutoff, f32(0.0), softmax)

    return te.compute(logits.shape, weight, "weights")


def count_from(values: te.Tensor, cutoff: Expr) -> te.Tensor:
    k = te.reduce_axis((0, values.shape[0]), "k")
    counted = tirx.Select(values[k] >= cutoff, f32(1.0), f32(0.0))
    return te.compute((), lambda: te.sum(counted, axis=k), "count")


def total_from(values: te.Tensor, cutoff: Expr) -> te.Tensor:
    k = te.reduce_axis((0, values.shape[0]), "k")
    kept = tirx.Select(values[k] >= cutoff, values[k], f32(0.0))
    return te.compute((), lambda: te.sum(kept, axis=k), "total")


def waiting_time(uniform: Expr) -> te.Tensor:
    """-log(1 - uniform). An unlikely token wins by a tiny one, which 1 - uniform would lose."""
    series = uniform * polynomial(uniform, (1.0, 1 / 2, 1 / 3, 1 / 4))
    direct = log(1.0 - at_most(uniform, 1 - 2.0**-24)) * -1.0
    return te.compute((), lambda: tirx.Select(uniform < 1 / 64, series, direct), "waiting")


def log_prob(logits: te.Tensor, logit: Expr) -> te.Tensor:
    k, largest = te.reduce_axis((0, logits.shape[0]), "k"), peak(logits)
    weight = decay(logits[k] - largest(), f32(LOG2_E), "float32")
    total = te.compute((), lambda: te.sum(weight, axis=k), "total")
    return te.compute((), lambda: logit - largest() - log(total()), "log_prob")


def _sample_sample(
    spec: Spec, tokens: int, vocabulary: int = 250_000, filtered: bool = True
) -> Sample:
    logits = normal(0, (tokens, vocabulary), "float32", 2)
    history = np.random.default_rng(1).integers(vocabulary, size=64, dtype=np.int32)
    settings = reference.Settings(0.8, *((200, 0.9, 0.01, 1.3) if filtered else ()))
    arrays = {"tokens": blank((tokens,), np.int32), "logits": logits, "history": history}
    arguments = {**arrays, **settings._asdict(), "seed": 7, "position": 100}
    verify = partial(reference.check_draws, logits, history, settings, 7, 100)
    return Sample(f"{tokens}x{vocabulary}", arguments, ["tokens"], verify)


def _log_probs_sample(spec: Spec, tokens: int, vocabulary: int = 250_000) -> Sample:
    logits = normal(0, (tokens, vocabulary), "float32", 4)
    ids = np.random.default_rng(1).integers(vocabulary, size=tokens, dtype=np.int32)
    arguments = {"out": blank((tokens,), np.float32), "logits": logits, "tokens": ids}
    expected = reference.log_probs(logits, ids)
    return Sample(f"{tokens}x{vocabulary}", arguments, ["out"], expected.check)


_CHECKS = [{"tokens": 1, "vocabulary": 77}, {"tokens": 19, "vocabulary": 5003}]
OPS = [
    Op(
        "sample",
        "sampling:sample",
        dtype="float32",
        sample=_sample_sample,
        checks=[{**each, "filtered": flag} for each in _CHECKS for flag in (False, True)],
    ),
    Op(
        "log_probs", "sampling:log_probs", dtype="float32", sample=_log_probs_sample, checks=_CHECKS
    ),
]
