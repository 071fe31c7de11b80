"""Each way of conditioning, and each statistic, beside the steps that it stands for."""

import numpy as np
import pytest
from scipy import stats
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

import foretest as ft
from foretest._prediction.conditioning import (
    CovarianceDesign,
    CovarianceTest,
    NuisanceProjection,
    NuisanceRegression,
    nuisance_terms,
)
from foretest._prediction.fitting import Fit, Trainer, beyond_curves, curve_features
from foretest._prediction.scoring import HeldOutTest, mse_ratio
from foretest._prediction.settings import Predictors, Settings
from foretest._prediction.stage import Stage, _part_due_to_x, run_stage
from foretest.learners._additive import Additive, Interacting
from foretest.learners._estimators import LeastSquares

TRAIN = np.arange(150)
TEST = np.arange(150, 300)
NOTHING = np.zeros((300, 0))
FOREST = ft.learners.Forest(n_trees=5)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def stage_log_p(data, y, settings):
    return run_stage(data, y, np.arange(y.shape[1]), Stage(TRAIN, TEST, 1), settings)[0].statistics[0][0]


def basis(z):
    terms = nuisance_terms(z, TRAIN, 150)
    return NuisanceRegression(terms[TRAIN], terms[TEST]).basis


def learned(learner, x, y, z):
    """Train on what the terms in `z` leave of `y`, and return the model."""
    terms = basis(z)
    return learner.train(x[TRAIN], y[TRAIN] - terms @ (terms.T @ y[TRAIN]), terms, 1)


@pytest.mark.parametrize("width", [2, 20])
@pytest.mark.parametrize("learner", [Additive(), LeastSquares(), Interacting()], ids=lambda each: each.name)
def test_the_steps_of_conditioning(rng, learner, width):
    covariates = rng.normal(size=(300, 1))
    given = rng.normal(size=(300, width))
    z = np.hstack([covariates, given])
    x = z[:, -2:] ** 2 + rng.normal(size=(300, 2))
    y = covariates**2 + 2 * z[:, -1:] ** 2 + z[:, -2:-1] + np.sin(x[:, :1]) + rng.normal(size=(300, 3))
    design = CovarianceDesign(z, nuisance_terms(z, TRAIN, 150)[TEST], None)
    if learner.sees_given:
        removed = z if learner.partials_out or width == 20 else covariates
        own = [learned(learner, given, y, removed)(given[TEST])]
        features = np.hstack([x, given])
        model = learned(learner, features, y, removed)
        terms = NuisanceProjection(nuisance_terms(z, TRAIN, 150))
        left = x if width == 2 else beyond_curves(x, curve_features(z, 150), terms, 1)
        fit = Fit(model, model(features[TEST]), None, None)
        signal = _part_due_to_x(fit, features[TEST], design.overall.residuals(left[TEST]), 1)
    else:
        own = []
        signal = learned(Additive(has_curves=width == 2), x, y, z)(x[TEST])
    if width == 20:
        curves = np.hstack([z, np.square(z - z.mean(0))])
        own.append(learned(Additive(), curves, y, z)(curves[TEST]))
        signal = signal - Additive().train(curves[TEST], signal, design.overall.with_constant, 1)(
            curves[TEST]
        )
    found = stage_log_p(Predictors([x], given, covariates), y, Settings(learner))
    np.testing.assert_allclose(found, CovarianceTest(design, y[TEST], own).log_p(signal), rtol=1e-4)


def test_sparse_conditions_keep_their_squares(rng):
    z = rng.poisson(0.2, (100, 30))
    np.testing.assert_array_equal(curve_features(z, 100).toarray(), np.hstack([z, z**2]))


def test_the_signal_is_what_the_given_features_cannot_supply(rng):
    z, noise = rng.normal(size=(2, 2000, 1))
    features = np.hstack([z + 0.1 * noise, z])

    def model(rows):
        return np.column_stack([rows[:, 0], np.sin(3 * rows[:, 1]), rows[:, 1] + 1e-9 * rows[:, 0]])

    fit = Fit(model, model(features), None, None)
    signal = _part_due_to_x(fit, features, NuisanceProjection(z).residuals(features[:, :1]), 0)
    assert np.corrcoef(signal[:, 0], noise[:, 0])[0, 1] > 0.9
    assert not signal[:, 1:].any()


def test_a_linear_null_is_regressed_out_of_the_prediction(rng):
    x = rng.normal(size=(300, 2))
    y = x[:, :1] + 0.3 * x[:, 1:] ** 2 + rng.normal(size=(300, 3))
    found = stage_log_p(Predictors([x], NOTHING, NOTHING), y, Settings(FOREST, null_learner=LeastSquares()))
    signal = FOREST.train(x[TRAIN], y[TRAIN], basis(NOTHING), 1)(x[TEST])
    np.testing.assert_allclose(
        found, CovarianceTest(CovarianceDesign(NOTHING, x[TEST], None), y[TEST]).log_p(signal)
    )


def test_hubers_loss_takes_two_steps_from_the_median(rng, monkeypatch):
    monkeypatch.setattr("foretest._prediction.conditioning._RIDGES", np.array([0.1]))
    x = rng.normal(size=(150, 1))
    y = x + rng.standard_cauchy((150, 2))
    y[:100, 1] = 0
    typical = [stats.median_abs_deviation(y[:, 0]), np.median(np.abs(y[100:, 1]))]
    threshold = 1.345 * 1.4826 * np.array(typical)
    expected = np.median(y, axis=0)
    for _ in range(2):
        expected = (
            LinearRegression().fit(x, expected + np.clip(y - expected, -threshold, threshold)).predict(x)
        )
    trainer = Trainer(y, NuisanceRegression(x[:, :0], x[:, :0]), 0, is_huber=True)
    np.testing.assert_allclose(trainer.fit(LeastSquares(), x, x).predictions, expected)
    by_terms = Trainer(y, NuisanceRegression(x, x), 0, is_huber=True)
    np.testing.assert_allclose(by_terms.fit(None, x, x).predictions, expected, atol=0.005)


@pytest.mark.parametrize("learner", [None, Additive(), LeastSquares()], ids=str)
def test_a_prediction_includes_the_nuisance_terms(rng, learner):
    x, z = rng.normal(size=(2, 150, 1))
    trainer = Trainer(5 + 2 * z, NuisanceRegression(z, z), 0, is_huber=False)
    np.testing.assert_allclose(trainer.fit(learner, x, x).predictions, 5 + 2 * z, atol=0.01)


@pytest.mark.parametrize("learner", [None, Additive(), LeastSquares(), FOREST], ids=str)
def test_a_sparse_covariate_does_not_carry_predictions_out_of_range(rng, learner):
    x, z, y = rng.normal(size=(3, 30, 2))
    z[:, 1] = np.arange(30) < 2
    z[:2, 0] = [2, 3]
    y[:2] = [[-3, 3], [3, -3]]
    terms = np.column_stack([z, z[:, 0] * z[:, 1]])
    # A held-out row that has the sparse column, at an ordinary value of the other.
    nuisance = NuisanceRegression(terms, np.vstack([[0, 1, 0], terms[1:]]))
    bounded, free = (
        Trainer(y, nuisance, 0, is_huber=False, is_bounded=each).fit(learner, x, x).predictions
        for each in (True, False)
    )
    assert np.abs(free).max() > 5
    np.testing.assert_array_equal(bounded, np.clip(free, y.min(0), y.max(0)))


def test_a_stage_keeps_its_predictions_in_range(rng):
    x = rng.normal(size=(300, 1))
    x[-1] = 50
    settings = Settings(LeastSquares(), wants_predictions=True)
    (result,) = run_stage(Predictors([x], NOTHING, NOTHING), x, np.arange(1), Stage(TRAIN, TEST, 1), settings)
    assert result.predictions[0].max() == pytest.approx(x[TRAIN].max())


def test_r2_is_bounded_where_z_fits_the_only_nonzero_held_out_value(rng):
    x, z = rng.normal(size=(2, 40, 1))
    z[0] = 20
    y = np.arange(40) < 2
    results = [ft.prediction_test(x, y, z, learner="linear", n_splits=1, rng=seed) for seed in range(12)]
    assert min(result.r2[0] for result in results) == min(result.r2_low[0] for result in results) == -1


def test_only_learners_are_spared_the_outliers_of_a_symmetric_response(rng):
    y = np.column_stack([rng.standard_cauchy(400), rng.lognormal(size=400), rng.random(400) < 0.1])
    nothing = y[:, :0]
    trainer = Trainer(y, NuisanceRegression(nothing, nothing), 0, is_huber=False, clips_outliers=True)
    np.testing.assert_allclose(trainer.fit(None, nothing, nothing).predictions[0], y.mean(0))
    seen = trainer.fit(LeastSquares(), np.eye(400), np.eye(400)).predictions
    assert 3 < np.abs(seen[:, 0]).max() < 5
    np.testing.assert_allclose(seen[:, 1:], y[:, 1:], atol=1e-8)


def fixed(predictions):
    return Fit(None, predictions, None, None)


def held_out(y, null, groups=None, threshold=None, **options):
    nothing = y[:, :0]
    design = CovarianceDesign(nothing, nothing, groups)
    return HeldOutTest(y, fixed(null + 0 * y), [], design, Settings(FOREST, **options), threshold, 0)


@pytest.mark.parametrize("statistic", ["t", "paired_t", "rank_sum"])
def test_smaller_losses_need_a_signal_that_goes_with_the_response(rng, statistic):
    y, noise = rng.normal(size=(2, 2000, 1))
    test = held_out(y, null=3, statistic=statistic)
    assert test.log_p(fixed(0.01 * noise), noise) > np.log(0.01)
    assert test.log_p(fixed(y), y) < -100
    assert test.log_p(fixed(5 + y), y) > np.log(0.5)


def test_permutations_bound_the_p_value(rng):
    y = rng.normal(size=(200, 1))
    test = held_out(y, null=0, statistic="t", n_permutations=19)
    assert np.exp(test.log_p(fixed(y), y)) == pytest.approx(1 / 20)


def test_the_rank_sum_needs_a_change_of_the_mean_only_under_skew(rng):
    side = rng.choice([-1.0, 1.0], (4000, 1))
    skewed = np.where(side > 0, 5, 1) * (rng.exponential(size=(4000, 1)) - 1)
    medians = np.where(side > 0, 5, 1) * (np.log(2) - 1)
    assert held_out(skewed, null=0, statistic="rank_sum").log_p(fixed(medians), medians) > np.log(0.01)
    compared = held_out(skewed, null=0, statistic="rank_sum", null_learner=FOREST)
    assert compared.log_p(fixed(medians), medians) > np.log(0.01)
    heavy = side + rng.standard_cauchy((4000, 1))
    heavy[0] = -1e6 * side[0]
    assert held_out(heavy, null=0, statistic="rank_sum").log_p(fixed(side), side) < -20


def test_two_learners_are_compared_by_their_groups_mean_losses(rng):
    y, null, predictions = rng.normal(size=(3, 120, 1))
    test = held_out(y, null, np.arange(120) // 10, statistic="paired_t", null_learner=FOREST)
    losses = [np.square(y - each).reshape(12, 10).mean(1) for each in (null, predictions)]
    expected = stats.ttest_rel(*losses, alternative="greater").pvalue
    assert np.exp(test.log_p(fixed(predictions), None)) == pytest.approx(expected)


@pytest.mark.parametrize("statistic", ["t", "rank_sum"])
def test_the_paired_t_guards_the_normal_tail_over_few_groups(rng, statistic):
    y, null, predictions = rng.normal(size=(3, 30, 200))
    own, paired = (
        held_out(y, null, np.arange(30) // 10, statistic=each, null_learner=FOREST).log_p(
            fixed(predictions), None
        )
        for each in (statistic, "paired_t")
    )
    assert (own >= paired).all()


def test_hubers_loss_tests_clipped_errors(rng):
    y, signal = rng.standard_cauchy((2, 200, 1))
    test = held_out(y, null=1, threshold=np.array([2.0]), loss="huber")
    assert test.log_p(None, signal) == CovarianceTest(test.design, np.clip(y - 1, -2, 2)).log_p(signal)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("squared", [0.0625, 0.5625, 1]),
        ("huber", [0.0625, 0.5, 0.75]),
        ("cross_entropy", -np.log([0.75, 0.25, 0.001])),
        ("hinge", [0.5, 1.5, 2]),
    ],
)
def test_losses(loss, expected):
    test = held_out(np.array([[1.0], [0], [1]]), 0, threshold=0.5 if loss == "huber" else None, loss=loss)
    np.testing.assert_allclose(test.loss(np.array([[0.75], [0.75], [0]])).ravel(), expected)


def test_copies_within_groups_do_not_narrow_the_interval(rng):
    errors = rng.normal(size=(2, 300, 1))
    alone = mse_ratio(*errors, CovarianceDesign(NOTHING, NOTHING, None))
    nothing = np.zeros((1800, 0))
    copies = CovarianceDesign(nothing, nothing, np.arange(1800) // 6)
    copied = mse_ratio(*np.repeat(errors, 6, axis=1), copies)
    np.testing.assert_allclose(copied, alone, rtol=0.02)


def test_a_pipeline_that_needs_more_columns_than_are_given_gets_one_warning(rng, caplog):
    x, z, noise = rng.normal(size=(3, 200, 2))
    y = noise + x * [1, 0]
    y[:10, 0] = np.nan
    result = ft.prediction_test(x, y, z, learner=make_pipeline(PCA(4), LinearRegression()), n_splits=2)
    assert result.pval[0] < 1e-6 < 0.01 < result.pval[1]
    (message,) = caplog.messages
    assert "Pipeline cannot be fitted to the 2 given columns" in message
    assert "n_components=4" in message


def test_an_estimator_that_fits_nothing_is_not_replaced(rng, caplog):
    x, y, z = rng.normal(size=(3, 100, 2))
    with pytest.raises(ValueError, match=r"failed for all.*n_components=5"):
        ft.prediction_test(x, y, z, learner=make_pipeline(PCA(5), LinearRegression()), n_splits=1)
    assert not caplog.messages


class RefusesLargeValuesInOneColumn(LinearRegression):
    def fit(self, x, y):
        if x.shape[1] == 1 and np.abs(y).max() > 50:
            raise ValueError("too large")
        return super().fit(x, y)


def test_any_other_error_of_the_null_model_marks_its_response(rng, caplog):
    x, z, noise = rng.normal(size=(3, 200, 1))
    result = ft.prediction_test(x, noise * [1, 100], z, learner=RefusesLargeValuesInOneColumn(), n_splits=1)
    assert result.status.tolist() == ["tested", "learner failed"]
    (message,) = caplog.messages
    assert "ValueError: too large" in message
