"""False positive rates on simulated tissues where they are hard to keep.

python benchmarks/error_rates.py [SEED] [WORD]

Only cases whose name contains WORD are run.
"""

import logging
import sys

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse, special

import foretest as ft

NULL_GENES = 20_000
rng = np.random.default_rng(int(sys.argv[1]) if __name__ == "__main__" and len(sys.argv) > 1 else 0)


def field(xy, length, count=1):
    waves = np.cos(xy @ rng.normal(0, 1 / length, (xy.shape[1], 50)) + rng.uniform(0, 2 * np.pi, 50))
    surfaces = waves @ rng.normal(size=(50, count))
    return (surfaces - surfaces.mean(0)) / surfaces.std(0)


def tissue(xy, genes=1000, rates=(0.03, 5), fold=1.0, dispersion=0.4, spatial=0, depth=None, **obs):
    """Draw counts with uneven depth; the first `spatial` genes share three patterns."""
    if depth is None:
        depth = np.exp(0.5 * field(xy, 0.15) + rng.normal(0, 0.3, (len(xy), 1)))
    mean = depth * np.exp(rng.uniform(*np.log(rates), genes)) * fold
    mean[:, :spatial] *= np.exp(field(xy, 0.1, 3) @ rng.normal(0, 0.3, (3, spatial)))
    counts = rng.poisson(mean * rng.gamma(1 / dispersion, dispersion, mean.shape))
    adata = AnnData(sparse.csr_matrix(counts, dtype=np.float32), obsm={"spatial": xy})
    adata.obs = adata.obs.assign(depth=depth[:, 0], **obs)
    adata.var["is_null"] = np.arange(genes) >= spatial
    return adata


def square(spots=2000, dimensions=2):
    return rng.random((spots, dimensions))


def lattice():
    row, column = np.divmod(np.arange(2500), 50)
    return np.column_stack([column + row % 2 / 2, row * 0.866]) / 50


def clumps():
    sizes = np.exp(rng.uniform(-6, -2.5, 20))
    clump = rng.integers(20, size=2000)
    return square(20)[clump] + sizes[clump, None] * rng.normal(size=(2000, 2))


def spiral():
    turn = np.sqrt(rng.random(2000)) * 20
    return np.column_stack([np.cos(turn), np.sin(turn)]) * turn[:, None] / 40 + rng.normal(
        0, 0.005, (2000, 2)
    )


def sections():
    return np.column_stack([square(3000), rng.integers(5, size=3000) / 10])


def scaled(genes):
    adata = tissue(square(), genes)
    logs = np.log1p(1e3 * adata.X.toarray() / np.maximum(adata.X.sum(1).A, 1))
    adata.X = (logs - logs.mean(0)) / logs.std(0)
    return adata, {}


def exclusive_markers(types=8):
    xy = square()
    kind = (2 * field(xy, 0.1, types) + rng.gumbel(size=(2000, types))).argmax(1)
    fold = np.where(kind[:, None] == np.arange(1000) % types, 3, 0.01)
    return tissue(xy, fold=fold, kind=pd.Categorical(kind)), {"covariates": "kind"}


def two_factors():
    xy = square()
    a, b = (field(xy, 0.1, 4).argmax(1) for _ in range(2))
    fold = rng.lognormal(0, 0.6, (4, 1000))[a] * rng.lognormal(0, 0.6, (4, 1000))[b]
    return tissue(xy, fold=fold, a=a, b=b), {"covariates": ["a", "b"]}


def numeric_covariates(are_proportions, spots=2000):
    xy = square(spots)
    values = field(xy, 0.1, 6) + rng.normal(0, 0.5, (spots, 6))
    if are_proportions:
        values = special.softmax(1.5 * values, axis=1)
        adata = tissue(xy, fold=values @ rng.lognormal(0, 1.2, (6, 1000)))
    else:
        adata = tissue(xy, fold=np.exp(values @ rng.normal(0, 0.25, (6, 1000))))
    adata.obsm["values"] = values
    return adata, {"covariates": "values"}


def cell_counts():
    """Types differ in their RNA, so a gene's share is not linear in the numbers of cells."""
    xy = square(5000)
    cells = rng.poisson(2 * np.exp(0.7 * field(xy, 0.1, 5))) + (np.arange(5) == 0)
    profiles = rng.lognormal(-3, 1.2, (5, 1000)) * rng.lognormal(0, 0.6, (5, 1))
    adata = tissue(xy, fold=cells @ profiles, dispersion=0.1)
    adata.obsm["cells"] = cells
    return adata, {"covariates": "cells"}


def own_curves(ambient):
    xy = square()
    depth = np.exp(0.5 * field(xy, 0.15) + rng.normal(0, 0.3, (2000, 1)))
    fold = 1 + 0.2 * rng.lognormal(0, 0.7, 1000) / depth if ambient else depth ** rng.normal(0, 0.2, 1000)
    return tissue(xy, fold=fold, depth=depth), {}


def states_beside_patterns():
    """Null genes share a cell state, which the spatial genes have too, but which has no geography."""
    return tissue(
        square(), fold=np.exp(rng.normal(size=(2000, 2)) @ rng.normal(0, 0.2, (2, 1000))), spatial=200
    ), {}


def noisy_corner():
    xy = square()
    return tissue(xy, dispersion=np.where(xy.sum(1, keepdims=True) < 0.5, 3.0, 0.1), spatial=100), {}


def small_pattern():
    xy, fold = square(), np.ones((2000, 1000))
    fold[np.linalg.norm(xy - 0.3, axis=1) < 0.1, :50] = 8
    adata = tissue(xy, rates=(0.01, 2), fold=fold)
    adata.var["is_null"] = np.arange(1000) >= 50
    return adata, {}


def many_slides():
    slide = np.arange(10_000) % 100
    adata = tissue(square(10_000), rates=(1, 20), fold=rng.lognormal(0, 0.5, (100, 1000))[slide], slide=slide)
    return adata, {"library_key": "slide"}


CASES = {
    "20 spots": lambda: (tissue(square(20), rates=(1, 30)), {}),
    "panel of 40 genes": lambda: (tissue(square(), 40), {}),
    "panel of 12 genes": lambda: (tissue(square(), 12), {}),
    "panel of 40, 20,000 cells": lambda: (tissue(square(20_000), 40), {}),
    "panel of 40, 4 spatial": lambda: (tissue(square(), 40, spatial=4), {}),
    "panel of 40, 10 spatial, given depth": lambda: (
        tissue(square(), 40, spatial=10),
        {"size_factors": "depth"},
    ),
    "panel of 300, 30 spatial": lambda: (tissue(square(), 300, spatial=30), {}),
    "panel of 300, 120 spatial, 50,000 cells": lambda: (tissue(square(50_000), 300, spatial=120), {}),
    "hexagonal lattice, high counts": lambda: (tissue(lattice(), rates=(10, 300), dispersion=0.02), {}),
    "clumps of any density": lambda: (tissue(clumps()), {}),
    "thin spiral": lambda: (tissue(spiral()), {}),
    "two distant pieces": lambda: (tissue(square() + 50 * rng.integers(2, size=(2000, 1))), {}),
    "ten cells at each position": lambda: (tissue(square(200).repeat(10, axis=0)), {}),
    "3D cube": lambda: (tissue(square(3000, 3)), {}),
    "3D, five sections": lambda: (tissue(sections()), {}),
    "50,000 cells, sparse": lambda: (tissue(square(50_000), rates=(0.001, 0.3)), {}),
    "ambient RNA": lambda: own_curves(True),
    "powers of depth": lambda: own_curves(False),
    "noisy corner": noisy_corner,
    "cell states beside patterns": states_beside_patterns,
    "sparse genes beside a small pattern": small_pattern,
    "markers of one cell type": exclusive_markers,
    "markers of 100 cell types": lambda: exclusive_markers(100),
    "two categorical covariates": two_factors,
    "proportions as covariates": lambda: numeric_covariates(True),
    "embedding as covariate": lambda: numeric_covariates(False),
    "embedding, 20,000 cells": lambda: numeric_covariates(False, 20_000),
    "embedding, 80,000 cells": lambda: numeric_covariates(False, 80_000),
    "cell counts as covariates": cell_counts,
    "100 slides of 100 spots": many_slides,
    "scaled values, 1,000 genes": lambda: scaled(1000),
    "scaled values, 100 genes": lambda: scaled(100),
}

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print("| Case | Null genes | p < 0.05 | p < 0.001 | p < 0.0001 |\n| --- | --- | --- | --- | --- |")
    for name, case in CASES.items():
        if len(sys.argv) > 2 and sys.argv[2] not in name:
            continue
        runs = []
        while sum(map(len, runs)) < NULL_GENES and len(runs) < 300:
            adata, arguments = case()
            ft.tl.spatial_variable_genes(adata, **arguments)
            runs.append(adata.var.query("is_null")["svg_pval"].dropna())
        pvalues = np.concatenate(runs)
        rates = " | ".join(
            f"{np.mean(pvalues < 10.0**-digits * lead):.{digits + 1}f}"
            for lead, digits in ((5, 2), (1, 3), (1, 4))
        )
        print(f"| {name} | {len(pvalues):,} | {rates} |", flush=True)
