"""The nuisance terms, and the covariance test beside a slow and obvious version."""

import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import Ridge

from foretest._prediction.conditioning import (
    CovarianceDesign,
    CovarianceTest,
    NuisanceRegression,
    nuisance_terms,
    terms_suffice,
)
from foretest._stats.groups import mean_slope_z

ALL = slice(None)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def hat(*columns):
    design = np.column_stack(columns)
    return design @ np.linalg.pinv(design, 1e-10)


def unexplained(values, terms):
    return np.var(values - hat(np.ones(len(terms)), terms) @ values) / np.var(values)


def wave_in_rank(values, frequency):
    return np.cos(frequency * np.pi * (stats.rankdata(values) - 1) / (len(values) - 1))


def test_the_terms_hold_curves_in_each_column_and_their_products(rng):
    z = rng.normal(size=(400, 3))
    terms = nuisance_terms(z, ALL, 400)
    for column in z.T:
        assert unexplained(column**2 + column**3, terms) < 1e-12
        assert unexplained(wave_in_rank(column, 7), terms) < 0.02
    assert unexplained(z[:, 0] * z[:, 2], terms) < 1e-12


def test_tied_values_share_their_mean_rank():
    z = np.repeat([0.0, 1, 2], [200, 400, 200])[:, None]
    np.testing.assert_allclose(nuisance_terms(z, ALL, 800)[300, 1], 0, atol=1e-12)


def test_unrelated_columns_get_their_own_curves_first_and_related_ones_their_components(rng):
    unrelated = rng.normal(size=(400, 30))
    assert unexplained(unrelated[:, -1] ** 2, nuisance_terms(unrelated, ALL, 400)) < 1e-12
    related = stats.zscore(unrelated + rng.normal(size=(400, 1)))
    terms = nuisance_terms(related, ALL, 400)
    assert unexplained(related[:, -1] ** 2, terms) > 0.1
    assert unexplained(wave_in_rank(np.linalg.svd(related, False)[0][:, 0], 2), terms) < 0.005


@pytest.mark.parametrize(
    ("columns", "n_rows", "n_terms", "suffice"),
    [
        (1, 27, 6, True),
        (1, 10**5, 19, True),
        (4, 165, 42, False),
        (4, 168, 46, True),
        (10, 150, 50, False),
        (40, 120, 55, False),
    ],
)
def test_the_number_of_terms(rng, columns, n_rows, n_terms, suffice):
    z = rng.normal(size=(200, columns))
    assert nuisance_terms(z, ALL, n_rows).shape[1] == n_terms
    assert terms_suffice(z, n_rows) == suffice


def test_indicators_get_no_curves(rng):
    assert nuisance_terms(rng.integers(2, size=(200, 5)), ALL, 200).shape[1] == 5


def test_held_out_rows_do_not_shape_the_terms(rng):
    z = rng.normal(size=(200, 3))
    moved = np.vstack([z[:100], 5 * z[100:] + 1])
    train = np.arange(100)
    np.testing.assert_array_equal(
        nuisance_terms(z, train, 100)[train], nuisance_terms(moved, train, 100)[train]
    )


def test_the_null_model_is_the_ridge_that_validates_best_and_does_not_extrapolate(rng):
    train = rng.normal(size=(50, 3)) * [1, 1, 0.02]
    test = 3 * rng.normal(size=(20, 3))
    y = rng.normal(size=(50, 3)) + train[:, :1] * [0, 0.4, 5]

    def score(penalty, response):
        hat = Ridge(penalty).fit(train, np.eye(50)).predict(train)
        return np.square(response - hat @ response).sum() / (50 - np.trace(hat)) ** 2

    best = [min(np.logspace(-1, 6, 15), key=lambda penalty: score(penalty, column)) for column in y.T]
    assert len(set(best)) == 3
    expected = Ridge(np.array(best)).fit(train, y).predict(np.clip(test, train.min(0), train.max(0)))
    np.testing.assert_allclose(NuisanceRegression(train, test).predicted(y), expected)


def slow_z(e, g, dof, leverage):
    """The weaker of an HC2 sandwich for the slope of e on g, and the test of their correlation."""
    slope = e @ g / (g @ g)
    at_slope = np.sum(((e - slope * g) * g) ** 2 / (1 - leverage))
    at_zero = np.sum((e * g) ** 2 / (1 - leverage))
    sandwich = abs(e @ g) / np.sqrt(max(at_slope, 0.8 * at_zero))
    correlation = np.sqrt(-(dof - 1.5) * np.log(1 - np.corrcoef(e, g)[0, 1] ** 2))
    return np.sign(slope) * min(sandwich, correlation)


def slow_pvalue(y, f, terms, own, groups):
    ones = np.ones(len(y))
    fit = stats.zscore(hat(ones, terms) @ y)
    own = np.column_stack([own, fit**2, np.tanh(fit), np.tanh(3 * fit), np.exp(-(fit**2))])
    means = ones[:, None] if groups is None else np.eye(groups.max() + 1)[groups]
    own_slopes = [means[:, [group]] * terms for group in range(means.shape[1])]
    left = np.eye(len(y)) - hat(means, *own_slopes, own)
    within = slow_z(left @ y, left @ f, np.trace(left), np.diag(hat(means, terms)))
    if groups is None:
        return stats.norm.sf(within)
    e, g = left @ y, left @ f
    damping = 20 * np.mean(g**2)
    by_groups = mean_slope_z(means.T @ (e * g)[:, None], means.T @ g[:, None] ** 2, damping).item()
    within = stats.norm.sf(min(within, by_groups))

    # Only the first term is constant within groups. The others are taken beyond it.
    left = np.eye(len(y)) - hat(ones, terms, own)
    average = means.T / means.sum(0)[:, None]
    on_first = hat(average @ ones, average @ terms[:, 0])
    leverage = np.diag(on_first + average @ (hat(ones, terms) - hat(ones, terms[:, 0])) @ means)
    e, g = (average @ left @ values for values in (y, f))
    between = stats.norm.sf(slow_z(e - on_first @ e, g - on_first @ g, np.sum(1 - leverage), leverage))
    return stats.cauchy.sf(stats.cauchy.isf(np.minimum([within, between], 0.99)).mean())


@pytest.mark.parametrize("n_groups", [None, 10])
def test_the_covariance_test_agrees_with_its_definition(rng, n_groups):
    groups = n_groups and np.r_[np.arange(90) % n_groups, rng.integers(3, size=30)]
    z = rng.normal(size=(120, 3))
    if n_groups:
        z[:, 0] = rng.normal(size=n_groups)[groups]
    f, own = rng.normal(size=(2, 120, 12)) + z[:, :1]
    noise = rng.exponential(size=(120, 12)) * np.abs(f) ** np.linspace(0, 1, 12)
    y = z[:, :1] + np.tanh(z.sum(1, keepdims=True)) + own + np.linspace(-0.2, 0.5, 12) * f + noise
    found = CovarianceTest(CovarianceDesign(z, z, groups), y, [own]).log_p(f)
    expected = [slow_pvalue(y[:, one], f[:, one], z, own[:, one], groups) for one in range(12)]
    np.testing.assert_allclose(found, np.log(expected), rtol=1e-6)


@pytest.mark.parametrize(("n_groups", "is_tested"), [(None, False), (4, False), (5, True)])
def test_four_degrees_of_freedom_are_needed(rng, n_groups, is_tested):
    y = rng.normal(size=(n_groups or 4, 1))
    nothing = y[:, :0]
    design = CovarianceDesign(nothing, nothing, n_groups and np.arange(n_groups))
    assert np.isfinite(CovarianceTest(design, y).log_p(y)[0]) == is_tested


@pytest.mark.parametrize(("n_rows", "columns", "dof"), [(43, 2, 36), (42, 2, 39), (43, 1, 41)])
def test_reset_terms_need_two_columns_and_enough_rows(rng, n_rows, columns, dof):
    z = rng.normal(size=(n_rows, columns))
    assert CovarianceTest(CovarianceDesign(z, z, None), z[:, :1] ** 3).overall.dof == dof


def test_rounding_is_no_evidence(rng):
    z = rng.normal(size=(100, 1))
    assert CovarianceTest(CovarianceDesign(z, z, None), 3 * z + 1).log_p(3 * z + 1) == np.log(0.5)
