"""How much of a gene is spatial, and over what distance: both read from its Moran's I at each scale."""

from __future__ import annotations

import numpy as np

_LENGTHS_PER_OCTAVE = 8
_MODEL_ERROR = 0.1


def variance_explained(moran: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Estimate, at each scale, the squared correlation of residuals with their leave-one-out predictions.

    A prediction keeps the share `noise` of its neighbours' own variance. The rest of its variance is the
    covariance among them. They lie root 2 widths apart, so that is read between this scale and the next.
    It can be several times too high: good enough to choose a scale, at which `held_out` measures.
    """
    moran = np.clip(moran, 0, 1)
    wider = np.column_stack([moran[:, 1:], moran[:, -1]])
    among = np.sqrt(moran * np.maximum(wider, moran / 4))
    return np.asarray(np.minimum(moran**2 / (noise + (1 - noise) * among), moran))


def correlation_length(
    moran: np.ndarray, error: np.ndarray, widths: np.ndarray, dimensions: int
) -> np.ndarray:
    """Fit the length l of a correlation `exp(-distance^2 / 2 l^2)` to each gene's Moran's I.

    Under a Gaussian kernel, that correlation averages to `(1 + width^2 / l^2)^(-dimensions / 2)`.
    """
    octaves = np.log2(widths[-1] / widths[0]) + 2
    lengths = np.geomspace(widths[0] / 2, 2 * widths[-1], round(octaves * _LENGTHS_PER_OCTAVE) + 1)
    curves = (1 + (widths[:, None] / lengths) ** 2) ** (-dimensions / 2)
    # Without the second term, the widest scale, which has the least sampling error, would decide alone.
    weights = 1 / (error**2 + (_MODEL_ERROR * np.maximum(moran - 2 * error, 0).max(1, keepdims=True)) ** 2)
    return np.asarray(lengths[((weights * moran) @ curves / np.sqrt(weights @ curves**2)).argmax(1)])
