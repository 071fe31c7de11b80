"""Smyth's (2004) moderated variances, with a trend in the mean, as in limma."""

from __future__ import annotations

import numpy as np
from scipy import special

from foretest.stats.splines import curve_basis

LEAST_HYPOTHESES = 10
_TREND_ABOVE = 3


def variance_prior(variances: np.ndarray, df: np.ndarray, means: np.ndarray) -> tuple[np.ndarray, float]:
    """Return each gene's prior variance, and the prior's df, from the log variances' moments."""
    if len(variances) < LEAST_HYPOTHESES:
        return np.full(len(variances), variances.mean()), 0.0
    distinct, kind = np.unique(df / 2, return_inverse=True)
    logs = (
        np.log(np.maximum(variances, 1e-5 * np.median(variances)))
        + (np.log(distinct) - special.digamma(distinct))[kind]
    )
    terms = np.ones((len(logs), 1))
    # Where means differ little beyond noise, as for fold changes, a trend would take effects for noise.
    if len(logs) >= 30 and means.var() > _TREND_ABOVE * np.median(variances):
        terms = np.column_stack([terms, curve_basis(means - means.mean(), (0, 1 / 3, 2 / 3, 1))])
    coefficients, _, rank, _ = np.linalg.lstsq(terms, logs, rcond=1e-10)
    trend = terms @ coefficients
    excess = np.square(logs - trend).sum() / (len(logs) - rank) - special.polygamma(1, distinct)[kind].mean()
    if excess <= 1e-9:
        return np.exp(trend), np.inf
    half = _inverse_trigamma(excess)
    return np.exp(trend + special.digamma(half) - np.log(half)), float(2 * half)


def cautious_df(prior_df: float, residual_df: float, log_ratios: np.ndarray) -> float:
    """Trust the prior less than limma does, where that is known to let false genes through.

    Its spread is raised by one standard error, which matters for small panels. And with few replicates, it
    may not outweigh them far: real genes' noise has outliers that two residuals seldom show.
    """
    if not prior_df:
        return 0.0
    error = np.square(log_ratios - log_ratios.mean()).std() / np.sqrt(len(log_ratios))
    spread = special.polygamma(1, min(prior_df, 1e9) / 2) + error
    return min(2 * _inverse_trigamma(spread), max(residual_df**2, 4))


def _inverse_trigamma(value: float) -> float:
    root = 0.5 + 1 / value
    for _ in range(30):
        trigamma = special.polygamma(1, root)
        root += trigamma * (1 - trigamma / value) / special.polygamma(2, root)
    return float(root)
