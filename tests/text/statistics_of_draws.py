"""Pearson's chi-squared test."""

import numpy as np


def assert_drawn_from(draws, probabilities):
    """A true sample fails about once in 30,000 seeds."""
    counts = np.bincount(draws, minlength=len(probabilities))
    assert not counts[probabilities == 0].any()
    expected = probabilities * len(draws)
    rare = expected < 5
    if expected[rare].sum() > 0:
        counts = np.append(counts[~rare], counts[rare].sum())
        expected = np.append(expected[~rare], expected[rare].sum())
    else:
        counts, expected = counts[~rare], expected[~rare]
    statistic, freedom = ((counts - expected) ** 2 / expected).sum(), len(expected) - 1
    spread = 2 / (9 * freedom)  # Wilson and Hilferty: the cube root is nearly normal
    assert ((statistic / freedom) ** (1 / 3) - (1 - spread)) / spread**0.5 < 4
