"""Time and memory of FAB p-values and of the Gibbs sampler.

Usage: python benchmarks/fab_speed.py
"""

import time

import numpy as np
from anndata import AnnData
from measure import measured

import foretest as ft

rng = np.random.default_rng(0)


def genes(count):
    adata = ft.datasets.simulated_experiment(n_genes=count)
    adata.varm["wide"] = np.column_stack([adata.varm["history"], rng.normal(size=(count, 44))])
    for linking in ("robust", "textbook"):
        print(
            f"{count:,} genes x 50 features, {linking}:",
            measured(ft.tl.fab_pvalues, adata, "condition", features="wide", linking=linking),
        )


def grid(lines, count):
    u, v = rng.normal(size=(lines, 15)), rng.normal(size=(count, 63))
    adata = AnnData(
        u @ rng.normal(0, 0.03, (15, 63)) @ v.T + rng.normal(size=(lines, count)),
        obsm={"u": u},
        varm={"v": v},
    )
    adata.layers["se"] = rng.uniform(0.7, 1.2, adata.shape)
    for linking in ("robust", "textbook"):
        options = {"features": "v", "line_features": "u", "standard_error": "se", "df": 6, "linking": linking}
        print(
            f"{lines} x {count:,} hypotheses, 16 x 64 features, {linking}:",
            measured(ft.tl.fab_pvalues, adata, **options),
        )
        del adata.uns["fab"]
        adata.varm = {"v": v}


def sweep():
    screens = ft.datasets.simulated_history(n_lines=500, n_genes=15_000)
    screens |= {"crispr": ft.datasets.simulated_history(n_lines=625, n_genes=15_000)["crispr"]}
    screens["crispr"].obs_names = screens["mutation"].obs_names
    screens["rnai"] = screens["crispr"]
    seconds = []
    for n_sweeps in (10, 50):
        start = time.perf_counter()
        ft.tl.factorize(
            screens, likelihoods={"expression": "tobit"}, gene_rank=64, n_sweeps=n_sweeps, n_chains=1
        )
        seconds.append(time.perf_counter() - start)
    print(
        f"500 x 15,000 x 4, rank 16 x 64: {(seconds[1] - seconds[0]) / 40:.2f} s a sweep; 50 sweeps in "
        f"{seconds[1]:.1f} s"
    )


if __name__ == "__main__":
    ft.tl.factorize(ft.datasets.simulated_history(n_genes=50), n_sweeps=8)
    ft.tl.fab_pvalues(ft.datasets.simulated_experiment(), "condition", features="history")
    for size in (2000, 20_000, 200_000):
        genes(size)
    grid(50, 15_000)
    grid(500, 15_000)
    sweep()
