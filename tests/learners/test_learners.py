import numpy as np
import pytest
import xgboost
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LassoCV, LinearRegression
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor

from foretest.learners import Forest, XGBoost
from foretest.learners._additive import Additive
from foretest.learners._estimators import Estimator, LeastSquares
from foretest.learners._presets import as_learner


def fitted(learner, x, y, seed=0):
    return learner.train(x, y, np.full((len(y), 1), len(y) ** -0.5), seed)


@given(st.integers(0, 10**6), st.sampled_from([7, 64, 65, 300, 5000]), st.integers(1, 4), st.integers(1, 9))
def test_a_tree_fits_as_scikit_learns_does(seed, size, width, node_size):
    rng = np.random.default_rng(seed)
    x, y = rng.integers(0, 40, (size, width)).astype(float), rng.normal(size=(size, 2))
    ours = fitted(Forest(n_trees=1, max_features=width, node_size=node_size, bootstrap=False), x, y)(x)
    for column in range(2):
        theirs = DecisionTreeRegressor(min_samples_split=node_size + 1).fit(x, y[:, column]).predict(x)
        np.testing.assert_allclose(ours[:, column], theirs, atol=1e-5)


def test_the_forest_predicts_as_scikit_learns_does():
    rng = np.random.default_rng(0)
    x = rng.random((600, 3))
    y = np.sin(6 * x[:, :1]) + x[:, 1:2] + 0.5 * rng.normal(size=(600, 1))
    ours = fitted(Forest(n_trees=400), x[:300], y[:300])(x[300:])[:, 0]
    model = RandomForestRegressor(400, max_features=1, min_samples_split=5, random_state=0)
    theirs = model.fit(x[:300], y[:300, 0]).predict(x[300:])
    assert np.std(ours - theirs) < 0.08 * np.std(theirs)


def test_the_forest_keeps_small_differences_on_large_offsets():
    x, y = np.random.default_rng(0).random((2, 100, 2))
    np.testing.assert_allclose(
        fitted(Forest(), x + 1e8, y + 1e8)(x + 1e8) - 1e8, fitted(Forest(), x, y)(x), atol=0.02
    )


@pytest.mark.parametrize(
    "learner", [Forest(n_trees=10), XGBoost(n_estimators=5), Additive(), LeastSquares()], ids=repr
)
def test_a_response_does_not_depend_on_its_block(learner):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(150, 6))
    y = x[:, :3] + rng.normal(size=(150, 3))
    np.testing.assert_allclose(fitted(learner, x, y[:, 2:])(x), fitted(learner, x, y)(x)[:, 2:], atol=1e-4)


def test_xgboost_grows_the_trees_of_its_own_regressor():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 8)).astype(np.float32)
    y = 5 + 3 * np.abs(x[:, :1]) + rng.normal(size=(300, 1))
    theirs = xgboost.XGBRegressor(**vars(XGBoost())).fit(x, y).predict(x)
    np.testing.assert_allclose(fitted(XGBoost(), x, y)(x)[:, 0], theirs, atol=1e-3)


def test_xgboost_reads_zeros_alike_in_fit_and_prediction():
    x = sparse.csr_array(np.random.default_rng(0).poisson(0.2, (2500, 5)), dtype=np.float32)
    y = 3.0 * (x[:, [0]].toarray() > 0) + 1
    np.testing.assert_allclose(fitted(XGBoost(), x, y)(x[:50]), y[:50], atol=0.1)


def test_least_squares_ignores_redundant_columns():
    x, y = np.random.default_rng(0).normal(size=(2, 50, 3))
    wide = np.column_stack([x, x.sum(1), np.ones(50)])
    np.testing.assert_allclose(fitted(LeastSquares(), wide, y)(wide), LinearRegression().fit(x, y).predict(x))


def test_least_squares_does_not_depend_on_units():
    x, y = np.random.default_rng(0).normal(size=(2, 50, 3))
    rescaled = x * [1e-9, 1, 1e9]
    np.testing.assert_allclose(fitted(LeastSquares(), rescaled, y)(rescaled), fitted(LeastSquares(), x, y)(x))


def test_xgboost_does_not_depend_on_the_unit_or_origin_of_a_response():
    x = np.random.default_rng(0).normal(size=(200, 2))
    learner = XGBoost(n_estimators=5)
    np.testing.assert_allclose(
        1e6 * (fitted(learner, x, 100 + 1e-6 * x)(x) - 100), fitted(learner, x, x)(x), atol=1e-3
    )


def test_xgboost_fits_labels_as_its_own_classifier_does():
    x, noise = np.random.default_rng(0).normal(size=(2, 300, 3)).astype(np.float32)
    y = 1.0 * (x + noise > 0)[:, :1]
    model = xgboost.XGBClassifier(**vars(XGBoost()), base_score=y.mean(), n_jobs=1)
    np.testing.assert_allclose(fitted(XGBoost(), x, y)(x), model.fit(x, y).predict_proba(x)[:, 1:], atol=1e-4)


def test_an_estimator_without_a_seed_gets_that_of_the_run():
    x, y = np.random.default_rng(0).normal(size=(2, 50, 1))
    learner = Estimator(RandomForestRegressor(3))
    first, again, other = (fitted(learner, x, y, seed)(x) for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).any()


def test_a_splitter_without_a_seed_gets_it_too():
    x, y = np.random.default_rng(0).normal(size=(2, 50, 6))
    y += 0.5 * x
    splitter = KFold(3, shuffle=True)
    learner = Estimator(make_pipeline(LassoCV(cv=splitter)))
    first, again, other = (fitted(learner, x, y, seed)(x) for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).any()
    assert splitter.random_state is None


def test_a_classifier_may_list_its_mixin_last():
    class MixinLast(BaseEstimator, ClassifierMixin):
        pass

    assert Estimator(MixinLast()).is_classifier
    assert not Estimator(BaseEstimator()).is_classifier


@pytest.mark.parametrize(
    ("name", "loss"),
    [("lasso", "squared"), ("lasso", "cross_entropy"), ("linear", "cross_entropy"), ("linear", "hinge")],
)
def test_linear_presets_find_a_feature_whatever_its_unit(name, loss):
    x = np.random.default_rng(0).normal(size=(200, 4))
    y = 1.0 * (x[:, :1] > 0)
    x[:, 0] *= 1e-6
    predictions = fitted(as_learner("learner", name, width=4, loss=loss), x, y)(x)
    assert np.mean((predictions > 0.5) == y) > 0.9
    if loss == "cross_entropy":
        assert ((predictions >= 0) & (predictions <= 1)).all()
        assert len(np.unique(predictions)) > 2
