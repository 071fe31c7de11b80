"""Does X predict Y, beyond Z?"""

from __future__ import annotations

import logging
from functools import partial
from typing import Any

import numpy as np

from foretest._progress import progress
from foretest._threads import threads
from foretest.learners.estimators import Estimator
from foretest.learners.presets import as_learner
from foretest.prediction import inputs
from foretest.prediction.losses import DISCRETE_LOSSES, Loss
from foretest.prediction.responses import failure_notice, report_on
from foretest.prediction.result import PredictionResult, as_result
from foretest.prediction.settings import Settings, Statistic

logger = logging.getLogger(__name__)


def prediction_test(
    x: Any,
    y: Any,
    given: Any = None,
    *,
    learner: Any = "auto",
    null_learner: Any = None,
    loss: Loss | None = None,
    statistic: Statistic | None = None,
    n_permutations: int | None = None,
    n_splits: int = 5,
    n_folds: int = 2,
    groups: Any = None,
    importance: bool = False,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
) -> PredictionResult:
    """Test whether `x` predicts `y`, beyond `given`, by training on some observations and judging on others.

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
        in single features. `"auto"` is that, with interactions if there are at most 12 features.
    null_learner
        A second learner, which sees the same features. The null is then that `learner` is no better, or
        with `"linear"`, that the mean is linear.
    loss
        `"squared"` or `"huber"` for numbers, `"cross_entropy"` or `"hinge"` for classes. By default,
        cross-entropy for text, categories and classifiers, and otherwise squared.
    statistic
        `"covariance"` of residual and prediction, or a comparison of losses: `"paired_t"`, or the paper's
        `"t"` and `"rank_sum"`. By default covariance, but paired t if `null_learner` is not linear.
    n_permutations
        For `"t"` and `"rank_sum"`: the number of permutations; by default, the normal approximation.
    n_splits
        The number of random splits, which are combined by Cauchy's rule.
    n_folds
        The parts of each split. Each is predicted from those before it, so with more than the two halves,
        a small sample trains and judges on more.
    groups
        A label for each observation, such as its donor. A group stays on one side of each split.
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
    design = inputs.read_design(x, y, given, groups, shares_given=null_learner is not None)
    loss = loss or _default_loss(y, learner, null_learner)
    responses = inputs.read_responses(y, as_classes=loss in DISCRETE_LOSSES)
    seed, reports = int(np.random.default_rng(rng).integers(2**63)), []

    with threads(n_jobs) as pool, progress("Testing responses", len(design.blocks)) as advance:
        for data in design.in_sequence():
            resolve = partial(as_learner, width=data.sets[0].shape[1] + data.given.shape[1], loss=loss)
            rival = None if null_learner is None else resolve("null_learner", null_learner)
            chosen = statistic or Settings.default_statistic(rival)
            settings = Settings(
                resolve("learner", learner),
                chosen,
                n_splits,
                rival,
                loss,
                n_folds,
                n_permutations,
                importance,
            )
            reports.append(report := report_on(data, responses.values, settings, seed, pool, advance))
            if report.refusals and not report.n_attempted:
                raise ValueError(report.refusals[0])
    failures = [message for report in reports for message in report.findings.failures.values()]
    if notice := failure_notice(failures, sum(report.n_attempted for report in reports), "responses"):
        logger.warning(notice)
    return as_result(reports, responses, design.names if importance else None, has_blocks=design.is_list)


def _default_loss(y: Any, *learners: Any) -> Loss:
    estimators = [each for each in learners if hasattr(each, "fit") and not isinstance(each, type)]
    classifies = any(Estimator(each).is_classifier for each in estimators)
    return "cross_entropy" if classifies or inputs.has_labels(y) else "squared"
