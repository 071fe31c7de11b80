"""How the p-values of folds, splits, classes and single features are combined."""

import numpy as np
import pytest
from scipy import stats

import foretest as ft
from foretest._prediction import run, unsplit
from foretest._prediction.conditioning import CovarianceTest
from foretest._prediction.fitting import beyond_curves, curve_features
from foretest._prediction.scoring import design_on_all
from foretest._prediction.settings import Predictors
from foretest._prediction.stage import StageResult
from foretest._prediction.unsplit import unsplit_log_p
from foretest.learners._additive import AdditiveTerms, Shapes


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def cauchy(pvalues, weights=None):
    return stats.cauchy.sf(np.average(stats.cauchy.isf(np.minimum(pvalues, 0.99)), weights=weights))


def with_stage_pvalues(monkeypatch, pvalues, **options):
    """Run the test as if its stages gave these p-values."""
    remaining = iter(pvalues)

    def run_stage(data, y, responses, stage, settings):
        return [StageResult(responses, [np.array([[np.log(next(remaining))], [1], [0]])])]

    monkeypatch.setattr(run, "run_stage", run_stage)
    return ft.prediction_test(np.arange(60), np.arange(60), learner="linear", n_jobs=1, **options)


def test_folds_add_their_z_scores_and_splits_go_by_cauchys_rule(monkeypatch):
    pvalues = np.array([[0.3, 0.01], [0.04, 0.6]])
    result = with_stage_pvalues(monkeypatch, pvalues.ravel(), n_splits=2, n_folds=3)
    each = [stats.combine_pvalues(folds, "stouffer", weights=[1, 2]).pvalue for folds in pvalues]
    np.testing.assert_allclose(result.split_pvals[0], each)
    assert result.pval[0] == pytest.approx(cauchy(each))


def test_a_fold_with_no_evidence_does_not_cancel_the_others(monkeypatch):
    assert with_stage_pvalues(monkeypatch, [1, 1e-40], n_splits=1, n_folds=3).pval[0] < 1e-15


def test_classes_go_by_cauchys_rule(rng):
    x, noise = rng.normal(size=(2, 150))
    codes = np.digitize(0.3 * x + noise, [-0.5, 0.5])
    each = ft.prediction_test(x, np.eye(3)[codes], n_splits=1).pval
    assert ft.prediction_test(x, np.array(list("abc"))[codes], n_splits=1).pval[0] == pytest.approx(
        cauchy(each)
    )


def single_feature_log_p(data, y, seed):
    return unsplit_log_p(data, y, seed)[0][..., 2]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.4, 0.7, 1.3, 0.6]),
        ({"loss": "huber"}, [0, 0, 0, 1]),
        ({"learner": "linear"}, [0, 0, 0, 1]),
        ({"statistic": "t"}, [0, 0, 0, 1]),
        ({"null_learner": "linear"}, [0, 0, 0, 1]),
    ],
)
def test_the_weights_of_the_tests_on_all_observations(rng, options, weights):
    x = rng.normal(size=(100, 3))
    y = 0.3 * x[:, :1] + rng.normal(size=(100, 1))
    result = ft.prediction_test(x, y, n_splits=1, **options)
    others = np.exp(unsplit_log_p(Predictors([x], x[:, :0], x[:, :0]), y, 0)[0]).ravel()
    assert result.pval[0] == pytest.approx(cauchy([*others, result.split_pvals.item()], weights), rel=1e-3)


@pytest.mark.parametrize("width", [2, 30])
def test_single_features_agree_with_a_test_of_every_term(rng, width):
    z = rng.normal(size=(300, width))
    x = z[:, -2:] ** 2 + rng.normal(size=(300, 2))
    effects = np.column_stack([0.3 * x[:, 0], -0.3 * x[:, 1], np.exp(-np.square(x[:, 0] - 1))])
    y = 2 * z[:, -1:] ** 2 + effects + rng.normal(size=(300, 3))
    data = Predictors([x], z, z[:, :0])
    design = design_on_all(data)
    curves = curve_features(z, 300)
    assert (curves is None) == (width == 2)
    test = CovarianceTest(
        design, y, [] if curves is None else [y - beyond_curves(y, curves, design.overall, 0)]
    )
    bounds = []
    shares = AdditiveTerms(x, design.overall.with_constant, has_curves=curves is None).shares
    for share, shape in zip(shares, Shapes(x)(x), strict=False):
        for term in np.hstack([shape, -shape]).T:
            terms = np.tile(term[:, None], 3)
            terms = terms if curves is None else beyond_curves(terms, curves, test.overall, 0)
            bounds.append(np.exp(test.log_p(terms)) * 2 * x.shape[1] / share)
    expected = -np.expm1(-np.min(bounds, axis=0))
    np.testing.assert_allclose(single_feature_log_p(data, y, 0)[0], np.log(expected), rtol=1e-3)


def test_candidates_are_chosen_with_their_prior_shares(rng, monkeypatch):
    x, y = rng.normal(size=(2, 300, 20))
    data = Predictors([x], x[:, :0], x[:, :0])
    of_three = single_feature_log_p(data, y, 0)
    monkeypatch.setattr(unsplit, "_CANDIDATES", 1)
    assert np.isclose(single_feature_log_p(data, y, 0), of_three).mean() > 0.7
