"""Time and memory of `protein_predictability` up to the paper's size, and XGBoost beside a plain loop.

Usage: python benchmarks/proteins.py [sizes] [xgboost]
"""

import ctypes
import sys
import time

import numpy as np
import xgboost
from measure import measured

import foretest as ft

PAPER_CELLS = 161_764


def sizes():
    for n_cells in (PAPER_CELLS // 10, PAPER_CELLS):
        mdata = ft.datasets.simulated_cite(
            n_cells=n_cells, n_genes=5000, n_proteins=226, n_types=8, mean_count=0.1
        )
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # What the simulation has freed is not the test's memory.
        filled = mdata["rna"].X.nnz / n_cells / 5000
        print(
            f"{n_cells:,} cells, {filled:.0%} filled:",
            measured(ft.tl.protein_predictability, mdata, groupby="cell_type"),
            flush=True,
        )


def boosting():
    for n_cells, n_genes, mean_count in ((1000, 1000, 3), (6000, 1000, 0.25), (25_000, 1000, 0.1)):
        mdata = ft.datasets.simulated_cite(
            n_cells=n_cells, n_genes=n_genes, n_proteins=16, mean_count=mean_count
        )
        counts, y = mdata["rna"].X.toarray(), np.log1p(mdata["prot"].X)
        x = np.log1p(counts * np.median(counts.sum(1)) / counts.sum(1, keepdims=True))
        model, rng = xgboost.XGBRegressor(**vars(ft.learners.XGBoost())), np.random.default_rng(0)
        start = time.perf_counter()
        for _ in range(5):
            train, test = np.array_split(rng.permutation(len(x)), 2)
            for protein in y.T:
                model.fit(x[train], protein[train]).predict(x[test])
        middle = time.perf_counter()
        ft.tl.protein_predictability(mdata, learner="xgboost", statistic="rank_sum", correction="by")
        plain, ours = middle - start, time.perf_counter() - middle
        print(
            f"{n_cells:,} x {n_genes:,}, {np.mean(x > 0):.0%} filled: plain loop {plain:.1f} s, foretest "
            f"{ours:.1f} s, {plain / ours:.1f}x",
            flush=True,
        )


if __name__ == "__main__":
    ft.tl.protein_predictability(ft.datasets.simulated_cite(mean_count=0.1))
    for name, part in (("sizes", sizes), ("xgboost", boosting)):
        if name in sys.argv[1:] or not sys.argv[1:]:
            part()
