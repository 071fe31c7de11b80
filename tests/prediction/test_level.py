"""Error rates of `prediction_test`, by seeded simulation."""

import numpy as np
import pytest
from scipy import stats
from sklearn.decomposition import PCA
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline

import foretest as ft

FOREST = ft.learners.Forest(n_trees=15)
LEARNERS = ["auto", "additive", "linear", FOREST]
STATISTICS = ["covariance", "paired_t", "t", "rank_sum"]


def rejections(case, designs=10, responses=40, **options):
    """Bound the rejections from both sides, and return the share of true nulls that are rejected at 0.05."""
    rng = np.random.default_rng(0)
    runs = [
        ft.prediction_test(
            **with_signal(case(rng, responses), options), **{"n_splits": 2, "rng": rng} | options
        ).pval
        for _ in range(designs)
    ]
    pvalues = np.array(runs)[:, :-1].ravel()
    assert not np.isnan(pvalues).any()
    for alpha in (0.05, 0.005):
        assert (pvalues <= alpha).sum() <= stats.binom.ppf(0.999, len(pvalues), alpha)
    # Comparisons of losses, and squared errors under Cauchy noise, are conservative: they may reject no null.
    assert np.median(np.array(runs)[:, -1]) < 0.05
    is_conservative = case is cauchy_noise and options.get("loss") != "huber"
    if options.get("statistic", "covariance") == "covariance" and not is_conservative:
        assert (pvalues <= 0.25).mean() > 0.05
    return (pvalues <= 0.05).mean()


def with_signal(data, options):
    """Add a last response that `x` determines, and that the null model cannot."""
    signal = data["x"][:, 0] - (data["given"][:, 0] if "given" in data else 0)
    if "null_learner" in options:
        signal = signal * data["x"][:, 1]
    return data | {"y": np.column_stack([data["y"], signal > np.median(signal)])}


def skewed_counts(rng, k):
    return {"x": rng.random((200, 3)), "y": rng.negative_binomial(0.4, 0.5, (200, k))}


def skewed_uneven_noise(rng, k):
    x = rng.normal(size=(600, 2))
    return {"x": x, "y": np.where(x[:, :1] > 0, 3, 1) * (rng.exponential(size=(600, k)) - 1)}


def cauchy_noise(rng, k):
    return {"x": rng.normal(size=(200, 5)), "y": rng.standard_cauchy((200, k))}


def noisy_copy(rng, k):
    z = rng.normal(size=(300, 2))
    y = np.sin(2 * z[:, :1]) + z[:, :1] * z[:, 1:] + 0.5 * rng.normal(size=(300, k))
    return {"x": z + 0.3 * rng.normal(size=z.shape), "y": y, "given": z}


def wide_noisy_copy(rng, k):
    z = rng.normal(size=(300, 30))
    y = np.tanh(2 * z) @ rng.normal(0, 0.3, (30, k)) + 0.5 * rng.normal(size=(300, k))
    return {"x": z + 0.3 * rng.normal(size=z.shape), "y": y, "given": z}


def labels(rng, k):
    z = rng.normal(size=(200, 1))
    return {
        "x": z + rng.normal(size=(200, 2)),
        "y": rng.random((200, k)) < 1 / (1 + np.exp(1 - z)),
        "given": z,
    }


@pytest.mark.parametrize("statistic", STATISTICS)
@pytest.mark.parametrize("learner", LEARNERS, ids=str)
@pytest.mark.parametrize("case", [skewed_counts, skewed_uneven_noise, cauchy_noise, noisy_copy])
def test_every_learner_and_statistic(case, learner, statistic):
    rejections(case, designs=6, learner=learner, statistic=statistic)


@pytest.mark.parametrize("learner", LEARNERS, ids=str)
def test_the_default_statistic_does_reject(learner):
    assert rejections(noisy_copy, designs=20, learner=learner) > 0.015


@pytest.mark.parametrize("learner", ["auto", "linear", ft.learners.Forest(n_trees=30)], ids=str)
def test_given_too_wide_for_curves_in_each_column(learner):
    rejections(wide_noisy_copy, learner=learner)


@pytest.mark.parametrize(("learner", "responses"), [("linear", 150), (FOREST, 40)], ids=str)
def test_x_holds_the_curves_of_many_given_columns(learner, responses):
    def case(rng, k):
        z = rng.normal(size=(400, 30))
        curves = np.column_stack([z**2, np.tanh(2 * z)])
        y = curves[:, [20, 55, 56, 57, 58, 59]].sum(1, keepdims=True) + 0.5 * rng.normal(size=(400, k))
        x = np.column_stack([3 * rng.normal(size=400), curves + 0.3 * rng.normal(size=curves.shape)])
        return {"x": x, "y": y, "given": z}

    rejections(case, responses=responses, learner=learner)


@pytest.mark.parametrize("statistic", ["covariance", "rank_sum"])
@pytest.mark.parametrize(
    "learner",
    [
        "lasso",
        ft.learners.XGBoost(n_estimators=10),
        KNeighborsRegressor(),
        make_pipeline(PCA(3), KNeighborsRegressor()),
    ],
    ids=lambda each: str(each)[:7],
)
@pytest.mark.parametrize("case", [skewed_counts, noisy_copy])
def test_learners_of_other_libraries(case, learner, statistic):
    # Two in three lassos predict a constant, so 8% of p-values are below 0.25. It takes 600 to show over 5%.
    designs = 40 if (case, learner, statistic) == (skewed_counts, "lasso", "covariance") else 4
    rejections(case, designs=designs, responses=15, learner=learner, statistic=statistic, n_splits=1)


@pytest.mark.parametrize("statistic", STATISTICS)
@pytest.mark.parametrize(
    ("case", "loss"),
    [(cauchy_noise, "huber"), (noisy_copy, "huber"), (labels, "cross_entropy"), (labels, "hinge")],
)
def test_losses(case, loss, statistic):
    rejections(
        case,
        designs=6,
        learner="auto" if statistic == "covariance" else FOREST,
        loss=loss,
        statistic=statistic,
    )


@pytest.mark.parametrize("statistic", ["t", "rank_sum"])
def test_permutations(statistic):
    rejections(skewed_counts, learner=FOREST, statistic=statistic, n_permutations=199)


@pytest.mark.parametrize("learner", ["additive", FOREST], ids=str)
def test_folds_of_a_small_sample(learner):
    def small(rng, k):
        return {"x": rng.normal(size=(60, 20)), "y": rng.normal(size=(60, k))}

    assert rejections(small, designs=20, learner=learner, n_folds=5) > 0.015


@pytest.mark.parametrize(("donors", "learner"), [(4, "linear"), (40, "auto")])
def test_donors_have_their_own_means(donors, learner):
    def case(rng, k):
        groups = rng.integers(donors, size=400)
        x, y = (rng.normal(size=(donors, width))[groups] + rng.normal(size=(400, width)) for width in (5, k))
        return {"x": x, "y": y, "groups": groups}

    rejections(case, learner=learner)
    ungrouped = case(np.random.default_rng(0), 40) | {"groups": None}
    assert (ft.prediction_test(**ungrouped).pval < 0.05).mean() > 0.5


@pytest.mark.parametrize("statistic", STATISTICS)
@pytest.mark.parametrize("null_learner", ["linear", "additive"])
def test_a_forest_does_not_beat_the_true_line(null_learner, statistic):
    def line(rng, k):
        x = rng.normal(size=(200, 3))
        return {"x": x, "y": x.sum(1, keepdims=True) + rng.exponential(size=(200, k))}

    if (null_learner, statistic) == ("additive", "covariance"):
        with pytest.raises(ValueError, match="Pass statistic='paired_t'"):
            rejections(line, learner=FOREST, null_learner=null_learner, statistic=statistic)
    else:
        rejections(line, designs=6, learner=FOREST, null_learner=null_learner, statistic=statistic)
