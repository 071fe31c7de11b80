import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from foretest._stats.bases import curve_basis, embedding_terms, membership
from foretest._stats.comparisons import covariance_z, is_skewed, two_sample_z
from foretest._stats.groups import mean_slope_z
from foretest._stats.linalg import orthonormal_columns, orthonormalising
from foretest._stats.multiple_testing import (
    adaptive_combination,
    cauchy_combination,
    fisher_combination,
    qvalues,
)
from foretest._stats.tails import chi2_log_tail, skewed_log_tail

pvalue_lists = st.lists(st.floats(1e-12, 0.99), min_size=1, max_size=30).map(np.array)


@pytest.mark.parametrize("df", [1, 2, 6, 500])
@pytest.mark.parametrize("noncentrality", [1e-9, 2, 100])
def test_tail_is_close_to_scipy(df, noncentrality):
    exact = np.array([0.9, 0.5, 0.05, 1e-3, 1e-8, 1e-30])
    x = stats.ncx2.isf(exact, df, noncentrality)
    ratio = np.exp(chi2_log_tail(x, df, noncentrality)) / exact
    assert 0.96 < ratio.min() <= ratio.max() < 1.17


def test_tail_stays_ordered_through_the_mean_and_past_underflow():
    log_p = chi2_log_tail(np.array([0, 2.99, 3, 3.01, 1e4, 1e8]), 3)
    assert np.isfinite(log_p).all()
    assert (np.diff(log_p) < 0).all()


@given(pvalue_lists)
def test_cauchy_matches_its_formula(p):
    expected = stats.cauchy.sf(np.mean(1 / np.tan(np.pi * p)))
    assert np.exp(cauchy_combination(np.log(p))) == pytest.approx(expected, rel=1e-6)


def test_cauchy_keeps_tiny_pvalues_beside_one_and_nan():
    assert cauchy_combination(np.array([-5000.0, 0, np.nan])) == pytest.approx(-5000 + np.log(2))
    assert np.exp(cauchy_combination(np.log([1e-8, 1]))) == pytest.approx(2e-8, rel=1e-3)


def test_fisher_matches_scipy_and_skips_nan():
    p = np.array([[0.01, 0.2, 0.5], [0.03, np.nan, np.nan], [np.nan] * 3])
    expected = [stats.combine_pvalues(p[0]).pvalue, 0.03, np.nan]
    np.testing.assert_allclose(np.exp(fisher_combination(np.log(p))), expected, rtol=0.02)


def test_adaptive_weights_gain_power_and_keep_the_level():
    log_p = np.log(np.random.default_rng(0).random((20_000, 8)))
    log_p[:2000, 0] *= 6
    adaptive = adaptive_combination(log_p, np.arange(20_000) % 2 == 0) < np.log(0.01)
    assert adaptive[:2000].mean() > 1.25 * (cauchy_combination(log_p[:2000]) < np.log(0.01)).mean()
    assert 0.007 < adaptive[2000:].mean() < 0.012


def test_adaptive_weights_wait_for_signal_in_the_other_half():
    log_p = np.log(np.random.default_rng(0).random((200, 3)))
    halves = np.arange(200) % 2 == 0
    log_p[halves, 0] *= 10
    prior = np.array([1.0, 2, 3])
    adaptive, fixed = adaptive_combination(log_p, halves, prior), cauchy_combination(log_p, prior)
    np.testing.assert_array_equal(adaptive[halves], fixed[halves])
    assert np.abs(adaptive - fixed)[~halves].mean() > 0.1


@pytest.mark.parametrize(("rows", "weight"), [(1, 0.25), (2000, 0.025)])
def test_a_test_that_has_seen_nothing_keeps_some_weight(rows, weight):
    log_p = np.vstack([[np.log(0.5), -40], np.tile([-40, np.log(0.5)], (rows, 1))])
    combined = adaptive_combination(log_p, np.arange(rows + 1) == 0)
    assert np.exp(-40 - combined[0]) == pytest.approx(weight, rel=0.1)


@given(pvalue_lists, st.sampled_from(["bh", "by"]))
def test_qvalues_match_scipy_and_leave_nan_out(p, correction):
    expected = stats.false_discovery_control(p, method=correction)
    np.testing.assert_allclose(qvalues(np.r_[np.nan, p], correction), np.r_[np.nan, expected])


def test_storey_spends_the_share_of_signals():
    p = np.r_[np.full(500, 1e-4), np.linspace(0.001, 1, 500)]
    assert qvalues(p, "storey")[505] == pytest.approx(qvalues(p)[505] / 2, rel=0.02)
    assert (qvalues(p, "storey") >= p).all()


def test_the_skewed_tail_is_a_standardised_chi_square():
    x = stats.chi2.isf([0.05, 1e-6], 10)
    assert np.exp(skewed_log_tail((x - 10) / np.sqrt(20), 10)) == pytest.approx([0.05, 1e-6], rel=0.01)


def test_the_covariance_test_against_a_slow_twin():
    rng = np.random.default_rng(0)
    predictions = rng.standard_t(3, (40, 60))
    noise = rng.normal(size=(40, 60)) * np.abs(predictions) ** rng.uniform(-0.5, 1, 60)
    residuals = rng.random(60) * predictions + noise
    leverage = rng.uniform(0, 0.3, 40)
    candidates = []
    for r, f in zip(residuals.T, predictions.T, strict=True):
        variances = [np.sum((f * e) ** 2 / (1 - leverage)) for e in (r - f * (r @ f) / (f @ f), r)]
        correlation = r @ f / np.sqrt((r @ r) * (f @ f))
        t = abs(correlation) * np.sqrt(37 / (1 - correlation**2))
        sandwiches = abs(r @ f) / np.sqrt([variances[0], 0.8 * variances[1]])
        candidates.append([*sandwiches, stats.norm.isf(stats.t.sf(t, 37))])
    expected = np.sign((residuals * predictions).sum(0)) * np.min(candidates, axis=1)
    np.testing.assert_allclose(covariance_z(residuals, predictions, 38, leverage), expected, rtol=2e-3)
    assert set(np.argmin(candidates, axis=1)) == {0, 1, 2}


@pytest.mark.parametrize("count", [3, 12])
def test_the_mean_slope_has_students_t_less_an_allowance_for_skew(count):
    slopes = np.random.default_rng(0).normal(size=(count, 40)) + np.linspace(-1, 4, 40)
    t = stats.ttest_1samp(slopes, 0).statistic
    left_skew = (20 - count * stats.skew(slopes)) / (10 + count)
    widening = np.clip(1 + left_skew * np.maximum(t, 0) / (3 * np.sqrt(count)), 1, 2)
    # A group whose predictions do not vary is left out.
    squares = np.vstack([np.full((count, 40), 7.0), np.zeros(40)])
    z = mean_slope_z(np.vstack([7 * slopes, np.zeros(40)]), squares, np.ones(40))
    np.testing.assert_allclose(stats.norm.sf(z), stats.t.sf(t / widening, count - 1))


def test_tiny_groups_add_no_degrees_of_freedom():
    slopes = np.random.default_rng(0).normal(1, 1, (20, 10))
    squares = np.where(np.arange(20) < 3, 1e3, 1e-6)[:, None]
    alone = mean_slope_z(slopes[:3] * squares[:3], squares[:3], 1.0)
    np.testing.assert_allclose(mean_slope_z(slopes * squares, squares, 1.0), alone, atol=1e-3)


def test_a_permutation_pvalue_is_neither_0_nor_1():
    losses = np.tile([0.0, 1], (30, 1))
    z = two_sample_z(1 - losses, losses, 99, np.random.default_rng(0))
    assert stats.norm.sf(z) == pytest.approx([0.01, 0.999])


@pytest.mark.parametrize("count", [30, 2000])
def test_skew_is_told_from_heavy_tails(count):
    values = np.random.default_rng(0).normal(size=(count, 100))
    assert is_skewed(np.exp(1.5 * values)).mean() > 0.8
    assert is_skewed(np.sinh(values)).mean() < 0.1


def test_bases_span_what_they_should():
    x = np.linspace(-1, 1, 200)
    for basis in (curve_basis(x), embedding_terms(x[:, None])):
        assert np.linalg.lstsq(np.column_stack([basis, np.ones(200)]), x**2, rcond=None)[
            1
        ] < 0.01 * 200 * np.var(x**2)
    assert membership(np.array(["b", "a", "b"])).toarray().tolist() == [[0, 1, 0], [1, 0, 1]]


def test_orthonormal_columns_drop_what_is_below_the_cutoff():
    columns = np.random.default_rng(0).normal(size=(50, 3)) * [1, 1e-2, 1e-5]
    basis = orthonormal_columns(columns)
    np.testing.assert_allclose(basis.T @ basis, np.eye(2), atol=1e-6)
    np.testing.assert_allclose(basis @ (basis.T @ columns), columns, atol=1e-4)
    assert orthonormalising(columns.T @ columns, relative=1e-12)[0].shape == (3, 3)
    assert orthonormalising(columns.T @ columns, absolute=1)[0].shape == (3, 1)
