"""Test predictions that were made elsewhere, for observations that their model never saw."""

from __future__ import annotations

import numpy as np

from foretest.prediction.nuisance import require_room
from foretest.prediction.settings import Predictors, TooFewObservationsError
from foretest.prediction.single_features import association_on_all
from foretest.prediction.splits import LEAST_FOLD
from foretest.prediction.tally import Findings
from foretest.prediction.verdict import error_ratio


def judge_predictions(data: Predictors, y: np.ndarray, predictions: np.ndarray) -> Findings:
    """Run the covariance test. Their scale is unknown, so each gets its best positive slope for `r2`."""
    require_room(max(data.conditions.shape[1], LEAST_FOLD // 2), len(y))
    association = association_on_all(data)
    test = association.of(y.astype(float))
    log_p = test.log_p(predictions.astype(float))[None]
    left = test.overall.residuals(predictions.astype(float))
    if np.isnan(log_p).all():
        raise TooFewObservationsError(
            "Too few groups, and too few observations within them, are left to judge by."
        )
    slope = np.maximum((left * test.residuals).sum(0), 0) / (np.square(left).sum(0) + 1e-300)
    ratio, error = error_ratio(test.residuals, test.residuals - slope * left, association)
    return Findings(
        log_p, log_p[..., None], ratio[None], error[None], [np.zeros((0, y.shape[1]))], predictions[None], {}
    )
