"""The one rule for cells whose antibody library failed: they have no counts, or a few stray ones."""

import numpy as np

_MIN_DETECTED = 5
"""Limit: where a typical cell detects fewer antibodies, a cell with none is an honest observation."""
_FAILED_SHARES = (0.15, 0.05)
"""Tuned on four PBMC panels, thinned and with planted failures: a failed cell has at most the first share of
a typical cell's summed logs, or the second if honest cells come too near the first."""


def failed_cells(values: np.ndarray) -> np.ndarray:
    """Mark them among cells x antibodies, which are log1p counts or were normalised for each antibody.

    A failed cell has few antibodies above their lowest value, and none far above. Leaving out honest cells of
    that kind would select on the outcome. So a typical cell must detect several antibodies, and the failed
    cells must stand apart: a faint panel has more cells just above them than among them.
    """
    excess = values - np.fmin.reduce(values, axis=0)
    np.fmax(excess, 0, out=excess)  # What is missing becomes 0.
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
    for limit in np.multiply(_FAILED_SHARES, usual_total):
        is_failed = is_narrow & (total <= limit) & (brightest <= usual_brightest / 2)
        is_near = is_narrow & ~is_failed & (total <= 2 * limit + two_counts)
        # One cell alone may simply be the lowest, unless it is all zeros.
        if is_failed.sum() > max(2 * is_near.sum(), int(values[is_failed].any())):
            return np.asarray(is_failed)
    return none
