"""The default learner: ridge for diffuse signal, and single features for sparse or bent signal."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import special

from foretest.learners.matrices import column_sums
from foretest.learners.protocol import Learner, Matrix, Model
from foretest.learners.ridge import Ridge
from foretest.learners.terms import Terms, weighted_sum

_DAMPING = 20
"""A rarely seen feature can coincide with an outlier, which is not worth learning."""
_MOST_ROUNDS = 20
_DECISIVE_LOG_FACTOR = 3.0
_LEAST_GAIN = 0.005
_EFFECT_VARIANCE = 12.0
"""The prior variance of a single feature's z-score: about what it takes to stand out among thousands."""

MOST_INTERACTING = 12
_CENTRES = 64


@dataclass(frozen=True)
class Additive(Learner):
    """Each round averages over nothing, ridge and each single term, weighted by their evidence.

    A response whose evidence was decisive goes on to another round, on its residuals.
    """

    has_curves: bool = True

    takes_sparse: ClassVar[bool] = True
    partials_out: ClassVar[bool] = True
    sees_given: ClassVar[bool] = False

    def responses_per_task(self, observations: int) -> int:
        """Take many, since they share the terms and components."""
        return 512

    def train(self, x: Matrix, y: np.ndarray, nuisance: np.ndarray, seed: int) -> Model:
        """Fit all responses at once."""
        terms = Terms(x, nuisance, has_curves=self.has_curves, damping=_DAMPING)
        if not terms.n_usable:
            return lambda new: np.zeros((new.shape[0], y.shape[1]))
        ridge = Ridge(terms, np.random.default_rng(seed)) if terms.is_usable[0].any() else None
        residuals, unit = terms.standardised(y)
        coefficients = np.zeros((*terms.gain.shape, y.shape[1]), np.float32)
        active, spread = np.arange(y.shape[1]), np.ones(y.shape[1], np.float32)
        for _ in range(_MOST_ROUNDS):
            step, log_factor = _average_step(terms, ridge, residuals)
            change = terms.fitted(step)
            # The block of equal eigenvalues can overshoot.
            length = np.clip((residuals * change).sum(0) / (column_sums(change, 2) + 1e-30), 0, 1)
            coefficients[..., active] += step * (length * spread).astype(np.float32)
            residuals -= change * length.astype(np.float32)
            left = column_sums(residuals, 2) / terms.dof
            go_on = (log_factor > _DECISIVE_LOG_FACTOR) & (left < 1 - _LEAST_GAIN) & (left * spread**2 > 1e-6)
            if not go_on.any():
                break
            shrunk = np.sqrt(left[go_on]).astype(np.float32)
            active, spread, residuals = active[go_on], spread[go_on] * shrunk, residuals[:, go_on] / shrunk
        shapes, coefficients = terms.shapes, coefficients * terms.gain[..., None]
        return lambda new: unit * weighted_sum(shapes(new), coefficients)


class Interacting(Additive):
    """For a few features: their products, and bumps around training points, join them."""

    takes_sparse: ClassVar[bool] = False
    sees_given: ClassVar[bool] = True

    def train(self, x: np.ndarray, y: np.ndarray, nuisance: np.ndarray, seed: int) -> Model:
        """Fit all responses at once."""
        centre, spread = x.mean(0), np.where(np.ptp(x, axis=0) > 0, x.std(0), np.inf)
        centres = ((x - centre) / spread)[np.random.default_rng(seed).permutation(len(x))[:_CENTRES]]
        first, second = np.triu_indices(x.shape[1])

        def lifted(rows: np.ndarray) -> np.ndarray:
            scores = (rows - centre) / spread
            distances = np.square(scores).sum(1)[:, None] - 2 * scores @ centres.T + np.square(centres).sum(1)
            bumps = [np.exp(-np.minimum(sharpness * distances / x.shape[1], 20)) for sharpness in (1, 6)]
            return np.hstack([scores, scores[:, first] * scores[:, second], *bumps], dtype=np.float32)

        model = super().train(lifted(x), y, nuisance, seed)
        return lambda new: model(lifted(new))


def _average_step(terms: Terms, ridge: Ridge | None, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the posterior mean of the coefficients, and the log Bayes factor against no signal."""
    scores = terms.scores(residuals)
    log_ridge, ridge_step = (
        ridge.posterior(residuals, scores[0]) if ridge else (np.full(scores.shape[2], -np.inf), 0)
    )

    shrinkage = _EFFECT_VARIANCE / (1 + _EFFECT_VARIANCE)
    largest = np.maximum(np.square(scores).max((0, 1)), 1 + _EFFECT_VARIANCE)
    # A z-score far beyond the prior speaks for a wider one.
    shrinkage = np.maximum(shrinkage, 1 - 1 / largest)
    evidence = np.log1p(
        np.square(scores) * (-shrinkage / np.maximum(terms.dof + 1e-2 * largest, largest)).astype(np.float32)
    )
    evidence *= -terms.dof / 2
    peak = evidence.max((0, 1))
    prior = (terms.shares[:, None] * terms.is_usable / terms.n_usable).astype(np.float32)
    weights = np.exp(np.maximum(evidence - peak, -30)) * prior[..., None]
    total = weights.sum((0, 1))
    log_single = np.log(total) + peak + np.log1p(-shrinkage) / 2

    log_factors = np.array([np.zeros(len(total)), log_single - np.log(2), log_ridge - np.log(2)])
    _, single, diffuse = special.softmax(log_factors, axis=0)
    weights *= (single / total).astype(np.float32)
    # Exact zeros let the sparse product skip a feature.
    step = np.where(weights > 1e-7 * single.astype(np.float32) + 1e-12, weights * scores, 0)
    step *= shrinkage.astype(np.float32)
    step[0] += ridge_step * np.where(diffuse > 1e-12, diffuse, 0).astype(np.float32)
    return step, np.logaddexp(log_factors[1], log_factors[2])
