"""Public data, which are not part of the repository: these tests skip without them."""

from pathlib import Path

import anndata as ad
import mudata
import pytest

import foretest as ft
from foretest._data.files import read_object

DATA = Path(__file__).parents[2] / "shared" / "data"
pytestmark = [
    pytest.mark.skipif(not DATA.is_dir(), reason="the public data are not here"),
    pytest.mark.filterwarnings("ignore:::mudata"),
]


def test_surface_markers_follow_their_lineage():
    mdata = mudata.read_h5mu(DATA / "cite" / "pbmc10k.h5mu")
    ft.tl.protein_predictability(mdata, controls="isotype_control", n_splits=1)
    table = ft.get.results(mdata).set_index("protein").rename(lambda name: name.removesuffix("_TotalSeqB"))
    for protein, gene in {
        "CD3": "CD3D",
        "CD8a": "CD8A",
        "CD14": "LYZ",
        "CD16": "FCGR3A",
        "CD19": "CD79A",
    }.items():
        assert table.loc[protein, "exceeds_controls"]
        assert gene in table.loc[protein, "top_genes"]
    assert table.loc[table["is_control"], "r2"].max() < 0.1


def test_cell_ranger_and_xenium_output():
    adata = read_object(DATA / "cite" / "1k_PBMCs_TotalSeq_B_3p_LT_filtered_feature_bc_matrix.h5")
    ft.tl.protein_predictability(adata, n_splits=1)
    assert ft.get.results(adata).query("not significant")["protein"].tolist() == ["IgG1_control_TotalSeqC"]
    found, expected = (
        read(DATA / "spatial" / name)
        for read, name in (
            (read_object, "xenium_mouse_brain_outs"),
            (ad.read_h5ad, "xenium_mouse_brain.h5ad"),
        )
    )
    assert (found.X != expected.X).nnz == 0
    assert found.obsm["spatial"] == pytest.approx(expected.obsm["spatial"], abs=1e-2)


def test_known_responses_to_dexamethasone():
    adata = ad.read_h5ad(DATA / "fab" / "airway_dex.h5ad")
    ft.tl.fab_pvalues(adata, "condition", covariates="donor", features=DATA / "fab" / "gene_features.csv.gz")
    table = ft.get.results(adata).loc[["DUSP1", "PER1", "FKBP5", "TSC22D3"]]
    assert (table["ci_low"] > 1).all()
    assert (table["qval"] < 1e-3).all()
