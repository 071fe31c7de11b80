import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR

import foretest as ft
from foretest._stats.comparisons import paired_z, ranks, two_sample_z
from support import Picky

FOREST = ft.learners.Forest(n_trees=30)


@pytest.fixture
def x():
    return np.random.default_rng(0).normal(size=(300, 4))


@pytest.fixture
def noise():
    return np.random.default_rng(1).normal(size=(300, 3))


class Spy:
    """No scikit-learn estimator, only `fit` and `predict`."""

    calls = None

    def fit(self, x, y):
        self.trained = set(x[:, 0])

    def predict(self, x):
        Spy.calls.append((self.trained, set(x[:, 0])))
        return x[:, -1]


@pytest.mark.parametrize(
    "learner",
    [
        "auto",
        "additive",
        "forest",
        "xgboost",
        "linear",
        "lasso",
        make_pipeline(StandardScaler(), SVR()),
        MLPRegressor(hidden_layer_sizes=(8,), solver="lbfgs", tol=0.1),
    ],
    ids=lambda each: str(each)[:8],
)
def test_each_learner_finds_the_signal_and_only_that(x, noise, learner):
    result = ft.prediction_test(x, noise[:, :2] + x[:, :1] * [1, 0], learner=learner, n_splits=3)
    assert result.pval[0] < 1e-6 < 0.01 < result.pval[1]
    assert result.r2_low[0] < result.r2[0] < result.r2_high[0]
    assert 0.2 < result.r2[0] < 0.6
    assert result.split_pvals.shape == (2, 3)
    np.testing.assert_allclose(result.neglog10p, -np.log10(result.pval))
    scores = stats.norm.isf(result.split_pvals)
    np.testing.assert_allclose(
        [result.statistic, result.split_spread], [scores.mean(1), scores.std(1)], atol=1e-6
    )


@pytest.mark.parametrize("statistic", ["covariance", "paired_t", "t", "rank_sum"])
def test_each_statistic_finds_what_x_adds(x, noise, statistic):
    y = x[:, 0] + np.sin(2 * x[:, 1]) * 2 + 0.5 * noise[:, 0]
    assert ft.prediction_test(x[:, 1], y, x[:, 0], learner=FOREST, statistic=statistic).pval[0] < 1e-3


def test_the_default_finds_interactions_also_with_given(x, noise):
    y = x[:, 0] * x[:, 1] + noise[:, 0]
    assert ft.prediction_test(x, y).pval[0] < 1e-4
    assert ft.prediction_test(x[:, 0], y, x[:, 1]).pval[0] < 1e-4


def test_the_default_finds_one_weak_feature_among_many():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 500))
    assert (ft.prediction_test(x, 0.25 * x[:, :60] + rng.normal(size=(500, 60))).pval < 0.01).mean() > 0.7


@pytest.mark.parametrize(
    "options", [{"loss": "huber"}, {"loss": "huber", "learner": "linear", "statistic": "rank_sum"}]
)
def test_heavy_tails_need_a_robust_choice(options):
    sample = ft.simulate.heavy_tailed(n_features=5, n_responses=30, signal=0.4)
    robust, plain = (
        ft.prediction_test(*sample, **each).pval
        for each in (options, {"learner": "linear", "statistic": "t"})
    )
    assert (robust < 0.05).mean() > 0.8 > 0.3 > (plain < 0.05).mean()


def test_the_rank_sum_finds_a_line_under_cauchy_noise():
    sample = ft.simulate.heavy_tailed(n_features=20, n_responses=32, signal=0.75)
    result = ft.prediction_test(*sample, learner="xgboost", statistic="rank_sum", n_splits=3)
    assert (result.pval < 0.05).mean() > 0.85


@pytest.mark.parametrize(
    ("learner", "loss"),
    [
        ("auto", None),
        ("forest", "hinge"),
        ("xgboost", None),
        ("linear", None),
        ("linear", "hinge"),
        ("lasso", None),
        ("lasso", "hinge"),
        (SVC(), "hinge"),
        (LogisticRegression(), None),
    ],
    ids=str,
)
def test_labels_with_two_and_three_classes(x, noise, learner, loss):
    latent = 3 * x[:, 0] + noise[:, 0]
    y = pd.DataFrame(
        {
            "two": np.where(latent > 0, "yes", "no"),
            "three": pd.cut(latent, [-99, -1, 1, 99]),
            "none": np.resize(list("abc"), 300),
        }
    )
    table = ft.prediction_test(x, y, learner=learner, loss=loss, statistic="paired_t", n_splits=2).to_frame()
    assert (table["pval"] < 1e-3).to_dict() == {"two": True, "three": True, "none": False}


def test_a_forest_beats_a_line_where_the_mean_bends(x, noise):
    y = np.column_stack([x[:, 0] ** 2, x[:, 0]]) + 0.5 * noise[:, :2]
    for null_learner in ("linear", LinearRegression()):
        result = ft.prediction_test(x[:, :2], y, x[:, 2], learner=FOREST, null_learner=null_learner)
        assert result.pval[0] < 1e-3 < result.pval[1]
        assert result.r2[0] > 0.3 > 0 > result.r2[1]


def test_blocks_are_tested_in_sequence(x, noise):
    copy = x[:, :1] + 0.3 * noise[:, 1:2]
    result = ft.prediction_test([x[:, :1], copy, x[:, 1:3]], x[:, 0] + x[:, 1] + noise[:, 0], importance=True)
    assert (result.pval < 0.01).tolist() == [[True], [False], [True]]
    assert result.to_frame()["block"].tolist() == [0, 1, 2]
    assert list(result.importance.columns) == ["x[0].x0", "x[1].x0", "x[2].x0", "x[2].x1"]


def test_importance_is_the_rise_of_the_error():
    x, noise = np.random.default_rng(0).normal(size=(2, 10_000, 4))
    table = pd.DataFrame(x, columns=list("abcd"))
    result = ft.prediction_test(
        table, x @ [2, 1, 0, 0] + noise[:, 0], learner="linear", importance=True, n_splits=20
    )
    # Shuffling adds twice the feature's share of the variance.
    np.testing.assert_allclose(result.importance.iloc[0], [800, 200, 0, 0], rtol=0.06, atol=1)
    assert [label.get_text() for label in ft.pl.importance(result, n_features=2).get_yticklabels()] == [
        "a",
        "b",
    ]


def test_the_interval_covers_the_true_r2():
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(60):
        x = rng.normal(size=(400, 1))
        result = ft.prediction_test(x, x + rng.normal(size=(400, 1)), learner="linear", n_splits=1)
        covered.append(result.r2_low[0] < 0.5 < result.r2_high[0])
    assert 0.85 < np.mean(covered) < 1


@pytest.mark.parametrize("n_folds", [2, 4])
def test_no_observation_or_group_is_on_both_sides(noise, n_folds):
    groups = np.arange(300) // 25
    Spy.calls = []
    ft.prediction_test(
        np.column_stack([groups, noise[:, 1]]),
        noise[:, 0],
        learner=Spy(),
        groups=groups,
        n_folds=n_folds,
        n_splits=3,
    )
    assert len(Spy.calls) == 3 * (n_folds - 1)
    assert not any(train & test for train, test in Spy.calls)
    assert max(len(train) for train, _ in Spy.calls) == {2: 4, 4: 9}[n_folds]


def test_groups_leave_the_power_within_and_between_them(x, noise):
    assert ft.prediction_test(x, x[:, 0] + noise[:, 0], groups=np.arange(300) % 30).pval[0] < 1e-6
    pairs = np.repeat(x[:150], 2, axis=0)
    assert ft.prediction_test(pairs, pairs[:, 0] + noise[:, 0], groups=np.arange(300) // 2).pval[0] < 1e-6


def test_folds_find_more_in_a_small_sample():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 8))
    y = 0.55 * x[:, :1] + rng.normal(size=(80, 400))
    halves, folds = (
        ft.prediction_test(x, y, learner="linear", n_splits=2, n_folds=count).pval for count in (2, 5)
    )
    assert (folds < 0.05).mean() > (halves < 0.05).mean()


@pytest.mark.parametrize("learner", ["auto", "additive", "forest", "xgboost"])
def test_one_result_for_each_container_and_number_of_threads(noise, learner):
    x = np.random.default_rng(0).poisson(0.2, (300, 15))
    y = noise + 0.5 * x[:, :3]
    expected = ft.prediction_test(x, y, learner=learner, n_splits=2).neglog10p
    for form in (sparse.csc_matrix(x), sparse.csr_array(x.astype(np.float32)), pd.DataFrame(x), x.tolist()):
        np.testing.assert_array_equal(
            ft.prediction_test(form, y, learner=learner, n_splits=2, n_jobs=1).neglog10p, expected
        )


@pytest.mark.parametrize("learner", ["auto", "additive", "forest", "xgboost", "linear", "lasso"])
def test_units_change_nothing(x, noise, learner):
    y = noise[:, 0] + 0.4 * x[:, 0]
    plain, moved = (
        ft.prediction_test(*data, learner=learner, n_splits=1).neglog10p
        for data in ((x, y), (1e4 * x + 1e5, 1e-9 * y + 1e-6))
    )
    np.testing.assert_allclose(moved, plain, rtol=0.02)


def test_gaps_and_constants_affect_only_their_response(x, noise):
    y = noise + x[:, :1]
    y[:40, 1], y[:, 2] = np.nan, 7
    result = ft.prediction_test(x, np.column_stack([y, np.r_[noise[:8, 0], np.full(292, np.nan)]]))
    assert result.status.tolist() == ["tested", "tested", "constant", "too few observations"]
    assert result.n_observations.tolist() == [300, 260, 300, 8]
    assert result.neglog10p[1] == pytest.approx(ft.prediction_test(x[40:], y[40:, 1]).neglog10p[0])
    assert np.isnan(result.pval[2:]).all()


@pytest.mark.parametrize("learner", ["auto", "additive", "forest", "linear"])
def test_no_hit_from_rounding(x, learner):
    assert ft.prediction_test(np.ones((300, 2)), x, learner=learner).pval.min() > 0.4
    assert ft.prediction_test(x[:, :2], 3 * x[:, 0] - 1, x[:, :2], learner=learner).pval[0] > 0.4


def test_a_learner_that_raises_for_one_response(x, noise, caplog):
    y = np.tile(noise + x[:, :1], 3) * [1, 100, *[1] * 7]
    alone, spread = (ft.prediction_test(x, y, learner=Picky(), n_jobs=n_jobs) for n_jobs in (1, 2))
    assert alone.status.tolist() == ["tested", "learner failed", *["tested"] * 7]
    np.testing.assert_allclose(spread.neglog10p, alone.neglog10p)
    assert np.isnan(alone.pval).sum() == 1
    assert ["RuntimeError: too large" in record.message for record in caplog.records] == [True, True]
    with pytest.raises(ValueError, match=r"failed for all.*too large"):
        ft.prediction_test(x, y[:, 1], learner=Picky())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.zeros(10)}, "numbers of rows"),
        ({"x": np.full((300, 2), np.nan)}, "x has NaN"),
        ({"y": np.r_[np.inf, np.ones(299)]}, "y is infinite"),
        ({"x": np.arange(15.0), "y": np.arange(15.0)}, "needs 10"),
        ({"given": np.eye(300)[:, :80]}, "80 columns"),
        ({"groups": np.zeros(300)}, "1 groups"),
        ({"learner": "forrest"}, "unknown"),
        ({"learner": SVC()}, "too many for classes"),
        ({"learner": SVC(), "loss": "squared"}, "is a classifier"),
        ({"learner": SVC(), "y": np.arange(300) % 2, "given": np.tri(300, 20).cumsum(0)}, "nine for each"),
        ({"statistic": "f"}, "unknown"),
        ({"n_permutations": 99}, "even noise"),
        ({"n_splits": 0}, "at least 1"),
        ({"n_splits": 10**6}, "more than 1000"),
        ({"x": pd.Series(range(300)), "y": pd.Series(range(300))[::-1]}, "different orders"),
    ],
)
def test_refusals(x, noise, change, message):
    with pytest.raises(ValueError, match=message):
        ft.prediction_test(**{"x": x, "y": noise[:, 0]} | change)


def test_the_comparisons_agree_with_scipy(noise):
    first, second, rng = noise[:, :1] ** 2, 0.7 * noise[:, 1:2] ** 2, np.random.default_rng(0)
    assert stats.norm.sf(paired_z(first, second)) == pytest.approx(
        stats.ttest_rel(first, second, alternative="greater").pvalue
    )
    by_rank = np.split(ranks(np.vstack([first, second]).round(1)), 2)
    expected = stats.mannwhitneyu(first.round(1), second.round(1), False, "greater").pvalue
    assert stats.norm.sf(two_sample_z(*by_rank, None, rng)) == pytest.approx(expected)
    assert two_sample_z(*by_rank, 20_000, rng) == pytest.approx(stats.norm.isf(expected), abs=0.15)
    assert stats.norm.sf(two_sample_z(first + 99, second, 99, rng)) == pytest.approx(0.01)
