"""Tests that train nothing, and so can use all observations."""

from functools import lru_cache

import numpy as np

from foretest._compute.products import STRIP
from foretest._prediction.components import Components, components
from foretest._prediction.conditioning import CovarianceTest, NuisanceProjection
from foretest._prediction.fitting import beyond_curves, curve_features
from foretest._prediction.scoring import design_on_all
from foretest._prediction.settings import Predictors
from foretest._stats.kernel_test import kernel_log_p
from foretest.learners._additive import MAX_FEW, AdditiveTerms
from foretest.learners._protocol import Matrix, dense

_WEIGHTS = {
    "one": (0, 0, 0.8, 0.2),
    "few": (0.2, 0.35, 0.25, 0.2),
    "many": (0.15, 0.1, 0.55, 0.2),
    "groups": (0, 0, 0.7, 0.3),
    "few groups": (0, 0, 0.1, 0.9),
    "few cells": (0.81, 0.02, 0.05, 0.12),
    "many cells": (0.2, 0.03, 0.6, 0.17),
}
"""Tuned on real antibodies and planted signals. In few cells, only a broad programme can be told from noise
among thousands of genes. In many, programmes are found at any weight, and single genes are the hard case."""
_MANY_GROUPS = 30
"""Tuned: a t test over fewer groups can hardly outlast the search among many features."""
_FEW_AND_MANY_CELLS = (100, 1000)
"""Tuned: between these, the weights move from the first to the second."""
_PREFERENCE_FOR_RAISED = 0.7
"""Tuned on four panels of PBMCs. From 0.4 on, the gain is about the same."""
_ENTRIES_PER_BLOCK = 2**21
"""Speed: of the responses that are tested at once, each of which needs a dozen arrays."""
_CANDIDATES = 3
"""Speed: the single terms of each response that get the full covariance test."""
_LOG_TINY = -30
"""Limit: below exp(-30), 1 - exp(-x) is x to 13 digits."""


def unsplit_log_p(
    data: Predictors, y: np.ndarray, seed: int, are_antibodies: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return sets x responses x 3 log p-values, and sets x 1 x 4 weights for Cauchy's rule.

    The tests are of the leading components, of all components alike, and of the best single term. The last
    weight is that of the splits. Rows of one group are not independent, so groups have no test of components.
    """
    design = design_on_all(data)
    curves = curve_features(data.conditions, len(y))
    width = STRIP * max(_ENTRIES_PER_BLOCK // (STRIP * len(y)), 1)

    @lru_cache(1)
    def test_from(first: int) -> CovarianceTest:
        block = y[:, first : first + width].astype(float, order="F")
        own_terms = [] if curves is None else [block - beyond_curves(block, curves, design.overall, seed)]
        return CovarianceTest(design, block, own_terms)

    log_p = np.full((len(data.sets), y.shape[1], 3), np.nan)
    weights = np.tile(_WEIGHTS["groups"], (len(data.sets), 1, 1))
    for index, x in enumerate(data.sets):
        terms = AdditiveTerms(x, design.overall.with_constant, has_curves=curves is None)
        found = None
        if data.groups is None and terms.is_usable[0].any():
            found = _beyond(components(terms, np.random.default_rng(seed)), curves, design.overall, seed)
            weights[index] = _weights(found.kind, len(y), terms.n_usable)
        elif (
            design.members is not None and design.members.shape[0] < _MANY_GROUPS and terms.n_usable > MAX_FEW
        ):
            weights[index] = _WEIGHTS["few groups"]
        for first in range(0, y.shape[1], width):
            test, own = test_from(first), log_p[index, first : first + width]
            own[:, 2] = _best_term(terms, test, curves, seed)
            if found is not None:
                own[:, :2] = _along_components(found, test)
                if are_antibodies and found.kind == "expression":
                    own[:, 0] = np.minimum(own[:, 0] - _log_prior_weight(found, test), 0)
    return log_p, weights


def _weights(kind: str, n_rows: int, n_features: int) -> np.ndarray:
    if kind == "many":
        return np.array(_WEIGHTS["many"])
    if kind == "few":
        return np.asarray(np.array([1, n_features - 1]) @ [_WEIGHTS["one"], _WEIGHTS["few"]] / n_features)
    share = np.interp(np.log(n_rows), np.log(_FEW_AND_MANY_CELLS), [0, 1])
    return np.asarray(np.array([1 - share, share]) @ [_WEIGHTS["few cells"], _WEIGHTS["many cells"]])


def _beyond(found: Components, curves: Matrix | None, terms: NuisanceProjection, seed: int) -> Components:
    """Take out of the directions the curves in Z that the terms lack."""
    directions = found.directions.astype(float)
    if curves is not None:
        directions = np.linalg.qr(terms.residuals(beyond_curves(directions, curves, terms, seed)))[0]
    return found._replace(directions=directions)


def _along_components(found: Components, test: CovarianceTest) -> np.ndarray:
    """Test with falling weights, and with even ones, which for few features is the F test."""
    falling = found.eigenvalues / found.eigenvalues[0] if found.kind == "few" else found.falling_weights()
    weights = np.array([falling, np.ones(len(falling))])
    return kernel_log_p(found.directions, weights, test.residuals, test.overall.dof, test.overall.leverage)


def _log_prior_weight(found: Components, test: CovarianceTest) -> np.ndarray:
    """Favour an antibody that is raised in a minority of cells over one that is lowered there.

    The weight is `1 + a tanh(s)`, where s is the skewness of the fit. Turning all residuals over leaves the
    statistic as it is and turns s over, so the weight averages 1, and the weighted p-value holds. It spends
    the error rate unevenly on the two sides, as FAB tests do.
    """
    fit = found.directions * found.falling_weights() @ (found.directions.T @ test.residuals)
    squares = np.square(fit)
    skewness = (squares * fit).mean(0) / (squares.mean(0) ** 1.5 + 1e-300)
    return np.asarray(np.log1p(_PREFERENCE_FOR_RAISED * np.tanh(skewness)))


def _best_term(terms: AdditiveTerms, test: CovarianceTest, curves: Matrix | None, seed: int) -> np.ndarray:
    """Return the best single term's log p-value, corrected for the search.

    Choosing one feature of thousands on half of the rows, and testing it on the rest, finds a weak signal
    about two thirds as often. A term is one of the additive learner's shapes, with prior share w, in one of
    m features. Its one-sided covariance test gives p, and the result is 1 - exp(-b), where b = min(2 m p / w)
    is the weighted Bonferroni bound.
    """
    responses = np.arange(test.residuals.shape[1])
    scores = terms.scores(terms.standardised(test.residuals)[0])
    # The plain scores only choose the candidates, whose tests then allow for uneven and skewed noise.
    priority = np.square(scores) + 2 * np.log(terms.shares, dtype=np.float32)[:, None, None]
    priority = np.ascontiguousarray(priority.reshape(-1, len(responses)).T)
    best = np.argpartition(-priority, min(_CANDIDATES, priority.shape[1]) - 1)[:, :_CANDIDATES].T
    shape, feature = np.divmod(best, scores.shape[1])
    chosen = np.empty((*best.shape, len(test.residuals)), np.float32)
    for number in np.unique(shape):
        chosen[shape == number] = dense(terms.matrices[number][:, feature[shape == number]].T)
    chosen *= np.sign(scores[shape, feature, responses])[..., None]
    log_p = np.array(
        [
            test.log_p(part.T if curves is None else beyond_curves(part.T, curves, test.overall, seed))
            for part in chosen
        ]
    )
    log_bound = np.min(log_p + np.log(2 * max(terms.n_usable, 1) / terms.shares[shape]), axis=0)
    corrected = np.log(-np.expm1(-np.exp(np.maximum(log_bound, _LOG_TINY))))
    return np.where(log_bound < _LOG_TINY, log_bound, corrected)
