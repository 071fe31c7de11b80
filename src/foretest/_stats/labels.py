"""Tests of a covariance in which one side takes two values, such as cases and controls.

`covariance_z` cannot exceed about the root of the number of cases, however far they lie from the controls.
Arrays are observations x responses, and the residuals of both sides have had the same terms regressed out.
"""

import numpy as np
from scipy import special

from foretest._stats.comparisons import MIN_RESIDUAL_SHARE, correlation_z
from foretest._stats.tails import t_log_tail

_MIN_Z = 1.0  # Speed: a smaller z-score of the correlation is far from significant by any test.
_ROUNDING = 1e-6  # Limit: values within this share of their range are tied.
_MIN_DISTINCT = 0.9  # Tuned: with fewer distinct values, the cases could be tied by chance.
_MIN_RATE = 0.25  # Tuned: a fitted probability is at least this share of the rarer value's frequency.
_TILTS = (1e-2, 1e3)  # Limit: the range of the saddlepoint, in reciprocal standard deviations.
_HALVINGS = 14  # Speed: these find the saddlepoint to 0.1%.


def label_z(
    y: np.ndarray, residuals: np.ndarray, f: np.ndarray, left: np.ndarray, dof: float, leverage: np.ndarray
) -> np.ndarray:
    """Return a z-score for each column, or NaN where no test for labels applies.

    `residuals` and `left` are the residuals of `y` and `f`. A `y` with two values has a known distribution
    given its mean. Either side with two values gets Welch's test, if the other is continuous. Neither test
    may exceed that of the correlation, which holds where the other side is skewed.
    """
    z = np.full(y.shape[1], np.nan)
    ceiling = correlation_z(residuals, left, dof)
    for column in np.flatnonzero(ceiling > _MIN_Z):
        response, prediction = _on_unit_range(y[:, column]), _on_unit_range(f[:, column])
        e, g = residuals[:, column], left[:, column]
        if _is_label(response):
            z[column] = _bernoulli_z(response, e / np.ptp(y[:, column]), g)
            if _is_continuous(prediction):
                z[column] = max(z[column], _welch_z(response > 0.5, e, g, leverage))
        elif _is_label(prediction) and _is_continuous(response):
            z[column] = _welch_z(prediction > 0.5, g, e, leverage)
    return np.asarray(np.minimum(z, ceiling))


def _on_unit_range(values: np.ndarray) -> np.ndarray:
    return np.asarray((values - values.min()) / (float(np.ptp(values)) + 1e-300))


def _is_label(values: np.ndarray) -> bool:
    return not ((values > _ROUNDING) & (values < 1 - _ROUNDING)).any()


def _is_continuous(values: np.ndarray) -> bool:
    return bool((np.diff(np.sort(values)) > _ROUNDING / len(values)).mean() >= _MIN_DISTINCT)


def _bernoulli_z(y: np.ndarray, residuals: np.ndarray, weights: np.ndarray) -> float:
    """Return the normal score of `S = sum(g (y - p))`, for weights g and independent y of 0 and 1.

    The probabilities p are the fit `y - residuals`, kept away from 0 and 1. S has the cumulant generating
    function `K(s) = sum(log(1 - p + p exp(s g)) - s p g)`, and the score is `r + log(v / r) / r`, with r and
    v as in `chi2_log_tail`. S is first lowered by half of the widest gap between weights, for continuity.
    """
    floor = _MIN_RATE * min(y.mean(), 1 - y.mean())
    p = np.clip(y - residuals, floor, 1 - floor)
    g = weights / np.sqrt(np.square(weights) @ (p * (1 - p)))
    total = min(g @ residuals, g @ (y - p)) - np.diff(np.sort(g)).max() / 2
    if total < _MIN_Z:
        return float(total)
    log_odds = special.logit(p)
    low, high = _TILTS
    for _ in range(_HALVINGS):
        tilt = np.sqrt(low * high)
        tilted = special.expit(log_odds + tilt * g)
        low, high = (tilt, high) if g @ (tilted - p) < total else (low, tilt)
    cumulant = (np.logaddexp(0, log_odds + tilt * g) + np.log1p(-p) - tilt * p * g).sum()
    root = np.sqrt(2 * (tilt * total - cumulant))
    wald = tilt * np.sqrt(np.square(g) @ (tilted * (1 - tilted)))
    return float(root + np.log(wald / root) / root)


def _welch_z(is_case: np.ndarray, label: np.ndarray, other: np.ndarray, leverage: np.ndarray) -> float:
    """Return the normal score of the slope of `other` on `label`, which without terms is Welch's t.

    Its variance is the HC2 sandwich, with a part from each class. Satterthwaite's degrees of freedom are
    taken for those parts, and for the ones that even noise would give. The smaller count is used, since a few
    cases that agree by chance would otherwise hand their degrees of freedom to the controls.
    """
    shares = np.square(label) / (label @ label)
    free = np.maximum(1 - leverage - shares, MIN_RESIDUAL_SHARE)
    total = label @ other
    squares = np.square(label * (other - total / (label @ label) * label)) / free
    parts, even_parts = np.bincount(is_case, squares, 2) + 1e-300, np.bincount(is_case, shares, 2)
    class_dofs = np.bincount(is_case, shares * free, 2) ** 2 / np.bincount(
        is_case, shares**2 * free + 1e-300, 2
    )
    dof = min(1 / (np.square(each / each.sum()) / (class_dofs + 1e-30)).sum() for each in (parts, even_parts))
    return float(-special.ndtri_exp(t_log_tail(total / np.sqrt(parts.sum()), dof)))
