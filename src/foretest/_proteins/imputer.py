"""The model that predicts proteins from RNA counts at one depth. `docs/imputation.md` has its formulas.

Its constants were tuned on four panels of blood cells (CITE-seq, REAP-seq and ECCITE-seq), with references
of 100 to 4,300 cells.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import ndimage, sparse, stats

from foretest._compute.products import column_sums
from foretest._proteins.ridge import Ridge, fit_ridge
from foretest._stats.linalg import eigenpairs, orthonormal_columns

_MIN_GENES, _MAX_GENES = 1000, 2000
_CELLS_PER_GENE = 4  # Tuned: further genes help only a large reference.
_TREND_GENES = 201  # Tuned: the genes of like mean with which a gene's dispersion is compared.
_COMMON_SHARE = 0.1  # Tuned: a gene that fewer cells have counts for less.
_N_COMPONENTS = 30  # Tuned.
_POWER_ITERATIONS = 4  # Speed: the components only place the bumps, and need not be exact.
_N_BUMPS = 300  # Speed.
_BUMP_WIDTH = 0.5  # Tuned: as a share of the mean squared distance between cells.
_BUMP_CUTOFF = 1e-5  # Limit: combinations of bumps that are smaller are lost in float32.
_DEPTH_WEIGHT = 0.3  # Tuned: the size of log depth beside features whose variances sum to 1.
_MIN_SECOND_PENALTY = 0.4  # Tuned: less lets a small reference fit the traces that leaving one out makes.
_TABLE_COUNT = 100  # Speed: the logarithm of a thinned count with a higher mean is taken to have no noise.


def log_profiles(counts: sparse.csr_array, rate: float = 1.0) -> np.ndarray:
    """Return log1p of the counts, with each cell scaled to length 1.

    With a `rate` under 1, return what would be expected had each molecule been kept with that chance. That
    puts deep cells on the scale of a shallower reference, with no added noise.
    """
    values = np.log1p(counts.data * np.float32(min(rate, 1)))
    squares = np.square(values)
    if rate < 1:
        grid, means, variances = _thinned_logs(rate)
        expected = np.interp(values, grid, means).astype(np.float32)
        squares = np.square(expected) + np.interp(values, grid, variances)
        values = expected
    lengths = np.sqrt(sparse.csr_array((squares, counts.indices, counts.indptr), counts.shape).sum(1))
    values /= np.repeat(lengths, np.diff(counts.indptr))
    return np.asarray(sparse.csr_array((values, counts.indices, counts.indptr), counts.shape).toarray())


@lru_cache(64)
def _thinned_logs(rate: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tabulate the mean and variance of `log1p(Binomial(count, rate))` against `log1p(count x rate)`."""
    counts = np.r_[0, np.unique(np.geomspace(1, _TABLE_COUNT / rate, 200).round())]
    kept = np.arange(2 * _TABLE_COUNT)
    chances = stats.binom.pmf(kept, counts[:, None], rate)
    means = chances @ np.log1p(kept)
    variances = chances @ np.log1p(kept) ** 2 - means**2
    beyond = np.log(np.finfo(np.float32).max)
    return np.r_[np.log1p(counts * rate), beyond], np.r_[means, beyond], np.r_[variances, 0]


def variable_genes(counts: sparse.csr_array) -> np.ndarray:
    """Return the genes whose log-normalised values vary most beyond those of genes with a like mean."""
    n_cells = counts.shape[0]
    depths = counts.sum(1)
    values = np.log1p(counts.data * np.repeat(np.median(depths) / depths, np.diff(counts.indptr)))
    logs = sparse.csr_array((values, counts.indices, counts.indptr), counts.shape)
    detected, sums, squares = (column_sums(logs, power) for power in range(3))
    genes = np.flatnonzero(detected >= min(3, detected.max()))
    genes = genes[np.argsort(sums[genes], kind="stable")]
    dispersions = squares[genes] / sums[genes] - sums[genes] / n_cells
    trend = ndimage.median_filter(dispersions, _TREND_GENES, mode="nearest")
    excess = dispersions / np.maximum(trend, 1e-6) - 1
    scores = excess * np.sqrt(np.minimum(detected[genes], _COMMON_SHARE * n_cells))
    wanted = np.clip(n_cells // _CELLS_PER_GENE, _MIN_GENES, _MAX_GENES)
    return np.sort(genes[np.argsort(-scores, kind="stable")[:wanted]])


def principal_axes(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return columns x components that span about the leading principal components of `values`."""
    centre = values.mean(0)
    axes = rng.standard_normal((values.shape[1], _N_COMPONENTS), np.float32)
    for _ in range(_POWER_ITERATIONS):
        axes = orthonormal_columns(values.T @ orthonormal_columns(values @ axes - centre @ axes))
    return axes


def squared_distances(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return points x centres."""
    return np.asarray(np.square(points).sum(1)[:, None] + np.square(centres).sum(1) - 2 * points @ centres.T)


class _Bumps(NamedTuple):
    """Gaussian bumps around some cells, mixed so that ridge on them is about kernel ridge (Nystroem)."""

    centres: np.ndarray
    width: float
    mixing: np.ndarray

    @classmethod
    def around(cls, points: np.ndarray, rng: np.random.Generator) -> _Bumps:
        centres = points[rng.permutation(len(points))[:_N_BUMPS]]
        width = 2 * _BUMP_WIDTH * _spread(points) ** 2
        kernel = np.exp(-squared_distances(centres.astype(float), centres.astype(float)) / width)
        eigenvalues, eigenvectors = eigenpairs(kernel, _BUMP_CUTOFF)
        return cls(centres, width, (eigenvectors / np.sqrt(eigenvalues)).astype(np.float32))

    def at(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(-squared_distances(points, self.centres) / self.width) @ self.mixing)


@dataclass(frozen=True)
class Imputer:
    """Two ridge regressions: on the genes, and then on a smooth function of all that the first predicts.

    The second lets proteins inform each other, and pulls a cell towards the levels of its population.
    """

    genes: np.ndarray
    gene_scale: float
    axes: np.ndarray
    depth_range: np.ndarray
    rna_bumps: _Bumps
    first: Ridge
    protein_means: np.ndarray
    protein_scales: np.ndarray
    protein_bumps: _Bumps
    second: Ridge
    protein_range: np.ndarray

    @classmethod
    def fit(cls, counts: sparse.csr_array, proteins: np.ndarray, rng: np.random.Generator) -> Imputer:
        """Learn from cells that all have counts. A protein with no known value is predicted as NaN."""
        genes = variable_genes(counts)
        profiles = log_profiles(counts[:, genes])
        gene_scale = _spread(profiles)
        profiles /= gene_scale
        axes = principal_axes(profiles, rng)
        depths = counts.sum(1)
        depth_range = np.array([depths.min(), depths.max()])
        depth = _depth_feature(depths, depth_range)
        state = np.hstack([profiles @ axes, depth])
        rna_bumps = _Bumps.around(state, rng)
        profiles = np.hstack([profiles, depth, rna_bumps.at(state)])
        first, held_out = fit_ridge(profiles, proteins)

        # Held-out predictions are as noisy as those of new cells will be, which fitted values are not.
        means = held_out.mean(0)
        scales = np.ma.masked_invalid(proteins).std(0).filled(0).astype(np.float32)
        scales[scales < 1e-6] = np.inf
        # A held-out prediction has a faint trace of the cell's own value, which must not be magnified.
        scales *= max(1, _spread((held_out - means) / scales))
        state = np.hstack([(held_out - means) / scales, depth])
        protein_bumps = _Bumps.around(state, rng)
        # The mean of two fits: of the protein itself, and of what the first stage missed.
        targets = np.hstack([proteins, proteins - held_out])
        both = fit_ridge(protein_bumps.at(state), targets, _MIN_SECOND_PENALTY)[0]
        second = Ridge(*(np.add(*np.split(part, 2, axis=-1)) for part in both))
        limits = np.array([np.fmin.reduce(proteins), np.fmax.reduce(proteins)], np.float32)
        return cls(
            genes=genes,
            gene_scale=gene_scale,
            axes=axes,
            depth_range=depth_range,
            rna_bumps=rna_bumps,
            first=first,
            protein_means=means,
            protein_scales=scales,
            protein_bumps=protein_bumps,
            second=second,
            protein_range=limits,
        )

    def predict(self, counts: sparse.csr_array, library_depth: float = 1.0) -> np.ndarray:
        """Return cells x proteins, for a library `library_depth` times as deep as the training cells."""
        profiles = log_profiles(counts[:, self.genes], 1 / library_depth) / self.gene_scale
        depth = _depth_feature(counts.sum(1) / library_depth, self.depth_range)
        bumps = self.rna_bumps.at(np.hstack([profiles @ self.axes, depth]))
        first = self.first.predict(np.hstack([profiles, depth, bumps]))
        state = np.hstack([(first - self.protein_means) / self.protein_scales, depth])
        second = self.second.predict(self.protein_bumps.at(state))
        return np.asarray(np.clip((first + second) / 2, *self.protein_range))


def _depth_feature(depths: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return np.asarray(_DEPTH_WEIGHT * np.log(np.clip(depths, *limits) / limits[1]), np.float32)[:, None]


def _spread(points: np.ndarray) -> float:
    """Return the root of the total variance, or 1 if the points are all alike."""
    spread = float(np.sqrt(points.var(0).sum()))
    return spread if spread > 1e-4 else 1.0
