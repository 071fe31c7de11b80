import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import Ridge

import foretest as ft
from foretest._proteins import imputation, read_imputation, ridge
from foretest._proteins.imputer import log_profiles
from support import DATA, log_normalised, needs_data, opened

KEY = "protein_imputed"
PROTEINS = ["marker", "graded", "size", "isotype"]


def blood(n_cells, seed, *, types=(0, 1, 2), depth=1.0):
    """Type 1 has three times the RNA of the others, and each type has 15 genes of its own."""
    rng = np.random.default_rng(seed)
    kind = rng.choice(types, n_cells)
    state, size = rng.normal(size=n_cells), rng.lognormal(0, 0.3, n_cells)
    rates = np.tile(np.random.default_rng(0).lognormal(1, 0.5, 120), (n_cells, 1))
    rates[:, :60] *= np.where(np.arange(60) // 15 == kind[:, None], 2, 0.01)
    rates[:, 60:80] *= np.exp(0.5 * state[:, None])
    rates *= (depth * size * np.where(kind == 1, 3, 1) / rates.sum(1) * 500)[:, None]
    cells = ad.AnnData(sparse.csr_matrix(rng.poisson(rates), dtype=np.float32))
    cells.obs_names = [f"{seed}-{cell}" for cell in range(n_cells)]
    cells.var_names = [f"GENE{gene}" for gene in range(120)]
    cells.obs["kind"] = kind
    means = np.column_stack(
        [np.where(kind == 0, 200, 10) * size, 50 * np.exp(state / 2), 300 * size, np.full(n_cells, 3)]
    )
    cells.obsm["prot"] = pd.DataFrame(rng.poisson(means).astype(float), cells.obs_names, PROTEINS)
    return cells


@pytest.fixture
def query():
    return blood(200, 1)


@pytest.fixture
def reference():
    return blood(150, 2)


@pytest.fixture(scope="module")
def expected():
    return imputed(blood(200, 1), blood(150, 2))


def imputed(query, reference, **options):
    return ft.tl.impute_proteins(query, reference, copy=True, **options)


def errors(result):
    return result.obsm[KEY] - np.log1p(result.obsm["prot"])


def r2(result):
    return 1 - np.square(errors(result)).mean() / np.log1p(result.obsm["prot"]).var()


def accuracy(result):
    return ft.get.results(result).set_index("protein")


def assert_same(values, expected):
    np.testing.assert_allclose(values, expected.obsm[KEY], atol=1e-3)


def test_it_predicts_and_says_which_proteins_to_trust(query, reference, caplog):
    assert ft.tl.impute_proteins(query, reference) is None
    assert list(query.obsm[KEY]) == PROTEINS
    assert (r2(query)[:3] > 0.7).all()
    table = accuracy(query)
    np.testing.assert_allclose(table.loc[PROTEINS, "r2_total"], r2(query), atol=0.12)
    assert table["reliable"][["marker", "graded", "isotype"]].tolist() == [True, True, False]
    assert "do not read their values as levels: isotype" in caplog.text
    measured = np.log1p(reference.obsm["prot"]).astype(np.float32)
    assert ((query.obsm[KEY] >= measured.min()) & (query.obsm[KEY] <= measured.max())).all(axis=None)


def test_a_protein_that_follows_only_depth_is_not_reliable(query):
    table = accuracy(imputed(query[query.obs["kind"] == 0], blood(150, 2, types=[0])))
    assert table.loc["size", "r2_total"] > 0.7
    assert not table.loc["size", "reliable"]


def test_a_panel_of_noise_is_predicted_as_flat(query, reference):
    for cells in (query, reference):
        cells.obsm["prot"] = cells.obsm["prot"][["isotype"]]
    result = imputed(query, reference)
    assert r2(result).item() > -0.05
    assert accuracy(result)["r2_total"].item() > -0.08


@pytest.mark.parametrize("depth", [0.1, 0.6, 8])
def test_another_depth_moves_no_level(reference, depth):
    result = imputed(blood(300, 1, depth=depth), reference)
    assert result.uns[KEY]["libraries"]["depth"].item() == pytest.approx(depth, rel=0.12)
    assert errors(result).mean().abs().max() < 0.12
    assert r2(result)["marker"] > 0.85
    assert accuracy(result).loc["graded", "r2_total"] < r2(result)["graded"] + 0.12
    assert result.obs[f"{KEY}_is_novel"].mean() < 0.02


def test_each_library_has_its_own_depth(reference, caplog):
    query = ad.concat({"deep": blood(200, 1), "shallow": blood(150, 3, depth=0.2)}, label="run")
    result = imputed(query, reference, library_key="run")
    assert errors(result).groupby(query.obs["run"], observed=True).mean().abs().max(axis=None) < 0.12
    assert "library_key" not in caplog.text
    imputed(query, reference)
    assert "library_key" in caplog.text


def test_a_query_of_one_large_cell_type_is_not_centred(query, reference, expected):
    is_large = query.obs["kind"] == 1
    alone = imputed(query[is_large], reference).obsm[KEY]
    assert (alone - expected.obsm[KEY][is_large]).abs().mean().max() < 0.05


@pytest.mark.parametrize("depth", [1, 0.3, 5])
def test_a_type_that_the_reference_lacks_is_marked(reference, depth):
    result = imputed(blood(200, 1, types=(0, 1, 2, 3), depth=depth), reference)
    marked = result.obs[f"{KEY}_is_novel"].groupby(result.obs["kind"] == 3).mean()
    assert marked[True] > 0.9
    assert marked[False] < 0.02


def test_a_type_whose_markers_are_too_faint_for_one_cell_is_marked():
    query, reference = blood(3000, 1), blood(110, 2)
    rng = np.random.default_rng(0)

    def with_faint_genes(cells, rates):
        faint = ad.AnnData(rng.poisson(rates[:, None], (cells.n_obs, 40)).astype(np.float32), cells.obs)
        joined = ad.concat([cells, faint], axis=1)
        joined.obs, joined.obsm = cells.obs, cells.obsm
        return joined

    query = with_faint_genes(query, np.where(query.obs["kind"] == 2, 0.5, 0.01))
    result = imputed(query, with_faint_genes(reference, np.full(110, 0.01)))
    marked = result.obs[f"{KEY}_is_novel"].groupby(query.obs["kind"] == 2).mean()
    assert marked[True] > 0.9
    assert marked[False] < 0.02


def test_an_antibody_is_not_imputed_in_types_that_never_had_it(query, caplog):
    reference = blood(300, 2)
    reference.obsm["prot"].loc[(reference.obs["kind"] != 0) | (np.arange(300) < 100), "marker"] = np.nan
    result = imputed(query, reference)
    is_other = query.obs["kind"] != 0
    assert result.obsm[KEY]["marker"].isna().equals(is_other)
    assert accuracy(result).loc[PROTEINS, "n_not_imputed"].tolist() == [is_other.sum(), 0, 0, 0]
    assert f"marker ({is_other.sum()})" in caplog.text


def test_an_antibody_of_one_batch_is_imputed_in_cells_like_the_other():
    """The batches differ enough to have states of their own."""
    query, reference = blood(200, 1), blood(400, 2)
    is_stained = np.arange(400) < 200
    reference.X = reference.X.toarray() * np.where(is_stained[:, None] & (np.arange(120) >= 100), 3, 1)
    reference.obsm["prot"].loc[~is_stained, "marker"] = np.nan
    assert imputed(query, reference).obsm[KEY].notna().all(axis=None)


def test_masked_and_empty_cells_get_no_values(query, reference):
    query.X = sparse.diags((np.arange(200) != 5).astype(np.float32)) @ query.X
    result = imputed(query, reference, mask_obs=np.arange(200) > 1)
    assert np.flatnonzero(result.obsm[KEY].isna().any(axis=1)).tolist() == [0, 1, 5]
    assert np.flatnonzero(result.obs[f"{KEY}_is_novel"]).tolist() == [5]


def test_whole_donors_are_held_out(query, reference):
    """Each donor has genes of its own and its own staining, which cells of a new donor cannot show."""
    donor = np.arange(150) % 3
    reference.obs["donor"] = donor
    counts = reference.X.toarray()
    counts[:, 90:] *= np.where(np.arange(30) // 10 == donor[:, None], 3, 1)
    reference.X = counts
    reference.obsm["prot"]["isotype"] *= 5.0**donor
    assert accuracy(imputed(query, reference)).loc["isotype", "r2"] > 0.5
    table = accuracy(imputed(query, reference, sample_key="donor"))
    assert table.loc["isotype", "r2"] < 0
    assert table.loc["marker", "r2"] > 0.6


def test_missing_and_constant_proteins(query, reference):
    proteins = reference.obsm["prot"]
    proteins.iloc[:70, 0] = np.nan
    proteins.iloc[7, 1] = np.nan
    proteins.iloc[5:, 2] = np.nan
    proteins["isotype"] = 2.0
    result = imputed(query, reference)
    assert (r2(result)[:2] > 0.7).all()
    assert result.obsm[KEY]["size"].isna().all()
    np.testing.assert_allclose(result.obsm[KEY]["isotype"], np.log(3), rtol=1e-6)
    table = accuracy(result).loc[PROTEINS]
    assert table["status"].tolist() == ["predicted", "predicted", "too few cells", "constant"]
    assert table["n_cells"].tolist() == [80, 149, 5, 150]


@pytest.mark.parametrize("naming", ["case", "ids in the query", "ids in the reference"])
def test_genes_are_matched_by_name(query, reference, expected, naming):
    ids = [f"ENSG{gene:011}" for gene in range(120)]
    if naming == "case":
        query.var_names = query.var_names.str.capitalize()
    else:
        renamed, other = (query, reference) if "query" in naming else (reference, query)
        renamed.var_names = [f"{name}.7" for name in ids]
        other.var["gene_ids"] = ids
    assert_same(imputed(query[:, ::-1], reference).obsm[KEY], expected)


def test_row_numbers_are_not_taken_for_names(query, reference, expected):
    query = query[:, ::-1].copy()
    for cells in (query, reference):
        cells.var["feature_name"] = cells.var_names
        cells.var_names = list(map(str, range(120)))
    assert_same(imputed(query, reference).obsm[KEY], expected)


def test_absent_masked_and_zero_filled_genes_are_all_left_out(query, reference):
    is_kept = (np.arange(120) % 2 == 0) | (np.arange(120) < 60)
    cut = imputed(query[:, is_kept], reference)
    assert errors(cut).mean().abs().max() < 0.12
    assert_same(imputed(query, reference, mask_var=is_kept).obsm[KEY], cut)
    query.X = query.X.toarray() * is_kept
    assert_same(imputed(query, reference).obsm[KEY], cut)


def test_each_library_has_its_own_genes(query, reference, expected, caplog):
    cut = blood(120, 3)[:, ::2]
    joined = ad.concat([query, cut], join="outer", label="run")
    result = imputed(joined, reference, library_key="run")
    assert_same(result.obsm[KEY][:200], expected)
    assert (result.obsm[KEY][200:] - imputed(cut, reference).obsm[KEY]).abs().mean().max() < 0.03
    assert result.uns[KEY]["libraries"]["n_genes"].tolist() == pytest.approx([120, 60], abs=8)
    assert "outer join" not in caplog.text
    imputed(joined, reference)
    assert "outer join" in caplog.text


@pytest.mark.parametrize("sample_key", [None, "donor"])
def test_genes_that_a_part_of_the_reference_lacks_are_left_out(query, reference, sample_key, caplog):
    joined = ad.concat([reference, blood(150, 3)[:, ::2]], join="outer", label="donor")
    if sample_key:
        joined = joined[np.random.default_rng(0).permutation(300)].copy()
    result = imputed(query, joined, sample_key=sample_key)
    assert "Left out 60 genes that a part of the reference" in caplog.text
    assert errors(result).mean().abs().max() < 0.12


def test_sorted_samples_lose_no_genes(query):
    reference = ad.concat([blood(100, 2 + kind, types=[kind]) for kind in range(3)], label="donor")
    is_own = (np.arange(120) >= 45) | (np.arange(120) // 15 == reference.obs["kind"].to_numpy()[:, None])
    reference.X = reference.X.toarray() * is_own
    # Each type differs in genes that the others have too, as real types do.
    reference.X[:, 90:] *= np.where(np.arange(30) // 10 == reference.obs["kind"].to_numpy()[:, None], 3, 1)
    assert imputed(query, reference, sample_key="donor").uns[KEY]["n_genes"] == 120


def test_log_normalised_values_are_taken_back_to_counts():
    query, reference = blood(200, 1), blood(150, 2)
    # A cell without a single count of 1 could not be recovered.
    query, reference = (cells[(cells.X == 1).getnnz(1) > 0].copy() for cells in (query, reference))
    expected = imputed(query, reference)
    query.X, reference.X = log_normalised(query.X), np.expm1(log_normalised(reference.X, 100))
    assert_same(imputed(query, reference).obsm[KEY], expected)


@pytest.mark.parametrize("how", ["backed", "lazy", "by genes"])
def test_blocks_files_and_threads_change_nothing(query, reference, expected, how, tmp_path, monkeypatch):
    monkeypatch.setattr(imputation, "_BLOCK_CELLS", 37)
    query = opened(query, how, tmp_path)
    ft.tl.impute_proteins(query, reference, n_jobs=3)
    assert_same(query.obsm[KEY], expected)
    assert len(ft.get.results(query)) == 4


def as_mudata(cells):
    return mudata.MuData(
        {"rna": ad.AnnData(cells.X, cells.obs, cells.var), "prot": ad.AnnData(cells.obsm["prot"])}
    )


def test_any_kind_of_object_serves_and_the_result_can_be_tested(query, reference, expected, tmp_path):
    both = ad.concat([reference, ad.AnnData(reference.obsm["prot"])], axis=1)
    both.var["feature_types"] = ["Gene Expression"] * 120 + ["Antibody Capture"] * 4
    assert_same(imputed(query, both).obsm[KEY], expected)
    mdata = as_mudata(query)
    ft.tl.impute_proteins(mdata, as_mudata(reference))
    mdata.write(tmp_path / "query.h5mu")
    mdata = mudata.read_h5mu(tmp_path / "query.h5mu")
    assert_same(mdata["rna"].obsm[KEY], expected)
    ft.tl.protein_predictability(mdata, imputed=KEY)
    assert ft.get.results(mdata).set_index("protein")["significant"]["graded"]
    assert len(ft.get.results(mdata, KEY)) == 4


@pytest.mark.parametrize("kind", ["h5ad", "zarr"])
def test_the_result_survives_a_file_and_a_rerun(query, reference, expected, tmp_path, kind):
    reference.obsm["prot"].columns = ["TCR a/b", *PROTEINS[1:]]
    ft.tl.impute_proteins(query, reference)
    getattr(query, f"write_{kind}")(tmp_path / f"query.{kind}")
    saved = getattr(ad, f"read_{kind}")(tmp_path / f"query.{kind}")
    assert_same(saved.obsm[KEY], expected)
    assert accuracy(saved).index.tolist() == accuracy(query).index.tolist()
    ft.tl.impute_proteins(saved, reference, mask_obs=np.arange(200) > 0)
    assert saved.obsm[KEY].iloc[0].isna().all()


def test_a_large_reference_is_sampled(query, reference, monkeypatch):
    monkeypatch.setattr(read_imputation, "MAX_REFERENCE_CELLS", 100)
    result = imputed(query, reference)
    assert (accuracy(result)["n_cells"] == 100).all()
    assert r2(result)["marker"] > 0.85


def test_cells_that_were_learned_from_are_pointed_out(query, reference, caplog):
    query.obs_names = blood(200, 2).obs_names
    imputed(query, reference)
    assert "were seen" not in caplog.text
    imputed(reference, reference)
    assert "were seen" in caplog.text


def scale(cells):
    cells.layers["counts"] = cells.X
    cells.X = cells.X.toarray() - cells.X.toarray().mean(0)


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (lambda query, _: scale(query), {}, "query's X holds neither.*pass layer='counts'"),
        (lambda _, reference: scale(reference), {}, "reference's X.*pass reference_layer='counts'"),
        (lambda query, _: setattr(query, "var_names", "ENSMUSG" + query.var_names), {}, "share only 0 genes"),
        (lambda query, _: setattr(query, "X", query.X.toarray() * 0), {}, "only zeros"),
        (lambda query, _: query.obsm.update({KEY: np.ones((200, 2))}), {}, "foretest did not write"),
        (lambda _, reference: reference.obs.insert(0, "donor", "a"), {"sample_key": "donor"}, "one value"),
        (lambda _, reference: reference.obsm.update(prot=np.full((150, 2), np.nan)), {}, "No protein has"),
        (lambda _, reference: reference._inplace_subset_obs(np.arange(20)), {}, "at least 30"),
    ],
)
def test_bad_input_changes_nothing(query, reference, damage, options, message):
    damage(query, reference)
    before = set(query.obsm), list(query.obs)
    with pytest.raises(ValueError, match=message):
        ft.tl.impute_proteins(query, reference, **options)
    assert (set(query.obsm), list(query.obs)) == before
    assert not query.uns


def test_a_table_is_no_query(query, reference):
    with pytest.raises(TypeError, match="query must be an AnnData or MuData object"):
        imputed(query.to_df(), reference)


def test_an_imputation_is_no_reference(query, expected):
    with pytest.raises(ValueError, match="imputed, not measured"):
        imputed(query, expected, protein_mod=KEY)


@pytest.mark.parametrize("n_features", [5, 60])
def test_leave_one_out_equals_refitting(n_features, monkeypatch):
    monkeypatch.setattr(ridge, "_PENALTIES", np.array([0.5]))
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, n_features)).astype(np.float32), rng.normal(size=(30, 2))
    fit, held_out = ridge.fit_ridge(x, y)
    slow = Ridge(0.5 * x.var(0).sum())
    np.testing.assert_allclose(fit.predict(x), slow.fit(x, y).predict(x), atol=1e-3)
    np.testing.assert_allclose(held_out[:1], slow.fit(x[1:], y[1:]).predict(x[:1]), atol=1e-3)


def test_expected_profiles_equal_the_mean_of_thinned_ones():
    counts = np.tile([0, 1, 2, 5, 30, 400, 20_000], 30)
    thinned = np.random.default_rng(0).binomial(counts, 0.2, (2000, len(counts)))
    mean = log_profiles(sparse.csr_array(thinned, dtype=np.float32)).mean(0).reshape(30, 7).mean(0)
    expected = log_profiles(sparse.csr_array(counts[None], dtype=np.float32), 0.2)[0, :7]
    np.testing.assert_allclose(expected, mean, rtol=0.03)


@needs_data
def test_real_antibodies_are_predicted_as_well_as_stated():
    cells = mudata.read_h5mu(DATA / "cite" / "pbmc10k.h5mu")
    query = cells["rna"][500:2500].copy()
    query.obsm["prot"] = cells["prot"].to_df()[500:2500]
    result = imputed(query, cells[:500])
    table = accuracy(result)
    assert r2(result).mean() > 0.53
    assert table["r2_total"].mean() == pytest.approx(r2(result).mean(), abs=0.04)
    assert not table["reliable"].filter(like="control").any()
