"""Each spot's depth, estimated so that abundant regional genes do not pass for it, and its geography."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from scipy import sparse

from foretest._disk import row_blocks
from foretest._kernel import kernel
from foretest._threads import Threads
from foretest.spatial.held_out import HeldOutFit
from foretest.spatial.lanes import new_stack
from foretest.spatial.scales import Scale, sums_at_each_scale

_MAX_REGIONS = 80
_MAX_LEFT_OUT = 0.6
"""Limit, as a share of the genes and of their counts: what is left must still measure depth."""
_DOMINANT_SHARE = 0.1
"""A gene with this share of all counts does not use up that limit."""
_MIN_GAIN = 1e-3
"""The typical gene's chi-square must fall by this share. Tuned on simulated null tissues."""
_RANKINGS = 3
_JUDGES = 256
"""For speed: the genes on which two measures of depth are compared."""
_STRATA = 12
_MAX_BINS_FOR_GEOGRAPHY = 50_000
"""For speed: on a larger slide, the geography of depth is read from coarser bins."""


def robust_size_factors(
    counts: sparse.csc_array, is_gene: np.ndarray, totals: np.ndarray, scales: list[Scale], threads: Threads
) -> tuple[np.ndarray, np.ndarray]:
    """Return each spot's total without the genes that distort it, and those genes.

    A gene that takes many reads in one region lowers every other gene's share there. The tissue is
    cut into regions, and the 0, 1, 2, 4, ... most regional genes are left out of the totals. The
    choice that makes the typical gene flattest wins, doubled for safety. It must still win once each
    gene may have its own curve in depth, since genes that only follow depth look regional too.
    """
    limit = min(_MAX_REGIONS, len(totals) / 4)
    region = next((scale.bins for scale in scales if len(scale.bins) <= limit), scales[-1].bins).of_spot
    genes = np.flatnonzero(is_gene & (np.diff(counts.indptr) > 0))
    pooled = _pooled(counts, genes, region, threads)
    left_out = genes[_distorting_genes(pooled)]
    if not len(left_out):
        return totals, left_out
    rest = np.maximum(totals - spot_totals(counts, left_out, threads), 0)
    # The trace of the full total keeps a spot that holds nothing else above zero.
    rest += 1e-3 * totals * rest.sum() / totals.sum()

    by_abundance = np.argsort(pooled.sum(1), kind="stable")[len(genes) // 2 * (len(genes) > 4 * _JUDGES) :]
    judges = by_abundance[:: -(-len(by_abundance) // _JUDGES)]
    before, after = threads.map(
        lambda depth: _unevenness_beyond(depth, counts, genes[judges], pooled[judges], region), (totals, rest)
    )
    gains = before - after
    if gains.mean() < max(_MIN_GAIN, 2 * gains.std() / np.sqrt(len(gains))):
        return totals, left_out[:0]
    return rest, left_out


def spot_totals(counts: sparse.csc_array, genes: np.ndarray, threads: Threads) -> np.ndarray:
    """Add up some columns."""
    one, two = threads.map(
        lambda part: _spot_totals(counts.indptr, counts.indices, counts.data, part, counts.shape[0]),
        (genes[::2].copy(), genes[1::2].copy()),
    )
    return np.asarray(one + two)


def depth_of_other_values(values: sparse.csc_array, is_gene: np.ndarray) -> np.ndarray:
    """Return a positive number that rises with each spot's depth, for values shifted to start at 0.

    Normalising cannot undo that a deep spot detects more genes, and it makes each of them smaller there.
    Without zeros, only the sum is left.
    """
    spots = values.shape[0]
    detected, totals, relative = np.zeros((3, spots))
    for part in row_blocks(values.T, np.flatnonzero(is_gene)):
        lengths = np.diff(part.indptr)
        detected += np.bincount(part.indices, minlength=spots)
        totals += np.bincount(part.indices, part.data, spots)
        typical = np.repeat(part.sum(1) / np.maximum(lengths, 1), lengths)
        relative += np.bincount(part.indices, part.data / typical, spots)
    if detected.mean() > 0.9 * np.count_nonzero(np.diff(values.indptr)[is_gene]):
        return np.asarray(totals + 1e-3 * totals.mean() + 1e-30)
    breadth, size = np.log(detected + 1), np.log((relative + 1) / (detected + 1))
    covariance = np.cov(breadth, size)
    slope = np.sign(covariance[0, 1]) * np.sqrt(covariance[0, 0] / (covariance[1, 1] + 1e-30))
    weight = covariance[0, 1] ** 2 / (covariance[0, 0] * covariance[1, 1] + 1e-30)
    return np.asarray(np.exp((breadth + weight * slope * size) / (1 + weight)))


def local_depth(depth: np.ndarray, levels: np.ndarray, scales: list[Scale], threads: Threads) -> np.ndarray:
    """Predict each spot's log depth, within its level, from the other spots at the scale that does so best."""
    if np.ptp(depth) == 0:
        return np.zeros(len(depth))
    logs = np.log(depth)
    logs -= (np.bincount(levels, logs) / np.maximum(np.bincount(levels), 1))[levels]
    scales = [scale for scale in scales if len(scale.bins) <= _MAX_BINS_FOR_GEOGRAPHY] or scales[-1:]
    sums = sums_at_each_scale(scales, np.column_stack([logs, logs**2]))

    def judge(step: int) -> tuple[float, HeldOutFit]:
        fit = HeldOutFit(scales[step])
        rows = logs if fit.scale.bins.are_spots else sums[step].ravel()
        moments = new_stack(1, len(rows))
        moments[0, :, 0] = rows
        return fit.r2(moments)[0, 0], fit

    return max(threads.map(judge, range(len(scales))), key=lambda pair: pair[0])[1].predict(logs)


def _pooled(counts: sparse.csc_array, genes: np.ndarray, group: np.ndarray, threads: Threads) -> np.ndarray:
    groups = group.max() + 1
    parts = threads.map(
        lambda part: _pool(counts.indptr, counts.indices, counts.data, part, group, groups),
        np.array_split(genes, threads.count),
    )
    return np.concatenate(parts)


def _distorting_genes(pooled: np.ndarray) -> np.ndarray:
    """Return rows of genes x regions."""
    gene_totals, depth = pooled.sum(1), pooled.sum(0)
    squares = np.square(pooled)

    def unevenness(depths: np.ndarray) -> np.ndarray:
        """Pearson's chi-square of each gene against each column of depths."""
        totals = gene_totals[:, None]
        return np.asarray(np.maximum(squares @ (depths.sum(0) / depths) / totals - totals, 0))

    # A gene that dominates the total follows it closely, however uneven it is beside the others.
    rest_share = np.maximum(1 - gene_totals / gene_totals.sum(), 1e-9)
    scores = unevenness(depth[:, None])[:, 0] / rest_share**2
    ordinary = np.where(gene_totals < _DOMINANT_SHARE * gene_totals.sum(), gene_totals, 0)
    # Against a distorted total, abundant flat genes look regional. So rank again against the flattest.
    for _ in range(_RANKINGS):
        ranked = np.argsort(-scores)
        budget = np.searchsorted(np.cumsum(ordinary[ranked]), _MAX_LEFT_OUT * ordinary.sum(), side="right")
        most = min(int(_MAX_LEFT_OUT * len(ranked)), int(budget))
        is_kept = np.ones(len(ranked))
        is_kept[ranked[:most]] = 0
        scores = unevenness(np.maximum(is_kept @ pooled, 1e-6 * depth)[:, None])[:, 0]
    sizes = sorted({0, most, *(2**power for power in range(most.bit_length()))})
    steps = [pooled[ranked[first:last]].sum(0) for first, last in pairwise([0, *sizes])]
    removed = np.cumsum(steps, axis=0).T
    candidates = np.maximum(depth[:, None] - removed, 1e-6 * depth[:, None])
    misfit = np.log(unevenness(candidates) + len(depth)).mean(0)
    best = int(misfit.argmin())
    if misfit[0] - misfit[best] < _MIN_GAIN:
        return ranked[:0]
    # One step further: the pattern test sees a remnant that is too small to show here.
    return ranked[: sizes[min(best + 1, len(sizes) - 1)]]


def _unevenness_beyond(
    depth: np.ndarray, counts: sparse.csc_array, genes: np.ndarray, pooled: np.ndarray, region: np.ndarray
) -> np.ndarray:
    """Return each gene's log chi-square over regions, against its share or its curve, whichever is less."""
    regions = pooled.shape[1]
    cuts = np.quantile(depth[:: 1 + len(depth) // 20_000], np.linspace(0, 1, _STRATA + 1)[1:-1])
    stratum = np.zeros(len(depth), np.int32)
    for cut in cuts:
        stratum += depth > cut
    exposure = np.bincount(stratum * regions + region, depth, _STRATA * regions).reshape(_STRATA, regions)
    by_stratum = _pool(counts.indptr, counts.indices, counts.data, genes, stratum, _STRATA)
    share = np.outer(pooled.sum(1) / depth.sum(), exposure.sum(0))
    curve = by_stratum / np.maximum(exposure.sum(1), 1e-300) @ exposure
    misfits = [((pooled - expected) ** 2 / share).sum(1) for expected in (share, curve)]
    return np.asarray(np.log(np.minimum(*misfits) + regions))


@kernel
def _spot_totals(
    starts: np.ndarray, spots: np.ndarray, values: np.ndarray, genes: np.ndarray, n_spots: int
) -> np.ndarray:
    totals = np.zeros(n_spots)
    for gene in genes:
        for entry in range(np.uintp(starts[gene]), np.uintp(starts[gene + 1])):
            totals[np.uint32(spots[entry])] += values[entry]
    return totals


@kernel
def _pool(
    starts: np.ndarray,
    spots: np.ndarray,
    values: np.ndarray,
    genes: np.ndarray,
    group: np.ndarray,
    groups: int,
) -> np.ndarray:
    pooled = np.empty((len(genes), groups))
    # Neighbours share their group, so four copies take turns and no addition waits for the last.
    sums = np.zeros((groups, 4))
    for row, gene in enumerate(genes):
        for entry in range(np.uintp(starts[gene]), np.uintp(starts[gene + 1])):
            sums[np.uint32(group[np.uint32(spots[entry])]), entry & np.uintp(3)] += values[entry]
        for column in range(groups):
            pooled[row, column] = sums[column, 0] + sums[column, 1] + sums[column, 2] + sums[column, 3]
            for copy in range(4):
                sums[column, copy] = 0
    return pooled
