"""What the test of one slide returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from foretest.spatial.null_model import MIN_DETECTED
from foretest.spatial.slide import Slide

STATUSES = ("tested", "constant", "too few counts", "not detected", "masked", "learner failed", "control")
"""A gene on several slides takes the first of these that it has on any. The order is a stored format."""
TESTS = ("autocorrelation", "shared pattern", "niche")


class Evidence(NamedTuple):
    """What several slides add up. One row for each gene, with NaN for a test that was not made."""

    statistic: np.ndarray
    """A column for each scale, in counts squared, so that a slide weighs as much as it knows."""
    variance: np.ndarray
    variance_floor: np.ndarray
    df: np.ndarray
    first_width: float
    """That of the first scale, in spot spacings."""
    log_p_by_test: np.ndarray
    """A column for each of `TESTS`."""


@dataclass(frozen=True)
class SlideResult:
    """One row for each gene; NaN where it was not tested."""

    status: np.ndarray
    """Indices into `STATUSES`."""
    log_p: np.ndarray
    r2: np.ndarray
    length_scale: np.ndarray
    log_variance: np.ndarray
    """The variance over the tissue of the logarithm of the gene's mean."""
    log_p_by_width: np.ndarray
    widths: np.ndarray
    """The kernels' standard deviations, in the units of the coordinates."""
    evidence: Evidence | None = None
    split_spread: np.ndarray | None = None
    importance: dict[str, np.ndarray] = field(default_factory=dict)
    """For each feature of a learner."""
    failures: list[str] = field(default_factory=list)


def gene_status(slide: Slide, wanted: np.ndarray) -> np.ndarray:
    """Return indices into `STATUSES`, with 0 for the genes to test."""
    fit = slide.fit
    # Values other than counts were shifted to start at 0, so a constant gene has none left.
    is_empty, is_rare = fit.detected == 0, (fit.detected > 0) & (fit.detected < MIN_DETECTED)
    reasons = {
        "masked": ~wanted,
        "not detected": is_empty & slide.is_counts,
        "too few counts": is_rare,
        "constant": fit.is_constant,
    }
    return np.select(list(reasons.values()), [STATUSES.index(name) for name in reasons], 0)
