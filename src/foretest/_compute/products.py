"""Sums and products of a dense or CSR matrix, with blocks of any width.

A sparse product takes the block's columns in strips of two vectors, which stay in registers. SciPy's own uses
narrow vectors, and takes three times as long.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from foretest._compute.jit import kernel
from foretest._compute.parallel import stop_if_asked
from foretest._compute.simd import LANES, load, new_block, splat, store

STRIP = 2 * LANES


def column_sums(x: np.ndarray | sparse.csr_array, power: int = 1) -> np.ndarray:
    """Sum the power 0, 1 or 2 of the nonzero entries of each column, in double precision."""
    if not isinstance(x, np.ndarray):
        return _column_sums(x.indices, x.data, x.shape[1], power)
    if power == 0:
        return np.asarray(np.count_nonzero(x, axis=0))
    return np.asarray(x.sum(0, dtype=float) if power == 1 else np.einsum("ij,ij->j", x, x, dtype=float))


def times(x: np.ndarray | sparse.csr_array, block: np.ndarray) -> np.ndarray:
    """Return `x @ block` in single precision."""
    stop_if_asked()
    if isinstance(x, np.ndarray):
        return x @ np.ascontiguousarray(block, np.float32)
    return _by_strips(_gather, x, block, x.shape[0])


def transposed_times(x: np.ndarray | sparse.csr_array, block: np.ndarray) -> np.ndarray:
    """Return `x.T @ block` in single precision."""
    stop_if_asked()
    if isinstance(x, np.ndarray):
        return x.T @ np.ascontiguousarray(block, np.float32)
    return _by_strips(_scatter, x, block, x.shape[1])


def _by_strips(
    multiply: Callable[..., None], x: sparse.csr_array, block: np.ndarray, n_rows: int
) -> np.ndarray:
    product = np.empty((n_rows, block.shape[1]), np.float32)
    strip, result = new_block(2 * len(block)), new_block(2 * n_rows, zeroed=False)
    for first in range(0, block.shape[1], STRIP):
        columns = block[:, first : first + STRIP]
        strip.reshape(-1, STRIP)[:, : columns.shape[1]] = columns
        result.fill(0)
        if columns.any():
            multiply(x.indptr, x.indices, x.data, strip, result)
        product[:, first : first + STRIP] = result.reshape(-1, STRIP)[:, : columns.shape[1]]
    return product


@kernel
def _column_sums(columns: np.ndarray, values: np.ndarray, width: int, power: int) -> np.ndarray:
    sums = np.zeros(width)
    for entry in range(len(values)):
        value = np.float64(values[entry]) if power else 1.0
        sums[np.uint32(columns[entry])] += value * value if power == 2 else value
    return sums


@kernel
def _gather(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray, strip: np.ndarray, result: np.ndarray
) -> None:
    for row in range(len(starts) - 1):
        left, right = splat(0), splat(0)
        for entry in range(np.uintp(starts[row]), np.uintp(starts[row + 1])):
            place = 2 * np.uint32(columns[entry])
            left += values[entry] * load(strip, place)
            right += values[entry] * load(strip, place + 1)
        store(result, 2 * row, left)
        store(result, 2 * row + 1, right)


@kernel
def _scatter(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray, strip: np.ndarray, result: np.ndarray
) -> None:
    for row in range(len(starts) - 1):
        left, right = load(strip, 2 * row), load(strip, 2 * row + 1)
        for entry in range(np.uintp(starts[row]), np.uintp(starts[row + 1])):
            place = 2 * np.uint32(columns[entry])
            value = values[entry]
            store(result, place, load(result, place) + value * left)
            store(result, place + 1, load(result, place + 1) + value * right)
