"""Does a gene follow the tissue patterns that other genes reveal?

The patterns are the other genes' expression components, each predicted from neighbouring spots. What
neighbours do not predict of a component says nothing about position, but the gene's loading on it
tells which way to look. That points the test, as in Hoff's FAB p-values.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from foretest.spatial.autocorrelation import AutocorrelationTest
from foretest.spatial.design import Design
from foretest.spatial.lanes import by_lane
from foretest.spatial.products import weighted_sums
from foretest.spatial.scales import Scale
from foretest.stats.tails import chi2_log_tail

NESTED_SIZES = (1, 2, 4, 6)
"""A gene is tested on this many leading patterns, in turn."""

_GATE = np.log(1e-5)
"""A component is a pattern only beyond doubt: a chance one would mislead all its genes at once."""
_LEAST_STRENGTH = 0.01
"""A pattern this much weaker than the first costs more degrees of freedom than it finds."""
_NEARLY_BEST = 0.7
"""The narrowest kernel that predicts this nearly as well as the best is used: it keeps edges sharp."""
_TRUST = 0.6
"""The shift of the test, for each standard deviation of the loading that points it."""


@dataclass(frozen=True)
class PatternTest:
    """The test against one set of patterns."""

    features: np.ndarray
    """The patterns, orthonormal under the typical noise; then the components that they predict."""
    pointer: np.ndarray
    """Turns the loadings on the unpredicted parts of the components into shifts."""
    reciprocity: float
    """Two spots predict each other, so a gene that shares the components' noise varies this much more."""
    terms: np.ndarray
    """The pairs of features whose covariances the test needs."""
    level_moments: np.ndarray
    """Levels x terms: those covariances, for a unit of typical noise spread over one level."""

    @property
    def count(self) -> int:
        """The number of patterns."""
        return len(self.features) // 2

    def sums(self, residuals: np.ndarray) -> np.ndarray:
        """Return blocks x sums x lanes for a stack."""
        return weighted_sums(residuals, self.features, len(self.features), self.terms)

    def judge(self, sums: np.ndarray, level_variance: np.ndarray) -> np.ndarray:
        """Return genes x `NESTED_SIZES` log p-values from genes x sums.

        `level_variance` splits each gene's sum of squared residuals among the levels, as its null model
        expects. A gene must pass with both covariances: the observed one allows for uneven noise, but
        collapses where a sparse gene happens to have no count within a small pattern.
        """
        loadings, observed = np.split(sums, [len(self.features)], axis=1)
        expected = level_variance @ self.level_moments
        return np.asarray(np.maximum(self._log_p(loadings, observed), self._log_p(loadings, expected)))

    def _log_p(self, loadings: np.ndarray, covariances: np.ndarray) -> np.ndarray:
        k = self.count
        on_patterns, on_components = loadings[:, :k, None], loadings[:, k:, None]
        moments = np.zeros((len(loadings), 2 * k, k))
        moments[:, self.terms[:, 0], self.terms[:, 1]] = covariances
        covariance = moments[:, :k] + np.tril(moments[:, :k], -1).swapaxes(1, 2)
        unit = np.trace(covariance, axis1=1, axis2=2)[:, None, None] / k + 1e-30
        covariance += self.reciprocity * on_components * on_components.swapaxes(1, 2)
        covariance += 1e-4 * unit * np.eye(k)

        whiten = np.linalg.inv(np.linalg.cholesky(covariance))
        z = whiten @ on_patterns
        unpredicted = on_components - moments[:, k:] @ (whiten.swapaxes(1, 2) @ z)
        shift = whiten @ (self.pointer @ unpredicted)
        sizes = np.minimum(NESTED_SIZES, k)
        statistic, noncentrality = (
            np.cumsum(v[..., 0] ** 2, axis=1)[:, sizes - 1] for v in (z + shift, shift)
        )
        return chi2_log_tail(statistic, sizes, noncentrality)


def find_patterns(
    block: np.ndarray, scales: list[Scale], design: Design, autocorrelation: AutocorrelationTest
) -> PatternTest | None:
    """Keep the components that are spatial, and smooth them over neighbours.

    `block` holds the components, and is overwritten.
    """
    noise = design.noise[:, None]
    block *= noise
    variances = np.diag(block.T @ block) / len(block)
    block *= 1 / np.sqrt(variances + np.float32(1e-20))
    spatial = autocorrelation.judge(by_lane(autocorrelation.sums(block[None], autocorrelation.workspace())))
    strength = (spatial.log_p.min(1) < _GATE) * spatial.r2.max(1) * variances
    chosen = np.argsort(-strength)[: NESTED_SIZES[-1]]
    chosen = chosen[strength[chosen] > _LEAST_STRENGTH * strength.max()]
    if not (k := len(chosen)):
        return None
    explained = spatial.r2[chosen].sum(0)
    scale = scales[int(np.argmax(explained >= _NEARLY_BEST * explained.max()))]

    weighted = block.take(chosen, axis=1)
    mass = scale.neighbour_sums(noise) + np.float32(2)
    block[:, :k] = scale.neighbour_sums(weighted) / mass
    design.remove(block)
    patterns = block[:, :k].astype(float)
    covariance = patterns.T @ (noise * patterns)
    mixing = np.linalg.inv(np.linalg.cholesky(covariance + 1e-9 * np.diag(np.diag(covariance)))).T
    patterns, components = patterns @ mixing, (weighted / noise) @ mixing

    predicted = components.T @ (noise * patterns)
    aligned = np.linalg.pinv(predicted)
    spread = aligned @ (components.T @ (noise * components) - predicted @ predicted.T) @ aligned.T
    variances, directions = np.linalg.eigh(spread)
    pointer = (directions * _TRUST / np.sqrt(np.maximum(variances, _TRUST**2))) @ directions.T @ aligned

    reach = design.noise**2 / mass[:, 0].astype(float) / len(mass)
    binned = scale.bins.sums(reach)
    reciprocity = binned @ scale.smooth(binned, squared=True) - reach @ reach
    terms = np.ascontiguousarray(np.argwhere(np.tri(2 * k, k)))
    features = np.array([*patterns.T, *components.T], np.float32)
    return PatternTest(features, pointer, float(reciprocity), terms, _level_moments(features, terms, design))


def _level_moments(features: np.ndarray, terms: np.ndarray, design: Design) -> np.ndarray:
    by_level = design.members.tocsr()
    moments = []
    for spots in np.split(by_level.indices, by_level.indptr[1:-1]):
        own, noise = features.take(spots, axis=1), design.noise[spots]
        moments.append(((own * noise) @ own.T)[terms[:, 0], terms[:, 1]] / noise.sum())
    return np.array(moments, float)
