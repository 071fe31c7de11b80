"""The loop: split the observations, run each stage, and combine the p-values over folds and splits."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import chain

import numpy as np
from scipy import special

from foretest._compute.parallel import Threads, scaled
from foretest._prediction.conditioning import CovarianceTest
from foretest._prediction.scoring import MAX_MSE_RATIO, design_on_all, mse_ratio
from foretest._prediction.settings import Predictors, Settings
from foretest._prediction.splits import MIN_FOLD, TooFewObservationsError, draw_stages, require_rows
from foretest._prediction.stage import Stage, StageResult, run_stage, with_given_learner
from foretest._prediction.unsplit import unsplit_log_p
from foretest._stats.multiple_testing import cauchy_combination
from foretest._stats.status import Status

_MAX_LOG_P = -1e-9
"""Limit: a p-value of 1 has an infinite z-score, which would cancel the other folds."""
_MAX_PART_LOG_P = np.log(0.9)
"""Tuned: a cautious test is often near 1, where Cauchy's rule would let it outvote the others."""
_MIN_FITS_FOR_PROCESSES = 40
"""Speed: fewer fits do not repay starting the processes."""
_TOO_FEW_LEFT = "Too few groups or observations are left to test on, once the given columns are allowed for."


class Report:
    """The results for the columns of `y`, as feature sets x responses. NaN where there is none."""

    def __init__(self, data: Predictors, y: np.ndarray, settings: Settings) -> None:
        n_sets = len(data.sets)
        self.log_p, self.mse_ratio, self.mse_ratio_se = np.full((3, n_sets, y.shape[1]), np.nan)
        self.r2_total = np.full((n_sets, y.shape[1]), np.nan)
        """The share of all held-out variance that X and Z predict together."""
        self.split_log_p = np.full((n_sets, y.shape[1], settings.n_splits), np.nan)
        widths = [x.shape[1] if settings.wants_importance else 0 for x in data.sets]
        self.importance = [np.full((width, y.shape[1]), np.nan) for width in widths]
        n_rows = len(y) if settings.wants_predictions else 0
        self.predictions = np.full((n_sets, n_rows, y.shape[1]), np.nan, np.float32)
        """Sets x observations x responses, each the mean over the fits that did not train on it."""
        self.n_observations = (~np.isnan(y)).sum(0)
        self.status = np.where(self.n_observations < 2, Status.TOO_FEW_OBSERVATIONS, Status.CONSTANT)
        self.too_few = Status.TOO_FEW_OBSERVATIONS if data.groups is None else Status.TOO_FEW_DONORS
        """The status of a response that leaves too few degrees of freedom."""
        self.failures: dict[int, str] = {}
        self.refusal: str | None = None
        """Why there were too few observations."""
        self.warning: str | None = None

    @property
    def n_attempted(self) -> int:
        """The responses on which the learner ran."""
        return int(np.isin(self.status, (Status.TESTED, Status.LEARNER_FAILED)).sum())

    @property
    def split_scores(self) -> np.ndarray:
        """The splits' z-scores, along the last axis."""
        return np.asarray(-special.ndtri_exp(np.minimum(self.split_log_p, -1e-300)))

    @property
    def r2(self) -> np.ndarray:
        """The share of the null's held-out squared error that the prediction removes."""
        return np.asarray(1 - self.mse_ratio)

    @property
    def r2_interval(self) -> tuple[np.ndarray, np.ndarray]:
        """A 95% interval, symmetric in the logarithm of the error, and bounded like `r2`."""
        factor = np.exp(np.minimum(special.ndtri(0.975) * self.mse_ratio_se / (self.mse_ratio + 1e-300), 50))
        return 1 - np.minimum(self.mse_ratio * factor, MAX_MSE_RATIO), 1 - self.mse_ratio / factor

    def insert(self, part: Report, rows: np.ndarray, responses: np.ndarray) -> None:
        """Take in the report on some of the responses, which have these rows."""
        for name in ("log_p", "split_log_p", "mse_ratio", "mse_ratio_se", "r2_total"):
            getattr(self, name)[:, responses] = getattr(part, name)
        self.mse_ratio[np.isnan(self.log_p)] = self.r2_total[np.isnan(self.log_p)] = np.nan
        for importance, measured in zip(self.importance, part.importance, strict=True):
            importance[:, responses] = measured
        if self.predictions.size:
            self.predictions[:, rows[:, None], responses] = part.predictions
        self.failures |= {int(responses[column]): message for column, message in part.failures.items()}
        self.status[responses] = np.where(np.isnan(part.log_p).all(0), part.too_few, Status.TESTED)
        if (self.status == part.too_few).any():
            self.refusal = self.refusal or _TOO_FEW_LEFT
        self.status[list(self.failures)] = Status.LEARNER_FAILED
        self.warning = self.warning or part.warning


def report_on(
    data: Predictors,
    y: np.ndarray,
    settings: Settings,
    seed: int,
    threads: Threads,
    advance: Callable[[float], object],
    predictions: np.ndarray | None = None,
) -> Report:
    """Test each response on the observations that it has. Responses with the same gaps go together.

    `predictions`, which are NaN where `y` is, take the place of the learner. `advance` counts from 0 to 1.
    """
    report = Report(data, y, settings)
    varying = np.flatnonzero(np.fmax.reduce(y, initial=-np.inf) > np.fmin.reduce(y, initial=np.inf))
    advance(1 - len(varying) / y.shape[1])
    by_gaps: dict[bytes, list[int]] = {}
    for response, gaps in zip(varying.tolist(), np.packbits(np.isnan(y)[:, varying], axis=0).T, strict=True):
        by_gaps.setdefault(gaps.tobytes(), []).append(response)

    for responses in map(np.array, by_gaps.values()):
        rows = np.flatnonzero(~np.isnan(y[:, responses[0]]))
        present = np.s_[:, :] if y.shape == (len(rows), len(responses)) else np.ix_(rows, responses)
        own = data if len(rows) == len(y) else data.take(rows)
        step = scaled(advance, len(responses) / y.shape[1])
        try:
            if predictions is None:
                part = _split_fit_test(own, y[present], settings, seed, threads, step)
            else:
                part = _test_predictions(own, y[present], predictions[present], settings)
                step(1)
            report.insert(part, rows, responses)
        except TooFewObservationsError as refusal:
            report.status[responses] = refusal.status
            report.refusal = report.refusal or str(refusal)
            step(1)
    return report


def failure_notice(messages: list[str], attempted: int, noun: str) -> str | None:
    """Return the one warning about a learner that raised, or raise if it never worked."""
    if not messages:
        return None
    first = f"The first error was {messages[0]}"
    if len(messages) == attempted:
        raise ValueError(f"The learner failed for all {noun}. {first}")
    return f"The learner failed for {len(messages)} of {attempted} {noun}; see their status. {first}"


def _split_fit_test(
    data: Predictors,
    y: np.ndarray,
    settings: Settings,
    seed: int,
    threads: Threads,
    advance: Callable[[float], object],
) -> Report:
    """Test responses that have no missing value."""
    stages = draw_stages(data, settings, np.random.default_rng(seed))
    report = Report(data, y, settings)
    settings, report.warning = with_given_learner(data, stages[0], settings)
    width = settings.learner.responses_per_task(len(y) // 2)
    blocks = [slice(first, first + width) for first in range(0, y.shape[1], width)]
    unsplit = []
    if settings.tests_unsplit and settings.wants_pvalues:
        unsplit = [
            threads.submit(unsplit_log_p, data, y[:, block], seed, settings.are_antibodies)
            for block in blocks
        ]

    responses = np.arange(y.shape[1])
    tasks = ((number, y[:, block], responses[block]) for block in blocks for number in range(len(stages)))
    is_long = len(stages) * y.shape[1] * len(data.sets) >= _MIN_FITS_FOR_PROCESSES
    done = threads.spread(
        _run, (data, stages, settings), tasks, holds_gil=settings.is_foreign, is_long=is_long
    )
    statistics = _gather(chain.from_iterable(done), report, stages, settings, advance)

    # Folds are added by Stouffer's rule, each weighted by the number of folds that its model trained on.
    log_p, ratio, error = statistics.reshape(*statistics.shape[:3], settings.n_splits, -1)
    weights = np.arange(1, settings.n_folds) / np.arange(settings.n_folds).sum()
    if settings.n_folds == 2:
        report.split_log_p = log_p[..., 0]
    else:
        scores = special.ndtri_exp(np.minimum(log_p, _MAX_LOG_P))
        report.split_log_p = special.log_ndtr(scores @ weights / np.linalg.norm(weights))
    # Splits share their observations: Cauchy's rule allows that, and their mean gets the error of one.
    report.log_p = cauchy_combination(report.split_log_p)
    report.mse_ratio = (ratio @ weights).mean(-1)
    # The error of training shows as the splits' spread. Where no split has learned anything, neither error
    # shows, and what is left is the r2 of one chance predictor in a half, 2 / n.
    by_testing = np.sqrt(error**2 @ weights**2).mean(-1)
    by_training = np.hypot((ratio @ weights).std(-1), 2 / len(y) * report.mse_ratio)
    report.mse_ratio_se = np.hypot(by_testing, by_training)
    if settings.wants_predictions:
        report.r2_total[:] = [_r2_total(y, predictions) for predictions in report.predictions]
    if unsplit:
        parts, shares = zip(*(task.result() for task in unsplit), strict=True)
        every = np.concatenate([np.hstack(parts), report.log_p[..., None]], axis=-1)
        report.log_p = cauchy_combination(np.minimum(every, _MAX_PART_LOG_P), shares[0])
    return report


def _r2_total(y: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    is_held_out = ~np.isnan(predictions).all(1)
    errors = np.square(y[is_held_out] - predictions[is_held_out]).sum(0, dtype=float)
    squares = np.square(y[is_held_out] - y.mean(0, dtype=float)).sum(0)
    return np.asarray(1 - np.minimum(errors / (squares + 1e-300), MAX_MSE_RATIO))


def _run(
    shared: tuple[Predictors, list[Stage], Settings], task: tuple[int, np.ndarray, np.ndarray]
) -> list[tuple[int, StageResult]]:
    data, stages, settings = shared
    number, y, responses = task
    return [(number, result) for result in run_stage(data, y, responses, stages[number], settings)]


def _gather(
    results: Iterable[tuple[int, StageResult]],
    report: Report,
    stages: list[Stage],
    settings: Settings,
    advance: Callable[[float], object],
) -> np.ndarray:
    """Average importances and predictions into `report`, and return 3 x sets x responses x stages."""
    statistics = np.full((3, *report.log_p.shape, settings.n_stages), np.nan)
    for total in (*report.importance, report.predictions):
        total.fill(0)
    for number, result in results:
        if result.failure:
            report.failures.setdefault(int(result.responses[0]), result.failure)
        if number < settings.n_stages:
            for index, values in enumerate(result.statistics):
                statistics[:, index, :, number][:, result.responses] = values
            for index, rises in enumerate(result.importance):
                report.importance[index][:, result.responses] += rises / settings.n_stages
        for index, predicted in enumerate(result.predictions):
            report.predictions[index][np.ix_(stages[number].test, result.responses)] += predicted
        advance(len(result.responses) / (len(stages) * len(report.status)))
    for array in (np.moveaxis(statistics, 2, -1), *report.importance, report.predictions):
        array[..., list(report.failures)] = np.nan
    if settings.wants_predictions:
        times = np.bincount(
            np.concatenate([stage.test for stage in stages]), minlength=report.predictions.shape[1]
        )
        report.predictions /= np.where(times, times, np.nan)[:, None]
    return statistics


def _test_predictions(data: Predictors, y: np.ndarray, predictions: np.ndarray, settings: Settings) -> Report:
    """Test predictions made elsewhere. Their scale is unknown, so `r2` uses the best positive slope."""
    require_rows(max(data.conditions.shape[1], MIN_FOLD // 2), len(y))
    design = design_on_all(data)
    test = CovarianceTest(design, y.astype(float))
    report = Report(data, y, settings)
    report.log_p[:] = test.log_p(predictions.astype(float))
    report.split_log_p[:] = report.log_p[..., None]
    left = test.overall.residuals(predictions.astype(float))
    slope = np.maximum((left * test.residuals).sum(0), 0) / (np.square(left).sum(0) + 1e-300)
    report.mse_ratio[:], report.mse_ratio_se[:] = mse_ratio(
        test.residuals, test.residuals - slope * left, design
    )
    report.r2_total[:] = 1 - np.square(test.residuals - slope * left).sum(0) / (test.overall.dof * y.var(0))
    return report
