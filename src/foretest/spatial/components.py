"""The leading expression components of a set of genes. Coordinates play no part in them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from foretest.spatial.design import Design
from foretest.spatial.lanes import LANES, as_block, kernel, load, new_block, splat, store
from foretest.spatial.null_model import NullFit

_CLIP = 6.0
_ITERATIONS = 3
_MOST_SPOTS = 20_000
_TILE = 8192


@dataclass(frozen=True)
class PearsonCounts:
    """Some genes' counts over their standard deviations: sparse, since the means are subtracted later."""

    all_spots: sparse.csc_array
    sample: sparse.csc_array


def pearson_counts(
    values: sparse.csc_array, genes: np.ndarray, design: Design, fit: NullFit
) -> PearsonCounts:
    """Scale and clip the columns `genes`."""
    starts = np.r_[0, np.cumsum(fit.detected[genes])].astype(values.indptr.dtype)
    spots, scaled = np.empty(starts[-1], starts.dtype), np.empty(starts[-1], np.float32)
    _scale_counts(
        values.indptr,
        values.indices,
        values.data,
        genes,
        *design.classes,
        fit.rate,
        fit.noise_ratio,
        spots,
        scaled,
    )
    matrix = sparse.csc_array((scaled, spots, starts), (values.shape[0], len(genes)))
    return PearsonCounts(matrix, matrix[_sample(design)] if values.shape[0] > _MOST_SPOTS else matrix)


def expression_components(parts: list[PearsonCounts], design: Design, rng: np.random.Generator) -> np.ndarray:
    """Return a block of principal components of the genes in `parts`, in units of fold change.

    The loadings come from subspace iteration on a sample of the spots.
    """
    root = np.sqrt(design.class_size_factor, dtype=np.float32)[design.spot_class]
    sample, samples = _sample(design), [part.sample for part in parts]
    level = design.level[sample]
    levels = sparse.csc_array((root[sample], level, np.arange(len(level) + 1)))
    level_depth = (levels @ root[sample])[:, None] + np.float32(1e-30)

    def centre(scores: np.ndarray) -> np.ndarray:
        """Subtract the expected counts here, which keeps the matrix sparse."""
        return np.asarray(scores - levels.T @ (levels @ scores / level_depth))

    scores = centre(rng.standard_normal((len(level), LANES), np.float32))
    for _ in range(_ITERATIONS):
        scores = centre(_product(samples, _orthonormal(_transposed_product(samples, scores))))
    loadings = _orthonormal(_transposed_product(samples, _orthonormal(scores)))
    components = _product([part.all_spots for part in parts], loadings)
    components /= root[:, None]
    design.remove(components)
    return components


def _sample(design: Design) -> slice:
    return slice(None, None, -(-len(design.level) // _MOST_SPOTS))


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    """Return the left singular vectors, without those that are only rounding error."""
    precise = columns.astype(float)
    variances, directions = np.linalg.eigh(precise.T @ precise)
    keep = np.flatnonzero(variances > 1e-8 * variances[-1])[::-1]
    return np.asarray(precise @ (directions[:, keep] / np.sqrt(variances[keep])), np.float32)


def _product(matrices: list[sparse.csc_array], loadings: np.ndarray) -> np.ndarray:
    scores = new_block(matrices[0].shape[0])
    for matrix in matrices:
        _scatter(matrix.indptr, matrix.indices, matrix.data, as_block(loadings[: matrix.shape[1]]), scores)
        loadings = loadings[matrix.shape[1] :]
    return scores


def _transposed_product(matrices: list[sparse.csc_array], scores: np.ndarray) -> np.ndarray:
    block = as_block(scores)
    return np.concatenate([_gather(matrix.indptr, matrix.indices, matrix.data, block) for matrix in matrices])


@kernel
def _scale_counts(
    starts: np.ndarray,
    spots: np.ndarray,
    values: np.ndarray,
    genes: np.ndarray,
    spot_class: np.ndarray,
    class_level: np.ndarray,
    size_factor: np.ndarray,
    rate: np.ndarray,
    noise_ratio: np.ndarray,
    new_spots: np.ndarray,
    scaled: np.ndarray,
) -> None:
    """Divide by the root of the mean, clip outliers, and keep the noisiest genes from dominating."""
    root_mean = np.empty(len(class_level), np.float32)
    slot = np.uintp(0)
    for gene in genes:
        for c in range(len(class_level)):
            root_mean[c] = np.sqrt(size_factor[c] * rate[gene, class_level[c]])
        deviation = np.float32(np.sqrt(max(noise_ratio[gene], 1.0)))
        limit, weight = np.float32(_CLIP) * deviation, deviation ** np.float32(-0.5)
        for entry in range(np.uintp(starts[gene]), np.uintp(starts[gene + 1])):
            root = root_mean[np.uint32(spot_class[np.uint32(spots[entry])])]
            new_spots[slot], scaled[slot] = spots[entry], weight * min(values[entry] / root, root + limit)
            slot += np.uintp(1)


@kernel
def _scatter(
    starts: np.ndarray, spots: np.ndarray, values: np.ndarray, loadings: np.ndarray, scores: np.ndarray
) -> None:
    cursors = starts[:-1].astype(np.uintp)
    # Tile by tile, so that the scores stay in the cache.
    for limit in range(_TILE, len(scores) + _TILE, _TILE):
        for gene in range(len(cursors)):
            loading, entry, end = load(loadings, gene), cursors[gene], np.uintp(starts[gene + 1])
            while entry < end and spots[entry] < limit:
                store(scores, spots[entry], load(scores, spots[entry]) + values[entry] * loading)
                entry += np.uintp(1)
            cursors[gene] = entry


@kernel
def _gather(starts: np.ndarray, spots: np.ndarray, values: np.ndarray, scores: np.ndarray) -> np.ndarray:
    loadings = np.empty((len(starts) - 1, LANES), np.float32)
    for gene in range(len(loadings)):
        loading = splat(0)
        for entry in range(np.uintp(starts[gene]), np.uintp(starts[gene + 1])):
            loading += values[entry] * load(scores, spots[entry])
        store(loadings, gene, loading)
    return loadings
