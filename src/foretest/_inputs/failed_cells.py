"""The one rule for cells whose antibody library failed: they have no counts, or a few stray ones.

A cell that is negative for every marker of a small panel looks the same, and leaving it out would select on
the outcome. So an empty cell is kept unless the other cells' background, or its RNA, shows that it failed.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from foretest._inputs.values import as_counts

_MIN_DETECTED = 5
"""Limit: where a typical cell detects fewer antibodies, a cell with none is an honest observation."""
_EMPTY_SHARES = (0.15, 0.05)
"""Tuned on four PBMC panels, thinned and with planted failures: an empty cell has at most the first share of
a typical cell's summed logs, or the second if honest cells come too near the first."""
_MAX_CORRELATION, _MIN_CONTRAST = -0.2, np.log(4)
"""Limit: an antibody has negative cells if it correlates less with another, and is this much lower there."""
_MIN_BACKGROUND, _BACKGROUND_RATIO = 3.0, 4.0
"""Tuned on the same panels: the summed logs of a background that a cell cannot lack by chance, and how many
times the empty cells' it must be."""
_SAMPLED_CELLS = 1000
"""Speed: at most this many empty cells, and as many others, stand for all."""
_N_GENES, _N_COMPONENTS, _N_NEIGHBOURS = 500, 10, 30
"""Limit: enough to tell the main cell types apart."""
_MIN_AMONG_OTHERS, _MIN_AMONG_BRIGHT = 0.8, 0.5
"""Tuned on the same panels: the shares of the empty cells that must lie among other, and bright, cells."""


def failed_cells(values: np.ndarray, expression: Callable[[np.ndarray], sparse.csr_array]) -> np.ndarray:
    """Mark them among cells x antibodies, which are log1p counts or were normalised for each antibody.

    `expression` returns cells x genes for the given rows. It is called only if the antibodies leave doubt.
    """
    is_empty = empty_cells(values)
    if not is_empty.any():
        return is_empty
    rows = np.union1d(_sample(is_empty), _sample(~is_empty))
    excess, is_sampled_empty = _excess(values)[rows], is_empty[rows]
    if _lack_background(excess[is_sampled_empty], excess[~is_sampled_empty]):
        return is_empty
    rna = expression(rows)
    filled = np.flatnonzero(np.diff(rna.indptr))
    if _resemble_other_cells(rna[filled], is_sampled_empty[filled], excess[filled].sum(1)):
        return is_empty
    return np.zeros_like(is_empty)


def empty_cells(values: np.ndarray) -> np.ndarray:
    """Mark the cells that have few antibodies above their lowest value, and none far above.

    A typical cell must detect several antibodies, and the empty cells must stand apart: a faint panel has
    more cells just above them than among them.
    """
    excess = _excess(values)
    total, brightest, detected = excess.sum(1), excess.max(1), np.count_nonzero(excess, axis=1)
    none = np.zeros(len(values), bool)
    if not total.any():
        return none
    # The upper quartile is typical even if most cells have failed.
    usual_total, usual_brightest, usual_detected = (
        np.quantile(sign[total > 0], 0.75) for sign in (total, brightest, detected)
    )
    if usual_detected < _MIN_DETECTED:
        return none
    is_narrow = detected <= usual_detected / 2
    is_narrow[is_narrow] = (~np.isnan(values[is_narrow])).sum(1) >= _MIN_DETECTED
    two_counts = 2 * min(np.log(2), usual_total / usual_detected)
    for limit in np.multiply(_EMPTY_SHARES, usual_total):
        is_empty = is_narrow & (total <= limit) & (brightest <= usual_brightest / 2)
        is_near = is_narrow & ~is_empty & (total <= 2 * limit + two_counts)
        # One cell alone may simply be the lowest, unless it is all zeros.
        if is_empty.sum() > max(2 * is_near.sum(), int(values[is_empty].any())):
            return np.asarray(is_empty)
    return none


def _excess(values: np.ndarray) -> np.ndarray:
    """Return how far each value is above its antibody's lowest. What is missing becomes 0."""
    excess = values - np.fmin.reduce(values, axis=0)
    return np.asarray(np.fmax(excess, 0, out=excess))


def _sample(is_chosen: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(is_chosen)
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), _SAMPLED_CELLS)).astype(int)]


def _lack_background(empty: np.ndarray, others: np.ndarray) -> bool:
    """Say whether the empty cells are far below the ambient counts that negative cells have.

    The cells that are brightest for one antibody are negative for another that marks different cells. If all
    antibodies mark the same cells, no background can be seen.
    """
    centred = others - others.mean(0)
    centred /= np.maximum(np.linalg.norm(centred, axis=0), 1e-12)
    correlations = centred.T @ centred
    brightest = np.argsort(-others, axis=0, kind="stable")[: 1 + len(others) // 10]
    antibodies = np.arange(others.shape[1])
    positive = np.median(others[brightest, antibodies], axis=0)
    negative = np.median(others[brightest[:, correlations.argmin(1)], antibodies], axis=0)
    is_seen = (correlations.min(1) < _MAX_CORRELATION) & (positive - negative >= _MIN_CONTRAST)
    needed = max(_MIN_BACKGROUND, _BACKGROUND_RATIO * empty[:, is_seen].sum(1).mean())
    return bool(negative[is_seen].sum() >= needed)


def _resemble_other_cells(expression: sparse.csr_array, is_empty: np.ndarray, totals: np.ndarray) -> bool:
    """Say whether the empty cells lie among the others by their RNA, and many of them among bright ones.

    A cell lies among a class that has at least half of its overall share in the cell's nearest neighbours.
    """
    if is_empty.all() or not is_empty.any():
        return False
    points = _components(expression)
    distances = np.square(points).sum(1) - 2 * points[is_empty] @ points.T
    neighbours = np.argsort(distances, axis=1)[:, :_N_NEIGHBOURS]
    is_bright = ~is_empty & (totals >= np.quantile(totals[~is_empty], 0.75) / 2)
    among_others, among_bright = (
        np.mean(is_member[neighbours].mean(1) >= is_member.mean() / 2) for is_member in (~is_empty, is_bright)
    )
    return bool(among_others >= _MIN_AMONG_OTHERS and among_bright >= _MIN_AMONG_BRIGHT)


def _components(expression: sparse.csr_array) -> np.ndarray:
    """Return principal components of the log expression, apart from depth, which failure may follow."""
    from sklearn.utils.extmath import randomized_svd

    counts, kind, _ = as_counts(expression)
    if kind != "other values":
        totals = counts.sum(1)
        expression = sparse.csr_array(counts * (np.median(totals) / totals)[:, None]).log1p()
    variances = expression.power(2).mean(0) - expression.mean(0) ** 2
    profiles = expression[:, np.argsort(-variances, kind="stable")[:_N_GENES]].toarray()
    depth = np.vander(np.log(np.diff(expression.indptr)), 3)
    profiles = profiles - depth @ np.linalg.lstsq(depth, profiles, rcond=None)[0]
    return np.asarray(profiles @ randomized_svd(profiles, _N_COMPONENTS, random_state=0)[2].T)
