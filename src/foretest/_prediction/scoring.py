"""P-values and effect sizes of held-out predictions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from foretest._prediction.conditioning import (
    MIN_TESTED_GROUPS,
    CovarianceDesign,
    CovarianceTest,
    nuisance_terms,
)
from foretest._prediction.fitting import Fit
from foretest._prediction.settings import Predictors, Settings
from foretest._stats.bases import group_means
from foretest._stats.comparisons import is_skewed, paired_z, ranks, two_sample_z
from foretest._stats.groups import ratio_variance

_MIN_PROBABILITY = 1e-3
"""Limit: keeps the cross-entropy finite for a learner that predicts 0 or 1."""
MAX_MSE_RATIO = 2.0
"""Limit: `r2` stops at -1. The ratio has no bound where Z fits the few nonzero values of a response."""


@dataclass(frozen=True)
class HeldOutTest:
    """Tests any number of models against the null model, on the held-out responses `y`."""

    y: np.ndarray
    null: Fit
    own_terms: list[np.ndarray]
    design: CovarianceDesign
    settings: Settings
    huber_threshold: np.ndarray | None
    seed: int

    def log_p(self, fit: Fit, signal: np.ndarray) -> np.ndarray:
        """Return the log p-value of each response. `signal` is the part of `fit` that is due to X.

        Losses also shrink when a learner leans towards the median of a skewed response, or merely fits
        E[y | Z] better. So their p-value is raised to the covariance test's, where that is larger.
        """
        statistic = self.settings.statistic
        if statistic == "covariance":
            return self._on_gradient.log_p(signal)
        log_p = self._compare_losses(fit, statistic)
        if self.settings.null_learner and not self.settings.null_is_linear:
            by_mean = self._compare_losses(fit, "paired_t")
            if self.design.members is not None:
                # The other two statistics have a normal tail, which is too light for a few groups.
                return np.asarray(np.maximum(log_p, by_mean))
            by_mean = by_mean if statistic == "rank_sum" else log_p
        else:
            by_mean = self._on_gradient.log_p(signal)
            if statistic == "rank_sum":
                log_p = np.maximum(log_p, self._on_ranks.log_p(ranks(signal)))
        # Means say nothing under Cauchy noise, and ranks say nothing of a skewed response's mean.
        needs_mean = is_skewed(self._errors) if statistic == "rank_sum" else True
        return np.where(needs_mean, np.maximum(log_p, by_mean), log_p)

    def mse_ratio(self, fit: Fit, signal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean squared error over the null model's, and its standard error."""
        if self.settings.null_learner:
            return mse_ratio(self._errors, self.y - fit.predictions, self.design)
        test = self._on_values
        return mse_ratio(test.residuals, test.residuals - test.overall.residuals(signal), self.design)

    def loss(self, predictions: np.ndarray) -> np.ndarray:
        """Return the loss of each entry. For a response of 0 and 1, a prediction is a probability."""
        if self.settings.loss == "cross_entropy":
            probability = np.where(self.y > 0, predictions, 1 - predictions)
            return np.asarray(-np.log(np.clip(probability, _MIN_PROBABILITY, 1)))
        if self.settings.loss == "hinge":
            return np.asarray(np.maximum(1 - (2 * self.y - 1) * (2 * predictions - 1), 0))
        errors = np.abs(self.y - predictions)
        capped = errors if self.huber_threshold is None else np.minimum(errors, self.huber_threshold)
        return np.asarray(capped * (2 * errors - capped))

    def _compare_losses(self, fit: Fit, statistic: str) -> np.ndarray:
        both = [self.loss(self.null.predictions), self.loss(fit.predictions)]
        if self.settings.null_learner and self.design.members is not None:
            both = [group_means(self.design.members, losses) for losses in both]
        if len(both[0]) < MIN_TESTED_GROUPS:
            return np.full(self.y.shape[1], np.nan)
        if statistic == "paired_t":
            return np.asarray(special.log_ndtr(-paired_z(*both)))
        null_losses, losses = np.split(ranks(np.vstack(both)), 2) if statistic == "rank_sum" else both
        z = two_sample_z(null_losses, losses, self.settings.n_permutations, np.random.default_rng(self.seed))
        return np.asarray(special.log_ndtr(-z))

    @cached_property
    def _errors(self) -> np.ndarray:
        return np.asarray(self.y - self.null.predictions)

    @cached_property
    def _on_values(self) -> CovarianceTest:
        return CovarianceTest(self.design, self.y, self.own_terms)

    @cached_property
    def _on_gradient(self) -> CovarianceTest:
        """The gradient of Huber's loss is the clipped error. For other losses, the response serves."""
        if (threshold := self.huber_threshold) is None:
            return self._on_values
        return CovarianceTest(self.design, np.clip(self._errors, -threshold, threshold), self.own_terms)

    @cached_property
    def _on_ranks(self) -> CovarianceTest:
        return CovarianceTest(self.design, ranks(self._errors), self.own_terms)


def mse_ratio(
    null: np.ndarray, errors: np.ndarray, design: CovarianceDesign
) -> tuple[np.ndarray, np.ndarray]:
    """Return R = sum(errors^2) / sum(null^2), and its standard error, which allows for groups."""
    total = np.square(null).sum(0)
    ratio = np.where(total > 0, np.square(errors).sum(0) / (total + 1e-300), 1)
    influence = np.square(errors) - ratio * np.square(null)
    error = np.where(total > 0, np.linalg.norm(influence, axis=0), 0) / (total + 1e-300)
    if (members := design.members) is not None and members.shape[0] > 1:
        by_groups = ratio_variance(members @ np.where(total > 0, influence, 0), members @ np.square(null))
        error = np.maximum(error, np.sqrt(by_groups))
    shrinkage = MAX_MSE_RATIO / np.maximum(ratio, MAX_MSE_RATIO)
    return np.minimum(ratio, MAX_MSE_RATIO), error * shrinkage


def design_on_all(data: Predictors) -> CovarianceDesign:
    """Return the design of a covariance test on all observations."""
    z = data.conditions
    return CovarianceDesign(z, nuisance_terms(z, slice(None), len(z)), data.groups)
