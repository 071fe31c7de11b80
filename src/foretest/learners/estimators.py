"""Any scikit-learn estimator as a learner, and least squares."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from foretest.learners.protocol import Learner, Model


@dataclass(frozen=True)
class Estimator(Learner):
    """A copy of the estimator is fitted to each response; the user's own is never touched."""

    estimator: Any
    is_preset: bool = False
    """Users cannot act on a preset's warnings about convergence, and the test holds without it."""

    is_foreign: ClassVar[bool] = True

    @property
    def is_classifier(self) -> bool:
        """Whether it predicts labels."""
        # scikit-learn's own check raises for estimators that do not inherit its tags.
        final = self.estimator[-1] if hasattr(self.estimator, "steps") else self.estimator
        if hasattr(final, "__sklearn_tags__"):
            return bool(final.__sklearn_tags__().estimator_type == "classifier")
        return hasattr(final, "predict_proba") or getattr(final, "_estimator_type", None) == "classifier"

    def responses_per_task(self, observations: int) -> int:
        """Responses share nothing."""
        return int(np.clip(2**11 // observations, 1, 8))

    def train(self, x: np.ndarray, y: np.ndarray, nuisance: np.ndarray, seed: int) -> Model:
        """Fit each response that varies."""
        fitted = [self._fit(x, response, seed) if np.ptp(response) else None for response in y.T]
        return lambda new: np.column_stack(
            [
                np.full(len(new), constant) if estimator is None else self._predict(estimator, new)
                for estimator, constant in zip(fitted, y[0], strict=True)
            ]
        )

    def _fit(self, x: np.ndarray, response: np.ndarray, seed: int) -> Any:
        from sklearn.base import clone
        from sklearn.exceptions import ConvergenceWarning

        estimator = clone(self.estimator, safe=False)
        parameters = estimator.get_params() if hasattr(estimator, "get_params") else {}
        unseeded = [
            name for name, value in parameters.items() if name.endswith("random_state") and value is None
        ]
        if unseeded:
            estimator.set_params(**dict.fromkeys(unseeded, seed % 2**31))
        with warnings.catch_warnings():
            if self.is_preset:
                warnings.simplefilter("ignore", ConvergenceWarning)
            # Copies, since some estimators work in place.
            estimator.fit(x.copy(), response.astype(int if self.is_classifier else float))
        return estimator

    def _predict(self, estimator: Any, x: np.ndarray) -> np.ndarray:
        x = x.copy()
        if self.is_classifier and hasattr(estimator, "predict_proba"):
            return np.asarray(estimator.predict_proba(x), float)[:, 1]
        if self.is_classifier and hasattr(estimator, "decision_function"):
            return (np.asarray(estimator.decision_function(x), float).reshape(len(x)) + 1) / 2
        return np.asarray(estimator.predict(x), float).reshape(len(x))


class LeastSquares(Learner):
    """All responses in one solve; with more features than observations, the solution of least norm."""

    def responses_per_task(self, observations: int) -> int:
        """Take many, since they share one factorisation."""
        return max(2**22 // observations, 256)

    def train(self, x: np.ndarray, y: np.ndarray, nuisance: np.ndarray, seed: int) -> Model:
        """Standardise, so that units do not decide which columns are redundant."""
        centre, mean, spread = x.mean(0, dtype=float), y.mean(0), x.std(0, dtype=float)
        spread[np.ptp(x, axis=0) == 0] = np.inf
        slopes = np.linalg.lstsq((x - centre) / spread, y - mean, rcond=1e-6)[0] / spread[:, None]
        return lambda new: mean + (new - centre) @ slopes
