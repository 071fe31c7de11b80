"""Sums over spots of a block times features of the spots: thin matrix products that BLAS does slowly."""

from __future__ import annotations

import numpy as np

from foretest._kernel import kernel
from foretest.spatial.lanes import LANES, accumulate, load, splat, store

_TILE = 128


def residual_sums(stack: np.ndarray, features: np.ndarray, count: int) -> np.ndarray:
    """Return blocks x count x lanes: `sum r f` for the first columns of float32 spots x features."""
    return _sums(stack, np.zeros((0, LANES), np.float32), features, count, -1)


def variance_sums(
    stack: np.ndarray, skews: np.ndarray, features: np.ndarray, count: int, times: int = -1
) -> np.ndarray:
    """Return the same for `r (r - skew)`, multiplied by the feature `times` if that is not -1."""
    return _sums(stack, skews, features, count, times)


@kernel
def _sums(stack: np.ndarray, skews: np.ndarray, features: np.ndarray, count: int, times: int) -> np.ndarray:
    # Features are taken four at a time, and the last is repeated to fill up.
    totals, values = np.zeros((len(stack), count + 3, LANES)), np.empty((_TILE, LANES), np.float32)
    for b in range(len(stack)):
        block, sums = stack[b], totals[b]
        for first in range(0, len(block), _TILE):
            start, size = np.uintp(first), np.uintp(min(_TILE, len(block) - first))
            for i in range(size):
                value = load(block, start + i)
                if len(skews):
                    value *= value - load(skews, b)
                if times >= 0:
                    value *= features[start + i, np.uintp(times)]
                store(values, i, value)
            for term in range(0, count, 4):
                f0, f1 = np.uintp(term), np.uintp(min(term + 1, count - 1))
                f2, f3 = np.uintp(min(term + 2, count - 1)), np.uintp(min(term + 3, count - 1))
                sum0 = sum1 = sum2 = sum3 = splat(0)
                for i in range(size):
                    value = load(values, i)
                    sum0 += value * features[start + i, f0]
                    sum1 += value * features[start + i, f1]
                    sum2 += value * features[start + i, f2]
                    sum3 += value * features[start + i, f3]
                for step, total in enumerate((sum0, sum1, sum2, sum3)):
                    accumulate(sums, term + step, total)
    return totals[:, :count]
