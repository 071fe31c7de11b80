"""Each spot's depth, from counts or from other values, and its geography."""

from __future__ import annotations

import numpy as np
from scipy import sparse, special

from foretest._disk import row_blocks
from foretest._kernel import kernel
from foretest._threads import Threads
from foretest.spatial.held_out import HeldOutFit
from foretest.spatial.lanes import new_stack
from foretest.spatial.scales import Scale, sums_at_each_scale
from foretest.stats.groups import group_means_at

_DETECTED_SDS = 0.6
"""A normalised value counts as detected if it lies this far above its gene's lowest. A gene that is 0 or 1
has its 1s at least 2 above."""
_SAMPLED_ENTRIES = 2**23
_MAX_BINS_FOR_GEOGRAPHY = 50_000
"""For speed: on a larger slide, the geography of depth is read from coarser bins."""


def spot_totals(counts: sparse.csc_array, genes: np.ndarray, threads: Threads) -> np.ndarray:
    """Add up some columns."""
    one, two = threads.map(
        lambda part: _spot_totals(counts.indptr, counts.indices, counts.data, part, counts.shape[0]),
        (genes[::2].copy(), genes[1::2].copy()),
    )
    return np.asarray(one + two)


def depth_of_other_values(values: sparse.csc_array, is_gene: np.ndarray) -> np.ndarray:
    """Return a positive number that rises with each spot's depth, for the output of `as_quasi_counts`.

    Normalising cannot undo that a deep spot detects more genes, and it makes each of them smaller there.
    Without zeros, only the sum is left.
    """
    spots = values.shape[0]
    detected, totals, relative = np.zeros((3, spots))
    genes = np.flatnonzero(is_gene & (np.diff(values.indptr) > 0))
    if (depth := _depth_from_zeros(values, genes)) is not None:
        return depth
    for part in row_blocks(values.T, genes) if len(genes) else []:
        totals += np.bincount(part.indices, part.data, spots)
        # A correction for batches moves the zeros apart, but they stay far below a single count.
        deviation = np.sqrt(part.sum(1) / spots)
        is_detected = part.data > _DETECTED_SDS * np.repeat(deviation, np.diff(part.indptr))
        gene = np.repeat(np.arange(part.shape[0]), np.diff(part.indptr))[is_detected]
        spot, value = part.indices[is_detected], part.data[is_detected]
        detected += np.bincount(spot, minlength=spots)
        relative += np.bincount(spot, value / group_means_at(gene, value), spots)
    if detected.mean() >= 0.9 * len(genes):
        return np.asarray(totals + 1e-3 * totals.mean() + 1e-30)
    breadth, size = np.log(detected + 1), np.log((relative + 1) / (detected + 1))
    covariance = np.cov(breadth, size)
    slope = np.sign(covariance[0, 1]) * np.sqrt(covariance[0, 0] / (covariance[1, 1] + 1e-30))
    weight = covariance[0, 1] ** 2 / (covariance[0, 0] * covariance[1, 1] + 1e-30)
    return np.asarray(np.exp((breadth + weight * slope * size) / (1 + weight)))


def _depth_from_zeros(values: sparse.csc_array, genes: np.ndarray) -> np.ndarray | None:
    """After a regression on depth, as in Pearson residuals, what were rare genes' zeros follow it."""
    spots = values.shape[0]
    if np.diff(values.indptr)[genes].sum() <= 0.9 * spots * len(genes):
        return None
    sample = values[:, genes[:: 1 + len(genes) * spots // _SAMPLED_ENTRIES]].toarray()
    scores = (sample - sample.mean(0)) / (sample.std(0) + 1e-30)
    is_zero = scores < _DETECTED_SDS / 2
    is_rare = is_zero.mean(0) > 0.8
    if not is_rare.any():
        return None
    scores, is_zero = scores[:, is_rare], is_zero[:, is_rare]
    typical = (scores * is_zero).sum(0) / is_zero.sum(0)
    level = (scores * is_zero).sum(1) / np.minimum(is_zero @ typical, -1e-30)
    detected = np.log1p((~is_zero).sum(1))
    covariance = np.cov(level, detected)
    if covariance[0, 1] ** 2 <= 0.5 * covariance[0, 0] * covariance[1, 1]:
        return None
    # Only the order is exact. The spread is that of the genes detected.
    ranks = np.argsort(np.argsort(covariance[0, 1] * level))
    return np.asarray(np.exp(detected.std() * special.ndtri((ranks + 0.5) / spots)))


def local_depth(depth: np.ndarray, levels: np.ndarray, scales: list[Scale], threads: Threads) -> np.ndarray:
    """Predict each spot's log depth, within its level, from the other spots at the best scale."""
    if np.ptp(depth) == 0:
        return np.zeros(len(depth))
    logs = np.log(depth)
    logs -= group_means_at(levels, logs)
    scales = [scale for scale in scales if len(scale.bins) <= _MAX_BINS_FOR_GEOGRAPHY] or scales[-1:]
    sums = sums_at_each_scale(scales, np.column_stack([logs, logs**2]))

    def judge(step: int) -> tuple[float, HeldOutFit]:
        fit = HeldOutFit(scales[step])
        rows = logs if fit.scale.bins.are_spots else sums[step].ravel()
        moments = new_stack(1, len(rows))
        moments[0, :, 0] = rows
        return fit.r2(moments)[0, 0], fit

    return max(threads.map(judge, range(len(scales))), key=lambda pair: pair[0])[1].predict(logs)


@kernel
def _spot_totals(
    starts: np.ndarray, spots: np.ndarray, values: np.ndarray, genes: np.ndarray, n_spots: int
) -> np.ndarray:
    totals = np.zeros(n_spots)
    for gene in genes:
        for entry in range(np.uintp(starts[gene]), np.uintp(starts[gene + 1])):
            totals[np.uint32(spots[entry])] += values[entry]
    return totals
