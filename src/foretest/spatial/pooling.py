"""One p-value from several slides.

Combining the slides' p-values would compound each one's caution. Their kernel statistics have a known mean
and variance, so those are added up first, scale by scale. That finds a weak pattern that many slides share.
The best single slide is a further test, for a strong pattern that few have.
"""

from __future__ import annotations

import numpy as np

from foretest.spatial.scan import TESTS, Evidence
from foretest.stats.combination import adaptive_combination, cauchy_combination, fisher_combination
from foretest.stats.tails import skewed_log_tail


def pooled_log_p(slides: list[Evidence], log_p: np.ndarray) -> np.ndarray:
    """Test that a gene is spatial on no slide, given genes x slides of the slides' own results."""
    combined = np.fmax.reduce(log_p, axis=1)
    genes = np.flatnonzero((~np.isnan(log_p)).sum(1) > 1)
    if not len(genes):
        return np.asarray(combined)
    patterns = np.column_stack([slide.log_p_by_test[genes, TESTS.index("shared pattern")] for slide in slides])
    tests = np.column_stack(
        [_summed_kernels(slides, genes), fisher_combination(patterns), cauchy_combination(log_p[genes])]
    )
    # The halves that lend each other weights alternate in information, whatever the order of the genes.
    rank = np.argsort(np.argsort(sum(np.nansum(slide.variance[genes], 1) for slide in slides)))
    combined[genes] = adaptive_combination(tests[:, ~np.isnan(tests).all(0)], rank % 2 == 0)
    return np.asarray(combined)


def _summed_kernels(slides: list[Evidence], genes: np.ndarray) -> np.ndarray:
    """Return genes x widths of log p-values. A slide that lacks a width gives its nearest."""
    finest = min(slide.first_width for slide in slides)
    offsets = [round(np.log2(slide.first_width / finest)) for slide in slides]
    widths = max(offset + slide.df.shape[1] for offset, slide in zip(offsets, slides, strict=True))
    statistic, variance, kurtosis = np.zeros((3, len(genes), widths))
    for offset, slide in zip(offsets, slides, strict=True):
        first = (~np.isnan(slide.statistic[genes])).argmax(1)[:, None]
        place = genes[:, None], np.clip(np.arange(widths) - offset, first, slide.df.shape[1] - 1)
        statistic += np.nan_to_num(slide.statistic[place])
        variance += np.nan_to_num(slide.variance[place])
        # A scaled chi-square's fourth cumulant is 12 variance^2 / df.
        kurtosis += np.nan_to_num(slide.variance[place] ** 2 / slide.df[place])
    return skewed_log_tail(statistic / np.sqrt(variance), variance**2 / kurtosis)
