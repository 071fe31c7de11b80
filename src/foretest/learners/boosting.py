"""XGBoost, with the features binned once for a block of responses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import sparse

from foretest._counts import require_count
from foretest.learners.matrices import dense
from foretest.learners.protocol import Learner, Matrix, Model

_ROWS_FOR_SPARSE = 2000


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
        """Binning costs about half as much as one response."""
        return 16

    def train(self, x: Matrix, y: np.ndarray, nuisance: np.ndarray, seed: int) -> Model:
        """Fit responses of 0 and 1 by cross-entropy, and others by squared error."""
        import xgboost

        # XGBoost reads absent entries as missing, and tries each split both ways for them. That pays only
        # where it skips many zeros. Fit and prediction must use one container.
        container = sparse.csr_matrix if sparse.issparse(x) and x.shape[0] >= _ROWS_FOR_SPARSE else dense
        binned = xgboost.QuantileDMatrix(container(x), max_bin=self.max_bin, nthread=1)
        settings = {"max_depth": self.max_depth, "eta": self.learning_rate, "max_bin": self.max_bin}
        is_binary = (y.min(0) == 0) & (y.max(0) == 1) & (y == y.round()).all(0)
        # XGBoost has single precision, and will not split for a gain below 1e-6.
        mean, unit = np.where(is_binary, 0, y.mean(0)), np.where(is_binary, 1, y.std(0) + 1e-300)
        boosters = []
        for response, binary in zip(((y - mean) / unit).T, is_binary, strict=True):
            binned.set_label(response)
            objective = "binary:logistic" if binary else "reg:squarederror"
            options = settings | {"objective": objective, "base_score": float(response.mean()), "nthread": 1}
            boosters.append(xgboost.train(options, binned, self.n_estimators))

        def predict(new: Matrix) -> np.ndarray:
            rows = container(new)
            return np.asarray(
                mean + unit * np.column_stack([booster.inplace_predict(rows) for booster in boosters])
            )

        return predict
