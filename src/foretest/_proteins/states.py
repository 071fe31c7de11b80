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
_COUNT_ERRORS = 3  # Limit: a group's count of a gene is lowered by this many Poisson standard errors.
_MARKER_SHARE = 1 / 2000  # Tuned: a gene with less of a group's counts is only part of a marker.
_MAX_MARKER = 2.0  # Tuned: the most that one gene counts for.
_MIN_MARKERS = 6.0  # Tuned: groups of another run seldom have more.
_STUDY_QUANTILE = 0.25  # Tuned: the markers that even these cells have are due to the study, not to the type.
_STUDY_MARGIN = 8  # Tuned: other types of that study may have this many times as many.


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


def marker_cutoff(markers: np.ndarray) -> float:
    """Return how many markers make a group another cell type, given those of each cell's group."""
    return float(_MIN_MARKERS + _STUDY_MARGIN * np.quantile(markers, _STUDY_QUANTILE))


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

    def expected(self, counts: sparse.csr_array) -> np.ndarray:
        """Return the count of each gene that the states of these cells lead one to expect of them all."""
        return np.asarray(self.shares @ np.bincount(self.nearest(counts), counts.sum(1), len(self.depths)))

    def markers(self, counts: sparse.csr_array, labels: np.ndarray) -> np.ndarray:
        """Return, for each label, about how many genes its cells have and their states lack.

        One cell has too few counts to tell a T cell from an NK cell, but a group has enough. A gene whose
        summed count `c` exceeds `m`, which is `_BATCH_FOLD` times its expectation, gives `log(c/m)`.
        """
        markers = np.zeros(labels.max() + 1)
        for label in np.unique(labels):
            group = counts[labels == label]
            sums = column_sums(group)
            folds = (sums - _COUNT_ERRORS * np.sqrt(sums)) / (_BATCH_FOLD * self.expected(group))
            weights = np.minimum(sums / (_MARKER_SHARE * sums.sum()), 1)
            markers[label] = weights @ np.minimum(np.log(np.maximum(folds, 1)), _MAX_MARKER)
        return markers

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
