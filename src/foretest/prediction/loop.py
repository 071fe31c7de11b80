"""Split, fit and test, for many responses and several sets of features."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import special

from foretest._threads import Threads
from foretest.learners.additive import Additive
from foretest.prediction.nuisance import require_room
from foretest.prediction.settings import Predictors, Settings, TooFewObservationsError
from foretest.prediction.single_features import single_feature_log_p
from foretest.prediction.splits import Stage, draw_split, first_fold
from foretest.prediction.stage import StageResult, run_stage
from foretest.stats.combination import cauchy_combination

_FITS_WORTH_PROCESSES = 40
_SINGLE_FEATURE_WEIGHT = 0.55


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


def split_fit_test(
    data: Predictors,
    y: np.ndarray,
    settings: Settings,
    seed: int,
    threads: Threads,
    advance: Callable[[float], object],
) -> Findings:
    """Test responses that have no missing value. `advance` is told each share of the work that is done."""
    rng = np.random.default_rng(seed)
    splits = [draw_split(len(y), settings.n_folds, data.groups, rng) for _ in range(settings.n_splits)]
    stages = [stage for split in splits for stage in split]
    require_room(
        (data.sets[0] if settings.null_is_linear else data.conditions).shape[1],
        min(stage.size for stage in stages),
    )
    judged = len(stages)
    stages += [first_fold(splits[0])] * settings.predicts_all
    step = settings.learner.responses_per_task(len(y) // 2)
    blocks = np.split(np.arange(y.shape[1]), range(step, y.shape[1], step))

    scans = (
        isinstance(settings.learner, Additive)
        and (settings.statistic, settings.null_learner) == ("covariance", None)
        and settings.loss != "huber"
    )
    singles = [
        threads.pool.submit(lambda part: single_feature_log_p(data, y[:, part], seed), block)
        for block in blocks
        if scans
    ]
    log_p, ratio, error = np.full((3, len(data.sets), y.shape[1], len(stages)), np.nan)
    importance = [np.zeros((x.shape[1] * settings.wants_importance, y.shape[1])) for x in data.sets]
    predictions = np.zeros((len(data.sets), len(y) * settings.wants_predictions, y.shape[1]), np.float32)
    failures: dict[int, str] = {}
    for number, result in _results(data, y, stages, blocks, settings, threads):
        part = result.responses
        if result.failure:
            failures.setdefault(int(part[0]), result.failure)
        for index, outcome in enumerate(result.outcomes):
            log_p[index, part, number] = outcome.log_p
            ratio[index, part, number], error[index, part, number] = outcome.error_ratio, outcome.ratio_error
            importance[index][:, part] += outcome.importance * (number < judged) / judged
            if settings.wants_predictions:
                predictions[index][np.ix_(stages[number].test, part)] += outcome.predictions
        advance(len(part) / (len(stages) * y.shape[1]))
    if settings.wants_predictions:
        times = np.bincount(np.concatenate([stage.test for stage in stages]), minlength=len(y))
        predictions /= np.where(times, times, np.nan)[:, None]
    if not failures and np.isnan(log_p[..., :judged]).all():
        raise TooFewObservationsError(
            "Too few held-out groups, and too few observations within them, are left to judge by."
        )
    for array in (log_p, ratio, error):
        array[:, list(failures)] = np.nan
    for array in (*importance, predictions):
        array[..., list(failures)] = np.nan

    # Later stages have trained on more, so their predictions promise more.
    weights = np.arange(1.0, settings.n_folds)
    log_p, ratio, error = (
        array[..., :judged].reshape(*array.shape[:2], settings.n_splits, -1)
        for array in (log_p, ratio, error)
    )
    split_log_p = (
        log_p[..., 0]
        if len(weights) == 1
        else special.log_ndtr(special.ndtri_exp(np.minimum(log_p, -1e-9)) @ weights / np.linalg.norm(weights))
    )
    combined = cauchy_combination(split_log_p)
    if singles:
        both = np.stack([combined, np.hstack([single.result() for single in singles])], axis=-1)
        combined = cauchy_combination(both, np.array([1 - _SINGLE_FEATURE_WEIGHT, _SINGLE_FEATURE_WEIGHT]))
    weights /= weights.sum()
    # Splits share their observations, so their mean is given the standard error of one.
    return Findings(
        combined,
        split_log_p,
        (ratio @ weights).mean(-1),
        np.sqrt(error**2 @ weights**2).mean(-1),
        importance,
        predictions,
        failures,
    )


def _results(
    data: Predictors,
    y: np.ndarray,
    stages: list[Stage],
    blocks: list[np.ndarray],
    settings: Settings,
    threads: Threads,
) -> Iterator[tuple[int, StageResult]]:
    """Yield each result with the number of its stage."""
    tasks = [(number, block) for block in blocks for number in range(len(stages))]
    shared, items = (
        (data, stages, settings),
        ((number, y[:, block[0] : block[-1] + 1], block) for number, block in tasks),
    )
    if settings.is_foreign and not threads.cluster:
        from joblib import Parallel, delayed

        # Starting a process takes about as long as this many quick fits.
        is_long = len(stages) * y.shape[1] * len(data.sets) >= _FITS_WORTH_PROCESSES
        parallel = Parallel(threads.count if is_long else 1, return_as="generator", mmap_mode="c")
        results = parallel(delayed(_run_task)(shared, item) for item in items)
    else:
        results = threads.spread(_run_task, shared, items)
    for (number, _), parts in zip(tasks, results, strict=True):
        yield from ((number, part) for part in parts)


def _run_task(
    shared: tuple[Predictors, list[Stage], Settings], item: tuple[int, np.ndarray, np.ndarray]
) -> list[StageResult]:
    (data, stages, settings), (number, y, responses) = shared, item
    return run_stage(data, y, responses, stages[number], settings)
