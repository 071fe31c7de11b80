"""Accuracy of `impute_proteins` on real panels beside three peers, its marking of novel cells, and its speed.

Usage: python benchmarks/imputation.py DATA [panels] [small] [depth] [across] [composition] [novelty] [speed]
       python benchmarks/imputation.py DATA figure

DATA holds pbmc10k.h5mu, reap_pbmc.h5mu, eccite_pbmc.h5mu and 10x Genomics' file of 1k PBMCs with TotalSeq-B.
"corr2" is the squared correlation with the measured log1p counts, and "R2" is 1 - error / variance, which a
wrong level lowers too. Both are means over the antibodies that more than a tenth of the cells have.
"""

import logging
import re
import sys
import tempfile
import warnings
from functools import cache
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import mudata
import numpy as np
import pandas as pd
import scanpy as sc
import xgboost
from measure import measured
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeCV
from sklearn.neighbors import KNeighborsRegressor

import foretest as ft

PANELS = ("pbmc10k", "reap_pbmc", "eccite_pbmc", "pbmc1k")
KEY = "protein_imputed"


@cache
def panel(name):
    """Return the RNA, with the antibodies' counts in obsm."""
    folder = Path(sys.argv[1])
    if name == "pbmc1k":
        both = sc.read_10x_h5(next(folder.glob("1k_PBMC*.h5")), gex_only=False)
        is_gene = both.var["feature_types"] == "Gene Expression"
        rna, antibodies = both[:, is_gene].copy(), both[:, ~is_gene].to_df()
        rna.var_names_make_unique()
    else:
        mdata = mudata.read_h5mu(folder / f"{name}.h5mu")
        rna, antibodies = mdata["rna"], mdata["prot"].to_df()
    rna.obsm["prot"] = antibodies.loc[:, (antibodies > 0).mean() > 0.1]
    return rna


def split(name, seed=0):
    """Return a query and a reference: REAP-seq's two runs, or else 40% and 60% of the cells."""
    cells = panel(name)
    is_new = np.random.default_rng(seed).random(cells.n_obs) < 0.4
    is_new = cells.obs["run"].eq("PBMC_2").to_numpy() if "run" in cells.obs else is_new
    return cells[is_new].copy(), cells[~is_new].copy()


def thinned(cells, rate):
    cells = cells.copy()
    cells.X.data = np.random.default_rng(1).binomial(cells.X.data.astype(int), rate).astype(np.float32)
    cells.X.eliminate_zeros()
    return cells


def imputed(query, reference):
    return ft.tl.impute_proteins(query, reference, copy=True)


def peers(query, reference):
    """Each learns from 1,000 variable genes, log-normalised, or from their first 30 components."""
    genes = reference.var_names.intersection(query.var_names)
    old, new = reference[:, genes].X, query[:, genes].X

    def logs(counts, columns):
        return np.log1p(2000 * counts[:, columns].toarray() / np.maximum(np.asarray(counts.sum(1)), 1))

    common = np.argsort(-old.getnnz(0))[:4000]
    values = logs(old, common)
    variable = common[np.argsort(-values.var(0) / (values.mean(0) + 1e-9))[:1000]]
    old, new, y = logs(old, variable), logs(new, variable), np.log1p(reference.obsm["prot"].to_numpy())
    yield "ridge", RidgeCV(np.logspace(1, 5, 9), alpha_per_target=True).fit(old, y).predict(new)
    pca = PCA(30, random_state=0).fit(old)
    trees = xgboost.XGBRegressor(n_estimators=150, max_depth=3, learning_rate=0.05)
    for name, model in (("neighbours", KNeighborsRegressor(25)), ("XGBoost", trees)):
        yield name, model.fit(pca.transform(old), y).predict(pca.transform(new))


def compare(label, query, reference):
    result = imputed(query, reference)
    truth = np.log1p(query.obsm["prot"])
    scores = {}
    for name, values in (("foretest", result.obsm[KEY].to_numpy()), *peers(query, reference)):
        table = pd.DataFrame(values, truth.index, truth.columns)
        r2 = 1 - np.square(truth - table).mean() / truth.var(ddof=0)
        scores[name] = np.square(truth.corrwith(table)).mean(), r2.mean(), (table - truth).mean().mean()
    ours, *others = (score[0] for score in scores.values())
    print(
        f"{label:28}",
        "; ".join(f"{name} {a:.3f} {b:.3f} {c:+.2f}" for name, (a, b, c) in scores.items()),
        f"| {ours / max(others):.2f}x, stated R2 {ft.get.results(result)['r2_total'].mean():.3f},",
        f"depth {result.uns[KEY]['libraries']['depth'].iloc[0]:.2f},",
        f"{result.obs[f'{KEY}_is_novel'].mean():.1%} novel",
        flush=True,
    )


def panels():
    for name in PANELS:
        compare(name, *split(name))


def small():
    for name in PANELS:
        query, reference = split(name)
        for n_cells in (100, 500):
            if n_cells < reference.n_obs:
                rows = np.random.default_rng(2).permutation(reference.n_obs)[:n_cells]
                compare(f"{name}, {n_cells} cells", query, reference[rows].copy())


def depth():
    for name in PANELS[:2]:
        query, reference = split(name)
        for rate in (0.3, 0.1):
            compare(f"{name}, query at {rate:.0%}", thinned(query, rate), reference)
        compare(f"{name}, reference at 20%", query, thinned(reference, 0.2))
        genes = np.random.default_rng(3).random(query.n_vars) < 0.25
        compare(f"{name}, 25% of genes", query[:, genes].copy(), reference)


def by_target(name):
    """Name each antibody by its target, and keep the brightest of each."""
    cells = panel(name).copy()
    antibodies = cells.obsm["prot"][cells.obsm["prot"].mean().sort_values(ascending=False).index]
    targets = [re.sub("^CD8A$", "CD8", re.split("[_ ]", column)[0].upper()) for column in antibodies]
    antibodies = antibodies.set_axis(targets, axis=1)
    cells.obsm["prot"] = antibodies.loc[:, ~antibodies.columns.duplicated()].filter(regex="^CD")
    return cells


def across():
    """Antibodies are titrated differently in each study, so only corr2 can be compared."""
    for old, new in ((0, 3), (3, 0), (0, 1), (1, 0), (0, 2), (2, 0), (1, 2), (2, 1)):
        query, reference = by_target(PANELS[new]), by_target(PANELS[old])
        shared = reference.obsm["prot"].columns.intersection(query.obsm["prot"].columns)
        for cells in (query, reference):
            cells.obsm["prot"] = cells.obsm["prot"][shared]
        compare(f"{PANELS[old]} > {PANELS[new]} ({len(shared)})", query, reference)


def composition():
    query, reference = split("pbmc10k")
    together = imputed(query, reference).obsm[KEY]
    for label in ("B-cells", "Monocytes", "NK cells"):
        alone = imputed(query[query.obs["cell_type_rna"] == label], reference).obsm[KEY]
        changes = (alone - together.loc[alone.index]).abs().to_numpy()
        print(f"{label} alone: values change by {changes.mean():.3f} on average, {changes.max():.3f} at most")


def novelty():
    query, reference = split("pbmc10k")
    for label in ("B-cells", "Monocytes", "T-cells", "NK cells", "CD8+ T-cells"):
        is_absent, is_removed = (
            cells.obs["cell_type_rna"].str.contains(label, regex=False) for cells in (query, reference)
        )
        for rate in (1, 0.2):
            result = imputed(thinned(query, rate), reference[~is_removed])
            is_novel = result.obs[f"{KEY}_is_novel"]
            print(
                f"Without {label}, query at {rate:.0%}: {is_novel[is_absent].mean():.1%} of them are marked, "
                f"and {is_novel[~is_absent].mean():.1%} of the others",
                flush=True,
            )


def speed():
    """REAP-seq's cells, repeated, with 228 antibodies."""
    cells = panel("reap_pbmc")
    rng = np.random.default_rng(0)

    def repeated(n_cells):
        rows = rng.integers(cells.n_obs, size=n_cells)
        return rows, ad.AnnData(sparse.csr_matrix(cells.X[rows]), var=cells.var[[]])

    rows, reference = repeated(160_000)
    counts = cells.obsm["prot"].to_numpy()[rows]
    reference.obsm["prot"] = rng.poisson(counts[:, np.arange(228) % counts.shape[1]]).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        repeated(500_000)[1].write_h5ad(Path(folder) / "query.h5ad")
        query = ad.read_h5ad(Path(folder) / "query.h5ad", backed="r")
        for n_cells in (5000, 160_000):
            timing = measured(ft.tl.impute_proteins, query, reference[:n_cells].copy())
            print(f"500,000 backed cells from {n_cells:,}: {timing}", flush=True)


def figure():
    query, reference = split("pbmc10k")
    result = imputed(query, reference[reference.obs["cell_type_rna"] != "B-cells"])
    accuracy = ft.get.results(result).set_index("protein")
    is_novel = result.obs[f"{KEY}_is_novel"]
    canvas, axes = plt.subplots(1, 4, figsize=(11, 3.1), layout="constrained")
    for ax, target in zip(axes, ("CD4", "CD45RA", "IgG1", "CD19"), strict=True):
        name = next(name for name in accuracy.index if name.startswith(f"{target}_"))
        measured_values, predicted = np.log1p(query.obsm["prot"][name]), result.obsm[KEY][name]
        for cells, colour, label in ((~is_novel, "#0072B2", "other cells"), (is_novel, "#D55E00", "novel")):
            ax.scatter(measured_values[cells], predicted[cells], 4, colour, alpha=0.5, lw=0, label=label)
        limits = (-0.3, measured_values.max() + 0.3)
        ax.plot(limits, limits, c="grey", lw=0.8)
        title = f"{target}: r2 {accuracy.loc[name, 'r2']:.2f}, {accuracy.loc[name, 'status']}"
        ax.set(xlim=limits, ylim=limits, xlabel="measured (log1p counts)")
        ax.set_title(title, fontsize=10)
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("imputed")
    axes[-1].legend(markerscale=3, frameon=False, loc="upper left")
    canvas.savefig(Path(__file__).parents[1] / "docs" / "imputation.png", dpi=110)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.getLogger("foretest").setLevel(logging.ERROR)
    parts = {part.__name__: part for part in (panels, small, depth, across, composition, novelty, speed)}
    print("Each tool has corr2, R2 and the mean error of its level.")
    for name in sys.argv[2:] or parts:
        (parts | {"figure": figure})[name]()
