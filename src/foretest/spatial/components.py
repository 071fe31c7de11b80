"""The leading expression components of a set of genes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from foretest._kernel import kernel
from foretest.spatial.design import Design
from foretest.spatial.lanes import LANES, as_block, load, new_block, splat, store
from foretest.spatial.null_model import NullFit

_CLIP = 6.0
"""Residuals are clipped at this many of their gene's standard deviations."""
_ITERATIONS = 5
_MAX_SPOTS = 20_000
_TILE = 8192


class _Columns(NamedTuple):
    """Some genes of a matrix, with what turns their counts into Pearson residuals."""

    starts: np.ndarray
    ends: np.ndarray
    spots: np.ndarray
    counts: np.ndarray
    level: np.ndarray
    root_size_factor: np.ndarray
    root_rate: np.ndarray
    deviation: np.ndarray
    weight: np.ndarray


@dataclass(frozen=True)
class PearsonCounts:
    """Counts over their standard deviations: sparse, since the means are subtracted later."""

    columns: _Columns
    sample: sparse.csc_array
    """The scaled values at a sample of the spots."""


def pearson_counts(
    values: sparse.csc_array, genes: np.ndarray, weights: np.ndarray, design: Design, fit: NullFit
) -> PearsonCounts:
    """Scale and clip the columns `genes`, and multiply them by `weights`."""
    deviation = np.sqrt(np.maximum(fit.noise_ratio[genes], 1), dtype=np.float32)
    columns = _Columns(
        values.indptr[genes].astype(np.uintp),
        values.indptr[genes + 1].astype(np.uintp),
        values.indices,
        values.data,
        design.level,
        np.sqrt(design.class_size_factor, dtype=np.float32)[design.spot_class],
        np.sqrt(np.ascontiguousarray(fit.rate[:, genes].T), dtype=np.float32),
        deviation,
        # Overdispersed genes carry the patterns, but the noisiest must not make components of their own.
        weights.astype(np.float32) / np.sqrt(deviation),
    )
    shift = _sampling_shift(design)
    starts = np.r_[0, np.cumsum(_count_sampled(columns, shift))]
    spots, scaled = np.empty(starts[-1], np.int32), np.empty(starts[-1], np.float32)
    _copy_sampled(columns, shift, spots, scaled)
    shape = len(design.level[:: 1 << shift]), len(genes)
    return PearsonCounts(columns, sparse.csc_array((scaled, spots, starts.astype(np.int32)), shape))


def expression_components(parts: list[PearsonCounts], design: Design, rng: np.random.Generator) -> np.ndarray:
    """Return a block of principal components of the genes in `parts`, in units of fold change.

    The loadings come from subspace iteration on the sample of spots.
    """
    root, sample = parts[0].columns.root_size_factor, slice(None, None, 1 << _sampling_shift(design))
    level, samples = design.level[sample], [part.sample for part in parts]
    levels = sparse.csc_array((root[sample], level, np.arange(len(level) + 1)))
    level_depth = (levels @ root[sample])[:, None] + np.float32(1e-30)
    bounds = np.cumsum([matrix.shape[1] for matrix in samples])[:-1]

    def loadings_for(scores: np.ndarray) -> list[np.ndarray]:
        block = as_block(scores)
        joined = np.concatenate([_gather(m.indptr, m.indices, m.data, block) for m in samples])
        return [as_block(part) for part in np.split(_orthonormal(joined), bounds)]

    def within_levels(scores: np.ndarray) -> np.ndarray:
        return np.asarray(scores - levels.T @ (levels @ scores / level_depth))

    terms = root[sample, None] * np.column_stack([np.log(root[sample]), design.basis[sample]])
    terms = _orthonormal(within_levels(terms)) if design.has_curves or design.basis.size else terms[:, :0]

    def centre(scores: np.ndarray) -> np.ndarray:
        """Subtract the expected counts here, which keeps the matrix sparse."""
        scores = within_levels(scores)
        return np.asarray(scores - terms @ (terms.T @ scores))

    scores = centre(rng.standard_normal((len(level), LANES), np.float32))
    for _ in range(_ITERATIONS):
        sums = new_block(len(level))
        for matrix, loadings in zip(samples, loadings_for(scores), strict=True):
            _scatter(matrix.indptr, matrix.indices, matrix.data, loadings, sums)
        scores = centre(sums)

    components = new_block(len(root))
    for part, loadings in zip(parts, loadings_for(_orthonormal(scores)), strict=True):
        _add_fold_changes(part.columns, loadings, components)
    design.remove(components)
    return components


def _sampling_shift(design: Design) -> int:
    """Every `2 ** shift`-th spot is sampled."""
    return ((len(design.level) - 1) // _MAX_SPOTS).bit_length()


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    """Return the left singular vectors, without those that are only rounding error."""
    precise = columns.astype(float)
    variances, directions = np.linalg.eigh(precise.T @ precise)
    keep = np.flatnonzero(variances > 1e-8 * variances.max(initial=1e-20))[::-1]
    return np.asarray(precise @ (directions[:, keep] / np.sqrt(variances[keep])), np.float32)


@kernel
def _scaled(count: float, root_mean: float, deviation: float) -> np.float32:
    return np.minimum(count / root_mean, root_mean + np.float32(_CLIP) * deviation)


@kernel
def _count_sampled(columns: _Columns, shift: int) -> np.ndarray:
    counts = np.zeros(len(columns.starts), np.int64)
    for gene in range(len(counts)):
        count = 0
        for entry in range(columns.starts[gene], columns.ends[gene]):
            count += columns.spots[entry] & ((1 << shift) - 1) == 0
        counts[gene] = count
    return counts


@kernel
def _copy_sampled(columns: _Columns, shift: int, new_spots: np.ndarray, scaled: np.ndarray) -> None:
    starts, ends, spots, counts, level, root_size_factor, root_rate, deviation, weight = columns
    slot = 0
    for gene in range(len(starts)):
        for entry in range(starts[gene], ends[gene]):
            spot = np.uint32(spots[entry])
            if spot & ((1 << shift) - 1) == 0:
                root_mean = root_size_factor[spot] * root_rate[gene, np.uint32(level[spot])]
                new_spots[slot] = spot >> shift
                scaled[slot] = weight[gene] * _scaled(counts[entry], root_mean, deviation[gene])
                slot += 1


@kernel
def _add_fold_changes(columns: _Columns, loadings: np.ndarray, scores: np.ndarray) -> None:
    starts, ends, spots, counts, level, root_size_factor, root_rate, deviation, weight = columns
    cursors = starts.copy()
    # Tile by tile, so that the scores stay in the cache.
    for limit in range(_TILE, len(scores) + _TILE, _TILE):
        for gene in range(len(cursors)):
            loading, entry = weight[gene] * load(loadings, gene), cursors[gene]
            while entry < ends[gene] and spots[entry] < limit:
                spot = np.uint32(spots[entry])
                root_mean = root_size_factor[spot] * root_rate[gene, np.uint32(level[spot])]
                value = _scaled(counts[entry], root_mean, deviation[gene]) / root_size_factor[spot]
                store(scores, spot, load(scores, spot) + value * loading)
                entry += np.uintp(1)
            cursors[gene] = entry


@kernel
def _scatter(
    starts: np.ndarray, spots: np.ndarray, values: np.ndarray, loadings: np.ndarray, scores: np.ndarray
) -> None:
    for gene in range(len(loadings)):
        loading = load(loadings, gene)
        for entry in range(np.uintp(starts[gene]), np.uintp(starts[gene + 1])):
            store(scores, spots[entry], load(scores, spots[entry]) + values[entry] * loading)


@kernel
def _gather(starts: np.ndarray, spots: np.ndarray, values: np.ndarray, scores: np.ndarray) -> np.ndarray:
    loadings = np.empty((len(starts) - 1, LANES), np.float32)
    for gene in range(len(loadings)):
        loading = splat(0)
        for entry in range(np.uintp(starts[gene]), np.uintp(starts[gene + 1])):
            loading += values[entry] * load(scores, spots[entry])
        store(loadings, gene, loading)
    return loadings
