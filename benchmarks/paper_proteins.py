"""Redraw Figs. 3 and 4 of Cai, Lei and Roeder (2022) on two public panels, and count as they did.

Usage: python benchmarks/paper_proteins.py DATA_FOLDER OUTPUT_FOLDER [METHOD ...]

DATA_FOLDER holds pbmc10k.h5mu and reap_pbmc.h5mu. The methods are default and recipe; by default, both.
"""

import sys
import time
from pathlib import Path

import matplotlib.pyplot as plt
import mudata as md
import numpy as np
import pandas as pd
import scanpy as sc
from sklearn.cluster import KMeans

import foretest as ft

METHODS = {
    "default": {},
    "recipe": {
        "learner": "xgboost",
        "statistic": "rank_sum",
        "correction": "by",
        "size_factors": None,
        "background": False,
    },
}
LINEAGES = {
    "T cells": ["CD3D", "CD3E", "IL7R"],
    "NK cells": ["GNLY", "NKG7", "KLRF1"],
    "B cells": ["MS4A1", "CD79A", "CD79B"],
    "Monocytes": ["LYZ", "CST3", "LST1"],
}
N_VARIABLE, N_MARKERS, N_MODULES, MIN_CELLS = 1000, 100, 13, 100


def model_labels(logs):
    """Cluster on RNA alone, and name each cluster by the lineage whose marker genes are highest in it."""
    scaled = sc.pp.scale(logs[:, logs.var["highly_variable"]].X.toarray(), max_value=10)
    clusters = KMeans(12, n_init=5, random_state=0).fit_predict(sc.pp.pca(scaled, 15, random_state=0))
    scores = {name: sc.pp.scale(logs[:, genes].X.toarray()).mean(1) for name, genes in LINEAGES.items()}
    return pd.DataFrame(scores).groupby(clusters).mean().idxmax(axis=1)[clusters].to_numpy()


def prepared(path):
    """Return a panel with its cell types, its variable genes, and each type's markers among those."""
    mdata = md.read_h5mu(path)
    logs = mdata["rna"].copy()
    sc.pp.normalize_total(logs)
    sc.pp.log1p(logs)
    sc.pp.highly_variable_genes(logs, n_top_genes=N_VARIABLE)
    types = pd.Series(logs.obs["cell_type_rna"] if "cell_type_rna" in logs.obs else model_labels(logs))
    logs.obs["type"] = pd.Categorical(types.astype(str).to_numpy())
    is_common = logs.obs.groupby("type", observed=True)["type"].transform("size") >= MIN_CELLS
    logs = logs[is_common, logs.var["highly_variable"]].copy()
    sc.tl.rank_genes_groups(logs, "type")
    ranked = sc.get.rank_genes_groups_df(logs, None).query("scores > 0 and pvals_adj <= 0.05")
    markers = {name: list(rows["names"][:N_MARKERS]) for name, rows in ranked.groupby("group", observed=True)}
    mdata = mdata[logs.obs_names].copy()
    mdata.obs["type"] = logs.obs["type"]
    for name, count in logs.obs["type"].value_counts().items():
        print(f"{path.stem}: {name}, {count} cells, {len(markers[name])} markers")
    return mdata, list(logs.var_names), markers


def tested(mdata, path, **options):
    """Return a run's decisions, after drawing them."""
    start = time.perf_counter()
    ft.tl.protein_predictability(mdata, **options)
    print(f"{path.stem}: {time.perf_counter() - start:.0f} s")
    ft.pl.predictability(mdata)[0].figure.savefig(path, dpi=100)
    plt.close("all")
    return ft.get.results(mdata).query("status == 'tested'")


def variable_against_markers(mdata, variable, markers, path, options):
    """Fig. 3: do a cell type's markers predict the proteins that all variable genes do?"""
    table = tested(mdata, path, groupby="type", genes={"variable": variable, "markers": markers}, **options)
    hits = table.pivot(index=["protein", "group"], columns="gene_set", values="significant").dropna()
    by_variable, by_markers = hits["variable"].astype(bool), hits["markers"].astype(bool)
    print(
        f"  {len(hits)} pairs; same decision {np.mean(by_variable == by_markers):.1%}, variable genes only "
        f"{np.mean(by_variable & ~by_markers):.1%}, markers only {np.mean(by_markers & ~by_variable):.1%}"
    )
    controls = mdata["prot"].var_names[mdata["prot"].var["isotype_control"]]
    for name, found in (("variable genes", by_variable), ("markers", by_markers)):
        by_protein = found.groupby("protein", observed=True)
        of_controls = found[found.index.isin(controls, level="protein")]
        print(
            f"  {name}: {found.sum()} significant; of {by_protein.ngroups} proteins, "
            f"{by_protein.all().sum()} in every type and {(~by_protein.any()).sum()} in none; isotype "
            f"controls {of_controls.sum()} of {len(of_controls)}",
            flush=True,
        )


def modules_beyond_markers(mdata, variable, markers, path, options):
    """Fig. 4: in NK cells, do clusters of the genes that mark no cell type add to the markers?"""
    table = tested(
        mdata,
        path,
        groupby="type",
        mask_obs=(mdata.obs["type"] == "NK cells").to_numpy(),
        genes=sorted(set(variable).difference(*markers.values())),
        given=markers["NK cells"],
        n_modules=N_MODULES,
        **options,
    )
    is_given = table["gene_set"] == "given"
    by_markers, by_modules = (
        set(rows.query("significant")["protein"]) for rows in (table[is_given], table[~is_given])
    )
    print(
        f"  markers predict {len(by_markers)} of {is_given.sum()} proteins; a module adds in "
        f"{table.loc[~is_given, 'significant'].sum()} of {(~is_given).sum()} tests, for {len(by_modules)} "
        f"proteins; only a module predicts {sorted(by_modules - by_markers)}",
        flush=True,
    )


if __name__ == "__main__":
    data, figures = map(Path, sys.argv[1:3])
    figures.mkdir(parents=True, exist_ok=True)
    for panel in ("pbmc10k", "reap_pbmc"):
        inputs = prepared(data / f"{panel}.h5mu")
        for method in sys.argv[3:] or METHODS:
            for number, study in ((3, variable_against_markers), (4, modules_beyond_markers)):
                study(*inputs, figures / f"fig{number}_{panel}_{method}.png", METHODS[method])
