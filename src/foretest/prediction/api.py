"""Does X predict Y, beyond Z?"""

from __future__ import annotations

import logging
from typing import Any

import numpy as np
import pandas as pd

from foretest._progress import progress
from foretest._threads import threads
from foretest.learners.estimators import Estimator
from foretest.learners.matrices import dense
from foretest.learners.presets import as_learner
from foretest.prediction import inputs
from foretest.prediction.losses import DISCRETE_LOSSES, Loss
from foretest.prediction.responses import failure_notice, report_on
from foretest.prediction.result import PredictionResult, summarise
from foretest.prediction.settings import Predictors, Settings, Statistic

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
    listed = inputs.as_blocks(x)
    named = {f"x[{number}]": block for number, block in enumerate(listed)} if listed else {"x": x}
    optional = {name: value for name, value in (("given", given), ("groups", groups)) if value is not None}
    inputs.require_same_rows(named | {"y": y} | optional)
    blocks = [inputs.read_features(name, block) for name, block in named.items()]
    if not all(names for _, names in blocks):
        raise ValueError("x has no columns. Pass at least one feature.")
    if listed and null_learner is not None:
        raise ValueError(
            "null_learner compares two learners on the same features. Pass x as one matrix, not a list."
        )
    nothing = np.zeros((blocks[0][0].shape[0], 0))
    known = nothing if given is None else dense(inputs.read_features("given", given)[0])
    if null_learner is not None and given is not None:
        both, names = (
            np.hstack([dense(blocks[0][0]), known]),
            [f"given{column}" for column in range(known.shape[1])],
        )
        blocks, known = [(both, blocks[0][1] + names)], nothing
    codes = None if groups is None else inputs.read_groups(groups)
    if loss is None:
        classifies = any(
            hasattr(each, "fit") and Estimator(each).is_classifier
            for each in (learner, null_learner)
            if not isinstance(each, type)
        )
        loss = "cross_entropy" if classifies or inputs.has_labels(y) else "squared"
    responses = inputs.read_responses(y, as_classes=loss in DISCRETE_LOSSES)
    seed, summaries, attempted = int(np.random.default_rng(rng).integers(2**63)), [], 0
    failures: list[str] = []

    with threads(n_jobs) as pool, progress("Testing responses", len(blocks)) as advance:
        for number, (block, _) in enumerate(blocks):
            if number:
                known = np.hstack([known, dense(blocks[number - 1][0])])
            width = block.shape[1] + known.shape[1]
            rival = (
                None
                if null_learner is None
                else as_learner("null_learner", null_learner, width=width, loss=loss)
            )
            settings = Settings(
                as_learner("learner", learner, width=width, loss=loss),
                statistic or Settings.default_statistic(rival),
                n_splits,
                rival,
                loss,
                n_folds,
                n_permutations,
                wants_importance=importance,
            )
            report = report_on(
                Predictors([block], known, nothing, codes), responses.values, settings, seed, pool, advance
            )
            tried = report.n_attempted
            if report.refusals and not tried:
                raise ValueError(report.refusals[0])
            attempted, failures = attempted + tried, failures + list(report.findings.failures.values())
            summaries.append(summarise(report, responses.owner))
    if notice := failure_notice(failures, attempted, "responses"):
        logger.warning(notice)

    rises = np.hstack([summary.pop("importance") for summary in summaries])
    labels = [
        f"{name}.{label}" if listed else label
        for name, (_, names) in zip(named, blocks, strict=True)
        for label in names
    ]
    arrays = (
        {name: np.array([summary[name] for summary in summaries]) for name in summaries[0]}
        if listed
        else summaries[0]
    )
    table = pd.DataFrame(rises, responses.names, labels) if importance else None
    return PredictionResult(**arrays, importance=table, responses=responses.names)
