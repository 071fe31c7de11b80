"""Smooth curves in one variable."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


def curve_basis(values: np.ndarray, quantiles: Sequence[float] = (0.1, 0.3, 0.5, 0.7, 0.9)) -> np.ndarray:
    """Expand one covariate into a natural cubic spline, so that its effect may bend."""
    knots = np.unique(np.quantile(values, quantiles))
    if len(knots) < 3:
        return values[:, None]
    cubes = np.maximum((values[:, None] - knots) / (knots[-1] - knots[0]), 0) ** 3
    slopes = (cubes[:, :-1] - cubes[:, -1:]) / (knots[-1] - knots[:-1])
    return np.column_stack([values, slopes[:, :-1] - slopes[:, -1:]])


def embedding_terms(embedding: np.ndarray) -> np.ndarray:
    """Add the squared distance from the centre. A spot's total bends with it, and so does every share."""
    return np.column_stack([embedding, np.square(embedding - embedding.mean(0)).sum(1)])
