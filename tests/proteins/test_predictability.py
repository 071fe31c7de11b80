import io
import warnings

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import foretest as ft
from support import log_normalised


def joined(rna, protein):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return md.MuData({"rna": rna.copy(), "prot": protein.copy()})


def run(mdata, **options):
    ft.tl.protein_predictability(mdata, **{"n_splits": 2} | options)
    return ft.get.results(mdata).sort_index().set_index("protein")


@pytest.fixture
def cite():
    return ft.datasets.simulated_cite(n_cells=900, n_genes=200, n_proteins=10, n_types=2, mean_count=1)


def with_proteins(cite, values):
    return joined(
        cite["rna"],
        ad.AnnData(
            values, cite["rna"].obs[[]], pd.DataFrame(index=[f"p{i}" for i in range(values.shape[1])])
        ),
    )


def assert_null(table):
    for alpha in (0.05, 0.002):
        assert (table["pval"] <= alpha).sum() <= stats.binom.ppf(0.999, len(table), alpha)
    assert (table["pval"] <= 0.05).mean() > 0.005


def test_it_finds_what_was_planted(cite):
    truth = cite["prot"].var
    assert set(run(cite).query("significant").index) == set(
        truth.index[~truth["signal"].isin(["none", "control"])]
    )
    table = run(cite, groupby="cell_type", alpha=0.01)
    assert set(table.query("significant").index) == set(
        truth.index[truth["signal"].isin(["own gene", "programme"])]
    )
    first = ft.get.drivers(cite).drop_duplicates("protein").set_index("protein")
    own = truth["own_gene"].dropna()
    assert first.loc[own.index, "gene"].tolist() == own.tolist()
    assert set(first.loc[own.index, "direction"]) == {"up"}
    assert truth.index.equals(cite["prot"].var.index)
    assert cite["prot"].var.loc["Ab0", "predictability_r2"] == table.loc["Ab0", "r2"].max()


def test_depth_is_conditioned_on_unless_switched_off(cite, caplog):
    rng = np.random.default_rng(0)
    mdata = with_proteins(
        cite, rng.poisson(0.1 * np.asarray(cite["rna"].X.sum(1)) * rng.lognormal(0, 0.3, (900, 400)))
    )
    with caplog.at_level("INFO", "foretest"):
        assert_null(run(mdata, background=False))
    assert "Depth: total RNA counts" in caplog.text
    assert run(mdata, size_factors=None, background=False)["significant"].mean() > 0.5


@pytest.mark.parametrize("learner", ["additive", "linear"])
def test_nothing_is_found_beyond_the_genes_that_explain_all(cite, learner):
    rng, x = np.random.default_rng(0), log_normalised(cite["rna"].X, 200)
    markers = np.argsort(-x.var(0))[:15]
    mdata = with_proteins(
        cite,
        np.tanh(2 * stats.zscore(x[:, markers])) @ rng.normal(0, 0.3, (15, 400))
        + rng.normal(size=(900, 400)),
    )
    table = run(mdata, given=cite["rna"].var_names[markers], learner=learner)
    assert_null(table)
    assert set(table["n_genes"]) == {185}
    assert run(mdata, genes=cite["rna"].var_names.delete(markers))["significant"].mean() > 0.2


@pytest.mark.parametrize("options", [{"covariates": "rna:cell_type"}, {"covariates": ["types"]}])
def test_batches(cite, options):
    rng, types = np.random.default_rng(0), pd.get_dummies(cite["rna"].obs["cell_type"]).to_numpy(float)
    cite["rna"].obsm["types"] = types
    mdata = with_proteins(cite, types @ rng.normal(size=(2, 400)) + rng.normal(size=(900, 400)))
    assert_null(run(mdata, **options))
    assert run(mdata)["significant"].mean() > 0.5


def test_a_protein_exceeds_the_controls_by_more_than_the_gene_that_they_all_follow(cite):
    rng, x = np.random.default_rng(0), stats.zscore(log_normalised(cite["rna"].X, 200))
    sticky, own = np.argsort(-cite["rna"].X.getnnz(0))[:2]
    values = 0.4 * x[:, [sticky]] + 0.5 * rng.normal(size=(900, 5))
    values[:, 0] += x[:, own]
    table = run(with_proteins(cite, values), controls=["p2", "p3", "p4"])
    assert table["exceeds_controls"].tolist() == [True, False, False, False, False]
    assert table["is_control"].tolist() == [False, False, True, True, True]


def test_brightness_alone_does_not_exceed_the_controls(cite):
    rng, x = np.random.default_rng(0), stats.zscore(log_normalised(cite["rna"].X, 200))
    sticky, own = x[:, np.argsort(-cite["rna"].X.getnnz(0))[:2]].T
    level = np.exp(np.column_stack([0.3 * sticky] * 4 + [0.9 * own]) + rng.normal(0, 0.2, (900, 5)))
    mdata = with_proteins(cite, rng.poisson(level * [1.5, 1.5, 100, 100, 100]).astype(np.float32))
    table = run(mdata, controls=["p0", "p1"], background=False)
    assert (table["r2_low"] > table["control_r2"]).tolist() == [False, False, True, True, True]
    assert table["exceeds_controls"].tolist() == [False, False, False, False, True]


def test_predictions_come_from_rna_and_not_from_the_controls(cite):
    run(cite, predictions=True)
    expected = ft.get.predictions(cite, "Ab0")
    run(cite, predictions=True, controls="isotype_control")
    pd.testing.assert_frame_equal(ft.get.predictions(cite, "Ab0"), expected)


def test_total_r2_includes_depth(cite):
    rng = np.random.default_rng(0)
    depth = stats.zscore(np.log(np.asarray(cite["rna"].X.sum(1))))
    table = run(with_proteins(cite, depth + rng.normal(size=(900, 20))))
    assert table["r2"].mean() == pytest.approx(0, abs=0.01)
    assert table["r2_total"].mean() == pytest.approx(0.5, abs=0.04)


def test_total_r2_of_an_antibody_with_a_few_counts_is_not_luck(cite):
    counts = (np.random.default_rng(0).random((900, 30)).argsort(0) < 2).astype(np.float32)
    assert run(with_proteins(cite, counts), n_splits=1)["r2_total"].max() < 0.05


def test_given_proteins_show_which_antibodies_add_nothing(cite):
    rng, x = np.random.default_rng(0), stats.zscore(log_normalised(cite["rna"].X, 200))
    first, second = x[:, np.argsort(-cite["rna"].X.getnnz(0))[:2]].T
    shared, own = rng.normal(size=(2, 900))
    values = np.column_stack([shared, shared, first, second + own]) + 0.2 * rng.normal(size=(900, 4))
    mdata = with_proteins(cite, values)
    table = run(mdata, given="proteins", predictions=True, alpha=0.01)
    assert table["significant"].tolist() == [False, False, True, True]
    np.testing.assert_allclose(table["r2_total"], [0.92, 0.92, 0.96, 0.49], atol=0.09)
    assert "measured proteins" in ft.pl.predicted(mdata, "p0").get_xlabel()
    assert run(mdata)["r2_total"].iloc[0] < 0.01


def test_a_name_of_both_a_gene_and_a_protein_is_the_gene_unless_marked(cite):
    cite["prot"].var_names = ["gene1", *cite["prot"].var_names[1:]]
    for given, n_genes, proteins in (
        (["gene1", "Ab1"], 199, ["Ab1"]),
        ("prot:gene1", 200, ["gene1"]),
        ("gene1", 199, []),
    ):
        assert set(run(cite, given=given, n_splits=1)["n_genes"]) == {n_genes}
        assert list(cite.uns["predictability"]["params"].get("given_proteins", [])) == proteins


def test_sample_key_is_the_donor(cite):
    table = run(cite, sample_key="donor")
    pd.testing.assert_frame_equal(run(cite, split_by="donor"), table)
    assert 1e-6 < table.loc["Ab0", "pval"] < 0.05
    three = (cite["rna"].obs["donor"] != "donor0").to_numpy()
    assert set(run(cite, sample_key="donor", mask_obs=three)["status"]) == {"too few donors"}


def test_each_container_gives_one_result(cite):
    expected, (rna, protein) = run(cite)["neglog10p"], (cite["rna"].copy(), cite["prot"].copy())
    rna.obsm["protein_expression"] = protein.to_df()
    both = ad.AnnData(
        sparse.hstack([protein.X, rna.X], "csc"),
        rna.obs,
        pd.DataFrame(
            {"feature_types": ["Antibody Capture"] * 10 + ["Gene Expression"] * 200},
            [*protein.var_names, *rna.var_names],
        ),
    )
    logged = ad.AnnData(log_normalised(rna.X), rna.obs, rna.var)
    for data in (rna, both, joined(rna[::-1], protein[np.roll(np.arange(900), 5)]), joined(logged, protein)):
        np.testing.assert_allclose(run(data, n_jobs=1, predictions=True)["neglog10p"], expected, rtol=1e-3)
        assert ft.get.predictions(data, "Ab0").shape == (900, 3)
    assert both.var["predictability_r2"].notna().sum() == 10


def test_cells_are_joined_on_barcode(cite, caplog):
    table = run(joined(cite["rna"][100:], cite["prot"][::-1][50:]))
    assert set(table["n_cells"]) == {750}
    assert table.loc["Ab0", "r2"] > 0.3
    assert "50 cells with RNA only" in caplog.text
    assert "100 cells with proteins only" in caplog.text
    with pytest.raises(ValueError, match="share no barcode"):
        run(joined(cite["rna"][:400], cite["prot"][400:]))
    cite["prot"].obs_names = ["cell1", *cite["prot"].obs_names[1:]]
    with pytest.raises(ValueError, match="repeat barcodes, such as 'cell1'"):
        run(cite)


def test_missing_values_are_masked_for_each_protein(cite):
    is_first = (cite["rna"].obs["donor"] == "donor0").to_numpy()
    values = cite["prot"].X
    values[5, 0] = np.nan
    values[is_first, 1] = np.nan
    values[is_first, 4] = 0
    values[:, 3] = 0
    values[:, 7] = np.nan
    table = run(cite, covariates="donor")
    assert table["n_cells"].iloc[:5].tolist() == [899, (~is_first).sum(), 900, 900, (~is_first).sum()]
    assert table["status"].iloc[[0, 1, 4, 3, 7]].tolist() == ["tested"] * 3 + ["constant", "too few cells"]
    assert table["qval"].isna().sum() == 2


def test_normalised_proteins_are_not_transformed_again(cite):
    expected = run(cite)["neglog10p"]
    for values in (np.log1p(cite["prot"].X), stats.zscore(np.log1p(cite["prot"].X))):
        mdata = with_proteins(cite, values)
        np.testing.assert_allclose(run(mdata)["neglog10p"], expected, rtol=1e-3)
        assert "as they are" in mdata.uns["predictability"]["treatment"]["proteins"]


def test_odd_labels_and_tiny_groups_survive_saving_and_are_drawn(cite, tmp_path):
    cite["rna"].obs["kind"] = pd.Categorical(["$rare"] * 5 + [None] * 3 + ["NK/T"] * 892)
    table = run(
        cite, groupby="kind", predictions=True, controls="isotype_control", mask_obs=np.arange(900) < 800
    )
    assert table.groupby("group")["status"].unique().map(list).to_dict() == {
        "$rare": ["too few cells"],
        "NK/T": ["tested"],
    }
    ft.tl.protein_power(cite, n_cells=[30, 400], n_repeats=1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cite.write(tmp_path / "saved.h5mu")
        cite.write_zarr(tmp_path / "saved.zarr")
        copies = md.read_h5mu(tmp_path / "saved.h5mu"), md.read_zarr(tmp_path / "saved.zarr")
    for saved in copies:
        pd.testing.assert_frame_equal(
            ft.get.results(saved), ft.get.results(cite), check_dtype=False, check_categorical=False
        )
    power = ft.get.power(saved)["power"]
    assert power[0] < 0.5 < 0.8 < power[1]
    heatmap = ft.pl.predictability(saved)[0]
    assert [len(part.get_paths()) for part in heatmap.collections[1:3]] == [10, 0]
    for ax in (
        heatmap,
        ft.pl.predicted(saved, "Ab0"),
        ft.pl.qq(saved),
        ft.pl.upset(saved)["matrix"],
        ft.pl.power_curves(saved)[0],
    ):
        ax.figure.savefig(io.BytesIO())


def test_a_large_panel_wraps_into_bands():
    mdata = ft.datasets.simulated_cite(n_cells=100, n_genes=30, n_proteins=228)
    run(mdata)
    assert [len(ax.get_xticklabels()) for ax in ft.pl.predictability(mdata, color="decision")] == [76] * 3


def test_every_way_to_name_genes(cite):
    import scanpy as sc

    rna, own = cite["rna"], cite["prot"].var.loc["Ab0", "own_gene"]
    rna.var["highly_variable"] = rna.var_names != own
    rna.var["part"] = np.where(rna.var_names == own, "own", "rest")
    rna.layers["logs"] = log_normalised(rna.X)
    sc.tl.rank_genes_groups(rna, "cell_type", layer="logs")
    sets = {
        "list": [own],
        "variable": "variable",
        "markers": "markers",
        "all": "all",
        "by type": {"type0": [own]},
    }
    table = run(cite, groupby="cell_type", genes=sets).loc["Ab0"].set_index(["gene_set", "group"])
    assert table["n_genes"][["list", "variable", "all", "by type"]].tolist() == [
        1,
        1,
        199,
        199,
        200,
        200,
        1,
        0,
    ]
    markers = sc.get.rank_genes_groups_df(rna, None).query("scores > 0 and pvals_adj <= 0.05")
    assert table["n_genes"]["markers"].tolist() == markers.groupby("group", observed=True).size().tolist()
    assert table.loc[("by type", "type1"), "status"] == "no genes"
    assert table["r2"]["list"].min() > 0.3 > table["r2"]["variable"].max()
    assert run(cite, genes="part").loc["Ab0", "gene_set"].tolist() == ["own", "rest"]
    assert run(cite, genes=["all", "highly_variable"]).loc["Ab0", "n_genes"].tolist() == [200, 199]


def test_modules_beyond_markers(cite):
    given = [cite["prot"].var.loc["Ab0", "own_gene"], "gene1"]
    table = run(cite, given=given, n_modules=5, covariates="cell_type", alpha=0.01)
    assert table.loc["Ab0", "gene_set"].tolist() == ["given", "M1", "M2", "M3", "M4", "M5"]
    assert table.loc["Ab0", "significant"].tolist() == [True] + [False] * 5
    assert table.loc["Ab1", "significant"].iloc[1:].any()
    genes = cite.uns["predictability"]["genes"]
    assert genes["gene"].is_unique
    assert set(genes.loc[genes["is_given"], "gene"]) == set(given)


def test_predictions_are_held_out_and_replaced(cite):
    run(
        cite,
        predictions=True,
        n_splits=1,
        learner=ft.learners.Forest(n_trees=10, node_size=1),
        size_factors=None,
        covariates="cell_type",
    )
    cite["prot"].X[:, 3] = np.random.default_rng(0).poisson(20, 900)
    run(
        cite,
        predictions=True,
        n_splits=1,
        learner=ft.learners.Forest(n_trees=10, node_size=1),
        mask_var=["Ab0", "Ab3"],
    )
    signal, noise = (ft.get.predictions(cite, name)[["observed", "predicted"]] for name in ("Ab0", "Ab3"))
    assert len(signal) == 900
    assert signal.corr().iloc[0, 1] > 0.6 > 0.1 > noise.corr().iloc[0, 1]
    run(cite)
    assert "predictability_predicted" not in cite["prot"].layers


def test_the_published_recipe(cite):
    table = run(cite, learner="xgboost", statistic="rank_sum", correction="by", mask_var=["Ab0", "Ab3"])
    assert table["significant"].tolist() == [True, False]


def test_an_imputation_in_place_of_a_learner(cite):
    rng, observed = np.random.default_rng(0), cite["prot"].to_df()
    imputed = observed * rng.lognormal(0, 0.3, observed.shape)
    imputed["Ab3"] = np.asarray(cite["rna"].X.sum(1)).ravel() * rng.lognormal(0, 0.1, 900) / 10
    table = run(cite, imputed=imputed.iloc[:300, :9][::-1], alpha=0.001)
    assert table["significant"].tolist() == [True] * 3 + [False] + [True] * 5 + [False]
    assert table["n_cells"].tolist() == [300] * 9 + [0]
    cite["prot"].layers["mine"] = imputed.where(np.arange(900)[:, None] + np.zeros(10) < 300).to_numpy()
    np.testing.assert_allclose(run(cite, imputed="mine")["r2"][:9], table["r2"][:9], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"protein_mod": "adt"}, KeyError, "'prot'"),
        ({"groupby": "celltype"}, KeyError, "'cell_type'"),
        ({"genes": ["CD4", "CD8A"]}, KeyError, "None of genes"),
        ({"genes": "markers"}, KeyError, "rank_genes_groups"),
        ({"given": {"B": ["gene1"]}, "groupby": "cell_type"}, ValueError, "same groupby"),
        ({"genes": "variable"}, KeyError, "highly_variable_genes"),
        ({"given": "prot:CD4"}, KeyError, "CD4"),
        ({"sample_key": "donor", "split_by": "cell_type"}, ValueError, "both name the donor"),
        ({"controls": ["IgG"]}, KeyError, "'IgG9'"),
        ({"imputed": "x", "learner": "forest"}, ValueError, "takes the place"),
        ({"predictions": "mine"}, KeyError, "not among the gene sets"),
        ({"covariates": "gaps"}, ValueError, "'gaps' is missing"),
    ],
)
def test_refusals_change_nothing(cite, options, error, message):
    cite["rna"].obs["gaps"] = np.r_[np.nan, np.linspace(0, 1, 899)]
    before = cite["prot"].X.copy()
    with pytest.raises(error, match=message):
        run(cite, **options)
    assert not cite.uns
    assert not cite["prot"].var.filter(like="predictability").size
    np.testing.assert_array_equal(cite["prot"].X, before)


def test_copy_leaves_the_original(cite):
    assert "predictability" in ft.tl.protein_predictability(cite, n_splits=1, predictions=True, copy=True).uns
    assert not cite.uns
    assert "predictability_predicted" not in cite["prot"].layers
