"""Tests that train nothing, and so can use all observations."""

import numpy as np

from foretest._prediction.conditioning import CovarianceTest
from foretest._prediction.fitting import beyond_curves, curve_features
from foretest._prediction.scoring import design_on_all
from foretest._prediction.settings import Predictors
from foretest.learners._additive import AdditiveTerms, Shapes
from foretest.learners._protocol import Matrix, dense

_CANDIDATES = 3
"""Speed: the single terms of each response that get the full covariance test."""
_LOG_TINY = -30
"""Limit: below exp(-30), 1 - exp(-x) is x to 13 digits."""


def single_feature_log_p(data: Predictors, y: np.ndarray, seed: int) -> np.ndarray:
    """Return sets x responses of the best single term's log p-value, corrected for the search.

    This trains nothing, so it uses all observations. Choosing one feature of thousands on half of them, and
    testing it on the rest, finds a weak signal about two thirds as often. A term is one of the additive
    learner's shapes, with prior share w, in one of m features. Its one-sided covariance test gives p, and
    the result is 1 - exp(-b), where b = min(2 m p / w) is the weighted Bonferroni bound.
    """
    y = y.astype(float, order="F")
    design = design_on_all(data)
    curves = curve_features(data.conditions, len(y))
    own_terms = [] if curves is None else [y - beyond_curves(y, curves, design.overall, seed)]
    test = CovarianceTest(design, y, own_terms)
    return np.array([_best_term(x, test, curves, seed) for x in data.sets])


def _best_term(x: Matrix, test: CovarianceTest, curves: Matrix | None, seed: int) -> np.ndarray:
    responses = np.arange(test.residuals.shape[1])
    terms = AdditiveTerms(x, test.overall.with_constant, has_curves=curves is None)
    scores = terms.scores(terms.standardised(test.residuals)[0])
    # The plain scores only choose the candidates, whose tests then allow for uneven and skewed noise.
    priority = np.square(scores) + 2 * np.log(terms.shares, dtype=np.float32)[:, None, None]
    priority = priority.reshape(-1, len(responses))
    best = np.argpartition(-priority, min(_CANDIDATES, len(priority)) - 1, axis=0)[:_CANDIDATES]
    shape, feature = np.divmod(best, x.shape[1])
    columns = dense(x[:, feature.ravel()])
    chosen = np.array(Shapes(columns)(columns))[shape.ravel(), :, np.arange(best.size)].T
    chosen = chosen * np.sign(scores[shape, feature, responses]).ravel()
    if curves is not None:
        chosen = beyond_curves(chosen, curves, test.overall, seed)
    log_p = np.array([test.log_p(part) for part in np.hsplit(chosen, len(best))])
    log_bound = np.min(log_p + np.log(2 * max(terms.n_usable, 1) / terms.shares[shape]), axis=0)
    corrected = np.log(-np.expm1(-np.exp(np.maximum(log_bound, _LOG_TINY))))
    return np.where(log_bound < _LOG_TINY, log_bound, corrected)
