"""One p-value from several slides.

Combining the slides' p-values would compound each one's caution. Their kernel statistics have a known mean
and variance, so those are added up first, scale by scale. That finds a weak pattern that many slides share.
The best single slide is a further test, for a strong pattern that few have.
"""

from __future__ import annotations

import numpy as np

from foretest.spatial.results import TESTS, Evidence
from foretest.stats.combination import adaptive_combination, cauchy_combination, fisher_combination
from foretest.stats.tails import skewed_log_tail

_MEAN_ERROR = 0.02
"""A slide's null mean is approximate, and its error does not average out over slides. In standard deviations,
up to 0.02 was measured on shuffled real sections."""
_SINGLE_SLIDE_WEIGHT = 0.25
"""Beside 1 for each sum, until other genes show which test finds most. A pattern that only one slide has must
be strong to stand out among many, and then a small weight costs it little."""


def pooled_log_p(slides: list[Evidence], log_p: np.ndarray) -> np.ndarray:
    """Test that a gene is spatial on no slide, given genes x slides of the slides' own results."""
    combined = np.fmax.reduce(log_p, axis=1)
    genes = np.flatnonzero((~np.isnan(log_p)).sum(1) > 1)
    if not len(genes):
        return np.asarray(combined)
    patterns = np.column_stack(
        [slide.log_p_by_test[genes, TESTS.index("shared pattern")] for slide in slides]
    )
    cautious = np.column_stack([fisher_combination(patterns), cauchy_combination(log_p[genes])])
    # These two pile up near 1 under the null, where Cauchy's rule would let them cancel the kernels.
    tests = np.column_stack([_summed_kernels(slides, genes), np.minimum(cautious, np.log(0.5))])
    # The halves that lend each other weights alternate in information, whatever the order of the genes.
    rank = np.argsort(np.argsort(sum(np.nansum(slide.variance[genes], 1) for slide in slides)))
    prior = np.append(np.ones(tests.shape[1] - 1), _SINGLE_SLIDE_WEIGHT)
    combined[genes] = adaptive_combination(tests, rank % 2 == 0, prior)
    return np.asarray(combined)


def _summed_kernels(slides: list[Evidence], genes: np.ndarray) -> np.ndarray:
    """Return genes x widths of log p-values. A slide that lacks a width gives its nearest."""
    finest = min(slide.first_width for slide in slides)
    offsets = [round(np.log2(slide.first_width / finest)) for slide in slides]
    widths = max(offset + slide.df.shape[1] for offset, slide in zip(offsets, slides, strict=True))
    statistic, variance, floor, deviation, kurtosis = np.zeros((5, len(genes), widths))
    for offset, slide in zip(offsets, slides, strict=True):
        first = (~np.isnan(slide.statistic[genes])).argmax(1)[:, None]
        place = genes[:, None], np.clip(np.arange(widths) - offset, first, slide.df.shape[1] - 1)
        statistic += np.nan_to_num(slide.statistic[place])
        variance += np.nan_to_num(slide.variance[place])
        floor += np.nan_to_num(slide.variance_floor[place])
        deviation += np.sqrt(np.nan_to_num(slide.variance[place]))
        # A scaled chi-square's fourth cumulant is 12 variance^2 / df.
        kurtosis += np.nan_to_num(slide.variance[place] ** 2 / slide.df[place])
    error = np.sqrt(np.maximum(variance, floor) + (_MEAN_ERROR * deviation) ** 2)
    return skewed_log_tail(statistic / error, variance**2 / kurtosis)
