"""Cell size and sticky cells are not called biology, and biology beside them is."""

import anndata as ad
import numpy as np
import pytest
from scipy import sparse, stats

import foretest as ft
from foretest._proteins.background import Floor, log_p_beyond

N_CELLS = 1000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def cells(rng, log_means, log_proteins):
    adata = ad.AnnData(sparse.csr_matrix(rng.poisson(np.exp(log_means)), dtype=np.float32))
    noise = rng.normal(0, 0.3, log_proteins.shape)
    adata.obsm["protein"] = rng.poisson(30 * np.exp(log_proteins + noise))
    return adata


def results(adata, **options):
    ft.tl.protein_predictability(adata, n_splits=1, **options)
    return ft.get.results(adata).sort_index()


def two_programmes(rng):
    """Return genes' log means, and the programmes. Each moves as many genes up as down."""
    programmes = rng.normal(size=(N_CELLS, 2))
    loadings = 0.5 * np.repeat([[1, -1, 0, 0, 0], [0, 0, 1, -1, 0]], [20, 20, 20, 20, 120], axis=1)
    return rng.normal(0.5, 0.3, 200) + programmes @ loadings, *programmes.T[:, :, None]


def test_sticky_cells_that_rna_shows_make_no_hits_and_hide_no_markers(rng):
    genes, stress, lineage = two_programmes(rng)
    stickiness = (0.2 * stress + rng.normal(0, 0.3, (N_CELLS, 1))) * rng.uniform(0.5, 1.3, 30)
    is_marker = np.arange(30) < 8
    adata = cells(rng, genes, stickiness + 0.5 * lineage * is_marker)
    assert results(adata, background=False)["significant"].all()
    table = results(adata)
    assert table["significant"].tolist() == is_marker.tolist()
    assert (table["background_r2"] > table["r2"])[~is_marker].all()
    alone = results(adata, mask_var=["protein0", "protein20"])
    np.testing.assert_allclose(alone["neglog10p"], table["neglog10p"][[0, 20]], rtol=1e-3, atol=1e-6)


def test_the_markers_of_a_panel_do_not_leak_into_its_null_antibodies(rng):
    genes, _, lineage = two_programmes(rng)
    is_marker = np.arange(60) < 40
    table = results(cells(rng, genes, rng.normal(0, 0.4, (N_CELLS, 1)) + lineage * is_marker))
    assert table["significant"].tolist() == is_marker.tolist()


def test_a_programme_that_all_antibodies_follow_is_biology_if_they_share_nothing_else(rng):
    genes, _, lineage = two_programmes(rng)
    table = results(cells(rng, genes, 0.1 * lineage + np.zeros(30)))
    assert table["significant"].all()
    assert table["background_r2"].max() < 0.005


def test_an_antibody_that_follows_cell_size_is_null_although_a_programme_moves_total_rna(rng):
    size, programme = rng.normal(0, 0.3, (N_CELLS, 1)), rng.normal(size=(N_CELLS, 1))
    genes = size + rng.normal(0.5, 0.5, 300) + 0.7 * programme * (np.arange(300) < 60)
    adata = cells(rng, genes, np.hstack([size, size + 0.4 * programme]))
    assert results(adata, background=False)["significant"].all()
    assert results(adata)["significant"].tolist() == [False, True]


def test_three_antibodies_to_one_target_are_not_each_others_background(rng):
    genes, first, second = two_programmes(rng)
    target = 0.3 * first + rng.normal(0, 0.3, (N_CELLS, 1))
    adata = cells(rng, genes, np.hstack([target, target, target, second, -second, first]))
    assert results(adata)["significant"].all()
    adata.obsm["protein"] = adata.obsm["protein"][:, :3]
    assert results(adata)["significant"].all()


def test_controls_show_that_a_programme_which_raises_most_antibodies_is_no_background(rng):
    genes, activation, _ = two_programmes(rng)
    is_control = np.arange(17) >= 14
    raised = (0.25 * activation + rng.normal(0, 0.25, (N_CELLS, 1))) * ~is_control
    adata = cells(rng, genes, raised + rng.normal(0, 0.2, (N_CELLS, 1)))
    assert results(adata)["significant"].sum() < 14
    assert results(adata, controls=is_control)["significant"].tolist() == (~is_control).tolist()


def test_background_cannot_move_counts_tenfold(rng):
    genes, activation, _ = two_programmes(rng)
    adata = cells(rng, genes, activation + rng.normal(size=(N_CELLS, 1)) + np.zeros(10))
    assert results(adata)["significant"].all()


def test_total_counts_from_before_genes_were_dropped_are_cell_size_too(rng):
    genes, programme, other = two_programmes(rng)
    size = rng.normal(0, 0.3, (N_CELLS, 1))
    adata = cells(rng, genes + size + 0.15 * programme, np.hstack([size, size + 0.4 * other]))
    assert results(adata)["significant"].all()
    adata.obs["total_counts"] = rng.poisson(5000 * np.exp(size[:, 0]))
    assert results(adata)["significant"].tolist() == [False, True]


@pytest.mark.parametrize("has_controls", [False, True])
def test_biology_that_denoising_puts_into_null_antibodies_is_not_called(rng, has_controls):
    genes, _, lineage = two_programmes(rng)
    is_marker = np.arange(20) < 6
    adata = cells(rng, genes, rng.normal(0, 0.4, (N_CELLS, 1)) + lineage * is_marker)
    logs = stats.zscore(np.log1p(adata.obsm["protein"]), ddof=1) * np.where(is_marker, 2, 0.5)
    mean = stats.zscore(logs[:, 4:].mean(1, keepdims=True) + rng.normal(0, 0.1, (N_CELLS, 1)))
    adata.obsm["protein"] = logs - mean * (mean.T @ logs) / N_CELLS
    assert results(adata, background=False)["significant"].all()
    table = results(adata, controls=["protein18", "protein19"] if has_controls else None)
    assert table["significant"].tolist() == is_marker.tolist()


def test_shallow_totals_miss_some_of_cell_size_and_the_genes_make_up_for_it(rng):
    kind = rng.choice([-1, 1], (4000, 1))
    size = 0.4 * kind + rng.normal(0, 0.15, (4000, 1))
    adata = ad.AnnData(
        sparse.csr_matrix(rng.poisson(np.exp(size + kind * np.resize([0.5, -0.5], 200))), dtype=np.float32)
    )
    adata.obsm["protein"] = rng.poisson(1000 * np.exp(size + rng.normal(0, 0.03, (4000, 2))))
    assert results(adata, background=False)["significant"].all()
    assert not results(adata)["significant"].any()


def test_a_control_that_most_cells_lack_is_no_measure(rng, caplog):
    genes, _, lineage = two_programmes(rng)
    adata = cells(rng, genes, lineage * [1, 0])
    counts = adata.obsm["protein"] = adata.obsm["protein"].astype(float)
    counts[100:, 1] = np.nan
    assert not results(adata, controls="protein1")["exceeds_controls"].any()
    assert "No control was measured" in caplog.text
    counts[:, 1] = 0
    assert results(adata, controls="protein1")["exceeds_controls"].tolist() == [True, False]


def test_a_statistic_at_the_floor_has_a_uniform_p_value(rng):
    q = rng.noncentral_chisquare(10, 500 * 0.05, 20_000)
    floor = Floor(np.full(len(q), 0.05), np.zeros(len(q)))
    beyond = np.exp(log_p_beyond(stats.chi2.logsf(q, 10), floor, floor.explained, np.array(500)))
    np.testing.assert_allclose([np.mean(beyond < level) for level in (0.5, 0.05)], [0.5, 0.05], rtol=0.1)
