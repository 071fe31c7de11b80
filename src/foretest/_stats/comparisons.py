"""Statistics on held-out observations x responses. Larger is more evidence, and 0 is none."""

import numpy as np
from scipy import special

from foretest._stats.tails import t_log_tail

_MIN_SANDWICH = 0.8  # Tuned: the sandwich is at least this share of its value without a fitted slope,
# which would explain the variance away where a few observations carry the sum.
MIN_RESIDUAL_SHARE = 1e-3  # Limit: of 1 - leverage, which is 0 for an observation that is fitted exactly.
_MAX_PERMUTATION_P = 0.999  # Limit: keeps the normal score finite.
_SKEW_ERRORS = 5  # Tuned: a skewness below this over sqrt(n) may be chance, even for Cauchy noise.
_MAX_SYMMETRIC_SKEW = 0.5  # Tuned: the cap on that threshold, which applies below 100 observations.
_ENTRIES_PER_BATCH = 2**22  # Speed: bounds the memory of the permutations.


def covariance_z(
    residuals: np.ndarray, predictions: np.ndarray, dof: float, leverage: np.ndarray
) -> np.ndarray:
    """Studentise `S = sum(r f)`, where residuals r and predictions f have had the same terms regressed out.

    The result is the weaker of two z-scores. The first divides S by the root of the HC2 sandwich
    `sum(f^2 e^2 / (1 - leverage))` (MacKinnon and White 1985), with e what the slope of r on f leaves. It
    holds for uneven noise, but collapses where a skewed response happens to lack its rare large values. The
    second, `correlation_z`, holds there.
    """
    size = np.square(predictions).sum(0)
    total = np.einsum("ij,ij->j", residuals, predictions)
    weights = 1 / np.maximum(1 - leverage, MIN_RESIDUAL_SHARE)
    products = residuals * predictions
    under_null = weights @ np.square(products)
    products -= total / (size + 1e-300) * np.square(predictions)
    sandwich = np.maximum(weights @ np.square(products), _MIN_SANDWICH * under_null)
    pooled = np.abs(correlation_z(residuals, predictions, dof))
    return np.asarray(np.sign(total) * np.minimum(np.abs(_ratio(total, sandwich)), pooled))


def correlation_z(first: np.ndarray, second: np.ndarray, dof: float) -> np.ndarray:
    """Return the t test of the correlation c of two residuals, as `z^2 = -(dof - 3/2) log(1 - c^2)`."""
    total, *squares = (
        np.einsum("ij,ij->j", *pair) for pair in ((first, second), (first,) * 2, (second,) * 2)
    )
    explained = np.minimum(np.square(_ratio(total, squares[0] * squares[1])), 1 - 1e-12)
    return np.asarray(np.sign(total) * np.sqrt((1.5 - dof) * np.log1p(-explained)))


def paired_z(null_losses: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Return the paired t statistic, as the normal score of its p-value."""
    gains = null_losses - losses
    t = _ratio(gains.mean(0), gains.var(0, ddof=1) / len(gains))
    return np.asarray(-np.sign(t) * special.ndtri_exp(t_log_tail(np.abs(t), len(gains) - 1)))


def two_sample_z(
    null_losses: np.ndarray, losses: np.ndarray, n_permutations: int | None, rng: np.random.Generator
) -> np.ndarray:
    """Compare the sums over two equal samples with those over random halves of both.

    Without `n_permutations`, the sum is taken as normal with its exact permutation variance.
    """
    pooled = np.vstack([null_losses, losses])
    pooled -= pooled.mean(0)
    observed = pooled[: len(losses)].sum(0)
    variance = np.square(pooled).sum(0) * len(losses) / (2 * (len(pooled) - 1))
    if n_permutations is None:
        return _ratio(observed, variance)
    as_large = np.zeros(len(observed))
    step = max(1, _ENTRIES_PER_BATCH // len(pooled))
    for first in range(0, n_permutations, step):
        halves = np.tile(np.repeat([1.0, 0.0], len(losses)), (min(step, n_permutations - first), 1))
        as_large += (rng.permuted(halves, axis=1) @ pooled >= observed - 1e-9 * np.sqrt(variance)).sum(0)
    # The observed halves count as one draw, or a p-value could be 0.
    return np.asarray(-special.ndtri(np.minimum((as_large + 1) / (n_permutations + 1), _MAX_PERMUTATION_P)))


def ranks(values: np.ndarray) -> np.ndarray:
    """Rank each column, with ties at their mean rank."""
    from scipy.stats import rankdata

    return np.asarray(rankdata(values, axis=0))


def is_skewed(values: np.ndarray) -> np.ndarray:
    """Whether each column has a large Kelley's skewness, `(q10 + q90 - 2 q50) / (q90 - q10)`."""
    low, middle, high = np.quantile(values, [0.1, 0.5, 0.9], axis=0)
    threshold = min(_SKEW_ERRORS / np.sqrt(len(values)), _MAX_SYMMETRIC_SKEW)
    return np.asarray(np.abs(low + high - 2 * middle) >= threshold * (high - low))


def _ratio(total: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return np.asarray(np.where(variance > 0, total, 0) / np.sqrt(np.where(variance > 0, variance, 1)))
