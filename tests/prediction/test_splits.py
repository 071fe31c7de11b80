"""How observations and groups are dealt into folds."""

import numpy as np
import pytest

from foretest._prediction import splits
from foretest._prediction.settings import Predictors, Settings
from foretest.learners._additive import Additive


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_a_fold_is_predicted_only_from_those_before_it(rng):
    nothing = np.zeros((60, 0))
    settings = Settings(Additive(), n_splits=1, n_folds=3)
    first, second = splits.draw_stages(Predictors([], nothing, nothing), settings, rng)
    assert set(first.train).isdisjoint(second.test)
    assert set(second.train) == {*first.train, *first.test}


def test_groups_are_dealt_evenly_and_differently_in_each_split(rng):
    groups = np.repeat(range(30), range(10, 70, 2))
    nothing = np.zeros((len(groups), 0))
    stages = splits.draw_stages(
        Predictors([], nothing, nothing, groups), Settings(Additive(), n_splits=10), rng
    )
    assert min(stage.size for stage in stages) > 0.42 * len(groups)
    assert len({tuple(stage.test) for stage in stages}) > 5


@pytest.mark.parametrize(
    ("count", "n_folds", "held_out"), [(4, 2, [3]), (6, 2, [4]), (20, 2, [12]), (41, 2, [21]), (7, 3, [3, 3])]
)
def test_most_of_a_few_groups_are_held_out(rng, count, n_folds, held_out):
    groups = np.repeat(range(count), rng.integers(10, 200, count))
    nothing = np.zeros((len(groups), 0))
    settings = Settings(Additive(), n_splits=1, n_folds=n_folds)
    stages = splits.draw_stages(Predictors([], nothing, nothing, groups), settings, rng)
    assert [len(set(groups[stage.test])) for stage in stages] == held_out
