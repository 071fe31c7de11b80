"""Sums over spots of a block times features of the spots: thin matrix products that BLAS does slowly."""

from __future__ import annotations

import numpy as np

from foretest._kernel import kernel
from foretest.spatial.lanes import LANES, accumulate, load, splat

_TILE = 128


def weighted_sums(
    stack: np.ndarray, skews: np.ndarray, features: np.ndarray, linear: int, pairs: np.ndarray
) -> np.ndarray:
    """Return blocks x sums x lanes, each a sum over the spots. `features` is float32 spots x features.

    First comes r times each of the first `linear` features. Then comes `r (r - skew)` times the
    product of each of the `pairs` of features, where -1 stands for no second feature.
    """
    # Terms are summed four at a time.
    first_square = (linear + 3) // 4 * 4
    totals = np.zeros((len(stack), first_square + (len(pairs) + 3) // 4 * 4, LANES))
    _weighted_sums(stack, skews, features, linear, pairs, first_square, totals)
    return np.concatenate([totals[:, :linear], totals[:, first_square : first_square + len(pairs)]], axis=1)


@kernel
def _weighted_sums(
    stack: np.ndarray,
    skews: np.ndarray,
    features: np.ndarray,
    linear: int,
    pairs: np.ndarray,
    first_square: int,
    totals: np.ndarray,
) -> None:
    factors = np.zeros((totals.shape[1], _TILE), np.float32)
    for first in range(0, stack.shape[1], _TILE):
        start, size = np.uintp(first), np.uintp(min(_TILE, stack.shape[1] - first))
        for term in range(linear):
            for i in range(size):
                factors[term, i] = features[start + i, term]
        for term in range(len(pairs)):
            left, right = pairs[term, 0], pairs[term, 1]
            for i in range(size):
                other = np.float32(1) if right < 0 else features[start + i, right]
                factors[first_square + term, i] = features[start + i, left] * other
        for b in range(len(stack)):
            block, skew = stack[b], load(skews, b)
            for term in range(0, len(factors), 4):
                sum0 = sum1 = sum2 = sum3 = splat(0)
                for i in range(size):
                    value = load(block, start + i)
                    if term >= first_square:
                        value *= value - skew
                    sum0 += value * factors[np.uintp(term), i]
                    sum1 += value * factors[np.uintp(term + 1), i]
                    sum2 += value * factors[np.uintp(term + 2), i]
                    sum3 += value * factors[np.uintp(term + 3), i]
                for step, total in enumerate((sum0, sum1, sum2, sum3)):
                    accumulate(totals[b], term + step, total)
