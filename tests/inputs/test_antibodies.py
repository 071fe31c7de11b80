"""Which forms of antibody values are taken back to counts, used as they are, or refused."""

import anndata as ad
import mudata as md
import numpy as np
import pytest
from scipy import sparse, stats

from foretest._inputs.antibodies import read_antibodies
from foretest._inputs.failed_cells import empty_cells, failed_cells
from support import DATA, needs_data

RNG = np.random.default_rng(0)
MEANS = RNG.lognormal(0, 0.4, (1200, 1)) * RNG.lognormal(2, 0.5, 16) * 50 ** (RNG.random((1200, 16)) < 0.2)
COUNTS = RNG.poisson(MEANS * RNG.gamma(5, 0.2, MEANS.shape)).astype(np.float32)


def seurat(counts, axis=1):
    return np.log1p(counts / np.exp(np.log1p(counts).mean(axis, keepdims=True)))


def textbook(counts, axis=1):
    return np.log1p(counts) - np.log1p(counts).mean(axis, keepdims=True)


def shares(counts):
    return 1e4 * counts / np.maximum(counts.sum(1, keepdims=True), 1)


def log_shares(counts):
    return np.log1p(shares(counts))


def like_dsb(counts):
    scores = stats.zscore(np.log(counts + 10))
    noise = stats.zscore(np.sort(scores, axis=1)[:, : counts.shape[1] // 2].mean(1))
    return scores - np.outer(noise, noise @ scores / len(noise)) + 3


def rna_of(is_t_cell, n_genes=60):
    means = np.where(is_t_cell[:, None] == (np.arange(n_genes) % 2 == 0), 3, 0.3)
    return sparse.csr_array(np.random.default_rng(1).poisson(means).astype(np.float32)).__getitem__


def no_rna(rows):
    pytest.fail("The antibodies alone should decide.")


def t_cell_panel(is_t_cell, ambient):
    """Six markers of the same cells, and two isotype controls."""
    rng = np.random.default_rng(0)
    signal = np.outer(is_t_cell, [60, 80, 40, 20, 25, 15, 0, 0]) * rng.lognormal(0, 0.3, (len(is_t_cell), 8))
    return rng.poisson(ambient + signal)


def assert_recovered(values, counts, scaling=None, share=1.0):
    found = read_antibodies(values.copy(), scaling)
    assert found.kind != "other values"
    assert np.isclose(found.values, np.log1p(counts), rtol=1e-6, equal_nan=True).all(1).mean() >= share


@pytest.mark.parametrize("form", [np.log1p, seurat, textbook, shares, log_shares])
@pytest.mark.parametrize("counts", [COUNTS, np.floor(COUNTS / 5)], ids=["bright", "faint"])
def test_counts_are_recovered_also_after_antibodies_were_dropped_or_lost(form, counts):
    assert_recovered(form(counts), counts, share=0.995)
    gaps = np.where(np.random.default_rng(0).random((1200, 13)) < 0.02, np.nan, 0).astype(np.float32)
    assert_recovered(form(counts)[:, :13] + gaps, counts[:, :13] + gaps, share=0.99)


@pytest.mark.parametrize("flavor", ["seurat", "stoeckius"])
def test_muons_own_clr(flavor):
    muon = pytest.importorskip("muon")
    by_protein, by_cell = (ad.AnnData(COUNTS.copy()) for _ in range(2))
    try:
        muon.prot.pp.clr(by_protein, axis=0, flavor=flavor)
    except TypeError:
        pytest.skip("this muon has one flavour")
    muon.prot.pp.clr(by_cell, axis=1, flavor=flavor)
    assert_recovered(by_cell.X, COUNTS)
    assert read_antibodies(by_protein.X).kind == "other values"


def test_seurats_formula_settles_a_tiny_panel():
    assert_recovered(seurat(COUNTS[:, :3]), COUNTS[:, :3])


@pytest.mark.parametrize("form", [seurat, textbook])
def test_short_text_keeps_the_counts(form):
    found = read_antibodies(form(COUNTS).round(4))
    np.testing.assert_allclose(found.values, np.log1p(COUNTS), atol=0.02)


@pytest.mark.parametrize(
    "values",
    [
        seurat(COUNTS)[:, :3],
        textbook(COUNTS[:, :3]),
        stats.zscore(textbook(1000 * COUNTS + 7)),
        *(stats.zscore(form(COUNTS)[:, :12]) for form in (seurat, textbook, log_shares)),
    ],
)
def test_what_cannot_be_undone_is_refused(values):
    with pytest.raises(ValueError, match="Pass the counts as protein_layer"):
        read_antibodies(values.copy())


@pytest.mark.parametrize(
    "values",
    [
        seurat(COUNTS, 0),
        seurat(COUNTS[:, :2], 0),
        textbook(COUNTS, 0),
        textbook(np.floor(COUNTS[:, :2] / 50), 0),
        stats.zscore(np.log1p(COUNTS)),
        like_dsb(COUNTS),
        stats.zscore(like_dsb(np.floor(COUNTS / 5))),
        np.log1p(COUNTS * RNG.uniform(0.7, 1, COUNTS.shape)),
        RNG.normal(size=(1200, 1)) + 0.003 * RNG.normal(size=(1200, 16)),
    ],
)
def test_other_values_are_used_as_they_are(values):
    found = read_antibodies(values.copy())
    assert found.kind == "other values"
    np.testing.assert_array_equal(found.values, values)
    assert not empty_cells(values).any()


@pytest.mark.parametrize("stray", [0, 0.1])
@pytest.mark.parametrize(
    "form", [np.copy, np.log1p, seurat, textbook, log_shares, lambda counts: seurat(counts, 0)]
)
def test_failed_cells_are_found_in_every_form(form, stray):
    counts = COUNTS.copy()
    counts[:240] = np.random.default_rng(0).poisson(stray, (240, 16))
    is_failed = failed_cells(read_antibodies(form(counts)).values, rna_of(np.arange(1200) % 2 == 0))
    assert is_failed[:240].mean() > 0.99
    assert not is_failed[240:].any()


def test_honest_zeros_are_kept():
    rng = np.random.default_rng(0)
    is_positive = rng.random((1200, 1)) < 0.6
    tiny = COUNTS[:, :3] * is_positive
    faint = rng.poisson(0.15 * rng.gamma(1.5, 1 / 1.5, (1200, 1)), (1200, 40))
    one_marker_only = np.where(is_positive, COUNTS, 500 * (np.arange(16) == 0))
    for counts in (tiny, faint, one_marker_only):
        assert ((counts > 0).sum(1) <= 1).mean() > 0.05
        assert not empty_cells(np.log1p(counts)).any()


@pytest.mark.parametrize("n_t_cells", [400, 600, 1170])
@pytest.mark.parametrize("ambient", [0, 0.05, 0.3])
def test_cells_of_another_lineage_are_kept(ambient, n_t_cells):
    is_t_cell = np.arange(1200) < n_t_cells
    values = np.log1p(t_cell_panel(is_t_cell, ambient))
    assert empty_cells(values).any() or ambient == 0.3
    assert not failed_cells(values, rna_of(is_t_cell)).any()


@pytest.mark.parametrize("n_genes", [3, 60])
@pytest.mark.parametrize("n_failed", [24, 240, 720])
def test_rna_shows_failure_where_no_background_is_seen(n_failed, n_genes):
    is_t_cell, is_failed = np.ones(1200, bool), np.arange(1200) < n_failed
    values = np.log1p(t_cell_panel(is_t_cell, 0.05) * ~is_failed[:, None])
    np.testing.assert_array_equal(failed_cells(values, rna_of(is_t_cell, n_genes)), is_failed)


def test_background_shows_failure_whatever_the_rna():
    is_failed = np.arange(1200) < 240
    is_positive = np.arange(1200)[:, None] % 2 == np.arange(6) % 2
    counts = np.random.default_rng(0).poisson(np.where(is_positive, 300, 10))
    assert not failed_cells(np.log1p(counts), no_rna).any()
    np.testing.assert_array_equal(failed_cells(np.log1p(counts * ~is_failed[:, None]), no_rna), is_failed)


@needs_data
def test_t_cells_on_a_real_myeloid_panel_are_kept():
    mdata = md.read_h5mu(DATA / "cite" / "reap_pbmc.h5mu")
    counts = mdata["prot"].to_df().filter(regex="^(CD33|CD14|CD11b|CD155|CD9)_").to_numpy()
    assert empty_cells(np.log1p(counts)).sum() > 1000
    assert not failed_cells(np.log1p(counts), sparse.csr_array(mdata["rna"].X, dtype="f4").__getitem__).any()


@needs_data
@pytest.mark.parametrize("name", ["pbmc10k", "reap_pbmc", "eccite_pbmc"])
def test_real_panels(name):
    counts = md.read_h5ad(DATA / "cite" / f"{name}.h5mu", "prot").X.toarray()
    for form in (seurat, textbook):
        assert_recovered(form(counts)[:, :-3], counts[:, :-3], share=0.999)
    assert read_antibodies(like_dsb(counts)).kind == "other values"
    for total in (2, 6, np.median(counts.sum(1))):
        thinned = np.random.default_rng(0).binomial(counts.astype(int), total / np.median(counts.sum(1)))
        assert not empty_cells(np.log1p(thinned)).any()


@pytest.mark.parametrize(("form", "kind"), [(np.copy, "counts"), (np.log1p, "other values")])
def test_one_corrected_antibody_is_no_normalisation(form, kind):
    counts = COUNTS.copy()
    counts[:, 0] *= np.random.default_rng(0).uniform(0.7, 1, 1200)
    found = read_antibodies(form(counts))
    assert found.kind == kind
    np.testing.assert_array_equal(found.values, np.log1p(counts))
