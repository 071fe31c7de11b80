"""Each gene's fit without position: a rate for each level, and a negative binomial dispersion."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from foretest._kernel import kernel
from foretest._threads import Threads
from foretest.spatial.design import Design

MIN_DETECTED = 5

_BOLDNESS = 1.2
"""A bet is this many reciprocal Poisson standard deviations..."""
_LARGEST_BET = 8.0
"""...up to a bet on a ninefold rise."""


@dataclass(frozen=True)
class NullFit:
    """The expected count is `size factor x rate`, and its variance `mean + dispersion x mean^2`."""

    rate: np.ndarray
    """Genes x levels; the plain ratio of counts to size factors."""
    weighted_rate: np.ndarray
    """The rate at which the score residuals sum to zero within each level."""
    bet: np.ndarray
    """The niche test's factor for a spot is `(1 + bet x count) / (1 + bet x mean)`..."""
    mean_factor: np.ndarray
    """...over this, its mean in each level. Real genes are not proportional to depth, so it is not 1."""
    dispersion: np.ndarray
    mean: np.ndarray
    noise_ratio: np.ndarray
    """The residual variance over the mean: 1 for Poisson counts."""
    detected: np.ndarray
    is_constant: np.ndarray

    @property
    def is_testable(self) -> np.ndarray:
        """Whether a gene is seen often enough, and varies."""
        return np.asarray((self.detected >= MIN_DETECTED) & ~self.is_constant)


def fit_null(values: sparse.csc_array, design: Design, *, is_counts: bool, threads: Threads) -> NullFit:
    """Fit all genes. Values that are not counts get no dispersion, and so equal weights."""
    spots, genes = values.shape
    rate, weighted_rate, mean_factor = np.zeros((3, genes, design.n_levels))
    bet, dispersion, squares, residual_squares = np.zeros((4, genes))
    terms = *design.classes, design.class_spots
    fitted = rate, weighted_rate, bet, mean_factor, dispersion, squares, residual_squares
    threads.map(
        lambda part: _fit(values.indptr, values.indices, values.data, *terms, is_counts, *fitted, *part),
        threads.ranges(genes),
    )
    mean = rate @ np.bincount(design.class_level, design.class_size_factor * design.class_spots) / spots
    # Below this share, what is left is float32 rounding.
    is_constant = np.minimum(residual_squares, squares - spots * mean**2) <= 1e-6 * squares
    noise_ratio = residual_squares / np.maximum(spots * mean, 1e-300)
    return NullFit(
        rate,
        weighted_rate,
        bet,
        mean_factor,
        dispersion,
        mean,
        noise_ratio,
        np.diff(values.indptr),
        is_constant,
    )


@kernel
def _fit(
    starts: np.ndarray,
    spots: np.ndarray,
    values: np.ndarray,
    spot_class: np.ndarray,
    class_level: np.ndarray,
    size_factor: np.ndarray,
    class_spots: np.ndarray,
    is_counts: bool,
    rate: np.ndarray,
    weighted_rate: np.ndarray,
    bet: np.ndarray,
    mean_factor: np.ndarray,
    dispersion: np.ndarray,
    squares: np.ndarray,
    residual_squares: np.ndarray,
    first: int,
    last: int,
) -> None:
    sums = np.zeros(len(class_level))
    exposure = np.zeros(rate.shape[1])
    bounds = np.zeros(rate.shape[1] + 1, np.uintp)
    for c in range(len(class_level)):
        exposure[class_level[c]] += size_factor[c] * class_spots[c]
        bounds[class_level[c] + 1] = c + 1

    for gene in range(first, last):
        sums.fill(0)
        square_sum = total = cross = mean_squares = 0.0
        for entry in range(np.uintp(starts[gene]), np.uintp(starts[gene + 1])):
            value = np.float64(values[entry])
            sums[np.uint32(spot_class[np.uint32(spots[entry])])] += value
            square_sum += value * value

        for level in range(len(exposure)):
            level_total = with_size = size_squares = 0.0
            for c in range(bounds[level], bounds[level + 1]):
                level_total += sums[c]
                with_size += sums[c] * size_factor[c]
                size_squares += class_spots[c] * size_factor[c] ** 2
            rate[gene, level] = level_total / exposure[level]
            total += level_total
            cross += rate[gene, level] * with_size
            mean_squares += rate[gene, level] ** 2 * size_squares
        squares[gene], residual_squares[gene] = square_sum, square_sum - 2 * cross + mean_squares
        if is_counts and residual_squares[gene] > total:
            dispersion[gene] = (residual_squares[gene] - total) / mean_squares
        bet[gene] = min(_BOLDNESS * np.sqrt(len(spot_class) / total), _LARGEST_BET)

        for level in range(len(exposure)):
            saturation = dispersion[gene] * rate[gene, level]
            stake = bet[gene] * rate[gene, level]
            weighted_total = weighted_exposure = factors = level_spots = 0.0
            for c in range(bounds[level], bounds[level + 1]):
                weight = 1 / (1 + saturation * size_factor[c])
                weighted_total += weight * sums[c]
                weighted_exposure += weight * size_factor[c] * class_spots[c]
                factors += (class_spots[c] + bet[gene] * sums[c]) / (1 + stake * size_factor[c])
                level_spots += class_spots[c]
            weighted_rate[gene, level] = weighted_total / weighted_exposure
            mean_factor[gene, level] = factors / level_spots
