"""Score residuals of a block of genes: `(count - mean) / (1 + dispersion x mean)`."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from foretest._kernel import kernel
from foretest.spatial.design import Design
from foretest.spatial.lanes import LANES, load, splat, store
from foretest.spatial.null_model import NullFit

_TILE = 512


def fill_values(values: sparse.csc_array, genes: np.ndarray, stack: np.ndarray) -> None:
    """Write blocks x lanes columns of a matrix with sorted indices into a stack."""
    _densify(values.indptr, values.indices, values.data, genes, stack)


def to_residuals(stack: np.ndarray, genes: np.ndarray, design: Design, fit: NullFit) -> None:
    """Turn a stack of values into residuals that sum to zero within each level, in place."""
    _score(stack, genes, *design.classes, fit.rate, fit.weighted_rate, fit.dispersion, score_gain(fit, genes))


def score_gain(fit: NullFit, genes: np.ndarray) -> np.ndarray:
    """Return the factors that bring the residuals to a variance near 1, and their squares within float32."""
    mean = fit.mean[genes]
    return np.asarray((1 + fit.dispersion[genes] * mean) / np.sqrt(mean * fit.noise_ratio[genes]), np.float32)


def score_weights(genes: np.ndarray, design: Design, fit: NullFit) -> np.ndarray:
    """Return spots x genes: how far each residual moves with the log of the gene's mean."""
    mean = design.class_size_factor[:, None] * fit.rate[genes].T[design.class_level]
    return np.asarray((mean / (1 + fit.dispersion[genes] * mean))[design.spot_class])


def variance_shares(genes: np.ndarray, design: Design, fit: NullFit) -> np.ndarray:
    """Return genes x levels: the share of the residuals' variance that the null model expects in each."""
    spots = np.bincount(design.class_level, design.class_spots)
    mean = (
        fit.rate[genes]
        * np.bincount(design.class_level, design.class_spots * design.class_size_factor)
        / spots
    )
    variance = spots * mean / (1 + fit.dispersion[genes, None] * mean)
    return np.asarray(variance / variance.sum(1, keepdims=True))


@kernel
def _densify(
    starts: np.ndarray, spots: np.ndarray, values: np.ndarray, genes: np.ndarray, stack: np.ndarray
) -> None:
    cursors = np.empty(LANES, np.uintp)
    for b in range(len(stack)):
        block = stack[b]
        for lane in range(LANES):
            cursors[lane] = starts[genes[b, lane]]
        # Tile by tile, so that the scattered writes stay in the cache.
        for first in range(0, len(block), _TILE):
            last = min(first + _TILE, len(block))
            for spot in range(first, last):
                store(block, spot, splat(0))
            for lane in range(LANES):
                entry, end = cursors[lane], np.uintp(starts[genes[b, lane] + 1])
                while entry < end and spots[entry] < last:
                    block[np.uint32(spots[entry]), lane] = values[entry]
                    entry += np.uintp(1)
                cursors[lane] = entry


@kernel
def _score(
    stack: np.ndarray,
    genes: np.ndarray,
    spot_class: np.ndarray,
    class_level: np.ndarray,
    size_factor: np.ndarray,
    rate: np.ndarray,
    weighted_rate: np.ndarray,
    dispersion: np.ndarray,
    gain: np.ndarray,
) -> None:
    saturation = np.empty((rate.shape[1], LANES), np.float32)
    centre = np.empty((rate.shape[1], LANES), np.float32)
    for b in range(len(stack)):
        block = stack[b]
        for lane in range(LANES):
            gene = genes[b, lane]
            for level in range(rate.shape[1]):
                saturation[level, lane] = dispersion[gene] * rate[gene, level]
                centre[level, lane] = weighted_rate[gene, level]
        for spot in range(len(block)):
            c = np.uint32(spot_class[spot])
            excess = load(block, spot) - size_factor[c] * load(centre, class_level[c])
            store(
                block, spot, excess * load(gain, b) / (1 + size_factor[c] * load(saturation, class_level[c]))
            )
