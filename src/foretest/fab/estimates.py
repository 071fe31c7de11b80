"""What an experiment says of each hypothesis, and what the others say of it."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

STATUSES = ("tested", "no features", "constant", "too few counts", "missing", "masked")
"""The first two have p-values."""


@dataclass(frozen=True)
class Estimates:
    """One entry for each hypothesis; NaN unless its status is 0."""

    effect: np.ndarray
    error: np.ndarray
    df: np.ndarray
    typical_error: np.ndarray
    """A standard error that does not depend on the hypothesis's own noise."""
    status: np.ndarray
    contrasts: np.ndarray | None = None
    """The effect's contrast, then the residual ones, x hypotheses, in units of the typical noise."""
    summary: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Guidance:
    """Against the null value theta, a test is shifted by `shift - slope x theta`, up to `limit`."""

    shift: np.ndarray
    slope: np.ndarray
    promise: np.ndarray | None
    """The predicted size of each effect in standard errors, from which weights are fitted."""
    summary: dict[str, float]
    weights: np.ndarray | None = None
    """Weights that were fixed without this experiment."""
    limit: float = 3.0
