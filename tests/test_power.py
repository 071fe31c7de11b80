"""Seeded simulations with planted patterns."""

import numpy as np
import pytest

from tissues import draw, null_means, run, tissue, wave

SPOTS, GENES, PLANTED = 2000, 1000, 100


def planted(log_fold_change, dimensions=2):
    rng = np.random.default_rng(0)
    xy = rng.random((SPOTS, dimensions))
    mean = null_means(rng, xy, GENES, (0.5, 1))
    mean[:, :PLANTED] *= np.exp(log_fold_change(rng, xy))
    return tissue(draw(rng, mean), xy)


def field(length, size):
    def log_fold_change(rng, xy):
        waves = np.cos(xy @ rng.normal(0, 1 / length, (xy.shape[1], 2000)) + rng.uniform(0, 7, 2000))
        return size * waves @ rng.normal(size=(2000, PLANTED)) / np.sqrt(1000)

    return log_fold_change


def niches(rng, xy):
    return 1.4 * (np.linalg.norm(xy[:, None] - rng.uniform(0.1, 0.9, (PLANTED, 2)), axis=2) < 0.06)


@pytest.mark.parametrize(
    ("pattern", "dimensions"),
    [
        (field(0.015, 0.45), 2),
        (field(0.05, 0.3), 2),
        (field(0.2, 0.22), 2),
        (field(0.15, 0.3), 3),
        (niches, 2),
    ],
    ids=["fine", "medium", "broad", "3D", "niches"],
)
def test_most_planted_genes_are_found(pattern, dimensions):
    found = run(planted(pattern, dimensions))["significant"].to_numpy()
    assert found[:PLANTED].mean() > 0.7
    assert found[PLANTED:].sum() <= 0.12 * found.sum()


def test_strong_markers_reveal_their_weak_followers():
    def followers(markers):
        sizes = np.where(np.arange(PLANTED) < 30, markers, 0.25) * np.resize([1, -1], PLANTED)
        return run(planted(lambda rng, xy: wave(xy, 25) * sizes))["pval"].iloc[30:PLANTED] < 0.01

    assert followers(1.5).mean() > followers(0).mean() + 0.4


@pytest.mark.parametrize("length", [0.03, 0.08])
def test_scale_is_the_correlation_length_in_the_units_given(length):
    adata = planted(field(length, 0.5))
    adata.obsm["spatial"] *= 1000
    assert run(adata)["scale"].iloc[:PLANTED].median() == pytest.approx(1000 * length, rel=0.25)


def test_r2_is_the_share_of_variance_that_is_spatial():
    rng = np.random.default_rng(0)
    xy, shares = rng.random((5000, 2)), np.array([0, 0.05, 0.3, 0.8])
    signal = wave(xy) / wave(xy).std()
    values = np.sqrt(shares) * signal + np.sqrt(1 - shares) * rng.normal(size=(5000, 4))
    np.testing.assert_allclose(run(tissue(values, xy))["r2"], shares, atol=0.03)
