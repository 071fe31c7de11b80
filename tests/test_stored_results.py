"""What a released version stored must open, whole, in every later one. Never rewrite these files."""

from pathlib import Path

import anndata as ad
import numpy as np

import foretest as ft


def test_spatial_results_of_0_1_0():
    adata = ad.read_h5ad(Path(__file__).parent / "stored" / "spatial_0.1.0.h5ad")
    table = ft.get.results(adata).loc[adata.var_names]
    for column in ("pval", "neglog10p", "qval", "significant", "r2", "scale", "n_slides", "status"):
        np.testing.assert_array_equal(table[column], adata.var[f"svg_{column}"])
    second = ft.get.results(adata, per_slide=True).query("slide == 'b/c'").loc[adata.var_names]
    np.testing.assert_array_equal(second["qval"], adata.varm["svg_slide_qval"][:, 1])
    assert ft.get.null_pvalues(adata).shape == (16, 2)
    assert len(ft.get.expression_maps(adata, "gene0")) == 190
