"""What a prediction test is given, and which combinations of options it refuses."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol, TypeAlias, get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from foretest._inputs.arguments import require_count
from foretest.learners._protocol import Learner, Matrix

Table: TypeAlias = ArrayLike | pd.DataFrame | sparse.sparray | sparse.spmatrix
Statistic = Literal["covariance", "paired_t", "t", "rank_sum"]
Loss = Literal["squared", "huber", "cross_entropy", "hinge"]
DISCRETE_LOSSES = ("cross_entropy", "hinge")
MAX_STAGES = 1000
N_SPLITS = 5


class SupportsFitPredict(Protocol):
    """An estimator in the manner of scikit-learn's."""

    def fit(self, x: Any, y: Any, /) -> object: ...
    def predict(self, x: Any, /) -> ArrayLike: ...


LearnerChoice: TypeAlias = str | Learner | SupportsFitPredict


@dataclass(frozen=True)
class Predictors:
    """All but the responses, with one row for each observation."""

    sets: list[Matrix]
    """X. Each set of features is tested on its own."""
    given: np.ndarray
    """The part of Z that a learner may train on."""
    covariates: np.ndarray
    """The part of Z that is only regressed out."""
    groups: np.ndarray | None = None

    @cached_property
    def conditions(self) -> np.ndarray:
        """Z: all that the test conditions on."""
        return np.hstack([self.covariates, self.given])

    def take(self, rows: np.ndarray) -> Predictors:
        """Return some of the observations."""
        groups = None if self.groups is None else self.groups[rows]
        return Predictors([x[rows] for x in self.sets], self.given[rows], self.covariates[rows], groups)


@dataclass(frozen=True)
class Settings:
    """How the test runs. `prediction_test` describes the options."""

    learner: Learner
    statistic: Statistic = "covariance"
    n_splits: int = N_SPLITS
    null_learner: Learner | None = None
    loss: Loss = "squared"
    n_folds: int = 2
    n_permutations: int | None = None
    wants_importance: bool = False
    wants_predictions: bool = False
    predicts_all: bool = False
    """Whether one more fit ensures that every observation has a held-out prediction."""
    wants_pvalues: bool = True
    """Without, only the splits run, which is enough for `r2`."""
    are_antibodies: bool = False
    max_fold: int | None = None
    """The most observations in a fold, without groups. The rest of a split neither train nor test."""
    given_learner: Learner | None = None
    """Stands in for a `learner` that cannot be fitted to the given features alone."""

    def __post_init__(self) -> None:
        for name, value, kind in (("statistic", self.statistic, Statistic), ("loss", self.loss, Loss)):
            if value not in get_args(kind):
                raise ValueError(f"{name}={value!r} is unknown; choose from {get_args(kind)}.")
        require_count("n_splits", self.n_splits)
        require_count("n_folds", self.n_folds, 2)
        if self.n_stages > MAX_STAGES:
            raise ValueError(
                f"n_splits={self.n_splits} asks for more than {MAX_STAGES} fits. Past 15, little is gained."
            )
        if self.n_permutations is not None:
            require_count("n_permutations", self.n_permutations)
            if self.statistic not in ("t", "rank_sum"):
                raise ValueError(
                    f"n_permutations is for statistic='t' or 'rank_sum'. statistic={self.statistic!r} is "
                    "studentised, and permuting it would assume even noise. Leave n_permutations out."
                )
        if self.statistic == "covariance" and self.null_learner and not self.null_is_linear:
            raise ValueError(
                "statistic='covariance' needs null_learner='linear': two flexible learners err differently, "
                "so each adds to the other although neither is better. Pass statistic='paired_t'."
            )
        for learner in filter(None, (self.learner, self.null_learner)):
            if learner.is_classifier and self.loss not in DISCRETE_LOSSES:
                raise ValueError(
                    f"{learner.name} is a classifier, and the loss is {self.loss!r}. "
                    "Pass a regressor, or labels with loss='cross_entropy' or 'hinge'."
                )

    @property
    def n_stages(self) -> int:
        """The fits that are tested: each fold of each split, but for the first."""
        return self.n_splits * (self.n_folds - 1)

    @property
    def null_is_linear(self) -> bool:
        """Whether the null is that the mean is a line in all features."""
        return self.null_learner is not None and self.null_learner.is_least_squares

    @property
    def is_foreign(self) -> bool:
        """Whether a learner runs others' Python code."""
        return self.learner.is_foreign or bool(self.null_learner and self.null_learner.is_foreign)

    @property
    def tests_unsplit(self) -> bool:
        """Whether components and single features are tested too, which has the same null only here."""
        is_plain = self.statistic == "covariance" and self.null_learner is None and self.loss != "huber"
        return is_plain and self.learner.fits_single_features
