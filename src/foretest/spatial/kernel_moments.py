"""What the null distribution of `r'Kr` owes to the kernel, and all genes share."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from foretest._kernel import kernel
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


def kernel_moments(scale: Scale, noise: np.ndarray, spots: int) -> KernelMoments:
    """Centre a kernel and take its traces, given each bin's sums of the noise and of its square."""
    bin_share, own_share = noise[:, 0] / spots, noise[:, 1] / spots**2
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


def centring_bias(
    offset: np.ndarray, mean_noise: np.ndarray | float, typical: float, spots: int
) -> np.ndarray:
    """Return the mean of `r'Kr / r'r` for residuals that only sum to zero.

    `offset` and `mean_noise` are the kernel's offset and the typical noise, averaged with a gene's variances
    as weights. `typical` is the typical gene's `mean_noise`.
    """
    return np.asarray((2 * mean_noise - typical - 2 * spots * offset) / (spots - typical))


@kernel
def fill_square_weights(
    rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, offset: np.ndarray, squares: np.ndarray
) -> None:
    """Write, for each pair of bins, the part of the centred kernel's square that vanishes with `K_ab`."""
    for pair in range(len(weights)):
        shift = offset[np.uint32(rows[pair])] + offset[np.uint32(columns[pair])]
        squares[pair] = weights[pair] * (weights[pair] - 2 * shift)
