"""Train a learner beside the nuisance terms, under a loss. Nothing here sees a held-out response."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from foretest._prediction.conditioning import NuisanceProjection, NuisanceRegression, terms_suffice
from foretest._stats.comparisons import is_skewed
from foretest.learners._additive import Additive
from foretest.learners._protocol import Learner, Matrix, Predict, as_features, dense

_HUBER_THRESHOLD = 1.345 * 1.4826
"""Derived: in median absolute deviations, the threshold that is 95% efficient under normal noise."""
_FENCE = 1.5
"""Tuned: on Cauchy noise. In interquartile ranges beyond the quartiles, as in a box plot."""


@dataclass(frozen=True)
class Fit:
    """A prediction of the held-out rows: the learner's part plus the nuisance terms' part."""

    model: Predict
    learned: np.ndarray
    """The learner's part."""
    remainder: np.ndarray | None
    """What the nuisance terms are to explain in the training rows."""
    nuisance: NuisanceRegression
    bounds: tuple[np.ndarray, np.ndarray] | None = None
    """The range of the training responses. A regression on a sparse column can extrapolate far beyond it."""

    @cached_property
    def predictions(self) -> np.ndarray:
        """The sum of both parts."""
        return self.with_nuisance(self.learned)

    def with_nuisance(self, learned: np.ndarray) -> np.ndarray:
        """Add the nuisance terms' part to a learner's, and keep the sum within the bounds."""
        total = np.asarray(learned + self._nuisance_part)
        return total if self.bounds is None else np.clip(total, *self.bounds)

    @cached_property
    def _nuisance_part(self) -> np.ndarray | float:
        return 0.0 if self.remainder is None else self.nuisance.predicted(self.remainder)


class Trainer:
    """Fits any learner to one block of training responses."""

    def __init__(
        self,
        y: np.ndarray,
        nuisance: NuisanceRegression,
        seed: int,
        *,
        is_huber: bool,
        is_bounded: bool = True,
        clips_outliers: bool = False,
    ) -> None:
        self._for_learners = _without_outliers(y) if clips_outliers else y
        self._y = y
        self._bounds = (y.min(0), y.max(0)) if is_bounded else None
        self._nuisance = nuisance
        self._seed = seed
        self.huber_threshold = _huber_threshold(y) if is_huber else None

    def fit(self, learner: Learner | None, train: Matrix, test: Matrix) -> Fit:
        """Without a learner, the nuisance terms alone predict.

        Huber's loss with threshold c is approached by two steps of majorisation. Each fits m + clip(y - m,
        -c, c) by least squares, where m is first the median and then the first step's fit.
        """
        target = self._y if learner is None else self._for_learners
        if (threshold := self.huber_threshold) is not None:
            centre = np.median(self._y, axis=0)
            target = centre + np.clip(self._y - centre, -threshold, threshold)
            model, remainder = self._train(learner, train, target)
            centre = model(train) + (0 if remainder is None else self._nuisance.fitted(remainder))
            target = centre + np.clip(self._y - centre, -threshold, threshold)
        model, remainder = self._train(learner, train, target)
        learned = model(test)
        if not np.isfinite(learned).all():
            raise ValueError("The learner predicted NaN or infinity.")
        return Fit(model, learned, remainder, self._nuisance, self._bounds)

    def _train(self, learner: Learner | None, x: Matrix, y: np.ndarray) -> tuple[Predict, np.ndarray | None]:
        basis = self._nuisance.basis
        if learner is None:
            return lambda new: np.zeros((new.shape[0], y.shape[1])), y
        if learner.partials_out:
            model = learner.train(x, y, basis, self._seed)
            return model, y - model(x)
        if basis.shape[1] == 1:
            # With only a mean to remove, labels stay labels for a classifier.
            return learner.train(x, y, basis, self._seed), None
        return learner.train(x, y - self._nuisance.fitted(y), basis, self._seed), y


def _huber_threshold(y: np.ndarray) -> np.ndarray:
    deviations = np.abs(y - np.median(y, axis=0))
    typical = np.median(deviations, axis=0)
    # Where most values are tied, the others must set the scale.
    for column in np.flatnonzero((typical == 0) & deviations.any(0)):
        typical[column] = np.median(deviations[deviations[:, column] > 0, column])
    return np.asarray(_HUBER_THRESHOLD * typical)


def _without_outliers(y: np.ndarray) -> np.ndarray:
    """Clip each column at Tukey's fences, unless it is skewed or mostly tied: then its tail is the signal."""
    low, high = np.quantile(y, [0.25, 0.75], axis=0)
    reach = np.where((high > low) & ~is_skewed(y), _FENCE * (high - low), np.inf)
    return np.asarray(np.clip(y, low - reach, high + reach))


def features_for(learner: Learner, x: Matrix, given: np.ndarray) -> Matrix:
    """Return what the learner trains on, in a container that it takes."""
    if learner.sees_given and given.shape[1]:
        return np.hstack([dense(x), given])
    return x if learner.takes_sparse else dense(x)


def curve_features(z: np.ndarray, n_rows: int) -> Matrix | None:
    """Return `z` and its squares for the additive learner, if the nuisance terms lack some of its curves."""
    if terms_suffice(z, n_rows):
        return None
    z = as_features(z)
    if sparse.issparse(z):
        return sparse.hstack([z, z.power(2)], "csr")
    return np.hstack([z, np.square(z - z.mean(0))])


def beyond_curves(values: np.ndarray, curves: Matrix, terms: NuisanceProjection, seed: int) -> np.ndarray:
    """Take out of each column what the additive learner explains of it by `curve_features`."""
    return np.asarray(values - Additive().train(curves, values, terms.with_constant, seed)(curves))
