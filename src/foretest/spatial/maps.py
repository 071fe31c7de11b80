"""A gene's expression over the slide, as observed and as position predicts it."""

from __future__ import annotations

import numpy as np

from foretest.spatial.residuals import score_gain, score_weights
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
        residuals, excess = (part[:, 0] for part in fold_changes(slide, np.array([gene])))
        null_rate = (counts - residuals * (1 + fit.dispersion[gene] * rate * size_factor)) / size_factor
        fitted = null_rate + rate * excess
    if slide.is_counts:
        return counts / np.maximum(size_factor, _LEAST_SIZE_FACTOR), np.maximum(fitted, 0)
    observed = data.values[:, [gene]].toarray().ravel()[slide.rows]
    return observed, observed.min() + fitted * np.ptp(observed) / max(counts.max(), 1e-30)


def fold_changes(slide: Slide, genes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return spots x genes of score residuals, and of the relative excess over the null.

    Each gene is smoothed at the scale that best predicts each spot from the others.
    """
    residuals = np.ascontiguousarray(slide.residuals(genes) / score_gain(slide.fit, genes))
    information = score_weights(genes, slide.design, slide.fit).astype(np.float32)
    padding = 0.1 * information.mean(0)
    best_gain, best_step, best = np.zeros(len(genes)), np.zeros(len(genes), int), np.zeros_like(residuals)
    for step, scale in enumerate(slide.scales):
        predicted = scale.neighbour_sums(residuals) / (scale.neighbour_sums(information) + padding)
        agreement, size = (residuals * predicted).sum(0, float), (information * predicted**2).sum(0, float)
        shrinkage = np.clip(agreement / (size + 1e-300), 0, 1)
        gain = shrinkage * (2 * agreement - shrinkage * size)
        is_better = gain > best_gain
        best_gain[is_better], best_step[is_better] = gain[is_better], step
        best[:, is_better] = (shrinkage.astype(np.float32) * predicted)[:, is_better]
    # A wide kernel is constant within its bins. Narrower ones smooth away their edges.
    for step, scale in enumerate(slide.scales):
        if (is_blocky := (best_step > 1) & (step < best_step) & (step >= best_step - 2)).any():
            part = np.column_stack([best[:, is_blocky], np.ones(len(best), np.float32)])
            sums = scale.neighbour_sums(part) + part
            best[:, is_blocky] = sums[:, :-1] / sums[:, -1:]
    return residuals, best
