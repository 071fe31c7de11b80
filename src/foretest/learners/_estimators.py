"""Learners that other libraries fit: any scikit-learn estimator, least squares and XGBoost."""

import warnings
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from foretest._compute.parallel import stop_if_asked
from foretest._inputs.arguments import require_count
from foretest.learners._protocol import Learner, Matrix, Predict, dense

_MIN_SINGULAR_VALUE = 1e-6  # Limit: relative to the largest; less may be rounding in single precision.
_MIN_ROWS_FOR_SPARSE = 2000  # Speed: with fewer, XGBoost is quicker on dense features.


@dataclass(frozen=True)
class Estimator(Learner):
    """A copy of the estimator is fitted to each response; the user's own is never touched."""

    estimator: Any
    is_preset: bool = False
    """Users cannot act on a preset's warnings about convergence, and the test holds without it."""

    is_foreign: ClassVar[bool] = True

    @property
    def name(self) -> str:
        """The estimator's class."""
        return type(self.estimator).__name__

    @property
    def is_classifier(self) -> bool:
        """Whether it predicts labels."""
        # scikit-learn's own check raises for estimators that do not inherit its tags.
        final = self.estimator[-1] if hasattr(self.estimator, "steps") else self.estimator
        if hasattr(final, "__sklearn_tags__"):
            from sklearn.base import ClassifierMixin

            # Listed after BaseEstimator, the mixin never gets to set its tag.
            kind = final.__sklearn_tags__().estimator_type
            return isinstance(final, ClassifierMixin) if kind is None else bool(kind == "classifier")
        return hasattr(final, "predict_proba") or getattr(final, "_estimator_type", None) == "classifier"

    def responses_per_task(self, observations: int) -> int:
        """Responses share nothing."""
        return int(np.clip(2**11 // observations, 1, 8))

    def train(self, x: np.ndarray, y: np.ndarray, nuisance: np.ndarray, seed: int) -> Predict:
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
        unseeded = [key for key in parameters if key.endswith("random_state") and parameters[key] is None]
        if unseeded:
            estimator.set_params(**dict.fromkeys(unseeded, seed % 2**31))
        for value in parameters.values():
            # A splitter such as KFold has no parameters to list. It is the clone's own copy.
            if hasattr(value, "split") and getattr(value, "random_state", 0) is None:
                value.random_state = seed % 2**31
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

    is_least_squares: ClassVar[bool] = True

    def responses_per_task(self, observations: int) -> int:
        """Take many, since they share one factorisation."""
        return max(2**22 // observations, 256)

    def train(self, x: np.ndarray, y: np.ndarray, nuisance: np.ndarray, seed: int) -> Predict:
        """Standardise, so that units do not decide which columns are redundant."""
        centre = x.mean(0, dtype=float)
        spread = np.where(np.ptp(x, axis=0) > 0, x.std(0, dtype=float), np.inf)
        mean = y.mean(0)
        slopes = np.linalg.lstsq((x - centre) / spread, y - mean, _MIN_SINGULAR_VALUE)[0] / spread[:, None]
        return lambda new: mean + (new - centre) @ slopes


@dataclass(frozen=True, kw_only=True)
class XGBoost(Learner):
    """Gradient-boosted trees. The parameters are those of `xgboost.XGBRegressor`.

    Parameters
    ----------
    n_estimators
        The number of trees.
    max_depth
        Their depth.
    learning_rate
        The share of each tree that is added.
    max_bin
        The number of bins of each feature.
    """

    n_estimators: int = 50
    max_depth: int = 3
    learning_rate: float = 0.1
    max_bin: int = 32

    takes_sparse: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_count("n_estimators", self.n_estimators)
        require_count("max_depth", self.max_depth)
        require_count("max_bin", self.max_bin, 2)
        if not 0 < self.learning_rate <= 1:
            raise ValueError(f"learning_rate={self.learning_rate!r}: pass a number above 0, up to 1.")

    def responses_per_task(self, observations: int) -> int:
        """They share the binning of the features, which costs about half as much as one of them."""
        return 16

    def train(self, x: Matrix, y: np.ndarray, nuisance: np.ndarray, seed: int) -> Predict:
        """Fit responses of 0 and 1 by cross-entropy, and others by squared error."""
        import xgboost

        class StopIfAsked(xgboost.callback.TrainingCallback):
            def after_iteration(self, *_: Any) -> None:
                stop_if_asked()

        # XGBoost reads absent entries as missing, and tries each split both ways for them. That pays only
        # where it skips many zeros. Fit and prediction must use one container.
        container = sparse.csr_matrix if sparse.issparse(x) and x.shape[0] >= _MIN_ROWS_FOR_SPARSE else dense
        binned = xgboost.QuantileDMatrix(container(x), max_bin=self.max_bin, nthread=1)
        settings = {"max_depth": self.max_depth, "eta": self.learning_rate, "max_bin": self.max_bin}
        is_binary = (y.min(0) == 0) & (y.max(0) == 1) & (y == y.round()).all(0)
        # XGBoost has single precision, and will not split for a gain below 1e-6.
        mean = np.where(is_binary, 0, y.mean(0))
        unit = np.where(is_binary, 1, y.std(0) + 1e-300)
        boosters = []
        for response, binary in zip(((y - mean) / unit).T, is_binary, strict=True):
            binned.set_label(response)
            objective = "binary:logistic" if binary else "reg:squarederror"
            options = settings | {"objective": objective, "base_score": float(response.mean()), "nthread": 1}
            boosters.append(xgboost.train(options, binned, self.n_estimators, callbacks=[StopIfAsked()]))

        def predict(new: Matrix) -> np.ndarray:
            stop_if_asked()
            rows = container(new)
            return mean + unit * np.column_stack([booster.inplace_predict(rows) for booster in boosters])

        return predict
