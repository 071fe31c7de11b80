"""Recognise antibodies that were normalised in each cell and then scaled, which hides their counts."""

from itertools import islice

import numpy as np

_MIN_SPARE_CELLS = 10
"""Limit: with hardly more cells than antibodies, some sum of them is nearly constant by chance."""
_MAX_PAIRS, _N_ANCHORS = 50, 200
"""Speed: the pairs of antibodies, and the cells, through which a line is sought."""
_MIN_ON_LINE, _LINE_WIDTH, _LINE_CONTRAST = 7, 1e-5, 1e-3
"""Limit: a line holds this many more cells, whose slopes agree this well and so much better than is usual."""


def are_scaled_ratios(sample: np.ndarray) -> bool:
    """Whether a few thousand cells x antibodies, with NaN for missing, show either sign of that."""
    complete = sample[:, np.isnan(sample).mean(0) < 0.5].astype(float)
    complete = complete[~np.isnan(complete).any(1)]
    return bool(complete.size and (_has_fixed_sum(complete) or _has_equal_counts_on_a_line(complete)))


def _has_fixed_sum(values: np.ndarray) -> bool:
    """Whether a sum of the antibodies with positive weights is the same in all cells, as a CLR's is."""
    values = values[:, np.ptp(values, axis=0) > 0]
    if not 2 <= values.shape[1] < len(np.unique(values, axis=0)) - _MIN_SPARE_CELLS:
        return False
    variances, directions = np.linalg.eigh(np.corrcoef(values.T))
    weights = directions[:, 0]
    return bool(variances[0] < 1e-4 * variances[1] and (weights * weights[0] > 0).all())


def _has_equal_counts_on_a_line(values: np.ndarray) -> bool:
    """Whether values were normalised in each cell, and then shifted and scaled for each antibody.

    Cells in which two antibodies had equal counts then lie exactly on a line, though their values hardly
    ever repeat. dsb has such lines too, many in parallel. So has the textbook CLR, but there they lie in
    mirrored pairs, as for ratios of 2:1 and 1:2.
    """
    is_above = values > values.min(0)
    n_distinct = np.array([len(np.unique(column)) for column in values.T])
    columns = np.flatnonzero(n_distinct > np.maximum(0.6 * is_above.sum(0), 10 * _MIN_ON_LINE))
    # Equal counts are commonest between faint antibodies, whose zeros recur, of like brightness.
    columns = columns[np.argsort(n_distinct[columns], kind="stable")]
    pairs = (
        [first, second]
        for step in range(1, len(columns))
        for first, second in zip(columns, columns[step:], strict=False)
    )
    is_like_clr = []
    for pair in islice(pairs, _MAX_PAIRS):
        points = values[is_above[:, pair].all(1)][:, pair] / values[:, pair].std(0)
        # Cells that share a value lie on a line of their own.
        for axis in (0, 1):
            points = points[np.unique(points[:, axis].round(4), return_index=True)[1]]
        offsets = _offsets_from_fullest_line(points)
        if offsets is None:
            continue
        offsets = np.sort(offsets[np.abs(offsets) > 1e-3])
        parallels = offsets[3:][offsets[3:] - offsets[:-3] < _LINE_WIDTH]
        is_mirrored = np.abs(parallels[:, None] + parallels).min(1, initial=1) < 10 * _LINE_WIDTH
        if len(offsets) > len(points) / 2:
            is_like_clr.append(not len(parallels) or is_mirrored.mean() > 0.3)
    return bool(sum(is_like_clr) > len(is_like_clr) / 2)


def _offsets_from_fullest_line(points: np.ndarray) -> np.ndarray | None:
    """Return each point's signed distance from the rising line that holds most, if any holds enough."""
    if len(points) < 3 * _MIN_ON_LINE:
        return None
    anchors = points[:: 1 + len(points) // _N_ANCHORS]
    with np.errstate(invalid="ignore"):
        slopes = np.sort((points[:, 1] - anchors[:, 1:]) / (points[:, 0] - anchors[:, :1]), axis=1)
    lower = slopes[:, :-_MIN_ON_LINE]
    widths = slopes[:, _MIN_ON_LINE:] - lower
    usual_width = np.nanmedian(widths[:: _N_ANCHORS // 10])
    is_shared = (lower > 0.1) & (widths < np.minimum(_LINE_WIDTH * lower, _LINE_CONTRAST * usual_width))
    if not is_shared.any():
        return None
    anchor = is_shared.sum(1).argmax()
    slope = np.quantile(slopes[anchor, _MIN_ON_LINE // 2 :][is_shared[anchor].nonzero()], 0.5, method="lower")
    return np.asarray((points - anchors[anchor]) @ [-slope, 1] / np.hypot(slope, 1))
