"""Which observations train a model, and which test it."""

import numpy as np

from foretest._prediction.conditioning import MIN_TESTED_GROUPS, lacks_squares
from foretest._prediction.settings import Predictors, Settings
from foretest._prediction.stage import Stage
from foretest._stats.status import Status

MIN_FOLD = 10
"""Limit: the observations in each part of a split."""
MAX_CONDITIONS = 3000
"""Speed: regressing out the columns of Z is cubic in their number."""
_SIZE_JITTER = 3
"""Tuned: groups are dealt by their size times a random factor from 1 to this, so that splits differ."""
_ENOUGH_HELD_OUT = 12
"""Tuned: two thirds of the groups are held out, up to this many, since t needs degrees of freedom."""


class TooFewObservationsError(ValueError):
    """The test cannot hold its level on so few."""

    status = Status.TOO_FEW_OBSERVATIONS


class TooFewGroupsError(TooFewObservationsError):
    """Groups are the unit, however many observations they have."""

    status = Status.TOO_FEW_DONORS


def draw_stages(data: Predictors, settings: Settings, rng: np.random.Generator) -> list[Stage]:
    """For each split, deal the observations into folds, and predict each fold from those before it.

    Each stage's p-value is then valid given the earlier ones, so their z-scores can be added. In ordinary
    cross-validation the folds train on each other, and give correlated statistics.
    """
    size = len(data.given)
    stages = []
    for _ in range(settings.n_splits):
        if data.groups is None:
            order = rng.permutation(size)
            is_used = order < settings.n_folds * (settings.max_fold or size)
            fold = np.where(is_used, order % settings.n_folds, settings.n_folds)
        else:
            fold = _deal_groups(data.groups, settings.n_folds, rng)
        if (smallest := np.bincount(fold, minlength=settings.n_folds)[: settings.n_folds].min()) < MIN_FOLD:
            whole = (
                ""
                if data.groups is None
                else f" They are in {len(set(data.groups))} groups, which stay whole."
            )
            raise TooFewObservationsError(
                f"Of {size} observations in {settings.n_folds} parts, one part has {smallest}, and the test "
                f"needs {MIN_FOLD} in each.{whole}"
            )
        for step in range(1, settings.n_folds):
            stages.append(
                Stage(np.flatnonzero(fold < step), np.flatnonzero(fold == step), int(rng.integers(2**63)))
            )
    regressed_out = data.sets[0] if settings.null_is_linear else data.conditions
    n_rows = min(stage.size for stage in stages)
    require_rows(regressed_out.shape[1], n_rows)
    if settings.learner.is_classifier and lacks_squares(data.conditions, n_rows):
        raise TooFewObservationsError(
            f"The test conditions on {data.conditions.shape[1]} columns, and a part of the split has "
            f"{n_rows} observations. A classifier needs nine for each column, since it cannot be trained on "
            "residuals. Pass their leading components, or learner='auto', 'forest' or 'xgboost'."
        )
    if settings.predicts_all:
        # This stage predicts all that the first split does not hold out, but is not tested.
        held_out = np.sort(np.concatenate([stage.test for stage in stages[: settings.n_folds - 1]]))
        stages.append(Stage(held_out, np.setdiff1d(np.arange(size), held_out), stages[0].seed))
    return stages


def _deal_groups(groups: np.ndarray, n_folds: int, rng: np.random.Generator) -> np.ndarray:
    """Give each group to the emptiest fold with a place, in a random order that lets large ones go early."""
    _, codes, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    places = _groups_in_folds(len(sizes), n_folds)
    left = dict(enumerate(places))
    # Less than one observation, to break ties.
    filled = (rng.random(n_folds) / len(groups)).tolist()
    fold = np.empty(len(sizes), int)
    for group in np.argsort(-sizes * rng.uniform(1, _SIZE_JITTER, len(sizes))):
        fold[group] = emptiest = min((each for each in left if left[each]), key=filled.__getitem__)
        filled[emptiest] += sizes[group] / places[emptiest]
        left[emptiest] -= 1
    return np.asarray(fold[codes])


def _groups_in_folds(count: int, n_folds: int) -> list[int]:
    """Return the number of groups in each fold. The first only trains, and so can do with one."""
    if count < (needed := 1 + MIN_TESTED_GROUPS * (n_folds - 1)):
        remedy = "Lower n_folds." if count > MIN_TESTED_GROUPS else "To describe these, test each alone."
        raise TooFewGroupsError(
            f"There are {count} groups, and a test that speaks of other groups needs {needed}: one to train "
            f"on, and {MIN_TESTED_GROUPS} in each held-out part. {remedy}"
        )
    first = min(count // n_folds, max(count // 3, count - _ENOUGH_HELD_OUT), count - needed + 1)
    return [first, *(len(part) for part in np.array_split(range(count - first), n_folds - 1))]


def require_rows(n_columns: int, n_rows: int) -> None:
    """Refuse to condition on more than can be regressed out exactly."""
    problem = f"The test conditions on {n_columns} columns, and"
    if n_columns > MAX_CONDITIONS:
        raise ValueError(f"{problem} the limit is {MAX_CONDITIONS}. Pass their leading components.")
    if 2 * n_columns > n_rows:
        raise TooFewObservationsError(
            f"{problem} a part of the split has {n_rows} observations. It needs two for each column, or what "
            "is tested could stand in for them. Pass their leading components."
        )
