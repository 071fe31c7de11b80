"""From counts to log2 counts per million, as edgeR does it."""

from __future__ import annotations

import numpy as np

from foretest.stats.comparisons import ranks

LEAST_COUNT = 10
"""A gene with fewer counts in all samples together is not tested."""
_PRIOR_COUNT = 2


def effective_sizes(counts: np.ndarray) -> np.ndarray:
    """Return totals times Robinson and Oshlack's TMM factors, from samples x genes without missing values."""
    counts = counts[:, counts.any(0)]
    totals = counts.sum(1)
    upper = np.quantile(counts, 0.75, axis=1) / totals
    reference = (
        np.abs(upper - upper.mean()).argmin() if np.median(upper) > 0 else np.sqrt(counts).sum(1).argmax()
    )
    log_factors = np.array([_trimmed_mean(sample, counts[reference]) for sample in counts])
    return np.asarray(totals * np.exp(log_factors - log_factors.mean()))


def _trimmed_mean(sample: np.ndarray, reference: np.ndarray) -> float:
    """Average the log ratios, without the outer 30% by ratio and 5% by abundance."""
    pair = np.array([sample, reference])
    totals, shared = pair.sum(1, keepdims=True), pair[:, pair.all(0)]
    logs, keep = np.log(shared / totals), np.ones(shared.shape[1], bool)
    for values, trim in ((logs[0] - logs[1], 0.3), (logs[0] + logs[1], 0.05)):
        place, cut = ranks(values), int(len(values) * trim)
        keep &= (place >= cut + 1) & (place <= len(values) - cut)
    precision = keep / ((1 / shared - 1 / totals).sum(0) + 1e-300)
    return float(precision @ (logs[0] - logs[1]) / precision.sum()) if keep.any() else 0.0


def log_cpm(counts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Add a prior count in proportion to each sample's size, so that a zero has one value in all."""
    prior = _PRIOR_COUNT * sizes[:, None] / sizes.mean()
    return np.asarray(np.log2((counts + prior) / (sizes[:, None] + 2 * prior) * 1e6))
