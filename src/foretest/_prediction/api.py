"""`prediction_test` and its result."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from foretest._compute.parallel import progress, threads
from foretest._inputs.types import Seed
from foretest._prediction import read
from foretest._prediction.run import Report, failure_notice, report_on
from foretest._prediction.settings import DISCRETE_LOSSES, LearnerChoice, Loss, Settings, Statistic, Table
from foretest._stats.multiple_testing import cauchy_combination
from foretest._stats.status import status_labels
from foretest._stats.tails import to_pvalues
from foretest.learners._estimators import Estimator
from foretest.learners._presets import as_learner

logger = logging.getLogger(__name__)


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
        interval. It describes the model that half of the observations train, so the best possible model
        may do better than `r2_high`. It is negative, down to -1, for a learner that overfits.
    n_observations
        The observations at which the response is not missing.
    status
        `tested`, `constant`, `too few observations`, `too few donors` (groups) or `learner failed`.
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


def prediction_test(
    x: Table | Sequence[Table],
    y: Table,
    given: Table | None = None,
    *,
    learner: LearnerChoice = "auto",
    null_learner: LearnerChoice | None = None,
    loss: Loss | None = None,
    statistic: Statistic | None = None,
    n_permutations: int | None = None,
    n_splits: int = 5,
    n_folds: int = 2,
    groups: ArrayLike | None = None,
    importance: bool = False,
    rng: Seed = 0,
    n_jobs: int | None = None,
) -> PredictionResult:
    """Test whether `x` predicts `y`, beyond `given`, by training on some observations and testing on others.

    The null is E[y | x, given] = E[y | given] (Cai, Lei and Roeder 2022).

    Parameters
    ----------
    x
        Observations x features: an array, a sparse matrix or a table. A list of these is tested in
        sequence, each block beyond `given` and the blocks before it.
    y
        One response, or observations x responses. Each is tested where it is not NaN.
    given
        Observations x features that the null may use; at most a quarter as many as observations.
    learner
        `"auto"`, `"additive"`, `"forest"`, `"xgboost"`, `"linear"`, `"lasso"`, a `learners.Forest` or
        `learners.XGBoost`, or any scikit-learn estimator or pipeline. `"additive"` blends ridge with curves
        in single features. `"auto"` is that, with interactions if there are at most 12 features. Both are
        joined by tests of principal components and of single features, on all observations.
    null_learner
        A second learner, which sees the same features. The null is then that `learner` is no better, or
        with `"linear"`, that the mean is linear.
    loss
        `"squared"` or `"huber"` for numbers, `"cross_entropy"` or `"hinge"` for classes. By default,
        cross-entropy for text, categories and classifiers, and otherwise squared.
    statistic
        `"covariance"` of residual and prediction, or a comparison of losses: `"paired_t"`, or the paper's
        `"t"` and `"rank_sum"`, which the covariance test must then confirm. By default covariance, but
        paired t if `null_learner` is not linear.
    n_permutations
        For `"t"` and `"rank_sum"`: the number of permutations; by default, the normal approximation.
    n_splits
        The number of random splits, which are combined by Cauchy's rule.
    n_folds
        The parts of each split. Each is predicted from those before it, so with more than the two halves,
        a small sample trains and tests on more.
    groups
        A label for each observation, such as its donor. Groups are then the unit; at least 4 are needed.
    importance
        Whether to measure each feature's permutation importance, which takes one prediction for each.
    rng
        The seed.
    n_jobs
        The number of threads or processes; by default, all cores that the process may use.

    Returns
    -------
    Named fields with one entry for each response, among them `pval`, `r2` and `split_pvals`.

    Examples
    --------
    >>> import foretest as ft
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 200, 3))
    >>> y = np.column_stack([x[:, 0] * x[:, 1], np.zeros(200)]) + 0.5 * noise[:, :2]
    >>> (ft.prediction_test(x, y).pval < 0.001).tolist()
    [True, False]
    """
    design = read.read_blocks(x, y, given, groups, shares_given=null_learner is not None)
    loss = loss or _default_loss(y, learner, null_learner)
    responses = read.read_responses(y, as_classes=loss in DISCRETE_LOSSES)
    seed = int(np.random.default_rng(rng).integers(2**63))
    reports = []
    with threads(n_jobs) as pool, progress("Testing responses", len(design.blocks)) as advance:
        for data in design.in_sequence():
            width = data.sets[0].shape[1] + data.given.shape[1]
            null = (
                None
                if null_learner is None
                else as_learner("null_learner", null_learner, width=width, loss=loss)
            )
            chosen = as_learner("learner", learner, width=width, loss=loss)
            statistic = statistic or ("covariance" if null is None or null.is_least_squares else "paired_t")
            settings = Settings(chosen, statistic, n_splits, null, loss, n_folds, n_permutations, importance)
            report = report_on(data, responses.values, settings, seed, pool, advance)
            if report.refusal and not report.n_attempted:
                raise ValueError(report.refusal)
            if report.warning:
                logger.warning(report.warning)
            reports.append(report)
    failures = [message for report in reports for message in report.failures.values()]
    if notice := failure_notice(failures, sum(report.n_attempted for report in reports), "responses"):
        logger.warning(notice)

    blocks = [_by_response(report, responses.owner) for report in reports]
    rises = np.hstack([block.pop("importance") for block in blocks])
    table = pd.DataFrame(rises, responses.names, design.names) if importance else None
    stacked = {name: np.array([block[name] for block in blocks]) for name in blocks[0]}
    arrays = stacked if design.is_list else blocks[0]
    return PredictionResult(**arrays, importance=table, responses=responses.names)


def _default_loss(y: Table, *learners: LearnerChoice | None) -> Loss:
    estimators = [each for each in learners if hasattr(each, "fit") and not isinstance(each, type)]
    classifies = any(Estimator(each).is_classifier for each in estimators)
    return "cross_entropy" if classifies or read.has_labels(y) else "squared"


def _by_response(report: Report, owner: np.ndarray) -> dict[str, np.ndarray]:
    """Return the array fields. The classes of one response are combined by Cauchy's rule, or averaged."""
    class_number = np.arange(len(owner)) - np.searchsorted(owner, owner)

    def by_class(values: np.ndarray) -> np.ndarray:
        padded = np.full((owner[-1] + 1, *values.shape[1:], class_number.max() + 1), np.nan)
        padded[owner, ..., class_number] = values
        return padded

    def mean(values: np.ndarray) -> np.ndarray:
        return np.asarray(np.ma.masked_invalid(by_class(values)).mean(-1).filled(np.nan))

    log_p = cauchy_combination(by_class(report.log_p[0]))
    return {
        "pval": to_pvalues(log_p),
        "neglog10p": -log_p / np.log(10),
        "statistic": mean(report.split_scores.mean(-1)[0]),
        "split_spread": mean(report.split_scores.std(-1)[0]),
        "r2": mean(report.r2[0]),
        "r2_low": mean(report.r2_interval[0][0]),
        "r2_high": mean(report.r2_interval[1][0]),
        "n_observations": report.n_observations[class_number == 0],
        "status": status_labels(np.nanmin(by_class(report.status), axis=-1).astype(int)),
        "split_pvals": to_pvalues(cauchy_combination(by_class(report.split_log_p[0]))),
        "importance": mean(report.importance[0].T),
    }
