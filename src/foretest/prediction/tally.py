"""Gather the stages' outcomes, and combine them over folds and splits."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special

from foretest.prediction.settings import Predictors, Settings, TooFewObservationsError
from foretest.prediction.splits import Stage
from foretest.prediction.stage import StageResult
from foretest.stats.combination import cauchy_combination

_SINGLE_FEATURE_WEIGHT = 0.65


@dataclass(frozen=True)
class Findings:
    """Sets x responses, then any further axis. NaN where the learner failed."""

    log_p: np.ndarray
    split_log_p: np.ndarray
    error_ratio: np.ndarray
    ratio_error: np.ndarray
    importance: list[np.ndarray]
    """For each set, features x responses."""
    predictions: np.ndarray
    """Sets x observations x responses, each the mean over the fits that did not train on it."""
    failures: dict[int, str]


class Tally:
    """The stages come split by split. Any after those only predict, and are not judged."""

    def __init__(self, data: Predictors, responses: int, stages: list[Stage], settings: Settings) -> None:
        self._stages, self._settings = stages, settings
        self._judged = settings.n_splits * (settings.n_folds - 1)
        self._numbers = np.full((3, len(data.sets), responses, self._judged), np.nan)
        """The log p-value, the error ratio and its standard error."""
        self._importance = [np.zeros((x.shape[1] * settings.wants_importance, responses)) for x in data.sets]
        rows = len(data) * settings.wants_predictions
        self._predictions = np.zeros((len(data.sets), rows, responses), np.float32)
        self._failures: dict[int, str] = {}

    def add(self, stage: int, result: StageResult) -> None:
        """Take in one block's result."""
        responses = result.responses
        if result.failure:
            self._failures.setdefault(int(responses[0]), result.failure)
        for index, outcome in enumerate(result.outcomes):
            if stage < self._judged:
                self._numbers[:, index, :, stage][:, responses] = (
                    outcome.log_p,
                    outcome.error_ratio,
                    outcome.ratio_error,
                )
                self._importance[index][:, responses] += outcome.importance / self._judged
            if self._settings.wants_predictions:
                self._predictions[index][np.ix_(self._stages[stage].test, responses)] += outcome.predictions

    def findings(self, single_feature_log_p: np.ndarray | None) -> Findings:
        """Finish, with the evidence of single features if there is any."""
        if not self._failures and np.isnan(self._numbers[0]).all():
            raise TooFewObservationsError(
                "Too few held-out groups, and too few observations within them, are left to judge by."
            )
        failed = list(self._failures)
        self._numbers[:, :, failed] = np.nan
        for array in (*self._importance, self._predictions):
            array[..., failed] = np.nan
        if self._settings.wants_predictions:
            times = np.bincount(
                np.concatenate([stage.test for stage in self._stages]), minlength=self._predictions.shape[1]
            )
            self._predictions /= np.where(times, times, np.nan)[:, None]

        log_p, ratio, error = self._numbers.reshape(*self._numbers.shape[:3], self._settings.n_splits, -1)
        # Later folds were predicted from more observations, so they promise more.
        weights = np.arange(1, self._settings.n_folds) / np.arange(self._settings.n_folds).sum()
        split_log_p = _added_up(log_p, weights)
        combined = cauchy_combination(split_log_p)
        if single_feature_log_p is not None:
            shares = np.array([1 - _SINGLE_FEATURE_WEIGHT, _SINGLE_FEATURE_WEIGHT])
            combined = cauchy_combination(np.stack([combined, single_feature_log_p], axis=-1), shares)
        # Splits share their observations, so their mean is given the standard error of one.
        mean_ratio, mean_error = (ratio @ weights).mean(-1), np.sqrt(error**2 @ weights**2).mean(-1)
        return Findings(
            combined, split_log_p, mean_ratio, mean_error, self._importance, self._predictions, self._failures
        )


def _added_up(log_p: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Combine the folds of each split by Stouffer's rule."""
    if len(weights) == 1:
        return log_p[..., 0]
    scores = special.ndtri_exp(np.minimum(log_p, -1e-9))
    return np.asarray(special.log_ndtr(scores @ weights / np.linalg.norm(weights)))
