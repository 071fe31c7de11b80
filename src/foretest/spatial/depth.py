"""Each spot's depth, estimated so that abundant regional genes do not pass for it, and its geography."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from foretest._disk import row_blocks
from foretest._kernel import kernel
from foretest._threads import Threads
from foretest.spatial.held_out import HeldOutFit
from foretest.spatial.lanes import new_stack
from foretest.spatial.scales import Scale, sums_at_each_scale
from foretest.stats.groups import indicators
from foretest.stats.tails import chi2_log_tail

_MAX_REGIONS = (80, 320)
"""For speed, on a small slide and on a large one."""
_SPOTS_PER_REGION = 300
_MAX_LEFT_OUT = 0.6
"""Limit, as a share of the genes and of their counts: what is left must still measure depth."""
_DOMINANT_SHARE = 0.1
"""A gene with this share of all counts does not use up that limit."""
_MIN_GAIN = 1e-3
"""The typical gene's chi-square must fall by this share. Tuned on simulated null tissues."""
_LOG_P_REGIONAL = np.log(1e-4)
"""The genes that are left out must together be regional beyond doubt."""
_RANKINGS = 3
_JUDGES = 2000
"""For speed: the most abundant genes, on which two measures of depth are compared."""
_DETECTED_SDS = 0.6
"""A normalised value counts as detected if it lies this far above its gene's lowest. A gene that is 0 or 1
has its 1s at least 2 above."""
_MAX_BINS_FOR_GEOGRAPHY = 50_000
"""For speed: on a larger slide, the geography of depth is read from coarser bins."""


def robust_size_factors(
    counts: sparse.csc_array, is_gene: np.ndarray, totals: np.ndarray, scales: list[Scale], threads: Threads
) -> tuple[np.ndarray, np.ndarray]:
    """Return each spot's total without the genes that distort it, and those genes.

    A gene that takes many reads in one region lowers every other gene's share there. The tissue is
    cut into regions, and the 0, 1, 2, 4, ... most regional genes are left out of the totals. The
    choice that makes the typical gene flattest wins, doubled for safety. Genes that only follow depth
    look regional too, so that choice must also win among spots of equal totals.
    """
    limit = min(np.clip(len(totals) / _SPOTS_PER_REGION, *_MAX_REGIONS), len(totals) / 4)
    region = next((scale.bins for scale in scales if len(scale.bins) <= limit), scales[-1].bins).of_spot
    # A sliver of a region could lose all of its counts with a few genes, so it joins the largest.
    region_totals = np.bincount(region, totals)
    is_large = region_totals > 0.1 * region_totals.mean()
    number = np.cumsum(is_large, dtype=np.int32) - 1
    region = np.where(is_large, number, number[region_totals.argmax()])[region]
    genes = np.flatnonzero(is_gene & (np.diff(counts.indptr) > 0))
    pooled = np.empty((len(genes), is_large.sum()))
    threads.map(
        lambda part: _pool(counts.indptr, counts.indices, counts.data, genes[part], region, pooled[part]),
        [slice(*bounds) for bounds in threads.ranges(len(genes))],
    )
    left_out = genes[_distorting_genes(pooled)]
    if not len(left_out):
        return totals, left_out
    rest = np.maximum(totals - spot_totals(counts, left_out, threads), 0)
    # The trace of the full total keeps a spot that holds nothing else above zero.
    rest += 1e-3 * totals * rest.sum() / totals.sum()
    judges = np.argsort(-np.diff(counts.indptr)[genes], kind="stable")[:_JUDGES]
    if _typical_gene_follows(rest, totals, region, counts, genes[judges], threads):
        return rest, left_out
    return totals, left_out[:0]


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
    for part in row_blocks(values.T, genes) if len(genes) else []:
        totals += np.bincount(part.indices, part.data, spots)
        # A correction for batches moves the zeros apart, but they stay far below a single count.
        deviation = np.sqrt(part.sum(1) / spots)
        is_detected = part.data > _DETECTED_SDS * np.repeat(deviation, np.diff(part.indptr))
        gene = np.repeat(np.arange(part.shape[0]), np.diff(part.indptr))[is_detected]
        spot, value = part.indices[is_detected], part.data[is_detected]
        typical = np.bincount(gene, value) / np.maximum(np.bincount(gene), 1)
        detected += np.bincount(spot, minlength=spots)
        relative += np.bincount(spot, value / typical[gene], spots)
    if detected.mean() >= 0.9 * len(genes):
        return np.asarray(totals + 1e-3 * totals.mean() + 1e-30)
    breadth, size = np.log(detected + 1), np.log((relative + 1) / (detected + 1))
    covariance = np.cov(breadth, size)
    slope = np.sign(covariance[0, 1]) * np.sqrt(covariance[0, 0] / (covariance[1, 1] + 1e-30))
    weight = covariance[0, 1] ** 2 / (covariance[0, 0] * covariance[1, 1] + 1e-30)
    return np.asarray(np.exp((breadth + weight * slope * size) / (1 + weight)))


def local_depth(depth: np.ndarray, levels: np.ndarray, scales: list[Scale], threads: Threads) -> np.ndarray:
    """Predict each spot's log depth, within its level, from the other spots at the best scale."""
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


def _distorting_genes(pooled: np.ndarray) -> np.ndarray:
    """Return rows of genes x regions."""
    gene_totals, depth = pooled @ np.ones(pooled.shape[1]), np.ones(len(pooled)) @ pooled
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
    step = np.empty(len(ranked), np.int32)
    step[ranked] = np.searchsorted(sizes, np.arange(len(ranked)), side="right")
    removed = np.cumsum(indicators(step) @ pooled, axis=0)[: len(sizes)].T
    candidates = np.maximum(depth[:, None] - removed, 1e-6 * depth[:, None])
    misfit = np.log(unevenness(candidates) + len(depth)).mean(0)
    best = int(misfit.argmin())
    if misfit[0] - misfit[best] < _MIN_GAIN:
        return ranked[:0]
    # One step further: the pattern test sees a remnant that is too small to show here.
    return ranked[: sizes[min(best + 1, len(sizes) - 1)]]


def _strata(depth: np.ndarray, count: int) -> np.ndarray:
    """Cut the spots into groups of about equal size, and return each one's group."""
    cuts = np.quantile(depth[:: 1 + len(depth) // 20_000], np.linspace(0, 1, count + 1)[1:-1])
    # A table over the logarithm is several times faster than a search for each spot.
    steps = np.linspace(np.log(depth.min()), np.log(depth.max()), 4096)
    step = (np.log(depth) - steps[0]) / max(steps[1] - steps[0], 1e-300)
    return np.searchsorted(np.log(cuts), steps).astype(np.int32)[step.astype(np.int32)]


def _typical_gene_follows(
    rest: np.ndarray,
    totals: np.ndarray,
    region: np.ndarray,
    counts: sparse.csc_array,
    genes: np.ndarray,
    threads: Threads,
) -> bool:
    """Among spots of equal totals, does `rest` differ between regions, and do most genes follow it?"""
    stratum = _strata(totals, int(np.sqrt(len(totals)) / 2))
    stratum_totals = np.maximum(np.bincount(stratum, totals), 1e-300)

    def beyond_totals(values: np.ndarray) -> np.ndarray:
        return np.asarray(values - (np.bincount(stratum, values) / stratum_totals)[stratum] * totals)

    residuals = beyond_totals(rest)
    excess = np.bincount(region, residuals)
    chi_square = np.sum(excess**2 / (np.bincount(region, residuals**2) + 1e-300))
    if chi2_log_tail(chi_square, len(excess)) > _LOG_P_REGIONAL:
        return False
    # One contrast of the spots, which is 0 on average for any curve in the totals.
    contrast = beyond_totals((excess / np.bincount(region, totals))[region] * totals) / totals
    parts = threads.map(
        lambda part: _contrast_sums(counts.indptr, counts.indices, counts.data, part, contrast),
        np.array_split(genes, threads.count),
    )
    observed, gene_totals = np.concatenate(parts).T
    expected = gene_totals * (contrast @ rest) / rest.sum()
    variance = gene_totals * (contrast**2 @ totals) / totals.sum()
    # A Cauchy likelihood, in which the truly regional genes have little say.
    return bool(np.sum(np.log((variance + observed**2) / (variance + (observed - expected) ** 2))) > 0)


@kernel
def _contrast_sums(
    starts: np.ndarray, spots: np.ndarray, values: np.ndarray, genes: np.ndarray, contrast: np.ndarray
) -> np.ndarray:
    sums = np.empty((len(genes), 2))
    for row, gene in enumerate(genes):
        product = total = 0.0
        for entry in range(np.uintp(starts[gene]), np.uintp(starts[gene + 1])):
            product += values[entry] * contrast[np.uint32(spots[entry])]
            total += values[entry]
        sums[row, 0], sums[row, 1] = product, total
    return sums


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
    pooled: np.ndarray,
) -> None:
    groups = pooled.shape[1]
    # Neighbours share their group, so four copies take turns and no addition waits for the last.
    sums = np.zeros((groups, 4))
    for row, gene in enumerate(genes):
        for entry in range(np.uintp(starts[gene]), np.uintp(starts[gene + 1])):
            sums[np.uint32(group[np.uint32(spots[entry])]), entry & np.uintp(3)] += values[entry]
        for column in range(groups):
            pooled[row, column] = sums[column, 0] + sums[column, 1] + sums[column, 2] + sums[column, 3]
            for copy in range(4):
                sums[column, copy] = 0
