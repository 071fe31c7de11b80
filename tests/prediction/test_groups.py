"""Groups are the unit: of the level, of the interval, and of what is too few."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import foretest as ft
from foretest._prediction.conditioning import CovarianceDesign, CovarianceTest
from foretest._prediction.scoring import mse_ratio

FOREST = ft.learners.Forest(n_trees=10)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def own_slopes(rng, sizes, slopes):
    """`slopes` is groups x responses."""
    groups = np.repeat(range(len(sizes)), sizes)
    x = rng.normal(size=(len(groups), 1))
    return {"x": x, "y": x * slopes[groups] + rng.normal(size=(len(x), slopes.shape[1])), "groups": groups}


def with_sizes(sizes):
    return lambda rng, k: own_slopes(rng, sizes, rng.normal(size=(len(sizes), k)))


def skewed_slopes(rng, k):
    return own_slopes(rng, [40] * 8, rng.exponential(size=(8, k)) - 1)


def visits(rng, k):
    x, y = (rng.normal(size=(12, 20, width)).cumsum(1).reshape(240, width) for width in (2, k))
    return {"x": x, "y": y, "groups": np.arange(240) // 20}


def own_means(rng, k):
    groups = rng.integers(4, size=240)
    x, y = (rng.normal(size=(4, width))[groups] + rng.normal(size=(240, width)) for width in (5, k))
    return {"x": x, "y": y, "groups": groups}


CASES = {
    "means of 4 donors": own_means,
    "4 donors": with_sizes([60] * 4),
    "12 donors": with_sizes([25] * 12),
    "unequal": with_sizes([300, 100, 40, 20, 10, 5, 2, 1]),
    "pairs": with_sizes([2] * 100),
    "singletons beside donors": with_sizes([1] * 60 + [40] * 4),
    "skewed slopes": skewed_slopes,
    "visits": visits,
}


def assert_level(pvalues):
    assert not np.isnan(pvalues).any()
    for alpha in (0.05, 0.005):
        assert (pvalues <= alpha).sum() <= stats.binom.ppf(0.999, pvalues.size, alpha)


@pytest.mark.parametrize("learner", ["additive", "linear"])
@pytest.mark.parametrize("case", CASES)
def test_the_level_holds_where_slopes_average_zero(rng, case, learner):
    runs = [ft.prediction_test(**CASES[case](rng, 200), learner=learner, n_splits=2).pval for _ in range(8)]
    assert_level(np.array(runs))


@pytest.mark.parametrize("null_learner", [None, "linear", "additive"])
@pytest.mark.parametrize("statistic", ["paired_t", "t", "rank_sum"])
def test_comparisons_of_losses_count_groups(rng, statistic, null_learner):
    data = own_slopes(rng, [100] * 4, 2 * rng.normal(size=(4, 200)))
    if null_learner:
        data["x"] = rng.choice([-1, 1], data["x"].shape) * np.exp(data["x"] / 3)
    options = {"statistic": statistic, "null_learner": null_learner, "n_splits": 1}
    assert_level(ft.prediction_test(**data, learner=FOREST, **options).pval)


def test_slopes_on_z_that_differ_between_groups_are_no_evidence(rng):
    groups = np.arange(300) // 100
    z = rng.normal(size=(300, 1))
    y, f = z * rng.normal(size=(2, 3, 2000))[:, groups] + 0.1 * rng.normal(size=(2, 300, 2000))
    log_p = CovarianceTest(CovarianceDesign(z, z, groups), y).log_p(f)
    own = y - z * np.array([np.polyfit(z[groups == g, 0], y[groups == g], 1)[0] for g in range(3)])[groups]
    assert_level(np.exp(log_p))
    assert np.corrcoef(log_p, CovarianceTest(CovarianceDesign(z, z, groups), own).log_p(f))[0, 1] > 0.8


def test_slopes_that_agree_for_want_of_rare_values_are_no_evidence(rng):
    nothing = np.zeros((1200, 0))
    y, x = rng.random((2, 1200, 500)) < np.array([0.1, 0.02])[:, None, None]
    test = CovarianceTest(CovarianceDesign(nothing, nothing, np.arange(1200) // 50), 1.0 * y)
    assert_level(np.exp(test.log_p(-1.0 * x)))


@pytest.mark.parametrize("sizes", [[200] * 4, [600, 200, 100, 50, 50, 5], [2] * 100, [1] * 200], ids=len)
def test_a_slope_that_all_groups_share_is_found(rng, sizes):
    assert np.median(ft.prediction_test(**own_slopes(rng, sizes, np.ones((len(sizes), 20)))).pval) < 0.002


def test_the_search_over_features_does_not_cancel_a_programme_in_few_groups(rng):
    groups = np.arange(600) // 100
    state = rng.normal(size=(600, 1))
    y = state * rng.normal(0.5, 0.15, (6, 200))[groups] + rng.normal(size=(600, 200))
    result = ft.prediction_test(0.5 * state + rng.normal(size=(600, 300)), y, groups=groups, n_splits=1)
    assert (result.pval < 3 * result.split_pvals[:, 0]).all()


@pytest.mark.parametrize("count", [3, 8])
def test_the_interval_covers_the_ratio_in_new_groups(rng, count):
    groups = np.arange(100 * count) // 100
    nothing = np.zeros((len(groups), 0))
    null = rng.normal(size=(len(groups), 1000))
    errors = null * np.sqrt(rng.uniform(0.2, 0.8, (count, 1000)))[groups]
    ratio, error = mse_ratio(null, errors, CovarianceDesign(nothing, nothing, groups))
    assert 0.9 < (np.abs(np.log(ratio / 0.5)) < 1.96 * error / ratio).mean() < 0.98


@pytest.mark.parametrize(
    ("count", "n_folds", "message"), [(3, 2, "3 groups.*needs 4.*alone"), (8, 4, "needs 10.*Lower n_folds")]
)
def test_too_few_groups_are_refused(rng, count, n_folds, message):
    with pytest.raises(ValueError, match=message):
        ft.prediction_test(**with_sizes([50] * count)(rng, 1), n_folds=n_folds)


def test_a_response_with_too_few_groups_says_so(rng):
    data = own_slopes(rng, [50] * 4, np.ones((4, 3)))
    data["y"][:100, 1] = np.nan
    data["y"][:, 2] = data["groups"] % 2
    result = ft.prediction_test(**data)
    assert result.status.tolist() == ["tested", "too few donors", "too few donors"]
    assert np.isnan([result.pval[1:], result.r2[1:]]).all()


@pytest.mark.parametrize("is_imputed", [False, True])
def test_a_cell_type_in_two_donors_says_so(is_imputed):
    cite = ft.datasets.simulated_cite(n_cells=400, n_genes=50, n_proteins=4, n_types=2)
    obs = cite["rna"].obs
    donor = np.arange(len(obs)) % np.where(obs["cell_type"] == "type0", 2, 4)
    obs["donor"] = pd.Categorical(donor.astype(str))
    imputed = cite["prot"].to_df() if is_imputed else None
    ft.tl.protein_predictability(cite, groupby="cell_type", split_by="donor", imputed=imputed)
    table = ft.get.results(cite)
    is_rare = table["group"] == "type0"
    assert table["status"].tolist() == np.where(is_rare, "too few donors", "tested").tolist()
    assert table["pval"].isna().equals(is_rare)
