"""What a gene's mean may depend on under the null: depth, covariate levels and numeric covariates."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from foretest._kernel import kernel
from foretest.spatial.lanes import LANES, accumulate, load, store

_DEPTH_STEP = 0.02
_TYPICAL_SATURATION = 0.5


@dataclass(frozen=True)
class Design:
    """The null model's terms on one slide.

    Spots of one level whose size factors lie within 2% form a class with one expected count, so a
    sum over a gene's zeros costs one term for each class and not one for each spot.
    """

    level: np.ndarray
    n_levels: int
    spot_class: np.ndarray
    class_level: np.ndarray
    class_size_factor: np.ndarray
    class_spots: np.ndarray
    noise: np.ndarray
    """The variance of a typical gene's residual at each spot, with mean 1."""
    basis: np.ndarray
    """The numeric covariates: centred within levels and orthonormal, under the weights `noise`."""
    members: sparse.csc_array
    """Levels x spots, with a 1 where the spot has the level."""

    @property
    def n_terms(self) -> int:
        """The degrees of freedom that the null model takes."""
        return int(self.n_levels + self.basis.shape[1])

    @property
    def classes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each spot's class, and each class's level and size factor, as the kernels take them."""
        return self.spot_class, self.class_level, self.class_size_factor

    def remove(self, block: np.ndarray) -> None:
        """Take out of a block, in place, its regression on the terms, weighted by `noise`."""
        _centre_levels(block, self.level, self.n_levels, self.noise)
        if self.basis.size:
            block -= self.basis @ (self.basis.T @ (self.noise[:, None] * block))


def build_design(size_factors: np.ndarray, levels: np.ndarray, covariates: np.ndarray) -> Design:
    """Build the design from positive size factors, integer labels and spots x numeric covariates."""
    level = _renumber(levels)
    relative = size_factors / size_factors.mean()
    step = (np.log(relative / relative.min()) / _DEPTH_STEP + 0.5).astype(np.int64)
    spot_class = _renumber(level * (step.max() + 1) + step)
    class_spots = np.bincount(spot_class).astype(float)
    class_size_factor = np.bincount(spot_class, relative) / class_spots
    class_level = np.empty(len(class_spots), np.int32)
    class_level[spot_class] = level

    noise = (class_size_factor / (1 + _TYPICAL_SATURATION * class_size_factor))[spot_class]
    noise = (noise / noise.mean()).astype(np.float32)
    members = sparse.csc_array(
        (np.ones(len(level), np.float32), level, np.arange(len(level) + 1, dtype=np.int32))
    )
    basis = _orthonormal(covariates, members, level, noise)
    return Design(
        level,
        members.shape[0],
        spot_class,
        class_level,
        class_size_factor,
        class_spots,
        noise,
        basis,
        members,
    )


def _renumber(labels: np.ndarray) -> np.ndarray:
    """Map non-negative integers to 0, 1, ... without sorting them."""
    return np.asarray(np.cumsum(np.bincount(labels) > 0, dtype=np.int32)[labels] - 1)


@kernel
def _centre_levels(block: np.ndarray, level: np.ndarray, levels: int, noise: np.ndarray) -> None:
    sums, weights = np.zeros((levels, LANES)), np.zeros((levels, 1))
    for spot in range(len(block)):
        accumulate(sums, level[spot], noise[spot] * load(block, spot))
        weights[level[spot], 0] += noise[spot]
    means = np.empty((levels, LANES), np.float32)
    for row in range(levels):
        for lane in range(LANES):
            means[row, lane] = sums[row, lane] / weights[row, 0]
    for spot in range(len(block)):
        store(block, spot, load(block, spot) - load(means, level[spot]))


def _orthonormal(
    covariates: np.ndarray, members: sparse.csc_array, level: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """Drop what is redundant, such as the last of some proportions that sum to 1."""
    varying = covariates[:, np.ptp(covariates, axis=0) > 0]
    if not varying.size:
        return np.zeros((len(level), 0), np.float32)
    centred = (varying - varying.mean(0)) / varying.std(0)
    centred -= (members @ (noise[:, None] * centred) / np.bincount(level, noise)[:, None])[level]
    variances, directions = np.linalg.eigh(centred.T @ (noise[:, None] * centred))
    keep = variances > 1e-9 * len(level)
    return np.asarray(centred @ (directions[:, keep] / np.sqrt(variances[keep])), np.float32)
