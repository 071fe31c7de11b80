"""Public sections, which are not part of the repository: these tests skip without them."""

from pathlib import Path

import anndata as ad
import pytest

import foretest as ft
from tissues import run

DATA = Path(__file__).parents[2] / "shared" / "data" / "spatial"
MARKERS = {
    "mob_rep11": ["Penk", "Fabp7", "Doc2g"],
    "breast_cancer_layer2": ["FN1", "POSTN", "COL1A1"],
    "seqfish_hippocampus_field43": ["mog"],
    "merfish_hypothalamus": ["Gad1", "Esr1"],
    "xenium_mouse_brain": ["Slc17a7", "Satb2"],
    "dlpfc_151673": ["MBP", "PCP4", "SNAP25"],
    "dlpfc_151674": ["MBP", "PCP4", "SNAP25"],
}

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the public sections are not here")


@pytest.mark.parametrize("name", MARKERS)
def test_markers_are_found_and_shuffles_find_nothing(name):
    adata = ad.read_h5ad(DATA / f"{name}.h5ad")
    markers = run(adata).loc[MARKERS[name]]
    assert (markers["qval"] < 1e-4).all()
    assert (markers["r2"] > 0.1).all()
    ft.tl.null_pvalues(adata, n_shuffles=10)
    null = ft.get.null_pvalues(adata).dropna().to_numpy()
    assert (null < 0.05).mean() < 0.055
    assert null.min() > 0.01 / null.size
