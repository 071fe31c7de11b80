"""Time each interface on simulated tissues, with compiled code warm.

python benchmarks/speed.py [WORD]

Only rows whose name contains WORD are run.
"""

import io
import logging
import sys
import time
import tracemalloc

import matplotlib.pyplot as plt
import numpy as np
from anndata import AnnData
from scipy import sparse

import foretest as ft

rng = np.random.default_rng(0)


def tissue(spots, genes, mean_count):
    adata = ft.datasets.simulated_tissue(n_spots=spots, n_genes=genes, mean_count=mean_count)
    adata.obs["type"] = rng.integers(20, size=spots)
    adata.obs["slide"] = rng.integers(50, size=spots)
    adata.obsm["embedding"] = rng.normal(size=(spots, 10))
    adata.obsm["xyz"] = np.column_stack([adata.obsm["spatial"], rng.uniform(0, 1000, spots)])
    return adata


def transformed(adata, form):
    totals = np.maximum(np.asarray(adata.X.sum(1)).ravel(), 1)
    values = (sparse.diags(1e4 / totals) @ adata.X).log1p()
    if form == "scaled":
        values = values.toarray()
        values = (values - values.mean(0)) / np.maximum(values.std(0), 1e-9)
    return AnnData(values, obsm={"spatial": adata.obsm["spatial"]})


def draw(plot, adata):
    np.ravel(plot(adata))[0].figure.savefig(io.BytesIO(), dpi=150)
    plt.close("all")


def jobs(adata):
    test = ft.tl.spatial_variable_genes
    yield "20 cell types", lambda: test(adata, covariates="type")
    if adata.n_obs >= 5000:
        yield "50 slides", lambda: test(adata, library_key="slide")
    yield "3D", lambda: test(adata, spatial_key="xyz")
    logs = transformed(adata, "log")
    yield "log-normalised", lambda: test(logs)
    if adata.n_obs * adata.n_vars <= 10**8:
        yield "10 numeric covariates", lambda: test(adata, covariates="embedding")
        scaled = transformed(adata, "scaled")
        yield "scaled, dense", lambda: test(scaled)
    yield "default", lambda: test(adata)
    yield "null_pvalues", lambda: ft.tl.null_pvalues(adata)
    yield "pl.expression_maps", lambda: draw(ft.pl.expression_maps, adata)
    yield "pl.qq", lambda: draw(ft.pl.qq, adata)


def measure(job):
    times = []
    for _ in range(2):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{min(times):.2f} s, {peak / 1e6:.0f} MB"


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for size in ((300, 12_000, 2.0), (5000, 15_000, 0.3), (100_000, 400, 0.4), (1_000_000, 400, 0.1)):
        adata = tissue(*size)
        ft.tl.spatial_variable_genes(adata)
        print(f"{size[0]:,} spots x {size[1]:,} genes, {adata.X.nnz / size[0] / size[1]:.0%} filled")
        for name, job in jobs(adata):
            if len(sys.argv) < 2 or sys.argv[1] in name:
                print(f"  {name:24}{measure(job)}", flush=True)
