"""Does a gene's residual agree with its prediction from the other spots?

At each scale the statistic is `r'Kr` with a zero diagonal. Its variance is `2 sum K_ij^2 r_i^2 r_j^2`
for the centred kernel, which needs no model of the noise, and its tail is a chi-square's.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from foretest._threads import Threads
from foretest.spatial.design import Design
from foretest.spatial.effect_sizes import variance_explained
from foretest.spatial.kernel_moments import KernelMoments, bias_weights, fill_square_weights, kernel_moments
from foretest.spatial.lanes import LANES, new_block
from foretest.spatial.pair_sums import Pyramid, pyramid_sums
from foretest.spatial.products import weighted_sums
from foretest.spatial.scales import Scale
from foretest.stats.tails import skewed_log_tail


@dataclass(frozen=True)
class Autocorrelation:
    """Genes x scales."""

    log_p: np.ndarray
    moran: np.ndarray
    """The mean correlation of a spot with the others, under the kernel's weights."""
    moran_error: np.ndarray
    r2: np.ndarray
    """The share of the residual variance that the other spots predict."""
    sum_of_squares: np.ndarray
    """One for each gene."""


class AutocorrelationTest:
    """The test at all scales of one slide."""

    def __init__(self, scales: list[Scale], design: Design, threads: Threads) -> None:
        self._scales, self._spots = scales, len(design.level)
        self._kernels = threads.map(lambda scale: kernel_moments(scale, design), scales)
        self._bias = np.array(
            threads.map(lambda s: bias_weights(s, design), scales if design.n_terms > 1 else [])
        )
        self._each_scale = np.array([(scale, -1) for scale in range(len(scales))])
        self._pyramid = _join(scales, self._kernels, self._spots)

    def workspace(self) -> np.ndarray:
        """Allocate what one thread needs for `sums`."""
        return new_block(2 * (len(self._pyramid.parent) - self._spots + 1))

    def sums(self, residuals: np.ndarray, workspace: np.ndarray) -> np.ndarray:
        """Return blocks x steps x sums x lanes for a stack."""
        sums = np.zeros((len(residuals), len(self._pyramid.bin_bounds) - 1, 11, LANES))
        pyramid_sums(residuals, self._pyramid, workspace, sums)
        if self._bias.size:
            sums[:, -len(self._scales) :, -1] = weighted_sums(residuals, self._bias, 0, self._each_scale)
        return sums

    def judge(self, sums: np.ndarray) -> Autocorrelation:
        """Finish the test from genes x steps x sums."""
        scales = slice(-len(self._scales), None)
        by_sum = sums[:, scales].transpose(2, 0, 1)
        products, squares, _, _, total, shifted, twice_shifted, own, own_shifted, own_twice, bias = by_sum
        joined = sums[..., 2:4].transpose(2, 0, 1)
        products_within, squares_within = (np.cumsum(joined, axis=2) - joined)[..., scales]
        total = np.maximum(total, 1e-30)
        offset = shifted / total
        if not self._bias.size:
            # With only a mean to fit, `bias_weights` is constant within bins, and already summed.
            bias = total * (1 - 2 * offset * self._spots) / (self._spots - 1)
        statistic = 2 * (products + products_within) - bias

        # (K - offset_a - offset_b)^2, expanded into the part with K and the part without.
        between = np.maximum(squares + twice_shifted * total + shifted**2 - 2 * own_twice, 0)
        # Pairs within bins are summed without their offsets, so they take the mean weight of the bins.
        within = squares_within * (1 - 4 * (own_shifted - own_twice) / (own + 1e-30))
        # The last term covers the float32 rounding of `own_twice`, which one outlier can dominate.
        variance = 4 * (between + np.abs(within) + 1e-6 * own_twice) + 1e-30
        # Noise that is confined to part of the tissue has fewer degrees of freedom.
        confinement = np.maximum(variance / total**2 / self._shared("relative_variance"), 1)
        log_p = skewed_log_tail(
            statistic / np.sqrt(variance), np.maximum(self._shared("df") / confinement**2, 1)
        )

        # Where spots are dense they have more neighbours, so the weight depends on where a gene varies.
        mass = total * np.maximum(self._spots * offset + (self._shared("mass") - 1) / 2, 0.1)
        r2 = variance_explained(statistic / mass, self._shared("square_mass") / self._shared("mass") ** 2)
        return Autocorrelation(log_p, statistic / mass, np.sqrt(variance) / mass, r2, total[:, 0])

    def _shared(self, field: str) -> np.ndarray:
        return np.array([getattr(moments, field) for moments in self._kernels])


def _join(scales: list[Scale], kernels: list[KernelMoments], spots: int) -> Pyramid:
    pairs, offsets = [scale.pairs for scale in scales], [shared.offset for shared in kernels]
    parents = [scale.bins.of_finer for scale in scales if not scale.bins.are_spots]
    parents.append(np.zeros(len(scales[-1].bins), np.int32))
    counts = [pair.nnz for pair in pairs]
    square_weights = np.empty(sum(counts), np.float32)
    for pair, offset, part in zip(
        pairs, offsets, np.split(square_weights, np.cumsum(counts)[:-1]), strict=True
    ):
        fill_square_weights(pair.row, pair.col, pair.data, offset, part)
    if not scales[0].bins.are_spots:
        counts, offsets = [0, *counts], [np.zeros(spots, np.float32), *offsets]
    return Pyramid(
        np.cumsum([0, *counts]),
        np.concatenate([pair.row[::2] for pair in pairs]),
        np.concatenate([pair.col for pair in pairs]),
        np.concatenate([pair.data for pair in pairs]),
        square_weights,
        np.cumsum([0, *map(len, parents)]),
        np.concatenate(offsets),
        np.concatenate(parents),
        np.concatenate([_has_earlier_sibling(parent) for parent in parents]),
    )


def _has_earlier_sibling(parent: np.ndarray) -> np.ndarray:
    first = np.full(parent.max() + 1, len(parent))
    np.minimum.at(first, parent, np.arange(len(parent)))
    flags = np.ones(len(parent), np.uint8)
    flags[first] = 0
    return flags
