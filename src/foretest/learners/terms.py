"""Three shapes of each feature, with the nuisance terms taken out and sparsity kept."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from foretest._kernel import kernel
from foretest.learners.matrices import column_sums, times, transposed_times
from foretest.learners.protocol import Matrix

SHAPES = ("line", "step", "bump")
_SHAPE_SHARES = np.array([0.85, 0.05, 0.1])
"""How often each shape is expected to be the one that matters."""

_LEAST_NONZERO = 5
_LARGEST_SCORE = 10.0
_ROWS_FOR_SLOPES = 1000


class Shapes:
    """Turns features into their shapes, by the means and spreads of the rows that it was made from."""

    def __init__(self, x: Matrix) -> None:
        rows, filled = x.shape[0], column_sums(x, 0)
        mean = column_sums(x) / rows
        if sparse.issparse(x):
            variance = column_sums(x, 2) / rows - mean**2
        else:
            variance = column_sums(x - mean.astype(x.dtype), 2) / rows
        is_usable = (filled >= _LEAST_NONZERO) & (variance > (4 * np.finfo(x.dtype).eps * mean) ** 2)
        gain = is_usable / np.sqrt(np.where(is_usable, variance, 1))
        self._scales = np.array([mean, gain, np.zeros(len(mean))])
        """The centre, the gain, and the slope taken out of the bump, where skew would put one."""
        line, _, bump = self(x[:: 1 + rows // _ROWS_FOR_SLOPES])
        sums, count = [column_sums(part) for part in (line, bump, line * bump)], line.shape[0]
        spread = column_sums(line, 2) - sums[0] ** 2 / count
        self._scales[2] = (sums[2] - sums[0] * sums[1] / count) / np.maximum(spread, 1e-3 * count)
        # A mostly zero feature has no middle, and its bump serves to say whether it is seen.
        self._scales[2, 4 * filled < rows] = 0

    def __call__(self, x: Matrix) -> list[Matrix]:
        """Return one matrix for each of `SHAPES`."""
        if not sparse.issparse(x):
            values = np.empty((len(SHAPES), *x.shape), np.float32)
            _dense_shapes(np.ascontiguousarray(x), self._scales, values)
            return list(values)
        values = np.empty((len(SHAPES), x.nnz), np.float32)
        _sparse_shapes(x.indices, x.data, self._scales, values)
        return [sparse.csr_array((part, x.indices, x.indptr), x.shape) for part in values]


class Terms:
    """Acts as the shapes would after removing the nuisance terms and scaling each column to length 1."""

    def __init__(
        self, x: Matrix, nuisance: np.ndarray, *, has_curves: bool = True, damping: float = 0
    ) -> None:
        """With `damping`, a feature with that many nonzero values gets half its squared length."""
        self.shapes = Shapes(x)
        self.matrices = self.shapes(x)[: None if has_curves else 1]
        self.shares = _SHAPE_SHARES if has_curves else np.ones(1)
        self.nuisance = np.ascontiguousarray(nuisance, np.float32)
        whole = np.array([column_sums(matrix, 2) for matrix in self.matrices])
        left = whole - [column_sums(transposed_times(matrix, self.nuisance).T, 2) for matrix in self.matrices]
        # Below this share, what the nuisance terms leave cannot be told from rounding.
        self.is_usable = left > 1e-4 * whole
        self.gain = (self.is_usable / np.sqrt(np.where(self.is_usable, left, 1))).astype(np.float32)
        if damping:
            filled = column_sums(x, 0)
            self.gain *= (filled / np.hypot(filled, damping) * np.hypot(1, damping / x.shape[0])).astype(
                np.float32
            )
        self.trace = float(left[0] @ self.gain[0] ** 2)
        """The sum of the lines' squared lengths."""

    @property
    def n_usable(self) -> int:
        """The features of which some shape is left."""
        return int(self.is_usable.any(0).sum())

    @property
    def dof(self) -> int:
        """The dimensions that the nuisance terms leave."""
        return int(self.nuisance.shape[0] - self.nuisance.shape[1])

    def without_nuisance(self, block: np.ndarray) -> np.ndarray:
        """Return the residuals of a regression on the nuisance terms."""
        return np.asarray(block - self.nuisance @ (self.nuisance.T @ block))

    def standardised(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return residuals of variance 1, and the spread that they had."""
        centred = y - y.mean(0)
        unit = np.abs(centred).max(0) + 1e-300
        residuals = self.without_nuisance((centred / unit).astype(np.float32))
        spread = np.sqrt(column_sums(residuals, 2) / self.dof)
        is_left = spread > 1e-5
        return residuals * (is_left / (spread + 1e-20)).astype(np.float32), unit * spread * is_left

    def scores(self, residuals: np.ndarray, shapes: int = len(SHAPES)) -> np.ndarray:
        """Return shapes x features x responses of inner products."""
        products = np.array([transposed_times(matrix, residuals) for matrix in self.matrices[:shapes]])
        return np.asarray(products * self.gain[:shapes, :, None])

    def fitted(self, coefficients: np.ndarray) -> np.ndarray:
        """Return observations x responses for coefficients of the first shapes."""
        return self.without_nuisance(
            weighted_sum(self.matrices, coefficients * self.gain[: len(coefficients), :, None])
        )


def weighted_sum(matrices: list[Matrix], coefficients: np.ndarray) -> np.ndarray:
    """Add up each matrix times its features x responses."""
    return np.asarray(sum(times(matrix, part) for matrix, part in zip(matrices, coefficients, strict=False)))


@kernel
def _shapes_at(value: float, scales: np.ndarray, column: int) -> tuple[float, float, float]:
    score = (value - scales[0, column]) * scales[1, column]
    line, square = min(max(score, -_LARGEST_SCORE), _LARGEST_SCORE), score * score
    return line, score / np.sqrt(0.5 + square), 1 / (1 + square * (1 + square)) - 1 - scales[2, column] * line


@kernel
def _dense_shapes(x: np.ndarray, scales: np.ndarray, values: np.ndarray) -> None:
    for row in range(len(x)):
        for column in range(x.shape[1]):
            line, step, bump = _shapes_at(x[row, column], scales, column)
            values[0, row, column], values[1, row, column], values[2, row, column] = line, step, bump


@kernel
def _sparse_shapes(columns: np.ndarray, x: np.ndarray, scales: np.ndarray, values: np.ndarray) -> None:
    at_zero = np.empty((scales.shape[1], 3))
    for column in range(scales.shape[1]):
        at_zero[column, 0], at_zero[column, 1], at_zero[column, 2] = _shapes_at(0.0, scales, column)
    for entry in range(len(x)):
        column = columns[entry]
        line, step, bump = _shapes_at(x[entry], scales, column)
        values[0, entry] = line - at_zero[column, 0]
        values[1, entry] = step - at_zero[column, 1]
        values[2, entry] = bump - at_zero[column, 2]
