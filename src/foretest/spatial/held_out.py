"""The variance that other spots explain, measured by predicting each spot from them.

Spot i of bin a is predicted by `(S_a - r_i) / mass_a`, where S is the kernel times the bins' sums of r. So
each bin's sums of r and of r^2 are all that the correlation with the predictions needs.
"""

from __future__ import annotations

import numpy as np

from foretest._kernel import kernel
from foretest.spatial.lanes import LANES, accumulate, fill, load, new_block, new_stack, splat, store
from foretest.spatial.scales import Scale

_TILE = 512


class HeldOutFit:
    """Leave-one-out kernel averages at one scale."""

    def __init__(self, scale: Scale) -> None:
        self.scale = scale
        mass = scale.smooth(scale.bins.sizes) - 1
        # The padding shrinks the prediction for a spot with hardly any neighbours.
        self._reciprocal_mass = (1 / (mass + 0.1)).astype(np.float32)

    def predict(self, values: np.ndarray) -> np.ndarray:
        """Predict each spot's value."""
        return np.asarray(self.scale.neighbour_sums(values) * self._reciprocal_mass[self.scale.bins.of_spot])

    def moments(self, residuals: np.ndarray) -> np.ndarray:
        """Pool a stack into two rows for each bin, unless the bins are spots."""
        bins = self.scale.bins
        if bins.are_spots:
            return residuals
        moments = new_stack(len(residuals), 2 * len(bins))
        _pool(residuals, bins.of_spot, moments)
        return moments

    def r2(self, moments: np.ndarray) -> np.ndarray:
        """Return blocks x lanes: the squared correlation with the predictions, or 0 if negative."""
        bins, pairs = self.scale.bins, self.scale.pairs
        graph = pairs.row, pairs.col, pairs.data, bins.sizes, self._reciprocal_mass
        sums = _prediction_sums(moments, 1 if bins.are_spots else 2, *graph, new_block(len(bins)))
        agreement, predicted, observed = sums.swapaxes(0, 1)
        return np.asarray(np.maximum(agreement, 0) ** 2 / (np.abs(predicted * observed) + 1e-30))


@kernel
def _pool(stack: np.ndarray, spot_bin: np.ndarray, moments: np.ndarray) -> None:
    for b in range(len(stack)):
        block, pooled = stack[b], moments[b]
        for spot in range(len(block)):
            value, row = load(block, spot), 2 * spot_bin[spot]
            store(pooled, row, load(pooled, row) + value)
            store(pooled, row + 1, load(pooled, row + 1) + value * value)


@kernel
def _prediction_sums(
    stack: np.ndarray,
    stride: int,
    rows: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    sizes: np.ndarray,
    reciprocal_mass: np.ndarray,
    around: np.ndarray,
) -> np.ndarray:
    sums = np.zeros((len(stack), 3, LANES))
    for b in range(len(stack)):
        moments = stack[b]
        fill(around, 0)
        for pair in range(len(weights)):
            row, column = rows[pair], columns[pair]
            store(around, row, load(around, row) + weights[pair] * load(moments, stride * column))
            store(around, column, load(around, column) + weights[pair] * load(moments, stride * row))
        for first in range(0, len(around), _TILE):
            agreement = predicted = observed = splat(0)
            for a in range(first, min(first + _TILE, len(around))):
                own = load(moments, stride * a)
                squares = own * own if stride == 1 else load(moments, 2 * a + 1)
                near, weight = load(around, a) + own, reciprocal_mass[a]
                agreement += weight * (own * near - squares)
                predicted += (weight * weight) * (near * (sizes[a] * near - own - own) + squares)
                observed += squares
            for row, total in enumerate((agreement, predicted, observed)):
                accumulate(sums[b], row, total)
    return sums
