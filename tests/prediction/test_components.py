"""The test of principal components on all observations, and how the default compares with textbook tests."""

import numpy as np
import pytest
from scipy import sparse, stats

import foretest as ft
from foretest._prediction.components import components
from foretest._prediction.settings import Predictors
from foretest._prediction.unsplit import unsplit_log_p
from foretest._stats import kernel_test
from foretest.learners._additive import Additive, AdditiveTerms, Shapes


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def expression(rng, n_cells):
    """Return log counts of three cell types, of which the last is rare, and each cell's type."""
    kind = rng.choice(3, n_cells, p=[0.55, 0.3, 0.15])
    means = rng.lognormal(-1, 1, 300) * np.exp(rng.normal(0, 1.5, (3, 300)) * (rng.random(300) < 0.2))
    return np.log1p(rng.poisson(means[kind])).astype(np.float32), kind


def test_even_weights_give_the_f_test():
    explained = np.array([0.05, 0.2, 0.4, 0.8])
    expected = stats.beta.logsf(explained, 5 / 2, 45 / 2)
    np.testing.assert_allclose(kernel_test._pooled(explained, np.ones(5), 50), expected, atol=0.03)


def test_falling_weights_agree_with_simulation(rng):
    weights = 1 / (1 + np.arange(12) ** 2 / 9)
    squares = np.square(rng.normal(size=(200_000, 30)))
    q = np.quantile(squares[:, :12] @ weights / squares.sum(1), [0.3, 0.95, 0.999])
    np.testing.assert_allclose(np.exp(kernel_test._pooled(q, weights, 30)), [0.7, 0.05, 0.001], rtol=0.15)


def test_the_guard_agrees_with_flipping_signs(rng):
    scaled = np.linalg.qr(rng.normal(size=(50, 6)))[0] / np.arange(1, 7) ** 0.5
    residuals = rng.exponential(size=(50, 1))
    flipped = np.square(scaled.T @ (residuals * rng.choice([-1, 1], (50, 100_000)))).sum(0)
    variances = np.tile(np.square(residuals), 2)
    sandwich = kernel_test._sandwich(scaled, variances)
    log_p = kernel_test._sign_flipped(np.quantile(flipped, [0.8, 0.97]), scaled, sandwich, variances)
    np.testing.assert_allclose(np.exp(log_p), [0.2, 0.03], rtol=0.2)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_components_of_expression_are_those_of_weighted_genes_and_scaled_cells(rng, container):
    x = expression(rng, 100)[0]
    terms = AdditiveTerms(container(x), np.full((100, 1), 0.1))
    line = Shapes(x)(x)[0]
    weighted = (line - line.mean(0)) * terms.gain[0] * terms.gene_weights
    weighted /= np.linalg.norm(weighted, axis=1, keepdims=True)
    expected = np.linalg.svd(weighted - weighted.mean(0))[0][:, :2]
    found = components(terms, rng)
    assert found.kind == "expression"
    np.testing.assert_allclose(np.abs((found.directions[:, :2] * expected).sum(0)), 1, atol=1e-3)


@pytest.mark.parametrize("are_antibodies", [False, True])
@pytest.mark.parametrize("noise", ["normal", "wider in a rare type", "skewed", "rare detections"])
def test_the_level_in_few_cells(rng, noise, are_antibodies):
    pvalues = []
    for _ in range(8):
        x, kind = expression(rng, 80)
        y = {
            "normal": rng.normal(size=(80, 500)),
            "wider in a rare type": rng.normal(size=(80, 500)) * np.where(kind == 2, 3, 1)[:, None],
            "skewed": rng.lognormal(size=(80, 500)),
            "rare detections": 1.0 * (rng.random((80, 500)).argsort(0) < 4),
        }[noise]
        data = Predictors([x], x[:, :0], x[:, :0])
        pvalues.append(np.exp(unsplit_log_p(data, y, 0, are_antibodies)[0][0, :, :2]))
    for column in np.vstack(pvalues).T:
        for alpha in (0.05, 0.002):
            assert (column <= alpha).sum() <= stats.binom.ppf(0.999, len(column), 1.15 * alpha)
        assert (column <= 0.25).mean() > 0.05


def test_a_cell_type_is_found_in_few_cells_about_as_often_as_by_five_components(rng):
    x, kind = expression(rng, 60)
    y = (kind == 1)[:, None] + rng.normal(size=(60, 300))
    y -= y.mean(0)
    explained = np.square(np.linalg.svd(x - x.mean(0))[0][:, :5].T @ y).sum(0) / np.square(y).sum(0)
    textbook = np.mean(stats.beta.sf(explained, 5 / 2, 54 / 2) < 0.05)
    assert np.mean(ft.prediction_test(x, y, n_splits=1).pval < 0.05) > 0.85 * textbook > 0.5


def test_an_antibody_that_is_raised_in_a_minority_is_favoured(rng):
    x, kind = expression(rng, 80)
    y = 1.5 * (kind == 2)[:, None] + rng.normal(size=(80, 1))
    data = Predictors([x], x[:, :0], x[:, :0])
    plain, weighted = (
        np.exp(unsplit_log_p(data, np.hstack([y, -y]), 0, flag)[0][0, :, 0]) for flag in (0, 1)
    )
    assert weighted[0] < plain[0] == pytest.approx(plain[1])
    assert np.mean(plain / weighted) == pytest.approx(1)


@pytest.mark.parametrize("width", [1, 10, 30])
def test_a_dense_line_is_found_nearly_as_often_as_by_the_f_test(rng, width):
    x = rng.normal(size=(200, width))
    y = x.sum(1, keepdims=True) * np.sqrt((5 + 4 * width**0.5) / 200 / width) + rng.normal(size=(200, 400))
    y -= y.mean(0)
    explained = np.square(np.linalg.qr(x - x.mean(0))[0].T @ y).sum(0) / np.square(y).sum(0)
    textbook = np.mean(stats.beta.sf(explained, width / 2, (199 - width) / 2) < 0.05)
    assert np.mean(ft.prediction_test(x, y, n_splits=2).pval < 0.05) > 0.85 * textbook > 0.5


@pytest.mark.parametrize("n_cells", [100, 200])
def test_the_interval_covers_the_accuracy_of_a_model_trained_on_half(rng, n_cells):
    x, kind = expression(rng, 3000)
    y = stats.zscore(kind == 1)[:, None] * np.sqrt(0.3 / 0.7) + rng.normal(size=(len(x), 40))
    accuracies, intervals = [], []
    for rows in rng.permutation(1500)[: 7 * n_cells].reshape(7, -1):
        result = ft.prediction_test(x[rows], y[rows])
        intervals.append([result.r2_low, result.r2_high])
        half = rows[::2]
        predict = Additive().train(x[half], y[half], np.full((len(half), 1), len(half) ** -0.5), 0)
        accuracies.append(1 - (y[1500:] - predict(x[1500:])).var(0) / y[1500:].var(0))
    low, high = np.swapaxes(intervals, 0, 1)
    assert np.mean((low <= np.mean(accuracies)) & (np.mean(accuracies) <= high)) > 0.92
    assert np.mean(high - low) < 0.6
