"""Few cases and few donors: power near the textbook tests', and the far tail."""

import numpy as np
import pytest
from scipy import special, stats

import foretest as ft
from foretest._prediction.conditioning import CovarianceDesign, CovarianceTest, nuisance_terms
from foretest._stats.multiple_testing import qvalues


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def pvalues(y, f, z=None):
    z = np.zeros((len(y), 0)) if z is None else z
    design = CovarianceDesign(z, nuisance_terms(z, slice(None), len(z)), None)
    return np.exp(CovarianceTest(design, 1.0 * y).log_p(1.0 * f))


@pytest.mark.parametrize("width", [1, 10])
@pytest.mark.parametrize(
    ("units", "cases", "apart", "label_is_y", "power"),
    [(200, 5, 3, True, 0.9), (200, 5, 3, False, 0.5), (8, 4, 5, True, 0.8), (8, 4, 5, False, 0.7)],
)
def test_a_label_that_a_t_test_finds(rng, units, cases, apart, label_is_y, power, width):
    rows = np.arange(200) % units
    label = (np.arange(units) < cases)[rows]
    found = []
    for _ in range(20):
        values = rng.normal(size=(units, width))[rows] + 0.2 * rng.normal(size=(200, width))
        values[:, 0] += apart * label
        x, y = (values, label) if label_is_y else (np.column_stack([label, values[:, 1:]]), values[:, 0])
        found.append(ft.prediction_test(x, y, groups=rows if units < 200 else None, n_splits=1).pval[0])
    assert np.mean(np.array(found) < 0.005 * width) >= power


def test_a_label_among_the_features_gets_welchs_test(rng):
    label = np.arange(40) < 6
    y = rng.normal(size=(40, 50)) * np.where(label, 3, 1)[:, None] + 8 * label[:, None]
    welch = stats.ttest_ind(y[label], y[~label], equal_var=False, alternative="greater")
    even_dof = (1 / 6 + 1 / 34) ** 2 / (1 / 36 / 5 + 1 / 34**2 / 33)
    expected = stats.t.sf(welch.statistic, np.minimum(welch.df, even_dof))
    np.testing.assert_allclose(pvalues(y, np.tile(label[:, None], 50)), expected, rtol=1e-6)


@pytest.mark.parametrize("shared", [2, 3, 5])
def test_two_labels_get_the_tail_of_independent_draws(shared):
    f = np.arange(300) < 10
    y = np.roll(np.arange(300) < 12, 10 - shared)
    inside, outside = np.mgrid[:11, :291]
    chances = stats.binom.pmf(inside, 10, 0.04) * stats.binom.pmf(outside, 290, 0.04)
    exact = chances[29 * inside - outside >= 29 * shared - (12 - shared)].sum()
    assert 1 < pvalues(y[:, None], f[:, None]).item() / exact < 10


@pytest.mark.parametrize("share_filled", [0.05, 1])
@pytest.mark.parametrize("slope", [0, 1.5])
def test_the_far_tail_with_rare_cases_and_skewed_predictions(rng, slope, share_filled):
    z = rng.normal(size=(150, 1))
    y = rng.random((150, 10_000)) < special.expit(slope * z - 3.5)
    f = np.exp(slope * z / 2 + rng.normal(size=y.shape)) * (rng.random(y.shape) < share_filled)
    found = pvalues(y, f, z if slope else None)
    for alpha in (0.05, 0.001):
        assert (found <= alpha).sum() <= stats.binom.ppf(0.999, len(found), alpha)


def test_no_discovery_among_thousands_of_sparse_genes(rng):
    x = np.log1p(rng.poisson(rng.lognormal(-3, 1, 2000), (200, 2000)) * rng.lognormal(0, 0.3, (200, 1)))
    found = ft.prediction_test(x, rng.random((200, 300)) < 0.04, n_splits=1).pval
    assert (found <= 0.05).mean() < 0.05
    assert np.nanmin(qvalues(found)) > 0.05
