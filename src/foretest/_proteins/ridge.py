"""Ridge regression of many proteins at once, each with its own penalty and its own missing values."""

from typing import NamedTuple

import numpy as np

from foretest._compute.parallel import stop_if_asked
from foretest._stats.linalg import eigenpairs

_PENALTIES = np.logspace(-2, 3, 16)
"""Limit: in units of the features' total variance. The largest leaves little but the mean."""
_PENALTY_ROWS = 5000
"""Speed: the penalty is chosen by the errors of about this many cells."""
_FILLED_SHARE = 0.02
"""Speed: a protein that is missing in fewer cells gets its mean there, and needs no fit of its own."""
_CUTOFF = 1e-6  # Limit: smaller eigenvalues, relative to the largest, are the rounding of float32.


class Ridge(NamedTuple):
    """A linear function for each protein."""

    slopes: np.ndarray
    intercepts: np.ndarray

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return cells x proteins."""
        return np.asarray(features @ self.slopes + self.intercepts)


def fit_ridge(
    features: np.ndarray, proteins: np.ndarray, min_penalty: float = 0.0
) -> tuple[Ridge, np.ndarray]:
    """Return the fit, and each cell's prediction by a fit that has not seen its proteins.

    Each protein needs two known values, or else it is predicted as 0.
    """
    is_known = ~np.isnan(proteins)
    means = np.nansum(proteins, 0, dtype=float) / np.maximum(is_known.sum(0), 1)
    filled = np.where(is_known, proteins, means).astype(np.float32)
    is_known[:, is_known.mean(0) > 1 - _FILLED_SHARE] = True
    patterns: dict[bytes, list[int]] = {}
    for column in np.flatnonzero(is_known.sum(0) > 1).tolist():
        patterns.setdefault(is_known[:, column].tobytes(), []).append(column)

    ridge = Ridge(np.zeros((features.shape[1], len(means)), np.float32), np.zeros(len(means), np.float32))
    held_out = np.zeros_like(filled)
    penalties = _PENALTIES[min_penalty <= _PENALTIES]
    for columns in patterns.values():
        rows = is_known[:, columns[0]]
        known = np.ix_(rows, columns)
        part, held_out[known] = _fit_complete(features[rows], filled[known], penalties)
        held_out[np.ix_(~rows, columns)] = part.predict(features[~rows])
        ridge.slopes[:, columns] = part.slopes
        ridge.intercepts[columns] = part.intercepts
    return ridge, held_out


def _fit_complete(x: np.ndarray, y: np.ndarray, penalties: np.ndarray) -> tuple[Ridge, np.ndarray]:
    """Choose each protein's penalty by its leave-one-out error. `x` and `y` are overwritten.

    With centred `x = U D^(1/2) V'`, the penalty `l` shrinks direction `k` by `s_k = d_k / (d_k + l)`. The fit
    is `U S U'y`, and cell `i` has the leverage `h_i = 1/n + sum_k s_k U_ik^2`. Its residual, had it been left
    out, is its residual over `1 - h_i` (Allen, Technometrics 16:125, 1974). So one decomposition serves all
    penalties and proteins.
    """
    stop_if_asked()
    centre = x.mean(0, dtype=float).astype(np.float32)
    means = y.mean(0, dtype=float).astype(np.float32)
    x -= centre
    y -= means
    if len(x) < x.shape[1]:
        eigenvalues, left = eigenpairs((x @ x.T).astype(float), _CUTOFF)
        left = left.astype(np.float32)
        to_slopes = x.T @ (left / eigenvalues).astype(np.float32)
    else:
        eigenvalues, right = eigenpairs((x.T @ x).astype(float), _CUTOFF)
        to_slopes = (right / np.sqrt(eigenvalues)).astype(np.float32)
        left = x @ to_slopes
    projected = left.T @ y
    penalties = penalties * eigenvalues.sum() / len(x)
    shrinkage = (eigenvalues[:, None] / (eigenvalues[:, None] + penalties)).astype(np.float32)
    step = 1 + len(x) // _PENALTY_ROWS
    leverages = 1 / len(x) + np.vstack([np.square(part) @ shrinkage for part in np.array_split(left, step)])

    sample = np.ascontiguousarray(left[::step])
    errors = [
        np.square((y[::step] - sample @ (factors[:, None] * projected)) / (1 - leverage[:, None])).sum(0)
        for factors, leverage in zip(shrinkage.T, leverages[::step].T, strict=True)
    ]
    best = np.argmin(errors, 0)
    shrunk = shrinkage[:, best] * projected
    slopes = to_slopes @ shrunk
    residuals = (y - left @ shrunk) / (1 - leverages[:, best])
    return Ridge(slopes, means - centre @ slopes), means + y - residuals
