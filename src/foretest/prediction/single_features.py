"""Does any one feature go with the response? This needs no learner, so it can use all observations.

Choosing one feature of thousands on half of the data, and confirming it on the other half, finds a weak
signal about two thirds as often.
"""

from __future__ import annotations

import numpy as np

from foretest.learners.matrices import dense
from foretest.learners.protocol import Matrix
from foretest.learners.terms import Shapes, Terms
from foretest.prediction.association import Association, ResponseAssociation
from foretest.prediction.fitting import beyond_curves, spare_curves
from foretest.prediction.nuisance import has_room_for_curves, has_several_curves, nuisance_terms
from foretest.prediction.settings import Predictors

_CANDIDATES = 3


def association_on_all(data: Predictors) -> Association:
    """Return the covariance test on all observations."""
    z = data.conditions
    return Association(nuisance_terms(z, slice(None), len(z)), data.groups, fits_links=has_several_curves(z))


def single_feature_log_p(data: Predictors, y: np.ndarray, seed: int) -> np.ndarray:
    """Return sets x responses of the best feature's log p-value, corrected for all that were looked at."""
    association = association_on_all(data)
    has_curves = has_room_for_curves(data.conditions, len(y))
    curves, y = None if has_curves else spare_curves(data.conditions), y.astype(float)
    test = association.of(
        y, [] if curves is None else [y - beyond_curves(y, curves, association.overall, seed)]
    )
    every = (Terms(x, association.overall.with_constant, has_curves=has_curves) for x in data.sets)
    return np.array(
        [_best_feature(x, terms, test, curves, seed) for x, terms in zip(data.sets, every, strict=True)]
    )


def _best_feature(
    x: Matrix, terms: Terms, test: ResponseAssociation, curves: Matrix | None, seed: int
) -> np.ndarray:
    responses = np.arange(test.residuals.shape[1])
    scores = terms.scores(terms.standardised(test.residuals)[0])
    # The plain scores only choose the candidates, whose tests then allow for uneven and skewed noise.
    promise = (np.square(scores) + 2 * np.log(terms.shares, dtype=np.float32)[:, None, None]).reshape(
        -1, len(responses)
    )
    best = np.argpartition(-promise, min(_CANDIDATES, len(promise)) - 1, axis=0)[:_CANDIDATES]
    shape, feature = np.divmod(best, x.shape[1])
    columns = dense(x[:, feature.ravel()])
    chosen = np.array(Shapes(columns)(columns))[shape.ravel(), :, np.arange(best.size)].T
    chosen = beyond_curves(
        chosen * np.sign(scores[shape, feature, responses]).ravel(), curves, test.overall, seed
    )
    log_p = np.array([test.log_p(part) for part in np.hsplit(chosen, len(best))])
    log_p += np.log(2 * max(terms.n_usable, 1) / terms.shares[shape])
    # From Bonferroni's expected count to the chance of at least one, which is near uniform.
    expected = np.min(log_p, axis=0)
    return np.asarray(
        np.where(expected < -30, expected, np.log(-np.expm1(-np.exp(np.maximum(expected, -30)))))
    )
