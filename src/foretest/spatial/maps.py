"""A gene's expression over the slide, as observed and as position predicts it."""

from __future__ import annotations

import numpy as np

from foretest.spatial.lanes import in_lanes, new_stack
from foretest.spatial.residuals import fill_values, score_gain
from foretest.spatial.scales import Scale
from foretest.spatial.slide import Slide, SlideData

_LEAST_SIZE_FACTOR = 0.1
"""One count in a nearly empty spot must not outshine the tissue."""


def expression_map(data: SlideData, slide: Slide, gene: int) -> tuple[np.ndarray, np.ndarray]:
    """Return observed and fitted values at `slide.rows`: counts at the mean depth, or the input's units."""
    design, fit = slide.design, slide.fit
    size_factor = design.class_size_factor[design.spot_class]
    counts = slide.values[:, [gene]].toarray().ravel()
    rate = fit.rate[gene][design.level]
    fitted = rate
    if fit.is_testable[gene]:
        lanes, stack = in_lanes(np.array([gene])), new_stack(1, len(counts))
        fill_values(slide.values, lanes, stack)
        slide.to_residuals(stack, lanes)
        weight = 1 / (1 + fit.dispersion[gene] * rate * size_factor)
        residuals = stack[0, :, 0] / score_gain(fit, lanes)[0, 0]
        null_rate = (counts - residuals / weight) / size_factor
        fitted = null_rate + rate * _fold_change(slide.scales, residuals, weight * rate * size_factor)
    if slide.is_counts:
        return counts / np.maximum(size_factor, _LEAST_SIZE_FACTOR), np.maximum(fitted, 0)
    observed = data.values[:, [gene]].toarray().ravel()[slide.rows]
    return observed, observed.min() + fitted * np.ptp(observed) / max(counts.max(), 1e-30)


def _fold_change(scales: list[Scale], residuals: np.ndarray, information: np.ndarray) -> np.ndarray:
    """Return the relative excess over the null, at the scale that best predicts each spot from the others."""
    columns = np.column_stack([residuals, information]).astype(np.float32)
    padding = 0.1 * information.mean()
    best_gain, best_step, best = 0.0, 0, np.zeros(len(residuals))
    for step, scale in enumerate(scales):
        excess, mass = scale.neighbour_sums(columns).T
        predicted = excess / (mass + padding)
        agreement, size = residuals @ predicted, information @ predicted**2
        shrinkage = np.clip(agreement / (size + 1e-300), 0, 1)
        if (gain := shrinkage * (2 * agreement - shrinkage * size)) > best_gain:
            best_gain, best_step, best = gain, step, shrinkage * predicted
    # A wide kernel is constant within its bins. Narrower ones smooth away their edges.
    for scale in scales[max(best_step - 2, 0) : best_step] if best_step > 1 else ():
        total, mass = (scale.neighbour_sums(np.column_stack([best, np.ones(len(best))]))).T
        best = (total + best) / (mass + 1)
    return best
