"""The variance that other spots explain, measured by predicting each spot from them."""

from __future__ import annotations

import numpy as np

from foretest._kernel import kernel
from foretest.spatial.lanes import LANES, accumulate, fill, load, new_block, splat, store
from foretest.spatial.scales import Scale

_TILE = 512


class HeldOutFit:
    """Leave-one-out kernel averages at one scale."""

    def __init__(self, scale: Scale) -> None:
        self._scale = scale
        mass = scale.smooth(scale.bins.sizes) - 1
        # The padding shrinks the prediction for a spot with hardly any neighbours.
        self._reciprocal_mass = (1 / (mass + 0.1)).astype(np.float32)

    def r2(self, residuals: np.ndarray) -> np.ndarray:
        """Return blocks x lanes: the squared correlation with the predictions, or 0 if negative."""
        bins, pairs = self._scale.bins, self._scale.pairs
        graph = bins.of_spot, pairs.row, pairs.col, pairs.data, self._reciprocal_mass
        pooled = new_block(0 if bins.are_spots else len(bins))
        sums = _prediction_sums(residuals, *graph, pooled, new_block(len(bins)))
        agreement, predicted, observed = sums.swapaxes(0, 1)
        return np.asarray(np.maximum(agreement, 0) ** 2 / (predicted * observed + 1e-30))


@kernel
def _prediction_sums(
    stack: np.ndarray,
    spot_bin: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    reciprocal_mass: np.ndarray,
    buffer: np.ndarray,
    around: np.ndarray,
) -> np.ndarray:
    sums = np.zeros((len(stack), 3, LANES))
    for b in range(len(stack)):
        block = stack[b]
        # Spots that are their own bins come without a buffer.
        pooled = buffer if len(buffer) else block
        fill(buffer, 0)
        fill(around, 0)
        for spot in range(len(block) if len(buffer) else 0):
            store(pooled, spot_bin[spot], load(pooled, spot_bin[spot]) + load(block, spot))
        for pair in range(len(weights)):
            row, column = rows[pair], columns[pair]
            store(around, row, load(around, row) + weights[pair] * load(pooled, column))
            store(around, column, load(around, column) + weights[pair] * load(pooled, row))
        for first in range(0, len(block), _TILE):
            agreement = predicted = observed = splat(0)
            for spot in range(first, min(first + _TILE, len(block))):
                own, a = load(block, spot), np.uint32(spot_bin[spot])
                prediction = (load(around, a) + load(pooled, a) - own) * reciprocal_mass[a]
                agreement += own * prediction
                predicted += prediction * prediction
                observed += own * own
            for row, total in enumerate((agreement, predicted, observed)):
                accumulate(sums[b], row, total)
    return sums
