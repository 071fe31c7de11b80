"""What the prediction test asks of a learner."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import numpy as np

Matrix: TypeAlias = Any
"""Observations x features: a NumPy array or a CSR array."""

Model: TypeAlias = Callable[[Matrix], np.ndarray]
"""From features to observations x responses. A response of 0 and 1 is predicted as a probability."""


class Learner(ABC):
    """A response's model depends on the seed, and never on the other responses of its block."""

    is_foreign: ClassVar[bool] = False
    """Whether it runs others' Python code, which holds the GIL and may raise."""
    takes_sparse: ClassVar[bool] = False
    partials_out: ClassVar[bool] = False
    """Whether it fits jointly with the nuisance terms, so that these can stand in for the given features."""
    sees_given: ClassVar[bool] = True
    """Whether the given features are passed to it as columns of `x`."""

    @abstractmethod
    def train(self, x: Matrix, y: np.ndarray, nuisance: np.ndarray, seed: int) -> Model:
        """Fit each column of `y`. `nuisance` has orthonormal columns that span the constant."""

    @abstractmethod
    def responses_per_task(self, observations: int) -> int:
        """Return enough responses to repay the work that they share, and few enough to stay responsive."""
