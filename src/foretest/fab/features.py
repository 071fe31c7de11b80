"""Side information in the form that the linking models take."""

from __future__ import annotations

import numpy as np

_MOST_BENT = 100


def standardised(features: np.ndarray) -> np.ndarray:
    """Return a constant and the features that vary, with variance 1. A missing value becomes the mean."""
    is_known = ~np.isnan(features)
    filled = np.where(is_known, features, 0)
    mean = filled.sum(0) / np.maximum(is_known.sum(0), 1)
    centred = (filled - mean) * is_known
    spread = np.sqrt(np.einsum("ij,ij->j", centred, centred) / len(centred))
    varies = spread > 1e-10 * np.abs(mean)
    return np.column_stack([np.ones(len(features)), centred[:, varies] / spread[varies]])


def with_bends(terms: np.ndarray) -> np.ndarray:
    """Add the sizes of the first features, so that an effect may rise at both ends."""
    sizes = np.abs(terms[:, 1 : 1 + _MOST_BENT])
    sizes -= sizes.mean(0)
    return np.column_stack(
        [terms, sizes / np.maximum(np.sqrt(np.einsum("ij,ij->j", sizes, sizes) / len(sizes)), 0.1)]
    )


def nearest_orthonormal(terms: np.ndarray) -> np.ndarray:
    """Return U V' of the singular value decomposition, whose columns still resemble the features."""
    squares, turn = np.linalg.eigh(terms.T @ terms)
    keep = squares > 1e-8 * squares.max()
    return np.asarray(terms @ (turn[:, keep] / np.sqrt(squares[keep]) @ turn[:, keep].T))
