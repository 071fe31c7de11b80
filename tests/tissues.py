"""Simulated inputs and small helpers that the tests share."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse, stats

import foretest as ft


def tissue(values, xy, **obs):
    spots, genes = values.shape
    adata = AnnData(
        values,
        obs=pd.DataFrame(obs, [f"spot{i}" for i in range(spots)]),
        var=pd.DataFrame(index=[f"gene{i}" for i in range(genes)]),
    )
    adata.obsm["spatial"] = xy
    return adata


def poisson_tissue(spots=1000, genes=50, seed=0):
    rng = np.random.default_rng(seed)
    return tissue(rng.poisson(2, (spots, genes)).astype(np.float32), rng.random((spots, 2)))


def wave(xy, frequency=7):
    return np.sin(frequency * xy[:, :1]) * np.cos(frequency * xy[:, 1:2])


def null_means(rng, xy, genes=2000, rates=(0.05, 5)):
    """Means that follow an uneven depth and nothing else."""
    depth = np.exp(0.8 * wave(xy) + rng.normal(0, 0.3, (len(xy), 1)))
    return depth * np.exp(rng.uniform(*np.log(rates), genes))


def draw(rng, mean, dispersion=0.3):
    counts = rng.poisson(mean * rng.gamma(1 / dispersion, dispersion, mean.shape))
    return sparse.csr_matrix(counts, dtype=np.float32)


def log_normalised(counts, target=1e4):
    dense = counts.toarray()
    return np.log1p(dense * target / np.maximum(dense.sum(1, keepdims=True), 1))


def run(adata, **arguments):
    """Return the results in the order of the genes."""
    ft.tl.spatial_variable_genes(adata, **arguments)
    return ft.get.results(adata).loc[adata.var_names]


def assert_holds_level(pvalues):
    pvalues = np.asarray(pvalues)
    assert np.isnan(pvalues).mean() < 0.1
    for alpha in (0.05, 0.005, 0.0001):
        assert (pvalues <= alpha).sum() <= stats.binom.ppf(0.999, pvalues.size, alpha)
    # A test that never rejects would hold its level too.
    assert (pvalues <= 0.05).mean() > 0.01


def assert_same_evidence(first, second, tolerance=1e-3):
    np.testing.assert_allclose(first["neglog10p"], second["neglog10p"], rtol=tolerance, atol=tolerance)
