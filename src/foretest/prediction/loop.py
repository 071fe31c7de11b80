"""Split, fit and test, for many responses and several sets of features."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from foretest._threads import Threads
from foretest.prediction.nuisance import require_room
from foretest.prediction.settings import Predictors, Settings
from foretest.prediction.single_features import single_feature_log_p
from foretest.prediction.splits import Stage, draw_split, first_fold
from foretest.prediction.stage import StageResult, run_stage
from foretest.prediction.tally import Findings, Tally

_FITS_WORTH_PROCESSES = 40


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
    if settings.predicts_all:
        stages.append(first_fold(splits[0]))
    step = settings.learner.responses_per_task(len(y) // 2)
    blocks = np.split(np.arange(y.shape[1]), range(step, y.shape[1], step))

    scanned = blocks if settings.tests_single_features else []
    singles = [
        threads.pool.submit(lambda part: single_feature_log_p(data, y[:, part], seed), block)
        for block in scanned
    ]
    tally = Tally(data, y.shape[1], stages, settings)
    for number, result in _results(data, y, stages, blocks, settings, threads):
        tally.add(number, result)
        advance(len(result.responses) / (len(stages) * y.shape[1]))
    return tally.findings(np.hstack([single.result() for single in singles]) if singles else None)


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
    shared = (data, stages, settings)
    items = ((number, y[:, block[0] : block[-1] + 1], block) for number, block in tasks)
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
