"""Test each .h5ad section in a folder as it is, and then with nothing left to find.

python benchmarks/real_sections.py FOLDER

Swapped: `tl.null_pvalues`, which keeps the map of depth and each gene's response to it. Thinned: all spots
are shuffled, and then lose molecules along a smooth field, as under uneven capture. Beside components: all
spots are shuffled, and their ten principal components are covariates. An object with several slides names
them in obs["slide"].
"""

import logging
import sys
from pathlib import Path

import anndata as ad
import numpy as np
from error_rates import field, rng
from scipy import stats
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

import foretest as ft

RUNS = 20


def shuffled(adata):
    copy, xy = adata.copy(), np.array(adata.obsm["spatial"], float)
    for rows in adata.obs.groupby("slide", observed=True).indices.values():
        xy[rows] = xy[rng.permutation(rows)]
    copy.obsm["spatial"] = xy
    return copy


def components(adata):
    logs = normalize(adata.X.astype(float), "l1").multiply(1000).log1p()
    return PCA(10, svd_solver="arpack", random_state=0).fit_transform(logs)


def thinned(adata):
    copy = shuffled(adata)
    xy = copy.obsm["spatial"]
    capture = np.exp(0.5 * field(xy / np.ptp(xy, axis=0).max(), 0.15)[:, 0])
    kept = np.minimum(capture / np.quantile(capture, 0.9), 1)
    copy.X.data = rng.binomial(copy.X.data, np.repeat(kept, np.diff(copy.X.indptr)))
    return copy


def pvalues(adata, **arguments):
    result = ft.tl.spatial_variable_genes(adata, library_key="slide", copy=True, **arguments)
    return result.var["svg_pval"].to_numpy()


def summary(runs):
    runs = [run[~np.isnan(run)] for run in runs]
    joined, spoiled = (
        np.concatenate(runs),
        sum(stats.false_discovery_control(run).min() <= 0.05 for run in runs),
    )
    return f"{np.mean(joined < 0.05):.3f}, {np.mean(joined < 0.001):.4f}, {spoiled}"


logging.disable(logging.WARNING)
print("| Section | Spots | Genes | Significant | As shares | Swapped | Thinned | Beside components |")
print("| --- " * 8 + "|")
for path in sorted(Path(sys.argv[1]).glob("*.h5ad")):
    adata = ad.read_h5ad(path)
    # Once spots are shuffled, fields of view look stacked.
    adata.obs = adata.obs.assign(slide=adata.obs.get("slide", "one"))[["slide"]]
    ft.tl.spatial_variable_genes(adata, library_key="slide", depth_model="share", key_added="share")
    ft.tl.spatial_variable_genes(adata, library_key="slide")
    ft.tl.null_pvalues(adata, n_shuffles=RUNS)
    counts = (
        adata.n_obs,
        adata.var["svg_pval"].count(),
        *adata.var[["svg_significant", "share_significant"]].sum(),
    )
    adata.obsm["components"] = components(adata)
    nulls = (
        ft.get.null_pvalues(adata).to_numpy().T,
        [pvalues(thinned(adata)) for _ in range(RUNS)],
        [pvalues(shuffled(adata), covariates="components") for _ in range(RUNS)],
    )
    print(
        "|",
        " | ".join([path.stem, *(f"{count:,}" for count in counts), *map(summary, nulls)]),
        "|",
        flush=True,
    )
