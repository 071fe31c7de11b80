"""The map of proteins shows the verdict, and a prediction is drawn on the scale of the observations."""

import io

import anndata as ad
import numpy as np
import pytest

import foretest as ft
from support import TESTS


@pytest.fixture
def cite():
    mdata = ft.datasets.simulated_cite(n_cells=300, n_genes=60, n_proteins=10, n_types=2, mean_count=1)
    mdata["prot"].var_names = mdata["prot"].var_names + "_TotalSeqB"
    ft.tl.protein_predictability(mdata, controls="isotype_control", n_splits=1, predictions=True)
    return mdata


def legend(ax):
    return [text.get_text() for text in ax.get_legend().texts]


def test_only_what_exceeds_the_controls_is_coloured(cite):
    table = cite.uns["predictability"]["results"]
    table["significant"] = np.arange(10) < 5
    table["exceeds_controls"] = np.arange(10) < 2
    ax = ft.pl.predictability(cite)[0]
    mesh, dots = ax.collections[0], ax.collections[3]
    assert mesh.get_array().count() == 2
    assert len(dots.get_offsets()) == 3
    assert "significant, not above controls" in legend(ax)
    red, _, blue, _ = mesh.cmap(0.0)
    assert blue > red


def test_controls_come_last_and_are_marked(cite):
    controls = cite["prot"].var.query("isotype_control").index.str.removesuffix("_TotalSeqB")
    labels = ft.pl.predictability(cite)[0].get_xticklabels()
    marked = [label for label in labels if label.get_fontstyle() == "italic"]
    assert marked == labels[-len(controls) :]
    assert {label.get_text() for label in marked} == set(controls)


def test_the_legend_says_why_a_test_is_missing(cite):
    table = cite.uns["predictability"]["results"]
    table["status"] = ["too few donors", "too few cells", "constant", *["tested"] * 7]
    ax = ft.pl.predictability(cite)[0]
    assert [len(part.get_paths()) for part in ax.collections[1:3]] == [2, 1]
    assert {"too few cells, too few donors", "constant"} <= set(legend(ax))


@pytest.mark.parametrize(("r2", "extend"), [(0.1, "neither"), (-0.1, "min")])
def test_a_colour_bar_that_clips_shows_it(cite, r2, extend):
    table = cite.uns["predictability"]["results"]
    table.loc[table["exceeds_controls"].idxmax(), "r2"] = r2
    assert ft.pl.predictability(cite)[0].figure.axes[-1]._colorbar.extend == extend


def test_a_wild_prediction_stays_at_the_edge(cite):
    cite["prot"].layers["predictability_predicted"][0, 0] = 1000
    ax = ft.pl.predicted(cite, "Ab0_TotalSeqB")
    assert ax.get_xlim() == ax.get_ylim()
    assert ax.collections[-1].get_offsets()[:, 0].tolist() == [ax.get_xlim()[1]]


def test_a_result_of_an_earlier_release_is_drawn():
    adata = ad.read_h5ad(TESTS / "stored" / "tools_0.2.0.h5ad")
    ax = ft.pl.predictability(adata)[0]
    ax.figure.savefig(io.BytesIO())
    table = ft.get.results(adata, "predictability")
    assert ax.collections[0].get_array().count() == table.get("exceeds_controls", table["significant"]).sum()
