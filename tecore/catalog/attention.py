"""Online softmax, for one query row and one tile of keys. QK and PV are `blocked_product`.

A row's state is its largest score so far (`peak`), the sum of its weights relative to that peak
(`total`), and the sum of values under those weights. A score times `factor` is a base-2 logit.
"""

from __future__ import annotations

from tecore.catalog.elementary import LOG2_E, at_least, decay, exp, f32
from tecore.catalog.lazy import Expr, te

NO_PEAK = -3e38  # finite, so that a row with no visible key yet subtracts cleanly


def dequantised(sums: te.Tensor, scale: Expr, bias: Expr, key_scales: te.Tensor) -> te.Tensor:
    """Scores from the integer products of a query's levels with each key's."""
    return te.compute(sums.shape, lambda j: (f32(sums[j]) * scale + bias) * key_scales[j], "scores")


def tile_peak(scores: te.Tensor) -> te.Tensor:
    k = te.reduce_axis((0, scores.shape[0]), "k")
    return te.compute((), lambda: te.max(scores[k], axis=k), "tile_peak")


def raised(peaks: te.Tensor, tile_peaks: te.Tensor, factor: Expr) -> tuple[te.Tensor, te.Tensor]:
    """For several rows: their peaks with this tile too, and what their earlier sums shrink by."""
    new = te.compute(peaks.shape, lambda i: at_least(tile_peaks[i], peaks[i]), "peaks")
    return new, te.compute(
        new.shape, lambda i: decay(peaks[i] - new[i], factor, "float32"), "corrections"
    )


def weights(scores: te.Tensor, peak: Expr, factor: Expr, dtype: str) -> tuple[te.Tensor, te.Tensor]:
    """Each key's weight, accurate enough for results in `dtype`, and their sum."""
    k = te.reduce_axis((0, scores.shape[0]), "k")
    p = te.compute(scores.shape, lambda j: decay(scores[j] - peak, factor, dtype), "p")
    return p, te.compute((), lambda: te.sum(p[k], axis=k), "tile_total")


def scaled(values: te.Tensor, by: Expr) -> te.Tensor:
    return te.compute(values.shape, lambda d: values[d] * by, "scaled")


def merged(values: te.Tensor, share: Expr, other: te.Tensor, other_share: Expr) -> te.Tensor:
    return te.compute(values.shape, lambda d: other[d] * other_share + values[d] * share, "merged")


def share(part_peak: Expr, peak: Expr, factor: Expr) -> te.Tensor:
    """The weight of a state that saw only some of the keys."""
    return te.compute((), lambda: decay(part_peak - peak, factor, "float32"), "share")


def sink_weight(sink: te.Tensor, peak: Expr, factor: Expr) -> te.Tensor:
    """The sink's term in the denominator. It is not scaled, capped or biased."""
    return te.compute((), lambda: exp(f32(sink[0]) - peak * (factor / LOG2_E)), "sink")
