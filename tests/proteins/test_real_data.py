import mudata
import numpy as np
import pytest

import foretest as ft
from support import DATA, needs_data

pytestmark = [needs_data, pytest.mark.filterwarnings("ignore:::mudata")]


def test_surface_markers_follow_their_lineage():
    mdata = mudata.read_h5mu(DATA / "cite" / "pbmc10k.h5mu")
    ft.tl.protein_predictability(mdata, controls="isotype_control", n_splits=1)
    table = ft.get.results(mdata).set_index("protein").rename(lambda name: name.removesuffix("_TotalSeqB"))
    for protein, gene in {
        "CD3": "CD3D",
        "CD8a": "CD8A",
        "CD14": "S100A8",
        "CD16": "FCGR3A",
        "CD19": "CD79A",
    }.items():
        assert table.loc[protein, "exceeds_controls"]
        assert gene in table.loc[protein, "top_genes"]
    assert not table.loc[table["is_control"], "significant"].any()


def test_background_is_not_called_within_cell_types():
    mdata = mudata.read_h5mu(DATA / "cite" / "pbmc10k.h5mu")
    mdata["prot"].var_names = mdata["prot"].var["target"].astype(str).to_numpy()
    ft.tl.protein_predictability(mdata, groupby="cell_type_rna", controls="isotype_control", n_splits=1)
    hits = ft.get.results(mdata).query("significant")
    assert not hits["is_control"].any()
    in_t_cells = set(hits.query("group == 'CD4+ T-cells'")["protein"])
    assert in_t_cells >= {"CD45RA", "CD45RO", "CD25", "CD127"}
    assert in_t_cells.isdisjoint({"CD14", "CD15", "CD19"})


def test_sixty_cells_show_their_lineage_markers():
    mdata = mudata.read_h5mu(DATA / "cite" / "pbmc10k.h5mu")
    rng, found = np.random.default_rng(0), []
    for _ in range(5):
        ft.tl.protein_predictability(mdata, mask_obs=rng.permutation(mdata.n_obs) < 60)
        found.append(ft.get.results(mdata)["significant"].sum())
    assert np.mean(found) >= 7
