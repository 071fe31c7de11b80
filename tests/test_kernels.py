"""Each fast kernel against a slow, obvious version."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

from foretest._threads import threads
from foretest._transpose import by_gene
from foretest.spatial.autocorrelation import AutocorrelationTest
from foretest.spatial.components import expression_components, pearson_counts
from foretest.spatial.held_out import HeldOutFit
from foretest.spatial.kernel_moments import bias_weights
from foretest.spatial.lanes import LANES, by_lane, in_lanes, new_stack
from foretest.spatial.niches import NicheTest
from foretest.spatial.products import weighted_sums
from foretest.spatial.residuals import fill_values, score_gain
from foretest.spatial.scales import REACH
from foretest.spatial.slide import SlideData, prepare_slide
from tissues import draw, null_means, wave

SPOTS, GENES = 700, 2 * LANES
ALL = in_lanes(np.arange(GENES))


@pytest.fixture
def pool():
    with threads(2) as running:
        yield running


@pytest.fixture(params=["2D", "3D", "stacked"])
def data(request):
    rng = np.random.default_rng(0)
    xy = rng.random((SPOTS, 3 if request.param == "3D" else 2))
    if request.param == "stacked":
        xy = xy[np.arange(SPOTS) // 14]
    counts = draw(rng, null_means(rng, xy, GENES, (0.3, 5)) * np.exp(wave(xy, 4) * rng.normal(size=GENES)))
    return SlideData("", sparse.csr_array(counts), xy, np.zeros(SPOTS, int), np.zeros((SPOTS, 0)), "auto")


def stack_of(slide, *, residuals=True):
    stack = new_stack(len(ALL), len(slide.rows))
    fill_values(slide.values, ALL, stack)
    if residuals:
        slide.to_residuals(stack, ALL)
    return stack, by_lane(stack).T.astype(float)


def dense_kernel(scale):
    centres = scale.bins.centres.T[scale.bins.of_spot]
    distance = cdist(centres, centres) / scale.width
    return np.exp(-(distance**2) / 2) * (distance < REACH) - np.eye(len(centres))


def test_transpose(pool):
    matrix = sparse.random_array((600, 2500), density=0.01, format="csr", dtype=np.float32, random_state=0)
    rows = np.random.default_rng(0).permutation(600)[:550]
    values, totals = by_gene(matrix, rows, pool)
    np.testing.assert_array_equal(values.toarray(), matrix.toarray()[rows])
    np.testing.assert_allclose(totals, matrix.toarray()[rows].sum(1), rtol=1e-5)
    assert values.has_sorted_indices


def test_scales_hold_every_close_pair(data, pool):
    slide = prepare_slide(data, pool)
    values = np.random.default_rng(0).random((len(slide.rows), 2))
    for scale in slide.scales:
        np.testing.assert_allclose(scale.neighbour_sums(values), dense_kernel(scale) @ values, 1e-5, 1e-5)


def test_residuals(data, pool):
    slide = prepare_slide(replace(data, levels=np.arange(SPOTS) % 3), pool)
    counts, level = data.values.toarray()[slide.rows], slide.design.level
    size = slide.design.class_size_factor[slide.design.spot_class][:, None]
    same = (level[:, None] == level).astype(float)
    mean = size * (same @ counts) / (same @ size)
    dispersion = np.maximum(((counts - mean) ** 2 - mean).sum(0) / (mean**2).sum(0), 0)
    weight = 1 / (1 + dispersion * mean)
    expected = weight * (counts - size * (same @ (weight * counts)) / (same @ (weight * size)))
    np.testing.assert_allclose(stack_of(slide)[1] / score_gain(slide.fit, ALL).ravel(), expected, atol=1e-4)


def test_residuals_are_orthogonal_to_levels_and_covariates(data, pool):
    covariates = np.column_stack([data.coordinates[:, :2], 1 - data.coordinates[:, :2].sum(1)])
    slide = prepare_slide(replace(data, levels=np.arange(SPOTS) % 3, covariates=covariates), pool)
    terms = np.column_stack([covariates[slide.rows], np.eye(3)[slide.design.level]])
    residuals = stack_of(slide)[1]
    assert slide.design.basis.shape[1] == 2
    assert residuals.std(0).min() > 0.3
    np.testing.assert_allclose(terms.T @ residuals, 0, atol=2e-3)


def test_statistic_and_variance(data, pool):
    slide = prepare_slide(data, pool)
    stack, r = stack_of(slide)
    test = AutocorrelationTest(slide.scales, slide.design, pool)
    found = test.judge(by_lane(test.sums(stack, test.workspace())))
    share = slide.design.noise / len(r)
    for scale, z in zip(slide.scales, (found.moran / found.moran_error).T, strict=True):
        kernel = dense_kernel(scale) + np.eye(len(r))
        offset = kernel @ share - share @ kernel @ share / 2
        centred = kernel - offset - offset[:, None]
        np.fill_diagonal(centred, 0)
        expected = (r * (centred @ r)).sum(0) / np.sqrt(2 * (r**2 * (centred**2 @ r**2)).sum(0))
        np.testing.assert_allclose(z, expected, rtol=0.02, atol=0.02)


def test_bias_weights_give_the_mean_under_the_null(data, pool):
    levels = (20 * data.coordinates[:, 0]).astype(int)
    slide = prepare_slide(replace(data, levels=levels, covariates=data.coordinates[:, 1:2]), pool)
    noise = slide.design.noise.astype(float)
    terms = np.column_stack([np.eye(slide.design.n_levels)[slide.design.level], slide.design.basis])
    weighted = noise[:, None] * terms
    covariance = np.diag(noise) - weighted @ np.linalg.solve(terms.T @ weighted, weighted.T)
    for scale in slide.scales:
        expected = (dense_kernel(scale) * covariance).sum()
        assert bias_weights(scale, slide.design) @ np.diag(covariance) == pytest.approx(expected, rel=1e-3)


def test_held_out_r2(data, pool):
    slide = prepare_slide(data, pool)
    stack, r = stack_of(slide)
    for scale in slide.scales:
        kernel = dense_kernel(scale)
        predicted = kernel @ r / (kernel.sum(1, keepdims=True) + 0.1)
        expected = np.maximum((r * predicted).sum(0), 0) ** 2 / (r**2).sum(0) / (predicted**2).sum(0)
        np.testing.assert_allclose(HeldOutFit(scale).r2(stack).ravel(), expected, atol=1e-4)


def test_niche_evalues(data, pool):
    flat = draw(np.random.default_rng(1), np.ones((SPOTS, GENES)))
    slide = prepare_slide(replace(data, values=sparse.csr_array(flat)), pool)
    stack, counts = stack_of(slide, residuals=False)
    test = NicheTest(slide.scales, slide.geometry.dimensions, slide.design, slide.fit)
    mean = np.outer(slide.design.class_size_factor[slide.design.spot_class], slide.fit.rate[:, 0])
    factors = (1 + slide.fit.bet * counts) / (1 + slide.fit.bet * mean)
    scale = next(scale for scale in slide.scales if not scale.bins.are_spots)
    radius = np.sqrt(32 / np.pi) if slide.geometry.dimensions == 2 else np.cbrt(24 / np.pi)
    inside = cdist(scale.bins.centres.T, scale.bins.centres.T[scale.bins.of_spot]) < radius
    expected = np.exp(inside @ np.log(factors / factors.mean(0))).mean(0)
    np.testing.assert_allclose(test.evalues(stack, ALL, test.workspace()).ravel(), expected, 1e-3, 1e-20)


def test_weighted_sums():
    rng = np.random.default_rng(0)
    stack, features = rng.random((2, 333, LANES), np.float32), rng.random((5, 333), np.float32)
    expected = [features @ stack, np.array([features[0] * features[4], features[2]]) @ stack**2]
    found = weighted_sums(stack, features, 5, np.array([[0, 4], [2, -1]]))
    np.testing.assert_allclose(found, np.concatenate(expected, axis=1), rtol=1e-5)


@pytest.mark.parametrize("spots", [800, 45_000])
def test_components_match_the_svd(spots, pool):
    rng = np.random.default_rng(0)
    state = rng.normal(size=spots)
    counts = sparse.csr_array(draw(rng, 3 * np.exp(np.outer(state, rng.normal(0, 0.3, 60)))))
    data = SlideData("", counts, rng.random((spots, 2)), np.zeros(spots, int), np.zeros((spots, 0)), "auto")
    slide = prepare_slide(data, pool)
    parts = [
        pearson_counts(slide.values, np.arange(first, 60, 2), slide.design, slide.fit) for first in (0, 1)
    ]
    first = expression_components(parts, slide.design, rng)[:, 0]
    size = slide.design.class_size_factor[slide.design.spot_class][:, None]
    mean, deviation = size * slide.fit.rate[:, 0], np.sqrt(slide.fit.noise_ratio)
    pearson = np.minimum((slide.values.toarray() - mean) / np.sqrt(mean), 6 * deviation) / np.sqrt(deviation)
    expected = np.linalg.svd(pearson, full_matrices=False)[0][:, 0] / np.sqrt(size[:, 0])
    assert abs(np.corrcoef(first, expected)[0, 1]) > 0.995
