"""How much of a gene is spatial, and over what distance: both read from its Moran's I at each scale."""

from __future__ import annotations

import numpy as np
from scipy import special

_LENGTHS_PER_OCTAVE = 8
_MODEL_ERROR = 0.1
"""How far, as a share of the largest Moran's I, a real correlation may stray from the Gaussian's shape."""
_CHANCE_Z = 2.0
"""About the largest z-score that chance gives over the scales."""


def variance_explained(moran: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Estimate, at each scale, the squared correlation of residuals with their leave-one-out predictions.

    A prediction keeps the share `noise` of its neighbours' own variance. The rest of its variance is the
    covariance among them. They lie root 2 widths apart, so that is read between this scale and the next.
    It can be several times too high: good enough to choose a scale, at which `held_out` measures.
    """
    moran = np.clip(np.nan_to_num(moran), 0, 1)
    wider = np.column_stack([moran[:, 1:], moran[:, -1]])
    among = np.sqrt(moran * np.maximum(wider, moran / 4))
    return np.asarray(np.minimum(moran**2 / (noise + (1 - noise) * among + 1e-30), moran))


def fit_correlation(
    moran: np.ndarray, error: np.ndarray, widths: np.ndarray, dimensions: int
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a correlation `a exp(-distance^2 / 2 l^2)` to each gene's Moran's I, which may have NaN.

    Under a Gaussian kernel, that averages to `a (1 + width^2 / l^2)^(-dimensions / 2)`. Returns l, and the
    fitted Moran's I at the gene's narrowest kernel: the share of its variance that is spatial.
    """
    octaves = np.log2(widths[-1] / widths[0]) + 2
    lengths = np.geomspace(widths[0] / 2, 2 * widths[-1], round(octaves * _LENGTHS_PER_OCTAVE) + 1)
    curves = (1 + (widths[:, None] / lengths) ** 2) ** (-dimensions / 2)
    is_measured = ~np.isnan(moran)
    moran, error = np.where(is_measured, moran, 0), np.where(is_measured, error, np.inf)
    # Without the second term, the widest scale, which has the least sampling error, would decide alone.
    weights = 1 / (error**2 + (_MODEL_ERROR * np.maximum(moran - 2 * error, 0).max(1, keepdims=True)) ** 2)
    best = ((weights * moran) @ curves / np.sqrt(weights @ curves**2)).argmax(1)
    curve = curves.T[best]
    amplitude = (weights * moran * curve).sum(1) / (weights * curve**2).sum(1)
    # The best of several scales overstates a pattern that is barely seen.
    shrinkage = 1 - _CHANCE_Z**2 / np.maximum((moran / error).max(1), _CHANCE_Z) ** 2
    spatial_share = shrinkage * amplitude * curves[is_measured.argmax(1), best]
    return lengths[best], np.maximum(spatial_share, 0)


def fold_change(log_variance: np.ndarray) -> np.ndarray:
    """Return the ratio of the 90th to the 10th percentile of a log-normal mean."""
    return np.asarray(np.exp(2 * special.ndtri(0.9) * np.sqrt(log_variance)))
