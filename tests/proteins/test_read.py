"""Normalised antibodies and failed cells, through the whole tool."""

import anndata as ad
import mudata as md
import numpy as np
import pytest
from scipy import sparse

import foretest as ft
from foretest._proteins.read import CiteSelection, find_modalities, read_cells


@pytest.fixture
def cite():
    return ft.datasets.simulated_cite(n_cells=600, n_genes=100, n_proteins=16, n_types=2, mean_count=1)


def read(data, donors=None):
    selection = CiteSelection(None, [], donors, "auto", None, None)
    return read_cells(find_modalities(data, "rna", "prot"), selection, None)


def evidence(mdata, **options):
    ft.tl.protein_predictability(mdata, n_splits=1, **options)
    return ft.get.results(mdata).sort_index()


def clr(counts):
    return np.log1p(counts / np.exp(np.log1p(counts).mean(1, keepdims=True)))


def test_a_clr_across_antibodies_gives_the_result_of_the_counts(cite):
    expected = evidence(cite)
    assert not expected["significant"].all()
    cite["prot"].X = clr(cite["prot"].X)
    np.testing.assert_allclose(evidence(cite)["neglog10p"], expected["neglog10p"], rtol=1e-5)
    assert "recovered" in cite.uns["predictability"]["treatment"]["proteins"]


def test_scanpys_scaling_is_undone_although_it_clips(cite):
    sc = pytest.importorskip("scanpy")
    counts = cite["prot"].X.copy()
    cite["prot"].X = clr(counts)
    sc.pp.scale(cite["prot"], max_value=4)
    assert (cite["prot"].X == 4).any()
    data = read(cite)
    rows = cite["prot"].obs_names.get_indexer(data.barcodes)
    is_whole = np.abs(cite["prot"].X[rows]) < 4
    np.testing.assert_allclose(data.cells.proteins[is_whole], np.log1p(counts[rows])[is_whole], rtol=1e-6)


def test_only_counts_are_called_counts(cite):
    counts = cite["prot"].X.copy()
    for values, expected in ((counts, True), (np.log1p(counts), True), (np.arcsinh(counts / 5), False)):
        cite["prot"].X = values
        assert read(cite).cells.has_protein_counts is expected


def test_cells_without_antibodies_are_left_out_with_a_count(cite, caplog):
    is_failed = np.arange(600) % 5 == 0
    expected = evidence(cite, mask_obs=~is_failed)
    cite["prot"].X[is_failed] = 0
    np.testing.assert_array_equal(evidence(cite)["r2"], expected["r2"])
    assert "Left out 120 cells without antibody counts" in caplog.text


def test_the_rna_of_empty_cells_decides_on_a_panel_for_one_lineage(cite):
    rng = np.random.default_rng(0)
    is_empty = np.arange(600) % 3 == 0
    cite["prot"].X = rng.poisson(50 * ~is_empty[:, None], (600, 16)).astype(np.float32)
    counts = rng.poisson(1, (600, 100)).astype(np.float32)
    counts[:6] = 0
    cite["rna"].X = counts
    assert len(read(cite).barcodes) == 396
    counts[6:, :20] += 10 * is_empty[6:, None]
    cite["rna"].X = counts
    assert len(read(cite).barcodes) == 594


@pytest.mark.parametrize("container", [sparse.csr_matrix, sparse.csc_matrix, np.asarray])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_reading_leaves_the_users_matrices_alone(cite, container, is_sorted):
    order = cite["rna"].obs_names.sort_values() if is_sorted else cite["rna"].obs_names
    given = {name: cite[name][order].to_df().to_numpy(np.float32) for name in ("rna", "prot")}
    mdata = md.MuData(
        {
            name: ad.AnnData(container(values.copy()), cite[name].obs.loc[order, []], cite[name].var[[]])
            for name, values in given.items()
        }
    )
    cells, expected = read(mdata).cells, read(cite).cells
    np.testing.assert_array_equal(cells.expression.toarray(), expected.expression.toarray())
    np.testing.assert_array_equal(cells.proteins, expected.proteins)
    for name, values in given.items():
        np.testing.assert_array_equal(mdata[name].to_df(), values)


def test_one_donor_is_refused_under_either_name(cite):
    cite["rna"].obs["only"] = "a"
    with pytest.raises(ValueError, match=r"sample_key \(or split_by\)='only' has one value"):
        read(cite, "only")
