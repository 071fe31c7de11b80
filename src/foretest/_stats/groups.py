"""Statistics whose unit is a group of observations, such as a donor. Arrays are groups x responses."""

import numpy as np
from scipy import special

from foretest._stats.tails import t_log_tail

_PRIOR_SKEWNESS = 2.0  # Tuned: that of the exponential distribution, which few groups cannot rule out.
_PRIOR_GROUPS = 10  # Tuned: on normal and exponential slopes, as is the next. The weight of that prior.
_MAX_WIDENING = 2.0  # Tuned: the most by which skew widens the standard error.
_MIN_DOF = 1e-3  # Limit: where one group has all the weight, t gives a p-value of about a half.


def mean_slope_z(covariances: np.ndarray, squares: np.ndarray, damping: np.ndarray) -> np.ndarray:
    """Test whether the groups' slopes `b = covariances / squares` have a positive mean, by a t test.

    The weights w are proportional to `squares / (squares + damping)` and sum to 1, so large groups count
    alike and tiny ones count little. They must not depend on the response. The mean `m = sum(w b)` has the
    HC2 variance `sum(w^2 (b - m)^2 / (1 - w))` (MacKinnon and White 1985), on `G - 1` degrees of freedom,
    where `G = 1 / sum(w^2)`. With equal weights that is Student's test.

    If rare groups have large negative slopes, a sample without them has a high mean and a low variance. For
    a skewness of -k, t is then too large by about the factor `1 + k t / (3 sqrt(G))`, from the first term of
    its Edgeworth expansion, and it is divided by that. k is the sample's, shrunk towards a cautious prior.
    """
    weights = squares / (squares + damping + 1e-300)
    weights /= weights.sum(0) + 1e-300
    slopes = covariances / (squares + 1e-300)
    mean = (weights * slopes).sum(0)
    deviations = weights * (slopes - mean)
    error = np.sqrt((np.square(deviations) / np.maximum(1 - weights, 1e-12)).sum(0))
    count = 1 / np.maximum(np.square(weights).sum(0), 1 / len(weights))
    t = np.abs(mean) / (error + 1e-12 * np.abs(mean) + 1e-300)

    unit = deviations / (np.linalg.norm(deviations, axis=0) + 1e-300)
    skewness = np.sqrt(count) * (unit**3).sum(0)
    left_skew = (_PRIOR_GROUPS * _PRIOR_SKEWNESS - count * skewness) / (_PRIOR_GROUPS + count)
    widening = np.clip(1 + left_skew * t / (3 * np.sqrt(count)), 1, _MAX_WIDENING)
    t /= np.where(mean > 0, widening, 1)
    return np.asarray(-np.sign(mean) * special.ndtri_exp(t_log_tail(t, np.maximum(count - 1, _MIN_DOF))))


def ratio_variance(influence: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Return the jackknife variance of a ratio of sums R, widened from Student's 95% interval to the normal.

    A group's `influence` is its numerator minus R times its denominator.
    """
    count = len(influence)
    total = denominators.sum(0)
    changes = influence / (np.maximum(total - denominators, 1e-12 * total) + 1e-300)
    widening = special.stdtrit(count - 1, 0.975) / special.ndtri(0.975)
    return np.asarray(np.square(changes).sum(0) * (count - 1) / count * widening**2)
