"""The reference as a few cell states, against which a new cell's depth and novelty are measured.

A cell is given the state under which its counts are likeliest. That log-likelihood is linear in the counts,
so a shallower library makes the choice noisier, but does not tilt it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from foretest._compute.products import column_sums, times
from foretest._proteins.imputer import log_profiles, principal_axes, squared_distances, variable_genes
from foretest._stats.bases import group_means, membership

_MAX_STATES, _CELLS_PER_STATE = 30, 40  # Tuned on blood cells, as are the constants of novelty.
_CLUSTERING_STEPS = 10  # Speed.
_PSEUDOCOUNT = 0.5  # Derived: Jeffreys' prior.
_POOLED_SHARE = 0.02  # Tuned: each state has this much of the whole reference in it, as ambient RNA does.
_BATCH_FOLD = 5  # Tuned: another run or chemistry seldom raises a gene this much, and a new cell type does.
_CHANCE_SURPRISE = 4.0  # Tuned: what a stray count of a rare gene gives.
_MAX_SURPRISE = 10.0  # Tuned: one gene, such as XIST or a haemoglobin, must not outweigh all others.
_MIN_EXPECTED_COUNTS = 50  # Limit: a gene that should have this many counts and has none was not measured.


def cluster(counts: sparse.csr_array, rng: np.random.Generator) -> np.ndarray:
    """Label the cells by k-means on principal components, from the starts of k-means++."""
    profiles = log_profiles(counts[:, variable_genes(counts)])
    points = (profiles @ principal_axes(profiles, rng)).astype(float)
    chosen = [int(rng.integers(len(points)))]
    for _ in range(min(_MAX_STATES, len(points) // _CELLS_PER_STATE + 2) - 1):
        distances = np.maximum(squared_distances(points, points[chosen]).min(1), 1e-12)
        chosen.append(rng.choice(len(points), p=distances / distances.sum()))
    centres = points[chosen]
    for _ in range(_CLUSTERING_STEPS):
        labels = squared_distances(points, centres).argmin(1)
        centres = group_means(membership(labels), points)
    return np.asarray(labels)


@dataclass(frozen=True)
class States:
    """Each gene's share of the counts in each state, and the state's median depth."""

    shares: np.ndarray
    """Genes x states."""
    log_shares: np.ndarray
    depths: np.ndarray

    @classmethod
    def of(cls, counts: sparse.csr_array, labels: np.ndarray) -> States:
        """Sum up labelled cells."""
        sums = np.column_stack([column_sums(counts[labels == label]) for label in np.unique(labels)])
        sums += _PSEUDOCOUNT + _POOLED_SHARE * np.outer(sums.sum(1), sums.sum(0)) / sums.sum()
        shares = (sums / sums.sum(0)).astype(np.float32)
        depths = counts.sum(1)
        medians = [np.median(depths[labels == label]) for label in np.unique(labels)]
        return cls(shares, np.log(shares), np.array(medians))

    def nearest(self, counts: sparse.csr_array) -> np.ndarray:
        """Return each cell's likeliest state."""
        return np.asarray(times(counts, self.log_shares).argmax(1))

    def relative_depths(self, counts: sparse.csr_array) -> np.ndarray:
        """Return each cell's depth over that of its state, so that small cells do not pass for shallow."""
        return np.asarray(counts.sum(1) / self.depths[self.nearest(counts)])

    def unmeasured(self, counts: sparse.csr_array) -> np.ndarray:
        """Mark the genes that these cells should show and never do, as after an outer join of objects."""
        totals = np.bincount(self.nearest(counts), counts.sum(1), len(self.depths))
        return np.asarray((column_sums(counts) == 0) & (self.shares @ totals >= _MIN_EXPECTED_COUNTS))

    def surprise(self, counts: sparse.csr_array, rate: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """Return the evidence that a cell has genes which its state lacks, and how many genes it detects.

        A count `c` above `m`, which is `_BATCH_FOLD` times its expectation, gives half the Poisson deviance,
        `c log(c/m) - c + m`, less what chance gives and up to a cap. Counts are first scaled by `rate`.
        """
        lengths = np.diff(counts.indptr)
        values = counts.data * np.float32(rate)
        allowed = self.shares[counts.indices, np.repeat(self.nearest(counts), lengths)]
        allowed *= np.repeat(np.float32(_BATCH_FOLD * rate) * counts.sum(1), lengths)
        high = np.flatnonzero(values > allowed)
        deviances = values[high] * (np.log(values[high] / allowed[high]) - 1) + allowed[high]
        cells = np.searchsorted(counts.indptr, high, side="right") - 1
        evidence = np.bincount(cells, np.clip(deviances - _CHANCE_SURPRISE, 0, _MAX_SURPRISE), len(lengths))
        detected = sparse.csr_array((np.minimum(values, 1), counts.indices, counts.indptr), counts.shape)
        return evidence, detected.sum(1)
