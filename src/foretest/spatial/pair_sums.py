"""The sums over pairs of spots behind the autocorrelation test: the hottest loops of the package.

Moments are a block of residuals, or for bins two rows each: the sums of r and of its variance estimate
`v = r (r - skew)`. The loops have no inner loops, since a mispredicted branch costs as much as ten pairs.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from foretest._kernel import kernel
from foretest.spatial.lanes import accumulate, load, or_zero, splat, store

_TILE = 512


class Pyramid(NamedTuple):
    """The arrays of all scales, end to end. Step 0 is the spots, and the last pools into one bin."""

    pair_bounds: np.ndarray
    rows: np.ndarray
    """One for every two pairs, which share it."""
    columns: np.ndarray
    weights: np.ndarray
    square_weights: np.ndarray
    bin_bounds: np.ndarray
    offset: np.ndarray
    parent: np.ndarray
    has_sibling: np.ndarray
    """1 if an earlier bin has the same parent."""


@kernel
def pyramid_sums(
    stack: np.ndarray,
    skews: np.ndarray,
    first_step: int,
    pyramid: Pyramid,
    workspace: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Fill blocks x steps x sums x lanes: two sums from `_between_bins`, then eight from `_pool`.

    `stack` holds the moments of `first_step`.
    """
    bounds = pyramid.bin_bounds
    for b in range(len(stack)):
        moments, skew = stack[b], skews[b : b + 1]
        for step in range(first_step, len(bounds) - 1):
            pairs = slice(pyramid.pair_bounds[step], pyramid.pair_bounds[step + 1])
            bins = slice(bounds[step], bounds[step + 1])
            rows = pyramid.rows[pairs.start // 2 : pairs.stop // 2]
            weights, square_weights = pyramid.weights[pairs], pyramid.square_weights[pairs]
            sums, pooled = totals[b, step], workspace[2 * (bounds[step + 1] - bounds[1]) :]
            _between_bins(
                moments, step == 0, skew, rows, pyramid.columns[pairs], weights, square_weights, sums
            )
            _pool(
                moments,
                step == 0,
                skew,
                pyramid.offset[bins],
                pyramid.parent[bins],
                pyramid.has_sibling[bins],
                pooled,
                sums,
            )
            moments = pooled


@kernel
def _between_bins(
    moments: np.ndarray,
    are_spots: bool,
    skews: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    square_weights: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Add the weighted sums of `r_i r_j` and `v_i v_j` over the listed pairs to two rows of `totals`."""
    skew = load(skews, 0)
    for first in range(0, len(rows), _TILE):
        products = squares = splat(0)
        for couple in range(np.uintp(first), np.uintp(min(first + _TILE, len(rows)))):
            a, one = rows[couple], couple + couple
            two = one + np.uintp(1)
            b, c = columns[one], columns[two]
            if are_spots:
                r_a, r_b, r_c = load(moments, a), load(moments, b), load(moments, c)
                v_a, v_b, v_c = r_a * (r_a - skew), r_b * (r_b - skew), r_c * (r_c - skew)
            else:
                r_a, r_b, r_c = load(moments, 2 * a), load(moments, 2 * b), load(moments, 2 * c)
                v_a, v_b, v_c = load(moments, 2 * a + 1), load(moments, 2 * b + 1), load(moments, 2 * c + 1)
            products += r_a * (weights[one] * r_b + weights[two] * r_c)
            squares += v_a * (square_weights[one] * v_b + square_weights[two] * v_c)
        accumulate(totals, 0, products)
        accumulate(totals, 1, squares)


@kernel
def _pool(
    moments: np.ndarray,
    are_spots: bool,
    skews: np.ndarray,
    offset: np.ndarray,
    parent: np.ndarray,
    has_sibling: np.ndarray,
    pooled: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Pool moments into the next bins, overwriting `pooled`.

    Eight rows of `totals` gain the sums of `r_i r_j` and `v_i v_j` over the pairs that now first
    share a bin; each bin's sum of v times 1, `offset` and its square; and the same for that sum squared.
    """
    skew = load(skews, 0)
    for first in range(0, len(parent), _TILE):
        products = squares = plain = shifted = twice_shifted = own = own_shifted = own_twice = splat(0)
        for child in range(np.uintp(first), np.uintp(min(first + _TILE, len(parent)))):
            if are_spots:
                value = load(moments, child)
                square = value * (value - skew)
            else:
                value, square = load(moments, 2 * child), load(moments, 2 * child + 1)
            a = parent[child]
            values_so_far = or_zero(load(pooled, 2 * a), has_sibling[child])
            squares_so_far = or_zero(load(pooled, 2 * a + 1), has_sibling[child])
            store(pooled, 2 * a, values_so_far + value)
            store(pooled, 2 * a + 1, squares_so_far + square)
            products += values_so_far * value
            squares += squares_so_far * square
            part = offset[child] * square
            plain += square
            shifted += part
            twice_shifted += offset[child] * part
            own += square * square
            own_shifted += part * square
            own_twice += part * part
        sums = products, squares, plain, shifted, twice_shifted, own, own_shifted, own_twice
        for row, total in enumerate(sums):
            accumulate(totals, 2 + row, total)
