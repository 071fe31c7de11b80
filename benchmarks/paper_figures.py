"""Redraw Figs. 1, 2 and 5 to 9 of Cai, Lei and Roeder (2022), and count genes as they did.

Usage: python benchmarks/paper_figures.py DATA_FOLDER OUTPUT_FOLDER [PART ...]

DATA_FOLDER holds mob_rep11.h5ad, breast_cancer_layer2.h5ad, published/ and gene_sets/. The parts are
heavy_tails (Figs. 1 and 2), patterns (5 and 6) and sections (7 to 9); by default, all.
paper_proteins.py redraws Figs. 3 and 4.
"""

import sys
import time
from functools import partial
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import foretest as ft

LINKS, PATTERNS = ["linear", "sin", "exp", "log"], ["hot_spot", "gradient", "streak"]
SECTIONS = {"mob_rep11": ("7", "8", "mouse"), "breast_cancer_layer2": ("9", "9", "human")}


def save(axes, path):
    first = next(iter(axes.values())) if isinstance(axes, dict) else np.ravel(axes)[0]
    first.figure.savefig(path, dpi=130)
    plt.close("all")


def filtered(folder, name):
    """Apply the paper's filter, and put log1p counts beside the counts."""
    adata = ad.read_h5ad(folder / f"{name}.h5ad")
    adata = adata[:, adata.X.getnnz(0) >= adata.n_obs // 10]
    adata = adata[np.ravel(adata.X.sum(1)) > 10].copy()
    adata.layers["log1p"] = adata.X.astype(np.float32).log1p()
    return adata


def heavy_tails(_, output):
    trees = ft.learners.XGBoost(n_estimators=15, max_depth=2, learning_rate=0.2, max_bin=16)

    def recipe(statistic, n_splits):
        return lambda sample: ft.prediction_test(
            *sample,
            learner=trees,
            statistic=statistic,
            n_splits=n_splits,
            loss="huber" if statistic == "rank_sum" else "squared",
        )

    methods = {
        "RS-M": recipe("rank_sum", 5),
        "RS-S": recipe("rank_sum", 1),
        "TT-M": recipe("t", 5),
        "TT-S": recipe("t", 1),
        "MDC": lambda sample: ft.simulate.martingale_difference(*sample),
        "default learner, Huber loss": lambda sample: ft.prediction_test(*sample, loss="huber"),
    }
    design = partial(ft.simulate.heavy_tailed, n_responses=4)
    for figure, grid in (
        ("1", {"signal": [0, 0.33, 0.67, 1]}),
        ("2", {"n_features": [100, 400, 1000], "signal": 1}),
    ):
        table = ft.simulate.power_study(design, methods, {"link": LINKS} | grid, n_repeats=10)
        print(table.pivot_table("power", next(iter(grid)), "method").round(2), flush=True)
        save(ft.pl.power_curves(table, alpha=0.05), output / f"fig{figure}.png")


def patterns(folder, output):
    xy = filtered(folder, "mob_rep11").obsm["spatial"]
    axes = plt.subplots(1, 3, figsize=(9, 2.6), layout="constrained")[1]
    for ax, pattern in zip(axes, PATTERNS, strict=True):
        ax.scatter(*xy.T, c=ft.simulate.spatial_pattern(xy, pattern=pattern, signal=2).y, s=45)
        ax.set(title=pattern.replace("_", " "), aspect="equal", xticks=[], yticks=[])
    save(axes, output / "fig5.png")

    def spatial(**options):
        def pvalues(sample):
            adata = ad.AnnData(sample.y, obsm={"spatial": sample.x})
            ft.tl.spatial_variable_genes(adata, size_factors=None, **options)
            return adata.var["svg_pval"]

        return pvalues

    methods = {
        "TT-M": spatial(learner="forest", statistic="t", n_splits=15),
        "TT-S": spatial(learner="forest", statistic="t", n_splits=1),
        "paired t, 15 splits": spatial(learner="forest", statistic="paired_t", n_splits=15),
        "covariance, 15 splits": spatial(learner="forest", n_splits=15),
        "smoother": spatial(),
    }
    grid = {"pattern": PATTERNS, "sparse": [False, True], "signal": [0, 0.1, 0.2, 0.3, 0.45, 0.6, 1]}
    # The genes of a point share their pattern, which the smoother, unlike the others, can use.
    table = ft.simulate.power_study(
        partial(ft.simulate.spatial_pattern, xy, n_genes=100), methods, grid, n_repeats=1
    )
    print(table.pivot_table("power", "signal", "method").round(2), flush=True)
    save(ft.pl.power_curves(table, alpha=0.05), output / "fig6.png")


def sections(folder, output):
    for name, (overlap_figure, biology_figure, species) in SECTIONS.items():
        adata = filtered(folder, name)
        run = partial(ft.tl.spatial_variable_genes, adata, correction="by")
        recipe = partial(run, learner="forest", layer="log1p", size_factors=None)
        for statistic in ("t", "paired_t", "rank_sum", "covariance"):
            for n_splits in (1, 15):
                start = time.perf_counter()
                recipe(statistic=statistic, n_splits=n_splits, key_added=(key := f"{statistic}_{n_splits}"))
                print(
                    name,
                    key,
                    adata.var[f"{key}_significant"].sum(),
                    f"{time.perf_counter() - start:.0f} s",
                    flush=True,
                )
            ft.tl.null_pvalues(adata, f"{statistic}_1", n_shuffles=1)
            print("  shuffled, p < 0.05:", np.mean(adata.varm[f"{statistic}_1_null_pval"] < 0.05).round(4))
        run(learner="forest", n_splits=15, key_added="depth")
        run()
        print(
            name,
            "beyond depth: forest",
            adata.var["depth_significant"].sum(),
            "smoother",
            adata.var["svg_significant"].sum(),
        )
        recipe(statistic="paired_t", importance=True, mask_var="paired_t_15_significant", key_added="top")
        print(ft.get.importance(adata, "top").mean().round(2).to_dict(), flush=True)

        axes = plt.subplots(1, 2, figsize=(8, 4), layout="constrained")[1]
        for ax, statistic in zip(axes, ("paired_t", "covariance"), strict=True):
            ft.pl.qq(adata, f"{statistic}_1", ax=ax).set_title(f"{statistic}, one split")
        save(axes, output / f"fig{overlap_figure}_null.png")
        published = pd.read_csv(folder / "published" / f"{name}_spatialde.csv.gz")
        sets = {
            "paired t, 15 splits": "paired_t_15",
            "paired t, 1 split": "paired_t_1",
            "smoother": "svg",
            "SpatialDE": published,
        }
        save(ft.pl.upset(adata, sets), output / f"fig{overlap_figure}_overlap.png")
        save(
            ft.pl.expression_maps(adata, key="paired_t_15", n_genes=8),
            output / f"fig{biology_figure}_genes.png",
        )
        save(ft.pl.importance(adata, "top"), output / f"fig{biology_figure}_importance.png")
        ft.tl.enrichment(adata, folder / "gene_sets" / f"go_bp_{species}.gmt.gz", key="paired_t_15")
        save(ft.pl.enrichment(adata), output / f"fig{biology_figure}_terms.png")


if __name__ == "__main__":
    data, figures = map(Path, sys.argv[1:3])
    figures.mkdir(parents=True, exist_ok=True)
    for part in (heavy_tails, patterns, sections):
        if part.__name__ in sys.argv[3:] or not sys.argv[3:]:
            part(data, figures)
