"""False discovery rates that spend more where the features promise more."""

from __future__ import annotations

import numpy as np
from scipy import special

from foretest.stats.fdr import Correction, qvalues

_LEAST_HYPOTHESES = 200
_MOST_FITTED = 50_000
_EVEN_SHARE = 0.1
_NULL_MARGIN = 0.05


def fitted_weights(pvalues: np.ndarray, promise: np.ndarray) -> np.ndarray:
    """Return weights of mean 1: the root of the odds of a signal, in a logistic two-groups model.

    Its one slope lets the data set the weights' strength, and leaves a single p-value almost no say.
    """
    from scipy.optimize import minimize

    if len(pvalues) < _LEAST_HYPOTHESES or not np.ptp(promise):
        return np.ones(len(pvalues))
    scores = (promise - promise.mean()) / promise.std()
    kept = slice(None, None, 1 + len(pvalues) // _MOST_FITTED)
    score, log_p = scores[kept], np.log(np.maximum(pvalues[kept], 1e-8))

    def deviance(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        intercept, slope, shape = parameters
        share, density = special.expit(intercept + slope * score), shape * np.exp((shape - 1) * log_p)
        mixture = 1 - share + share * density
        pull = (density - 1) * share * (1 - share) / mixture
        gradient = [pull.sum(), pull @ score - slope / 4, (share * density / mixture) @ (1 / shape + log_p)]
        return (slope**2 / 8 - np.log(mixture).sum()) / len(score), -np.array(gradient) / len(score)

    intercept, slope, _ = minimize(
        deviance, [-1, 0, 0.3], jac=True, method="L-BFGS-B", bounds=[(-8, 4), (0, 6), (0.05, 0.5)], tol=1e-7
    ).x
    weights = np.exp(np.clip(intercept + slope * scores, -9, 2.2) / 2)
    return np.asarray((1 - _EVEN_SHARE) * weights / weights.mean() + _EVEN_SHARE)


def weighted_qvalues(
    pvalues: np.ndarray, weights: np.ndarray | float, correction: Correction, *, fits_null_share: bool
) -> np.ndarray:
    """Adjust `p / weight`. Storey's null share gets a margin, since shared noise makes it vary."""
    null_share, count = 1.0, len(pvalues)
    if correction == "storey" or (fits_null_share and correction == "bh"):
        estimate = 2 * (np.max(weights) + np.sum(weights * (pvalues > 0.5))) / count
        null_share = min(estimate + _NULL_MARGIN + np.sqrt(np.mean(np.square(weights)) / count), 1)
    return qvalues(np.minimum(pvalues * (null_share / weights), 1), "by" if correction == "by" else "bh")
