"""Sequencing depth, estimated so that abundant regional genes do not pass for it."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from scipy import sparse

from foretest._kernel import kernel
from foretest._threads import Threads
from foretest.spatial.scales import Scale

_MOST_REGIONS = 80
_LEAST_GAIN = 1e-3
_DOMINANT_SHARE = 0.1


def robust_size_factors(
    counts: sparse.csc_array, totals: np.ndarray, scales: list[Scale], threads: Threads
) -> tuple[np.ndarray, np.ndarray]:
    """Return each spot's total without the genes that distort it, and those genes.

    A gene that takes many reads in one region lowers every other gene's share there. The tissue is
    cut into regions, and the 0, 1, 2, 4, ... most regional genes are left out of the totals. The
    choice that makes the typical gene flattest wins, doubled for safety.
    """
    limit = min(_MOST_REGIONS, len(totals) / 4)
    regions = next((scale.bins for scale in scales if len(scale.bins) <= limit), scales[-1].bins)
    pooled = np.zeros((counts.shape[1], len(regions)))
    threads.map(
        lambda genes: _pool(counts.indptr, counts.indices, counts.data, regions.of_spot, pooled, *genes),
        threads.ranges(counts.shape[1]),
    )
    left_out = _distorting_genes(pooled)
    if not len(left_out):
        return totals, left_out
    parts = threads.map(
        lambda genes: _spot_totals(counts.indptr, counts.indices, counts.data, genes, len(totals)),
        np.array_split(left_out, 2),
    )
    rest = np.maximum(totals - sum(parts), 0)
    # The trace of the full total keeps a spot that holds nothing else above zero.
    return rest + 1e-3 * totals * rest.sum() / totals.sum(), left_out


def _distorting_genes(pooled: np.ndarray) -> np.ndarray:
    gene_totals, depth = pooled.sum(1), pooled.sum(0)
    seen = np.flatnonzero(gene_totals)
    squares = np.square(pooled)

    def unevenness(depths: np.ndarray) -> np.ndarray:
        """Pearson's chi-square of each gene against each column of depths."""
        totals = gene_totals[seen, None]
        return np.asarray(np.maximum((squares @ (depths.sum(0) / depths))[seen] / totals - totals, 0))

    # A gene that dominates the total follows it closely, however uneven it is beside the others.
    rest_share = np.maximum(1 - gene_totals[seen] / gene_totals.sum(), 1e-9)
    ranked = seen[np.argsort(-unevenness(depth[:, None])[:, 0] / rest_share**2, kind="stable")]
    # What is left must still measure depth: half of the genes, and half of the ordinary genes' counts.
    ordinary = np.cumsum(gene_totals[ranked] * (gene_totals[ranked] < _DOMINANT_SHARE * gene_totals.sum()))
    most = min(len(seen) // 2, int(np.searchsorted(ordinary, ordinary[-1] / 2, side="right")))
    sizes = sorted({0, most, *(2**power for power in range(most.bit_length()))})
    steps = [pooled[ranked[first:last]].sum(0) for first, last in pairwise([0, *sizes])]
    removed = np.cumsum(steps, axis=0).T
    candidates = np.maximum(depth[:, None] - removed, 1e-6 * depth[:, None])
    misfit = np.log(unevenness(candidates) + len(depth)).mean(0)
    best = int(misfit.argmin())
    if misfit[0] - misfit[best] < _LEAST_GAIN:
        return ranked[:0]
    # One step further: the pattern test sees a remnant that is too small to show here.
    return ranked[: sizes[min(best + 1, len(sizes) - 1)]]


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
    region: np.ndarray,
    pooled: np.ndarray,
    first: int,
    last: int,
) -> None:
    for gene in range(first, last):
        for entry in range(np.uintp(starts[gene]), np.uintp(starts[gene + 1])):
            pooled[gene, np.uint32(region[np.uint32(spots[entry])])] += values[entry]
