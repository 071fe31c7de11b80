"""What `prediction_test` returns."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np
import pandas as pd

from foretest.prediction.inputs import Responses
from foretest.prediction.responses import STATUSES, Report
from foretest.stats.combination import cauchy_combination
from foretest.stats.tails import to_pvalues


@dataclass(frozen=True)
class PredictionResult:
    """One entry for each response. After a list of feature blocks, the blocks are a first axis.

    Attributes
    ----------
    pval
        Against the null that `x` adds nothing. It stops at 2e-308, and is NaN unless `status` is `tested`.
    neglog10p
        Its negative logarithm, which does not stop.
    statistic
        The z-score of a split's p-value, averaged over the splits.
    split_spread
        The standard deviation of those z-scores: how much the splits disagree.
    r2, r2_low, r2_high
        The share of the null model's held-out squared error that the prediction removes, with a 95%
        interval. It is negative for a learner that overfits.
    n_observations
        The observations at which the response is not missing.
    status
        `tested`, `constant`, `too few observations` or `learner failed`.
    split_pvals
        Each split's own p-value, along a last axis.
    importance
        With `importance=True`, responses x features: by how many per cent the held-out loss rises when the
        feature is shuffled. Each block of a list is measured in its own test.
    responses
        Their names.
    """

    pval: np.ndarray
    neglog10p: np.ndarray
    statistic: np.ndarray
    split_spread: np.ndarray
    r2: np.ndarray
    r2_low: np.ndarray
    r2_high: np.ndarray
    n_observations: np.ndarray
    status: np.ndarray
    split_pvals: np.ndarray
    importance: pd.DataFrame | None
    responses: list[str]

    def to_frame(self) -> pd.DataFrame:
        """Return the fields that have one value for each response, with a `block` column after a list."""
        columns = {field.name: getattr(self, field.name).ravel() for field in fields(self)[:-3]}
        blocks = self.pval.size // len(self.responses)
        table = pd.DataFrame(columns, pd.Index(self.responses * blocks, name="response"))
        if self.pval.ndim > 1:
            table.insert(0, "block", np.repeat(range(blocks), len(self.responses)))
        return table


def as_result(
    reports: list[Report], responses: Responses, features: list[str] | None, *, has_blocks: bool
) -> PredictionResult:
    """Join the blocks' reports. `features` names the importances, if they were measured."""
    summaries = [_summarise(report, responses.owner) for report in reports]
    rises = np.hstack([summary.pop("importance") for summary in summaries])
    importance = None if features is None else pd.DataFrame(rises, responses.names, features)
    arrays = {name: np.array([summary[name] for summary in summaries]) for name in summaries[0]}
    return PredictionResult(
        **arrays if has_blocks else summaries[0], importance=importance, responses=responses.names
    )


def _summarise(report: Report, owner: np.ndarray) -> dict[str, np.ndarray]:
    """Return the array fields. The classes of one response are combined by Cauchy's rule, or averaged."""
    place = np.arange(len(owner)) - np.searchsorted(owner, owner)

    def by_class(values: np.ndarray) -> np.ndarray:
        spread = np.full((owner[-1] + 1, *values.shape[1:], place.max() + 1), np.nan)
        spread[owner, ..., place] = values
        return spread

    def mean(values: np.ndarray) -> np.ndarray:
        return np.asarray(np.ma.masked_invalid(by_class(values)).mean(-1).filled(np.nan))

    found = report.findings
    log_p, split_log_p = (cauchy_combination(by_class(part[0])) for part in (found.log_p, found.split_log_p))
    (score, spread), (low, high) = report.split_scores, report.r2_interval
    return {
        "pval": to_pvalues(log_p),
        "neglog10p": -log_p / np.log(10),
        "statistic": mean(score[0]),
        "split_spread": mean(spread[0]),
        "r2": mean(report.r2[0]),
        "r2_low": mean(low[0]),
        "r2_high": mean(high[0]),
        "n_observations": report.n_observations[place == 0],
        "status": np.array(STATUSES)[np.nanmin(by_class(report.status), axis=-1).astype(int)],
        "split_pvals": to_pvalues(split_log_p),
        "importance": mean(found.importance[0].T),
    }
