"""How wrong a prediction is. For a response of 0 and 1, a prediction is a probability."""

from __future__ import annotations

from typing import Literal

import numpy as np

Loss = Literal["squared", "huber", "cross_entropy", "hinge"]
DISCRETE_LOSSES = ("cross_entropy", "hinge")

_LEAST_PROBABILITY = 1e-3


def huber_threshold(y: np.ndarray) -> np.ndarray:
    """Return 1.345 robust standard deviations of each column, which costs 5% under normal noise."""
    deviations = np.abs(y - np.median(y, axis=0))
    typical = np.median(deviations, axis=0)
    # Where most values are tied, the others must set the scale.
    for column in np.flatnonzero((typical == 0) & deviations.any(0)):
        typical[column] = np.median(deviations[deviations[:, column] > 0, column])
    return np.asarray(1.345 * 1.4826 * typical)


def losses(loss: Loss, y: np.ndarray, predictions: np.ndarray, threshold: np.ndarray | None) -> np.ndarray:
    """Return the loss of each entry; `threshold` is Huber's."""
    if loss == "cross_entropy":
        return np.asarray(
            -np.log(np.clip(np.where(y > 0, predictions, 1 - predictions), _LEAST_PROBABILITY, 1))
        )
    if loss == "hinge":
        return np.asarray(np.maximum(1 - (2 * y - 1) * (2 * predictions - 1), 0))
    errors = np.abs(y - predictions)
    inner = errors if threshold is None else np.minimum(errors, threshold)
    return np.asarray(inner * (2 * errors - inner))
