"""The protein test on real antibodies: isotypes, power in few cells beside peers, and the manual's figure.

Usage: python benchmarks/real_antibodies.py DATA_FOLDER [isotypes] [power] [figure]

DATA_FOLDER holds pbmc10k.h5mu, reap_pbmc.h5mu, eccite_pbmc.h5mu and 10x Genomics' 1k PBMC matrix.
"""

import logging
import sys
import warnings
from pathlib import Path

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import scanpy as sc
from scipy import stats
from sklearn.cluster import KMeans
from sklearn.linear_model import RidgeCV

import foretest as ft

N_CELLS, N_SAMPLES = 60, 60
LINEAGE = r"^(?:CD3|CD4|CD8a?|CD14|CD19)(?:_|$)"


def panels(folder):
    """Yield each panel's name and RNA, with its antibodies in `obsm`."""
    for name in ("pbmc10k", "reap_pbmc", "eccite_pbmc"):
        mdata = md.read_h5mu(folder / f"{name}.h5mu")
        yield name, ad.AnnData(mdata["rna"].X, mdata["rna"].obs, obsm={"prot": mdata["prot"].to_df()})
    both = sc.read_10x_h5(next(folder.glob("1k_PBMCs*.h5")), gex_only=False)
    is_gene = (both.var["feature_types"] == "Gene Expression").to_numpy()
    yield "1k_pbmc", ad.AnnData(both.X[:, is_gene], both.obs, obsm={"prot": both[:, ~is_gene].to_df()})


def tested(adata, counts, **options):
    """The antibodies lose their names, so that none is recognised as a control."""
    adata = ad.AnnData(adata.X, adata.obs, obsm={"prot": np.asarray(counts)})
    ft.tl.protein_predictability(adata, **options)
    return adata.uns["predictability"]["results"]


def isotypes(name, adata):
    """Count the significant tests within cell types, or within five clusters of the RNA."""
    if "cell_type_rna" not in adata.obs:
        logs = sc.pp.log1p(sc.pp.normalize_total(adata, copy=True), copy=True)
        scores = sc.pp.pca(logs.X, 12, random_state=0)
        adata.obs["cell_type_rna"] = KMeans(5, n_init=3, random_state=0).fit_predict(scores).astype(str)
    is_isotype = adata.obsm["prot"].columns.str.contains("control|IgG|Blank", case=False)
    ways = {"no floor": {"background": False}, "default": {}, "with controls": {"controls": is_isotype}}
    for way, options in ways.items():
        table = tested(adata, adata.obsm["prot"], groupby="cell_type_rna", **options).dropna(subset="pval")
        is_control = is_isotype[table["protein"].str.removeprefix("protein").astype(int)]
        counts = [
            f"{part.sum()} of {len(part)}"
            for part in (table["significant"][m] for m in (is_control, ~is_control))
        ]
        print(f"{name}, {way}: isotypes {counts[0]}, others {counts[1]}", flush=True)


def peers(rng, counts, y):
    """Each is given the 1,000 most variable genes, and both sides beyond a cubic in log depth."""
    depth = counts.sum(1, keepdims=True)
    logs = np.log1p(2000 * counts[:, np.argsort(-(counts > 0).sum(0))[:4000]] / depth)
    logs = logs[:, np.argsort(-logs.var(0) / (logs.mean(0) + 1e-9))[:1000]]
    basis = np.linalg.qr(np.vander(stats.zscore(np.log(depth.ravel())), 4))[0]
    x, y = (values - basis @ (basis.T @ values) for values in (logs, y))
    explained = np.square(np.linalg.svd(x, full_matrices=False)[0][:, :5].T @ y).sum(0) / np.square(y).sum(0)
    z = np.abs(stats.zscore(x).T @ stats.zscore(y)).max(0) / np.sqrt(len(x))
    by_split = []
    for train, test in (np.array_split(rng.permutation(len(x)), 2) for _ in range(5)):
        fit = RidgeCV(np.logspace(2, 6, 5), alpha_per_target=True).fit(x[train], y[train]).predict(x[test])
        by_split.append(stats.pearsonr(fit, y[test], alternative="greater").pvalue)
    return {
        "five components": stats.beta.sf(explained, 5 / 2, (len(x) - 9) / 2),
        "held-out ridge": stats.cauchy.sf(stats.cauchy.isf(np.clip(by_split, 1e-300, 1 - 1e-12)).mean(0)),
        "best gene": np.minimum(2 * stats.norm.sf(z) * x.shape[1], 1),
    }


def power(name, adata):
    """Rank real antibodies against decoys: their own counts, swapped among six cells of like depth."""
    rng, samples = np.random.default_rng(2027), []
    for _ in range(N_SAMPLES):
        cells = adata[rng.choice(adata.n_obs, N_CELLS, replace=False)].copy()
        real = cells.obsm["prot"].loc[:, (cells.obsm["prot"] > 0).sum() >= 10]
        rna = cells.X.toarray()
        blocks = rng.permuted(np.argsort(rna.sum(1)).reshape(-1, 6), axis=1)
        decoys = np.empty(real.shape)
        decoys[blocks.ravel()] = real.to_numpy()[np.roll(blocks, 1, axis=1).ravel()]
        both = np.hstack([real, decoys])
        columns = {
            "default, one panel": tested(cells, both)["pval"],
            "default, apart": np.r_[tested(cells, real)["pval"], tested(cells, decoys)["pval"]],
            "no floor": tested(cells, both, background=False)["pval"],
        } | peers(rng, rna, np.log1p(both))
        samples.append(pd.DataFrame(columns).set_axis([*real.columns, *[""] * real.shape[1]]))
    table = pd.concat(samples).fillna(1)
    is_real = table.index != ""
    kinds = {"lineage": table.index.str.contains(LINEAGE), "isotypes": table.index.str.contains("IgG|Blank")}
    for method, pvalues in table.items():
        ranked = is_real[np.lexsort((rng.random(len(table)), pvalues))]
        ahead = np.cumsum(ranked)[np.cumsum(~ranked) <= 0.05 * np.cumsum(ranked)].max(initial=0)
        rates = [f"{kind} {np.mean(pvalues[rows] < 0.05):.2f}" for kind, rows in kinds.items() if rows.any()]
        nulls = [f"{np.mean(pvalues[~is_real] < level):.4f}" for level in (0.05, 0.001)]
        print(f"{name}, {method}: {ahead} ahead; p < 0.05: {', '.join(rates)}; decoys {nulls}", flush=True)


def figure(folder):
    mdata = md.read_h5mu(folder / "pbmc10k.h5mu")
    mdata["prot"].var_names = mdata["prot"].var["target"].astype(str).to_numpy()
    ft.tl.protein_predictability(mdata, groupby="cell_type_rna", controls="isotype_control")
    ft.pl.predictability(mdata)[0].figure.savefig(
        Path(__file__).parents[1] / "docs" / "proteins.png", dpi=110
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    folder, parts = Path(sys.argv[1]), sys.argv[2:] or ["isotypes", "power"]
    for part in (isotypes, power):
        for panel in panels(folder) if part.__name__ in parts else ():
            part(*panel)
    if "figure" in parts:
        figure(folder)
