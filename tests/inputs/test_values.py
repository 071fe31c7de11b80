"""One rule each for counts and for feature types, in every tool."""

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import foretest as ft
from foretest._inputs.values import are_counts, as_counts, sample_counts
from support import log_normalised, study

RNG = np.random.default_rng(0)
BULK = RNG.poisson(RNG.lognormal(3, 2, 2000), (6, 2000)).astype(float)
CELLS = sparse.csr_array(RNG.poisson(RNG.lognormal(0, 0.5, (300, 1)) * RNG.lognormal(-1, 1, 200)), dtype="f")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (BULK, True),
        (BULK * RNG.uniform(0.8, 1, BULK.shape), True),
        (BULK / BULK.sum(1, keepdims=True) * 1e5, True),
        (np.where(RNG.random(BULK.shape) < 0.1, np.nan, BULK), True),
        (np.log2(BULK + 1), False),
        (np.column_stack([np.log2(BULK + 1), np.full(6, 150.5)]), False),
        (BULK - 1, False),
    ],
    ids=["counts", "estimated", "normalised", "gaps", "logs", "logs and one large gene", "negative"],
)
def test_the_scale_of_samples(values, expected):
    assert are_counts(values) is expected


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (CELLS, "counts"),
        (np.expm1(log_normalised(CELLS)), "normalised counts"),
        (log_normalised(CELLS), "log-normalised counts"),
        (log_normalised(CELLS) / np.log(10), "log-normalised counts"),
        # Most of these are whole: a single count becomes 1.
        (np.log2(CELLS.toarray() + 1), "log-normalised counts"),
    ],
)
def test_the_counts_of_cells_are_recovered(values, kind):
    found = as_counts(sparse.csr_array(values))
    assert found.kind == kind
    np.testing.assert_array_equal(found.matrix.toarray(), CELLS.toarray())


def test_one_large_gene_does_not_turn_logarithms_into_counts():
    adata = ft.datasets.simulated_experiment(n_genes=500)
    adata.X -= adata.X.min()
    expected = ft.tl.fab_pvalues(adata, "condition", features="history", copy=True).var["fab_effect"]
    adata.X[:, 0] += 150
    ft.tl.fab_pvalues(adata, "condition", features="history")
    np.testing.assert_allclose(adata.var["fab_effect"], expected, atol=1e-4)


def test_decontaminated_counts_are_counts_in_every_tool():
    adata = study()
    adata.X.data *= np.random.default_rng(0).uniform(0.8, 1, adata.X.nnz).astype(np.float32)
    ft.tl.spatial_variable_genes(adata)
    ft.tl.protein_predictability(adata, n_splits=1)
    ft.tl.fab_pvalues(adata, "arm", sample_key="sample", features="side")
    assert ft.get.slides(adata)["values"].tolist() == ["fractional counts"]
    assert adata.uns["predictability"]["treatment"]["depth"] == "total RNA counts"
    assert adata.uns["fab"]["params"]["values"].startswith("counts")


def test_only_genes_make_depth_in_every_tool():
    genes = study()
    arm = np.asarray(genes.obs["arm"], int)[:, None]
    tags = np.random.default_rng(0).poisson(50 + 500 * arm, (600, 40)).astype(np.float32)
    kinds = {"gene_expression": genes, "Multiplexing Capture": ad.AnnData(sparse.csr_matrix(tags), genes.obs)}
    both = ad.concat(kinds, axis=1, label="feature_type", merge="first")
    both.obsm = genes.obsm
    features = pd.DataFrame(genes.varm["side"], genes.var_names)
    for adata in (genes, both):
        ft.tl.protein_predictability(adata, n_splits=1)
        ft.tl.fab_pvalues(adata, "arm", sample_key="sample", features=features)
    pd.testing.assert_frame_equal(*(ft.get.results(each, "predictability") for each in (genes, both)))
    np.testing.assert_allclose(both.var["fab_effect"][:60], genes.var["fab_effect"])


@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize(("part", "value"), [("indices", 10**8), ("indices", -5), ("indptr", 10**8)])
def test_a_damaged_sparse_matrix_is_an_error(form, part, value, tmp_path):
    adata = study()
    adata.X = form(adata.X)
    adata.write_h5ad(tmp_path / "damaged.h5ad")
    with h5py.File(tmp_path / "damaged.h5ad", "r+") as file:
        file["X"][part][20] = getattr(adata.X, part)[20] = value
    calls = [
        ft.tl.spatial_variable_genes,
        ft.tl.protein_predictability,
        lambda each: ft.tl.fab_pvalues(each, "arm", sample_key="sample", features="side"),
    ]
    for call in calls:
        for each in (adata, ad.read_h5ad(tmp_path / "damaged.h5ad", backed="r")):
            with pytest.raises(ValueError, match="damaged"):
                call(each)
    for arrays in ((adata.X, adata.obsm["prot"]), (adata.obsm["prot"], adata.X)):
        with pytest.raises(ValueError, match="damaged"):
            ft.prediction_test(*arrays)


def test_samples_that_were_scaled_to_a_small_total_are_counts():
    np.testing.assert_allclose(sample_counts(BULK / BULK.sum(1, keepdims=True) * 1e3), BULK, rtol=1e-5)
    shares = (BULK + 5) / (BULK + 5).sum(1, keepdims=True)
    np.testing.assert_allclose(sample_counts(shares), shares * 1e6)
    logs = np.log2(BULK + 5)
    assert sample_counts(logs / logs.mean(1, keepdims=True) * 5) is None


def test_a_stray_negative_among_counts_is_refused():
    values = BULK.copy()
    values[0, 0] = -1
    with pytest.raises(ValueError, match="1 are negative"):
        sample_counts(values)


@pytest.mark.parametrize("transform", [np.asarray, np.log1p])
@pytest.mark.parametrize("total", [1e3, 1e6])
def test_normalised_samples_with_gaps_are_taken_back_to_counts(total, transform):
    gaps = np.where(np.random.default_rng(0).random(BULK.shape) < 0.05, np.nan, 0)
    values = transform(BULK / BULK.sum(1, keepdims=True) * total) + gaps
    np.testing.assert_allclose(sample_counts(values), BULK + gaps, rtol=1e-5)
