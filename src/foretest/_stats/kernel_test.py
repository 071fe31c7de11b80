"""Do residuals lie along a few directions more than noise would? A variance-component score test."""

import numpy as np
from scipy import special

from foretest._stats.comparisons import MIN_RESIDUAL_SHARE
from foretest._stats.tails import skewed_log_tail

_BISECTIONS = 50  # Speed: each halves the bracket of the saddlepoint.
_MIN_ROOT = 1e-3  # Limit: the saddlepoint formula is 0/0 at the mean, where the p-value is of no interest.
_MIN_VARIANCE_SHARE = 1e-4  # Limit: where one residual carries all, the rest is rounding error.
_N_LARGEST = 64  # Speed: the observations whose own terms are taken out of the third cumulant.
_ENTRIES_PER_BLOCK = 2**20  # Speed: the products of directions that are held at once.


def kernel_log_p(
    directions: np.ndarray, weights: np.ndarray, residuals: np.ndarray, dof: float, leverage: np.ndarray
) -> np.ndarray:
    """Return responses x kernels of log p-values for `Q = sum_k w_k (u_k'e)^2 = e'Ke`.

    The directions u are orthonormal, and have had the same terms regressed out as the residuals e. Each row
    of `weights` is one kernel K (Goeman et al. 2006, J. R. Statist. Soc. B 68:477). The result is the larger
    of two p-values, since each fails where the other holds:

    - `_pooled` takes the noise as normal and even. It fails where an outlier falls on an unusual observation.
    - `_sign_flipped` takes each residual's size as given. It fails where a cluster of observations happens
      to lack the rare large values of a skewed response.
    """
    total = np.square(residuals).sum(0)
    residuals = residuals / np.sqrt(np.where(total > 0, total, 1))
    statistics = np.square(residuals.T @ directions) @ weights.T
    variances = np.square(residuals) / np.maximum(1 - leverage, MIN_RESIDUAL_SHARE)[:, None]
    sandwich = _sandwich(directions, variances)
    log_p = []
    for q, w in zip(statistics.T, weights, strict=True):
        flipped = _sign_flipped(q, directions * np.sqrt(w), sandwich * np.sqrt(np.outer(w, w)), variances)
        log_p.append(np.maximum(_pooled(q, w, dof), flipped))
    return np.column_stack(log_p)


def _pooled(q: np.ndarray, weights: np.ndarray, dof: float) -> np.ndarray:
    """Return log P(Q / e'e > q), which is log P(sum_k (w_k - q) chi2_k > 0) with w = 0 for the other dof.

    With `C(s) = -sum log(1 - 2 s (w_k - q)) / 2` and `C'(s) = 0`, Barndorff-Nielsen's saddlepoint formula
    gives `1 - Phi(r + log(v / r) / r)`, where `r = sign(s) sqrt(-2 C(s))` and `v = s sqrt(C''(s))`.
    """
    counts = np.append(np.ones(len(weights)), dof - len(weights))
    q = np.clip(q, 1e-9 * weights.max(), (1 - 1e-9) * weights.max())
    terms = np.append(weights, 0) - q[:, None]
    low, high = 0.5 / terms.min(1), 0.5 / terms.max(1)
    for _ in range(_BISECTIONS):
        s = (low + high) / 2
        is_below = terms / (1 - 2 * s[:, None] * terms) @ counts < 0
        low, high = np.where(is_below, s, low), np.where(is_below, high, s)
    factors = 1 - 2 * s[:, None] * terms
    root = np.sqrt(np.maximum(np.log(factors) @ counts, _MIN_ROOT**2))
    wald = np.abs(s) * np.sqrt(2 * np.square(terms / factors) @ counts)
    correction = np.where(root > _MIN_ROOT, np.log(np.maximum(wald, 1e-300) / root) / root, 0)
    return np.asarray(special.log_ndtr(-np.sign(s) * (root + correction)))


def _sign_flipped(q: np.ndarray, scaled: np.ndarray, a: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Compare Q with its values under random signs of the residuals, by a chi-square with three moments.

    Let f_i be the rows of `scaled`, so that `K_ij = f_i'f_j`, and `A = sum_i v_i f_i f_i'` with v = e^2. With
    `d_i = v_i K_ii`, the mean is `sum d`, the variance `2 tr(A^2) - 2 sum d^2`, and the third cumulant
    `8 tr(A^3) - 8 sum_i (3 d_i v_i f_i'A f_i - 2 d_i^3)`. The terms of that sum are positive, so keeping only
    those with the largest d errs on the safe side.
    """
    diagonal = variances.T * np.square(scaled).sum(1)
    second = np.square(a).sum((1, 2)) + 1e-100
    variance = np.maximum(2 * (second - np.square(diagonal).sum(1)), _MIN_VARIANCE_SHARE * second)
    rows = np.argpartition(diagonal, -min(_N_LARGEST, len(scaled)), axis=1)[:, -_N_LARGEST:]
    d, v, f = np.take_along_axis(diagonal, rows, 1), np.take_along_axis(variances.T, rows, 1), scaled[rows]
    third = 8 * (a @ a * a).sum((1, 2)) - 8 * (3 * d * v * (f @ a * f).sum(2) - 2 * d**3).sum(1)
    df = np.clip(8 * (variance / np.maximum(third, 1e-100) ** (2 / 3)) ** 3, 1, len(a.T))
    return skewed_log_tail((q - diagonal.sum(1)) / np.sqrt(variance), df)


def _sandwich(directions: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return `U' diag(v) U` for each column v."""
    first, second = np.triu_indices(directions.shape[1])
    by_direction = np.ascontiguousarray(directions.T, np.float32)
    sums = np.zeros((len(first), variances.shape[1]))
    step = _ENTRIES_PER_BLOCK // len(first)
    for start in range(0, len(directions), step):
        block = by_direction[:, start : start + step]
        sums += (block[first] * block[second]) @ variances[start : start + step].astype(np.float32)
    sandwich = np.empty((variances.shape[1], directions.shape[1], directions.shape[1]))
    sandwich[:, first, second] = sandwich[:, second, first] = sums.T
    return sandwich
