"""What the null distribution of `r'Kr` owes to the kernel and the design, and all genes share."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from foretest._kernel import kernel
from foretest.spatial.design import Design
from foretest.spatial.lanes import LANES
from foretest.spatial.scales import Scale

_MOST_DENSE_BINS = 400


@dataclass(frozen=True)
class KernelMoments:
    """One scale, for a gene with the design's typical noise."""

    offset: np.ndarray
    """The centred kernel is `K_ab - offset_a - offset_b`."""
    mass: float
    """The mean weight that a spot gives to all others."""
    square_mass: float
    relative_variance: float
    """The variance of the statistic, over the squared sum of squared residuals."""
    df: float
    """Of the chi-square with the statistic's kurtosis. Matching the skewness runs light at 1e-5."""


def kernel_moments(scale: Scale, design: Design) -> KernelMoments:
    """Centre a kernel and take its traces."""
    spots = len(design.noise)
    share = design.noise.astype(float) / spots
    bin_share, own_share = scale.bins.sums(share), scale.bins.sums(share**2)
    smoothed = scale.smooth(bin_share)
    offset = smoothed - bin_share @ smoothed / 2

    local = bin_share * scale.smooth(bin_share, squared=True)
    second = local.sum() + 2 * (bin_share * offset) @ (offset - 2 * smoothed) + 2 * (bin_share @ offset) ** 2
    second = max(second - own_share @ (1 - 2 * offset) ** 2, 1e-30)
    if len(bin_share) <= _MOST_DENSE_BINS:
        root = np.sqrt(bin_share)
        centred = root * (scale.smooth(np.eye(len(root))) - offset - offset[:, None]) * root[:, None]
        centred -= np.diag(own_share / bin_share * (1 - 2 * offset))
        fourth = np.square(centred @ centred).sum()
    else:
        # A Gaussian kernel's eigenvalues fall off from its row sum; their squares average half its square.
        fourth = (local - own_share) @ (smoothed - own_share / bin_share) ** 2 / 2

    offset = offset.astype(np.float32)
    mass = max(spots * (bin_share @ smoothed - own_share.sum()), 1e-9)
    square_mass = spots * (local - own_share).sum()
    df = min(second**2 / max(fourth, 1e-300), 1e9)
    return KernelMoments(offset, mass, max(square_mass, 1e-18), 2 * second, df)


def bias_weights(scale: Scale, design: Design) -> np.ndarray:
    """Return weights c such that `sum c_i r_i^2` is the statistic's mean.

    Fitting the null model makes the residuals of similar spots negatively correlated.
    """
    noise, level, of_spot = design.noise.astype(float), design.level, scale.bins.of_spot
    share = noise / np.bincount(level, noise)[level]
    same_level = -share
    for first in range(0, design.n_levels, LANES):
        own = np.flatnonzero((level >= first) & (level < first + LANES))
        place = of_spot[own], level[own] - first
        by_level = np.zeros((len(scale.bins), min(LANES, design.n_levels - first)), np.float32)
        np.add.at(by_level, place, share[own].astype(np.float32))
        same_level[own] += scale.smooth(by_level)[place]
    bias = np.bincount(level, share * same_level)[level] - 2 * same_level
    leverage = share
    if design.basis.size:
        weighted = design.noise[:, None] * design.basis
        smoothed = scale.neighbour_sums(weighted)
        bias += (design.basis * (design.basis * (weighted * smoothed).sum(0) - 2 * smoothed)).sum(1)
        leverage = leverage + (weighted * design.basis).sum(1)
    return np.asarray(bias / np.maximum(1 - leverage, 0.05), np.float32)


@kernel
def fill_square_weights(
    rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, offset: np.ndarray, squares: np.ndarray
) -> None:
    """Write, for each pair of bins, the part of the centred kernel's square that vanishes with `K_ab`."""
    for pair in range(len(weights)):
        shift = offset[np.uint32(rows[pair])] + offset[np.uint32(columns[pair])]
        squares[pair] = weights[pair] * (weights[pair] - 2 * shift)
